"""A cohort as tensors, in the user's units: float64 values and int64 indices.

Rows are sorted by subject, then time. ``subject`` fields are indices in ``Cohort.ids``.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.data.ties import is_after


@dataclass(frozen=True)
class Visits:
    """Every visit, whether or not a marker was measured at it."""

    subject: Tensor  # (visit,)
    time: Tensor  # (visit,)
    membership: Tensor  # (visit, input)
    hazard: Tensor  # (visit, term)
    table: pd.DataFrame  # the columns that the formulas read, one row per visit


@dataclass(frozen=True)
class MarkerRows:
    """The measured values of one marker. A subject may have none."""

    subject: Tensor  # (row,)
    visit: Tensor  # (row,) index in ``Visits``
    time: Tensor  # (row,)
    value: Tensor  # (row,)
    fixed: Tensor  # (row, fixed term)
    random: Tensor  # (row, random term)


@dataclass(frozen=True)
class Events:
    """Each subject's follow-up."""

    entry: Tensor  # (subject,) zero without delayed entry
    time: Tensor  # (subject,)
    cause: Tensor  # (subject,) 0 for censored, else 1 + index in ``Terms.causes``


@dataclass(frozen=True)
class BeforeVisits:
    """A subject's covariates before its first visit: those that change by visit have their typical values."""

    baseline: pd.DataFrame
    membership: Tensor  # (subject, input)
    hazard: Tensor  # (subject, term)


@dataclass(frozen=True)
class Cohort:
    """All the data that a model reads, for a set of subjects."""

    ids: pd.Index
    baseline: pd.DataFrame  # the columns that the formulas read, at each subject's first visit
    visits: Visits
    markers: tuple[MarkerRows, ...]
    events: Events | None  # None without a survival submodel, or when the outcome is hidden
    membership: Tensor  # (subject, input) at the first visit
    hazard: Tensor  # (subject, term) with varying() terms at the last visit
    profile_continuous: Tensor  # (subject, covariate) NaN when missing
    profile_discrete: Tensor  # (subject, covariate) index in the levels, -1 when missing
    known_class: Tensor  # (subject,) 1..G, or 0 when unknown
    before_visits: BeforeVisits | None = None
    constant_columns: tuple[str, ...] = ()  # changing covariates that the user fixed at one value

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def has_delayed_entry(self) -> bool:
        return self.events is not None and bool(self.events.entry.any())

    def take(self, index: Tensor) -> Cohort:
        """Return the subjects at ``index``, in that order and with any repeats, or those of a boolean mask."""
        index = torch.as_tensor(index, device=self.known_class.device)
        index = index.nonzero()[:, 0] if index.dtype == torch.bool else index.long()
        visit_rows, row_subject, visit_shift = _gather_subject_rows(self._offsets[0], index)
        markers = []
        for marker, offsets in zip(self.markers, self._offsets[1:], strict=True):
            rows, subject, _ = _gather_subject_rows(offsets, index)
            markers.append(_select_rows(marker, rows, subject=subject, visit=marker.visit[rows] - visit_shift[subject]))
        return self._select_subjects(index, _select_rows(self.visits, visit_rows, subject=row_subject), markers)

    def subsample_subjects(self, count: int, generator: torch.Generator) -> Cohort:
        """Return ``count`` subjects, drawn without replacement."""
        return self.take(torch.randperm(len(self), generator=generator)[:count])

    def slice_subjects(self, first: int, last: int) -> Cohort:
        """Return the subjects with indices in [``first``, ``last``), sharing this cohort's memory."""
        subjects = slice(first, last)
        visits, *marker_slices = (slice(int(offsets[first]), int(offsets[last])) for offsets in self._offsets)
        markers = [
            _select_rows(marker, rows, subject=marker.subject[rows] - first, visit=marker.visit[rows] - visits.start)
            for marker, rows in zip(self.markers, marker_slices, strict=True)
        ]
        return self._select_subjects(
            subjects, _select_rows(self.visits, visits, subject=self.visits.subject[visits] - first), markers
        )

    def _select_subjects(self, subjects: Tensor | slice, visits: Visits, markers: list[MarkerRows]) -> Cohort:
        return _select_rows(
            self,
            subjects,
            visits=visits,
            markers=tuple(markers),
            events=self.events and _select_rows(self.events, subjects),
            before_visits=self.before_visits and _select_rows(self.before_visits, subjects),
            constant_columns=self.constant_columns,
        )

    def truncate_at(self, landmark: float) -> Cohort:
        """Return the visits and measurements up to and including ``landmark``. All subjects and events are kept."""
        is_known = ~is_after(self.visits.time, landmark)
        visits, new_index = _select_rows(self.visits, is_known.nonzero()[:, 0]), is_known.cumsum(0) - 1
        visits = replace(visits, time=visits.time.clamp(max=landmark))
        markers = []
        for marker in self.markers:
            rows = is_known[marker.visit].nonzero()[:, 0]
            time = marker.time[rows].clamp(max=landmark)
            markers.append(_select_rows(marker, rows, visit=new_index[marker.visit[rows]], time=time))
        visit_counts = torch.bincount(visits.subject, minlength=len(self))
        baseline, membership, hazard = self.baseline, self.membership, self.hazard.clone()
        hazard[visit_counts > 0] = visits.hazard[visit_counts.cumsum(0)[visit_counts > 0] - 1]
        is_before_visits = (visit_counts == 0) & (self._offsets[0].diff() > 0)
        if self.before_visits is not None and is_before_visits.any():
            hazard[is_before_visits] = self.before_visits.hazard[is_before_visits]
            membership = torch.where(is_before_visits[:, None], self.before_visits.membership, membership)
            stacked = pd.concat([baseline, self.before_visits.baseline])
            indices = np.arange(len(self)) + len(self) * is_before_visits.cpu().numpy()
            baseline = stacked.take(indices).reset_index(drop=True)
        return replace(
            self, baseline=baseline, visits=visits, markers=tuple(markers), membership=membership, hazard=hazard
        )

    def drop_markers(self) -> Cohort:
        """Return the same subjects and visits, with no measurement of any marker."""
        return replace(self, markers=tuple(_select_rows(marker, marker.subject[:0]) for marker in self.markers))

    @cached_property
    def _offsets(self) -> list[Tensor]:
        """(subject + 1,) index of each subject's first row: for the visits, then for each marker."""
        subjects = torch.arange(len(self) + 1, device=self.visits.subject.device)
        row_subjects = [self.visits.subject, *(marker.subject for marker in self.markers)]
        return [torch.searchsorted(row_subject.contiguous(), subjects) for row_subject in row_subjects]


def _gather_subject_rows(offsets: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows of the subjects at ``index``, each row's new subject index, and each subject's row shift."""
    starts = offsets[:-1][index]
    counts = offsets[1:][index] - starts
    row_subject = torch.repeat_interleave(counts)
    shift = starts - (counts.cumsum(0) - counts)
    return torch.arange(len(row_subject), device=row_subject.device) + shift[row_subject], row_subject, shift


def _select_rows[Table](table: Table, rows: Tensor | slice, **overrides: Any) -> Table:
    """Return a copy of a dataclass with ``rows`` of each field, except for the fields in ``overrides``."""
    untyped: Any = table
    indices = rows if isinstance(rows, slice) else rows.cpu().numpy()
    for field in fields(untyped):
        if field.name in overrides:
            continue
        value = getattr(table, field.name)
        if isinstance(value, Tensor):
            overrides[field.name] = value[rows]
        elif isinstance(value, pd.DataFrame):
            overrides[field.name] = value.iloc[indices].reset_index(drop=True)
        else:
            overrides[field.name] = value[indices]
    return replace(untyped, **overrides)
