"""Checks of the values in the columns that the status is computed from."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from pyrojlcm.common.limits import MAX_CAUSES
from pyrojlcm.common.messages import format_values
from pyrojlcm.data.columns import convert_to_categorical, format_level, is_categorical, list_used_levels
from pyrojlcm.data.declared_values import format_declaration_hint
from pyrojlcm.data.expressions import TOKEN
from pyrojlcm.data.extreme_values import CONVENTIONAL_CODES
from pyrojlcm.data.rows import Rows
from pyrojlcm.data.specification import Specification, SurvCall
from pyrojlcm.data.spelling import require_matching_literals, require_one_spelling
from pyrojlcm.errors import DataError

_MAX_CODE_STEP = 3  # between successive status codes; a cause may be absent from a sample


def require_valid_status_values(rows: Rows, outcome: SurvCall, specification: Specification) -> None:
    """Reject, in the data to be fitted, misspelled status values and missing-value codes."""
    named_values = _get_literals(outcome) | set(specification.causes or ())
    for name in outcome.status.columns:
        require_one_spelling(rows, name, named_values.issuperset)
        if is_categorical(rows.columns[name]):
            require_matching_literals(name, list_used_levels(rows.columns[name]), named_values, "survival= and causes=")
        if name not in specification.allow_extreme and specification.causes is None:
            _require_no_missing_code(rows, name, outcome, named_values)


def learn_status_values(outcome: SurvCall, subjects: Rows) -> dict[str, list[str]]:
    """Return the values of each column of codes that a status expression reads."""
    if outcome.status.is_column:
        return {}
    levels = {name: _get_codes(subjects, name, outcome) for name in outcome.status.columns}
    return {name: codes for name, codes in levels.items() if len(codes) > 1}


def require_fitted_status_values(subjects: Rows, outcome: SurvCall, fitted: Mapping[str, list[str]]) -> None:
    """Reject, in new data, status values that neither the fitted data nor the status expression has."""
    for name in outcome.status.columns:
        if name not in fitted:
            continue
        column, known = convert_to_categorical(subjects.columns[name]), {*fitted[name], *_get_literals(outcome)}
        if unseen := [level for level in list_used_levels(column) if level not in known]:
            raise DataError(
                f"The status column {name!r} has the values {format_values(unseen)} for "
                f"{subjects.format_subjects(column.isin(unseen))}, but had only {format_values(fitted[name], 12)} "
                "when the model was fitted. Recode them, or leave them empty if the status is unknown."
            )


def _get_literals(outcome: SurvCall) -> set[str]:
    """Return the numbers and strings in the status expression, as level names."""
    tokens = [] if outcome.status.is_column else list(TOKEN.finditer(outcome.status.label))
    strings = {format_level(token[0][1:-1]) for token in tokens if token.lastgroup == "text"}
    numbers = [float(token[0]) for token in tokens if token.lastgroup == "number"]
    negated = [-number for number in numbers if f"-{format_level(number)}" in outcome.status.label]
    return strings | set(map(format_level, numbers + negated))


def _get_codes(rows: Rows, name: str, outcome: SurvCall) -> list[str]:
    """Return the levels of a status column, or none if it holds times, measurements or free text."""
    if name in outcome.time.columns or (outcome.entry and name in outcome.entry.columns):
        return []
    column = rows.columns[name]
    if is_categorical(column):
        levels = list_used_levels(column)
        return levels if len(levels) <= MAX_CAUSES + 2 else []
    distinct = np.sort(pd.unique(column[~np.isnan(column)]))
    return list(map(format_level, distinct)) if len(distinct) <= MAX_CAUSES + 2 and not (distinct % 1).any() else []


def _require_no_missing_code(rows: Rows, name: str, outcome: SurvCall, named_values: set[str]) -> None:
    levels = [level for level in _get_codes(rows, name, outcome) if level.removeprefix("-").isdecimal()]
    codes = np.unique([float(level) for level in levels])
    if len(codes) < 3:
        return
    is_isolated = np.cumsum(np.diff(codes.clip(min=0), prepend=max(codes[0], 0)) > _MAX_CODE_STEP) > 0
    if not outcome.status.is_column:  # an expression gives arbitrary codes a meaning, so only conventional ones count
        is_isolated = (is_isolated | (codes < 0)) & np.isin(codes, CONVENTIONAL_CODES)
    if suspected_codes := [format_level(code) for code in codes[is_isolated] if format_level(code) not in named_values]:
        is_suspect = convert_to_categorical(rows.columns[name]).isin(suspected_codes)
        alternative = "causes, name each event in causes=" if outcome.status.is_column else "genuine, pass "
        raise DataError(
            f"The status {name!r} has the values {', '.join(suspected_codes)} for {rows.format_subjects(is_suspect)}, "
            f"apart from its other values ({', '.join(level for level in levels if level not in suspected_codes)}). "
            f"{format_declaration_hint(name, suspected_codes)}; if they are "
            f"{alternative}{'' if outcome.status.is_column else f'allow_extreme=[{name!r}]'}."
        )
