"""Pyro's SVI with TraceEnum_ELBO and a point guide, for many starts at once."""

from collections import deque

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceEnum_ELBO
from pyro.optim import ClippedAdam, PyroOptim
from torch import Tensor

from pyrojlcm.backends.objective import Objective
from pyrojlcm.inference.pyro_state import isolate_pyro_state
from pyrojlcm.inference.quasi_newton import OptimizerState
from pyrojlcm.models.layout import Layout

STEPS_PER_ITERATION = 3  # for each quasi-Newton iteration in ``max_iterations``
MAX_STEP_COUNT = 300
INITIAL_LEARNING_RATE, FINAL_LEARNING_RATE = 1.0, 0.05  # of Adam, in standard errors
CONVERGENCE_WINDOW = 10  # steps over which the loss must vary by less than the tolerance


def point_guide(layout: Layout, points: Tensor) -> None:
    """Put all the mass of every parameter site at ``points`` (..., coordinate)."""
    for slot in layout.sampled:
        pyro.sample(slot.name, dist.Delta(points[..., slot.span].unflatten(-1, slot.shape), event_dim=2))


def run_svi(
    objective: Objective,
    state: OptimizerState,
    max_iterations: int,
    tolerance: float,
    batch_size: int | None,
    generator: torch.Generator,
) -> None:
    """Maximise in place, whitened by the inverse Hessians: with Rprop, or with Adam on minibatches of ``batch_size``.

    Rprop's steps grow geometrically, so it reaches an optimum at any distance, but it needs exact gradients.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(torch.from_numpy(state.inverse_hessian))
    whitener = eigenvectors * eigenvalues.clamp(min=0).sqrt()[:, None] * objective.free[:, None]
    origin, subject_count = state.tensor.clone(), objective.subject_count

    def compute_points() -> Tensor:
        return origin + (whitener @ pyro.param("offset", lambda: torch.zeros_like(origin))[..., None])[..., 0]

    def model(subsample: Tensor | None) -> None:
        with start_plate:
            objective.pyro_model(subsample)

    def guide(subsample: Tensor | None) -> None:
        with start_plate:
            point_guide(objective.model.layout, compute_points()[:, None])

    step_count = min(STEPS_PER_ITERATION * max_iterations, MAX_STEP_COUNT)
    adam_options = {
        "lr": INITIAL_LEARNING_RATE,
        "lrd": (FINAL_LEARNING_RATE / INITIAL_LEARNING_RATE) ** (1 / step_count),
        "betas": (0.9, 0.95),
        "clip_norm": 100.0,
    }
    is_minibatch = batch_size is not None and batch_size < subject_count
    losses: deque[float] = deque(maxlen=CONVERGENCE_WINDOW)
    optimizer = ClippedAdam(adam_options) if is_minibatch else PyroOptim(torch.optim.Rprop, {"lr": 0.5})
    # A model may sum its classes out itself, and then has no site to enumerate.
    elbo = TraceEnum_ELBO(max_plate_nesting=2, strict_enumeration_warning=False)
    with isolate_pyro_state(), torch.enable_grad():
        start_plate = pyro.plate("start", len(state), dim=-2)
        svi = SVI(model, guide, optimizer, elbo)
        for _ in range(step_count):
            subsample = torch.randperm(subject_count, generator=generator)[:batch_size] if is_minibatch else None
            losses.append(svi.step(subsample))
            if len(losses) == CONVERGENCE_WINDOW and all(abs(loss - losses[-1]) < tolerance for loss in losses):
                break
        final_state = OptimizerState(
            compute_points().detach().numpy(), state.objective_values.copy(), state.inverse_hessian
        )
    # The first steps can move a start that was already near its optimum to a worse one.
    for evaluated_state in state, final_state:
        evaluated_state.store_objective_values(objective.compute_value(evaluated_state.tensor))
    is_improved = final_state.objective_values > state.objective_values
    state.points[is_improved] = final_state.points[is_improved]
    state.objective_values[is_improved] = final_state.objective_values[is_improved]
