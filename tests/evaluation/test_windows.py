"""Ties at the ends of a window, degenerate calibration groups, excluded subjects, warnings and folds."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pyrojlcm as pj
from pyrojlcm.evaluation import cross_validation, metrics
from pyrojlcm.events.product_limit import RiskSets
from tests.cohorts import simulate_two_classes

SCORES = ["at_risk", "events", "auc", "brier", "integrated_brier", "log_score", "marker_rmse"]
ROLES = {"random": "~ 1", "survival": "Surv(event_time, event) ~ trt"}


def simulate_annual_visits():
    """Return integer visit and exit times, with every subject censored by time 6."""
    visits = simulate_two_classes(150)
    visits = visits.assign(
        time=visits.groupby("id").cumcount() * 1.0,
        event=visits.event * (visits.event_time <= 6),
        event_time=np.ceil(visits.event_time).clip(upper=6),
    )
    return visits[visits.time < visits.event_time]


VISITS = simulate_annual_visits()


@cache
def fit_visits():
    return pj.fit(pj.JointData(VISITS, **ROLES), 2, progress=False)


@pytest.mark.parametrize("error", [1e-14, -1e-14])
def test_rounding_error_changes_no_risk_or_score(error):
    fit = fit_visits()
    perturbed = VISITS.assign(time=VISITS.time * (1 + error), event_time=VISITS.event_time * (1 + error))
    expected = fit.evaluate(VISITS, 2, [1, 4], replicates=0)[SCORES]
    np.testing.assert_allclose(fit.evaluate(perturbed, 2, [1, 4], replicates=0)[SCORES], expected, rtol=1e-9)
    np.testing.assert_allclose(fit.evaluate(VISITS, 2 + error, [1, 4], replicates=0)[SCORES], expected, rtol=1e-9)
    np.testing.assert_allclose(*(fit.predict_risk(table, 2, 3, draws=0).risk for table in (perturbed, VISITS)))


@given(seed=st.integers(0, 1000))
def test_rounding_error_changes_no_weight_or_product_limit_estimate(seed):
    rng = np.random.default_rng(seed)
    entry, status = rng.integers(0, 3, 60) * 1.0, rng.integers(0, 2, 60)
    time = entry + rng.integers(1, 6, 60)
    noisy_entry, noisy_time = (exact * (1 + rng.normal(0, 1e-14, 60)) for exact in (entry, time))
    np.testing.assert_allclose(
        metrics.censoring_weights(noisy_time, status, landmark=1, horizon=3, entry=noisy_entry),
        metrics.censoring_weights(time, status, landmark=1, horizon=3, entry=entry),
    )
    actual = RiskSets.from_observed(noisy_entry, noisy_time, status, 1.0, 1).estimate_incidence(np.ones(60))
    expected = RiskSets(entry, time, status, 1.0, 1).estimate_incidence(np.ones(60))
    np.testing.assert_allclose(actual.incidence, expected.incidence)


def test_a_window_may_end_where_follow_up_ends():
    subjects = VISITS.groupby("id").first()
    is_at_risk, risk = (subjects.event_time > 4).to_numpy(), fit_visits().predict_risk(VISITS, 4, 2, draws=0).risk
    is_at_risk = is_at_risk & ((subjects.event_time == 6) | (subjects.event == 1)).to_numpy()  # no earlier censoring
    is_case, risk = subjects.event.to_numpy()[is_at_risk] == 1, risk.to_numpy()[is_at_risk]
    row = fit_visits().evaluate(VISITS[VISITS.id.isin(subjects.index[is_at_risk])], 4, 2, replicates=0).iloc[0]
    assert row.brier == pytest.approx(np.mean((is_case - risk) ** 2))
    pair_count = is_case.sum() * (~is_case).sum()
    concordant = stats.mannwhitneyu(risk[is_case].round(12), risk[~is_case].round(12)).statistic
    assert row.auc == pytest.approx(concordant / pair_count, abs=5e-3)


@pytest.mark.parametrize(("time", "status", "event_count"), [(9, 0, 0), (1, 1, 28)])
def test_a_calibration_group_with_one_outcome_has_the_exact_binomial_interval(time, status, event_count):
    table = metrics.calibration_table([time] * 28 + [0.5] * 5, [status] * 28 + [0] * 5, [0.3] * 33, horizon=2)
    assert (table.lower.item(), table.upper.item()) == pytest.approx(stats.binomtest(event_count, 28).proportion_ci())


def test_score_tables_count_excluded_subjects():
    survivors = VISITS.id[VISITS.event_time > 3].unique()
    visits = VISITS.assign(
        event=VISITS.event.mask(VISITS.id.isin(survivors[:3])), trt=VISITS.trt.mask(VISITS.id.isin(survivors[3:5]))
    )
    with pytest.warns(pj.DataWarning, match="Left out"):
        data = pj.JointData(visits, **ROLES)
        tables = [fit_visits().evaluate(visits, 1, 3, replicates=0), fit_visits().calibration(visits, 1, 3)]
    tables += [fit_visits().evaluate(data, 1, 3, replicates=0), pj.cross_validate(data, 1, 1, 3, folds=2, replicates=0)]
    assert [set(table.excluded) for table in tables] == [{5}] * 4


def test_scores_warn_of_extrapolation():
    visits = simulate_two_classes(100).assign(event=1)  # without censoring, the scores are defined past all follow-up
    data = pj.JointData(visits, **ROLES)
    fit = pj.fit(data, 1, progress=False)
    for score in fit.evaluate, fit.calibration, lambda data, *window: pj.cross_validate(data, 1, *window, folds=2):
        with pytest.warns(pj.DataWarning) as caught:
            score(data, 1, 30)
        assert sum("past all fitted follow-up" in str(warning.message) for warning in caught) == 1


def test_cross_validation_warns_of_any_flag_of_a_fold(monkeypatch):
    fit_record = cross_validation.fit_record

    def fit_with_flags(*args, **kwargs):
        record = fit_record(*args, **kwargs)
        record.facts["flags"] += [{"kind": kind, "message": "Details."} for kind in ("small class", "few events")]
        return record

    monkeypatch.setattr(cross_validation, "fit_record", fit_with_flags)
    with pytest.warns(pj.ConvergenceWarning, match="2 of 2 folds are flagged 'small class'.*Details") as caught:
        pj.cross_validate(pj.JointData(VISITS, **ROLES), 1, 1, 3, folds=2, replicates=0)
    assert len(caught) == 1


@given(seed=st.integers(0, 1000))
def test_folds_depend_neither_on_ids_nor_on_row_order(seed):
    new_ids = pd.Series([f"P{number}" for number in np.random.default_rng(seed).permutation(150)], range(1, 151))
    renamed = pj.JointData(VISITS.assign(id=VISITS.id.map(new_ids)).sample(frac=1, random_state=seed), **ROLES)
    actual = pd.Series(cross_validation.assign_folds(renamed, 5, seed), renamed.cohort.ids)[new_ids]
    assert actual.tolist() == cross_validation.assign_folds(fit_visits().record.data, 5, seed).tolist()


def test_calibration_interval_includes_the_risk_after_the_last_censoring():
    rng = np.random.default_rng(0)
    event_time = rng.exponential(5, 400)
    time, status = np.minimum(event_time, 1.0), (event_time < 1).astype(int)
    row = metrics.calibration_table(time, status, np.full(400, 0.5), horizon=5).iloc[0]
    assert row.followed == 0
    assert row.lower < row.observed == pytest.approx(status.mean())
    assert row.upper >= 1 - np.exp(-1)
