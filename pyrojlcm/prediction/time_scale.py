"""Comparison of landmarks, horizons and the times in new data with the fitted time scale."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyrojlcm.common.warning_relay import emit_warning
from pyrojlcm.data.plausibility import MAX_COMPUTABLE_WIDTHS, MIN_COHORT_SIZE, OVERRIDE_HINT
from pyrojlcm.data.rows import format_subjects
from pyrojlcm.data.ties import is_after
from pyrojlcm.errors import DataError, DataWarning
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.spans import compute_first_interval
from pyrojlcm.prediction.landmarks import validate_time

# Margins, as multiples of the fitted time range.
EARLY_MARGIN = 0.25  # before its start
LATE_MARGIN = 0.5  # after its end, for a landmark or a first visit
EXTRAPOLATION_MARGIN = 10  # for a horizon or a predicted time
EXIT_MARGIN = 5  # for the median exit time, and for a visit that is used
UNIT_RATIOS = {
    7: "days and weeks",
    12: "months and years",
    30.4: "days and months",
    52.2: "weeks and years",
    365.25: "days and years",
}


@dataclass(frozen=True)
class TimeScale:
    """The range of the fitted visits and follow-up, and the approximate intervals between a subject's visits."""

    name: str
    start: float
    end: float
    visit_interval: float | None
    first_interval: float  # between the first two visits; infinite if unknown

    @classmethod
    def from_record(cls, record: Record) -> TimeScale | None:
        """Return None for a model whose data have no range of times."""
        encoder, counts = record.model.encoder, record.facts["data"]
        limits = [*(record.facts["classification"]["follow_up"] or ()), *(encoder.time_range or ())]
        if not limits or min(limits) == max(limits):
            return None
        visit_interval, interval_count = None, counts["visits"] / counts["subjects"] - 1
        if encoder.time_range and interval_count > 0:
            mean_time = encoder.model_columns.summaries[encoder.time].mean or 0.0
            visit_interval = max(2 * (mean_time - encoder.time_range[0]) / max(interval_count, 1), 0.0) or None
        first_interval = record.facts["classification"].get("first_interval") or np.inf
        return cls(encoder.time, min(limits), max(limits), visit_interval, first_interval)

    @property
    def range_length(self) -> float:
        return self.end - self.start

    def is_too_early(self, times: np.ndarray | float) -> np.ndarray:
        """Return where ``times`` precede the fitted range by over ``EARLY_MARGIN``; never if it starts near 0."""
        limit = self.start - EARLY_MARGIN * self.range_length
        return np.asarray(times < (limit if limit > 0 else -np.inf))

    def is_too_late(self, times: np.ndarray | float, margin: float) -> np.ndarray:
        return np.asarray(times > self.end + margin * self.range_length)

    def build_error(self, description: str, ratio: float | None = None) -> DataError:
        """Return the error for times off the fitted scale.

        ``ratio`` estimates the new time unit's factor; None means that the origins differ.
        """
        cause = "another origin, such as time since entry and age"
        if ratio is not None:
            nearest = min(UNIT_RATIOS, key=lambda factor: abs(np.log(max(ratio, 1 / ratio) / factor)))
            factor = f"{nearest:g}" if ratio > 1 else f"1/{nearest:g}"
            cause = f"another unit (a factor near {factor}, as between {UNIT_RATIOS[nearest]}) or another origin"
        return DataError(
            f"{description}, but the fitted times run from {self.start:g} to {self.end:g}. The likely cause is "
            f"{cause}. Use the fitted time scale. {OVERRIDE_HINT}"
        )


def require_plausible_times(
    record: Record, name: str, first_time: float, last_time: float, allow_implausible: bool, margin: float = LATE_MARGIN
) -> None:
    """Reject an argument whose values, from ``first_time`` to ``last_time``, lie far outside the fitted times."""
    if (scale := TimeScale.from_record(record)) is None:
        return
    if not allow_implausible and scale.is_too_early(first_time):
        raise scale.build_error(f"{name}={first_time:g} is long before every fitted entry and visit")
    if not allow_implausible and scale.is_too_late(last_time, margin):
        raise scale.build_error(
            f"{name}={last_time:g} is long after all fitted follow-up", 4 * last_time / scale.range_length
        )
    if max(abs(first_time - scale.start), abs(last_time - scale.end)) > MAX_COMPUTABLE_WIDTHS * scale.range_length:
        raise DataError(
            f"No prediction can be computed at {name}={max(first_time, last_time, key=abs):g}: the fitted times "
            f"run from {scale.start:g} to {scale.end:g}."
        )


def validate_landmark(record: Record, landmark: float | None, allow_implausible: bool) -> float | None:
    """Return ``landmark`` as one plausible time, or None."""
    if landmark is not None:
        landmark = validate_time("landmark", landmark)
        require_plausible_times(record, "landmark", landmark, landmark, allow_implausible)
    return landmark


def require_plausible_windows(
    record: Record, landmarks: list[float], horizons: list[float], allow_implausible: bool
) -> None:
    """Reject risk windows, given as increasing landmarks and horizons, that are off the fitted time scale."""
    first_landmark, max_horizon = landmarks[0], horizons[-1]
    first_entry = record.facts["classification"]["follow_up"][0]
    require_hazard(record, "landmark", first_landmark, horizons, allow_implausible)
    require_plausible_times(record, "landmark", first_landmark, landmarks[-1], allow_implausible)
    if allow_implausible or (scale := TimeScale.from_record(record)) is None:
        return
    if max_horizon > EXTRAPOLATION_MARGIN * scale.range_length:
        raise scale.build_error(
            f"horizon={max_horizon:g} is many times the fitted follow-up", 4 * max_horizon / scale.range_length
        )
    # Years given to a model in days always end within 1/365 of the fitted range.
    if max_horizon >= 0.25 and 0 < landmarks[-1] + max_horizon - first_entry < scale.range_length / 300:
        raise scale.build_error(
            f"landmark={landmarks[-1]:g} and horizon={max_horizon:g} end almost at the first entry", 1 / 365.25
        )


def require_plausible_curve_times(record: Record, times: list[float], allow_implausible: bool) -> None:
    """Reject a curve's increasing ``times`` if they are off the fitted time scale. It may begin before that scale."""
    require_plausible_times(record, "times", times[-1], times[-1], allow_implausible, EXTRAPOLATION_MARGIN)


def require_plausible_given_time(record: Record, start: float, times: list[float], allow_implausible: bool) -> None:
    """Reject a ``given_time`` that has no hazard or is long after the follow-up. It may be 0, as for birth."""
    require_hazard(record, "given_time", start, [time - start for time in times], allow_implausible=True)
    reference_time = max(start, record.facts["classification"]["follow_up"][0])
    require_plausible_times(record, "given_time", reference_time, reference_time, allow_implausible)


def require_hazard(
    record: Record, name: str, start: float, durations: list[float], allow_implausible: bool = False
) -> None:
    """Reject a window that starts before the first fitted entry, unless the hazard is parametric there."""
    first_entry, options = record.facts["classification"]["follow_up"][0], record.model.options
    origin = record.model.scaling["clock"]["origin"] if options.association else 0.0
    # `first_entry` is rounded down, so a window may start slightly before the exact `origin`.
    misses_origin = is_after(origin, start) and any(
        0 < duration <= origin - start or 0 < durations[-1] < 20 * (origin - start) for duration in durations
    )
    if not (is_after(first_entry, start) or misses_origin):
        return
    description = f"{name}={start:g} is before the first fitted entry (about {max(first_entry, origin):.3g})"
    hint = f"Use a later {name}, on the time scale of the event."
    if options.association:
        raise DataError(f"{description}, and a model with an association has no hazard before it. {hint}")
    assert record.model.survival is not None
    if not allow_implausible and any(baseline.knots for baseline in record.model.survival.baselines):
        raise DataError(f"{description}, where a piecewise or spline hazard is not estimated. {hint} {OVERRIDE_HINT}")


def warn_if_outside_follow_up(follow_up: list[float], start: float, end: float) -> None:
    """Warn that risks over (start, end] are extrapolated, given the first fitted entry and the last exit."""
    if is_after(follow_up[0], start):
        message = (
            f"The prediction starts at time {start:g}, before the first fitted entry ({follow_up[0]:g}), so it is an "
            "extrapolation."
        )
        emit_warning(message, DataWarning)
    warn_if_extrapolated("follow-up", end, follow_up[1])


def warn_if_extrapolated(data_name: str, time: float, last_fitted_time: float) -> None:
    if is_after(time, last_fitted_time):
        message = (
            f"The prediction reaches time {time:g}, past all fitted {data_name} ({last_fitted_time:g}), so it is an "
            "extrapolation."
        )
        emit_warning(message, DataWarning)


def require_plausible_visit_times(scale: TimeScale, ids: pd.Series, times: np.ndarray) -> None:
    """Reject visit times in another unit or from another origin, judging by medians over all rows."""
    subject = pd.factorize(ids)[0]
    is_visit = np.isfinite(times) & (subject >= 0)
    if not is_visit.any():
        return
    order = np.lexsort((times[is_visit], subject[is_visit]))
    subject, times = subject[is_visit][order], times[is_visit][order]
    is_first = np.diff(subject, prepend=-1) > 0
    intervals = np.diff(times)[~is_first[1:] & is_after(times[1:], times[:-1])]
    description = f"The visit times in {scale.name!r} run from {times.min():g} to {times.max():g}"
    if len(intervals) and scale.visit_interval:
        interval = float(np.median(intervals))
        ratio, extent = interval / scale.visit_interval, np.ptp(times) / scale.range_length
        # Longer follow-up at the fitted intervals is legitimate, and so is a short history.
        is_stretched = ratio >= 4 and scale.is_too_late(times.max(), EARLY_MARGIN)
        shrinkage = 8 if is_first.sum() >= MIN_COHORT_SIZE else 100
        # Many schedules are dense at first, so recently enrolled subjects have short intervals in the right unit.
        first_ratio = (compute_first_interval(subject, times) or 0.0) / scale.first_interval
        is_shrunk = len(intervals) >= 2 and max(ratio, extent) <= 1 / shrinkage and first_ratio <= 1 / 4
        if is_stretched or is_shrunk:
            if scale.start > scale.range_length and times.min() > 0:  # ages, whose level gives the more precise factor
                ratio = 2 * float(np.median(times)) / (scale.start + scale.end)
            raise scale.build_error(f"{description} at a median interval of {interval:.3g}", ratio)
    first_visit = float(np.median(times[is_first]))
    if scale.is_too_early(float(np.median(times))) or first_visit < scale.start - EXIT_MARGIN * scale.range_length:
        raise scale.build_error(description)
    if scale.is_too_late(first_visit, LATE_MARGIN):
        raise scale.build_error(description, None if len(intervals) else 2 * first_visit / scale.range_length)


def require_plausible_used_visits(
    scale: TimeScale, ids: pd.Index, subject: np.ndarray, times: np.ndarray, allow_implausible: bool
) -> None:
    """Reject single visits, among those that a prediction reads, that lie far outside the fitted times."""
    margin = MAX_COMPUTABLE_WIDTHS if allow_implausible else EXIT_MARGIN
    is_extreme = scale.is_too_late(times, margin) | (times < scale.start - margin * scale.range_length)
    if is_extreme.any():
        raise DataError(
            f"The visit time {scale.name!r} is {times[is_extreme][0]:g} or similar for "
            f"{format_subjects(ids[np.unique(subject[is_extreme])])}, but the fitted times run from {scale.start:g} to "
            f"{scale.end:g}. Correct those times.{'' if allow_implausible else f' {OVERRIDE_HINT}'}"
        )


def require_plausible_exit_times(scale: TimeScale, name: str, times: np.ndarray, visit_times: np.ndarray) -> None:
    """Reject event and censoring times in another unit or from another origin."""
    median = float(np.median(times))
    description = f"The event time {name!r} has median {median:g}"
    if scale.is_too_early(median):
        raise scale.build_error(description)
    # A study that is really several times longer also has later visits.
    has_late_visits = scale.is_too_late(visit_times, EARLY_MARGIN).any()
    is_stretched = median > scale.end and scale.is_too_late(times.max(), EXIT_MARGIN) and not has_late_visits
    is_shrunk = times.max() < scale.end / 100
    if scale.is_too_late(median, EXIT_MARGIN) or (len(times) >= MIN_COHORT_SIZE and (is_stretched or is_shrunk)):
        raise scale.build_error(description, times.max() / scale.end)
