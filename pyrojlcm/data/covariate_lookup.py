"""Look up or derive covariates at arbitrary times."""

import threading
from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from pyrojlcm.common.messages import format_values
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.columns import Column
from pyrojlcm.data.model_columns import ModelColumns
from pyrojlcm.data.rows import Rows, take_values
from pyrojlcm.data.tied_visits import share_tied_values
from pyrojlcm.data.ties import compute_tie_tolerance, is_tied, snap_to
from pyrojlcm.data.visit_schedule import fill_missing, look_up_scheduled
from pyrojlcm.errors import DataError

_LOCK = threading.Lock()  # shards call this concurrently, and pandas swaps the warning filters without a lock


def build_rows_at(
    cohort: Cohort, names: Sequence[str], subject: Tensor, time: Tensor, model: ModelColumns, carry_forward: bool
) -> Rows:
    """Return the covariates ``names`` at (row,) subject indices and times."""
    with _LOCK:
        return _build_rows_at(cohort, names, subject, time, model, carry_forward)


def _build_rows_at(
    cohort: Cohort, names: Sequence[str], subject: Tensor, time: Tensor, model: ModelColumns, carry_forward: bool
) -> Rows:
    subject_indices, times = subject.cpu().numpy(), time.detach().cpu().numpy().astype(np.float64)
    rows, time_name = Rows(cohort.ids, subject_indices, times, subject_indices), model.specification.time
    for name in names:
        if name not in cohort.baseline:
            raise DataError(f"There is no column {name!r}, which the marker's formula needs. Add it to the data.")
        summary, baseline_values = model.summaries[name], _get_column(cohort.baseline, name)
        schedule = model.get_schedule(name)
        if name == time_name:
            values = times if carry_forward else _match_time_levels(times, model, names)
        elif summary.slope is not None and summary.intercept is not None:
            values = summary.intercept + summary.slope * times
        elif summary.slope is not None:
            values = (
                _compute_intercepts(cohort, name, time_name, summary.slope)[subject_indices] + summary.slope * times
            )
        elif name in cohort.constant_columns or not (summary.changes or _differs_from_baseline(cohort, name)):
            values = baseline_values[subject_indices]
        else:
            values = _look_up_visit_values(cohort, name, rows, carry_forward)
            if schedule:
                values = fill_missing(values, look_up_scheduled(schedule, name, summary, times))
        if name not in model.specification.date_columns and (is_unknown := pd.isna(values)).any():
            if schedule:
                raise _build_unscheduled_error(name, times[is_unknown], schedule["times"])
            raise DataError(
                f"Column {name!r} changes over time, and its value is needed at times that the data do not have, for "
                f"{rows.format_subjects(is_unknown)}. Write the term as a function of {time_name!r}, such as "
                f"I(({time_name} - 65) / 10), or supply its value at those times."
            )
        rows.columns[name] = values
    return rows


def _match_time_levels(times: np.ndarray, model: ModelColumns, names: Sequence[str]) -> np.ndarray:
    """Return ``times``, which must be fitted levels if the marker that reads ``names`` has time as a factor."""
    for marker, designs in zip(model.specification.markers, model.markers, strict=True):
        for design in designs if marker.covariates == names else ():
            if levels := design.list_time_levels():
                times = snap_to(times, levels)
                if (is_unknown := ~np.isin(times, levels)).any():
                    raise _build_unscheduled_error(model.specification.time, times[is_unknown], levels)
    return times


def _build_unscheduled_error(name: str, times: np.ndarray, scheduled: list[float]) -> DataError:
    return DataError(
        f"With {name!r} in the marker's formula, its mean is defined only at the times {format_values(scheduled, 12)}, "
        f"but is needed at {format_values(np.unique(times).round(6).tolist(), 3)}. Use those times, or a continuous "
        "function of time such as ns(), which association= always requires."
    )


def _get_column(table: pd.DataFrame, name: str) -> Column:
    values = table[name]
    return values.array if isinstance(values.dtype, pd.CategoricalDtype) else values.to_numpy()


def _get_visit_rows(cohort: Cohort) -> Rows:
    subject = cohort.visits.subject.cpu().numpy()
    return Rows(cohort.ids, subject, cohort.visits.time.cpu().numpy(), subject)


def _compute_intercepts(cohort: Cohort, name: str, time_name: str, slope: float) -> np.ndarray:
    """Return the (subject,) value at time 0 of a column that is linear in time, such as age."""
    visits = _get_visit_rows(cohort)
    intercepts = visits.get_first_known(_get_column(cohort.visits.table, name) - slope * visits.time)
    return np.where(
        np.isnan(intercepts),
        _get_column(cohort.baseline, name) - slope * _get_column(cohort.baseline, time_name),
        intercepts,
    )


def _differs_from_baseline(cohort: Cohort, name: str) -> bool:
    """Return whether column ``name`` changes in ``cohort``, as one that was fitted as constant may in new data."""
    visit_values = _get_column(cohort.visits.table, name)
    baseline_values = _get_column(cohort.baseline, name)[_get_visit_rows(cohort).subject]
    return bool(((visit_values != baseline_values) & ~pd.isna(baseline_values)).any())


def _look_up_visit_values(cohort: Cohort, name: str, rows: Rows, carry_forward: bool) -> Column:
    """Return the value at the visit at each time or, with ``carry_forward``, at the last one before; else missing."""
    visits, column = _get_visit_rows(cohort), _get_column(cohort.visits.table, name)
    # Complex numbers sort by their real part, then their imaginary part: by subject, then time.
    keys = visits.subject + 1j * visits.time
    latest_time = rows.time + compute_tie_tolerance(rows.time)
    last_index = np.searchsorted(keys, rows.subject + 1j * latest_time, side="right") - 1
    is_found = np.append(visits.subject, -1)[last_index] == rows.subject
    if not carry_forward:
        is_found &= is_tied(np.append(visits.time, np.nan)[last_index], rows.time)
        # Tied rows may differ in a marker's covariate, such as the eye, which leaves no one value at that time.
        if (keys[1:] == keys[:-1]).any():
            is_requested = np.isin(keys, keys[last_index[is_found]])
            visits.columns[name] = column = column.copy()
            column[is_requested] = share_tied_values(visits.select_rows(is_requested), [name]).columns[name]
    values = take_values(column, np.where(is_found, last_index, -1))
    if carry_forward:  # the first value also covers the time before the first visit
        values[~is_found] = _get_column(cohort.baseline, name)[rows.subject[~is_found]]
    return values
