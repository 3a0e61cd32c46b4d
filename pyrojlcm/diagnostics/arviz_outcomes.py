"""The ArviZ groups that hold a value per subject or visit: observed and replicated outcomes, and log-likelihoods."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.diagnostics.arviz_bridge import SAMPLE_DIMENSIONS, Group, Variable, build_sample_group, sanitize_name
from pyrojlcm.diagnostics.draw_arrays import compute_pointwise_log_likelihood, sample_chain_points, select_draw_indices
from pyrojlcm.estimates.record import Record

_RESERVED_NAMES = ("", "subject", "event", "event_time", "entry", "joint", *SAMPLE_DIMENSIONS)


def build_outcome_groups(
    record: Record, points: Tensor, prior_record: Record | None, censored: bool, generator: torch.Generator
) -> dict[str, Group]:
    """Build the groups for posterior ``points`` (chain, draw, coordinate); ``prior_record`` has the prior draws."""
    likelihood, model = record.fitted, record.model
    cohort, event_likelihood, time_origin = likelihood.cohort, likelihood, torch.zeros(())
    if cohort.events is not None and not censored:
        # Replicates are censored like the bound cohort, so bind one in which every subject has an event.
        all_events = replace(cohort.events, cause=cohort.events.cause.clamp(min=1))
        event_likelihood, time_origin = record.bind(replace(cohort, events=all_events)), cohort.events.entry

    def build_outcome_variables(outcomes: dict[str, Tensor], sample_dimensions: tuple[str, ...]) -> dict[str, Variable]:
        variables: dict[str, Variable] = {}
        for marker in model.markers:
            name = _get_marker_name(marker.name)
            variables[name] = (*sample_dimensions, f"{name}_row"), outcomes[marker.name].numpy()
        if model.survival:
            time, cause = outcomes["survival"].unbind(-1)
            variables["event_time"] = (*sample_dimensions, "subject"), (time - time_origin).numpy()
            variables["event"] = (*sample_dimensions, "subject"), cause.long().numpy()
        return variables

    observed = build_outcome_variables({outcome.name: outcome.get_observed(cohort) for outcome in model.outcomes}, ())
    coordinates = {dimensions[0]: np.arange(len(values)) for dimensions, values in observed.values()}
    coordinates["subject"] = _convert_ids(cohort.ids)
    value_count = sum(values.size for _, values in observed.values())

    def build_predictive_group(source: Record, source_points: Tensor, marker_likelihood: Likelihood) -> Group:
        draw_indices, batches = select_draw_indices(source_points, value_count), []
        element_count = max(event_likelihood.elements_per_evaluation, value_count)
        for params in source.iterate_param_batches(source_points[:, draw_indices].flatten(0, 1), element_count):
            replicates = event_likelihood.replicate(params, generator)
            if model.markers and marker_likelihood is not event_likelihood:
                marker_replicates = marker_likelihood.replicate(params, generator)
                replicates |= {marker.name: marker_replicates[marker.name] for marker in model.markers}
            batches.append(replicates)
        chain_count = len(source_points)
        outcomes = {
            outcome.name: torch.cat([batch[outcome.name] for batch in batches]).unflatten(0, (chain_count, -1))
            for outcome in (*model.markers, model.survival)
            if outcome
        }
        sample_labels = {"chain": np.arange(chain_count), "draw": draw_indices.numpy()}
        return build_outcome_variables(outcomes, SAMPLE_DIMENSIONS), coordinates | sample_labels

    joint: Variable = (*SAMPLE_DIMENSIONS, "subject"), compute_pointwise_log_likelihood(record, points).numpy()
    # loo_pit looks up a log-likelihood under each outcome's name, while loo and compare require a single variable.
    # As coordinates, these aliases of ``joint`` satisfy both.
    aliases = {"event_time": joint, "event": joint} if model.survival and censored else {}
    if len(select_draw_indices(points, value_count)) == points.shape[1]:
        for marker, rows in zip(model.markers, cohort.markers, strict=True):
            name = _get_marker_name(marker.name)
            aliases[name] = (*SAMPLE_DIMENSIONS, f"{name}_row"), joint[1][..., rows.subject.numpy()]
    groups = {
        "log_likelihood": build_sample_group({"joint": joint}, coordinates | aliases, points.shape),
        "posterior_predictive": build_predictive_group(record, points, likelihood),
        "observed_data": (observed, coordinates),
        "constant_data": (_build_constant_data(likelihood), coordinates),
    }
    if prior_record is not None:
        # Prior predictive markers must not be conditioned on the observed follow-up.
        unconditional = record.bind(replace(cohort, events=None)) if cohort.markers else likelihood
        groups["prior_predictive"] = build_predictive_group(
            prior_record, sample_chain_points(prior_record), unconditional
        )
    return {name: group for name, group in groups.items() if group[0]}


def _convert_ids(ids: pd.Index) -> np.ndarray:
    """Convert ids to numbers or text, which NetCDF can hold."""
    values = np.array(ids.tolist())
    return values if values.dtype.kind in "iuf" else np.array([str(subject_id) for subject_id in ids])


def _get_marker_name(name: str) -> str:
    """Return a variable name that collides with no dimension and no event variable."""
    name = sanitize_name(name)
    return f"marker_{name}" if name in _RESERVED_NAMES else name


def _build_constant_data(likelihood: Likelihood) -> dict[str, Variable]:
    """Build each marker value's subject and time, and each subject's entry time and event indicator."""
    variables: dict[str, Variable] = {}
    cohort = likelihood.cohort
    ids = _convert_ids(cohort.ids)
    for marker, rows in zip(likelihood.model.markers, cohort.markers, strict=True):
        name = _get_marker_name(marker.name)
        variables[f"{name}_subject"] = (f"{name}_row",), ids[rows.subject.numpy()]
        variables[f"{name}_time"] = (f"{name}_row",), rows.time.numpy()
    if cohort.events is not None:
        variables["entry_time"] = ("subject",), cohort.events.entry.numpy()
        # ArviZ reads the indicator under the time's own name, and counts only 1 as an event.
        variables["event_time"] = ("subject",), (cohort.events.cause > 0).long().numpy()
    return variables
