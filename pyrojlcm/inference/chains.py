"""Running chains until their diagnostics pass."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from tqdm import tqdm

from pyrojlcm.inference.diagnostics import Diagnosis, diagnose_draws
from pyrojlcm.inference.hmc import BatchedHMC, Stats
from pyrojlcm.inference.nuts import PyroNUTS
from pyrojlcm.inference.relabelling import Relabeller
from pyrojlcm.inference.reparameterization import UnconstrainedPosterior

OVERDISPERSION = 1.5  # of the starts, in SDs of the Laplace approximation
INITIAL_DRAW_COUNT = 100  # draws per chain
MAX_AUTOMATIC_DRAWS = 2000  # per chain
MAX_RETUNINGS = 3
MIN_WARM_UP_FRACTION = 0.35  # lower bound for short runs
MIN_CHAIN_LENGTH = 4  # draws needed for the diagnostics


@dataclass
class ChainRun:
    """The accumulated draws of all chains.

    Attributes
    ----------
    positions, stats
        One entry for each transition since the sampler was last tuned.
    points : (chain, draw, coordinate)
        Those draws, relabelled, as of the last ``update``.
    """

    posterior: UnconstrainedPosterior
    relabel: Relabeller
    monitor: Callable[[Tensor], Tensor]
    positions: list[Tensor] = field(default_factory=list)
    stats: list[Stats] = field(default_factory=list)
    points: Tensor = field(default_factory=lambda: torch.zeros(0, 0, 0))
    retunings: int = 0
    interrupted: bool = False

    @property
    def divergences(self) -> int:
        return sum(int(stats["diverging"].sum()) for stats in self.stats)

    def extend(
        self, sampler: BatchedHMC | PyroNUTS, draw_count: int, bar: tqdm, until_divergence: bool = False
    ) -> None:
        while len(self.positions) < draw_count:
            positions, stats = sampler.draw()
            self.stats.append(stats)
            self.positions.append(positions)
            bar.update()
            if until_divergence and stats["diverging"].any() and len(self.positions) >= MIN_CHAIN_LENGTH:
                return

    def update(self) -> Diagnosis:
        """Relabel the new draws, and diagnose them all."""
        relabelled_count = self.points.shape[1]
        if len(self.positions) > relabelled_count:
            new_positions = torch.stack(self.positions[relabelled_count:], 1)
            points = self.relabel(self.posterior.to_points(new_positions.flatten(0, 1))).unflatten(
                0, new_positions.shape[:2]
            )
            self.points = torch.cat([self.points, points], 1) if relabelled_count else points
        return diagnose_draws(self.monitor(self.points.flatten(0, 1)).unflatten(0, self.points.shape[:2]))

    def restart(self, sampler: BatchedHMC | PyroNUTS, bar: tqdm) -> None:
        """Retune, and discard the draws as warm-up. They are kept until retuning ends, in case of an interruption."""
        sampler.retune(torch.stack(self.positions, 1), self.divergences > 0, bar)
        self.positions, self.stats, self.points, self.retunings = [], [], self.points[:, :0], self.retunings + 1

    def stack_sample_stats(self) -> Stats:
        """Return the sampler's statistics, each (chain, draw)."""
        relabelled_stats = self.stats[: self.points.shape[1]]
        return {name: torch.stack([stats[name] for stats in relabelled_stats], 1) for name in relabelled_stats[0]}


def draw_overdispersed_starts(
    posterior: UnconstrainedPosterior, mode: Tensor, covariance: Tensor, chain_count: int, generator: torch.Generator
) -> Tensor:
    """Draw starts (chain, free coordinate), shrinking to ``mode`` any whose log density is far below a Gaussian's."""
    normal = torch.randn(chain_count, posterior.size, dtype=torch.float64, generator=generator)
    offsets = OVERDISPERSION * normal @ torch.linalg.cholesky(covariance).T
    min_log_density = posterior.compute_value(mode[None]) - OVERDISPERSION**2 * normal.square().sum(1) - 5
    for _ in range(30):
        if (is_acceptable := posterior.compute_value(mode + offsets) > min_log_density).all():
            break
        offsets[~is_acceptable] *= 0.7
    return mode + offsets


def run_chains(sampler: BatchedHMC | PyroNUTS, run: ChainRun, draws: int | None, bar: tqdm) -> Diagnosis:
    """Warm up and fill ``run``: with exactly ``draws`` per chain, or until the diagnostics pass or the draw limit."""
    try:
        sampler.warm_up(bar, min(1.0, max(MIN_WARM_UP_FRACTION, (draws or INITIAL_DRAW_COUNT) / INITIAL_DRAW_COUNT)))
        if draws is None:
            return _sample_until_converged(sampler, run, bar)
        run.extend(sampler, draws, bar)
    except KeyboardInterrupt:
        if len(run.positions) < MIN_CHAIN_LENGTH:
            raise
        run.interrupted = True
    return run.update()


def _sample_until_converged(sampler: BatchedHMC | PyroNUTS, run: ChainRun, bar: tqdm) -> Diagnosis:
    draw_count = INITIAL_DRAW_COUNT
    while True:
        may_retune = run.retunings < MAX_RETUNINGS
        run.extend(sampler, draw_count, bar, until_divergence=may_retune)
        if run.divergences and may_retune:
            run.restart(sampler, bar)
            draw_count = INITIAL_DRAW_COUNT
            continue
        diagnosis = run.update()
        if diagnosis.passed or draw_count >= MAX_AUTOMATIC_DRAWS:
            return diagnosis
        bar.set_postfix_str(f"R-hat {diagnosis.rhat:.3f}, ESS {diagnosis.ess:.0f}", refresh=False)
        draw_count = min(MAX_AUTOMATIC_DRAWS, round(draw_count * min(max(diagnosis.required_length_ratio, 1.2), 1.6)))
