"""The three-step methods, against simulated truth."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import pyrojlcm as pj
from pyrojlcm.evaluation import three_step
from pyrojlcm.simulation import match_classes
from tests.configurations import CONFIGURATIONS, fit_configuration

CLASS_DIFFERENCE = 1.5  # in SDs of the external variable, so also its log odds ratio


@cache
def fit_overlapping_classes():
    """Return a fit whose classes overlap, and its subjects with a variable that depends on the true class alone."""
    cohort = pj.simulate("linear-gate", 6000, seed=0, visits=2)
    with pytest.warns(pj.ConvergenceWarning, match="visits do not identify"):  # which does not affect the classes
        fit = pj.fit(cohort.data, **cohort.options)
    fit = fit.reorder(match_classes(fit.class_probabilities, cohort.truth.classes))
    truth = cohort.truth.classes
    return fit, truth.to_frame("truth").assign(
        w=CLASS_DIFFERENCE * (truth - 1) + np.random.default_rng(7).normal(size=len(truth))
    )


def test_predictors_are_unbiased_where_assigned_classes_are_not():
    fit, subjects = fit_overlapping_classes()
    row = fit.class_predictors("~ w", subjects.reset_index()).set_index("term").loc["w"]
    naive, se = three_step.fit_class_regression(np.eye(2)[fit.classes - 1], subjects[["w"]].to_numpy())
    assert abs(row.estimate - CLASS_DIFFERENCE) < 2.5 * row.se < 0.25
    assert CLASS_DIFFERENCE - naive[0, 1] > 5 * se[0, 1]


def test_outcomes_are_unbiased_where_assigned_classes_are_not():
    fit, subjects = fit_overlapping_classes()
    table = fit.class_outcome("w", subjects.reset_index())
    assert (abs(table.estimate - [0, CLASS_DIFFERENCE]) < 2.5 * table.se).all()
    assert CLASS_DIFFERENCE - subjects.w.groupby(fit.classes).mean().diff()[2] > 5 * np.hypot(*table.se)
    assert table.pvalue[0] < 1e-10


def test_an_input_of_the_gate_does_not_bias_the_correction():
    fit, subjects = fit_overlapping_classes()
    x = fit.record.model.encoder.membership_columns[0]
    expected = fit.record.data.table.groupby("id")[x].first().groupby(subjects.truth).mean()
    table = fit.class_outcome(x)
    assert (abs(table.estimate - expected.to_numpy()) < 2.5 * table.se).all()


def test_intervals_cover_when_the_misclassification_is_known():
    rng, matrix, covered = np.random.default_rng(1), np.array([[0.8, 0.2], [0.1, 0.9]]), []
    for _ in range(200):
        x = rng.normal(3, 2, (600, 1))
        true_classes = (rng.random(600) < expit(0.5 * x[:, 0] - 1.5)).astype(int)
        assigned = np.eye(2)[(rng.random(600) < matrix[true_classes, 1]).astype(int)]
        estimate, se = three_step.fit_class_regression(assigned @ matrix.T, x)
        outcome = 2 * true_classes[:, None] + x + rng.normal(size=x.shape)
        means, covariance = three_step.compute_corrected_means(assigned @ np.linalg.inv(matrix), outcome, x)
        z_score = (means[1, 0] - means[0, 0] - 2) / np.sqrt([1, -1] @ covariance @ [1, -1])
        covered.append(np.abs([*((estimate - [-1.5, 0.5]) / se)[0], z_score]) < 1.96)
    np.testing.assert_allclose(np.mean(covered, 0), 0.95, atol=0.04)


def test_without_misclassification_three_classes_match_the_tables_log_odds():
    counts = np.array([[30, 20, 10], [10, 25, 40]])
    group, true_classes = (np.repeat(axis.ravel(), counts.ravel()) for axis in np.indices(counts.shape))
    estimate, se = three_step.fit_class_regression(np.eye(3)[true_classes], group[:, None].astype(float))
    np.testing.assert_allclose(estimate[:, 1], np.diff(np.log(counts[:, 1:] / counts[:, :1]), axis=0)[0], rtol=1e-6)
    np.testing.assert_allclose(se[:, 1], np.sqrt((1 / counts[:, 1:] + 1 / counts[:, :1]).sum(0)), rtol=1e-6)


def test_descriptions_weight_by_the_class_probabilities_and_skip_missing_values():
    fit, subjects = fit_configuration("constant"), CONFIGURATIONS["constant"].visits.groupby("id").first()
    extra_columns = pd.DataFrame(
        {"arm": subjects.trt.map({0: "placebo", 1: "drug"}), "age": subjects.x.where(subjects.x < 1)}
    )
    table = fit.describe_classes(["arm", "age"], extra_columns).query("`class` == 2").set_index("variable")
    weights, is_observed = fit.class_probabilities[2], extra_columns.age.notna()
    assert table.loc["arm", "level"].tolist() == ["drug", "placebo"]
    assert table.loc["arm", "mean"].iloc[0] == pytest.approx(np.average(subjects.trt, weights=weights))
    assert table.loc["age", "sd"] == pytest.approx(
        np.cov(extra_columns.age[is_observed], aweights=weights[is_observed], ddof=0) ** 0.5
    )
    assert {"x", "trt"} <= set(fit.describe_classes().variable) - {"y"} == set(fit.describe_classes().variable)
    shares = fit.class_outcome("arm", extra_columns, adjust="~ x")
    np.testing.assert_allclose(shares.groupby("class").estimate.sum(), 1)
    assert shares.pvalue[0] == pytest.approx(fit.class_outcome("trt", adjust="~ x").pvalue[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.describe_classes("y"), "'y' differs between the rows"),
        (lambda fit: fit.class_outcome("trtt"), "Did you mean 'trt'"),
        (lambda fit: fit.class_outcome("entry"), "must vary"),
        (lambda fit: fit.class_predictors("~ time"), "one value per subject"),
        (lambda fit: fit.class_predictors("~ label", fit.classes.rename("label").to_frame()), "separates the classes"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    with pytest.raises(pj.DataError, match=message):
        call(fit_configuration("constant"))
