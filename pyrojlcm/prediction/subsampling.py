"""Weighted subsamples, to estimate the variance of a cohort average. The average itself uses every subject."""

import torch
from torch import Tensor

SUBSAMPLE_SIZE = 1000


def draw_subsample(importance: Tensor) -> tuple[Tensor, Tensor]:
    """Return row indices, drawn systematically in proportion to ``importance``, and their expansion weights.

    With at most ``SUBSAMPLE_SIZE`` rows, return every row with weight 1.
    """
    if len(importance) <= SUBSAMPLE_SIZE:
        return torch.arange(len(importance)), torch.ones_like(importance)
    order = torch.randperm(len(importance), generator=torch.Generator().manual_seed(0))
    expected_counts = importance * (SUBSAMPLE_SIZE / importance.sum())
    thresholds = torch.arange(SUBSAMPLE_SIZE, dtype=torch.float64) + 0.5
    indices, counts = order[torch.searchsorted(expected_counts[order].cumsum(0), thresholds)].unique(return_counts=True)
    return indices, counts / expected_counts[indices]
