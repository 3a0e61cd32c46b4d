"""A model saved without rows holds no subject's exact value."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyrojlcm as pj
from pyrojlcm.data.rounding import COLUMN_RESOLUTION, round_quantiles, widen_range
from pyrojlcm.data.summaries import QUANTILES
from pyrojlcm.serialization.archive import read_archive
from tests.cohorts import simulate_two_classes

CONTINUOUS = ["time", "y", "x", "z", "entry", "event_time"]


def iterate_numbers(node, path=""):
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from iterate_numbers(child, f"{path}/{key}" if isinstance(node, dict) else path)
    elif isinstance(node, float | np.ndarray):
        yield path, np.ravel(node).astype(np.float64)


def find_exact_values(fit, visits, directory):
    """Return the paths, within the saved JSON and arrays, that hold a value of one of the continuous columns."""
    fit.save(directory / "model.pyrojlcm")
    values = visits[CONTINUOUS].to_numpy().ravel()
    values = np.unique(values[np.isfinite(values) & (values != 0)])
    return {
        path
        for path, numbers in iterate_numbers(read_archive(directory / "model.pyrojlcm"))
        if np.isclose(numbers[:, None], values, rtol=1e-12, atol=0).any()
    }


def test_a_saved_model_holds_no_exact_value(tmp_path):
    visits = simulate_two_classes(101, entry=True, scale=(40.0, 9.0))
    visits = visits[visits.id.isin(visits.id.unique()[:81])]  # an odd count makes each quantile one subject's value
    roles = {"longitudinal": "y ~ time + z", "survival": "Surv(entry, event_time, event) ~ x"}
    data = pj.JointData(visits.assign(z=visits.z.fillna(0.0)), **roles)
    assert find_exact_values(pj.fit(data, 1, progress=False), visits, tmp_path) == set()


def test_a_format_1_model_is_cleaned_when_saved_again(tmp_path):
    path, visits = Path(__file__).parent / "format1" / "constant.pyrojlcm", simulate_two_classes()
    assert repr(float(visits.event_time.max())).encode() in zipfile.Path(path, "model.json").read_bytes()
    assert find_exact_values(pj.load(path), visits, tmp_path) == set()


@given(seed=st.integers(0, 1000), log_scale=st.integers(-8, 8), offset=st.sampled_from([0, 3, -50, 1e4]))
@pytest.mark.parametrize("transform", [np.positive, np.exp])
def test_rounded_ranges_bracket_the_exact_range(transform, seed, log_scale, offset):
    values = (transform(np.random.default_rng(seed).normal(size=41)) + offset) * 10.0**log_scale
    exact = np.quantile(values, QUANTILES).tolist()
    inner, outer = (round_quantiles(exact, COLUMN_RESOLUTION, inwards=inwards) for inwards in (True, False))
    low, high = widen_range(inner, COLUMN_RESOLUTION)
    assert max(low, outer[0]) <= exact[0] <= inner[0] < inner[-1] <= exact[-1] <= min(high, outer[-1])
    assert inner == sorted(inner)
    assert not np.isin(inner + outer, values).any()
