"""An empty date is a change that never happens, and a date that was not planned is hidden before it passes."""

import numpy as np
import pandas as pd
import pytest

import pyrojlcm as pj
from tests.dynamic.time_terms import compute_risks, compute_survival_loglik, fit_hazard, simulate_dated_cohort

STEP = "varying(I(time >= date))"
PLANNED = simulate_dated_cohort(300)
OBSERVED = PLANNED.assign(date=PLANNED.date.where(PLANNED.date < PLANNED.event_time))


def has_changed(subject, time):
    return time >= subject.date


@pytest.fixture(scope="module")
def observed_fit():
    return fit_hazard(OBSERVED, STEP)


def test_subjects_with_an_empty_date_never_change(observed_fit):
    assert observed_fit.loglik == pytest.approx(compute_survival_loglik(observed_fit, has_changed, PLANNED), abs=1e-6)


def test_empty_date_may_be_multiplied_by_its_step():
    expected = fit_hazard(PLANNED, "varying(pmax(time - date, 0))").loglik
    assert fit_hazard(OBSERVED, "varying(I(time >= date):I(time - date))").loglik == pytest.approx(expected)


def test_one_row_per_subject_is_sufficient(observed_fit):
    assert fit_hazard(OBSERVED.query("time == 0"), STEP).loglik == pytest.approx(observed_fit.loglik)


def test_no_event_after_the_date_is_flagged():
    with pytest.warns(pj.ConvergenceWarning) as caught:
        fit_hazard(OBSERVED.assign(event=OBSERVED.event & OBSERVED.date.isna()), STEP)
    assert any("hazard ratio of 'I(time >= date)'" in str(warning.message) for warning in caught)


def test_observed_date_after_the_landmark_is_hidden(observed_fit, tmp_path):
    observed_fit.save(tmp_path / "model.pyrojlcm")
    new_visits = PLANNED.query("id < 10")
    expected = compute_risks(observed_fit, lambda subject, time: subject.date <= 2, new_visits, 2, 5)
    risks = pj.load(tmp_path / "model.pyrojlcm").predict_risk(new_visits, 2, 3, draws=0).risk
    np.testing.assert_allclose(risks, expected, atol=1e-8)


@pytest.mark.parametrize(
    ("date", "expected"),
    [
        (PLANNED.date, []),
        (PLANNED.date.where(PLANNED.trt == 1), []),
        (OBSERVED.date, ["date"]),
        (OBSERVED.date.fillna(7), ["date"]),
        (OBSERVED.date.fillna(PLANNED.event_time), ["date"]),
        (OBSERVED.date.fillna(PLANNED.event_time + 1), ["date"]),
        (OBSERVED.date.fillna(PLANNED.date.where(PLANNED.id < 12)), ["date"]),
    ],
)
def test_fitted_dates_are_classified(date, expected):
    data = pj.JointData(PLANNED.assign(date=date), survival=f"Surv(event_time, event) ~ {STEP}")
    assert data.encoder.model_columns.observed_dates == expected


def test_class_survival_accepts_an_empty_date(observed_fit):
    empty_curve, late_curve = (observed_fit.class_survival([2, 5], {"date": date}, draws=0) for date in (np.nan, 5.5))
    np.testing.assert_allclose(empty_curve.survival, late_curve.survival)


def test_score_test_equals_that_with_a_row_at_each_date():
    rows = OBSERVED.dropna().drop_duplicates("id")
    visits = pd.concat([OBSERVED, rows.assign(time=rows.date, y=np.nan)]).eval("changed = time >= date")
    expected = fit_hazard(visits, "varying(changed)", "y ~ time", "~ 1").score_test().statistic
    assert fit_hazard(OBSERVED, STEP, "y ~ time", "~ 1").score_test().statistic == pytest.approx(expected, rel=1e-3)


def test_time_factor_loads_when_the_saved_time_range_is_rounded(tmp_path):
    data = pj.JointData(PLANNED.eval("time = time + 0.01234"), longitudinal="y ~ C(time)", random="~ 1", survival=None)
    pj.fit(data, G=1, progress=False).save(tmp_path / "model.pyrojlcm")
    assert len(pj.load(tmp_path / "model.pyrojlcm").class_trajectories(draws=0)) == 3


@pytest.mark.parametrize("placeholder_date", [999, 1e9, np.inf])
def test_a_very_late_date_equals_an_empty_one(observed_fit, placeholder_date):
    assert fit_hazard(OBSERVED.fillna({"date": placeholder_date}), STEP).loglik == pytest.approx(observed_fit.loglik)


def test_a_negative_code_is_not_a_date():
    with pytest.raises(pj.DataError, match="'date' has the values -99"):
        fit_hazard(OBSERVED.fillna({"date": -99}), STEP)


@pytest.mark.parametrize("scale", [1, 12])
def test_a_date_may_be_on_a_column_that_is_linear_in_time(observed_fit, scale, tmp_path):
    def convert_to_ages(visits):
        return visits.assign(onset_age=scale * (visits.age0 + visits.date), age=scale * visits.age)

    fit = fit_hazard(convert_to_ages(OBSERVED), "varying(I(age >= onset_age))")
    assert fit.loglik == pytest.approx(observed_fit.loglik)
    fit.save(tmp_path / "model.pyrojlcm")
    new_visits = PLANNED.query("id < 20 and (id > 3 or time > 0)")
    for landmark in (1, 3):
        risks = pj.load(tmp_path / "model.pyrojlcm").predict_risk(convert_to_ages(new_visits), landmark, 2, draws=0)
        expected = observed_fit.predict_risk(new_visits, landmark, 2, draws=0)
        np.testing.assert_allclose(risks.risk, expected.risk, atol=1e-5)


def test_a_date_must_be_a_number():
    with pytest.raises(pj.DataError, match="'date' must hold numbers"):
        fit_hazard(OBSERVED.assign(date="never"), STEP)


@pytest.mark.parametrize("term", ["I(age >= age0 + date)", "I(age >= 65)"])
def test_a_step_on_a_rounded_age_is_refused(term):
    visits = simulate_dated_cohort(100, visit_times=(0.0, 1.737, 4.113)).round({"age": 2})
    with pytest.raises(pj.DataError, match="'age' is linear in 'time' except for rounding"):
        fit_hazard(visits, f"varying({term})")
    assert len(pj.JointData(visits, survival="Surv(event_time, event) ~ varying(age + I(dose > 0.5))")) == 100
