"""Match a fit's class labels to the true ones."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from pyrojlcm.errors import DataError


def match_classes(estimated: ArrayLike, true: ArrayLike) -> list[int]:
    """Return the order of the estimated classes that agrees best with the true ones.

    Parameters
    ----------
    estimated, true : array_like
        Labels 1..G of shape (subjects,), or probabilities of shape (subjects, G). Two pandas objects are aligned on
        their index. Prefer probabilities for `estimated`: labels cannot show a last class with no subjects.

    Returns
    -------
    list of int
        The argument of ``fit.reorder``: first the estimated class that matches true class 1, and so on. Classes
        without a match come last.
    """
    if isinstance(estimated, pd.Series | pd.DataFrame) and isinstance(true, pd.Series | pd.DataFrame):
        estimated, true = estimated.align(true, join="inner", axis=0)
    true_weights = _to_class_weights(true)
    estimated_weights = _to_class_weights(estimated, min_class_count=true_weights.shape[1])
    if len(estimated_weights) != len(true_weights):
        raise DataError(
            f"`estimated` and `true` need one row per subject, got {len(estimated_weights)} and {len(true_weights)}."
        )
    _, matched_indices = linear_sum_assignment(true_weights.T @ estimated_weights, maximize=True)
    return [
        int(index) + 1
        for index in [*matched_indices, *np.setdiff1d(np.arange(estimated_weights.shape[1]), matched_indices)]
    ]


def _to_class_weights(classes: ArrayLike, min_class_count: int = 1) -> np.ndarray:
    """Return `classes` as a matrix (subjects, G): one-hot for labels, and unchanged for probabilities."""
    class_array = np.asarray(classes, dtype=np.float64)
    if len(class_array) == 0:
        raise DataError("There are no subjects to match: `estimated` and `true` must have subject ids in common.")
    if class_array.ndim == 2:
        return class_array
    if not np.all((class_array >= 1) & (class_array == np.round(class_array))):
        raise DataError("Class labels must be integers that start at 1. Add 1 to labels that start at 0.")
    return np.eye(max(int(class_array.max()), min_class_count))[class_array.astype(np.int64) - 1]
