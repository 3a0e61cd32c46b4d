"""Correction of label switching across draws."""

import numpy as np
import scipy  # which loads scipy.optimize on first use, and so spares point fits a tenth of a second
import torch
from torch import Tensor

from pyrojlcm.backends.objective import Objective

SUBSAMPLE_SIZE = 500  # enough to distinguish the classes
EXTRA_SUBJECTS_PER_CLASS = 50  # so that a rare class is represented


class Relabeller:
    """Permutes each draw's classes so that its class probabilities agree best with those of a pivot.

    Probabilities, unlike parameters, have no units and exist in every model.
    """

    def __init__(self, objective: Objective, pivot: Tensor, pinned: bool) -> None:
        self.layout, self.active = objective.model.layout, objective.model.G > 1 and not pinned
        if self.active and objective.subject_count > 2 * SUBSAMPLE_SIZE:
            posterior = objective.compute_subject_posterior(pivot[None])[0]
            regular_indices = torch.linspace(0, objective.subject_count - 1, SUBSAMPLE_SIZE, dtype=torch.float64).long()
            subject_indices = torch.cat(
                [regular_indices, posterior.topk(EXTRA_SUBJECTS_PER_CLASS).indices.flatten()]
            ).unique()
            objective = objective.take_subjects(subject_indices)
            objective.adapt(pivot)
        self.objective = objective
        self.pivot = objective.compute_class_posterior(pivot[None])[0] if self.active else pivot

    def __call__(self, points: Tensor) -> Tensor:
        """Relabel points (batch, coordinate)."""
        if not self.active:
            return points
        batches = points.split(max(1, 2_000_000 // self.pivot.numel()))
        agreement = torch.cat([self.pivot @ self.objective.compute_class_posterior(batch).mT for batch in batches])
        permutations = [
            scipy.optimize.linear_sum_assignment(matrix, maximize=True)[1]
            for matrix in agreement.nan_to_num(0.0).numpy()
        ]
        return self.layout.permute(points, torch.from_numpy(np.stack(permutations)))
