"""Properties that the predictions of every model must have."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyrojlcm as pj
from tests.configurations import CONFIGURATIONS, fit_configuration

MODES = [(name, "map") for name in CONFIGURATIONS] + [("logistic-competing-entry", "bayes"), ("link", "bayes")]
for_every_model = pytest.mark.parametrize(("name", "mode"), MODES)


def build_case(name, mode, required_terms=None):
    """Return a fit, 12 of its subjects, and a time by which most have had a visit and many are event-free."""
    fit, data = fit_configuration(name, mode), CONFIGURATIONS[name].data
    if required_terms and not getattr(data.encoder.terms, required_terms):
        pytest.skip(f"the model has no {required_terms}")
    rows = data.table[data.table.id.isin(data.cohort.ids[:12])]
    return fit, rows, (data.cohort.events or data.cohort.visits).time.quantile(0.3).item()


def compute_predictions(fit, rows, landmark):
    terms, tables = fit.record.model.encoder.terms, []
    if terms.causes:
        tables.append(fit.predict_risk(rows, landmark, landmark / 2, draws=5))
    if terms.markers:
        tables.append(fit.predict_marker(rows, landmark, landmark, draws=5))
    return tables


@for_every_model
@settings(max_examples=2)
@given(seed=st.integers(0, 1000), fraction=st.floats(0.2, 1))
def test_the_future_and_the_outcome_change_no_prediction(name, mode, seed, fraction):
    fit, rows, landmark = build_case(name, mode)
    rng, landmark, modified = np.random.default_rng(seed), fraction * landmark, rows.copy()
    if "time" in rows:
        is_after_landmark = rows.time > landmark
        for column in rows.columns.intersection(["y", "z", "dose", "time"]):
            modified.loc[is_after_landmark, column] += rng.exponential(size=is_after_landmark.sum())
        modified = modified[~is_after_landmark | ~modified.id.duplicated() | (rng.random(len(rows)) < 0.5)]
    variants = modified.assign(event_time=rng.exponential(), event=rng.integers(2)), modified.drop(columns="event")
    expected = compute_predictions(fit, rows, landmark)
    for variant in variants:
        for actual, expected_table in zip(compute_predictions(fit, variant, landmark), expected, strict=True):
            pd.testing.assert_frame_equal(actual, expected_table, check_exact=True)


@for_every_model
def test_prediction_does_not_depend_on_other_subjects(name, mode):
    fit, rows, landmark = build_case(name, mode)
    subject_id = rows.id.iloc[-1]
    single_results, cohort_results = (
        compute_predictions(fit, rows[rows.id == subject_id], landmark),
        compute_predictions(fit, rows, landmark),
    )
    for actual, expected in zip(single_results, cohort_results, strict=True):
        pd.testing.assert_frame_equal(
            actual, expected[expected.subject == subject_id].reset_index(drop=True), atol=1e-9
        )


@for_every_model
@settings(max_examples=3)
@given(fractions=st.lists(st.floats(1e-3, 1), min_size=1, max_size=4), start=st.sampled_from([0, 0.5, 1]))
def test_risk_starts_at_zero_and_is_nondecreasing(name, mode, fractions, start):
    fit, rows, landmark = build_case(name, mode, "causes")
    table = fit.predict_risk(rows, start * landmark, landmark * np.array([0, *fractions]), draws=5)
    for column in "risk", "lower", "upper":
        curves = table.pivot(index=["subject", "cause"], columns="horizon", values=column)
        assert (curves[0] == 0).all()
        assert (np.diff(curves) >= -1e-12).all()
    assert table.groupby(["subject", "horizon"]).risk.sum().between(0, 1 + 1e-12).all()
    assert table.risk.max() > 0


@for_every_model
def test_class_survival_needs_no_rows_and_sums_to_one(name, mode):
    fit = pj.Fit(replace(build_case(name, mode, "causes")[0].record, data=None))
    table = fit.class_survival(draws=10)
    curves = table.groupby(["class", "time"]).agg({"survival": "first", "incidence": "sum"})
    np.testing.assert_allclose(curves.sum(axis=1), 1)
    survival = curves.survival.unstack()
    assert (survival.iloc[:, 0] == 1).all()
    assert (np.diff(survival) <= 1e-12).all()
    assert (table.survival_lower <= table.survival_upper).all()
    assert len(survival) == fit.G


@pytest.mark.parametrize(
    "name", [name for name, configuration in CONFIGURATIONS.items() if "association" not in configuration.options]
)
def test_class_survival_is_that_of_staying_in_the_class(name):
    fit, _, time = build_case(name, "map", "causes")
    record, encoder = fit.record, fit.record.model.encoder
    covariates, survival = encoder.build_covariate_cohort(encoder.build_reference_row()).hazard, record.model.survival
    params, prepared = record.estimate["survival"], survival.design.prepare_covariates(covariates)
    hazards = [
        baseline.compute_cumulative_hazard(
            baseline.compute_coefficients(params),
            baseline.build_cumulative_basis(covariates.new_tensor([time])),
            survival.compute_log_relative_hazard(params, prepared, cause),
        )
        for cause, baseline in enumerate(survival.baselines)
    ]
    actual = fit.class_survival(time, given_time=0, draws=0).groupby("class").survival.first()
    np.testing.assert_allclose(actual, (-sum(hazards)).exp().flatten(), atol=1e-6)


@for_every_model
def test_trajectories_need_no_rows_and_follow_a_reordering(name, mode):
    fit = pj.Fit(replace(build_case(name, mode, "markers")[0].record, data=None))
    table = fit.class_trajectories(draws=50)
    assert ((table.lower <= table["mean"] + 1e-9) & (table["mean"] <= table.upper + 1e-9)).all()
    if not fit.record.model.labels_pinned:
        reordered = fit.reorder(range(fit.G, 0, -1)).class_trajectories(draws=0)
        reordered = reordered.assign(**{"class": fit.G + 1 - reordered["class"]}).merge(
            table, on=["marker", "class", "time"]
        )
        np.testing.assert_allclose(reordered.mean_x, reordered.mean_y, atol=1e-9)
        assert (reordered.observed_x == reordered.observed_y).all()


@for_every_model
def test_random_effects_explain_some_of_the_marginal_residuals(name, mode):
    fit = build_case(name, mode, "markers")[0]
    table, effects, terms = fit.residuals(), fit.random_effects(), fit.record.model.encoder.terms
    assert len(table) == sum(fit.record.facts["data"]["measurements"].values())
    assert len(effects) == len(fit.record.data) * sum(len(marker.random) for marker in terms.markers)
    assert (effects.sd > 0).all()
    assert abs(table.residual_subject.mean()) < 0.05 * table.observed.std()
    assert table.residual_subject.std() <= table.residual_marginal.std() + 1e-12


@for_every_model
def test_scores_are_defined_and_no_worse_than_a_constant_risk(name, mode):
    fit, _, landmark = build_case(name, mode, "causes")
    row = fit.evaluate(None, landmark, landmark, replicates=20).iloc[0]
    observed_risk = fit.calibration(None, landmark, landmark, groups=1, replicates=0).observed[0]
    assert row.brier < observed_risk * (1 - observed_risk) + 0.01
    for score in "auc", "brier", "integrated_brier", "log_score":
        assert row[f"{score}_lower"] <= row[score] <= row[f"{score}_upper"]
