"""Distinguish duplicates of a row from replicate measurements that are equal by chance."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyrojlcm.common.messages import format_count
from pyrojlcm.data.columns import convert_to_floats
from pyrojlcm.data.rows import Rows
from pyrojlcm.data.tied_visits import group_tied_rows
from pyrojlcm.errors import DataError

_MIN_SYSTEMATIC_FRACTION = 0.9
_MIN_SYSTEMATIC_COUNT = 20  # so many equal rows, and hardly any unequal replicates, are not a coincidence


@dataclass(frozen=True)
class _Repeats:
    rows: Rows  # those with a measurement
    indices: np.ndarray  # of the rows that equal the previous row in every column that the model reads
    replicate_count: int  # rows with the subject and time of the previous row


def has_equal_replicates(rows: Rows, is_measured: np.ndarray) -> bool:
    """Return whether any two measurements have the same subject, time and values."""
    return bool(len(_find_repeats(rows, is_measured).indices))


def require_no_repeated_rows(
    rows: Rows, is_measured: np.ndarray, table: pd.DataFrame, responses: tuple[str, ...], expect_equal: bool = False
) -> None:
    """Reject measurements that are copies of others. ``rows`` are sorted by ``sort_tied_rows``.

    ``expect_equal`` means that the fitted data had equal replicates, so that a few in new data are no evidence.
    """
    repeats = _find_repeats(rows, is_measured)
    if not len(repeats.indices):
        return
    is_systematic = _is_systematic(repeats)
    if not is_systematic and (expect_equal or not _are_copies(repeats, table, responses)):
        return
    hint = "enter their exact times" if is_systematic else "number them within each visit in a further column"
    rows, index = repeats.rows, repeats.indices[0]
    values = ", ".join(f"{name}={rows.columns[name][index]:g}" for name in responses if name in rows.columns)
    raise DataError(
        f"The table has {format_count(len(repeats.indices), 'repeated row')} for "
        f"{rows.format_subjects(repeats.indices)}, with the same id, visit time and values as another row, such as "
        f"{values} at time {rows.time[index]:g}. Duplicates would count as independent measurements. Remove them, as "
        f"DataFrame.drop_duplicates does on those columns. If they are separate measurements, {hint}."
    )


def _find_repeats(rows: Rows, is_measured: np.ndarray) -> _Repeats:
    if not len(group_tied_rows(rows)[0]):
        return _Repeats(rows, np.zeros(0, dtype=int), 0)
    rows = rows.select_rows(is_measured)
    indices, group = group_tied_rows(rows)
    indices = indices[np.diff(group, prepend=-1) == 0]
    is_equal = np.ones(len(indices), dtype=bool)
    for column in rows.columns.values():
        current, previous = convert_to_floats(column[indices]), convert_to_floats(column[indices - 1])
        is_equal &= (current == previous) | (np.isnan(current) & np.isnan(previous))
    return _Repeats(rows, indices[is_equal], len(indices))


def _is_systematic(repeats: _Repeats) -> bool:
    """Return whether nearly all rows have a copy, or nearly all replicates are equal, as after a faulty join."""
    indices = repeats.indices
    repeated_count = int(np.count_nonzero(np.diff(indices, prepend=-1) != 1))  # distinct rows that have a copy
    return len(indices) >= _MIN_SYSTEMATIC_COUNT and (
        repeated_count > _MIN_SYSTEMATIC_FRACTION * (len(repeats.rows) - len(indices))
        or len(indices) > _MIN_SYSTEMATIC_FRACTION * repeats.replicate_count
    )


def _are_copies(repeats: _Repeats, table: pd.DataFrame, responses: tuple[str, ...]) -> bool:
    """Return whether a few equal rows are copies, and not replicates that are equal by chance."""
    rows, indices = repeats.rows, repeats.indices
    distinct_rows = rows.select_rows(np.delete(np.arange(len(rows)), indices))
    markers = [distinct_rows.columns[name] for name in responses if name in rows.columns]
    markers = [values[~np.isnan(values)] for values in markers]
    is_precise = any(len(np.unique(values)) > max(0.99 * len(values), _MIN_SYSTEMATIC_COUNT) for values in markers)
    if not (is_precise or len(indices) > _MIN_SYSTEMATIC_FRACTION * repeats.replicate_count):
        return False
    if is_precise:  # a row number, which differs between copies too, is then no evidence of a replicate
        table = table.loc[:, [not _is_row_number(values) for _, values in table.items()]]
    equal_rows = table.take(rows.source[np.union1d(indices, indices - 1)])
    return bool(equal_rows.astype(str).duplicated().any())  # as text, since cells may be unhashable


def _is_row_number(values: pd.Series) -> bool:
    return pd.api.types.is_integer_dtype(values.dtype) and values.is_unique
