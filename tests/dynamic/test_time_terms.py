"""Hazard terms that are functions of time are evaluated at the true times, and not at the visits."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

import pyrojlcm as pj
from pyrojlcm.data.time_terms import find_breakpoints
from tests.dynamic.time_terms import (
    build_hazard,
    compute_risks,
    compute_survival_loglik,
    fit_hazard,
    get_estimates,
    integrate_hazard,
    simulate_dated_cohort,
)

VISITS = simulate_dated_cohort(80)
NEW_VISITS = VISITS.query("id < 8")
STEP = "I(time >= date)"
COVARIATES = {
    STEP: lambda subject, time: time >= subject.date,
    "I(age > 65)": lambda subject, time: subject.age0 + time > 65,
    "I(abs(time - date) > 0.05 & time > 1)": lambda subject, time: abs(time - subject.date) > 0.05 and time > 1,
    "I((time - date)^2 > 0.0025 & time > 1)": lambda subject, time: abs(time - subject.date) > 0.05 and time > 1,
    "trt:ceil(time)": lambda subject, time: subject.trt * np.ceil(time),
    "pmax(time - date, 0)": lambda subject, time: max(time - subject.date, 0),
    "trt:time": lambda subject, time: subject.trt * time,
    "trt:log(time + 1)": lambda subject, time: subject.trt * np.log(time + 1),
    "I(age - 64)": lambda subject, time: subject.age0 + time - 64,
}


@pytest.fixture(scope="module")
def large_fit():
    return fit_hazard(simulate_dated_cohort(1500), f"varying({STEP})")


def test_step_between_visits_recovers_the_hazard_ratio(large_fit):
    assert large_fit.hazard_ratios.hazard_ratio.item() == pytest.approx(4.18, rel=0.05)


@pytest.mark.parametrize("term", COVARIATES)
def test_likelihood_and_risks_equal_adaptive_quadrature(term):
    fit = fit_hazard(VISITS, f"varying({term})")
    assert fit.loglik == pytest.approx(compute_survival_loglik(fit, COVARIATES[term], VISITS), abs=1e-4)
    expected = compute_risks(fit, COVARIATES[term], NEW_VISITS, 0.5, 5.5)
    np.testing.assert_allclose(fit.predict_risk(NEW_VISITS, 0.5, 5, draws=0).risk, expected, atol=1e-5)


def test_changing_covariate_in_a_time_term_is_carried_forward():
    def compute_covariate(subject, time):
        times, doses = histories[subject.id]
        return doses[np.searchsorted(times, time) - 1] * time

    histories = {key: (rows.time.to_numpy(), rows.dose.to_numpy()) for key, rows in VISITS.groupby("id")}
    fit = fit_hazard(VISITS, "varying(dose:time)")
    assert fit.loglik == pytest.approx(compute_survival_loglik(fit, compute_covariate, VISITS), abs=1e-4)


def test_event_tied_with_the_date_follows_the_comparison():
    visits = VISITS.assign(date=VISITS.date.mask(VISITS.id % 5 == 0, VISITS.event_time))
    expected = compute_survival_loglik(fit := fit_hazard(visits, f"varying({STEP})"), COVARIATES[STEP], visits)
    assert fit.loglik == pytest.approx(expected, abs=1e-4)
    assert fit_hazard(visits.assign(date=visits.date + 1e-14), f"varying({STEP})").loglik == pytest.approx(expected)


def test_class_survival_changes_at_the_given_date(large_fit):
    subject = SimpleNamespace(date=1.3, age0=0)
    hazard = build_hazard(large_fit, COVARIATES[STEP], subject)
    expected = [np.exp(-integrate_hazard(hazard, subject, 0, time)) for time in (1, 3)]
    np.testing.assert_allclose(large_fit.class_survival([1, 3], {"date": 1.3}, draws=0).survival, expected, rtol=1e-6)


def test_simulated_events_follow_the_date(large_fit):
    record = large_fit.record
    cohort = record.fitted.simulate(record.estimate, torch.Generator().manual_seed(0))
    time, has_event, date = cohort.events.time.numpy(), cohort.events.cause.numpy() > 0, cohort.baseline.date.to_numpy()
    rate_after = (has_event & (time > date)).sum() / (time - date).clip(min=0).sum()
    rate_before = (has_event & (time <= date)).sum() / np.minimum(time, date).sum()
    assert rate_after / rate_before == pytest.approx(4.18, rel=0.2)


@pytest.mark.parametrize("term", [STEP, "trt:time"])
def test_switching_with_a_common_hazard_has_the_static_risks(term):
    options = {"G": 2, "switching": "independent", "class_hazards": "common", "starts": 4}
    fit = fit_hazard(VISITS.eval("y = y + 10 * trt"), f"varying({term})", "y ~ 1", "~ 0", **options)
    np.testing.assert_allclose(get_estimates(fit), get_estimates(fit_hazard(VISITS, f"varying({term})")), rtol=5e-3)
    expected = compute_risks(fit, COVARIATES[term], NEW_VISITS, 0.5, 5.5)
    np.testing.assert_allclose(fit.predict_risk(NEW_VISITS, 0.5, 5, draws=0).risk, expected, atol=1e-5)


def test_step_in_the_marker_is_exact_under_association():
    fit = fit_hazard(VISITS, "1", f"y ~ {STEP}", "~ 0", association="value")
    intercept, step, residual_sd = get_estimates(fit, "longitudinal")
    expected = norm.logpdf(VISITS.y, intercept + step * (VISITS.time >= VISITS.date), residual_sd).sum()
    expected += compute_survival_loglik(fit, lambda subject, time: intercept + step * (time >= subject.date), VISITS)
    assert fit.loglik == pytest.approx(expected, abs=1e-4)


def test_time_as_a_factor_is_carried_forward():
    visits = VISITS.assign(period=VISITS.time.map({0: "a", 2: "b", 4: "c"}))
    expected = fit_hazard(visits, "varying(period + trt:time)").loglik
    assert fit_hazard(visits, "varying(C(time) + trt:time)").loglik == pytest.approx(expected)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.floats(0.5, 2), st.floats(-1, 1), st.sampled_from(["<", "<=", ">", ">="]))
def test_breakpoints_equal_the_roots_of_a_comparison(slope, offset, comparison):
    term = f"I({slope!r} * time + {offset!r} {comparison} date)"
    data = pj.JointData(VISITS, longitudinal=None, survival=f"Surv(event_time, event) ~ varying({term})")
    cohort, bound = data.cohort, torch.full((len(data),), 100.0, dtype=torch.float64)
    subject, time = find_breakpoints(data.encoder.model_columns, cohort, torch.arange(len(data)), -bound, bound, False)
    is_inner = time > -100
    assert subject[is_inner].tolist() == list(range(len(data)))
    np.testing.assert_allclose(time[is_inner], (cohort.baseline.date - offset) / slope, atol=1e-11)


@pytest.mark.parametrize("longitudinal", [None, "y ~ time"])
def test_step_outside_varying_is_refused(longitudinal):
    with pytest.raises(pj.DataError, match=r"Write varying\(I\(time >= date\)\)"):
        fit_hazard(VISITS, STEP, longitudinal)


def test_too_many_steps_are_refused():
    with pytest.raises(pj.DataError, match="more than 200 times"):
        fit_hazard(NEW_VISITS, "varying(floor(1000 * time))")


def test_loaded_model_evaluates_at_the_true_times(large_fit, tmp_path):
    large_fit.save(tmp_path / "model.pyrojlcm")
    expected = large_fit.predict_risk(NEW_VISITS, 0.5, 5, draws=0)
    pd.testing.assert_frame_equal(
        pj.load(tmp_path / "model.pyrojlcm").predict_risk(NEW_VISITS, 0.5, 5, draws=0), expected
    )
