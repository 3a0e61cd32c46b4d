import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrojlcm.errors import DataError
from pyrojlcm.simulation import match_classes


@given(st.permutations([1, 2, 3, 4]))
def test_permutation_is_recovered_from_noisy_labels(order):
    rng = np.random.default_rng(0)
    true = rng.integers(1, 5, 200)
    estimated = np.where(rng.random(200) < 0.3, rng.integers(1, 5, 200), np.take(order, true - 1))
    assert match_classes(estimated, true) == order
    assert match_classes(0.1 + 0.6 * np.eye(4)[estimated - 1], true) == order


def test_subjects_are_aligned_by_id():
    true = pd.Series([1, 1, 2, 2], index=list("abcd"))
    assert match_classes(true.iloc[:0:-1], true) == [1, 2]


def test_unequal_class_counts_return_a_permutation():
    assert match_classes([3, 3, 2, 1, 1], [1, 1, 1, 2, 2]) == [3, 1, 2]
    assert match_classes([[0, 1], [0, 1], [1, 0], [1, 0], [1, 0]], [1, 1, 2, 3, 3]) == [2, 1]


@pytest.mark.parametrize(
    ("estimated", "true", "message"),
    [([0, 1], [1, 2], "start at 1"), ([1, 2, 1], [1, 2], "one row per subject"), ([], [], "no subjects")],
)
def test_invalid_labels_raise_data_error(estimated, true, message):
    with pytest.raises(DataError, match=message):
        match_classes(estimated, true)
