"""Columns that hold the time of a change, such as ``date`` in ``varying(I(time >= date))``.

An empty date means that the change never happens. A planned date is a baseline value. An observed date, which the
fitted data record only once it has passed, is unknown at an earlier landmark.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pyrojlcm.data.columns import Column
from pyrojlcm.data.formulas import Term
from pyrojlcm.data.rows import Rows
from pyrojlcm.data.ties import is_after, is_tied
from pyrojlcm.data.time_expressions import AffineForm, find_dates

type Dates = Mapping[str, AffineForm]  # the time of each column's change
_MAX_PENDING_RATIO = 0.1  # allows for a few misrecorded dates in an observed column


def find_date_columns(
    terms: Sequence[Term], time: str, clock_slopes: Mapping[str, float], excluded: Iterable[str]
) -> Dates:
    """Return the columns that are a date in every term that reads them, other than the ``excluded`` ones."""
    dates: dict[str, AffineForm] = {}
    covariates = set(excluded)
    for term in terms:
        term_dates = {
            name: form for factor in term.factors for name, form in find_dates(factor, time, clock_slopes).items()
        }
        covariates |= set(term.columns) - set(term_dates)
        dates |= term_dates
    return {name: form for name, form in dates.items() if name not in covariates}


def bind_time(terms: Sequence[Term], time: str, clocks: Iterable[str], dates: Dates) -> tuple[Term, ...]:
    """Return ``terms`` with each factor bound to the time column, the ``clocks`` and the date columns."""
    return tuple(
        replace(
            term, factors=tuple(factor.bind_time(time, frozenset(clocks), frozenset(dates)) for factor in term.factors)
        )
        for term in terms
    )


def find_observed_dates(dates: Dates, baseline: Mapping[str, Column], exit_time: np.ndarray | None) -> list[str]:
    """Return the date columns that are never known in advance, given (subject,) columns and ends of follow-up."""
    if exit_time is None:
        return [name for name in dates if np.isnan(baseline[name]).any()]
    return [name for name, form in dates.items() if _is_observed(_compute_change_time(form, baseline), exit_time)]


def _is_observed(change_time: np.ndarray, exit_time: np.ndarray) -> bool:
    """Return whether far fewer dates lie after the end of follow-up than would if they had been planned."""
    has_changed = is_after(exit_time, change_time)
    # "Never" may also be coded as a number beyond every change, or as the exit time plus a constant.
    is_pending = ~has_changed & (change_time <= change_time[has_changed].max(initial=-np.inf))
    pending_count, delay = is_pending.sum(), (change_time - exit_time)[is_pending]
    if pending_count > 1 and is_tied(change_time[is_pending], exit_time[is_pending] + delay[0]).all():
        pending_count = 0
    # Each date that was reached implies as many unreached ones as the odds of an earlier exit.
    exited_count = np.searchsorted(np.sort(exit_time), change_time[has_changed])
    expected_count = (exited_count / (len(exit_time) - exited_count)).sum()
    return bool(not has_changed.all() and pending_count <= _MAX_PENDING_RATIO * expected_count)


def hide_future_dates(dates: Dates, observed: Iterable[str], rows: Rows, baseline: Rows, landmark: float) -> None:
    """Set to missing each ``observed`` date after ``landmark``, in ``rows`` and the (subject,) ``baseline``."""
    for name in (name for name in observed if name in baseline.columns):
        for target in (rows, baseline):
            # The baseline's columns agree with its time, unlike a gap that was carried forward.
            columns = {other: baseline.columns[other][target.subject] for other in dates[name] if other}
            change_time = _compute_change_time(dates[name], columns | {name: target.columns[name]})
            target.columns[name] = np.where(is_after(change_time, landmark), np.nan, target.columns[name])


def _compute_change_time(form: AffineForm, columns: Mapping[str, Column]) -> np.ndarray:
    terms = [coefficient * columns[name] for name, coefficient in form.items() if name]
    return np.sum(terms, axis=0) + form.get("", 0.0)
