"""Each subject's risk and future marker values, conditional on the history up to a landmark."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.common.arguments import validate_choice
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.estimates.formatting import build_long_table
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.uncertainty import (
    DEFAULT_DRAW_COUNT,
    estimate_with_interval,
    map_subject_chunks,
    sample_interval_points,
)
from pyrojlcm.markers.submodel import Marker
from pyrojlcm.prediction.landmarks import (
    compute_risks,
    get_follow_up_range,
    require_causes,
    require_grid_size,
    validate_times,
)
from pyrojlcm.prediction.marker_scale import (
    compute_measurement_limits,
    compute_subject_means,
    count_mean_elements,
    require_markers,
)
from pyrojlcm.prediction.new_data import NewData, require_finite_predictions
from pyrojlcm.prediction.time_scale import (
    EXTRAPOLATION_MARGIN,
    require_plausible_times,
    require_plausible_windows,
    validate_landmark,
    warn_if_extrapolated,
    warn_if_outside_follow_up,
)


def _estimate_cohort_risks(
    record: Record, cohort: Cohort, landmark: float, times: Tensor, points: Tensor, level: float
) -> Tensor:
    """Return the risks and their limits (3, cause, time, subject), for a cohort truncated at ``landmark``."""
    output_count = len(times) * len(record.model.encoder.terms.causes)

    def predict_chunk(likelihood: Likelihood) -> Tensor:
        quantity = partial(compute_risks, likelihood, landmark=landmark, times=times)
        return estimate_with_interval(
            record, quantity, likelihood.elements_per_evaluation * output_count, points, level
        )

    result = torch.cat(
        map_subject_chunks(record, cohort, output_count * max(len(points), record.model.G), predict_chunk), -1
    )
    require_finite_predictions(result[0], cohort)
    return result.clamp(0, 1)


def predict_risk(
    record: Record,
    newdata: Any,
    landmark: ArrayLike,
    horizon: ArrayLike,
    *,
    level: float = 0.95,
    draws: int = DEFAULT_DRAW_COUNT,
    seed: int = 0,
    allow_implausible: bool = False,
) -> pd.DataFrame:
    """Return the risk of each cause in (landmark, landmark + horizon], given no event up to the landmark.

    Only the visits up to the landmark are read, and never the outcome.

    Parameters
    ----------
    newdata : DataFrame, path or (visits, subjects)
    landmark : float or list
        Times on the time scale of the event.
    horizon : float or list
        Durations, crossed with the landmarks.
    level, draws, seed
        The interval is taken over ``draws`` of the posterior, or of its Laplace approximation. ``draws=0`` leaves it
        empty, which is much faster.
    allow_implausible : bool
        Whether to accept values and times that the fitted cohort makes implausible, such as those in another unit.

    Returns
    -------
    DataFrame
        Columns ``subject``, ``landmark``, ``horizon``, ``cause``, ``risk``, ``lower`` and ``upper``.

    Warns
    -----
    DataWarning
        If a window starts before, or ends after, all the fitted follow-up.
    """
    causes, points = require_causes(record, "predict_risk"), sample_interval_points(record, draws, seed)
    landmarks, horizons = validate_times("landmark", landmark, 0), validate_times("horizon", horizon, 0)
    rows_per_subject = len(landmarks) * len(horizons) * len(causes)
    require_grid_size(1, rows_per_subject, len(points))
    require_plausible_windows(record, landmarks.tolist(), horizons.tolist(), allow_implausible)
    source, tables = NewData(record, newdata, allow_implausible), []
    for start in landmarks.tolist():
        cohort = source.encode_history(start)
        require_grid_size(len(cohort), rows_per_subject, len(points))
        risk, lower, upper = _estimate_cohort_risks(record, cohort, start, start + horizons, points, level).permute(
            0, 3, 2, 1
        )
        axes = {"subject": cohort.ids, "landmark": [start], "horizon": horizons, "cause": causes}
        tables.append(build_long_table(axes, risk=risk[:, None], lower=lower[:, None], upper=upper[:, None]))
    warn_if_outside_follow_up(get_follow_up_range(record), landmarks[0].item(), (landmarks[-1] + horizons[-1]).item())
    if len(tables) == 1:  # already in the order of the subjects
        return tables[0]
    table = pd.concat(tables, ignore_index=True)
    return table.take(np.argsort(pd.factorize(table["subject"])[0], kind="stable")).reset_index(drop=True)


def predict_marker(
    record: Record,
    newdata: Any,
    times: ArrayLike,
    landmark: float | None = None,
    *,
    interval: str = "measurement",
    level: float = 0.95,
    draws: int = 200,
    seed: int = 0,
    allow_implausible: bool = False,
) -> pd.DataFrame:
    """Return each subject's expected marker values, on the marker's observed scale. The outcome is never read.

    Parameters
    ----------
    newdata : DataFrame, path or (visits, subjects)
    times : float or list
        Times on the time scale of the visits, not durations.
    landmark : float, optional
        Later visits are ignored, and the subject is assumed to be event-free then. By default every visit is used.
    interval : {"measurement", "mean"}
        What ``lower`` and ``upper`` cover: a new measurement, with the uncertainty of the class, the random effects,
        the noise and the parameters; or the expected value, with that of the parameters alone.
    level, draws, seed, allow_implausible
        As in ``predict_risk``. With ``draws=0`` a measurement's interval takes the parameters as known.

    Returns
    -------
    DataFrame
        Columns ``subject``, ``marker``, ``time``, ``mean``, ``lower`` and ``upper``.
    """
    markers, points = require_markers(record, "predict_marker"), sample_interval_points(record, draws, seed)
    grid = validate_times("times", times)
    is_mean_interval = validate_choice("interval", interval, ("measurement", "mean")) == "mean"
    first_time, last_time = grid[0].item(), grid[-1].item()
    landmark = validate_landmark(record, landmark, allow_implausible)
    require_plausible_times(record, "times", first_time, last_time, allow_implausible, EXTRAPOLATION_MARGIN)
    cohort = NewData(record, newdata, allow_implausible).encode_history(landmark)
    require_grid_size(len(cohort), len(grid) * len(markers), len(points))

    def predict_chunk(likelihood: Likelihood) -> Tensor:
        return torch.stack(
            [
                _predict_trajectories(record, likelihood, marker, grid, points, level, is_mean_interval)
                for marker in markers
            ],
            2,
        )

    chunk_results = map_subject_chunks(record, cohort, len(grid) * max(len(points), 100), predict_chunk)
    spans = record.facts["classification"]["spans"]
    last_visits = [interval[1] for span in spans for interval in span["markers"]]
    warn_if_extrapolated("visits", last_time, max(*last_visits, *record.model.encoder.time_range or ()))
    mean, lower, upper = torch.cat(chunk_results, 1)
    require_finite_predictions(mean.movedim(0, -1), cohort)
    axes = {"subject": cohort.ids, "marker": [marker.terms.name for marker in markers], "time": grid}
    return build_long_table(axes, mean=mean, lower=lower, upper=upper)


@torch.no_grad()
def _predict_trajectories(
    record: Record,
    likelihood: Likelihood,
    marker: Marker,
    grid: Tensor,
    points: Tensor,
    level: float,
    is_mean_interval: bool,
) -> Tensor:
    """Return the mean and its limits, (3, subject, time)."""
    subject_count = len(likelihood.cohort)
    subject, time = torch.arange(subject_count).repeat_interleave(len(grid)), grid.repeat(subject_count)
    quantity = partial(compute_subject_means, likelihood, marker, subject=subject, time=time)
    element_count = likelihood.elements_per_evaluation + count_mean_elements(record, marker, len(time))
    estimates = estimate_with_interval(
        record, quantity, element_count, points if is_mean_interval else points[:0], level
    )
    if not is_mean_interval:
        estimates[1:] = compute_measurement_limits(record, likelihood, marker, subject, time, points, level)
    return estimates.unflatten(1, (subject_count, len(grid)))
