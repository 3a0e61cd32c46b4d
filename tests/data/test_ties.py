"""Times that differ by rounding alone are tied."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrojlcm.data.ties import is_after, is_tied, merge_ties, snap_to


@pytest.mark.parametrize("convert", [np.array, lambda values: torch.tensor(values, dtype=torch.float64)])
@pytest.mark.parametrize("bound", [5 / 12, 1.1, -1.1, 0.0, 36525.1])
def test_rounding_is_not_after_a_bound(convert, bound):
    times = convert([bound + 1e-14, float(np.float32(bound)), bound + 0.02, bound - 0.02, np.nan])
    assert is_after(times, bound).tolist() == [False, False, True, False, False]
    assert is_after(bound, times).tolist() == [False, False, False, True, False]
    assert is_tied(times, bound).tolist() == [True, True, False, False, False]


def test_infinite_bounds():
    times = np.array([-np.inf, 0.0, np.inf])
    assert is_after(times, np.inf).tolist() == [False, False, False]
    assert is_after(times, -np.inf).tolist() == [False, True, True]


def test_snap_to_replaces_tied_values_only():
    times = np.array([2 / 12 + 3 / 12, np.float32(1.1), 1.2, np.nan])
    np.testing.assert_array_equal(snap_to(times, [1.1, 5 / 12, np.inf]), [5 / 12, 1.1, 1.2, np.nan])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(-50, 2000), min_size=1, max_size=30), st.sampled_from([1 / 12, 0.1, 30.4375]))
def test_merge_ties_restores_the_most_frequent_value(steps, unit):
    exact = np.append(np.array(steps) * unit, np.nan)
    merged = merge_ties(np.concatenate([exact, exact, exact.astype(np.float32), exact + 1e-14]))
    np.testing.assert_array_equal(merged, np.tile(exact, 4))


def test_merge_ties_leaves_a_dense_sample_unchanged():
    times = np.linspace(70, 70.01, 5000)
    np.testing.assert_array_equal(merge_ties(times), times)
