"""The columns that a model expects in a file, and how they identify the file's header row."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pyrojlcm.common.messages import format_values
from pyrojlcm.data.specification import Specification
from pyrojlcm.errors import DataError

MAX_HEADER_SEARCH_ROWS = 200
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?")


class HeaderMatch(NamedTuple):
    row_index: int
    name_count: int  # expected names in that row; 0 if no row names the subject column


@dataclass(frozen=True)
class Schema:
    """What is known of a file's columns before it is read."""

    subject: str
    names: frozenset[str]  # every column that the model reads
    covariates: frozenset[str] = frozenset()
    categorical: frozenset[str] = frozenset()  # declared with C()
    fitted_levels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of columns that were fitted as text

    @cached_property
    def _folded_names(self) -> frozenset[str]:
        return frozenset(map(_fold_case, self.names))

    def find_header(self, rows: Iterable[Sequence[str]]) -> HeaderMatch:
        """Find the row that has the subject column and the most expected names."""
        best = HeaderMatch(0, 0)
        for row_index, row in enumerate(rows):
            cells = set(map(_fold_case, row))
            name_count = len(cells & self._folded_names) if _fold_case(self.subject) in cells else 0
            if name_count > best.name_count:
                best = HeaderMatch(row_index, name_count)
            elif best.name_count > 1 and any(map(is_number_text, cells)):
                break  # the data have begun, and a later header must not discard them
        return best

    def match_headings(self, headings: Sequence[str]) -> list[str]:
        """Replace each heading that differs from an absent expected name only in case by that name."""
        names = list(headings)
        folded_headings = [None if heading in self.names else _fold_case(heading) for heading in headings]
        absent_names = sorted(self.names.difference(headings))
        for name in absent_names:
            folded_name = _fold_case(name)
            indices = [index for index, heading in enumerate(folded_headings) if heading == folded_name]
            if len(indices) > 1:
                raise DataError(
                    f"There is no column {name!r}, and several differ from it only in case: "
                    f"{format_values(headings[index] for index in indices)}. Rename one of them to {name!r}."
                )
            if indices and sum(_fold_case(other) == folded_name for other in absent_names) == 1:
                names[indices[0]] = name
        return names


def build_schema(specification: Specification, fitted_state: dict | None) -> Schema:
    """Combine the formulas' columns with the types in an encoder's state, if there is one."""
    names = {specification.subject, *specification.measured_columns, specification.known_class or specification.subject}
    summaries = fitted_state["columns"] if fitted_state else {}
    fitted_levels = {name: summary["levels"] for name, summary in summaries.items() if summary.get("levels")}
    if fitted_state and specification.outcome:
        status, coding = specification.outcome.status, fitted_state["status"]
        if status.is_column:
            values = [*(value for value, _ in coding["causes"]), coding["censored"]]
            fitted_levels[status.columns[0]] = [value for value in values if value is not None]
        elif len(status.columns) == 1 and (literals := re.findall(r"""["']([^"']*)["']""", status.label)):
            fitted_levels[status.columns[0]] = literals  # as in status == "01"
    return Schema(
        specification.subject,
        frozenset(names),
        frozenset(specification.list_covariates()),
        frozenset(specification.categorical_columns),
        fitted_levels,
    )


def is_number_text(text: str | None) -> bool:
    """Return whether a cell looks like a number under either decimal mark."""
    return text is not None and _NUMBER.fullmatch(text) is not None


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()
