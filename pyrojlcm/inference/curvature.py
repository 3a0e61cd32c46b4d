"""The exact Hessian at an optimum: final refinement, convergence test and covariance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.backends.objective import Objective
from pyrojlcm.inference.quasi_newton import OptimizerState, run_bfgs

CONVERGENCE_TOLERANCE = 1e-5  # on the improvement that a Newton step predicts
SINGULAR_EIGENVALUE = 1e-3  # of the information; below it a standardised direction has a standard error above 30
REDUNDANT_WEIGHT_EIGENVALUE = 0.05  # negligible among a network's weights, whose penalty is 1
MAX_RESTARTS = 6


@dataclass(frozen=True)
class LaplaceApproximation:
    """An optimum and its second-order approximation.

    Attributes
    ----------
    covariance : (coordinate, coordinate)
        The inverse information, zero for fixed coordinates. Singular directions get a large, finite variance.
    predicted_improvement
        Half the squared Newton decrement.
    singular_directions : (direction, coordinate)
        The directions of near-zero or negative information, except those among a network's redundant weights.
    """

    point: Tensor
    value: float
    covariance: Tensor
    predicted_improvement: float
    singular_directions: Tensor

    @property
    def converged(self) -> bool:
        return self.predicted_improvement < CONVERGENCE_TOLERANCE and not len(self.singular_directions)


def embed_matrix(matrix: Tensor, free: Tensor) -> Tensor:
    """Embed a matrix over the ``free`` coordinates in a zero matrix over all coordinates."""
    selection_matrix = torch.eye(len(free), dtype=torch.float64)[free]
    return selection_matrix.T @ matrix @ selection_matrix


def invert_regularized(information: Tensor, min_eigenvalue: float) -> Tensor:
    """Invert after replacing each eigenvalue by its absolute value, clamped to at least ``min_eigenvalue``."""
    eigenvalues, eigenvectors = torch.linalg.eigh(information.nan_to_num(0.0, 0.0, 0.0))
    return eigenvectors / eigenvalues.abs().clamp(min=min_eigenvalue) @ eigenvectors.T


def invert_empirical_fisher(objective: Objective, point: Tensor, subject_count: float | None = None) -> Tensor:
    """Return an initial inverse Hessian from the scores, which is positive definite at any ``point``.

    It is scaled to a cohort of ``subject_count`` subjects, of which ``objective`` holds a random subsample.
    """
    information = objective.compute_empirical_fisher(point) * ((subject_count or objective.size) / objective.size)
    information = information + objective.model.layout.precision[objective.free].diag()
    return embed_matrix(invert_regularized(information, 1.0), objective.free)


def refine_optimum(objective: Objective, point: Tensor) -> LaplaceApproximation:
    """Restart BFGS from the exact Hessian until the first- and second-order optimality conditions hold."""
    identity = torch.eye(len(point), dtype=torch.float64)
    weight_mask = objective.model.layout.get_site_mask(role="weight")
    for attempt in range(MAX_RESTARTS + 1):
        value, gradient = (output[0] for output in objective.compute_value_and_gradient(point[None]))
        information = objective.compute_information(point).nan_to_num(0.0, 0.0, 0.0)
        eigenvalues, eigenvectors = torch.linalg.eigh(information)
        directions = eigenvectors.T @ identity[objective.free]
        covariance = embed_matrix(invert_regularized(information, SINGULAR_EIGENVALUE / 10), objective.free)
        # Similar hidden units can exchange weight without changing the gate, and no weight is reported.
        is_redundant = (directions[:, weight_mask].square().sum(1) > 0.99) & (
            eigenvalues.abs() < REDUNDANT_WEIGHT_EIGENVALUE
        )
        singular_directions = directions[(eigenvalues < SINGULAR_EIGENVALUE) & ~is_redundant]
        laplace = LaplaceApproximation(
            point, value.item(), covariance, (gradient @ covariance @ gradient).item() / 2, singular_directions
        )
        is_saddle = eigenvalues[0] < -SINGULAR_EIGENVALUE
        if attempt == MAX_RESTARTS or (laplace.predicted_improvement < CONVERGENCE_TOLERANCE and not is_saddle):
            break
        # The gradient vanishes at a saddle point, so also start from both sides of it.
        offsets = torch.tensor([0.0, 0.1, -0.1] if is_saddle else [0.0], dtype=torch.float64)[:, None] * directions[0]
        state = OptimizerState.from_points(
            point + offsets, embed_matrix(invert_regularized(information, 0.1), objective.free)
        )
        run_bfgs(objective, state, 300, CONVERGENCE_TOLERANCE / 100)
        best_index = state.objective_values.argmax()
        if not state.objective_values[best_index] > laplace.value or objective.is_degenerate(
            state.tensor[best_index][None]
        ):
            break
        point = state.tensor[best_index]
    return laplace
