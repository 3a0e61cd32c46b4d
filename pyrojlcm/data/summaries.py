"""The stored summary of each covariate: its typical value, its quantiles, and its linear dependence on time."""

from dataclasses import dataclass

import numpy as np

from pyrojlcm.data.columns import Column, convert_to_categorical, is_categorical, list_used_levels, recode_levels
from pyrojlcm.data.rows import Rows
from pyrojlcm.data.specification import Specification

QUANTILES = (0.0, 0.05, 0.25, 0.5, 0.75, 0.95, 1.0)
_LINEAR_TOLERANCE = 1e-5  # of the column's range: passes single precision, and not rounding to a few digits


@dataclass(frozen=True)
class ColumnSummary:
    """Aggregates of one column: over subjects, or over visits if it changes."""

    typical: float | str  # the mean, or the modal level; a column linear in time is taken at the earliest time
    changes: bool  # within a subject
    levels: list[str] | None = None  # of a categorical column
    values: list[float] | None = None  # of a numeric column that is used as categories, or has two values
    mean: float | None = None
    quantiles: list[float] | None = None  # at QUANTILES; stored after rounding.round_summaries
    slope: float | None = None  # against time, where that is exact within every subject
    intercept: float | None = None  # where the same line holds for everyone

    def __post_init__(self) -> None:
        """Check the types, since the fields may come from a saved file."""
        numbers = [*(self.values or []), *(self.quantiles or [])]
        numbers += [number for number in (self.mean, self.slope, self.intercept) if number is not None]
        if self.levels is None:
            is_valid = len(self.quantiles or []) == len(QUANTILES) and isinstance(self.typical, float | int)
        else:
            is_valid = (
                self.typical in self.levels and all(isinstance(level, str) for level in self.levels) and not numbers
            )
        if not (
            is_valid and isinstance(self.changes, bool) and all(isinstance(number, float | int) for number in numbers)
        ):
            raise TypeError("a column's summary has a field of the wrong type")

    def repeat_typical(self, count: int) -> Column:
        """Return a (count,) column of the typical value."""
        if self.levels is None:
            return np.full(count, self.typical, dtype=np.float64)
        return recode_levels(convert_to_categorical([self.typical]), self.levels, "")[np.zeros(count, dtype=int)]


def compute_quantiles(values: np.ndarray) -> list[float]:
    """Return ``np.quantile(values, QUANTILES)``. A vectorised sort is several times faster than its partitioning."""
    return np.interp(np.multiply(QUANTILES, len(values) - 1), np.arange(len(values)), np.sort(values)).tolist()


def summarize_column(rows: Rows, column: Column, changes: bool, is_discrete: bool, start_time: float) -> ColumnSummary:
    """Return the summary of a column of ``rows``; ``start_time`` is the earliest visit time."""
    values = column if changes else rows.get_first_known(column)
    if is_categorical(values):
        mode = values.categories[np.bincount(values.codes[values.codes >= 0]).argmax()]
        return ColumnSummary(str(mode), changes, levels=list_used_levels(values))
    values = values[~np.isnan(values)]
    mean, quantiles = float(values.mean()), compute_quantiles(values)
    typical, distinct = mean, None
    if is_discrete or ((values == quantiles[0]) | (values == quantiles[-1])).all():
        unique_values, counts = np.unique(values, return_counts=True)
        typical, distinct = float(unique_values[counts.argmax()]) if is_discrete else mean, unique_values.tolist()
    slope, intercepts = fit_common_line(rows, column) if changes and distinct is None else (None, None)
    intercept = None
    if slope is not None and intercepts is not None:
        typical = float(intercepts.mean() + slope * start_time)
        intercept = float(intercepts.mean()) if np.ptp(intercepts) <= _LINEAR_TOLERANCE * np.ptp(values) else None
    return ColumnSummary(typical, changes, None, distinct, mean, quantiles, slope, intercept)


def summarize_visit_times(time: np.ndarray, start_time: float) -> ColumnSummary:
    """Summarize the (row,) visit times, whose minimum is ``start_time``."""
    time = time[~np.isnan(time)]
    return ColumnSummary(start_time, True, None, None, float(time.mean()), compute_quantiles(time), 1.0, 0.0)


def find_clock_slopes(rows: Rows, specification: Specification) -> dict[str, float]:
    """Return the slope of each column that is linear in time and shares a factor with a possible date."""
    factors = [factor for term in specification.terms for factor in term.factors if len(factor.columns) > 1]
    slopes = {}
    for name in rows.columns.keys() & {name for factor in factors for name in factor.columns}:
        column = rows.columns[name]
        if name in specification.state_columns:
            column = rows.carry_forward(column)
        if not is_categorical(column) and np.isfinite(column).any() and not np.isinf(column).any():
            slopes[name] = summarize_column(rows, column, changes=True, is_discrete=False, start_time=0.0).slope
    return {name: slope for name, slope in slopes.items() if slope}


def fit_common_line(
    rows: Rows, column: np.ndarray, tolerance: float = _LINEAR_TOLERANCE
) -> tuple[float | None, np.ndarray | None]:
    """Return the slope against time that all subjects share, and their values at time 0; None if there is none."""
    is_known = ~np.isnan(column + rows.time)
    first_indices = rows.find_first_rows(is_known)
    origin_indices = first_indices[rows.subject[is_known]]
    time_differences = rows.time[is_known] - rows.time[origin_indices]
    value_differences = column[is_known] - column[origin_indices]
    if not time_differences.any():
        return None, None
    slope = float(time_differences @ value_differences / (time_differences @ time_differences))
    if np.abs(value_differences - slope * time_differences).max() > tolerance * np.abs(value_differences).max():
        return None, None
    first_indices = first_indices[first_indices >= 0]
    return slope, column[first_indices] - slope * rows.time[first_indices]
