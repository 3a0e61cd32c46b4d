"""A fit's scores, and cross-validation."""

import numpy as np
import pandas as pd
import pytest

import pyrojlcm as pj
from pyrojlcm.evaluation import cross_validation, metrics
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, FORMULAS, fit_configuration

COMPETING = "logistic-competing-entry"


def test_evaluate_is_the_free_functions_on_predict_risk():
    fit, visits = fit_configuration(COMPETING), simulate_two_classes(300, seed=3, competing=True, entry=True)
    subjects, grid = visits.groupby("id").first(), np.linspace(0.2, 4, 20)
    predicted = fit.predict_risk(visits, 1, grid, draws=0)
    for cause, row in enumerate(fit.evaluate(visits, 1, 4, replicates=30).itertuples(), 1):
        risk = predicted[predicted.cause == row.cause].pivot(index="subject", columns="horizon", values="risk").values
        outcome, window = (
            (subjects.event_time, subjects.event),
            {"landmark": 1, "entry": subjects.entry, "cause": cause},
        )
        assert row.at_risk == len(subjects.query("entry <= 1 < event_time")) < len(subjects)
        assert row.brier == pytest.approx(metrics.brier_score(*outcome, risk[:, -1], horizon=4, **window))
        assert row.integrated_brier == pytest.approx(
            metrics.integrated_brier_score(*outcome, risk, horizon=grid, **window)
        )
        assert (row.auc, row.auc_lower, row.auc_upper) == pytest.approx(
            metrics.bootstrap_interval("auc", *outcome, risk[:, -1], horizon=4, replicates=30, **window)
        )


def test_a_correct_model_is_calibrated_in_new_subjects_under_delayed_entry():
    formulas = FORMULAS | {"survival": "Surv(entry, event_time, event) ~ trt"}
    fit = pj.fit(pj.JointData(simulate_two_classes(2500, entry=True), **formulas), 2)
    table = fit.calibration(simulate_two_classes(6000, seed=1, entry=True), 1.5, 4, groups=4, replicates=0)
    np.testing.assert_allclose(table.predicted, table.observed, atol=0.05)
    assert np.ptp(table.predicted) > 0.4


def test_a_window_without_cases_emits_a_warning():
    with pytest.warns(pj.DataWarning, match="undefined in 1 of 2 rows"):
        table = fit_configuration("constant").evaluate(None, 1, [1e-9, 2])
    assert table.auc.isna().tolist() == [True, False]


@pytest.mark.parametrize(("window", "message"), [((15, 1), "No subject is at risk"), ((1, 0), "positive horizon")])
def test_empty_windows_are_rejected(window, message):
    with pytest.raises(pj.DataError, match=message):
        fit_configuration("constant").evaluate(None, *window)


def test_folds_are_stratified_by_cause():
    data = CONFIGURATIONS[COMPETING].data
    counts = pd.crosstab(data.cohort.events.cause.numpy(), cross_validation.assign_folds(data, 5, 0))
    assert counts.shape == (3, 5)
    assert np.ptp(counts.to_numpy(), axis=1).max() <= 1


def test_cross_validation_learns_everything_inside_the_training_folds():
    visits, options = simulate_two_classes(), {"hazard": "piecewise", "hazard_knots": 2}
    formulas = FORMULAS | {"survival": "Surv(event_time, event) ~ scale(x)"}
    data = pj.JointData(visits, **formulas)
    fold, rows = cross_validation.assign_folds(data, 2, 0), []
    for k in range(2):
        held_out = visits.id.isin(data.cohort.ids[fold == k])
        fit = pj.fit(pj.JointData(visits[~held_out], **formulas), 1, **options)
        rows.append(fit.evaluate(visits[held_out], 1, 3, replicates=0).iloc[0])
    actual = pj.cross_validate(data, 1, 1, 3, folds=2, **options).iloc[0]
    assert actual.at_risk == sum(row.at_risk for row in rows)
    assert actual.log_score == pytest.approx(sum(row.at_risk * row.log_score for row in rows) / actual.at_risk)


def test_cross_validation_prefers_the_true_number_of_classes():
    one_class_scores, two_class_scores = (
        pj.cross_validate(CONFIGURATIONS["constant"].data, G, 1, 4, folds=3, replicates=0) for G in (1, 2)
    )
    assert two_class_scores.brier[0] < one_class_scores.brier[0]
    assert two_class_scores.log_score[0] > one_class_scores.log_score[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"folds": 1}, "folds=1"), ({"n_jobs": 0}, "n_jobs=0"), ({"init": None}, "held out"), ({"hazrd": 1}, "hazrd")],
)
def test_invalid_cross_validation_arguments_are_named(options, message):
    with pytest.raises(pj.DataError, match=message):
        pj.cross_validate(CONFIGURATIONS["constant"].data, 2, 1, 3, **options)
