"""Predictions, random effects and score tests against lcmm's."""

import numpy as np
import pytest

from tests.core.references import OTHER_MODELS, WEIBULL_ONE_MARKER, fit_reference_case
from tests.shared import read_shared_table

SCORE_TEST_CASES = WEIBULL_ONE_MARKER + [
    name for name in OTHER_MODELS if not name.endswith(("marker-only", "two-markers"))
]


@pytest.mark.parametrize("name", SCORE_TEST_CASES)
def test_score_statistic_matches_lcmm(name):
    fit, case = fit_reference_case(name)
    assert fit.score_test().statistic == pytest.approx(case["expected"]["score_statistic"], rel=0.01)


@pytest.mark.parametrize(("name", "df"), [("pbc-g3", 2), ("pbc-g2-competing", 4), ("paquid-g2", 3)])
def test_score_test_has_a_degree_of_freedom_per_effect_and_cause(name, df):
    assert fit_reference_case(name)[0].score_test().df == df


@pytest.mark.parametrize("name", ["pbc-g3", "pbc-g2-competing"])
def test_risks_match_dynpred(name):
    fit = fit_reference_case(name)[0]
    expected = read_shared_table("reference/dynamic-risk.csv").query("case == @name")
    actual = fit.predict_risk(fit.record.data, [1, 3], [1, 2, 5], draws=0)
    actual["cause"] = actual.cause.factorize()[0] + 1
    actual = actual.set_index(keys := ["subject", "landmark", "horizon", "cause"]).risk
    np.testing.assert_allclose(actual[expected.set_index(keys).index], expected.risk, atol=0.002)


@pytest.mark.parametrize("name", ["pbc-g3", "pbc-g2-competing", "paquid-g3"])
def test_subject_level_results_match_lcmm(name):
    fit = fit_reference_case(name)[0]
    expected = read_shared_table(f"reference/{name}-subjects.csv").set_index("subject").loc[fit.classes.index]
    order = np.argsort(-expected.filter(like="all_").mean().to_numpy())
    np.testing.assert_allclose(fit.class_probabilities, expected.filter(like="all_").iloc[:, order], atol=0.005)
    np.testing.assert_allclose(
        fit.predict_class(fit.record.data), expected.filter(like="markers_").iloc[:, order], atol=0.005
    )
    effects = expected.filter(like="effect_").dropna()
    actual = fit.random_effects().set_index("subject").estimate[effects.index].to_numpy().reshape(effects.shape)
    np.testing.assert_allclose(actual / effects.std().to_numpy(), effects / effects.std(), atol=0.01)
