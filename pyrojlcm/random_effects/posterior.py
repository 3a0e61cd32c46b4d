"""Each subject's Gaussian posterior of the random effects, differentiable in the parameters.

It is exact for Gaussian markers in a known class, and otherwise defines the affine transform of the quadrature nodes.
Operations on the small matrices are unrolled, and vectorized over the subject dimension, which is last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.submodel.factors import GaussianFactor
from pyrojlcm.submodel.tensor_ops import left_multiply


@dataclass(frozen=True)
class AffineTransform:
    """A transform of nodes (1, xi), and its log absolute Jacobian determinant."""

    matrix: Tensor  # (batch or 1, class or 1, effect, 1 + effect, subject)
    log_abs_det_jacobian: Tensor  # (batch or 1, class or 1, subject)

    @classmethod
    def build_identity(cls, effect_count: int, subject_count: int, device: torch.device) -> AffineTransform:
        matrix = torch.eye(effect_count + 1, dtype=torch.float64, device=device)[None, None, 1:, :, None]
        return cls(matrix.expand(-1, -1, -1, -1, subject_count), matrix.new_zeros(1, 1, subject_count))

    @classmethod
    def from_moments(cls, mean: Tensor, covariance: Tensor) -> AffineTransform:
        """Match ``mean`` (..., subject, effect) and ``covariance``, with axes by decreasing absolute log variance."""
        # The jitter separates the equal eigenvalues of an identity covariance, so that rounding cannot rotate its axes.
        jitter = 1e-6 * torch.arange(mean.shape[-1], 0, -1, dtype=torch.float64, device=mean.device).diag()
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance + jitter)
        eigenvalues = eigenvalues.clamp(min=1e-12)
        order = eigenvalues.log().abs().argsort(dim=-1, descending=True)
        covariance_factor = (eigenvectors * eigenvalues.sqrt()[..., None, :]).take_along_dim(order[..., None, :], -1)
        matrix = torch.cat([mean[..., None], covariance_factor], -1).movedim(-3, -1).contiguous()
        return cls(matrix, eigenvalues.log().sum(-1) / 2)

    def compute_distance(self, other: AffineTransform) -> Tensor:
        """Return (subject,) the difference in offset, in SDs of the approximation, plus that in log determinant."""
        shift = (self.matrix - other.matrix)[:, :, :, 0].square().sum(2).sqrt()
        return (shift + (self.log_abs_det_jacobian - other.log_abs_det_jacobian).abs()).amax((0, 1))

    def where(self, subject_mask: Tensor, other: AffineTransform) -> AffineTransform:
        """Select this transform where ``subject_mask`` is true and ``other`` elsewhere, like ``Tensor.where``."""
        return AffineTransform(
            self.matrix.where(subject_mask, other.matrix),
            self.log_abs_det_jacobian.where(subject_mask, other.log_abs_det_jacobian),
        )


class GaussianPosterior:
    """The posterior of the whitened effects scale_tril^-1 U, whose prior is N(0, I), given a Gaussian factor.

    Parameters
    ----------
    scale_tril : (batch, class or 1, effect, effect)
    """

    def __init__(self, scale_tril: Tensor, factor: GaussianFactor) -> None:
        effect_count = scale_tril.shape[-1]
        gram = left_multiply(scale_tril.mT, left_multiply(scale_tril.mT, factor.gram).transpose(2, 3))
        score = scale_tril.mT @ factor.score
        entries = [row.unbind(2) for row in gram.unbind(2)]
        self.precision_tril: list[list[Tensor]] = [[] for _ in range(effect_count)]  # Cholesky factor of the precision
        self.scaled_mean: list[Tensor] = []  # precision_tril^-1 score
        for j, (row, score_entry) in enumerate(zip(self.precision_tril, score.unbind(2), strict=True)):
            for k in range(j + 1):
                entry = entries[j][k] - sum(row[m] * self.precision_tril[k][m] for m in range(k))
                row.append(entry / self.precision_tril[k][k] if k < j else (entry + 1).clamp(min=0.5).sqrt())
            self.scaled_mean.append((score_entry - sum(row[m] * self.scaled_mean[m] for m in range(j))) / row[j])

    def _solve(self, rows: Sequence[Tensor]) -> Tensor:
        """Return precision_tril^-T times ``rows``, each (batch, class or 1, column, subject), stacked on axis 2."""
        solved_rows: dict[int, Tensor] = {}
        for j, row in reversed(list(enumerate(rows))):
            for m in range(j + 1, len(rows)):
                row = row - self.precision_tril[m][j][:, :, None] * solved_rows[m]
            solved_rows[j] = row / self.precision_tril[j][j][:, :, None]
        return torch.stack([solved_rows[j] for j in range(len(rows))], 2)

    def compute_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean (batch, class or 1, effect, 1, subject) and a covariance factor (..., effect, subject)."""
        identity = torch.eye(len(self.scaled_mean), dtype=torch.float64, device=self.scaled_mean[0].device)
        return self._solve([row[:, :, None] for row in self.scaled_mean]), self._solve(list(identity[..., None]))

    def transform_nodes(self, node_transform: AffineTransform) -> AffineTransform:
        """Compose ``node_transform`` with the map from this Gaussian's standard coordinates to whitened effects."""
        padding, log_abs_det_jacobian = (0, 0, 0, len(self.scaled_mean)), node_transform.log_abs_det_jacobian
        rows = [
            row + torch.nn.functional.pad(mean[:, :, None], padding)
            for row, mean in zip(node_transform.matrix.unbind(2), self.scaled_mean, strict=True)
        ]
        for j, row in enumerate(self.precision_tril):
            log_abs_det_jacobian = log_abs_det_jacobian - row[j].log()
        return AffineTransform(self._solve(rows), log_abs_det_jacobian)

    def standardize_effects(self, whitened_effects: Tensor) -> Tensor:
        """Return the standard coordinates of ``whitened_effects`` (batch, class or 1, effect, subject)."""
        effect_count = len(self.precision_tril)
        rows = [
            sum(self.precision_tril[m][j] * whitened_effects[:, :, m] for m in range(j, effect_count))
            - self.scaled_mean[j]
            for j in range(effect_count)
        ]
        return torch.stack(rows, 2)
