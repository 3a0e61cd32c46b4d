"""Summaries of heavy-tailed posteriors, and ratios that overflow."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import median_abs_deviation

import pyrojlcm as pj
from pyrojlcm.estimates.parameters import build_ratio_table, list_reported_indices
from tests.configurations import fit_configuration


def test_positive_parameters_and_ratios_use_medians():
    record = fit_configuration("constant").record
    points = record.sample_points(401)
    points[:3] += 100 * (points[3:6] - record.point).sign()
    fit = pj.Fit(replace(record, draws=points[None]))
    draws, table = record.model.to_natural(points)[:, list_reported_indices(record)].numpy(), fit.estimates
    is_scale = table.term.isin(["scale", "residual_sd", "sd(time)"]).to_numpy()
    is_slope = (table.term == "time").to_numpy()
    assert draws[:, is_scale].mean(0).max() > 1e20
    np.testing.assert_allclose(table.estimate[is_scale], np.median(draws[:, is_scale], 0))
    np.testing.assert_allclose(table.se[is_scale], median_abs_deviation(draws[:, is_scale], scale="normal"))
    np.testing.assert_allclose(table.estimate[is_slope], draws[:, is_slope].mean(0))
    expected = np.exp(np.median(draws[:, fit.estimates.query("submodel == 'survival' and term == 'trt'").index]))
    assert fit.hazard_ratios.query("term == 'trt'").hazard_ratio.item() == pytest.approx(expected)
    expected = fit_configuration("constant").wald_test(("survival", "scale"), equal=True).statistic
    assert fit.wald_test(("survival", "scale"), equal=True).statistic == pytest.approx(expected, rel=0.4)


def test_overflowing_ratio_is_infinite():
    fit = fit_configuration("constant")
    table = build_ratio_table(
        fit.record, fit.estimates.assign(estimate=800.0, lower=705.0, upper=900.0), "hazard ratio"
    )
    assert table[["hazard_ratio", "lower", "upper"]].iloc[0].tolist() == pytest.approx([np.inf, np.exp(705), np.inf])
