"""Detect visit times whose origin or unit differs from that of the event times."""

from dataclasses import dataclass

import numpy as np

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.correlation import compute_correlation, is_correlated
from pyrojlcm.data.rows import mask_run_starts
from pyrojlcm.data.specification import Specification
from pyrojlcm.errors import DataError

MIN_SUBJECT_COUNT = 10  # fewer subjects may all have early events by chance
_MAX_SAMPLE_SIZE = 20_000


@dataclass(frozen=True)
class _Timelines:
    """(subject,) times of the subjects that have visits."""

    first_visit: np.ndarray
    last_visit: np.ndarray
    entry: np.ndarray
    exit: np.ndarray
    has_event: np.ndarray


def require_same_clock(cohort: Cohort, specification: Specification) -> None:
    """Reject a cohort whose visit times cannot be on the clock of its entry and event times."""
    outcome, events = specification.outcome, cohort.events
    if outcome is None or events is None or specification.time in specification.allow_extreme:
        return
    subject, time = cohort.visits.subject.numpy(), cohort.visits.time.numpy()
    start_indices = np.flatnonzero(mask_run_starts(subject))
    if len(start_indices) < MIN_SUBJECT_COUNT:
        return
    sample = slice(None, None, 1 + len(start_indices) // _MAX_SAMPLE_SIZE)
    first_indices, last_indices = start_indices[sample], np.append(start_indices[1:], len(time))[sample] - 1
    entry, exit_time, cause = (tensor.numpy() for tensor in (events.entry, events.time, events.cause))
    subject_indices = subject[first_indices]
    timelines = _Timelines(
        time[first_indices],
        time[last_indices],
        entry[subject_indices],
        exit_time[subject_indices],
        cause[subject_indices] > 0,
    )
    if evidence := _describe_late_visits(timelines) or _describe_early_visits(timelines):
        ranges = f"the event times {outcome.time.label!r} range from {exit_time.min():g} to {exit_time.max():g}"
        if outcome.entry is not None:
            ranges += f" and the entry times {outcome.entry.label!r} from {entry.min():g} to {entry.max():g}"
        raise DataError(
            f"The visit times are not on the event's clock: {evidence}. The visit times {specification.time!r} range "
            f"from {time.min():g} to {time.max():g}, while {ranges}. Pass as time= a column with the origin and unit "
            "of the event times; the marker's formula may use another. If the clocks do agree, pass "
            f"allow_extreme=[{specification.time!r}]."
        )


def _describe_late_visits(times: _Timelines) -> str | None:
    """Return the evidence that the visit clock has larger values than the event clock, or None."""
    if np.mean(times.first_visit > times.exit) > 0.75:
        return "most subjects have their first visit after the end of their follow-up"
    is_late = times.last_visit > times.exit
    is_followed = times.last_visit > times.first_visit
    # Censoring may be administrative, with later visits kept, so the subjects with events must agree.
    if not _is_majority(is_late[is_followed]) or _is_majority(~is_late[is_followed & times.has_event]):
        return None
    origin = times.entry.min()
    if np.quantile(times.last_visit, 0.75) - origin > 3 * (times.exit.max() - origin):
        return "the visits continue far beyond the longest follow-up"
    overshoot = (times.last_visit - times.exit) / (times.exit - times.entry)
    censored_overshoot = overshoot[is_followed & ~times.has_event]
    if len(censored_overshoot) < MIN_SUBJECT_COUNT:
        return None
    if np.median(censored_overshoot) > 3:
        return "the visits continue for several times the length of follow-up, also for censored subjects"
    if np.median(censored_overshoot) > 0.25 and is_correlated(times.last_visit, times.exit, 0.7):
        return "the last visits track the event times, but come long after them, also for censored subjects"
    return None


def _describe_early_visits(times: _Timelines) -> str | None:
    """Return the evidence that the visit clock has smaller values than the event clock, or None."""
    latest_visit, duration = times.last_visit.max(), times.exit - times.entry
    visit_range = latest_visit - times.first_visit.min()
    if visit_range == 0:  # a marker measured at baseline only
        return None
    if np.median(times.entry) > 0 and np.median(times.entry - times.last_visit) > 2 * visit_range:
        return "the visits end long before entry"
    if _is_majority(times.first_visit < times.entry) and is_correlated(times.last_visit, duration, 0.5):
        is_within_duration = times.last_visit - times.first_visit <= 1.01 * duration
        correlation_gap = compute_correlation(times.last_visit, duration) - compute_correlation(
            times.last_visit, times.exit
        )
        if np.mean(is_within_duration) > 0.9 and correlation_gap > 0.02:
            return "the last visits track the time since entry, not the event times"
    if np.mean(times.last_visit < times.exit / 2) < 0.98:
        return None
    # A short measurement phase is valid, but the end of follow-up cannot then determine where the visits stop.
    if is_correlated(times.last_visit, times.exit, 0.3) or is_correlated(times.last_visit, ~times.has_event, 0.2):
        return "the last visits track the outcome, but all come long before it"
    if latest_visit > 0 and np.median(times.exit) > 100 * max(latest_visit, visit_range):
        return "the visits cover less than 1% of the median follow-up"
    return None


def _is_majority(mask: np.ndarray) -> bool:
    return 2 * mask.sum() > len(mask)
