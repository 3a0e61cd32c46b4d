"""Product quadrature rules of increasing level for integrals over random effects.

The first axis is aligned with the direction in which a subject's posterior is least Gaussian, and has the most nodes.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.submodel.numerics import get_normal_quadrature

# One node count per axis.
NODE_COUNTS_BY_LEVEL = (
    (3, 3, 3),
    (5, 4, 3),
    (7, 5, 4),
    (10, 6, 5),
    (15, 7, 5),
    (23, 9, 6),
    (35, 11, 7),
    (55, 15, 8),
    (85, 21, 9),
    (131, 29, 11),
)
# The level from which the first axis is uniformly spaced, which resolves separate modes with far fewer nodes.
MIN_UNIFORM_LEVEL = 4
UNIFORM_AXIS_RADIUS = 6.0


@dataclass(frozen=True)
class QuadratureRule:
    """Integrates f(xi) d xi / (2 pi)^(effect_count / 2)."""

    basis: Tensor  # (node, 1 + effect): each row is (1, xi)
    log_weights: Tensor  # (node, 1)


@cache
def get_product_rule(node_counts: tuple[int, ...], is_first_axis_uniform: bool = False) -> QuadratureRule:
    axes = [
        _build_uniform_axis(node_count) if is_first_axis_uniform and not axis else _build_gauss_hermite_axis(node_count)
        for axis, node_count in enumerate(node_counts)
    ]
    combinations = list(product(*axes))
    grid = torch.tensor(combinations, dtype=torch.float64).reshape(len(combinations), len(node_counts), 2)
    grid = grid[grid[..., 0].square().sum(1) < UNIFORM_AXIS_RADIUS**2 + 6]  # corner nodes have negligible mass
    return QuadratureRule(torch.cat([grid.new_ones(len(grid), 1), grid[..., 0]], 1), grid[..., 1].sum(1, keepdim=True))


def get_quadrature_rule(effect_count: int, level: int, min_node_count: int = 1) -> QuadratureRule:
    """Return the rule of ``level``, with at least ``min_node_count`` nodes on each axis."""
    node_counts = tuple(max(node_count, min_node_count) for node_count in NODE_COUNTS_BY_LEVEL[level][:effect_count])
    return get_product_rule(node_counts, level >= MIN_UNIFORM_LEVEL)


def find_resolving_level(axis_scale: Tensor) -> Tensor:
    """Return the first level that resolves modes of unit SD when the first axis is scaled by ``axis_scale``."""
    first_axis_counts = axis_scale.new_tensor([node_counts[0] for node_counts in NODE_COUNTS_BY_LEVEL[:-2]])
    required_counts = 1 + 2 * UNIFORM_AXIS_RADIUS * axis_scale.contiguous() / 1.5
    return torch.searchsorted(first_axis_counts, required_counts).clamp(
        MIN_UNIFORM_LEVEL, len(NODE_COUNTS_BY_LEVEL) - 3
    )


def _build_gauss_hermite_axis(node_count: int) -> list[tuple[float, float]]:
    nodes, weights = get_normal_quadrature(node_count)
    return list(zip(nodes.tolist(), (weights.log() + nodes**2 / 2).tolist(), strict=True))


def _build_uniform_axis(node_count: int) -> list[tuple[float, float]]:
    log_weight = math.log(2 * UNIFORM_AXIS_RADIUS / (node_count - 1) / math.sqrt(2 * math.pi))
    return [(node, log_weight) for node in np.linspace(-UNIFORM_AXIS_RADIUS, UNIFORM_AXIS_RADIUS, node_count).tolist()]
