"""New data and landmarks that the fitted cohort makes implausible are rejected, and extreme subjects are not."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import pyrojlcm as pj
from tests.cohorts import simulate_two_classes
from tests.shared import read_shared_table

VISITS = simulate_two_classes(150).assign(
    bili=lambda table: np.exp((table.y - 10) / 4), weight=lambda table: 70 + 9 * table.x
)
AGE_SCALE_VISITS = simulate_two_classes(150, entry=True).eval(
    "time = time + 65\nentry = entry + 65\nevent_time = event_time + 65"
)
SINGLE_SUBJECT = VISITS[VISITS.id == 1]


@cache
def fit_visits():
    roles = {"longitudinal": "log(bili) ~ time", "survival": "Surv(event_time, event) ~ weight + trt"}
    return pj.fit(pj.JointData(VISITS, **roles), 2, progress=False)


@cache
def fit_age_scale(**options):
    data = pj.JointData(AGE_SCALE_VISITS, random="~ 1", survival="Surv(entry, event_time, event) ~ 1")
    return pj.fit(data, 1, progress=False, **options)


def predict_risks(table, landmark=2, horizon=3, **options):
    return fit_visits().predict_risk(table, landmark, horizon, draws=0, **options).risk


METHODS = {
    "predict_risk": lambda fit, table, **options: fit.predict_risk(table, 2, 3, draws=0, **options),
    "predict_marker": lambda fit, table, **options: fit.predict_marker(table, 3, 2, draws=0, **options),
    "predict_class": lambda fit, table, **options: fit.predict_class(table, **options),
    "class_intervals": lambda fit, table, **options: fit.class_intervals(table, landmark=2, **options),
    "residuals": lambda fit, table, **options: fit.residuals(table, **options),
    "random_effects": lambda fit, table, **options: fit.random_effects(table, **options),
    "evaluate": lambda fit, table, **options: fit.evaluate(table, 2, 3, replicates=0, **options),
    "calibration": lambda fit, table, **options: fit.calibration(table, 2, 3, replicates=0, **options),
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_every_method_checks_markers_and_takes_the_override(method):
    with pytest.raises(pj.DataError, match=r"no column 'bili'.*Did you mean 'Bili'"):
        method(fit_visits(), VISITS.rename(columns={"bili": "Bili"}), allow_implausible=True)
    converted = VISITS.assign(bili=VISITS.bili * 17.1)
    with pytest.raises(pj.DataError, match=r"'bili'.*about 1[5-9][.\d]* times.*allow_implausible=True"):
        method(fit_visits(), converted)
    assert len(method(fit_visits(), converted, allow_implausible=True))


@pytest.mark.parametrize(
    ("table", "expression", "message"),
    [
        (VISITS, "bili = bili / 10", r"'bili'.*about 0\.(09|1)"),
        (VISITS, "weight = weight * 2.2", r"'weight'.*about 2\.[12]"),
        (VISITS, "weight = weight - 70", "'weight'.*shifted by about -70"),
        (VISITS, "trt = trt + 1", "'trt'.*coded differently"),
        (VISITS, "time = time * 365.25", "'time'.*factor near 365.25"),
        (VISITS, "time = time * 12", "'time'.*factor near 12"),
        (VISITS, "time = time / 12", "'time'.*factor near 1/12"),
        (VISITS, "time = time + 65", "'time'.*another origin"),
        (SINGLE_SUBJECT, "time = time * 365.25", "'time'.*factor near 365.25"),
        (SINGLE_SUBJECT, "bili = 999", r"'bili' is 999.0 for 1 subject \(1\)"),
        (SINGLE_SUBJECT, "bili = bili / 1000", "'bili' is"),
        (SINGLE_SUBJECT, "weight = 999", "'weight' is 999"),
        (SINGLE_SUBJECT, "trt = 9", "'trt' is 9"),
    ],
)
def test_other_units_and_missing_value_codes_are_rejected(table, expression, message):
    with pytest.raises(pj.DataError, match=message):
        predict_risks(table.eval(expression))


def test_a_smaller_unit_is_rejected_where_the_fitted_range_includes_zero():
    fit = pj.fit(pj.JointData(VISITS, survival="Surv(event_time, event) ~ x"), 1, progress=False)
    with pytest.raises(pj.DataError, match=r"'x'.*about 0\.00(09|1)"):
        fit.predict_risk(VISITS.eval("x = x / 1000"), 2, 3)


def test_exit_times_in_another_unit_are_rejected():
    with pytest.raises(pj.DataError, match=r"'event_time'.*factor near 365.25"):
        fit_visits().evaluate(VISITS.eval("event_time = event_time * 365.25"), 2, 3)


@given(count=st.integers(1, 60), factor=st.floats(1, 1.5), ascending=st.booleans())
def test_extreme_subgroups_are_predicted(count, factor, ascending):
    ids = VISITS.groupby("id").bili.mean().sort_values(ascending=ascending).index[:count]
    subgroup = VISITS[VISITS.id.isin(ids)]
    assert predict_risks(subgroup.assign(bili=subgroup.bili * factor)).between(0, 1).all()


def test_an_extreme_subject_and_long_follow_up_are_predicted():
    assert predict_risks(SINGLE_SUBJECT.assign(bili=3 * VISITS.bili.max(), weight=130)).between(0, 1).all()
    later_visits = [SINGLE_SUBJECT.assign(time=SINGLE_SUBJECT.time + 4.5 * k, bili=1e5) for k in range(1, 10)]
    assert predict_risks(pd.concat([SINGLE_SUBJECT, *later_visits])).equals(predict_risks(SINGLE_SUBJECT))


def test_an_empty_marker_column_means_not_measured():
    covariates = SINGLE_SUBJECT[["id", "weight", "trt"]][:1]
    expected = predict_risks(SINGLE_SUBJECT.assign(time=SINGLE_SUBJECT.time + 2.5))
    assert predict_risks(SINGLE_SUBJECT.assign(bili=np.nan)).equals(expected)
    assert predict_risks(covariates.assign(bili=None)).equals(expected)
    assert fit_visits().predict_class(covariates, given="covariates").shape == (1, 2)


@pytest.mark.parametrize("name", ["bili", "weight"])
def test_an_extreme_value_returns_a_risk_or_an_error(name):
    assert predict_risks(SINGLE_SUBJECT.assign(**{name: 1e6}), allow_implausible=True).between(0, 1).all()
    with pytest.raises(pj.DataError, match=f"'{name}' is 1e\\+300.*No prediction can be computed"):
        predict_risks(SINGLE_SUBJECT.assign(**{name: 1e300}), allow_implausible=True)


@pytest.mark.parametrize(("landmark", "horizon", "name"), [(730, 3, "landmark=730"), (2, 1095, "horizon=1095")])
def test_a_window_in_days_is_rejected(landmark, horizon, name):
    with pytest.raises(pj.DataError, match=f"{name}.*days and years"):
        predict_risks(SINGLE_SUBJECT, landmark, horizon)
    with pytest.warns(pj.DataWarning, match="extrapolation"):
        assert predict_risks(SINGLE_SUBJECT, landmark, horizon, allow_implausible=True).between(0, 1).all()


def test_a_window_in_years_is_rejected_by_a_model_in_days():
    in_days = VISITS.eval("time = time * 365.25\nevent_time = event_time * 365.25")
    fit = pj.fit(pj.JointData(in_days), 1, progress=False)
    with pytest.raises(pj.DataError, match=r"horizon=3.*1/365.25"):
        fit.predict_risk(in_days, 2, 3)
    assert len(fit.predict_risk(in_days, 0, 30, draws=0)) == 150


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"predict_class", "residuals", "random_effects"}))
def test_a_landmark_off_the_age_scale_is_rejected(method):
    with pytest.raises(pj.DataError, match=r"landmark=2 is long before.*another origin"):
        METHODS[method](fit_age_scale(), AGE_SCALE_VISITS)


def test_a_weibull_hazard_is_extrapolated_shortly_before_the_first_entry():
    with pytest.warns(pj.DataWarning, match=r"before the first fitted entry \(65\)"):
        assert fit_age_scale().predict_risk(AGE_SCALE_VISITS, 64, 0.5, draws=0).risk.min() > 0


@pytest.mark.parametrize("options", [{"association": "value"}, {"hazard": "piecewise"}, {"hazard": "splines"}])
def test_a_landmark_without_a_fitted_hazard_is_rejected(options):
    fit = fit_age_scale(**options)
    with pytest.raises(pj.DataError, match="landmark=64 is before the first fitted entry"):
        fit.predict_risk(AGE_SCALE_VISITS, 64, 0.5, allow_implausible="association" in options)
    if "association" in options:
        with pytest.raises(pj.DataError, match="given_time=60 is before the first fitted entry"):
            fit.class_survival(62, given_time=60)
    assert fit.predict_risk(AGE_SCALE_VISITS, 65, 2, draws=0).risk.min() > 0


@pytest.mark.parametrize(
    ("landmark", "horizon", "draws", "message"),
    [
        (range(10**10), 1, 0, "values in landmark"),
        (1, range(10**10), 0, "values in horizon"),
        (np.linspace(0, 1, 1000), np.linspace(1, 2, 1000), 0, "predictions"),
        (1, np.linspace(1, 2, 10_000), 10_000, "values per subject"),
    ],
)
def test_a_grid_past_the_limit_is_rejected(landmark, horizon, draws, message):
    with pytest.raises(pj.DataError, match=f"Too many {message}"):
        fit_visits().predict_risk(VISITS, landmark, horizon, draws=draws)


def test_a_class_curve_past_the_limit_is_rejected():
    for curve in fit_visits().class_survival, fit_visits().class_trajectories:
        with pytest.raises(pj.DataError, match="Too many values per subject"):
            curve(np.linspace(1, 2, 10_000), draws=10_000)


@pytest.mark.parametrize("name", ["constant", "link"])
def test_a_format_1_model_checks_its_marker(name):
    fit = pj.load(Path(__file__).parents[1] / "saving" / "format1" / f"{name}.pyrojlcm")
    visits = simulate_two_classes(
        transform=(lambda latent: np.exp(latent / 8)) if name == "link" else (lambda latent: latent)
    )
    visits = visits.assign(y=visits.y.abs())
    assert len(fit.predict_class(visits)) == 240
    with pytest.raises(pj.DataError, match=r"'y'.*another unit"):
        fit.predict_class(visits.assign(y=visits.y * 17.1))
    with pytest.raises(pj.DataError, match="'y' is 999"):
        fit.predict_class(visits[visits.id == 1].assign(y=999))


def test_pbc_in_other_units_is_rejected_and_its_extreme_subjects_are_not():
    visits = read_shared_table("data/pbc.csv").eval("bili = exp(logbili)")
    data = pj.JointData(visits, time="year", longitudinal="log(bili) ~ year", survival="Surv(years, dead) ~ age10")
    fit, extreme_ids = pj.fit(data, 1, progress=False), visits.groupby("id").bili.first().nlargest(20).index
    for expression in "bili = bili * 17.1", "bili = bili / 10", "year = year * 365.25":
        with pytest.raises(pj.DataError, match=f"'{expression[:4]}'"):
            fit.predict_risk(visits.eval(expression), 2, 5)
    assert len(fit.predict_risk(visits[visits.id.isin(extreme_ids)].eval("bili = 2 * bili"), 2, 5, draws=0)) == 20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, **options: fit.class_survival([365, 730], draws=0, **options), "times=730.*another unit"),
        (lambda fit, **options: fit.class_trajectories([365, 730], draws=0, **options), "times=730.*another unit"),
        (lambda fit, **options: fit.class_survival(71, given_time=70, draws=0, **options), "given_time=70"),
        (lambda fit, **options: fit.class_survival(2, {"weight": 7e4}, draws=0, **options), "'weight' to 70000.*times"),
        (lambda fit, **options: fit.class_trajectories(2, {"weight": 7e4}, draws=0, **options), "'weight' to 70000"),
        (lambda fit, **options: fit.plot.survival(covariates={"weight": 7e4}, ax=Figure(), **options), "'weight'"),
        (lambda fit, **options: fit.plot.trajectories(covariates={"weight": 7e4}, ax=Figure(), **options), "'weight'"),
    ],
)
def test_class_curves_check_their_times_and_covariates(call, message):
    with pytest.raises(pj.DataError, match=f"{message}.*allow_implausible=True"):
        call(fit_visits())
    assert call(fit_visits(), allow_implausible=True) is not None


def test_adjusted_survival_checks_its_times_and_warns_of_extrapolation():
    with pytest.raises(pj.DataError, match=r"times=730.*another unit"):
        fit_visits().adjusted_survival(730, draws=0)
    with pytest.warns(pj.DataWarning, match="extrapolation"):
        fit_visits().adjusted_survival(30, draws=0)


def test_curves_on_the_age_scale_may_start_at_zero_but_not_end_before_entry():
    assert fit_age_scale().class_survival([0, 70], given_time=0, draws=0).survival[0] == 1
    with pytest.raises(pj.DataError, match=r"times=5.*another origin"):
        fit_age_scale().class_trajectories([0, 5], draws=0)


def test_partial_dependence_checks_its_values():
    fit = pj.fit(pj.JointData(VISITS, membership="~ weight"), 2, gate="logistic", progress=False)
    pd.testing.assert_frame_equal(fit.partial_dependence("weight", 70), fit.partial_dependence("weight", [70]))
    with pytest.raises(pj.DataError, match="values sets 'weight' to 70000"):
        fit.partial_dependence("weight", [70, 7e4])
    assert len(fit.partial_dependence("weight", 7e4, allow_implausible=True)) == 2
    with pytest.raises(pj.DataError, match="No curve can be computed"):
        fit.partial_dependence("weight", 1e300, allow_implausible=True)
    with pytest.raises(pj.DataError, match="at most 10,000"):
        fit.partial_dependence("weight", range(10**12))


def test_exit_times_in_months_are_rejected_beside_visits_in_years():
    with pytest.raises(pj.DataError, match=r"'event_time'.*factor near 12"):
        fit_visits().evaluate(VISITS.eval("event_time = event_time * 12"), 2, 3)


def test_recently_enrolled_subjects_are_predicted_under_a_schedule_that_is_dense_at_first():
    schedule = np.array([0, 1 / 52, 2 / 52, 2, 4])
    visits = VISITS.assign(time=schedule[VISITS.groupby("id").cumcount()]).query("time < event_time")
    fit = pj.fit(pj.JointData(visits, random="~ 1"), 1, progress=False)
    early_risks, risks = (fit.predict_risk(table, 0.05, 2, draws=0) for table in (visits.query("time < 0.05"), visits))
    pd.testing.assert_frame_equal(early_risks, risks)
    with pytest.raises(pj.DataError, match="another unit"):
        fit.predict_risk(visits.eval("time = time / 12"), 0.05, 2, draws=0)


def test_cross_validation_names_a_level_that_a_training_fold_lacks():
    visits = VISITS.assign(site=np.where(VISITS.id == 3, "c", np.where(VISITS.id % 2, "a", "b")))
    with pytest.raises(pj.DataError, match="'site' has too few subjects with 'c'"):
        pj.cross_validate(pj.JointData(visits, longitudinal="y ~ time + site"), 1, 1, 2, folds=2, progress=False)


def test_a_standardised_covariate_and_a_recoded_indicator_are_rejected():
    visits = VISITS.assign(age=60 + 15 * VISITS.x)
    fit = pj.fit(pj.JointData(visits, survival="Surv(event_time, event) ~ age + trt"), 1, progress=False)
    with pytest.raises(pj.DataError, match=r"'age'.*standardised"):
        fit.predict_risk(visits.assign(age=visits.x), 2, 3)
    with pytest.raises(pj.DataError, match="'trt' is 2"):
        fit.predict_risk(visits[visits.id == 1].assign(trt=2), 2, 3)
