"""Correlation tests for the data checks."""

import numpy as np


def compute_correlation(left: np.ndarray, right: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 if either input is constant."""
    left, right = left.astype(np.float64), right.astype(np.float64)
    return float(np.corrcoef(left, right)[0, 1]) if np.ptp(left) and np.ptp(right) else 0.0


def is_correlated(left: np.ndarray, right: np.ndarray, minimum: float) -> bool:
    """Return whether the correlation exceeds both ``minimum`` and 4 standard errors of Fisher's z."""
    return compute_correlation(left, right) > max(minimum, np.tanh(4 / np.sqrt(max(len(left) - 3, 1))))
