"""The times at which a subject's class may change."""

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.ties import compute_tie_tolerance
from pyrojlcm.errors import DataError
from pyrojlcm.submodel.time_points import Occasions, argsort_rows, enumerate_within_groups

MAX_PLANNED_VISITS = 2000  # per subject, on average


def build_class_occasions(
    cohort: Cohort, end_time: Tensor, schedule: float | tuple[float, ...], first_visit_time: float
) -> Occasions:
    """Return the visits, and the planned visits that were missed between them or before ``end_time`` (subject,)."""
    visits = cohort.visits
    subjects_without_visits = (torch.bincount(visits.subject, minlength=len(cohort)) == 0).nonzero()[:, 0]
    occasions = _merge_occasions(
        visits.subject,
        visits.time,
        torch.arange(len(visits.time)),
        subjects_without_visits,
        first_visit_time,
    )
    is_last = occasions.subject.diff(append=torch.tensor([-1])) != 0
    next_time = torch.where(is_last, end_time[occasions.subject], occasions.time.roll(-1))
    if isinstance(schedule, tuple):
        row, time = _find_missed_visits_by_times(
            occasions.time, next_time, is_last, occasions.time.new_tensor(schedule)
        )
    else:
        row, time = _find_missed_visits_by_spacing(occasions.time, next_time, is_last, schedule)
    return _merge_occasions(occasions.subject, occasions.time, occasions.visit, occasions.subject[row], time)


def _merge_occasions(
    subject: Tensor, time: Tensor, visit: Tensor, added_subject: Tensor, added_time: Tensor | float
) -> Occasions:
    subject = torch.cat([subject, added_subject])
    time = torch.cat([time, time.new_zeros(len(added_subject)) + added_time])
    order = argsort_rows(subject, time)
    visit = torch.cat([visit, torch.full_like(added_subject, -1)])
    return Occasions(subject[order], time[order], visit[order], enumerate_within_groups(subject[order]))


def _find_missed_visits_by_spacing(
    time: Tensor, next_time: Tensor, is_last: Tensor, spacing: float
) -> tuple[Tensor, Tensor]:
    """Plan visits at multiples of ``spacing`` after each visit. A visit within ``spacing / 2`` of one replaces it."""
    gaps = next_time - time - compute_tie_tolerance(next_time)
    missed_counts = (gaps / spacing - torch.where(is_last, 1e-6, 0.5 + 1e-6)).floor().clamp(min=0)
    if missed_counts.sum() > MAX_PLANNED_VISITS * is_last.sum():
        raise DataError(
            f"A schedule of {spacing:g} plans over {MAX_PLANNED_VISITS} visits per subject in this follow-up. "
            "Give a wider schedule, or a shorter horizon."
        )
    row = torch.repeat_interleave(missed_counts.long())
    return row, time[row] + spacing * (enumerate_within_groups(row) + 1).double()


def _find_missed_visits_by_times(
    time: Tensor, next_time: Tensor, is_last: Tensor, planned_times: Tensor
) -> tuple[Tensor, Tensor]:
    """Select the ``planned_times`` after each visit. A visit replaces the planned time nearest to it."""
    midpoints = (planned_times[1:] + planned_times[:-1]) / 2
    # A visit more than half a gap before the first planned time replaces no planned time.
    lower_bound = 2 * planned_times[:1] - midpoints[:1] if len(midpoints) else planned_times
    bounds = torch.cat([lower_bound, midpoints])
    bounds = bounds - compute_tie_tolerance(bounds)
    start_index = torch.searchsorted(bounds, time, right=True)
    next_visit_index = torch.searchsorted(bounds, next_time, right=True) - 1
    stop_index = torch.where(
        is_last, torch.searchsorted(planned_times + compute_tie_tolerance(planned_times), next_time), next_visit_index
    )
    row = torch.repeat_interleave((stop_index - start_index).clamp(min=0))
    return row, planned_times[start_index[row] + enumerate_within_groups(row)]
