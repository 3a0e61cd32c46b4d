"""Reject covariates that the model would use before they were recorded."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.columns import convert_to_numbers
from pyrojlcm.data.correlation import is_correlated
from pyrojlcm.data.model_columns import ModelColumns
from pyrojlcm.data.rows import Rows, format_subjects, take_values
from pyrojlcm.data.specification import Specification, list_term_columns
from pyrojlcm.data.ties import is_after
from pyrojlcm.errors import DataError

_MAX_UNOBSERVED_FRACTION = 0.05  # of the time at risk, before the first visits


def require_no_late_values(
    rows: Rows,
    table: pd.DataFrame,
    specification: Specification,
    covariates: Collection[str],
    changing: Collection[str],
) -> None:
    """Reject a covariate that is blank at a subject's first visit and first recorded after its entry.

    Only subjects who stay event-free can have a later value, so copying it back is immortal-time bias, and excluding
    those subjects is selection on the outcome.
    """
    # A changing covariate that only a marker reads is never imputed: its blank rows are excluded.
    names = [name for name in covariates if name in specification.state_columns or name not in changing]
    names = [name for name in names if pd.isna(rows.columns[name]).any()]
    if names and not specification.has_visits:
        rows = _sort_by_table_time(rows, table, specification)
    for name in names:
        is_known = ~pd.isna(rows.columns[name])
        first_visit = rows.time[rows.find_first_rows()]
        first_recorded = take_values(rows.time, rows.find_first_rows(is_known))
        is_late = is_after(first_recorded, first_visit)
        if name not in changing:  # a row without a time holds baseline values
            is_late &= rows.find_first_rows(is_known & np.isnan(rows.time)) < 0
        if (
            is_late.any()
            and (is_late := is_late & is_after(first_recorded, _read_entry(rows, table, specification))).any()
        ):
            index = is_late.argmax()
            raise DataError(
                f"Column {name!r} is blank at the first visit and recorded later for "
                f"{rows.format_subjects(is_late[rows.subject])}: the first of them has a visit at time "
                f"{first_visit[index]:g} and no value until {first_recorded[index]:g}. Using a value before it was "
                "recorded gives immortal-time bias. Enter the value that held at the first visit, such as 0 before a "
                f"treatment starts (then use varying({name}) in the hazard), or the same value if it cannot change. If "
                "it is unknown, let those subjects enter when it was first recorded, with Surv(entry, time, status)."
            )


def require_no_late_first_visits(cohort: Cohort, model: ModelColumns) -> None:
    """Reject a ``varying()`` covariate whose first value depends on how long after entry the first visit is.

    The first value also covers the time before the first visit. That is the same bias as for a blank value when the
    rows before a treatment starts are absent.
    """
    specification, events = model.specification, cohort.events
    terms = [term for term in specification.hazard if "varying" in term.wrappers]
    names = list_term_columns(term for term in terms if specification.time not in term.columns)
    if events is None or not names:
        return
    subjects, first_visit = np.unique(cohort.visits.subject.numpy(), return_index=True)
    entry, exit_time = events.entry.numpy()[subjects], events.time.numpy()[subjects]
    delay = cohort.visits.time.numpy()[first_visit].clip(entry, exit_time) - entry
    if delay.sum() <= _MAX_UNOBSERVED_FRACTION * (exit_time - entry).sum():
        return
    for name in (name for name in names if model.summaries[name].slope is None):
        design = pd.get_dummies(cohort.visits.table[[name]].take(first_visit)).to_numpy(dtype=np.float64)
        if any(is_correlated(delay, sign * column, 0.5) for column in design.T for sign in (1, -1)):
            raise DataError(
                f"The first value of {name!r} depends on the time of the first visit, which is up to {delay.max():g} "
                f"after entry, for {format_subjects(cohort.ids[subjects[delay > delay.mean()]])}. Using a value before "
                "it was recorded gives immortal-time bias. Add a row with the value that held at entry, or give the "
                "time of the first visit as the entry time in Surv(entry, time, status)."
            )


def _sort_by_table_time(rows: Rows, table: pd.DataFrame, specification: Specification) -> Rows:
    """Return ``rows`` with the table's visit times, which a model without markers does not otherwise read."""
    name = specification.time
    if list(table.columns).count(name) != 1 or not pd.api.types.is_numeric_dtype(table[name].dtype):
        return rows
    time = convert_to_numbers(table[name].take(rows.source))
    return replace(rows, time=time).select_rows(np.lexsort((time, rows.subject)))


def _read_entry(rows: Rows, table: pd.DataFrame, specification: Specification) -> np.ndarray | float:
    """Return the (subject,) entry times, or 0 where the model or the table has none."""
    entry = specification.outcome.entry if specification.outcome else None
    if entry is None or not set(entry.columns) <= set(table.columns):
        return 0.0
    columns = {name: rows.get_first_known(convert_to_numbers(table[name].take(rows.source))) for name in entry.columns}
    return np.nan_to_num(np.asarray(entry.evaluate(columns), dtype=np.float64))
