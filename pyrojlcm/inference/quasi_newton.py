"""BFGS for many starts at once, each with a separate inverse Hessian and step size.

Every iteration costs one batched gradient. A start whose step is rejected backtracks at the next iteration, so none
waits for another's line search. An iteration uses only functions that NumPy and torch share, so it runs on the
objective's device, and its one synchronisation is the read of the active mask.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.inference.state import Array, SerializableState, get_namespace, send_to_device, to_array, to_numpy

MAX_COORDINATE_STEP = 1.5  # of any standardised coordinate in one step
# points (start, coordinate) -> objective values (start,) and gradients (start, coordinate)
type Evaluate = Callable[[Tensor], tuple[Tensor, Tensor]]


class Differentiable(Protocol):
    """What BFGS needs of an objective."""

    device: torch.device

    def compute_value_and_gradient(self, points: Tensor, /) -> tuple[Tensor, Tensor]: ...


@dataclass
class OptimizerState:
    """The iterates, objective values and inverse-Hessian approximations of a batch of starts, on the CPU."""

    points: np.ndarray  # (start, coordinate)
    objective_values: np.ndarray  # (start,), minus infinity for a start that failed
    inverse_hessian: np.ndarray  # (start, coordinate, coordinate), of the negative objective

    @classmethod
    def from_points(cls, points: Tensor, inverse_hessian: Tensor) -> OptimizerState:
        matrices = inverse_hessian.expand(len(points), -1, -1).numpy().copy()
        return cls(points.numpy().copy(), np.full(len(points), -np.inf), matrices)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: np.ndarray | slice) -> OptimizerState:
        return OptimizerState(
            self.points[index].copy(), self.objective_values[index].copy(), self.inverse_hessian[index].copy()
        )

    def __add__(self, other: OptimizerState) -> OptimizerState:
        return OptimizerState(
            *(np.concatenate([getattr(self, field.name), getattr(other, field.name)]) for field in fields(self))
        )

    def store_objective_values(self, objective_values: Tensor) -> None:
        """Store ``objective_values`` (start,), with minus infinity for those that are not finite."""
        self.objective_values[:] = objective_values.nan_to_num(-np.inf, -np.inf, -np.inf).numpy()

    @property
    def tensor(self) -> Tensor:
        return torch.from_numpy(self.points)


@dataclass
class BFGSState(SerializableState):
    """Everything that determines the remaining iterations. The first ``active_count`` rows are still optimised."""

    points: Array  # (start, coordinate)
    objective_values: Array  # (start,), minus infinity for a start that failed
    gradients: Array  # (start, coordinate)
    inverse_hessian: Array  # (start, coordinate, coordinate), zero along fixed coordinates
    step_sizes: Array  # (start,)
    has_improved: Array  # (start,), whether any step has been accepted
    start_indices: np.ndarray  # (start,), each row's index in the initial batch
    active_count: int
    iteration: int

    @classmethod
    def from_starts(cls, starts: OptimizerState, device: torch.device) -> BFGSState:
        """Return the state at iteration 0, on ``device``. It has no gradients until ``evaluate_points``."""
        arrays = vars(starts) | {
            "gradients": np.zeros_like(starts.points),
            "step_sizes": np.ones(len(starts)),
            "has_improved": np.zeros(len(starts), bool),
            "start_indices": np.arange(len(starts)),
            "active_count": len(starts),
            "iteration": 0,
        }
        return cls.from_arrays(arrays, device)

    def write_results(self, starts: OptimizerState) -> None:
        """Copy the iterates back to ``starts``, in its order."""
        for name, array in vars(starts).items():
            array[self.start_indices] = to_numpy(getattr(self, name))

    @property
    def active_points(self) -> Tensor:
        """The points (active start, coordinate), as a tensor."""
        return torch.as_tensor(self.points[: self.active_count])


def run_bfgs(objective: Differentiable, starts: OptimizerState, max_iterations: int, tolerance: float) -> None:
    """Maximise ``objective`` in place, until each start's predicted improvement is below ``tolerance``."""
    state = BFGSState.from_starts(starts, objective.device)
    evaluate_points(state, objective.compute_value_and_gradient)
    while state.active_count:
        step_bfgs(state, objective, max_iterations, tolerance)
    state.write_results(starts)


def step_bfgs(state: BFGSState, objective: Differentiable, max_iterations: int, tolerance: float) -> None:
    """Run one iteration in place."""
    deactivate_converged_starts(state, max_iterations, tolerance)
    if state.active_count:
        attempt_step(state, objective.compute_value_and_gradient)
        state.iteration += 1


def evaluate_points(state: BFGSState, evaluate: Evaluate) -> None:
    """Store the objective values and gradients at the active points."""
    xp, active = get_namespace(state.points), slice(state.active_count)
    values, gradients = map(to_array, evaluate(state.active_points))
    state.objective_values[active] = xp.where(xp.isfinite(values) & xp.isfinite(gradients).all(1), values, -np.inf)
    state.gradients[active] = gradients


@np.errstate(all="ignore")
def deactivate_converged_starts(state: BFGSState, max_iterations: int, tolerance: float) -> Array | slice:
    """Move the converged starts behind the active ones, and return the previous row indices of the active ones."""
    xp, active = get_namespace(state.points), slice(state.active_count)
    slopes = _compute_directions(state)[1]
    is_active = xp.isfinite(state.objective_values[active]) & (slopes > 2 * tolerance)
    is_active &= state.step_sizes[active] * slopes > 1e-3 * tolerance
    if state.iteration >= max_iterations:  # a start with no accepted step continues, so even a short run improves it
        is_active &= ~state.has_improved[active]
    is_active = to_numpy(is_active)
    state.active_count = int(is_active.sum())
    if state.active_count in (0, len(is_active)):
        return slice(state.active_count)
    order = np.argsort(~is_active, kind="stable")
    state.start_indices[active] = state.start_indices[order]
    row_indices = order if xp is np else send_to_device(order, state.points.device)
    for field in fields(state):
        if field.type is Array:
            getattr(state, field.name)[active] = getattr(state, field.name)[row_indices]
    return row_indices[: state.active_count]


@np.errstate(all="ignore")  # a step that overflows is rejected
def attempt_step(state: BFGSState, evaluate: Evaluate) -> None:
    """Evaluate one step of each active start, accept it by the Armijo condition, and update the step sizes."""
    xp, active = get_namespace(state.points), slice(state.active_count)
    points, values, gradients = state.points[active], state.objective_values[active], state.gradients[active]
    directions, slopes = _compute_directions(state)
    step_sizes = xp.minimum(state.step_sizes[active], MAX_COORDINATE_STEP / xp.amax(abs(directions), 1))
    displacements, predicted_improvements = step_sizes[:, None] * directions, step_sizes * slopes
    new_points = points + displacements
    new_values, new_gradients = map(to_array, evaluate(torch.as_tensor(new_points)))
    gradient_changes, improvements = gradients - new_gradients, new_values - values
    curvatures, is_finite = (displacements * gradient_changes).sum(1), xp.isfinite(improvements)
    is_accepted = is_finite & xp.isfinite(curvatures) & (improvements > 1e-4 * predicted_improvements)
    is_curved = is_accepted & (curvatures > 1e-3 * predicted_improvements)

    gradient_changes = xp.where(is_curved[:, None], gradient_changes, 0.0)
    rho, inverse_hessian = xp.where(is_curved, 1 / curvatures, 0.0)[:, None], state.inverse_hessian[active]
    products = (inverse_hessian @ gradient_changes[..., None])[..., 0]
    updates = rho * (0.5 * (1 + rho * (gradient_changes * products).sum(1)[:, None]) * displacements - products)
    inverse_hessian += xp.stack([updates, displacements], 2) @ xp.stack([displacements, updates], 1)

    points[:] = xp.where(is_accepted[:, None], new_points, points)
    values[:] = xp.where(is_accepted, new_values, values)
    gradients[:] = xp.where(is_accepted[:, None], new_gradients, gradients)
    state.has_improved[active] |= is_accepted
    # After a rejection, backtrack by quadratic interpolation; after a step of low curvature, lengthen the step.
    factors = 0.5 * predicted_improvements / (predicted_improvements - improvements)
    factors = xp.where(is_finite & (factors > 0.1), factors.clip(max=0.5), 0.1)
    state.step_sizes[active] = xp.where(is_curved, 1.0, step_sizes * xp.where(is_accepted, 3.0, factors))


def _compute_directions(state: BFGSState) -> tuple[Array, Array]:
    """Return the search directions (active start, coordinate) and the directional derivatives (active start,)."""
    gradients = state.gradients[: state.active_count]
    directions = (state.inverse_hessian[: state.active_count] @ gradients[..., None])[..., 0]
    return directions, (directions * gradients).sum(1)
