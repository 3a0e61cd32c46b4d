"""Markers whose mean is defined at scheduled times only, as with ``factor(time)`` or ``C(visit)``."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from pyrojlcm.common.limits import MAX_TERMS
from pyrojlcm.data.columns import Column, convert_to_categorical, convert_to_floats, is_categorical, recode_levels
from pyrojlcm.data.rows import take_values
from pyrojlcm.data.summaries import ColumnSummary
from pyrojlcm.data.ties import snap_to

_MIN_ROWS_PER_TIME = 3  # on average; any column is a function of times that never repeat
_SCREENING_ROW_COUNT = 2000  # most columns are ruled out on these alone


def learn_schedule(table: Mapping[str, Column], time: str, names: Iterable[str]) -> dict:
    """Return, as JSON, the distinct ``times`` and the ``columns`` that have one value at each; else nothing."""
    names = [name for name in names if name != time]
    for rows in (slice(_SCREENING_ROW_COUNT), slice(None)):
        if not names:
            return {}
        codes, times = pd.factorize(table[time][rows], sort=True)
        if len(times) > MAX_TERMS:
            return {}
        example_rows = np.zeros(len(times), dtype=np.int64)
        example_rows[codes] = np.arange(len(codes))
        values = {name: convert_to_floats(table[name][rows]) for name in names}
        names = [name for name in names if (values[name][example_rows][codes] == values[name]).all()]
    if not names or len(codes) < _MIN_ROWS_PER_TIME * len(times):
        return {}
    return {"times": times.tolist(), "columns": {name: table[name][example_rows].tolist() for name in names}}


def validate_schedule(schedule: dict) -> None:
    """Raise a ValueError if a schedule, which may come from a saved file, is not as ``learn_schedule`` returns it."""
    times, columns = schedule["times"], schedule["columns"].values()
    has_valid_types = all(isinstance(time, float) for time in times) and all(
        len(values) == len(times) and all(isinstance(value, float | str) for value in values) for values in columns
    )
    if not (has_valid_types and times and times == sorted(set(times))):
        raise ValueError("a visit schedule is not valid")


def look_up_scheduled(schedule: dict, name: str, summary: ColumnSummary, times: np.ndarray) -> Column:
    """Return a column's value at each of ``times``, and missing at those that are not scheduled."""
    values = schedule["columns"][name]
    column = (
        recode_levels(convert_to_categorical(values), summary.levels, name)
        if summary.levels
        else np.array(values, float)
    )
    return take_values(column, pd.Index(schedule["times"]).get_indexer(snap_to(times, schedule["times"])))


def fill_missing(column: Column, replacement: Column) -> Column:
    """Return ``column`` with its missing values taken from ``replacement``."""
    filled, is_missing = column.copy(), pd.isna(column)
    filled[is_missing] = np.asarray(replacement[is_missing]) if is_categorical(column) else replacement[is_missing]
    return filled
