"""Proportions by class, variables that are in the model, and the cleaning of users' tables."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

import pyrojlcm as pj
from pyrojlcm.evaluation.class_variables import _summarize_means
from pyrojlcm.evaluation.modeled_variables import is_modeled
from pyrojlcm.evaluation.proportions import project_onto_simplex
from pyrojlcm.evaluation.three_step import compute_corrected_means
from tests.configurations import fit_configuration
from tests.shared import read_shared_table

LIMITS = ["estimate", "lower", "upper"]


def simulate_cohort(seed, subject_count):
    """Return overlapping classes with 10% and 63% events; ``age`` and ``outside`` each differ by one SD."""
    rng = np.random.default_rng(seed)
    is_frail = rng.random(subject_count) < 0.35
    event_time = rng.exponential(np.where(is_frail, 5, 47.5))
    subjects = pd.DataFrame(
        {"id": range(subject_count), "event_time": event_time.clip(max=5), "event": (event_time < 5) * 1}
    ).assign(frail=is_frail, age=rng.normal(is_frail, 1), outside=rng.normal(is_frail, 1))
    visits = subjects.assign(time=0.0, y=rng.normal(2.5 * is_frail, 1))
    data = pj.JointData(visits, longitudinal="y ~ 1", random="~ 0", profile="~ age")
    return pj.fit(data, 2, starts=6, progress=False), subjects


@cache
def get_large_cohort():
    return simulate_cohort(0, 4000)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(-2, 2), min_size=2, max_size=5))
def test_projection_is_the_nearest_probability_vector(row):
    constraint = {"type": "eq", "fun": lambda point: point.sum() - 1}
    expected = minimize(
        lambda point: ((point - row) ** 2).sum(),
        np.full(len(row), 1 / len(row)),
        bounds=[(0, 1)] * len(row),
        constraints=constraint,
        tol=1e-12,
    ).x
    np.testing.assert_allclose(project_onto_simplex(np.array([row]))[0], expected, atol=1e-5)


@pytest.mark.parametrize(("error_rate", "truth"), [(0.2, [0.01, 0.6]), (0.0, [0.004, 0.6]), (0.2, [0.3, 0.99])])
def test_proportions_are_admissible_and_their_limits_cover(error_rate, truth):
    rng, matrix = np.random.default_rng(0), np.abs(np.eye(2) - error_rate)
    covered = []
    for _ in range(300):
        classes = rng.integers(2, size=300)
        weights = np.linalg.inv(matrix)[classes ^ (rng.random(300) < error_rate)]
        outcome = (rng.random(300) < np.take(truth, classes))[:, None] * 1.0
        means, covariance = compute_corrected_means(weights, outcome, np.empty((300, 0)))
        summary = _summarize_means(means, np.sqrt(covariance.diagonal())[:, None], outcome, weights, 0.95)
        estimate, lower, upper = (summary[name][:, 0] for name in LIMITS)
        assert (np.diff([[0, 0], lower - 1e-12, estimate, upper + 1e-12, [1, 1]], axis=0) >= -2e-12).all()
        covered.append((lower <= truth) & (truth <= upper))
    assert (np.mean(covered, 0) > 0.92).all()


@pytest.mark.parametrize("name", ["event", "age", "event_time"])
def test_modeled_outcome_matches_the_true_classes(name):
    fit, subjects = get_large_cohort()
    table, probabilities = fit.class_outcome(name), fit.class_probabilities.to_numpy()
    assert table.estimate.to_numpy() == pytest.approx(subjects[name] @ probabilities / probabilities.sum(0))
    assert (abs(table.estimate - subjects.groupby("frail")[name].mean().to_numpy()) < 2.5 * table.se).all()


def test_standard_error_of_a_profile_mean_equals_that_of_its_parameter():
    fit = get_large_cohort()[0]
    expected = fit.estimates.query("term == 'mean(age)'").se.to_numpy()
    assert fit.class_outcome("age").se.to_numpy() == pytest.approx(expected, rel=0.05)


def test_recoded_event_is_recognized():
    fit, subjects = get_large_cohort()
    copies = subjects[["id"]].assign(state=np.where(subjects.event, "dead", "alive"), days=subjects.event_time * 365)
    actual = fit.class_outcome("state", copies).query("level == 'dead'")
    np.testing.assert_allclose(actual[LIMITS], fit.class_outcome("event")[LIMITS], rtol=1e-6)
    expected = fit.class_outcome("event_time").estimate * 365
    np.testing.assert_allclose(fit.class_outcome("days", copies).estimate, expected)


def test_modeled_and_external_predictors_recover_their_log_odds():
    fit, _ = get_large_cohort()
    table = fit.class_predictors("~ event + age + outside").set_index("term").drop("Intercept")
    risks = 1 - np.exp(-5 / np.array([47.5, 5]))
    expected = [np.diff(np.log(risks / (1 - risks)))[0], 1, 1]
    assert (abs(table.estimate - expected) < 2.5 * table.se).all()
    with pytest.raises(pj.DataError, match="cannot combine 'age', which the model describes, with 'outside'"):
        fit.class_outcome("outside", adjust="~ age")


@pytest.mark.parametrize("form", ["object", "arrow", "category", "file", "text ids"])
def test_subject_tables_are_cleaned(form, tmp_path):
    fit = fit_configuration("constant")
    ids = fit.classes.index.to_numpy()
    clean = pd.DataFrame({"id": ids, "relapse": np.array(["yes", "no", None, "yes"])[ids % 4]})
    clean["dose"] = np.where(ids % 5, ids % 7 + 0.5, np.nan)
    dirty = clean.assign(relapse=np.array(["yes", "no", "", " yes"])[ids % 4])[::-1]
    match form:
        case "arrow":
            pytest.importorskip("pyarrow")
            dirty = dirty.convert_dtypes(dtype_backend="pyarrow")
        case "category":
            dirty = dirty.astype({"relapse": "category"})
        case "file":
            dirty.to_csv(dirty := tmp_path / "subjects.csv", index=False)
        case "text ids":
            dirty = dirty.astype({"id": str})

    def compute_tables(subjects):
        with pytest.warns(pj.DataWarning, match="dose"):
            outcome = fit.class_outcome("relapse", subjects, adjust="~ dose")
        return outcome, fit.describe_classes(["relapse", "dose"], subjects)

    for actual, expected in zip(compute_tables(dirty), compute_tables(clean), strict=True):
        pd.testing.assert_frame_equal(actual, expected)
    assert fit.describe_classes("relapse", dirty).level.unique().tolist() == ["no", "yes"]


def test_missing_value_codes_are_rejected_until_declared():
    fit = fit_configuration("constant")
    clean = pd.DataFrame({"id": fit.classes.index, "score": np.random.default_rng(0).normal(size=len(fit.classes))})
    clean.loc[:2, "score"] = np.nan
    coded = clean.fillna(999)
    for method, argument in (fit.class_outcome, "score"), (fit.class_predictors, "~ score"):
        with pytest.raises(pj.DataError, match=r"'score' has the values 999.*missing_values"):
            method(argument, coded)
    with pytest.warns(pj.DataWarning, match="'score' has the values 999"):
        fit.describe_classes(subjects=coded)
    actual = fit.class_outcome("score", coded, missing_values={"score": 999})
    pd.testing.assert_frame_equal(actual, fit.class_outcome("score", clean))
    described = fit.describe_classes("score", coded, allow_extreme="score")
    assert described["mean"] @ described.subjects == pytest.approx(coded.score.sum())


def test_subject_file_is_read_with_the_fitted_options(tmp_path):
    fit, subjects = get_large_cohort()
    subjects = subjects[["id"]].assign(größe=subjects.outside.round(3))
    subjects.to_csv(tmp_path / "subjects.csv", sep="|", decimal=",", encoding="cp850", index=False)
    arguments = fit.record.data.encoder.arguments | {"read_options": {"sep": "|", "decimal": ",", "encoding": "cp850"}}
    refit = pj.fit(pj.JointData(fit.record.data.table, **arguments), 2, init=fit)
    expected = refit.class_outcome("größe", subjects)
    pd.testing.assert_frame_equal(refit.class_outcome("größe", tmp_path / "subjects.csv"), expected)


def test_paquid_dementia_by_class_is_posterior_weighted():
    visits = read_shared_table("data/paquid.csv").dropna(subset="normMMSE")
    roles = {"longitudinal": "normMMSE ~ age65", "random": "~ age65", "survival": "Surv(age_init, agedem, dem) ~ CEP"}
    table = pj.fit(pj.JointData(visits, subject="ID", time="age", **roles), 2).class_outcome("dem")
    assert table.estimate.tolist() == pytest.approx([0.057, 0.561], abs=0.002)
    assert table[LIMITS].stack().between(0, 1).all()


def test_an_event_indicator_at_a_horizon_is_a_modeled_variable():
    fit, subjects = get_large_cohort()
    derived = subjects[["id"]].assign(early=(subjects.event_time < 2) * 1, rare=(subjects.id == 7) * 1)
    probabilities = fit.class_probabilities.to_numpy()
    expected = derived.early @ probabilities / probabilities.sum(0)
    assert fit.class_outcome("early", derived).estimate.to_numpy() == pytest.approx(expected)
    assert not is_modeled(fit.record, derived.rare)
