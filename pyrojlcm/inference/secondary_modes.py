"""Secondary modes of the posterior: their mass, and whether the chains visited them."""

import math

import torch
from torch import Tensor

from pyrojlcm.inference.relabelling import Relabeller
from pyrojlcm.inference.reparameterization import UnconstrainedPosterior

MAX_LOG_DENSITY_GAP = 12.0  # beyond it, no difference in covariance gives a mode appreciable mass
MIN_VISIT_RATIO = 0.25  # a mode's fraction of the draws over its mass, from which it counts as visited


def estimate_unvisited_mass(
    posterior: UnconstrainedPosterior,
    best_approximation: tuple[Tensor, Tensor],
    other_optima: Tensor,
    objective_gaps: Tensor,
    relabel: Relabeller,
    draws: Tensor,
) -> float:
    """Estimate, by Laplace's method, the posterior mass at optima that the draws do not cover.

    Parameters
    ----------
    best_approximation
        The unconstrained mode and covariance around which the chains started.
    other_optima, objective_gaps : (optimum, coordinate), (optimum,)
        As in ``Optimum``. With a network, the masses use the objective values without it.
    draws : (draw, coordinate)
    """
    is_candidate, coordinate_mask = objective_gaps < MAX_LOG_DENSITY_GAP, ~posterior.network_mask
    if not is_candidate.any():
        return 0.0
    approximations = [
        best_approximation,
        *(posterior.fit_laplace(point) for point in relabel(other_optima[is_candidate])),
    ]
    modes = torch.stack([mode for mode, _ in approximations])
    scale_trils = torch.linalg.cholesky(
        torch.stack([covariance[coordinate_mask][:, coordinate_mask] for _, covariance in approximations])
    )
    log_densities = (
        torch.cat([objective_gaps.new_zeros(1), -objective_gaps[is_candidate]])
        if posterior.network_mask.any()
        else posterior.compute_value(modes)
    )

    def compute_distances(positions: Tensor) -> Tensor:
        """Return squared Mahalanobis distances (mode, position)."""
        differences = (positions - modes[:, None])[..., coordinate_mask].mT
        return torch.linalg.solve_triangular(scale_trils, differences, upper=False).square().sum(1)

    # Optima that differ only on a boundary are one mode in unconstrained coordinates.
    is_duplicate = (compute_distances(modes) < 1).triu(1).any(0) | ~log_densities.isfinite()
    log_densities = log_densities.masked_fill(is_duplicate, -math.inf)
    masses = (log_densities + scale_trils.diagonal(dim1=1, dim2=2).log().sum(1)).softmax(0)
    draw_distances, dimension = compute_distances(posterior.to_positions(draws)), int(coordinate_mask.sum())
    is_nearest = (log_densities[:, None] - draw_distances / 2).argmax(0) == torch.arange(len(approximations))[:, None]
    visit_fractions = (is_nearest & (draw_distances < 2 * dimension + 20)).double().mean(1)
    return masses[1:][visit_fractions[1:] < MIN_VISIT_RATIO * masses[1:]].sum().item()
