"""Event times, causes and known classes."""

from dataclasses import dataclass, field

import numpy as np
import torch

from pyrojlcm.common.limits import MAX_CAUSES, MAX_CLASSES, require_at_most
from pyrojlcm.common.messages import format_values
from pyrojlcm.data.cohort import Events
from pyrojlcm.data.columns import Column, is_categorical, list_used_levels, recode_levels
from pyrojlcm.data.declared_values import format_declaration_hint
from pyrojlcm.data.design import require_finite
from pyrojlcm.data.expressions import Expression
from pyrojlcm.data.rows import Rows
from pyrojlcm.data.specification import SurvCall, quote_column
from pyrojlcm.data.status_codes import learn_status_values, require_fitted_status_values
from pyrojlcm.errors import DataError


@dataclass(frozen=True)
class StatusCoding:
    """The cause, or censoring, that each status value encodes."""

    causes: dict[str, str]  # status value -> name; several values may share a name
    censored: str | None  # None if the causes were named and no subject was censored
    column_values: dict[str, list[str]] = field(default_factory=dict)  # of the columns in a status expression

    def to_json(self) -> dict:
        """Return the coding with the causes as pairs, since JSON objects need not keep their order."""
        causes = [list(pair) for pair in self.causes.items()]
        return {"causes": causes, "censored": self.censored, "column_values": self.column_values}

    @classmethod
    def from_json(cls, saved: dict) -> StatusCoding:
        causes = {str(value): str(name) for value, name in saved["causes"]}
        if not causes or saved["censored"] in causes:
            raise ValueError("the status values do not distinguish events from censoring")
        column_values = {name: list(map(str, values)) for name, values in saved["column_values"].items()}
        return cls(causes, None if saved["censored"] is None else str(saved["censored"]), column_values)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.causes.values()))


def learn_coding(
    outcome: SurvCall, causes: dict[str, str] | None, subjects: Rows, parent: StatusCoding | None = None
) -> StatusCoding:
    """Return the status coding of the subjects that a model is fitted to.

    ``parent`` is the coding of the data that they are a subset of, whose other subjects must remain readable.
    """
    column_values = parent.column_values if parent else learn_status_values(outcome, subjects)
    status, name = _evaluate_status(outcome, subjects), outcome.status.label
    values = list_used_levels(status)
    if causes is not None:
        if unseen := [cause for cause in causes.values() if cause not in {causes.get(value) for value in values}]:
            raise DataError(
                f"No subject has the event {format_values(unseen)}: {name!r} takes the values "
                f"{format_values(values)}. Correct causes=."
            )
        others = [value for value in values if value not in causes]
        if len(others) > 1:
            raise DataError(
                f"{name!r} takes the values {format_values(others)} besides those in causes=, and only one can mean "
                "censored. Name the others in causes=, or recode them."
            )
        return StatusCoding(causes, others[0] if others else parent.censored if parent else None, column_values)
    status_text = quote_column(name) if outcome.status.is_column else f"({name})"
    if not all(value.isdecimal() for value in values):
        if is_categorical(status):
            example = "dead" if "dead" in values else values[-1]
            raise DataError(
                f"The status {name!r} is text ({format_values(values)}). Specify which value is the event, as in "
                f'Surv(..., {status_text} == "{example}"), or name the events with causes=.'
            )
        invalid = [value for value in values if not value.isdecimal()]
        raise DataError(
            f"The status {name!r} is negative or a fraction for "
            f"{subjects.format_subjects((status < 0) | (status % 1 != 0))}: {', '.join(invalid[:5])}. Use 0 for "
            "censored and 1..K for causes, in the order Surv([entry,] time, status). "
            f"{format_declaration_hint(outcome.status.columns[0], invalid[:5])}."
        )
    events = sorted((value for value in values if value != "0"), key=int)
    if not events:
        observed_values = "; ".join(
            f"{key!r} has {format_values(list_used_levels(subjects.columns[key]))}" for key in outcome.status.columns
        )
        raise DataError(
            f"No subject has an event: {name!r} is always 0 or false ({observed_values}). "
            "Correct it, or set survival=None."
        )
    if sorted(values) == ["1", "2"] and parent is None:
        raise DataError(
            f"The status {name!r} is 1 or 2 and never 0, which has two readings. If 1 is censored and 2 the event, as "
            f"in R, write Surv(..., {status_text} == 2). If they are two causes, pass "
            f"causes={{1: 'first', 2: 'second'}}."
        )
    require_at_most(len(events), MAX_CAUSES, f"causes in {name!r}", "Is the order Surv([entry,] time, status)?")
    return StatusCoding({value: value if len(events) > 1 else "event" for value in events}, "0", column_values)


def read_follow_up(outcome: SurvCall, subjects: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the (subject,) entry and exit times."""
    time = read_numbers(outcome.time, subjects)
    return np.zeros(len(time)) if outcome.entry is None else read_numbers(outcome.entry, subjects), time


def read_events(outcome: SurvCall, coding: StatusCoding, subjects: Rows, entry: np.ndarray, time: np.ndarray) -> Events:
    """Validate the (subject,) ``entry`` and exit ``time``, and return them with each subject's cause."""
    if (time <= 0).any():
        hint = "Use a small positive time, such as half a day, or exclude those subjects."
        if time.min() < 0:
            hint = f"The lowest is {time.min():g}: correct such times, or list their codes in missing_values."
        raise DataError(
            f"The event time {outcome.time.label!r} is zero or negative for {subjects.format_subjects(time <= 0)}. "
            f"{hint}"
        )
    if outcome.entry is not None and (entry < 0).any():
        raise DataError(
            f"The entry time {outcome.entry.label!r} is negative for {subjects.format_subjects(entry < 0)}. "
            f"The lowest is {entry.min():g}: count time from an origin at or before every entry, or list the codes "
            "in missing_values."
        )
    if outcome.entry is not None and (time <= entry).any():
        raise DataError(
            f"The event time {outcome.time.label!r} is not after the entry time {outcome.entry.label!r} for "
            f"{subjects.format_subjects(time <= entry)}. They were never at risk: correct the times, or exclude them."
        )
    status = _evaluate_status(outcome, subjects)
    require_fitted_status_values(subjects, outcome, coding.column_values)
    censored = "0" if coding.censored is None else coding.censored
    levels = list(dict.fromkeys([*coding.causes, censored]))
    cause_by_level = np.array([*(coding.names.index(name) + 1 for name in coding.causes.values()), 0], dtype=np.int64)
    cause = cause_by_level[recode_levels(status, levels, outcome.status.label).codes]
    return Events(torch.tensor(entry), torch.tensor(time), torch.from_numpy(cause))


def read_known_classes(name: str | None, subjects: Rows) -> torch.Tensor:
    """Return the (subject,) classes 1..G in column ``name``, and 0 where unknown."""
    if name not in subjects.columns:
        return torch.zeros(len(subjects), dtype=torch.int64)
    classes = np.nan_to_num(subjects.columns[str(name)])
    if (is_invalid := ~np.isin(classes, np.arange(MAX_CLASSES + 1))).any():
        raise DataError(
            f"The known class {name!r} is not a whole number from 1 to {MAX_CLASSES} for "
            f"{subjects.format_subjects(is_invalid)}. Number the classes from 1, and leave unknown ones empty."
        )
    return torch.from_numpy(classes.astype(np.int64))


def read_numbers(expression: Expression, rows: Rows) -> np.ndarray:
    """Return the (row,) finite values of a marker or a time."""
    if not len(rows):
        return np.zeros(0)
    values = expression.evaluate(rows.columns)
    if not isinstance(values, np.ndarray | np.floating):
        raise DataError(f"{expression.label!r} must be numeric. Convert it to numbers.")
    values = np.broadcast_to(values, len(rows)).copy()
    require_finite(values, expression.label, rows.format_subjects)
    return values


def _evaluate_status(outcome: SurvCall, subjects: Rows) -> Column:
    status = outcome.status.evaluate(subjects.columns)
    return status if is_categorical(status) else read_numbers(outcome.status, subjects)
