"""Optima of models with quadrature: initialise from simpler models, then alternate optimisation and node adaptation."""

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pyrojlcm.backends.objective import Objective
from pyrojlcm.errors import DataError
from pyrojlcm.inference.curvature import (
    CONVERGENCE_TOLERANCE,
    embed_matrix,
    invert_empirical_fisher,
    invert_regularized,
)
from pyrojlcm.inference.quasi_newton import OptimizerState, run_bfgs
from pyrojlcm.inference.search import (
    MAX_OPTIMUM_COUNT,
    OPTIMUM_TOLERANCE,
    MultistartCounts,
    Optimizer,
    SearchResult,
    explain_failure,
    search_optima,
    select_distinct_optima,
)

SCREENING_VISIT_COUNT = 3000  # subsample on which the starts are optimised and compared
WARM_START_VISIT_COUNT = 15_000  # subsample on which the Hessian is estimated for the full-data optimisation
MAX_GAP_PER_SUBJECT = 0.1  # maximum objective gap to the best start for a start to be optimised
CANDIDATE_OBJECTIVE_GAP = 15.0
MAX_ROUNDS, ITERATIONS_PER_ROUND = 12, 40


def search_by_stages(
    full_objective: Objective,
    optimize: Optimizer,
    start_count: int | None,
    initial_points: Tensor | None,
    generator: torch.Generator,
    bar: tqdm,
) -> SearchResult:
    """Replace ``search_optima``, and leave the nodes of ``full_objective`` adapted to the best optimum."""
    model, starts = full_objective.model, [] if initial_points is None else list(initial_points)
    for objective in full_objective.build_initialization_objectives(generator) if start_count != 0 else []:
        result = search_optima(objective, run_bfgs, start_count, None, generator, bar)
        starts += [model.transfer_params(objective.model, point) for point in result.optima.tensor]

    screening_objective = full_objective
    if start_count != 0 or len(starts) > 1:
        screening_objective = full_objective.subsample_by_visit_count(SCREENING_VISIT_COUNT, generator)
    states = [
        _optimize_coarse(screening_objective, start, bar) for start in _select_starts(screening_objective, starts)
    ]
    finite = [state for state in states if np.isfinite(state.objective_values[0])]
    nondegenerate = [state for state in finite if not screening_objective.is_degenerate(state.tensor)]
    # The simpler models' starts are not counted: they do not replicate this model's optimum.
    start_counts = MultistartCounts(
        len(states), failed=len(states) - len(finite), collapsed=len(finite) - len(nondegenerate)
    )
    if not nondegenerate:
        raise DataError(explain_failure(full_objective, start_counts))
    optima = sum(nondegenerate[1:], nondegenerate[0])
    start_counts.reached = int((optima.objective_values > optima.objective_values.max() - 10 * OPTIMUM_TOLERANCE).sum())
    optima = select_distinct_optima(optima, 10 * OPTIMUM_TOLERANCE)
    candidate_optima = []
    if screening_objective is not full_objective:
        # A subsample's ranking is noisy, so every candidate for the best optimum is optimised on the full data.
        optima = optima[optima.objective_values > optima.objective_values[0] - CANDIDATE_OBJECTIVE_GAP]
        optima.inverse_hessian *= screening_objective.size / full_objective.size
        if full_objective.visit_count > 2 * WARM_START_VISIT_COUNT:
            optima = _warm_start_on_subsample(full_objective, optima, generator, bar)
        for index in range(len(optima)):
            candidate_optima.append(optima[index : index + 1])
            _adapt_and_optimize(full_objective, run_bfgs, candidate_optima[-1], bar, refine=len(optima) == 1)
        optima = select_distinct_optima(sum(candidate_optima[1:], candidate_optima[0]), 10 * OPTIMUM_TOLERANCE)
    best = optima[:1]
    if len(candidate_optima) != 1 or optimize is not run_bfgs:
        _adapt_and_optimize(full_objective, optimize, best, bar, refine=True)
    return SearchResult(best + optima[1:], start_counts)


def _warm_start_on_subsample(
    full_objective: Objective, optima: OptimizerState, generator: torch.Generator, bar: tqdm
) -> OptimizerState:
    """Optimise and estimate the Hessian on a larger subsample, so that few full-data iterations remain."""
    subsample_objective = full_objective.subsample_by_visit_count(WARM_START_VISIT_COUNT, generator)
    states = []
    for index in range(len(optima)):
        state = optima[index : index + 1]
        state.inverse_hessian *= full_objective.size / subsample_objective.size
        subsample_objective.adapt(state.tensor[0], refine=True)
        run_bfgs(subsample_objective, state, ITERATIONS_PER_ROUND, 0.1)
        bar.update()
        inverse_hessian = (
            invert_regularized(subsample_objective.compute_information(state.tensor[0]), 1.0)
            * subsample_objective.size
            / full_objective.size
        )
        state.inverse_hessian[0] = embed_matrix(inverse_hessian, subsample_objective.free).numpy()
        states.append(state)
    optima = select_distinct_optima(sum(states[1:], states[0]), 1.0)
    return optima[optima.objective_values > optima.objective_values[0] - CANDIDATE_OBJECTIVE_GAP]


def _select_starts(objective: Objective, starts: list[Tensor]) -> list[Tensor]:
    if len(starts) == 1:
        return starts
    objective_values = np.empty(len(starts))
    for index, start in enumerate(starts):
        objective.adapt(start)
        objective_values[index] = objective.compute_value(start[None]).nan_to_num(-np.inf, -np.inf, -np.inf).item()
    best_first = np.argsort(-objective_values, kind="stable")[:MAX_OPTIMUM_COUNT]
    return [
        starts[index]
        for index in best_first
        if objective_values[index] >= objective_values.max() - 30 - MAX_GAP_PER_SUBJECT * objective.size
    ]


def _optimize_coarse(objective: Objective, start: Tensor, bar: tqdm) -> OptimizerState:
    """Optimise ``start`` to a loose tolerance, without checking the quadrature error."""
    objective.adapt(start)
    state = OptimizerState.from_points(start[None], invert_empirical_fisher(objective, start))
    run_bfgs(objective, state, ITERATIONS_PER_ROUND // 4, 0.5)
    state.inverse_hessian[0] = invert_empirical_fisher(objective, state.tensor[0]).numpy()
    _adapt_and_optimize(objective, run_bfgs, state, bar, refine=False)
    return state


def _adapt_and_optimize(
    objective: Objective, optimize: Optimizer, state: OptimizerState, bar: tqdm, refine: bool
) -> None:
    """Alternate node adaptation and optimisation, until the improvement is so small that the nodes remain valid."""
    for _ in range(MAX_ROUNDS):
        objective.adapt(state.tensor[0], refine)
        initial_value = objective.compute_value(state.tensor).item()
        optimize(objective, state, ITERATIONS_PER_ROUND, CONVERGENCE_TOLERANCE / 5 if refine else 0.01)
        bar.update()
        if not state.objective_values[0] - initial_value > (0.5 if refine else 10.0):
            return
