"""Weighted quantiles and binned means, for comparing a class's curves with its data."""

import numpy as np

MIN_BIN_WEIGHT = 3.0  # total weight below which a bin's mean is omitted


def compute_weighted_quantiles(
    values: np.ndarray, weights: np.ndarray, probabilities: np.ndarray | list[float]
) -> np.ndarray:
    """Return the smallest values at which the cumulative weight reaches each proportion of the total."""
    # The weights of an empty class sum to 0, which NumPy rejects.
    return np.quantile(values, probabilities, weights=weights + 1e-300, method="inverted_cdf")


def compute_binned_means(
    x: np.ndarray, columns: list[np.ndarray], weights: np.ndarray, bin_count: int = 10
) -> np.ndarray:
    """Return the weighted means (1 + column, bin) of ``x`` and ``columns``, in bins of ``x`` of about equal weight."""
    bin_count = int(np.clip(weights.sum() // (2 * MIN_BIN_WEIGHT), 1, bin_count))
    bin_indices = np.searchsorted(compute_weighted_quantiles(x, weights, np.arange(1, bin_count) / bin_count), x)
    totals = np.bincount(bin_indices, weights)
    sums = np.stack([np.bincount(bin_indices, weights * column) for column in (x, *columns)])
    return sums[:, totals >= MIN_BIN_WEIGHT] / totals[totals >= MIN_BIN_WEIGHT]
