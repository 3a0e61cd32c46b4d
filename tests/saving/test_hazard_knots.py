"""A piecewise hazard's outer knots are no subject's times."""

import pyrojlcm as pj
from tests.cohorts import simulate_two_classes


def test_outer_knots_are_rounded_outwards():
    visits = simulate_two_classes(80, entry=True)
    data = pj.JointData(visits, longitudinal=None, survival="Surv(entry, event_time, event) ~ 1")
    fit = pj.fit(data, 1, hazard="piecewise", hazard_knots=[4.0], progress=False)
    first, _, last = fit.record.model.survival.baselines[0].knots
    assert visits.entry.min() - 0.3 < first < visits.entry.min()
    assert visits.event_time.max() < last < visits.event_time.max() + 0.3
