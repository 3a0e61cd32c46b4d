"""Each class's marker trajectory and survival curve at given covariate values. Neither needs the fitted rows."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.ties import is_after, snap_to
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.formatting import build_long_table
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.uncertainty import DEFAULT_DRAW_COUNT, estimate_with_interval, sample_interval_points
from pyrojlcm.markers.submodel import Marker
from pyrojlcm.prediction.covariate_settings import require_plausible_settings
from pyrojlcm.prediction.landmarks import (
    censor_at_landmark,
    compute_risks,
    get_follow_up_range,
    require_causes,
    require_grid_size,
    validate_time,
    validate_times,
)
from pyrojlcm.prediction.marker_scale import compute_class_means, count_mean_elements, require_markers
from pyrojlcm.prediction.time_scale import require_plausible_curve_times, require_plausible_given_time
from pyrojlcm.submodel.params import ModelParams

DEFAULT_TIME_COUNT = 50  # in the default grid of times


def class_trajectories(
    record: Record,
    times: ArrayLike | None = None,
    covariates: Mapping[str, Any] | None = None,
    *,
    level: float = 0.95,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: int = 0,
    allow_implausible: bool = False,
) -> pd.DataFrame:
    """Return each class's mean marker over time, on the marker's observed scale; under switching, while in that class.

    Parameters
    ----------
    times : float or list, optional
        By default, an even grid over the fitted visits; with time or the visit as a factor, the fitted times.
    covariates : dict, optional
        Values by column. The others take their mean or most frequent level.
    level, draws, seed, allow_implausible
        As in ``predict_risk``.

    Returns
    -------
    DataFrame
        Columns ``marker``, ``class``, ``time``, ``mean``, ``lower``, ``upper``, and ``observed``, which is False
        before the class's first measurements and after its last.
    """
    markers, points = require_markers(record, "class_trajectories"), sample_interval_points(record, draws, seed)
    cohort = _build_reference_subject(record, covariates)
    grid = validate_times("times", list_trajectory_times(record, covariates) if times is None else times)
    require_grid_size(1, len(grid) * len(markers) * record.model.G, len(points))
    require_plausible_settings(record, "covariates", pd.DataFrame([dict(covariates or {})]), allow_implausible)
    require_plausible_curve_times(record, grid.tolist(), allow_implausible)

    def estimate_trajectory(marker: Marker) -> Tensor:
        design = record.model.encoder.build_marker_design(cohort, marker.index, torch.zeros_like(grid).long(), grid)
        element_count = count_mean_elements(record, marker, len(grid))
        return estimate_with_interval(
            record,
            lambda params: compute_class_means(marker, params[marker.name], *design),
            element_count,
            points,
            level,
        )

    mean, lower, upper = torch.stack(
        [estimate_trajectory(marker).expand(-1, record.model.G, -1) for marker in markers], 1
    )
    spans = grid.new_tensor([span["markers"] for span in record.facts["classification"]["spans"]]).transpose(0, 1)
    axes = {"marker": [marker.terms.name for marker in markers], "class": range(1, record.model.G + 1), "time": grid}
    is_outside = is_after(spans[..., :1], grid) | is_after(grid, spans[..., 1:])
    return build_long_table(axes, mean=mean, lower=lower, upper=upper, observed=~is_outside)


def class_survival(
    record: Record,
    times: ArrayLike | None = None,
    covariates: Mapping[str, Any] | None = None,
    given_time: float | None = None,
    *,
    level: float = 0.95,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: int = 0,
    allow_implausible: bool = False,
) -> pd.DataFrame:
    """Return each class's survival and cumulative incidences, for a subject who is event-free at ``given_time``.

    Random effects are averaged over. Under switching, the curves are those of a subject who stays in the class.

    Parameters
    ----------
    times : float or list, optional
        By default, an even grid from ``given_time`` to the end of the fitted follow-up.
    covariates : dict, optional
        Values by column. The others take their mean or most frequent level.
    given_time : float, optional
        By default the earliest entry, which is 0 without delayed entry.
    level, draws, seed, allow_implausible
        As in ``predict_risk``.

    Returns
    -------
    DataFrame
        Columns ``class``, ``time``, ``cause``; ``survival`` (free of every cause) and ``incidence``, each with its
        ``_lower`` and ``_upper``; ``observed``, which is False after the class's follow-up; and ``given_time``.
    """
    causes, G = require_causes(record, "class_survival"), record.model.G
    points = sample_interval_points(record, draws, seed)
    start, grid = build_survival_grid(record, times, given_time, DEFAULT_TIME_COUNT, len(points), allow_implausible)
    subjects = _build_reference_subject(record, covariates).take(torch.zeros(G, dtype=torch.int64))
    require_plausible_settings(record, "covariates", pd.DataFrame([dict(covariates or {})]), allow_implausible)
    likelihood = record.bind(censor_at_landmark(replace(subjects, known_class=torch.arange(1, G + 1)), start))

    def compute_curves(params: ModelParams) -> Tensor:
        incidence = compute_risks(likelihood, params, start, grid)
        return torch.cat([1 - incidence.sum(1, keepdim=True), incidence], 1).permute(0, 3, 2, 1)

    estimates = estimate_with_interval(
        record, compute_curves, likelihood.elements_per_evaluation * len(grid) * len(causes), points, level
    ).clamp(0, 1)
    columns = {
        name + suffix: column
        for name, curve in (("survival", estimates[..., :1]), ("incidence", estimates[..., 1:]))
        for suffix, column in zip(("", "_lower", "_upper"), curve, strict=True)
    }
    last_exits = grid.new_tensor([span["follow_up"][1] for span in record.facts["classification"]["spans"]])
    axes = {"class": range(1, G + 1), "time": grid, "cause": causes}
    return build_long_table(axes, **columns, observed=~is_after(grid, last_exits[:, None])[..., None], given_time=start)


def build_survival_grid(
    record: Record,
    times: ArrayLike | None,
    given_time: float | None,
    default_count: int,
    draw_count: int,
    allow_implausible: bool,
) -> tuple[float, Tensor]:
    """Return the validated start and times (time,) of survival curves by class.

    By default they are the first entry, and ``default_count`` evenly spaced times from the start to the last exit.
    """
    first_entry, last_exit = get_follow_up_range(record)
    start = first_entry if given_time is None else validate_time("given_time", given_time, 0)
    grid = validate_times("times", np.linspace(start, max(start, last_exit), default_count) if times is None else times)
    grid = torch.from_numpy(snap_to(grid.numpy(), start)).unique()
    if grid[0] < start:
        raise DataError(
            f"times includes {grid[0]:g}, but the curves start at given_time={start:g}. Use later times, or an earlier "
            "given_time."
        )
    require_grid_size(1, len(grid) * len(record.model.encoder.terms.causes) * record.model.G, draw_count)
    if given_time is not None:
        require_plausible_given_time(record, start, grid.tolist(), allow_implausible)
    require_plausible_curve_times(record, grid.tolist(), allow_implausible)
    return start, grid


def list_trajectory_times(
    record: Record, covariates: Mapping[str, Any] | None, count: int = DEFAULT_TIME_COUNT
) -> np.ndarray:
    """Return ``count`` even times over the fitted visits, or the only times at which every marker has a mean."""
    encoder, held = record.model.encoder, _build_reference_subject(record, covariates).constant_columns
    schedules = [encoder.model_columns.list_marker_times(marker.index, held) for marker in record.model.markers]
    if marker_times := [np.array(times) for times in schedules if times]:
        return reduce(np.intersect1d, marker_times)
    return np.linspace(*encoder.time_range or (0.0, 0.0), count)


def _build_reference_subject(record: Record, covariates: Mapping[str, Any] | None) -> Cohort:
    if covariates is not None and not (
        isinstance(covariates, Mapping) and all(map(pd.api.types.is_scalar, covariates.values()))
    ):
        raise DataError(
            f"covariates must be a dict with one value for each column, such as {{'age': 70}}, got "
            f"{reprlib.repr(covariates)}."
        )
    encoder = record.model.encoder
    return encoder.build_covariate_cohort(encoder.build_reference_row(**covariates or {}))
