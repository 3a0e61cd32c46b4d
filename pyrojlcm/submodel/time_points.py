"""Times at which classes may change, and the resulting follow-up intervals. Rows are sorted by subject, then time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.data.ties import compute_tie_tolerance


@dataclass(frozen=True)
class TimePoints:
    """(subject, time) pairs."""

    subject: Tensor  # (row,)
    time: Tensor  # (row,)

    def __len__(self) -> int:
        return len(self.subject)

    def find_latest(self, subject: Tensor, time: Tensor, inclusive: bool) -> Tensor:
        """Return the subject's last row before each time, else its first row, else -1. Ties count if ``inclusive``."""
        time = time + (1 if inclusive else -1) * compute_tie_tolerance(time)
        # Complex numbers sort by their real part, then their imaginary part.
        keys, queries = torch.complex(self.subject.double(), self.time), torch.complex(subject.double(), time)
        row = torch.from_numpy(np.searchsorted(keys.numpy(), queries.numpy(), "right" if inclusive else "left")) - 1
        row = row.maximum(torch.searchsorted(self.subject, subject))
        return torch.where(torch.cat([self.subject, torch.tensor([-1])])[row] == subject, row, -1)


@dataclass(frozen=True)
class Occasions(TimePoints):
    """The times at which a class is drawn: every visit, and every missed planned visit."""

    visit: Tensor  # (occasion,) index into the cohort's visits, or -1
    step: Tensor  # (occasion,) index within the subject

    @property
    def visit_occasion(self) -> Tensor:
        """The occasion (visit,) of each visit."""
        return (self.visit >= 0).nonzero()[:, 0]

    @property
    def is_unit(self) -> Tensor:
        """A mask of the occasions that results report: the visits, or the first of a subject without visits."""
        return (self.visit >= 0) | (self.step == 0)


@dataclass(frozen=True)
class Intervals:
    """Intervals (low, high] of follow-up."""

    subject: Tensor
    low: Tensor
    high: Tensor


def enumerate_within_groups(group: Tensor) -> Tensor:
    """Return each row's zero-based index within its group, for sorted ``group`` labels."""
    return torch.arange(len(group)) - torch.searchsorted(group, group)


def argsort_rows(subject: Tensor, time: Tensor) -> Tensor:
    """Return the order by subject, then time."""
    return torch.from_numpy(np.lexsort((time.numpy(), subject.numpy())))


def split_intervals(start: Tensor, end: Tensor, subject_times: Sequence[TimePoints], common_times: Tensor) -> Intervals:
    """Split each subject's (start, end] at its ``subject_times`` and at ``common_times``."""
    all_subjects = torch.arange(len(start))
    subject = torch.cat(
        [
            all_subjects,
            all_subjects,
            *(points.subject for points in subject_times),
            all_subjects.repeat(len(common_times)),
        ]
    )
    time = torch.cat(
        [start, end, *(points.time for points in subject_times), common_times.repeat_interleave(len(start))]
    )
    is_in_range = (time >= start[subject]) & (time <= end[subject])
    order = argsort_rows(subject[is_in_range], time[is_in_range])
    subject, time = subject[is_in_range][order], time[is_in_range][order]
    is_interval = (subject.diff() == 0) & (time.diff() > 0)
    return Intervals(subject[1:][is_interval], time[:-1][is_interval], time[1:][is_interval])
