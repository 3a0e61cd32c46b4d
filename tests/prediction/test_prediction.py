"""Predictions against brute force from the reported estimates, and against simulated truth."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import pyrojlcm as pj
from pyrojlcm.diagnostics import score_test
from pyrojlcm.estimates import uncertainty
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, FORMULAS, fit_configuration

VISITS = CONFIGURATIONS["constant"].visits


@cache
def get_estimate(fit, term, group=None, **filters):
    rows = fit.estimates[(fit.estimates.term == term) & (fit.estimates["class"].fillna(group or 0) == (group or 0))]
    return rows[(rows[list(filters)] == list(filters.values())).all(axis=1)].estimate.item()


def get_marker_moments(fit, group, times, trt):
    """Return the mean, the random-effects design and covariance, and the residual variance of the 'constant' model."""
    coefficients = {
        term: get_estimate(fit, term, group, submodel="longitudinal") for term in ("Intercept", "time", "trt")
    }
    sd = np.array([get_estimate(fit, "sd(Intercept)"), get_estimate(fit, "sd(time)")])
    covariance = np.outer(sd, sd) * np.where(np.eye(2), 1, get_estimate(fit, "cor(Intercept, time)"))
    mean = coefficients["Intercept"] + coefficients["time"] * times + coefficients["trt"] * trt
    return mean, np.c_[np.ones(len(times)), times], covariance, get_estimate(fit, "residual_sd") ** 2


def get_event_distribution(fit, group, trt):
    shape = get_estimate(fit, "shape", group)
    scale = get_estimate(fit, "scale", group) * np.exp(-get_estimate(fit, "trt", submodel="survival") * trt / shape)
    return stats.weibull_min(shape, scale=scale)


def compute_reference_prediction(fit, rows, landmark, future_time):
    """Return the class weights at a landmark, and each class's Gaussian for a measurement at a later time."""
    rows, weights, gaussians = rows[rows.time <= landmark], [], []
    for group, log_odds in enumerate([0, get_estimate(fit, "Intercept", 2, submodel="membership")], 1):
        mean, design, effects, residual_variance = get_marker_moments(
            fit, group, np.r_[rows.time, future_time], rows.trt.iloc[0]
        )
        joint = design @ effects @ design.T + residual_variance * np.eye(len(mean))
        density = stats.multivariate_normal(mean[:-1], joint[:-1, :-1]).pdf(rows.y)
        weights.append(np.exp(log_odds) * density * get_event_distribution(fit, group, rows.trt.iloc[0]).sf(landmark))
        gain = np.linalg.solve(joint[:-1, :-1], joint[:-1, -1])
        gaussians.append(
            stats.norm(mean[-1] + gain @ (rows.y - mean[:-1]), (joint[-1, -1] - gain @ joint[-1, :-1]) ** 0.5)
        )
    return np.array(weights) / sum(weights), gaussians


@pytest.fixture
def ambiguous_subject():
    """A subject whose class is ambiguous at time 0.5."""
    probabilities = fit_configuration("constant").predict_class(VISITS, landmark=0.5)[1]
    return VISITS[VISITS.id == (probabilities - 0.5).abs().idxmin()]


def test_risk_is_bayes_rule(ambiguous_subject):
    fit = fit_configuration("constant")
    curves = [get_event_distribution(fit, group, ambiguous_subject.trt.iloc[0]) for group in (1, 2)]
    expected = compute_reference_prediction(fit, ambiguous_subject, 0.5, 3)[0] @ [
        1 - curve.sf(3.5) / curve.sf(0.5) for curve in curves
    ]
    row = fit.predict_risk(ambiguous_subject, 0.5, 3).iloc[0]
    assert list(row.index) == ["subject", "landmark", "horizon", "cause", "risk", "lower", "upper"]
    assert row.lower < row.risk == pytest.approx(expected)
    assert row.upper > row.risk


def test_a_future_marker_is_a_mixture_of_conditional_gaussians(ambiguous_subject):
    fit = fit_configuration("constant")
    weights, gaussians = compute_reference_prediction(fit, ambiguous_subject, 0.5, 3)
    row = fit.predict_marker(ambiguous_subject, 3, 0.5, draws=0, level=0.9).iloc[0]
    assert row["mean"] == pytest.approx(weights @ [gaussian.mean() for gaussian in gaussians])
    assert weights @ [gaussian.cdf([row.lower, row.upper]) for gaussian in gaussians] == pytest.approx([0.05, 0.95])
    mean_row = fit.predict_marker(ambiguous_subject, 3, 0.5, interval="mean", level=0.9).iloc[0]
    assert row.lower < mean_row.lower < row["mean"] < mean_row.upper < row.upper


def test_held_out_scores_match_the_reference():
    fit, rows, scores, errors = fit_configuration("constant"), VISITS[VISITS.id <= 10].query("event_time > 1"), [], []
    for _, subject_rows in rows.groupby("id"):
        end, event, weights = (
            subject_rows.event_time.iloc[0],
            subject_rows.event.iloc[0],
            compute_reference_prediction(fit, subject_rows, 1, 2)[0],
        )
        curves = [get_event_distribution(fit, group, subject_rows.trt.iloc[0]) for group in (1, 2)]
        density = [(curve.pdf(end) if event and end <= 5 else curve.sf(min(end, 5))) / curve.sf(1) for curve in curves]
        scores.append(np.log(weights @ density))
        for visit in subject_rows.query("1 < time <= 5").itertuples():
            errors.append(
                visit.y
                - weights
                @ [gaussian.mean() for gaussian in compute_reference_prediction(fit, subject_rows, 1, visit.time)[1]]
            )
    row = fit.evaluate(rows, 1, 4, replicates=0).iloc[0]
    assert row.log_score == pytest.approx(np.mean(scores))
    assert row.marker_rmse == pytest.approx(np.sqrt(np.mean(np.square(errors))))


@pytest.mark.parametrize(("name", "transform"), [("constant", lambda y: y), ("link", lambda y: np.exp(y / 8))])
def test_measurement_intervals_cover_new_subjects(name, transform):
    visits = simulate_two_classes(1500, seed=5, transform=transform).query("event_time > 1")
    visits = visits.assign(time=visits.time.mask(visits.time.between(1.8, 2.1), 1.95))
    predicted = fit_configuration(name).predict_marker(visits, 1.95, 1, level=0.9, draws=40)
    merged = predicted.merge(visits.rename(columns={"id": "subject"}), on=["subject", "time"])
    assert merged.y.between(merged.lower, merged.upper).mean() == pytest.approx(0.9, abs=0.04)
    assert abs((merged.y - merged["mean"]).mean()) < 0.05 * merged.y.std()


def test_trajectories_through_a_link_are_means_on_the_markers_scale():
    table = fit_configuration("link").class_trajectories(2, {"trt": 0}, draws=0)
    variance = 1 + 2 * 2 * 0.3 * 0.3 + 4 * 0.3**2 + 0.6**2
    np.testing.assert_allclose(np.sort(table["mean"]), np.exp(np.array([8, 15.6]) / 8 + variance / 128), rtol=0.04)


def test_class_curves_match_the_reference():
    fit, times = fit_configuration("constant"), np.array([2.0, 3.0])
    survival, trajectories = fit.class_survival(times, {"trt": 1}, 1.5), fit.class_trajectories(times, {"trt": 1})
    for group in 1, 2:
        curve = get_event_distribution(fit, group, 1)
        np.testing.assert_allclose(survival[survival["class"] == group].survival, curve.sf(times) / curve.sf(1.5))
        expected = get_marker_moments(fit, group, times, 1)[0]
        np.testing.assert_allclose(trajectories[trajectories["class"] == group]["mean"], expected)


def test_competing_incidence_is_the_integral_and_starts_at_the_first_entry():
    visits = simulate_two_classes(competing=True, entry=True)
    data = pj.JointData(visits, survival="Surv(entry, event_time, event) ~ 1", causes={1: "death", 2: "dropout"})
    fit, start = pj.fit(data, 1), 0.0  # the first entry, rounded down
    assert 0 < visits.entry.min() < 0.2
    death, dropout = (
        stats.weibull_min(get_estimate(fit, "shape", 1, cause=cause), scale=get_estimate(fit, "scale", 1, cause=cause))
        for cause in ("death", "dropout")
    )
    table, survival_at_start = fit.class_survival(6, draws=0), death.sf(start) * dropout.sf(start)
    expected = integrate.quad(lambda time: death.pdf(time) * dropout.sf(time), start, 6)[0] / survival_at_start
    assert table.incidence[0] == pytest.approx(expected, abs=1e-4)
    assert table.survival[0] == pytest.approx(death.sf(6) * dropout.sf(6) / survival_at_start)
    assert (table.given_time == start).all()


def test_residuals_and_random_effects_match_the_reference():
    fit, rows = fit_configuration("constant"), VISITS[VISITS.id == 3]
    marginal, effects = 0, 0
    for group, weight in fit.class_probabilities.loc[3].items():
        mean, design, covariance, residual_variance = get_marker_moments(
            fit, group, rows.time.to_numpy(), rows.trt.iloc[0]
        )
        joint = design @ covariance @ design.T + residual_variance * np.eye(len(rows))
        marginal += weight * mean
        effects += weight * covariance @ design.T @ np.linalg.solve(joint, rows.y - mean)
    table = fit.residuals().query("subject == 3")
    np.testing.assert_allclose(fit.random_effects().query("subject == 3").estimate, effects)
    np.testing.assert_allclose(table.residual_marginal, rows.y - marginal)
    np.testing.assert_allclose(table.fitted_subject, marginal + design @ effects)


def test_a_class_seen_only_early_is_marked_beyond_its_data():
    visits = simulate_two_classes(scale=(1.0, 9.0), shape=(4.0, 1.6)).query("time < event_time")
    fit = pj.fit(pj.JointData(visits, **FORMULAS), 2)
    for table in fit.class_trajectories([1, 3.5], draws=0), fit.class_survival([1, 3.5], draws=0):
        assert table.observed.tolist() == [True, False, True, True]


def test_results_do_not_depend_on_the_chunk_size(monkeypatch):
    fit = fit_configuration("two-markers-diagonal")

    def compute_results():
        predicted = fit.predict_risk(VISITS, [1, 2], 2, draws=9), fit.predict_marker(VISITS, [2, 3], 1, draws=9)
        return *predicted, fit.residuals(), fit.random_effects(), fit.evaluate(None, 1, 3, replicates=5)

    expected = compute_results()
    monkeypatch.setattr(uncertainty, "MAX_CHUNK_SIZE", 100)
    for actual, expected_table in zip(compute_results(), expected, strict=True):
        pd.testing.assert_frame_equal(actual, expected_table)


def test_a_landmark_before_the_first_visit_uses_the_covariates_alone():
    table = fit_configuration("constant").predict_risk(VISITS, 0, 3, draws=0)
    assert table.risk.round(12).nunique() == VISITS.trt.nunique()


def test_extrapolation_emits_a_warning():
    fit = fit_configuration("constant")
    with pytest.warns(pj.DataWarning, match="past all fitted follow-up"):
        fit.predict_risk(VISITS, 1, 50, draws=0)
    with pytest.warns(pj.DataWarning, match="past all fitted visits"):
        fit.predict_marker(VISITS, 50, draws=0)


def test_a_changing_covariate_is_derived_from_time_or_rejected():
    visits = VISITS.assign(months=12 * VISITS.time, dose=np.sin(VISITS.time * VISITS.id))
    fit = pj.fit(pj.JointData(visits, **FORMULAS | {"longitudinal": "y ~ months + trt", "mixture": "~ months"}), 2)
    expected = fit_configuration("constant").predict_marker(visits, 3, 1, draws=0)["mean"]
    np.testing.assert_allclose(fit.predict_marker(visits, 3, 1, draws=0)["mean"], expected, atol=0.01)
    fit = pj.fit(pj.JointData(visits, longitudinal="y ~ time + dose"), 1)
    with pytest.raises(pj.DataError, match="'dose' changes over time"):
        fit.predict_marker(visits, 3, 1)
    assert fit.evaluate(None, 1, 2, replicates=0)[["brier", "marker_rmse"]].isna().iloc[0].tolist() == [False, True]


def test_the_score_test_rejects_under_shared_effects_but_not_under_a_correct_model():
    assert pj.fit(pj.simulate("shared-effects", 500).data, 1).score_test().pvalue < 1e-3
    assert fit_configuration("constant").score_test().pvalue > 0.05
    assert fit_configuration("two-markers-diagonal").score_test().df == 3


def test_martingale_residuals_follow_a_varying_covariate():
    visits = VISITS.assign(dose=np.sin(VISITS.time * VISITS.id) + VISITS.event * VISITS.time / 4)
    record = pj.fit(pj.JointData(visits, survival="Surv(event_time, event) ~ varying(dose)"), 1, mode="mle").record
    actual = record.fitted.map_shards(score_test._compute_martingale_residuals, record.estimate)
    assert actual.sum().item() == pytest.approx(0, abs=0.01)  # the score of the hazard's level, at its maximum


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("constant", lambda fit: fit.predict_risk(VISITS, -1, 1), "landmark=-1 is not valid"),
        ("constant", lambda fit: fit.predict_risk(VISITS, 1, [1, np.nan]), "horizon=.* is not valid"),
        ("constant", lambda fit: fit.predict_risk(VISITS, "soon", 1), "landmark='soon'"),
        ("constant", lambda fit: fit.predict_risk(VISITS, 1, 1, level=95), "level=95"),
        ("constant", lambda fit: fit.predict_risk(VISITS, 1, 1, draws=-1), "draws=-1"),
        ("constant", lambda fit: fit.predict_marker(VISITS, 3, [1, 2]), "landmark takes one time"),
        ("constant", lambda fit: fit.class_survival(1, given_time=2), "start at given_time=2"),
        ("constant", lambda fit: fit.class_survival(covariates={"trt": [0, 1]}), "one value for each column"),
        ("constant", lambda fit: fit.class_trajectories(covariates={"trx": 1}), "Did you mean 'trt'"),
        ("constant", lambda fit: pj.Fit(replace(fit.record, data=None)).residuals(), "include_data"),
        ("trajectories-alone", lambda fit: fit.predict_risk(VISITS, 1, 1), "needs a model of the event"),
        ("trajectories-alone", lambda fit: fit.score_test(), "needs an event"),
        ("survival-alone", lambda fit: fit.class_trajectories(), "needs a marker"),
    ],
)
def test_invalid_arguments_are_named(name, call, message):
    with pytest.raises(pj.DataError, match=message):
        call(fit_configuration(name))
