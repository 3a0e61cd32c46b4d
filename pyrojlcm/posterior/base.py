"""What every source of posterior draws shares: the Laplace approximation that it starts from, and its record."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from pyrojlcm.backends.objective import Objective
from pyrojlcm.diagnostics.monitor import Monitor
from pyrojlcm.estimates.record import Record
from pyrojlcm.inference.diagnostics import MAX_RHAT, MIN_ESS, Diagnosis
from pyrojlcm.inference.gate_training import compute_effective_weights, embed_in_network_layout
from pyrojlcm.inference.optimum import Optimum
from pyrojlcm.inference.relabelling import Relabeller
from pyrojlcm.inference.reparameterization import UnconstrainedPosterior
from pyrojlcm.inference.secondary_modes import estimate_unvisited_mass
from pyrojlcm.models.joint import JointModel
from pyrojlcm.submodel.base import Flag

NETWORK_SD = 0.1  # of a network's coordinates, until the warm-up has estimated it
MIN_REPORTED_MASS = 0.05  # of the posterior, at another optimum
INITIAL_NETWORK_SCALE = 0.2  # of a network's weights


class LaplaceStart:
    """The unconstrained posterior of ``model``, with its ``mode`` and ``covariance`` near the best optimum."""

    def __init__(self, model: JointModel, record: Record, optimum: Optimum) -> None:
        self.model = model
        self.record = record
        self.optimum = optimum
        self.posterior = _build_unconstrained_posterior(model, optimum)
        self.relabel = Relabeller(self.posterior.objective, self.posterior.base_point, record.labels_pinned)
        self.monitor = Monitor(model, self.posterior.objective.cohort)
        self.mode, covariance = self.posterior.fit_laplace(self.posterior.base_point)
        self.covariance = covariance + (NETWORK_SD**2 * self.posterior.network_mask.double()).diag()

    def build_record(
        self, draws: Tensor, sample_stats: dict[str, Tensor], estimation: dict[str, Any], flags: list[Flag]
    ) -> Record:
        """Return the record of relabelled ``draws`` (chain, draw, coordinate), flagging any optimum that they miss."""
        optimum, other_optima = self.optimum, self.optimum.other_optima
        adds_network = self.model.membership.has_network and not optimum.objective.model.membership.has_network
        if adds_network and len(other_optima):
            other_optima = embed_in_network_layout(self.model.layout, optimum.objective.model.layout, other_optima)
        laplace = self.mode, self.covariance
        unvisited_mass = estimate_unvisited_mass(
            self.posterior, laplace, other_optima, optimum.objective_gaps, self.relabel, draws.flatten(0, 1)
        )
        if unvisited_mass >= MIN_REPORTED_MASS:
            message = (
                f"The search found another optimum that the draws do not cover, with roughly {unvisited_mass:.0%} "
                "of the posterior mass. The intervals describe the best optimum alone, so they are too narrow. "
                "Consider another G."
            )
            flags = [*flags, Flag("other optimum", message)]
        estimation = estimation | {"missed_share": unvisited_mass}
        return attach_draws(
            self.record, self.posterior.objective, self.monitor, draws, sample_stats, estimation, flags, adds_network
        )


def attach_draws(
    record: Record,
    objective: Objective,
    monitor: Monitor,
    draws: Tensor,
    sample_stats: dict[str, Tensor],
    estimation: dict[str, Any],
    flags: list[Flag],
    count_weights: bool,
) -> Record:
    """Return ``record`` for the objective's model and ``draws``, adding a network's effective weights if asked."""
    model, pooled = objective.model, draws.flatten(0, 1)
    point = _compute_central_point(model, pooled, monitor)
    parameter_count = record.facts["n_parameters"]
    if count_weights:
        weight_count = compute_effective_weights(objective.build_variant(model), point)
        parameter_count, estimation = parameter_count + weight_count, estimation | {"effective_weights": weight_count}
    # The optimiser's convergence flag does not apply to the draws.
    search_flags = [flag for flag in record.facts["estimation"]["flags"] if flag["kind"] != "not converged"]
    estimation = estimation | {
        "gate_fell_back": False,
        "chains": draws.shape[0],
        "draws": draws.shape[1],
        "flags": [*search_flags, *map(asdict, flags)],
    }
    return replace(
        record,
        model=model,
        point=point,
        covariance=pooled.T.cov().reshape(model.layout.size, -1),
        draws=draws,
        sample_stats=sample_stats,
        facts=record.facts | {"estimation": record.facts["estimation"] | estimation, "n_parameters": parameter_count},
    )


def flag_unconverged_chains(diagnosis: Diagnosis, monitor: Monitor, hint: str) -> list[Flag]:
    message = (
        f"The chains have not converged: R-hat is {diagnosis.rhat:.3f} for {monitor.names[diagnosis.max_rhat_index]} "
        f"(at most {MAX_RHAT} passes), and bulk ESS {diagnosis.ess:.0f} for {monitor.names[diagnosis.min_ess_index]} "
        f"(at least {MIN_ESS}). {hint}"
    )
    return [] if diagnosis.passed else [Flag("not converged", message)]


def _build_unconstrained_posterior(model: JointModel, optimum: Optimum) -> UnconstrainedPosterior:
    """Return the unconstrained posterior around ``optimum``, at a positive network scale if it has no network."""
    objective, point, sd = optimum.objective, optimum.laplace.point, optimum.laplace.covariance.diagonal().sqrt()
    if model.membership.has_network and not optimum.objective.model.membership.has_network:
        objective = objective.build_variant(model)
        point, sd = embed_in_network_layout(model.layout, optimum.objective.model.layout, torch.stack([point, sd]))
        point = point.masked_fill(model.layout.get_site_mask(role="penalty"), INITIAL_NETWORK_SCALE)
        objective.adapt(point, refine=True)
    return UnconstrainedPosterior(objective, model.canonicalize(point[None])[0], sd)


def _compute_central_point(model: JointModel, pooled: Tensor, monitor: Monitor) -> Tensor:
    """Return the mean of ``pooled`` (draw, coordinate), with a network gate from the draw nearest the mean output."""
    point = pooled.mean(0)
    if not model.membership.has_network:
        return point
    class_probs = monitor.compute_gate_shares(pooled)
    central_draw = pooled[(class_probs - class_probs.mean(0)).square().sum((1, 2)).argmin()]
    return torch.where(model.layout.get_submodel_mask("membership"), central_draw, point)
