"""Pyro's No-U-Turn sampler on the whitened posterior, one chain at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.infer import NUTS
from pyro.poutine.messenger import Messenger
from torch import Tensor
from tqdm import tqdm

from pyrojlcm.inference.hmc import Stats
from pyrojlcm.inference.pyro_state import GeneratorMode, isolate_pyro_state
from pyrojlcm.inference.reparameterization import UnconstrainedPosterior, WhitenedPosterior

WARM_UP_LENGTH = 150
TARGET_ACCEPTANCE = 0.9
MAX_TREE_DEPTH = 8


class _GeneratorMessenger(Messenger):
    """Draws a kernel's sample sites from a generator, where Pyro would use the global one."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def _pyro_sample(self, site: Any) -> None:
        with GeneratorMode(self.generator):
            site["value"] = site["fn"](*site["args"], **site["kwargs"])


class PyroNUTS:
    """One of Pyro's kernels for each chain, advanced in turn; the methods are those of ``BatchedHMC``."""

    def __init__(
        self,
        posterior: UnconstrainedPosterior,
        starts: Tensor,
        covariance: Tensor,
        align: Callable[[Tensor], Tensor],
        generator: torch.Generator,
    ) -> None:
        self.align, self.generator, self.target_acceptance = align, generator, TARGET_ACCEPTANCE
        self.target = WhitenedPosterior(posterior, starts.mean(0), torch.linalg.cholesky(covariance))
        self.sites = [{"z": start[None]} for start in self.target.whiten(starts)]

    @contextmanager
    def _isolate_state(self) -> Iterator[None]:
        seed = int(torch.randint(2**62, (), generator=self.generator))
        with isolate_pyro_state(), _GeneratorMessenger(torch.Generator().manual_seed(seed)), torch.enable_grad():
            yield

    def warm_up(self, bar: tqdm, length_fraction: float = 1.0) -> None:
        self.kernels, length = [], round(length_fraction * WARM_UP_LENGTH)
        self.divergence_counts = torch.zeros(len(self.sites), dtype=torch.long)
        with self._isolate_state():
            for sites in self.sites:
                kernel = NUTS(
                    potential_fn=lambda sites: -self.target.compute_log_density(sites["z"]).sum(),
                    step_size=0.3,
                    target_accept_prob=self.target_acceptance,
                    max_tree_depth=MAX_TREE_DEPTH,
                )
                kernel.initial_params = sites
                kernel.setup(length)
                self.kernels.append(kernel)
        for _ in range(length):
            self._advance_chains()
            bar.update()

    def retune(self, positions: Tensor, diverged: bool, bar: tqdm) -> None:
        self.sites = [{"z": start[None]} for start in self.target.whiten(self.align(positions[:, -1]))]
        if diverged:
            self.target_acceptance = 1 - (1 - self.target_acceptance) / 3
        self.warm_up(bar)

    def _advance_chains(self) -> None:
        with self._isolate_state():
            self.sites = [kernel.sample(sites) for kernel, sites in zip(self.kernels, self.sites, strict=True)]

    def draw(self) -> tuple[Tensor, Stats]:
        self._advance_chains()
        previous_counts = self.divergence_counts
        self.divergence_counts = torch.tensor([len(kernel.diagnostics()["divergences"]) for kernel in self.kernels])
        whitened = torch.cat([sites["z"].detach() for sites in self.sites])
        return self.target.unwhiten(whitened), {
            "diverging": self.divergence_counts > previous_counts,
            "step_size": whitened.new_tensor([kernel.step_size for kernel in self.kernels]),
        }
