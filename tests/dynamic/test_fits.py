"""End-to-end fits: parity with JM, parameter recovery, class paths, and unsupported combinations."""

import numpy as np
import pandas as pd
import pytest

import pyrojlcm as pj
from pyrojlcm.simulation import match_classes
from tests.binding import bind_likelihood
from tests.configurations import CONFIGURATIONS, fit_configuration
from tests.dynamic.cohorts import simulate_dynamic_cohort
from tests.shared import get_shared_path, read_shared_json


def compute_z_scores(fit, truth):
    table = truth.parameters.merge(fit.estimates, on=["submodel", "term", "class"])
    assert len(table) == len(fit.estimates)
    return ((table.estimate - table.value) / table.se).set_axis(table.term)


@pytest.mark.parametrize("name", ["pbc", "aids"])
def test_one_class_with_the_current_value_matches_jm(name):
    reference = read_shared_json("reference/jm.json")[name]
    fit = pj.fit(pj.JointData(get_shared_path(reference["file"]), **reference["data"]), **reference["options"])
    expected, actual = reference["expected"], fit.estimates.set_index("term").loc["association"]
    assert fit.converged
    assert fit.loglik == pytest.approx(expected["loglik"], abs=0.05)
    assert actual.estimate == pytest.approx(expected["association"], abs=0.1 * expected["association_se"])
    assert actual.se == pytest.approx(expected["association_se"], rel=0.02)


def test_the_switching_scenario_is_recovered():
    cohort = pj.simulate("switching", 1000, seed=0)
    fit = pj.fit(cohort.data, **cohort.options)
    fit = fit.reorder(match_classes(fit.classes, cohort.truth.classes))
    assert fit.converged
    assert compute_z_scores(fit, cohort.truth).drop("scale").abs().max() < 3
    # The scenario sets the baseline rates, scale ** -shape. A scale lies far beyond follow-up, and is far from normal.
    for g, rate in (1, 0.2), (2, 0.1):
        rows = fit.estimates.index[fit.estimates.term.isin(["scale", "shape"]) & (fit.estimates["class"] == g)]
        scale, shape = fit.estimates.estimate[rows]
        gradient = np.array([-shape / scale, -np.log(scale)])
        assert (-shape * np.log(scale) - np.log(rate)) ** 2 < 9 * gradient @ fit.covariance.loc[
            rows, rows
        ].to_numpy() @ gradient
    assert (fit.classes != cohort.truth.classes).mean() <= 0.14
    assert fit.wald_test(("survival", "association(Intercept)")).pvalue < 1e-6


def test_the_shared_effects_scenario_is_recovered():
    cohort = pj.simulate("shared-effects", 400, seed=0)
    assert compute_z_scores(pj.fit(cohort.data, **cohort.options), cohort.truth).abs().max() < 3


def test_paths_switches_and_prevalence_match_the_truth():
    visits, fit = CONFIGURATIONS["sticky-competing"].visits, fit_configuration("sticky-competing")
    truth = visits.set_index(["id", "time"]).truth
    fit = fit.reorder(match_classes(fit.classes, truth))
    paths = fit.class_paths()
    assert (paths.set_index(["subject", "time"])["class"].to_numpy() != truth.to_numpy()).mean() < 0.03
    assert (fit.switch_probabilities() - (truth.groupby("id").nunique() > 1)).abs().mean() < 0.05
    start = fit.class_prevalence().query("time == 0")
    np.testing.assert_allclose(start.share, fit.class_probabilities.xs(0.0, level="time").mean())
    assert start.subjects.tolist() == [visits.id.nunique()] * 2
    pd.testing.assert_frame_equal(fit.class_paths(visits, given="all"), paths)
    with pytest.raises(pj.DataError, match="class_paths needs switching"):
        fit_configuration("varying").class_paths()


@pytest.mark.parametrize("name", ["independent-effects", "varying"])
def test_predictions_ignore_data_after_the_landmark(name):
    visits, fit = CONFIGURATIONS[name].visits.query("id <= 20"), fit_configuration(name)
    is_after_landmark = visits.time > 1.5
    altered = visits.assign(
        y=visits.y + 9 * is_after_landmark,
        dose=visits.dose - 3 * is_after_landmark,
        time=visits.time + 0.4 * is_after_landmark,
    )
    expected = fit.predict_risk(visits[~is_after_landmark].drop(columns=["event_time", "event"]), 1.5, 2)
    pd.testing.assert_frame_equal(fit.predict_risk(altered, 1.5, 2), expected)


def test_switching_with_a_neural_gate_a_fixed_rate_and_no_survival_submodel():
    visits = simulate_dynamic_cohort(120, rate=0.5)
    data = pj.JointData(visits, survival=None, membership="~ x + time", random="~ 1")
    fixed = {("membership", "switching_rate"): 0.5}
    fit = pj.fit(data, 2, switching="sticky", gate=pj.NeuralGate(hidden=(2,), scale=0.5), fixed=fixed, starts=4)
    assert fit.converged
    assert fit.estimates.set_index("term").estimate["switching_rate"] == 0.5
    truth = visits.set_index(["id", "time"]).truth
    assert (fit.reorder(match_classes(fit.classes, truth)).classes != truth).mean() < 0.03


def test_a_time_varying_covariate_needs_no_marker():
    data = pj.JointData(
        simulate_dynamic_cohort(300, dose=0.6), longitudinal=None, survival="Surv(event_time, event) ~ varying(dose)"
    )
    dose = pj.fit(data, 1).estimates.set_index("term").loc["dose"]
    assert abs(dose.estimate - 0.6) < 3 * dose.se < 0.3


@pytest.mark.parametrize(
    ("formulas", "options", "message"),
    [
        ({}, {"association": "value", "method": "em"}, "method='em' cannot be combined"),
        ({}, {"switching": "sticky", "method": "svi", "batch_size": 10}, "batch_size cannot be combined"),
        ({}, {"switching": "sticky", "covariance": "specific"}, "covariance='specific' cannot be combined"),
        ({}, {"association": "value", "link": "splines"}, "link='splines' cannot be combined with association"),
        ({}, {"switching": "sticky", "schedule": 1e-5}, "Give a wider schedule"),
        ({"survival": "Surv(entry, event_time, event) ~ 1"}, {"switching": "sticky"}, "Delayed entry cannot"),
        ({"survival": None}, {"association": "value"}, "needs a survival formula"),
        ({"random": "~ 0"}, {"association": "effects"}, "needs random effects"),
        ({"random": "~ time + I(time**2) + I(time**3)"}, {"association": "value"}, "at most 3 random effects"),
        ({"longitudinal": ["y ~ time", "dose ~ time"]}, {"switching": "independent"}, "exactly one marker"),
        ({"profile": "~ x"}, {"association": "value"}, "profile cannot be combined"),
    ],
)
def test_unsupported_combinations_are_refused_by_name(formulas, options, message):
    with pytest.raises(pj.DataError, match=message):
        pj.fit(pj.JointData(simulate_dynamic_cohort(60, entry=True), **formulas), 2, **options)


def test_an_overflowing_hazard_does_not_increase_the_likelihood():
    """With only the cumulative hazard clamped, a path could gain an unbounded log hazard at its last occasion."""
    likelihood = bind_likelihood(CONFIGURATIONS["varying"].data, 2, switching="independent")
    model = likelihood.model
    point = model.layout.start.clone()
    likelihood.adapt(model.unpack_params(point[None]))
    initial_loglik = likelihood.compute_log_likelihood(model.unpack_params(point[None])).sum()
    point[next(slot.span.stop - 1 for slot in model.layout.slots if slot.name == "survival.log_shape")] = 30.0
    assert likelihood.compute_log_likelihood(model.unpack_params(point[None])).sum() < initial_loglik + 100


def test_init_from_another_hazard_family_keeps_the_level_of_the_hazard():
    """The baseline in the user's units is that of a marker value of 0, which depends on the association."""
    configuration, weibull = CONFIGURATIONS["value-entry"], fit_configuration("value-entry")
    fit = pj.fit(configuration.data, **configuration.options, hazard="splines", hazard_knots=1, init=weibull)
    assert fit.loglik > weibull.loglik - 2
    # The search can recover from a poor start, so check the start too. A level at marker 0 is off by exp(0.3 * 11).
    model = fit.record.model
    start = model.transfer_params(weibull.record.model, weibull.record.point)
    start_loglik = fit.record.fitted.compute_log_likelihood(model.unpack_params(start[None])).sum()
    assert start_loglik > weibull.loglik - 5
