"""Markov chains from the best optimum."""

from typing import Any

import torch
from torch import Tensor

from pyrojlcm.common.progress import create_progress_bar
from pyrojlcm.diagnostics.monitor import Monitor
from pyrojlcm.estimates.record import Record
from pyrojlcm.inference.chains import ChainRun, draw_overdispersed_starts, run_chains
from pyrojlcm.inference.diagnostics import Diagnosis
from pyrojlcm.inference.hmc import BatchedHMC
from pyrojlcm.inference.nuts import PyroNUTS
from pyrojlcm.inference.optimum import Optimum
from pyrojlcm.inference.reparameterization import UnconstrainedPosterior
from pyrojlcm.models.joint import JointModel
from pyrojlcm.posterior.base import LaplaceStart, flag_unconverged_chains
from pyrojlcm.submodel.base import Flag


def sample_posterior(
    model: JointModel,
    record: Record,
    optimum: Optimum,
    *,
    method: str,
    chains: int | None,
    draws: int | None,
    generator: torch.Generator,
    progress: bool | None,
) -> Record:
    """Sample ``model``, starting around the optimum that ``record`` holds, whose own model may lack the network."""
    start = LaplaceStart(model, record, optimum)
    posterior, relabel, covariance = start.posterior, start.relabel, start.covariance
    starts = draw_overdispersed_starts(
        posterior, start.mode, covariance, chains or _get_default_chain_count(method, posterior), generator
    )

    def align(positions: Tensor) -> Tensor:
        points = relabel(posterior.to_points(positions))
        # A chain cannot take a permutation that lives in constants, as a custom gate's does.
        is_permutable = (points == posterior.base_point)[:, ~posterior.free].all(1, keepdim=True)
        return torch.where(is_permutable, posterior.to_positions(points), positions)

    sampler = (PyroNUTS if method == "nuts" else BatchedHMC)(posterior, starts, covariance, align, generator)
    run = ChainRun(posterior, relabel, start.monitor)
    with create_progress_bar(f"Sampling G={model.G}", None, progress, " draws") as bar:
        diagnosis = run_chains(sampler, run, draws, bar)
    flags = _build_sampling_flags(run, diagnosis, start.monitor, draws is None)
    return start.build_record(run.points, run.stack_sample_stats(), _summarize_run(run, diagnosis), flags)


def _get_default_chain_count(method: str, posterior: UnconstrainedPosterior) -> int:
    """Many chains amortise call overhead on a small cohort; on a large one each only adds warm-up cost."""
    if method == "nuts":
        return 4
    element_count = posterior.objective.elements_per_evaluation * (4 if posterior.network_mask.any() else 1)
    return 16 if element_count <= 2000 else 8 if element_count <= 20_000 else 4


def _summarize_run(run: ChainRun, diagnosis: Diagnosis) -> dict[str, Any]:
    chains, draws, _ = run.points.shape
    divergences = int(run.stack_sample_stats()["diverging"].sum())
    diagnostics_text = f"{diagnosis.format_summary()}, {divergences} divergences"
    return {
        "converged": diagnosis.passed and not divergences,
        "rhat": diagnosis.rhat,
        "ess": diagnosis.ess,
        "divergences": divergences,
        "retunings": run.retunings,
        "interrupted": run.interrupted,
        "lines": [
            ["Draws", f"{chains} chains of {draws}" + ", interrupted" * run.interrupted],
            ["Diagnostics", diagnostics_text],
        ],
    }


def _build_sampling_flags(run: ChainRun, diagnosis: Diagnosis, monitor: Monitor, automatic: bool) -> list[Flag]:
    flags, draws = [], run.points.shape[1]
    if run.interrupted:
        flags.append(Flag("interrupted", f"Sampling was interrupted after {draws} draws per chain, which are kept."))
    hint = "Raise draws, or leave it out to sample until they do."
    if automatic and not run.interrupted:
        hint = (
            f"Sampling stopped at its cap of {draws} draws per chain. Use fewer classes, a simpler model or "
            "tighter priors, or ask for more with draws=."
        )
    flags += flag_unconverged_chains(diagnosis, monitor, hint)
    if run.divergences:
        hint = "Use" if automatic else "Leave draws out, so that the step shrinks until none does, or use"
        message = (
            f"{run.divergences} of {draws * len(run.points)} transitions diverged, so the draws may miss a narrow part "
            f"of the posterior. {hint} fewer classes or tighter priors."
        )
        flags.append(Flag("divergences", message))
    return flags
