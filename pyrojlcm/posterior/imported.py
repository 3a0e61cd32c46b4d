"""Draws that a user's own Pyro inference made of the model's sample sites."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from pyrojlcm.backends.objective import Objective
from pyrojlcm.common.limits import MAX_DRAWS, require_at_most
from pyrojlcm.common.messages import format_values
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.diagnostics.monitor import Monitor
from pyrojlcm.diagnostics.record_completion import complete_record
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.inference.chains import MIN_CHAIN_LENGTH
from pyrojlcm.inference.diagnostics import diagnose_draws
from pyrojlcm.inference.relabelling import Relabeller
from pyrojlcm.inference.search import MultistartCounts
from pyrojlcm.models.joint import JointModel
from pyrojlcm.models.layout import Layout, Slot
from pyrojlcm.posterior.base import attach_draws, flag_unconverged_chains

PIVOT_CANDIDATE_COUNT = 20


def import_draws(model: JointModel, data: JointData, samples: Mapping[str, Any]) -> Record:
    """Return the completed record of ``samples``, relabelled to agree with a draw of high posterior density."""
    draws, objective = _stack_sites(model.layout, samples), Objective(model, data.cohort)
    pooled = model.canonicalize(draws.flatten(0, 1))
    candidates = pooled[:: max(1, len(pooled) // PIVOT_CANDIDATE_COUNT)]
    pivot = candidates[objective.compute_value(candidates).nan_to_num(-torch.inf).argmax()]
    objective.adapt(pivot, refine=True)
    facts = {
        "data": data.description,
        "estimation": asdict(MultistartCounts())
        | {"method": "imported", "seed": 0, "effective_weights": 0.0, "flags": []},
        "n_parameters": model.parameter_count,
    }
    record = Record(model, pivot, torch.zeros(0, 0), None, {}, facts, data)
    draws = Relabeller(objective, pivot, record.labels_pinned)(pooled).reshape(draws.shape)
    monitor = Monitor(model, data.cohort)
    diagnosis = diagnose_draws(monitor(draws.flatten(0, 1)).unflatten(0, draws.shape[:2]))
    estimation = {
        "converged": diagnosis.passed,
        "rhat": diagnosis.rhat,
        "ess": diagnosis.ess,
        "lines": [
            ["Draws", f"{draws.shape[0]} chains of {draws.shape[1]}"],
            ["Diagnostics", diagnosis.format_summary()],
        ],
    }
    flags = flag_unconverged_chains(diagnosis, monitor, "Import more draws.")
    return complete_record(
        attach_draws(record, objective, monitor, draws, {}, estimation, flags, model.membership.has_network), objective
    )


def _stack_sites(layout: Layout, samples: Mapping[str, Any]) -> Tensor:
    """Return the points (chain, draw, coordinate); sites that are not parameters are ignored."""
    if not isinstance(samples, Mapping):
        raise DataError(f"samples must be a dict of tensors by site name, not {type(samples).__name__}.")
    if missing := [slot.name for slot in layout.sampled if slot.name not in samples]:
        raise DataError(
            f"samples lacks the sites {format_values(missing, 20)}. Pass the options that pj.model was given."
        )
    prefixes = tuple(f"{name}." for name in layout.submodels)
    # Guides add auxiliary sites whose names extend those of the parameters.
    known = (*(slot.name for slot in layout.sampled), *(f"{name}.anchor" for name in layout.submodels))
    if unknown := [name for name in map(str, samples) if name.startswith(prefixes) and not name.startswith(known)]:
        raise DataError(
            f"This model lacks the sites {format_values(unknown, 20)}. Pass the options that pj.model was given."
        )
    sites = [_reshape_site(slot, samples[slot.name]) for slot in layout.sampled]
    if len(shapes := {value.shape[:2] for value in sites}) > 1:
        raise DataError(
            f"The sites of samples differ in their (chains, draws): {format_values(sorted(map(tuple, shapes)))}."
        )
    chain_count, draw_count = shapes.pop()
    require_at_most(draw_count, MAX_DRAWS, "draws per chain", "Thin them.")
    if draw_count < MIN_CHAIN_LENGTH:
        raise DataError(f"samples must hold at least {MIN_CHAIN_LENGTH} draws per chain, got {draw_count}.")
    points = layout.start.repeat(chain_count, draw_count, 1)
    for slot, value in zip(layout.sampled, sites, strict=True):
        points[..., slot.span] = value
    return points


def _reshape_site(slot: Slot, site_samples: Any) -> Tensor:
    """Return (chain, draw, element). Pyro's Predictive leaves axes of length 1 for plates after the draws."""
    value = torch.as_tensor(site_samples).detach().to("cpu", torch.float64)
    sample_shape = list(value.shape[:-2])
    while len(sample_shape) > 1 and sample_shape[-1] == 1:
        sample_shape.pop()
    if value.shape[-2:] != slot.shape or len(sample_shape) not in (1, 2):
        raise DataError(
            f"samples[{slot.name!r}] must have the shape ([chains,] draws, {slot.shape[0]}, {slot.shape[1]}), got "
            f"{tuple(value.shape)}. Pass the G and the options that pj.model was given."
        )
    if not value.isfinite().all():
        raise DataError(f"samples[{slot.name!r}] has NaN or infinite values.")
    return value.reshape(-1, sample_shape[-1], slot.length)
