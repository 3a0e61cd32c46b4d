"""A fit's predictions at a landmark, paired with the observed outcomes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.common.limits import require_at_most
from pyrojlcm.common.threads import parallel_map
from pyrojlcm.data.cohort import Cohort, Events
from pyrojlcm.data.ties import is_after, snap_to
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.uncertainty import estimate_quantity, split_subject_indices
from pyrojlcm.evaluation.follow_up import build_empty_risk_set_error
from pyrojlcm.events.parameters import get_events
from pyrojlcm.markers.submodel import Marker
from pyrojlcm.prediction.landmarks import compute_risks, require_grid_size
from pyrojlcm.prediction.marker_scale import compute_subject_means, count_mean_elements
from pyrojlcm.prediction.new_data import NewData, require_finite_predictions

BRIER_STEP_COUNT = 20  # of the integrated Brier score's grid, up to each horizon
MAX_SCORED_RISKS = 500_000_000  # subjects x causes x horizons x steps, held in memory at one landmark


@dataclass(frozen=True)
class Forecast:
    """One row for each subject at risk at the landmark.

    Attributes
    ----------
    time, status : (subject,)
    risk : (subject, cause, horizon, step)
        At even steps up to each horizon, which is the last.
    log_score : (subject, horizon)
        The log density of the follow-up within the window, given the history.
    marker_errors : (subject, marker, horizon, 2)
        The sum of squared errors over the measurements in the window, and their number.
    excluded_count : int
        Subjects who were left out for missing values, and may have been at risk.
    """

    time: np.ndarray
    status: np.ndarray
    risk: np.ndarray
    log_score: np.ndarray
    marker_errors: np.ndarray
    excluded_count: int = 0


def pool_forecasts(forecasts: Sequence[Forecast], landmark: float, excluded_count: int) -> Forecast:
    """Concatenate the forecasts of disjoint sets of subjects, in an order that does not depend on their ids."""
    if not forecasts:
        raise build_empty_risk_set_error(landmark)
    names = [field.name for field in fields(Forecast) if field.name != "excluded_count"]
    arrays = {name: np.concatenate([getattr(chunk, name) for chunk in forecasts]) for name in names}
    order = np.lexsort((arrays["log_score"][:, -1], arrays["status"], arrays["time"]))
    return Forecast(**{name: array[order] for name, array in arrays.items()}, excluded_count=excluded_count)


def build_horizon_grid(horizons: Tensor, step_count: int = BRIER_STEP_COUNT) -> Tensor:
    """Return evenly spaced durations (horizon, step) that end at each of ``horizons``."""
    return horizons[:, None] * (torch.arange(1, step_count + 1, dtype=torch.float64) / step_count)


def compute_forecasts(
    record: Record, source: NewData, landmarks: Sequence[float], horizons: Tensor, step_count: int = BRIER_STEP_COUNT
) -> Iterator[tuple[list[Forecast], int]]:
    """Yield, for each landmark, the forecasts by chunk of the subjects at risk, and the number of excluded subjects."""
    full_cohort = source.encode(outcome=True)
    events, excluded_count = get_events(full_cohort), source.excluded_count
    rows_per_subject = len(record.model.encoder.terms.causes) * len(horizons)
    require_grid_size(len(full_cohort), rows_per_subject * len(landmarks))
    require_at_most(
        len(full_cohort) * rows_per_subject * step_count, MAX_SCORED_RISKS, "risks to score", "Use fewer horizons."
    )
    for landmark in landmarks:
        # Encoded again, since in `full_cohort` a later row may have filled a missing value in an earlier one.
        history = source.encode_history(landmark)
        is_at_risk = ~is_after(events.entry, landmark) & is_after(events.time, landmark)
        history_index = torch.from_numpy(history.ids.get_indexer(full_cohort.ids))
        scored_indices = (is_at_risk & (history_index >= 0)).nonzero()[:, 0]
        index_chunks = (
            split_subject_indices(len(scored_indices), record.model.G * rows_per_subject * step_count)
            if len(scored_indices)
            else ()
        )
        cohorts = (
            (history.take(history_index[scored_indices[chunk]]), full_cohort.take(scored_indices[chunk]))
            for chunk in index_chunks
        )
        forecasts = parallel_map(
            partial(_forecast_chunk, record, landmark=landmark, horizons=horizons, step_count=step_count), cohorts
        )
        yield forecasts, excluded_count + int(is_at_risk.sum()) - len(scored_indices)


@torch.no_grad()
def _forecast_chunk(
    record: Record, cohorts: tuple[Cohort, Cohort], landmark: float, horizons: Tensor, step_count: int
) -> Forecast:
    history, full_cohort = cohorts
    likelihood, events = record.bind(history), get_events(full_cohort)
    times, time_index = (landmark + build_horizon_grid(horizons, step_count)).unique(return_inverse=True)
    element_count = likelihood.elements_per_evaluation * len(times) * len(record.model.encoder.terms.causes)
    risk = estimate_quantity(
        record, lambda params: compute_risks(likelihood, params, landmark, times), element_count
    ).clamp(0, 1)
    require_finite_predictions(risk, history)
    end_times = landmark + horizons
    errors = end_times.new_zeros(len(history), len(record.model.markers), len(end_times), 2)
    for marker in record.model.markers:
        errors[:, marker.index] = _sum_marker_errors(record, likelihood, marker, full_cohort, landmark, end_times)
    log_score = torch.stack([_compute_log_score(record, likelihood, events, end) for end in end_times.tolist()], 1)
    risk = risk[:, time_index].movedim(-1, 0)
    return Forecast(events.time.numpy(), events.cause.numpy(), risk.numpy(), log_score.numpy(), errors.numpy())


def _compute_log_score(record: Record, history_likelihood: Likelihood, events: Events, end: float) -> Tensor:
    """Return the log predictive density (subject,) of the follow-up to ``end``, conditional on the history."""
    time = torch.from_numpy(snap_to(events.time.numpy(), [end]))
    window_events = Events(torch.zeros_like(events.entry), time.clamp(max=end), events.cause * (time <= end))
    follow_up_likelihood = record.bind(replace(history_likelihood.cohort, events=window_events))
    points = record.get_central_points()
    batches = record.iterate_param_batches(points, follow_up_likelihood.elements_per_evaluation)
    log_sums = [
        (
            follow_up_likelihood.compute_log_likelihood(params) - history_likelihood.compute_log_likelihood(params)
        ).logsumexp(0)
        for params in batches
    ]
    return torch.stack(log_sums).logsumexp(0) - np.log(len(points))


def _sum_marker_errors(
    record: Record, likelihood: Likelihood, marker: Marker, full_cohort: Cohort, landmark: float, end_times: Tensor
) -> Tensor:
    """Return the sum of squared errors and the number of measurements in each window, (subject, horizon, 2)."""
    rows, totals = full_cohort.markers[marker.index], end_times.new_zeros(len(full_cohort), len(end_times), 2)
    is_in_window = is_after(rows.time, landmark) & ~is_after(rows.time, end_times[-1])
    subject, time = rows.subject[is_in_window], rows.time[is_in_window]
    if not len(time):
        return totals
    try:
        record.model.encoder.build_marker_design(likelihood.cohort, marker.index, subject, time)
    except DataError:  # the formula needs future covariate values, so there is no prediction to score
        return totals + torch.nan
    element_count = likelihood.elements_per_evaluation + count_mean_elements(record, marker, len(time))
    mean = estimate_quantity(
        record, lambda params: compute_subject_means(likelihood, marker, params, subject, time), element_count
    )
    window_indicator = (~is_after(time[:, None], end_times)).double()
    return totals.index_add(
        0,
        subject,
        torch.stack([window_indicator * (rows.value[is_in_window] - mean)[:, None].square(), window_indicator], -1),
    )
