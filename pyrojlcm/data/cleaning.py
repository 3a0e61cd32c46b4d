"""Sort the user's rows, truncate them at a landmark, impute what may be imputed, and exclude the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pandas as pd

from pyrojlcm.data.columns import (
    Column,
    convert_to_categorical,
    convert_to_covariate,
    convert_to_numbers,
    is_categorical,
    recode_levels,
)
from pyrojlcm.data.declared_values import mask_missing_values
from pyrojlcm.data.late_values import require_no_late_values
from pyrojlcm.data.outcome import read_follow_up
from pyrojlcm.data.rows import Exclusions, Rows, take_values
from pyrojlcm.data.specification import Specification
from pyrojlcm.data.subject_ids import require_id_on_every_row, require_one_id_spelling
from pyrojlcm.data.summaries import ColumnSummary, find_clock_slopes
from pyrojlcm.data.tables import index_subjects, require_columns
from pyrojlcm.data.tied_visits import merge_follow_up_times, merge_visit_times, share_tied_values, sort_tied_rows
from pyrojlcm.data.ties import is_after
from pyrojlcm.data.value_checks import require_plausible_columns, require_plausible_outcome
from pyrojlcm.errors import DataError

type Summaries = Mapping[str, ColumnSummary]


@dataclass(frozen=True)
class CleanData:
    """The retained subjects. Each has at least one row, but may have no visit."""

    rows: Rows  # covariates and markers
    is_visit: np.ndarray  # (row,)
    measured: tuple[np.ndarray, ...]  # (row,) for each marker
    is_excluded: np.ndarray  # (row,)
    baseline: Rows  # one row per subject: the covariates' first known values
    outcome: Rows  # one row per subject: the columns of Surv() and the known class
    changing: tuple[str, ...]  # covariates that change within a subject, and the visit time
    exclusions: Exclusions
    follow_up: tuple[np.ndarray, np.ndarray] | None = None  # (subject,) entry and exit times
    table: pd.DataFrame = field(default_factory=pd.DataFrame)  # the input, with declared codes set to missing
    is_new: bool = True  # False for the data to be fitted
    validate: bool = False  # whether the checks that need the assembled cohort apply

    @property
    def is_measured(self) -> np.ndarray:
        """(row,) whether any marker was measured."""
        return reduce(np.logical_or, self.measured, np.zeros(len(self.rows), dtype=bool))


def clean_data(
    table: pd.DataFrame,
    specification: Specification,
    summaries: Summaries | None = None,
    *,
    outcome: bool = True,
    markers: bool = True,
    landmark: float | None = None,
    validate: bool = True,
    merge_ties: bool = True,
) -> CleanData:
    """Clean the table that a model is fitted to or, given the fitted ``summaries``, new data.

    ``validate=False`` skips the plausibility checks, for rows that were accepted before. ``merge_ties=False`` reads
    rows as a format 1 model was fitted to them: with exact times, and tied rows in the table's order.
    """
    exclusions, is_new = Exclusions(), summaries is not None
    validate_values = validate and not is_new  # new values are compared with the fitted ones instead
    table = _mask_declared_codes(table, specification, summaries, validate_values)
    responses = [name for name in specification.responses if markers and (summaries is None or name in table.columns)]
    rows = _sort_rows(table, specification, exclusions, needs_time=summaries is None or bool(responses))
    if merge_ties:
        rows.time = merge_visit_times(rows)
    outcome_rows = (
        _read_outcome(table, rows, specification, not is_new, validate_values)
        if outcome
        else rows.select_rows(rows.find_first_rows())
    )
    is_hidden = np.zeros(len(rows), dtype=bool)
    if landmark is not None:
        rows, is_hidden = _truncate_rows(rows, landmark)
    covariates = specification.list_covariates(markers)
    for name in covariates:
        rows.columns[name] = _read_covariate_rows(table, rows, name, specification, summaries, is_hidden)
    require_columns(table, responses, "a marker, on the left of longitudinal=")
    for name in responses:
        if name not in rows.columns:
            rows.columns[name] = convert_to_numbers(_read_visible_values(table[name], rows, is_hidden))
    if specification.has_visits:
        if not is_new:
            specification = specification.bind_clocks(find_clock_slopes(rows, specification))
        for name in specification.date_columns.keys() & rows.columns.keys():
            if not is_categorical(column := rows.columns[name]):
                rows.columns[name] = np.where(column == np.inf, np.nan, column)  # both mean never
        rows.columns[specification.time] = rows.time
    rows.require_no_infinity()
    if validate_values:
        require_plausible_columns(rows, table, specification)
    changing = _find_changing_columns(rows, covariates, specification, summaries)
    if validate:
        require_one_id_spelling(rows, table, specification, [name for name in covariates if name not in changing])
    if summaries is not None and is_hidden.any():
        _reset_hidden_rows(rows, is_hidden, changing, summaries, specification.time)
    keep_mask = _mask_complete_subjects(rows, outcome_rows, covariates, changing, specification, exclusions)
    observed_rows, outcome_rows = rows.select_subjects(keep_mask), outcome_rows.select_subjects(keep_mask)
    if validate:
        require_no_late_values(observed_rows, table, specification, covariates, changing)
    follow_up = read_follow_up(specification.outcome, outcome_rows) if outcome and specification.outcome else None
    rows = observed_rows
    if merge_ties:
        if follow_up:
            observed_rows.time, follow_up = merge_follow_up_times(observed_rows, *follow_up)
            if specification.has_visits:
                observed_rows.columns[specification.time] = observed_rows.time
        observed_rows = sort_tied_rows(observed_rows)
        rows = share_tied_values(observed_rows, [name for name in changing if name in specification.state_columns])
    rows = _impute_covariates(rows, changing, covariates, specification)
    is_visit, measured, is_excluded = _mask_usable_rows(observed_rows, rows, changing, specification, exclusions)
    baseline = _build_baseline(rows, is_visit, covariates)
    if specification.has_visits:  # a subject without visits is assigned the earliest fitted time
        start_time = _get_start_time(summaries, specification.time) if summaries else np.fmin.reduce(rows.time)
        baseline.columns[specification.time] = np.nan_to_num(baseline.time, nan=start_time)
        changing = (*changing, specification.time)
    return CleanData(
        rows,
        is_visit,
        measured,
        is_excluded,
        baseline,
        outcome_rows,
        changing,
        exclusions,
        follow_up,
        table,
        is_new,
        validate,
    )


def build_covariate_data(columns: dict[str, Column], subject_count: int, specification: Specification) -> CleanData:
    """Return ``subject_count`` subjects, numbered from 0, with the covariates ``columns`` and no visits or outcome."""
    indices, empty_mask = np.arange(subject_count), np.zeros(subject_count, dtype=bool)
    rows = Rows(
        pd.RangeIndex(subject_count, name=specification.subject),
        indices,
        np.full(subject_count, np.nan),
        indices,
        columns,
    )
    rows.require_no_infinity()
    outcome_rows = Rows(rows.ids, indices, rows.time, indices)
    return CleanData(
        rows, empty_mask, (empty_mask,) * len(specification.markers), empty_mask, rows, outcome_rows, (), Exclusions()
    )


def read_covariate(values: pd.Series, summary: ColumnSummary) -> Column:
    """Return a column of new data with the type and levels of its fitted ``summary``."""
    if summary.levels is None:
        return convert_to_numbers(values)
    return recode_levels(convert_to_categorical(values), summary.levels, str(values.name))


def _mask_declared_codes(
    table: pd.DataFrame, specification: Specification, summaries: Summaries | None, require_declared: bool
) -> pd.DataFrame:
    if require_declared:
        require_columns(table, specification.missing_values, "named in missing_values")
        require_columns(table, specification.allow_extreme, "named in allow_extreme")
    text_columns = {specification.subject, *specification.categorical_columns}
    if summaries is not None:  # the fitted type decides
        text_columns = {specification.subject, *(name for name, summary in summaries.items() if summary.levels)}
    return mask_missing_values(table, specification.missing_values, text_columns)


def _sort_rows(table: pd.DataFrame, specification: Specification, exclusions: Exclusions, needs_time: bool) -> Rows:
    subject, ids = index_subjects(table[specification.subject])
    if not len(ids):
        raise DataError(
            f"The table has no rows with a value in {specification.subject!r}. Check the table and subject=."
        )
    source = np.flatnonzero(subject >= 0)
    if len(source) < len(table):  # blank rows are dropped without a warning
        unidentified_rows = table[subject < 0].drop(columns=specification.subject)
        if specification.has_visits and specification.time in unidentified_rows.columns:
            visit_count = int(unidentified_rows[[specification.time]].notna().any(axis=1).sum())
            require_id_on_every_row(specification.subject, subject[source], len(ids), visit_count)
        exclusions.add_unidentified(
            int(unidentified_rows.notna().any(axis=1).sum()), f"missing {specification.subject!r}"
        )
    time = np.full(len(source), np.nan)
    if specification.has_visits and (needs_time or specification.time in table.columns):
        require_columns(table, [specification.time], "the visit time; set it with time=")
        time = convert_to_numbers(table[specification.time].take(source))
    rows = Rows(ids, subject[source], time, source)
    rows.with_columns({specification.time: time}).require_no_infinity()
    if (rows.subject[1:] >= rows.subject[:-1]).all() and (rows.is_first[1:] | (time[1:] >= time[:-1])).all():
        return rows
    return rows.select_rows(np.lexsort((time, rows.subject)))


def _read_outcome(
    table: pd.DataFrame, rows: Rows, specification: Specification, is_fitting: bool, validate: bool
) -> Rows:
    """Return each subject's outcome columns. They are read from all rows, since a landmark does not hide them."""
    rows, outcome, known_class = rows.with_columns({}), specification.outcome, specification.known_class
    if outcome:
        require_columns(table, outcome.columns, "the outcome, in survival=")
        for name in outcome.columns:
            values = table[name].take(rows.source)
            rows.columns[name] = (
                convert_to_covariate(values) if name in outcome.status.columns else convert_to_numbers(values)
            )
    if known_class is not None and (is_fitting or known_class in table.columns):
        require_columns(table, [known_class], "known_class")
        rows.columns[known_class] = convert_to_numbers(table[known_class].take(rows.source))
    rows.require_no_infinity()
    if validate and outcome:
        require_plausible_outcome(rows, outcome, specification)
    hint = "It is a subject-level column: enter the same value on every row, or on one row only."
    for name, column in rows.columns.items():
        rows.require_constant(name, hint, is_time=not is_categorical(column))
    outcome_rows = rows.with_columns({}).select_rows(rows.find_first_rows())
    outcome_rows.columns = {name: rows.get_first_known(column) for name, column in rows.columns.items()}
    return outcome_rows


def _truncate_rows(rows: Rows, landmark: float) -> tuple[Rows, np.ndarray]:
    """Drop the rows after ``landmark``, and also return the (row,) mask of hidden rows.

    A subject with no earlier row keeps its first visit as a hidden row, for its baseline covariates.
    """
    is_later = is_after(rows.time, landmark)
    keep_mask = ~is_later | (rows.time == rows.time[rows.find_first_rows()][rows.subject])
    rows, is_hidden = rows.select_rows(keep_mask), is_later[keep_mask]
    rows.time = np.where(is_hidden, rows.time, np.minimum(rows.time, landmark))
    return rows, is_hidden


def _read_visible_values(values: pd.Series, rows: Rows, is_hidden: np.ndarray) -> pd.Series:
    """Return ``values`` in the order of ``rows``, and missing where ``is_hidden``."""
    values = values.take(rows.source)
    return values.astype(object).mask(is_hidden) if is_hidden.any() else values


def _read_covariate_rows(
    table: pd.DataFrame,
    rows: Rows,
    name: str,
    specification: Specification,
    summaries: Summaries | None,
    is_hidden: np.ndarray,
) -> Column:
    summary = None if summaries is None else summaries[name]
    if summary and summary.slope is not None and summary.intercept is not None and name not in table.columns:
        time = np.nan_to_num(rows.time, nan=_get_start_time(summaries, specification.time))
        return summary.intercept + summary.slope * time
    require_columns(table, [name], "a covariate in the formulas")
    if summary is None and name in specification.date_columns:
        return convert_to_numbers(table[name].take(rows.source))
    if summary is None:
        return convert_to_covariate(table[name].take(rows.source), name in specification.categorical_columns)
    is_unknown_before_visit = summary.changes and (summary.slope is None or summary.intercept is not None)
    return read_covariate(_read_visible_values(table[name], rows, is_hidden & is_unknown_before_visit), summary)


def _get_start_time(summaries: Summaries | None, time: str) -> float:
    return float(summaries[time].typical) if summaries and time in summaries else np.nan


def _find_changing_columns(
    rows: Rows, covariates: tuple[str, ...], specification: Specification, summaries: Summaries | None
) -> tuple[str, ...]:
    """Return the covariates that change within a subject, and reject those whose role requires a constant."""
    changing = []
    for name in covariates:
        changed_in_fit = summaries is not None and summaries[name].changes
        if not (changed_in_fit or rows.mask_changes(rows.columns[name]).any()):
            continue
        if name in specification.fixed_hazard_columns:
            rows.require_constant(
                name,
                f"If it changes over time, write varying({name}) in the survival formula or "
                "use its baseline value; otherwise correct those rows.",
            )
        if name in specification.profile:
            rows.require_constant(name, "A profile describes baseline covariates: use its baseline value.")
        if np.isnan(rows.time).all():
            rows.require_constant(name, "Without visit times it must have one value for each subject.")
        if summaries is not None and not changed_in_fit and name in specification.membership_columns:
            rows.require_constant(name, "It had one value for each subject when the model was fitted: pass only one.")
        changing.append(name)
    return tuple(changing)


def _reset_hidden_rows(
    rows: Rows, is_hidden: np.ndarray, changing: tuple[str, ...], summaries: Summaries, time: str
) -> None:
    """Remove the time of the hidden rows, and replace their changing covariates by the values before any visit."""
    imputed = impute_before_visits(rows.columns, changing, summaries, time, len(rows))
    for name in changing:
        rows.columns[name] = rows.columns[name].copy()
        rows.columns[name][is_hidden] = imputed[name][is_hidden]
    rows.time = rows.columns[time] = np.where(is_hidden, np.nan, rows.time)


def impute_before_visits(
    columns: Mapping[str, Column], changing: tuple[str, ...], summaries: Summaries, time: str, row_count: int
) -> dict[str, Column]:
    """Return ``columns`` before any visit: a changing one is typical, or extrapolated linearly to the start time."""
    imputed = dict(columns)
    for name in changing:
        summary = summaries[name]
        if summary.slope is not None and summary.intercept is None:
            imputed[name] = columns[name] + summary.slope * (_get_start_time(summaries, time) - columns[time])
        elif summary.changes:
            imputed[name] = summary.repeat_typical(row_count)
    return imputed


def _mask_complete_subjects(
    rows: Rows,
    outcome_rows: Rows,
    covariates: tuple[str, ...],
    changing: tuple[str, ...],
    specification: Specification,
    exclusions: Exclusions,
) -> np.ndarray:
    """Return (subject,) whether the outcome and every required covariate are known."""
    required_names = set(specification.state_columns)
    required_names |= set(specification.marker_covariates) - set(changing)
    required_names -= set(specification.date_columns) - set(changing)  # an empty date is a change that never happens
    missing_masks = {
        name: pd.isna(column) for name, column in outcome_rows.columns.items() if name != specification.known_class
    }
    missing_masks |= {
        name: rows.find_first_rows(~pd.isna(rows.columns[name])) < 0 for name in covariates if name in required_names
    }
    keep_mask = np.ones(len(rows.ids), dtype=bool)
    for name, is_missing in missing_masks.items():
        if (is_missing & keep_mask).any():
            exclusions.add_rows(rows, (is_missing & keep_mask)[rows.subject], f"missing {name!r}", whole_subject=True)
            keep_mask &= ~is_missing
    if not keep_mask.any():
        raise DataError(f"No subject is left, after excluding {'; '.join(exclusions.messages)}. Fill in those values.")
    return keep_mask


def _impute_covariates(
    rows: Rows, changing: tuple[str, ...], covariates: tuple[str, ...], specification: Specification
) -> Rows:
    """Broadcast baseline values to each subject's rows, and carry the gate's and the hazard's others forward."""
    filled = dict(rows.columns)
    for name in covariates:
        if name not in changing:
            filled[name] = rows.get_first_known(filled[name])[rows.subject]
        elif name in specification.state_columns:
            filled[name] = rows.carry_forward(filled[name])
    return rows.with_columns(filled)


def _mask_usable_rows(
    observed_rows: Rows,
    imputed_rows: Rows,
    changing: tuple[str, ...],
    specification: Specification,
    exclusions: Exclusions,
) -> tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray]:
    """Return (row,) masks of the visits, of each marker's measurements, and of the excluded rows."""
    measured = tuple(_mask_measured_rows(observed_rows, marker.response.columns) for marker in specification.markers)
    is_visit, is_excluded = ~np.isnan(observed_rows.time), np.zeros(len(observed_rows), dtype=bool)

    def exclude_rows(mask: np.ndarray, name: str) -> np.ndarray:
        exclusions.add_rows(observed_rows, mask & ~is_excluded, f"missing {name!r}", whole_subject=False)
        is_excluded[mask] = True
        return ~mask

    for mask in measured:
        exclude_rows(mask & ~is_visit, specification.time)
    for name in changing:
        if name in specification.state_columns:
            is_visit &= exclude_rows(is_visit & pd.isna(imputed_rows.columns[name]), name)
    for marker, mask in zip(specification.markers, measured, strict=True):
        mask &= is_visit
        for name in (name for name in changing if name in marker.covariates):
            mask &= exclude_rows(mask & pd.isna(observed_rows.columns[name]), name)
    for mask in measured:  # a row that another marker still uses is not excluded
        is_excluded &= ~mask
    return is_visit, measured, is_excluded


def _build_baseline(rows: Rows, is_visit: np.ndarray, covariates: tuple[str, ...]) -> Rows:
    """Return one row per subject: its first visit or, without one, the first known value of each covariate."""
    first_visit = rows.find_first_rows(is_visit)
    baseline = rows.with_columns({}).select_rows(np.where(first_visit < 0, rows.find_first_rows(), first_visit))
    for name in covariates:
        column = rows.columns[name]
        first_known = rows.find_first_rows(~pd.isna(column)) if (first_visit < 0).any() else first_visit
        baseline.columns[name] = take_values(column, np.where(first_visit < 0, first_known, first_visit))
    return baseline


def _mask_measured_rows(rows: Rows, columns: tuple[str, ...]) -> np.ndarray:
    if not all(name in rows.columns for name in columns):
        return np.zeros(len(rows), dtype=bool)
    return ~np.any([pd.isna(rows.columns[name]) for name in columns], axis=0)
