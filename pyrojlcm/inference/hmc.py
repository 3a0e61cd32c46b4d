"""Hamiltonian Monte Carlo with all chains in one batch, on the objective's device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro.ops.dual_averaging import DualAveraging
from torch import Tensor
from tqdm import tqdm

from pyrojlcm.inference.reparameterization import UnconstrainedPosterior, WhitenedPosterior
from pyrojlcm.inference.state import SerializableState, send_to_device

ADAPTATION_WINDOWS = (15, 25, 40)  # warm-up transitions before each new estimate of the metric
STEP_SIZE_WINDOW = 25  # transitions of the final step-size adaptation
TARGET_ACCEPTANCE = 0.96  # high, since one divergence in thousands of transitions costs a restart
INITIAL_STEP_SIZE = 0.2
TRAJECTORY_LENGTH = 1.6  # mean, in SDs of the whitened direction of largest variance
MAX_PHASE_ANGLE = 1.3  # radians; sufficient for the slowest direction
MAX_LEAPFROG_STEPS = 48  # before jitter
MAX_ENERGY_ERROR = 1000.0  # above it a transition is divergent, as in Pyro and Stan
type Stats = dict[str, Tensor]


@dataclass
class HMCState(SerializableState):
    """Everything that determines the remaining transitions. The tensors are on the objective's device."""

    whitened: Tensor  # (chain, free coordinate)
    log_densities: Tensor  # (chain,)
    gradients: Tensor  # (chain, free coordinate), with respect to ``whitened``
    center: Tensor  # as in ``WhitenedPosterior``
    scale_tril: Tensor
    generator: torch.Generator  # on the CPU, so that a seed gives the same draws on every device
    step_size: float = INITIAL_STEP_SIZE
    trajectory_length: float = TRAJECTORY_LENGTH
    max_step_count: int = MAX_LEAPFROG_STEPS
    target_acceptance: float = TARGET_ACCEPTANCE


def step_hmc(state: HMCState, posterior: UnconstrainedPosterior) -> tuple[Tensor, Stats]:
    """Make one transition in place; return the positions (chain, free coordinate) and the statistics, each (chain,).

    All chains take the same number of leapfrog steps, so that each step is one batched gradient. That number and each
    chain's step size are jittered, which avoids resonances and lets a chain leave a region of high curvature.
    The results are on the CPU, and their transfer is the one synchronisation.
    """
    target = WhitenedPosterior(posterior.on_device, state.center, state.scale_tril)
    chain_count, device = len(state.whitened), state.whitened.device

    def draw_uniform(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, generator=state.generator)

    mean_step_count = min(state.trajectory_length / state.step_size, state.max_step_count)
    step_count = math.ceil(mean_step_count * (0.5 + draw_uniform().item()))
    step_sizes = state.step_size * (0.8 + 0.4 * draw_uniform(chain_count, 1))
    momentum = torch.randn(state.whitened.shape, dtype=torch.float64, generator=state.generator)
    steps, momentum, uniform = (
        send_to_device(tensor, device) for tensor in (step_sizes, momentum, draw_uniform(chain_count))
    )

    energy = momentum.square().sum(1) / 2 - state.log_densities
    whitened, gradients = state.whitened, state.gradients
    for _ in range(step_count):  # Pyro's integrator would add an autograd pass to each step
        momentum = momentum.addcmul(steps, gradients, value=0.5)
        whitened = whitened.addcmul(steps, momentum)
        log_densities, gradients = target.compute_value_and_gradient(whitened)
        momentum = momentum.addcmul(steps, gradients, value=0.5)
    energy_error = (momentum.square().sum(1) / 2 - log_densities - energy).nan_to_num(math.inf, math.inf, math.inf)
    acceptance = (-energy_error).exp().clamp(max=1)
    is_accepted = uniform < acceptance
    state.whitened = torch.where(is_accepted[:, None], whitened, state.whitened)
    state.gradients = torch.where(is_accepted[:, None], gradients, state.gradients)
    state.log_densities = torch.where(is_accepted, log_densities, state.log_densities)

    energy = torch.where(is_accepted, energy + energy_error, energy)
    results = torch.column_stack([energy_error, energy, acceptance, target.unwhiten(state.whitened)]).cpu()
    return results[:, 3:], {
        "diverging": results[:, 0] > MAX_ENERGY_ERROR,
        "energy": results[:, 1],
        "acceptance_rate": results[:, 2],
        "step_size": step_sizes[:, 0],
        "n_steps": torch.full((chain_count,), step_count),
    }


class BatchedHMC:
    """An ``HMCState`` and its adaptation, which runs on the CPU between windows of transitions."""

    def __init__(
        self,
        posterior: UnconstrainedPosterior,
        starts: Tensor,
        covariance: Tensor,
        align: Callable[[Tensor], Tensor],
        generator: torch.Generator,
    ) -> None:
        """Initialise at positions ``starts`` (chain, free coordinate); ``align`` relabels positions during warm-up."""
        self.posterior, self.align = posterior, align
        self.state = HMCState(**self._whiten_chains(starts, covariance), generator=generator)

    def _whiten_chains(self, positions: Tensor, covariance: Tensor) -> dict[str, Any]:
        """Return the tensors of a state at ``positions`` (chain, free coordinate), whitened by ``covariance``."""
        target = WhitenedPosterior(self.posterior, positions.mean(0), torch.linalg.cholesky(covariance))
        tensors = {"whitened": target.whiten(positions), "center": target.center, "scale_tril": target.scale_tril}
        tensors["log_densities"], tensors["gradients"] = target.compute_value_and_gradient(tensors["whitened"])
        # Contiguous, as in a restored state: the memory layout changes the rounding.
        device = self.posterior.objective.device
        return {name: send_to_device(tensor.contiguous(), device) for name, tensor in tensors.items()}

    def _build_cpu_target(self) -> WhitenedPosterior:
        return WhitenedPosterior(self.posterior, self.state.center.cpu(), self.state.scale_tril.cpu())

    def draw(self) -> tuple[Tensor, Stats]:
        """Make one transition, and return the results of ``step_hmc``."""
        return step_hmc(self.state, self.posterior)

    def warm_up(self, bar: tqdm, length_fraction: float = 1.0) -> None:
        """Adapt the metric, trajectory length and step size; ``length_fraction`` scales every window."""
        for stage, length in enumerate(ADAPTATION_WINDOWS, 1):
            # Long trajectories are wasted while the metric is poor.
            self.state.max_step_count = MAX_LEAPFROG_STEPS * stage // len(ADAPTATION_WINDOWS)
            length = math.ceil(length_fraction * length)
            self._adapt_metric(self._tune_step_size(length, 0.85, bar)[:, length // 3 :])
        self._shorten_trajectories(
            self._tune_step_size(math.ceil(length_fraction * STEP_SIZE_WINDOW), self.state.target_acceptance, bar)
        )

    def retune(self, positions: Tensor, diverged: bool, bar: tqdm) -> None:
        """Adapt again, from the ``positions`` (chain, draw, free coordinate) of a discarded run."""
        self._adapt_metric(positions)
        if diverged:
            self.state.target_acceptance = 1 - (1 - self.state.target_acceptance) / 3
        self._shorten_trajectories(self._tune_step_size(STEP_SIZE_WINDOW, self.state.target_acceptance, bar))

    def _shorten_trajectories(self, position_history: Tensor) -> None:
        """Shorten trajectories that overshoot in every direction, as in the Gaussian posterior of a large cohort.

        Antithetic draws cost more steps, and their second moments mix more slowly.
        """
        whitened = (
            self._build_cpu_target().whiten(position_history.flatten(0, 1)).unflatten(0, position_history.shape[:2])
        )
        squared_jumps = whitened.diff(dim=1).square().mean((0, 1)) / whitened.var((0, 1))
        correlation = (1 - squared_jumps.min() / 2).nan_to_num(1.0).clamp(-0.7, 1.0).item()
        self.state.trajectory_length *= min(1.0, MAX_PHASE_ANGLE / max(math.acos(correlation), 1e-9))

    def _tune_step_size(self, length: int, target_acceptance: float, bar: tqdm) -> Tensor:
        """Adapt the step size, and return the positions visited (chain, draw, free coordinate)."""
        # The mean acceptance over chains is far less noisy than one chain's, so the updates can be small.
        averaging, position_history = DualAveraging(prox_center=math.log(self.state.step_size), t0=3, gamma=0.15), []
        for _ in range(length):
            positions, stats = self.draw()
            position_history.append(positions)
            averaging.step(math.log((1.02 - stats["acceptance_rate"].mean().item()) / (1.02 - target_acceptance)) / 5)
            self.state.step_size = math.exp(averaging.get_state()[0])
            bar.update()
        self.state.step_size = math.exp(averaging.get_state()[1])
        return torch.stack(position_history, 1)

    def _adapt_metric(self, position_history: Tensor) -> None:
        """Update the whitening from ``position_history`` (chain, draw, free coordinate), up to the current state."""
        chain_count, length, _ = position_history.shape
        thinned = position_history.flip(1)[:, :: max(1, chain_count * length // 1000)]
        positions = self.align(thinned.flatten(0, 1))
        target = self._build_cpu_target()
        whitened = target.whiten(positions)
        sample_covariance = _estimate_covariance(whitened, self.posterior.network_mask)
        metric = compute_geometric_mean(
            sample_covariance,
            _estimate_covariance(target.compute_value_and_gradient(whitened)[1], self.posterior.network_mask),
        )
        max_scale = torch.linalg.eigvals(torch.linalg.solve(metric, sample_covariance)).real.max().sqrt().item()
        self.state.trajectory_length = TRAJECTORY_LENGTH * max_scale
        covariance = target.scale_tril @ metric @ target.scale_tril.T
        current_positions = positions.unflatten(0, (chain_count, -1))[:, 0]
        self.state = replace(self.state, **self._whiten_chains(current_positions, covariance))


def _estimate_covariance(samples: Tensor, diagonal_mask: Tensor) -> Tensor:
    """Estimate a covariance, shrunk to the identity, with the ``diagonal_mask`` coordinates uncorrelated."""
    identity = torch.eye(samples.shape[1], dtype=torch.float64)
    covariance = samples.nan_to_num(0.0, 0.0, 0.0).T.cov() * torch.maximum(
        identity, ~diagonal_mask * ~diagonal_mask[:, None]
    )
    shrinkage = (~diagonal_mask).sum() / (len(samples) + samples.shape[1]) / 2
    return (1 - shrinkage) * covariance + shrinkage * identity


def compute_geometric_mean(sample_covariance: Tensor, gradient_covariance: Tensor) -> Tensor:
    """Return the matrix geometric mean of ``sample_covariance`` and the inverse of ``gradient_covariance``.

    For a Gaussian both equal its covariance. Otherwise the first is too large for regions of high curvature, and the
    second too small for the tails.
    """
    scale_tril = torch.linalg.cholesky(sample_covariance)
    eigenvalues, eigenvectors = torch.linalg.eigh(scale_tril.T @ gradient_covariance @ scale_tril)
    covariance_factor = scale_tril @ eigenvectors * eigenvalues.clamp(1e-4, 1e8) ** -0.25
    return covariance_factor @ covariance_factor.T
