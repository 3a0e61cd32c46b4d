"""From an objective to its best non-degenerate optimum."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pyrojlcm.backends.objective import Objective
from pyrojlcm.errors import DataError
from pyrojlcm.inference.curvature import LaplaceApproximation, invert_empirical_fisher, refine_optimum
from pyrojlcm.inference.em import run_em
from pyrojlcm.inference.gate_training import (
    complete_training,
    compute_effective_weights,
    embed_in_network_layout,
    fit_constant_gate_start,
    select_candidate,
    train_network,
)
from pyrojlcm.inference.quasi_newton import OptimizerState, run_bfgs
from pyrojlcm.inference.search import MultistartCounts, Optimizer, SearchResult, run_to_convergence, search_optima
from pyrojlcm.inference.secondary_optimum import SecondaryOptimum, find_secondary_optimum
from pyrojlcm.inference.staged_search import search_by_stages
from pyrojlcm.inference.svi import run_svi

METHODS = ("quasi-newton", "em", "svi")
CANDIDATE_OBJECTIVE_GAP = 10.0  # an optimum within this gap may become the best once the gate has a network
GRID_STEP = 0.1  # of the optima from which a network is trained, in units of 1 / sqrt(subjects)
SCREENING_SUBJECT_COUNT = 10_000  # subjects on which a network's scales are compared


@dataclass(frozen=True)
class Optimum:
    """The best optimum, with the search's counts and other optima.

    Attributes
    ----------
    objective
        That of the model in effect: without its network if the data do not support one.
    other_optima, objective_gaps : (optimum, coordinate), (optimum,)
        Other non-degenerate optima, with any network at scale 0, and their gaps to the best without a network.
    """

    objective: Objective
    laplace: LaplaceApproximation
    start_counts: MultistartCounts
    other_optima: Tensor
    objective_gaps: Tensor
    secondary: SecondaryOptimum | None
    effective_weight_count: float = 0.0


def get_optimizer(method: str, batch_size: int | None, generator: torch.Generator) -> Optimizer:
    if method == "svi":
        return partial(run_svi, batch_size=batch_size, generator=generator)
    return run_em if method == "em" else run_bfgs


def find_optimum(
    full_objective: Objective,
    *,
    method: str,
    starts: int | None,
    initial_points: Tensor | None,
    batch_size: int | None,
    generator: torch.Generator,
    bar: tqdm,
) -> Optimum:
    """Search without the gate's network, then add it if the evidence supports it.

    ``initial_points`` are further starts (start, coordinate) of the model without its network.
    """
    model = full_objective.model
    base_model, optimize = model.without_network(), get_optimizer(method, batch_size, generator)
    if full_objective.is_dynamic and (method == "em" or batch_size):
        option_name = "batch_size" if batch_size else "method='em'"
        raise DataError(f"{option_name} cannot be combined with switching, association or varying(). Leave it out.")
    objective = full_objective if base_model is model else full_objective.build_variant(base_model)
    if model.options.needs_quadrature:
        result = search_by_stages(objective, optimize, starts, initial_points, generator, bar)
    else:
        result = search_optima(objective, optimize, starts, initial_points, generator, bar)
    other_optima = result.optima.tensor[1:]
    objective_gaps = torch.from_numpy(result.optima.objective_values[0] - result.optima.objective_values[1:])
    # The sampler weighs other optima by their posterior mass instead.
    secondary = None if model.options.mode == "bayes" else find_secondary_optimum(objective, result.optima)
    if model is not base_model:
        point = _fit_network_gate(full_objective, objective, result, optimize, generator)
        bar.update()
        if point is not None:
            laplace = refine_optimum(full_objective, point)
            other_optima = embed_in_network_layout(model.layout, base_model.layout, other_optima)
            weight_count = compute_effective_weights(full_objective, laplace.point)
            return Optimum(
                full_objective,
                laplace,
                result.start_counts,
                other_optima,
                objective_gaps,
                secondary,
                weight_count,
            )
    laplace = refine_optimum(objective, result.optima.tensor[0])
    return Optimum(objective, laplace, result.start_counts, other_optima, objective_gaps, secondary)


def _fit_network_gate(
    full_objective: Objective,
    base_objective: Objective,
    result: SearchResult,
    optimize: Optimizer,
    generator: torch.Generator,
) -> Tensor | None:
    # Training must not depend on the search's generator state or class order: both depend on the method.
    generator = torch.Generator().manual_seed(generator.initial_seed())
    candidate_optima = result.optima[
        result.optima.objective_values > result.optima.objective_values[0] - CANDIDATE_OBJECTIVE_GAP
    ][:2]
    screening_objective, trained = full_objective.subsample_subjects(SCREENING_SUBJECT_COUNT, generator), []
    if screening_objective is not full_objective and not full_objective.is_dynamic:
        base_objective = screening_objective.build_variant(base_objective.model)
    points = _canonicalize_optima(base_objective, candidate_optima, is_exact=screening_objective is full_objective)
    objective_values = candidate_optima.objective_values
    # For a dynamic model, another optimisation would cost as much as the search.
    if not full_objective.is_dynamic:
        constant_gate_start, improvements = fit_constant_gate_start(base_objective, points[0])
        points = torch.cat([points, constant_gate_start])
        objective_values = np.append(objective_values, objective_values[0] + improvements)
    points = embed_in_network_layout(full_objective.model.layout, base_objective.model.layout, points)
    for point, objective_value in zip(points, objective_values, strict=True):
        screening_objective.adapt(point, refine=True)
        trained.append(train_network(screening_objective, point, objective_values[0] - objective_value, generator))
    candidates = torch.cat([trained_points for trained_points, _ in trained])
    log_evidence = np.concatenate(
        [
            objective_value + improvements
            for objective_value, (_, improvements) in zip(objective_values, trained, strict=True)
        ]
    )
    is_scale = full_objective.model.layout.get_site_mask(role="penalty")
    point = candidates[select_candidate(candidates[:, is_scale].sum(1).numpy(), log_evidence)]
    if (point[is_scale] == 0).any():
        return None
    full_objective.adapt(point, refine=True)
    point, full_objective.free = complete_training(full_objective, screening_objective, point)
    screening_objective.free = full_objective.free
    state = run_to_convergence(
        full_objective,
        optimize,
        OptimizerState.from_points(
            point[None], invert_empirical_fisher(screening_objective, point, full_objective.size)
        ),
        result.start_counts,
        1e-7,
    )
    return state.tensor[0] if len(state) else None


def _canonicalize_optima(objective: Objective, optima: OptimizerState, is_exact: bool) -> Tensor:
    """Return points (optimum, coordinate) that do not depend on the path by which an optimiser found ``optima``.

    Training amplifies any difference in its starting point, so signs and class order are fixed, and it is rounded.
    ``is_exact`` says that ``objective`` is the one that was optimised, and not a subsample.
    """
    model, optima = objective.model, optima[:]
    if is_exact and not objective.is_dynamic:
        run_bfgs(objective, optima, 30, 1e-11)
    points = model.canonicalize(optima.tensor)
    if not objective.labels_pinned:
        intercepts = model.unpack_params(points)["membership"]["coefficients"][..., 0]
        points = model.layout.permute(points, intercepts.argsort(dim=1, descending=True, stable=True))
    step = GRID_STEP / min(objective.size, SCREENING_SUBJECT_COUNT) ** 0.5
    return torch.where(objective.free, (points / step).round() * step, points)
