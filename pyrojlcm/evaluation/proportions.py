"""Admissible estimates and limits for class proportions whose unconstrained estimate may leave [0, 1]."""

import numpy as np


def project_onto_simplex(proportions: np.ndarray) -> np.ndarray:
    """Return the nearest probability vector to each row, which is never further from the true one."""
    cumulative = np.sort(proportions, axis=1)[:, ::-1].cumsum(1)
    shift = ((cumulative - 1) / np.arange(1, proportions.shape[1] + 1)).max(1, keepdims=True)
    return (proportions - shift).clip(0, 1)


def compute_proportion_limits(
    proportions: np.ndarray, se: np.ndarray, weights: np.ndarray, z: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return limits (class, level) that span both the Wald interval and Wilson's at the weights' effective size.

    The Wald interval carries the error of classification. Wilson's has positive width at a proportion of 0 or 1.
    """
    inflation = z**2 * ((weights**2).sum(0) / weights.sum(0) ** 2)[:, None]
    center = (proportions + inflation / 2) / (1 + inflation)
    radius = np.sqrt(inflation * proportions * (1 - proportions) + inflation**2 / 4) / (1 + inflation)
    lower, upper = np.minimum(proportions - z * se, center - radius), np.maximum(proportions + z * se, center + radius)
    return lower.clip(0, 1), upper.clip(0, 1)
