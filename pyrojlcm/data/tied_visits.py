"""Merge the times of a table that differ by rounding, and give the rows at one visit time equal covariates."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from pyrojlcm.data.columns import convert_to_floats
from pyrojlcm.data.rows import Rows, mask_run_starts
from pyrojlcm.data.ties import ABSOLUTE_TIME_TOLERANCE, RELATIVE_TIME_TOLERANCE, is_tied, merge_ties, snap_to
from pyrojlcm.errors import DataError

_SCHEDULE_SAMPLE_SIZE = 2000


def merge_visit_times(rows: Rows) -> np.ndarray:
    """Return the (row,) times, equal where they are tied within a subject or, on a common schedule, between them."""
    time = _snap_to_zero(rows.time)
    if _is_schedule(time):
        time = merge_ties(time)
    continues_tie = ~rows.is_first[1:] & is_tied(time[1:], time[:-1])
    if not continues_tie.any():
        return time
    return time[np.maximum.accumulate(np.where(np.r_[False, continues_tie], 0, np.arange(len(time))))]


def merge_follow_up_times(
    rows: Rows, entry: np.ndarray, exit_time: np.ndarray
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Return the (row,) visit times and the (subject,) entry and exit times, equal where they are tied."""
    follow_up = merge_ties(_snap_to_zero(np.concatenate([entry, exit_time])))
    if _is_schedule(rows.time):  # the visit times stay, since they may be the levels of a factor
        follow_up = snap_to(follow_up, pd.unique(rows.time))
    entry, exit_time = np.split(follow_up, 2)
    exit_time = np.where(is_tied(exit_time, entry), entry, exit_time)
    time = rows.time
    for bound in (entry, exit_time) if entry.any() else (exit_time,):
        row_bound = bound[rows.subject]
        time = np.where(is_tied(time, row_bound), row_bound, time)
    return time, (entry, exit_time)


def group_tied_rows(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows that share their subject and time with another, and each one's group number."""
    continues_tie = ~(rows.is_first | mask_run_starts(rows.time))
    if not continues_tie.any():
        return np.zeros(0, dtype=int), np.zeros(0, dtype=int)
    indices = np.flatnonzero(continues_tie | np.roll(continues_tie, -1))
    return indices, np.cumsum(~continues_tie[indices]) - 1


def sort_tied_rows(rows: Rows) -> Rows:
    """Order the rows at one time by their values, so that the table's row order has no effect."""
    indices, group = group_tied_rows(rows)
    if not len(indices):
        return rows
    order = np.arange(len(rows))
    order[indices] = indices[
        np.lexsort([*(convert_to_floats(column[indices]) for column in rows.columns.values()), group])
    ]
    return rows.select_rows(order)


def share_tied_values(rows: Rows, names: Iterable[str]) -> Rows:
    """Fill the blanks of the named columns from the other rows at the same time, and reject conflicting values."""
    indices, group = group_tied_rows(rows)
    if not len(indices):
        return rows
    tied_rows, columns = rows.select_rows(indices), dict(rows.columns)
    by_group = replace(tied_rows, ids=pd.RangeIndex(group[-1] + 1), subject=group)
    for name in names:
        shared = by_group.get_first_known(tied_rows.columns[name])[group]
        values, expected = convert_to_floats(tied_rows.columns[name]), convert_to_floats(shared)
        if (conflicts := np.abs(values - expected) > RELATIVE_TIME_TOLERANCE * np.abs(expected)).any():
            index = int(conflicts.argmax())
            raise DataError(
                f"Column {name!r} has different values in rows with the same visit time for "
                f"{tied_rows.format_subjects(conflicts)}, such as {by_group.format_values(name, index)} at time "
                f"{tied_rows.time[index]:g}. The hazard, the gate and predictions need one value at each time: enter "
                "the same value in those rows, or their exact times."
            )
        columns[name] = columns[name].copy()
        columns[name][indices] = shared
    return rows.with_columns(columns)


def _snap_to_zero(time: np.ndarray) -> np.ndarray:
    return np.where(np.abs(time) <= ABSOLUTE_TIME_TOLERANCE, 0.0, time)


def _is_schedule(time: np.ndarray) -> bool:
    """Return whether the subjects share their visit times. In a continuous sample, close times are coincidences."""
    sample = time[:_SCHEDULE_SAMPLE_SIZE]
    sample = np.sort(sample[np.isfinite(sample) & (sample != 0)])
    return 2 * is_tied(sample[1:], sample[:-1]).sum() > len(sample)
