"""Multistart search: optimise many starts, prune them in stages, and repeat until the best optimum is replicated."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pyrojlcm.backends.objective import Objective
from pyrojlcm.common.messages import format_count
from pyrojlcm.errors import DataError
from pyrojlcm.inference.curvature import embed_matrix, invert_regularized
from pyrojlcm.inference.quasi_newton import OptimizerState, run_bfgs
from pyrojlcm.inference.secondary_optimum import MAX_OBJECTIVE_GAP
from pyrojlcm.inference.starts import OneClassFit, StartInitializer

# (objective, starts, iterations, tolerance): maximises in place
type Optimizer = Callable[[Objective, OptimizerState, int, float], None]

STAGES = ((25, 1 / 4), (40, 1 / 2))  # iterations, and the fraction of starts kept
MIN_KEPT_STARTS = 6  # never pruned below this count
OPTIMUM_TOLERANCE = 0.01  # optima whose objectives differ by less count as one
POSTERIOR_OBJECTIVE_GAP = 12.0  # a start within this gap of the best may have appreciable posterior mass
MAX_EXTRA_ROUNDS = 3
SPLIT_MERGE_MIN_CLASSES = 4  # from this G, even a replicated optimum is often not the global one
SUBSAMPLE_SIZE = 1500
MAX_OPTIMUM_COUNT = 4  # distinct optima returned


@dataclass
class MultistartCounts:
    """Counts of starts by outcome. ``reached`` counts those that were run to convergence at the best optimum."""

    starts: int = 0
    reached: int = 0
    failed: int = 0
    collapsed: int = 0


@dataclass
class SearchResult:
    """Distinct non-degenerate optima, the best first."""

    optima: OptimizerState
    start_counts: MultistartCounts = field(default_factory=MultistartCounts)


def get_default_start_count(G: int) -> int:
    return {2: 16, 3: 32}.get(G, 64)


class MultistartSearch:
    """Runs batches of starts on one objective, and keeps the non-degenerate optima that they reach."""

    def __init__(self, objective: Objective, initializer: StartInitializer, optimize: Optimizer, bar: tqdm) -> None:
        self.objective = objective
        self.float32_objective = objective.to_float32()
        self.initializer = initializer
        self.optimize = optimize
        self.bar = bar
        self.inverse_hessian = initializer.compute_initial_inverse_hessian(objective)
        self.start_counts = MultistartCounts()
        self.objective_scale = (
            objective.size / objective.subject_count
        )  # a weighted subsample magnifies every difference
        self.optima = OptimizerState.from_points(initializer.center[None][:0], self.inverse_hessian)

    @property
    def best_value(self) -> float:
        return self.optima.objective_values.max(initial=-np.inf)

    @property
    def replication_count(self) -> int:
        return int((self.optima.objective_values > self.best_value - OPTIMUM_TOLERANCE * self.objective_scale).sum())

    def run_starts(self, points: Tensor) -> None:
        self.start_counts.starts += len(points)
        state = OptimizerState.from_points(points, self.inverse_hessian)
        for iterations, kept_fraction in STAGES:
            if len(state) > MIN_KEPT_STARTS:
                self.optimize(self.float32_objective, state, iterations, 0.01 * self.objective_scale)
                max_count = max(MIN_KEPT_STARTS, round(kept_fraction * len(state)))
                if self.objective.model.options.mode == "bayes":  # the sampler needs the optima near the best
                    max_count = max(
                        max_count,
                        int(
                            (
                                state.objective_values
                                > state.objective_values.max() - POSTERIOR_OBJECTIVE_GAP * self.objective_scale
                            ).sum()
                        ),
                    )
                kept = select_nondegenerate_starts(self.objective, state, self.start_counts, max_count)
                state = kept + self._select_secondary_starts(state, kept)
            self.bar.update()
        self.optima += run_to_convergence(
            self.objective, self.optimize, state, self.start_counts, 1e-5 * self.objective_scale
        )

    def _select_secondary_starts(self, candidates: OptimizerState, kept: OptimizerState) -> OptimizerState:
        """Return starts near another optimum almost as good as the best, which pruning by rank would discard."""
        if not len(kept):
            return kept
        is_near = candidates.objective_values > kept.objective_values.max() - MAX_OBJECTIVE_GAP * self.objective_scale
        gap = 10 * OPTIMUM_TOLERANCE * self.objective_scale
        return select_distinct_optima(
            candidates[is_near & (candidates.objective_values < kept.objective_values.min() - gap)], gap
        )[:2]

    def run_random_starts(self, start_count: int) -> None:
        """Run ``start_count`` random starts, a quarter of them targeting rare classes."""
        self.run_starts(
            torch.cat(
                [
                    self.initializer.draw_random_starts(start_count - start_count // 4),
                    self.initializer.draw_outlier_starts(start_count // 4, self.objective),
                ]
            )
        )

    def run_split_merge(self, start_count: int) -> bool:
        """Run split-and-merge moves from the best optimum, and return whether they improve on it."""
        previous_best = self.best_value
        if len(self.optima):
            self.run_starts(
                self.initializer.draw_split_merge_starts(
                    self.optima.tensor[self.optima.objective_values.argmax()], start_count
                )
            )
        return self.best_value > previous_best + OPTIMUM_TOLERANCE * self.objective_scale

    def search_until_replicated(self, start_count: int) -> None:
        """Continue while split-and-merge moves improve the best optimum, or while only one start has reached it."""
        self.run_random_starts(start_count)
        for _ in range(MAX_EXTRA_ROUNDS):
            improved = (
                self.objective.model.G >= SPLIT_MERGE_MIN_CLASSES or self.replication_count < 2
            ) and self.run_split_merge(start_count // 2)
            if self.replication_count < 2:
                self.run_random_starts(start_count)
            elif not improved:
                return


def search_optima(
    full_objective: Objective,
    optimize: Optimizer,
    start_count: int | None,
    initial_points: Tensor | None,
    generator: torch.Generator,
    bar: tqdm,
) -> SearchResult:
    """Find the best non-degenerate optima from random starts and from ``initial_points`` (start, coordinate).

    If ``start_count`` is None, the number of starts is adaptive.
    """
    one_class, G = OneClassFit.fit(full_objective, generator), full_objective.model.G
    is_large = full_objective.subject_count > 2 * SUBSAMPLE_SIZE and G > 1
    objective = one_class.subsample(full_objective, SUBSAMPLE_SIZE, generator) if is_large else full_objective
    multistart = MultistartSearch(
        objective, StartInitializer(full_objective.model.layout, one_class, generator), optimize, bar
    )
    if initial_points is not None:
        multistart.run_starts(initial_points[:1])  # unperturbed and unpruned, so the result is never worse
        if start_count != 0 or len(initial_points) > 1:
            multistart.run_starts(
                multistart.initializer.draw_perturbed_starts(initial_points, max(1, 12 // len(initial_points)), 0.4)
            )
    if start_count != 0:
        if G == 1:
            multistart.run_starts(multistart.initializer.center[None])
        elif start_count is None:
            multistart.search_until_replicated(get_default_start_count(G))
        else:
            multistart.run_random_starts(start_count)
    start_counts = multistart.start_counts
    optima = select_distinct_optima(multistart.optima, OPTIMUM_TOLERANCE * multistart.objective_scale)
    start_counts.reached = multistart.replication_count
    if is_large and len(optima):
        # A subsample's ranking is noisy, so every candidate for the best optimum is optimised on the full data.
        optima = optima[optima.objective_values > multistart.best_value - 15 * multistart.objective_scale]
        for index, point in enumerate(optima.tensor):
            inverse_hessian = invert_regularized(objective.compute_information(point), 0.1 * multistart.objective_scale)
            optima.inverse_hessian[index] = embed_matrix(inverse_hessian, full_objective.free).numpy()
        optima = select_distinct_optima(
            run_to_convergence(full_objective, optimize, optima, start_counts, 1e-6), OPTIMUM_TOLERANCE
        )
    if not len(optima):
        raise DataError(explain_failure(full_objective, start_counts))
    return SearchResult(optima, start_counts)


def run_to_convergence(
    objective: Objective, optimize: Optimizer, state: OptimizerState, start_counts: MultistartCounts, tolerance: float
) -> OptimizerState:
    """Run the starts to convergence, and keep the finite, non-degenerate ones."""
    if len(state):
        optimize(objective, state, 250, tolerance)
        if optimize is not run_bfgs:
            # SVI and EM converge at best linearly near an optimum. BFGS makes starts at one optimum agree.
            run_bfgs(objective, state, 50, tolerance)
    return select_nondegenerate_starts(objective, state, start_counts, len(state))


def select_distinct_optima(state: OptimizerState, gap: float) -> OptimizerState:
    """Keep one start for each of the best few optima, the best first."""
    state = state[np.argsort(-state.objective_values, kind="stable")]
    return state[np.flatnonzero(np.diff(state.objective_values, prepend=np.inf) < -gap)[:MAX_OPTIMUM_COUNT]]


def select_nondegenerate_starts(
    objective: Objective, state: OptimizerState, start_counts: MultistartCounts, max_count: int
) -> OptimizerState:
    """Keep the best ``max_count`` finite, non-degenerate starts; a degenerate one would outrank all others."""
    finite = np.isfinite(state.objective_values)
    start_counts.failed += int((~finite).sum())
    pending_indices, kept = np.argsort(-state.objective_values, kind="stable")[: finite.sum()], np.zeros(0, dtype=int)
    while len(pending_indices) and len(kept) < max_count:
        next_indices, pending_indices = np.split(pending_indices, [max_count - len(kept)])
        collapsed = objective.is_degenerate(state.tensor[next_indices]).numpy()
        start_counts.collapsed += int(collapsed.sum())
        kept = np.concatenate([kept, next_indices[~collapsed]])
    return state[kept]


def explain_failure(objective: Objective, start_counts: MultistartCounts) -> str:
    """Return the message for a search in which every start was non-finite or degenerate."""
    model = objective.model
    message = (
        f"These data cannot hold G={model.G} classes in this model: of {format_count(start_counts.starts, 'start')}, "
        f"{start_counts.collapsed} collapsed a class onto tied values, where the likelihood has no maximum, and "
        f"{start_counts.failed} had no finite likelihood."
    )
    hints = objective.explain_collapse() if start_counts.collapsed else []
    if option_names := [name for name in ("fixed", "priors") if getattr(model.options, name) and start_counts.failed]:
        hints.append(f"Check the values in {' and '.join(option_names)}.")
    if model.G > 1:
        hints.append("Or use fewer classes." if any(hints) else "Use fewer classes.")
    return " ".join(filter(None, [message, *hints]))
