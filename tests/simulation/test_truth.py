"""Simulated cohorts have the distribution that `truth.parameters` specifies."""

from itertools import combinations

import numpy as np
import pytest
from formulaic import model_matrix
from scipy import stats
from scipy.integrate import simpson
from scipy.special import expit

from pyrojlcm.simulation import simulate

STATIC_SCENARIOS = ["two-class", "three-class", "four-class", "overlap", "quadratic-gate", "linear-gate"]


def get_true_parameters(cohort, submodel, class_number):
    table = cohort.truth.parameters
    table = table[(table["submodel"] == submodel) & (table["class"].fillna(class_number) == class_number)]
    return dict(zip(table["term"], table["value"], strict=True))


def iterate_marker_distributions(cohort):
    """Yield each subject's marker values, and their mean and covariance in each class."""
    fixed_design = model_matrix(cohort.formulas["longitudinal"], cohort.visits).rhs
    random_design = model_matrix(cohort.formulas["random"], cohort.visits)
    class_terms = []
    for class_number in cohort.truth.shares:
        params = get_true_parameters(cohort, "longitudinal", class_number)
        correlation = np.eye(random_design.shape[1])
        for (i, row_term), (j, column_term) in combinations(enumerate(random_design.columns), 2):
            correlation[i, j] = correlation[j, i] = params[f"cor({row_term}, {column_term})"]
        scaled_design = random_design.to_numpy() * [
            params[f"sd({term})"] * params.get("sd_ratio", 1) for term in random_design.columns
        ]
        class_terms.append(
            (
                fixed_design.to_numpy() @ [params[term] for term in fixed_design.columns],
                scaled_design,
                correlation,
                params,
            )
        )
    marker = cohort.visits["y"].to_numpy()
    for row_indices in cohort.visits.groupby("id").indices.values():
        moments = [
            (
                mean[row_indices],
                scaled_design[row_indices] @ correlation @ scaled_design[row_indices].T
                + params["residual_sd"] ** 2 * np.eye(len(row_indices)),
            )
            for mean, scaled_design, correlation, params in class_terms
        ]
        yield marker[row_indices], moments


@pytest.mark.parametrize("scenario", STATIC_SCENARIOS)
def test_posterior_equals_dense_densities(scenario):
    cohort = simulate(scenario, 25)
    outcomes = cohort.visits.drop_duplicates("id")
    joint_density = cohort.truth.shares.to_numpy() * [
        [stats.multivariate_normal.pdf(marker, *mean_and_covariance) for mean_and_covariance in moments]
        for marker, moments in iterate_marker_distributions(cohort)
    ]
    for class_number in cohort.truth.shares:
        params = get_true_parameters(cohort, "survival", class_number)
        weibull_arguments = outcomes["event_time"], params["shape"], 0, params["scale"]
        joint_density[:, class_number - 1] *= np.where(
            outcomes["event"], stats.weibull_min.pdf(*weibull_arguments), stats.weibull_min.sf(*weibull_arguments)
        )
    np.testing.assert_allclose(
        cohort.truth.class_probabilities, joint_density / joint_density.sum(axis=1, keepdims=True), atol=1e-9
    )


@pytest.mark.parametrize("scenario", [*STATIC_SCENARIOS, "shared-effects"])
def test_whitened_markers_are_standard_normal(scenario):
    cohort = simulate(scenario, 500)
    whitened = [
        np.linalg.solve(np.linalg.cholesky(moments[class_number - 1][1]), marker - moments[class_number - 1][0])
        for (marker, moments), class_number in zip(
            iterate_marker_distributions(cohort), cohort.truth.classes, strict=True
        )
    ]
    assert stats.kstest(np.concatenate(whitened), "norm").pvalue > 0.001
    assert stats.kstest([residuals[0] for residuals in whitened], "norm").pvalue > 0.001


@pytest.mark.parametrize("scenario", ["linear-gate", "switching"])
def test_logistic_shares_follow_the_log_odds(scenario):
    cohort = simulate(scenario, 30)
    gate_rows = cohort.visits.drop_duplicates(cohort.truth.classes.index.names)
    inputs = model_matrix(cohort.formulas["membership"], gate_rows)
    params = get_true_parameters(cohort, "membership", 2)
    np.testing.assert_allclose(cohort.truth.shares[2], expit(inputs.to_numpy() @ [params[term] for term in inputs]))


def test_shared_effects_events_follow_the_integrated_hazard():
    cohort, rng, n = simulate("shared-effects", 20_000), np.random.default_rng(1), 20_000
    params = get_true_parameters(cohort, "survival", 1)
    subject_coefficients = rng.multivariate_normal([0.507, 0.173], [[0.985, 0.055], [0.055, 0.031]], n)
    age = rng.normal(50, 10, (n, 1))
    for end in 5, 10, 14.9:
        times = np.linspace(0, end, 41)
        baseline = params["shape"] / params["scale"] * (times / params["scale"]) ** (params["shape"] - 1)
        hazard = baseline * np.exp(
            params["age"] * age
            + params["association"] * (subject_coefficients[:, :1] + subject_coefficients[:, 1:] * times)
        )
        survival_proportion = (cohort.visits.drop_duplicates("id")["event_time"] > end).mean()
        assert survival_proportion == pytest.approx(np.exp(-simpson(hazard, x=times)).mean(), abs=0.015)


def test_switching_events_follow_the_hazard_of_each_interval():
    cohort, rng, n = simulate("switching", 40_000), np.random.default_rng(1), 40_000
    x1, x3, intercept, slope = rng.normal(size=n), rng.integers(0, 2, n), rng.normal(size=n), rng.normal(size=n)
    class_params = [get_true_parameters(cohort, "survival", class_number) for class_number in (1, 2)]
    survival = np.ones(n)
    for start in np.arange(17) * 0.05:
        class2_prob = expit(-0.01 * x1 + 0.8 * start)
        interval_survival = []
        for params in class_params:
            association_term = params["association(Intercept)"] * intercept + params["association(time)"] * slope * (
                start + 0.025
            )
            interval_survival.append(np.exp(-0.05 / params["scale"] * np.exp(params["x3"] * x3 + association_term)))
        survival *= (1 - class2_prob) * interval_survival[0] + class2_prob * interval_survival[1]
    at_risk_proportion = (cohort.visits.drop_duplicates("id")["event_time"] > 0.85).mean()
    assert at_risk_proportion == pytest.approx(survival.mean() * np.exp(-0.85 / 6), abs=0.008)


def test_switching_first_visits_follow_their_class():
    cohort = simulate("switching", 10_000)
    first_visits = cohort.visits.set_index(["id", "time"]).join(cohort.truth.classes).xs(0, level="time")
    for class_number, class_rows in first_visits.groupby("class"):
        params = get_true_parameters(cohort, "longitudinal", class_number)
        residual = (class_rows["y"] - params["x1"] * class_rows["x1"]) / np.hypot(
            params["sd(Intercept)"], params["residual_sd"]
        )
        assert stats.kstest(residual, "norm").pvalue > 0.001


def test_profiles_have_their_moments_and_hazards():
    cohort = simulate("profiles", 60_000)
    for class_number, class_rows in cohort.visits.set_index("id").groupby(cohort.truth.classes):
        observed = {
            "cor(x1, x2)": class_rows["x1"].corr(class_rows["x2"]),
            "rho": class_rows["b1"].corr(class_rows["b2"]),
        }
        for normal, binary in ("x1", "b1"), ("x2", "b2"):
            observed[f"mean({normal})"], observed[f"sd({normal})"] = class_rows[normal].agg(["mean", "std"])
            observed[f"P({binary}=1)"] = class_rows[binary].mean()
        assert observed == pytest.approx(get_true_parameters(cohort, "profile", class_number), abs=0.04)

        params, covariates = get_true_parameters(cohort, "survival", class_number), class_rows[["x1", "x2", "b1", "b2"]]
        expected = (class_rows["event_time"] / params["scale"]) ** params["shape"]
        expected *= np.exp(covariates @ [params[term] for term in covariates])
        scores = covariates.mul(class_rows["event"] - expected, axis=0)
        assert (scores.mean().abs() < 4 * scores.sem()).all()
