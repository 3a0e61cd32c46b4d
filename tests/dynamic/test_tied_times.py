"""Under switching, times that differ by rounding are one time, and rows at one time measure one class."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

import pyrojlcm as pj
from pyrojlcm.membership.occasions import (
    _find_missed_visits_by_spacing,
    _find_missed_visits_by_times,
)
from pyrojlcm.submodel.time_points import TimePoints

ROUNDING_ERRORS = [-1e-7, -1e-15, 0.0, 1e-15, 1e-7]


def to_tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("error", ROUNDING_ERRORS)
def test_planned_visit_tied_with_the_end_of_follow_up_is_excluded(error):
    time, end, is_last = to_tensor(70), to_tensor(71.5 * (1 + error)), torch.tensor([True])
    assert _find_missed_visits_by_spacing(time, end, is_last, 0.5)[1].tolist() == [70.5, 71]
    assert _find_missed_visits_by_times(time, end, is_last, to_tensor(70, 70.5, 71, 71.5))[1].tolist() == [70.5, 71]


@pytest.mark.parametrize("error", ROUNDING_ERRORS)
def test_visit_midway_between_planned_visits_replaces_the_later(error):
    time = to_tensor(1.5 * (1 + error))
    assert _find_missed_visits_by_times(time, to_tensor(9), torch.tensor([True]), to_tensor(1, 2, 3))[1].tolist() == [3]


@pytest.mark.parametrize("error", ROUNDING_ERRORS)
def test_latest_row_ignores_rounding(error):
    rows, subject = TimePoints(torch.zeros(3).long(), to_tensor(0, 1, 2)), torch.zeros(1).long()
    assert [rows.find_latest(subject, to_tensor(1 + error), inclusive).item() for inclusive in (False, True)] == [0, 1]


def test_rows_at_one_time_share_a_class():
    rng = np.random.default_rng(0)
    means = 3.0 * rng.integers(2, size=120).repeat(2)
    visits = pd.DataFrame({"id": np.arange(40).repeat(6), "time": np.tile([0, 0, 1, 1, 2, 2], 40)})
    visits["y"] = rng.normal(means)
    data = pj.JointData(visits, longitudinal="y ~ 1", random="~ 0", survival=None)
    fit = pj.fit(data, G=2, mode="mle", switching="independent", starts=2, progress=False)
    estimates = fit.estimates.set_index(["submodel", "term"]).estimate.sort_index(kind="stable")
    odds = np.r_[1, np.exp(estimates["membership"].item())]
    class_means, residual_sd = estimates["longitudinal"].iloc[:2].to_numpy(), estimates["longitudinal"].iloc[2]
    densities = norm.pdf(visits.y.to_numpy().reshape(-1, 2, 1), class_means, residual_sd).prod(1)
    assert fit.loglik == pytest.approx(np.log(densities @ odds / odds.sum()).sum(), abs=1e-6)
    probabilities = fit.class_probabilities.to_numpy()
    np.testing.assert_allclose(probabilities[::2], probabilities[1::2], atol=1e-12)
