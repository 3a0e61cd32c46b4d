"""Averages over subjects equal those of the full cohort."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import pyrojlcm as pj
from pyrojlcm.prediction import gate_curves, subsampling
from tests.configurations import CONFIGURATIONS, fit_configuration
from tests.shared import read_shared_table

NAME = "logistic-competing-entry"
LIMITS = ["share", "lower", "upper"]


def compute_logistic_shares(record, points):
    """Return class 2's mean probability (point,) with trt=1, from the reported coefficients."""
    natural = record.model.to_natural(points).numpy()
    coefficients = {
        label.term: natural[:, index, None]
        for index, label in enumerate(record.model.labels)
        if label.submodel.kind == "membership" and label.class_number == 2
    }
    x = CONFIGURATIONS[NAME].visits.groupby("id").x.first().to_numpy()
    return (1 / (1 + np.exp(-coefficients["Intercept"] - coefficients["trt"] - coefficients["x"] * x))).mean(1)


def test_partial_dependence_and_its_limits_use_every_subject(monkeypatch):
    monkeypatch.setattr(gate_curves, "CHUNK_ROW_COUNT", 70)
    record = fit_configuration(NAME).record
    with torch.inference_mode():
        actual = pj.Fit(record).partial_dependence("trt", [1]).iloc[1]
    steps = 1e-6 * torch.eye(len(record.point), dtype=torch.float64)
    share = compute_logistic_shares(record, record.point[None])[0]
    above, below = (compute_logistic_shares(record, record.point + sign * steps) for sign in (1, -1))
    gradient = (above - below) / 2e-6 / (share * (1 - share))
    radius = 1.959964 * np.sqrt(gradient @ record.covariance.numpy() @ gradient)
    assert actual[LIMITS].tolist() == pytest.approx(1 / (1 + (1 / share - 1) * np.exp([0, radius, -radius])), rel=1e-6)


@pytest.mark.parametrize(("subsample_size", "tolerance"), [(1000, 1e-9), (40, 0.004)])
def test_bayesian_partial_dependence_matches_the_full_cohort(monkeypatch, subsample_size, tolerance):
    monkeypatch.setattr(subsampling, "SUBSAMPLE_SIZE", subsample_size)
    record = fit_configuration(NAME).record
    record = replace(record, draws=record.sample_points(400)[None])
    draws = compute_logistic_shares(record, record.draws[0])
    actual = pj.Fit(record).partial_dependence("trt", [1]).iloc[1]
    assert actual[LIMITS].tolist() == pytest.approx([draws.mean(), *np.quantile(draws, [0.025, 0.975])], abs=tolerance)


def test_partial_dependence_without_rows_is_rejected_with_several_inputs():
    with pytest.raises(pj.DataError, match=r"other inputs \['trt'\] needs the fitted rows"):
        pj.Fit(replace(fit_configuration(NAME).record, data=None)).partial_dependence("x")


def test_subsample_represents_a_small_stratum():
    importance = torch.ones(50_000, dtype=torch.float64)
    importance[:20] = 500
    indices, weights = subsampling.draw_subsample(importance)
    assert indices[:20].tolist() == list(range(20))
    assert weights[:20].sum().item() == pytest.approx(20, rel=0.05)
    assert weights.sum().item() == pytest.approx(50_000, rel=0.01)


def test_adjusted_survival_does_not_depend_on_the_subsample(monkeypatch):
    expected = fit_configuration(NAME).adjusted_survival([3, 6])
    monkeypatch.setattr(subsampling, "SUBSAMPLE_SIZE", 100)
    actual = fit_configuration(NAME).adjusted_survival([3, 6])
    np.testing.assert_allclose(actual.survival, expected.survival)
    np.testing.assert_allclose(actual.upper - actual.lower, expected.upper - expected.lower, rtol=0.1)


def test_aids_partial_dependence_equals_the_mean_prediction():
    visits = read_shared_table("data/aids.csv")
    roles = {"longitudinal": "CD4 ~ obstime", "survival": "Surv(Time, death) ~ drug", "membership": "~ prevOI + gender"}
    fit = pj.fit(pj.JointData(visits, subject="patient", time="obstime", **roles), 2)
    expected = fit.predict_class(visits.assign(gender="male"), given="covariates")[1].mean()
    assert fit.partial_dependence().query("value == 'male' and `class` == 1").share.item() == pytest.approx(expected)
