"""Generalised EM (Harris, Nakhaei Rad and Skhosana, 2026), for many starts at once."""

from functools import partial

from pyrojlcm.backends.objective import Objective
from pyrojlcm.inference.quasi_newton import (
    BFGSState,
    OptimizerState,
    attempt_step,
    deactivate_converged_starts,
    evaluate_points,
)

M_STEPS = 2  # BFGS steps; the inverse Hessians are reused, since the M-step's Hessian changes slowly
IMPROVEMENT_FRACTION = 0.01  # EM's improvement per iteration, as a fraction of the remaining objective gap


def run_em(objective: Objective, starts: OptimizerState, max_iterations: int, tolerance: float) -> None:
    """Maximise ``objective`` in place, with two EM iterations for each quasi-Newton one in ``max_iterations``."""
    state = BFGSState.from_starts(starts, objective.device)
    while state.active_count:
        step_em(state, objective, 2 * max_iterations, IMPROVEMENT_FRACTION * tolerance)
    state.write_results(starts)
    starts.store_objective_values(objective.compute_value(starts.tensor))


def step_em(state: BFGSState, objective: Objective, max_iterations: int, tolerance: float) -> None:
    """Run an E-step and a partial M-step in place. The objective values of ``state`` are the expected log joint.

    The delayed-entry term couples the classes, so the M-step maximises the expected log joint of all classes together.
    After the E-step its gradient equals the objective's, so BFGS's convergence test applies.
    """
    responsibilities = objective.compute_class_posterior(state.active_points)
    evaluate_points(state, partial(objective.compute_value_and_gradient, responsibilities=responsibilities))
    responsibilities = responsibilities[deactivate_converged_starts(state, max_iterations, tolerance)]
    if state.active_count:
        for _ in range(M_STEPS):
            attempt_step(state, partial(objective.compute_value_and_gradient, responsibilities=responsibilities))
        state.iteration += 1
