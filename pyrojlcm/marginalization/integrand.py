"""An integrand over the random effects, stored as coefficients of a node (1, xi), and its evaluation at nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.marginalization.partition import Chunk, QuadraturePartition
from pyrojlcm.random_effects.posterior import AffineTransform
from pyrojlcm.random_effects.submodel import RandomEffects
from pyrojlcm.submodel.factors import Factor


@dataclass(frozen=True)
class ChunkTerms:
    """An integrand at the nodes of one chunk."""

    chunk: Chunk
    log_node_prior: Tensor  # (batch, class or 1, node, subject): node weight times the random effects' density
    log_density: Tensor  # (batch, class or 1, node, occasion): of the outcomes, given the class and the node


@dataclass(frozen=True)
class Integrand:
    """The random effects' density times the outcomes' density given them and the class."""

    effects: Tensor  # (batch, class or 1, effect, 1 + effect, subject): maps a node to the standardized effects
    whitened: AffineTransform  # the same, in coordinates where their density is N(0, I)
    constant: Tensor  # (batch, class or 1, 1, occasion)
    factors: Sequence[Factor]

    def evaluate(self, partition: QuadraturePartition) -> Iterator[ChunkTerms]:
        """Yield the terms of each chunk of ``partition``."""
        matrices = partition.split_rows(self.whitened.matrix, "subject")
        log_jacobians = partition.split_rows(self.whitened.log_abs_det_jacobian, "subject")
        constants = partition.split_rows(self.constant, "occasion")
        predictors = [partition.split_rows(factor.predictor, factor.rows) for factor in self.factors]
        for index, chunk in enumerate(partition.chunks):
            basis, log_density = chunk.rule.basis, constants[index]
            for factor, predictor in zip(self.factors, predictors, strict=True):
                values = evaluate_at_nodes(basis, predictor[index])
                log_density = factor.add_log_prob(log_density, values, chunk.row_occasions.get(factor.rows))
            log_prior = RandomEffects.compute_log_density(evaluate_at_nodes(basis, matrices[index]))
            yield ChunkTerms(chunk, log_jacobians[index][:, :, None] + chunk.rule.log_weights + log_prior, log_density)


def evaluate_at_nodes(basis: Tensor, coefficients: Tensor) -> Tensor:
    """Evaluate ``coefficients`` (..., 1 + effect, row) at ``basis`` (node, 1 + effect), returning (..., node, row)."""
    flattened = coefficients.flatten(0, -3)
    return torch.bmm(basis.expand(len(flattened), -1, -1), flattened).unflatten(0, coefficients.shape[:-2])


def compute_node_moments(
    weights: Sequence[Tensor], partition: QuadraturePartition, rows: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the total weight (batch, class, row), and the mean (..., row, effect) and covariance of xi.

    ``weights`` holds each chunk's (batch, class, node, row).
    """
    chunk_moments = []
    for chunk, chunk_weights in zip(partition.chunks, weights, strict=True):
        basis = chunk.rule.basis
        outer_products = (basis[:, :, None] * basis[:, None]).flatten(1).T
        chunk_moments.append((outer_products @ chunk_weights).unflatten(-2, (basis.shape[1],) * 2))
    raw_moments = partition.merge_rows(chunk_moments, rows).movedim(-1, 2)
    total = raw_moments[..., 0, 0]
    raw_moments = raw_moments / total.clamp(min=1e-300)[..., None, None]
    mean = raw_moments[..., 0, 1:]
    return total, mean, raw_moments[..., 1:, 1:] - mean[..., None] * mean[..., None, :]
