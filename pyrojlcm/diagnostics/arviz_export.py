"""A fit as ArviZ data, in the user's units."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.common.arguments import validate_choice, validate_seed
from pyrojlcm.diagnostics.arviz_bridge import (
    SAMPLE_DIMENSIONS,
    Group,
    Variable,
    build_data_tree,
    build_sample_group,
    sanitize_name,
)
from pyrojlcm.diagnostics.arviz_outcomes import build_outcome_groups
from pyrojlcm.diagnostics.draw_arrays import sample_chain_points, sample_prior_points, select_draw_indices
from pyrojlcm.diagnostics.monitor import Monitor, list_identified_indices
from pyrojlcm.estimates.record import Record
from pyrojlcm.prediction.membership_intervals import compute_mean_gate_shares

PRIOR_DRAW_COUNT = 200


@torch.no_grad()
def to_arviz(record: Record, seed: int = 0, *, censored: bool = True) -> Any:
    """Return the fit as an ``xarray.DataTree`` for ArviZ.

    The groups are ``posterior``, ``sample_stats``, ``log_likelihood`` (by ``subject``), ``log_prior``, ``prior``,
    ``posterior_predictive``, ``prior_predictive``, ``observed_data`` and ``constant_data``. Arrays by subject or visit
    are thinned to bound memory. A network appears as its outputs, ``gate_output``; its weights are in ``gate_weights``.

    A point fit gives draws of its Laplace approximation, and says so in the attribute ``approximation``. There are no
    prior groups in ``mode="mle"``, and only the parameters for a fit saved without its rows.

    Parameters
    ----------
    censored : bool
        By default replicated event times are censored like the cohort's, so that they are comparable with the observed
        ones, as ``plot_ppc_dist`` and ``loo_pit`` assume. ``plot_ppc_censored`` assumes uncensored replicates and no
        delayed entry: pass False for it, which also measures every event time from the subject's entry.
    """
    validate_choice("censored", censored, (True, False))
    model, seed = record.model, validate_seed(seed)
    points = sample_chain_points(record, seed)
    draw_indices = select_draw_indices(points, 1 if record.data is None else len(record.data.cohort))
    points = points[:, draw_indices]
    groups = {"posterior": _build_parameter_group(record, points)}
    if record.sample_stats:
        sample_stats = {
            name: (SAMPLE_DIMENSIONS, values[:, draw_indices].numpy()) for name, values in record.sample_stats.items()
        }
        groups["sample_stats"] = build_sample_group(sample_stats, {}, points.shape)
    if model.membership.has_network:
        weights = points[
            ..., model.layout.get_submodel_mask("membership") & ~model.layout.get_site_mask(role="constant")
        ]
        groups["gate_weights"] = build_sample_group(
            {"weights": ((*SAMPLE_DIMENSIONS, "weight"), weights.numpy())}, {}, points.shape
        )
    # Stored as draws, so that the gate's network is not linearised as it is at Laplace draws.
    prior_record = (
        None
        if model.options.mode == "mle"
        else replace(record, draws=sample_prior_points(model, PRIOR_DRAW_COUNT, seed)[None])
    )
    if prior_record is not None:
        groups["prior"] = _build_parameter_group(prior_record, sample_chain_points(prior_record))
        log_prior = model.layout.compute_log_prior(points.flatten(0, 1)).reshape(points.shape[:2])
        groups["log_prior"] = build_sample_group({"joint": (SAMPLE_DIMENSIONS, log_prior.numpy())}, {}, points.shape)
    if record.data is not None:
        groups |= build_outcome_groups(record, points, prior_record, censored, torch.Generator().manual_seed(seed))
    approximation = "none" if record.draws is not None else f"Laplace, at the {model.options.mode.upper()} estimate"
    if guide := record.facts["estimation"].get("guide"):
        approximation = f"variational, by {guide}"
    return build_data_tree(groups, {"inference_library": "pyrojlcm", "approximation": approximation})


def _build_parameter_group(record: Record, points: Tensor) -> Group:
    """Return one variable for each block of estimated parameters, and the gate's shares."""
    model, flat_points, sample_shape = record.model, points.flatten(0, 1), points.shape[:2]
    natural = model.to_natural(flat_points).unflatten(0, sample_shape).numpy()
    variables: dict[str, Variable] = {}
    coordinates: dict[str, Any] = {"class": np.arange(1, model.G + 1), "other_class": np.arange(2, model.G + 1)}
    blocks = groupby(
        list_identified_indices(model), lambda index: (model.labels[index].submodel.name, model.labels[index].block)
    )
    for (submodel, block), block_indices in blocks:
        label_indices, name = list(block_indices), sanitize_name(f"{submodel}_{block.name}")
        class_dimensions = ["other_class" if block.relative else "class"] * block.by_class
        shape, terms = [len(coordinates[axis]) for axis in class_dimensions], list(block.terms)
        if len(label_indices) < np.prod([*shape, len(terms)]):  # with fixed parameters the block is not rectangular
            labels = [model.labels[index] for index in label_indices]
            class_dimensions, shape = [], []
            terms = [label.term + f", class {label.class_number}" * block.by_class for label in labels]
        coordinates[f"{name}_term"] = terms
        variables[name] = (
            (*SAMPLE_DIMENSIONS, *class_dimensions, f"{name}_term"),
            natural[..., label_indices].reshape(*sample_shape, *shape, len(terms)),
        )
    if model.G > 1 and record.data is not None:
        shares = compute_mean_gate_shares(record, flat_points)
        if shares.std(0).min() > 1e-12:
            variables["class_share"] = (*SAMPLE_DIMENSIONS, "class"), shares.unflatten(0, sample_shape).numpy()
    if model.membership.has_network and record.data is not None:
        monitor = Monitor(model, record.data.cohort)
        output = monitor.compute_gate_shares(flat_points, record.point if record.draws is None else None).unflatten(
            0, sample_shape
        )
        variables["gate_output"] = (*SAMPLE_DIMENSIONS, "class", "gate_input"), output.numpy()
        coordinates["gate_input"] = [
            ", ".join(f"{term}={value:.6g}" for term, value in zip(model.encoder.terms.membership, probe, strict=True))
            for probe in monitor.probes.tolist()
        ]
    return build_sample_group(variables, coordinates, points.shape)
