"""Cleaned columns whose rows are sorted by subject and time, and the record of exclusions."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from pyrojlcm.common.messages import format_count, format_values
from pyrojlcm.common.warning_relay import emit_warning
from pyrojlcm.data.columns import Column, convert_to_floats
from pyrojlcm.data.ties import is_tied
from pyrojlcm.errors import DataError, DataWarning


@dataclass
class Rows:
    """Rows sorted by subject, then time. Those without a time come last, and are not visits."""

    ids: pd.Index
    subject: np.ndarray  # (row,) index in ``ids``
    time: np.ndarray  # (row,)
    source: np.ndarray  # (row,) index in the user's table
    columns: dict[str, Column] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.subject)

    def with_columns(self, columns: dict[str, Column]) -> Rows:
        """Return the same rows with other columns. The copy shares the cached subject boundaries."""
        rows = copy.copy(self)
        rows.columns = columns
        return rows

    @cached_property
    def is_first(self) -> np.ndarray:
        """(row,) whether a row is its subject's first."""
        return mask_run_starts(self.subject)

    @cached_property
    def _first_indices(self) -> np.ndarray:
        return self._index_by_subject(np.flatnonzero(self.is_first))

    def _index_by_subject(self, row_indices: np.ndarray) -> np.ndarray:
        by_subject = np.full(len(self.ids), -1)
        by_subject[self.subject[row_indices]] = row_indices
        return by_subject

    def select_rows(self, selection: np.ndarray) -> Rows:
        """Return the rows at ``selection``, a boolean mask or an array of indices."""
        if selection.dtype == bool and selection.all():
            return self.with_columns(dict(self.columns))
        columns = {name: column[selection] for name, column in self.columns.items()}
        return Rows(self.ids, self.subject[selection], self.time[selection], self.source[selection], columns)

    def select_subjects(self, subject_mask: np.ndarray) -> Rows:
        """Return the rows of the subjects in the (subject,) ``subject_mask``, with the subjects renumbered."""
        if subject_mask.all():
            return self.with_columns(dict(self.columns))
        rows = self.select_rows(subject_mask[self.subject])
        return replace(rows, ids=self.ids[subject_mask], subject=(np.cumsum(subject_mask) - 1)[rows.subject])

    def format_subjects(self, mask: np.ndarray) -> str:
        """Return the number of subjects that have rows in ``mask``, and their first ids."""
        return format_subjects(self.ids[np.flatnonzero(np.bincount(self.subject[mask]))])

    def find_first_rows(self, mask: np.ndarray | None = None) -> np.ndarray:
        """Return the (subject,) index of each subject's first row in ``mask``; -1 if it has none. Do not modify it."""
        if mask is None or mask.all():
            return self._first_indices
        indices = np.flatnonzero(mask)
        return self._index_by_subject(indices[mask_run_starts(self.subject[indices])])

    def get_first_known(self, column: Column) -> Column:
        """Return each subject's first non-missing value of the (row,) ``column``."""
        return take_values(column, self.find_first_rows(~pd.isna(column)))

    def mask_changes(self, column: Column) -> np.ndarray:
        """Return (row,) whether a value of ``column`` differs from its subject's first."""
        values = convert_to_floats(column)
        if ((values[1:] == values[:-1]) | self.is_first[1:]).all():  # the usual case, which needs no gather
            return np.zeros(len(self), dtype=bool)
        first = self.get_first_known(values)[self.subject]
        return np.abs(values - first) > 1e-12 * np.abs(first)

    def carry_forward(self, column: Column) -> Column:
        """Return ``column`` with each missing value replaced by the subject's last earlier value."""
        last_known_index = np.maximum.accumulate(np.where(pd.isna(column), -1, np.arange(len(self))))
        return take_values(column, np.where(self.subject[last_known_index] == self.subject, last_known_index, -1))

    def require_constant(self, name: str, hint: str, is_time: bool = False) -> None:
        """Reject a column that differs within a subject; a time may differ by rounding."""
        column = self.columns[name]
        is_changed = self.mask_changes(column)
        if is_time and is_changed.any():
            is_changed &= ~is_tied(column, self.get_first_known(column)[self.subject])
        if is_changed.any():
            raise DataError(f"Column {name!r} {self.describe_changes(name, is_changed)}. {hint}")

    def describe_changes(self, name: str, is_changed: np.ndarray) -> str:
        """Return the subjects with rows in ``is_changed``, and the first one's values of column ``name``."""
        values = self.format_values(name, int(is_changed.argmax()))
        return f"differs between the rows of {self.format_subjects(is_changed)}, with values such as {values}"

    def format_values(self, name: str, row_index: int) -> str:
        """Return the distinct values of column ``name`` for the subject of row ``row_index``."""
        values = self.columns[name][self.subject == self.subject[row_index]]
        return format_values(pd.unique(values[~pd.isna(values)]).tolist())

    def require_no_infinity(self) -> None:
        for name, column in self.columns.items():
            if isinstance(column, np.ndarray) and (is_infinite := np.isinf(column)).any():
                raise DataError(
                    f"Column {name!r} is infinite for {self.format_subjects(is_infinite)}. Correct it, or leave it "
                    "empty."
                )


def mask_run_starts(values: np.ndarray) -> np.ndarray:
    """Return (row,) whether each value differs from the previous one."""
    is_start = np.ones(len(values), dtype=bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def take_values(column: Column, indices: np.ndarray) -> Column:
    """Return the values of ``column`` at ``indices``, and missing at -1."""
    return pd.api.extensions.take(column, indices, allow_fill=True)


def format_subjects(ids: pd.Index) -> str:
    """Return the number of ``ids``, and the first few."""
    return f"{format_count(len(ids), 'subject')} ({format_values(ids)})"


class Exclusions:
    """The excluded subjects and rows, with the reasons."""

    def __init__(self) -> None:
        self._records: list[tuple[object, int, str, bool]] = []
        self.messages: list[str] = []

    def add_rows(self, rows: Rows, mask: np.ndarray, reason: str, whole_subject: bool) -> None:
        """Record the exclusion of the rows in ``mask``."""
        if not mask.any():
            return
        subjects, row_counts = np.unique(rows.subject[mask], return_counts=True)
        counts = row_counts.tolist()
        self._records += [
            (subject_id, row_count, reason, whole_subject)
            for subject_id, row_count in zip(rows.ids[subjects], counts, strict=True)
        ]
        prefix = "" if whole_subject else f"{format_count(sum(counts), 'row')} of "
        self.messages.append(f"{prefix}{rows.format_subjects(mask)}: {reason}")

    def add_unidentified(self, count: int, reason: str) -> None:
        """Record rows that belong to no subject."""
        if count:
            self._records.append((None, count, reason, False))
            self.messages.append(f"{format_count(count, 'row')}: {reason}")

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self._records, columns=["subject", "rows", "reason", "whole_subject"])

    def count_by_reason(self) -> dict[str, dict[str, int]]:
        """Return the numbers of excluded subjects and rows, by reason."""
        counts: dict[str, dict[str, int]] = {}
        for _, row_count, reason, whole_subject in self._records:
            entry = counts.setdefault(reason, {"subjects": 0, "rows": 0})
            entry["subjects"] += whole_subject
            entry["rows"] += int(row_count)
        return counts

    def emit_warning(self, hint: str) -> None:
        if self.messages:
            emit_warning(f"Left out {'; '.join(self.messages)}. {hint}", DataWarning)
