"""Infer the type of each column of a text file or a worksheet."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pyrojlcm.common.messages import format_values
from pyrojlcm.data.columns import NULLABLE_TYPES
from pyrojlcm.data.number_formats import (
    cast_to_floats,
    has_thousands_separators,
    infer_decimal_mark,
    is_plain_number,
    normalize_digits,
    normalize_numbers,
    require_no_thousands_points,
    require_unambiguous_numbers,
)
from pyrojlcm.data.raw_table import (
    MISSING_TOKENS,
    RawColumn,
    drop_non_data_rows,
    replace_missing_tokens,
    replace_with_null,
)
from pyrojlcm.data.schema import Schema, is_number_text
from pyrojlcm.errors import DataError

_BOOLEANS = {"true": "1", "false": "0"}
_MAX_EXACT_WORKSHEET_INTEGER = 10**15  # Excel keeps 15 significant digits


def convert_columns(columns: list[RawColumn], schema: Schema, decimal_mark: str | None) -> pd.DataFrame:
    """Build a table of numbers and text under the file's headings."""
    headings = [column.heading for column in columns]
    names = schema.match_headings(headings)
    if schema.subject not in names:
        return pd.DataFrame(columns=headings)
    columns = drop_non_data_rows(columns, names.index(schema.subject))
    converter = _ColumnConverter(columns, names, schema, decimal_mark)
    table = pd.DataFrame(dict(enumerate(map(converter.convert_column, range(len(columns))))), copy=False)
    return table.set_axis([heading or f"Unnamed: {index}" for index, heading in enumerate(headings)], axis=1)


class _ColumnConverter:
    """Converts one column at a time, using the conventions inferred from the whole file."""

    def __init__(self, columns: list[RawColumn], names: list[str], schema: Schema, decimal_mark: str | None) -> None:
        self.columns, self.names, self.schema = columns, names, schema
        self.cells = [replace_missing_tokens(column.cells) for column in columns]
        self.known_decimal_mark = decimal_mark or self._infer_decimal_mark()
        self.decimal_mark = self.known_decimal_mark or "."

    @cached_property
    def has_unmarked_numbers(self) -> bool:
        """Whether quotes indicate a column's type, which they do not in a file that quotes its numbers too."""
        return any(
            not column.is_marked_text and any(map(is_number_text, cells[:100].to_pylist()))
            for column, cells in zip(self.columns, self.cells, strict=True)
        )

    def _infer_decimal_mark(self) -> str | None:
        """Return the mark that the model's numeric columns show, else the one that the unused columns show."""
        schema, indexed_names = self.schema, list(enumerate(self.names))
        numeric_names = schema.names - schema.categorical - {schema.subject, *schema.fitted_levels}
        return infer_decimal_mark(
            [self._get_text_cells(index) for index, name in indexed_names if name in numeric_names]
        ) or infer_decimal_mark(
            [self._get_text_cells(index) for index, name in indexed_names if name not in schema.names]
        )

    @cached_property
    def numeric_missing_tokens(self) -> list[str]:
        """The quoted tokens that occur in numeric columns, where they can only mean a missing value."""
        return [
            token
            for column, cells in zip(self.columns, self.cells, strict=True)
            if cells.null_count > column.cells.null_count
            and all(map(is_number_text, cells.drop_null()[:100].to_pylist()))
            for token in column.cells.filter(cells.is_null()).drop_null().unique().to_pylist()
        ]

    def convert_column(self, index: int) -> pd.Series:
        column, name = self.columns[index], self.names[index]
        if name == self.schema.subject:
            return _convert_ids(name, column, self._get_labels(index))
        if column.is_date:
            return pd.to_datetime(column.cells.to_pandas(), errors="coerce", format="ISO8601")
        if name in self.schema.fitted_levels:
            return _convert_to_levels(column, self.schema.fitted_levels[name])
        floats = cast_to_floats(self.cells[index])
        if floats is not None and self._has_codes(index):
            return self._get_labels(index).to_pandas()
        if floats is not None and self.decimal_mark == ".":
            if self.known_decimal_mark is None and name in self.schema.names - self.schema.categorical:
                require_no_thousands_points(name, self._get_text_cells(index), floats)
            return _convert_floats(floats)
        return self._convert_formatted_numbers(index)

    def _get_text_cells(self, index: int) -> pa.ChunkedArray:
        """Return the cells with a worksheet's number cells as null, since those have no notation."""
        is_number_cell = self.columns[index].is_number_cell
        return self.cells[index] if is_number_cell is None else pc.if_else(is_number_cell, None, self.cells[index])

    def _get_labels(self, index: int) -> pa.ChunkedArray:
        """Return the cells of a text column, in which a quoted ``"NA"`` is a value."""
        column = self.columns[index]
        is_quoted = column.is_marked_text and column.is_number_cell is None
        if not is_quoted or self.cells[index].null_count == column.cells.null_count:
            return self.cells[index]
        return replace_with_null(column.cells, self.numeric_missing_tokens)

    def _has_codes(self, index: int) -> bool:
        """Return whether a covariate's cells are codes that look like numbers, such as ``"01"`` or ``"250.10"``."""
        column, name = self.columns[index], self.names[index]
        is_declared = name in self.schema.categorical
        is_text = column.is_marked_text and (is_declared or self.has_unmarked_numbers)
        if name not in self.schema.covariates or not (is_declared or is_text):
            return False
        # 1 and 1.0 are one level: pandas writes both, depending on whether the column has missing values.
        spellings = self.cells[index].drop_null().unique()
        if not is_text:
            spellings = pc.replace_substring_regex(spellings, r"\.0$", "").unique()
        texts = spellings.to_pandas()
        colliding = texts[pd.Series(spellings.cast(pa.float64())).duplicated(keep=False)]
        if is_text:
            return not colliding.empty or bool(texts.str.match("0[0-9]").any())
        if not colliding.empty:
            raise DataError(
                f"Column {name!r} has {format_values(sorted(colliding, key=float), 4)}, which are equal as numbers "
                "but differ as text. If they are one level, spell them alike; if not, enclose them in quotes."
            )
        return False

    def _convert_formatted_numbers(self, index: int) -> pd.Series:
        """Convert a column that is not in plain notation: numbers in another notation, booleans or text."""
        name, cells = self.names[index], self._get_text_cells(index)
        if (
            name not in self.schema.names
            and _is_mostly_text(cells[:1000].drop_null())
            and len(cells[:1000].unique()) > 10
        ):
            return self._get_labels(index).to_pandas()  # free text, whose distinct values are costly to find
        spellings = pa.chunked_array([cells.drop_null().unique()])
        if cells.null_count == self.cells[index].null_count:  # no number cells
            if 0 < len(spellings) <= 6 and set(pc.utf8_lower(spellings).to_pylist()) <= set(_BOOLEANS):
                return pc.equal(pc.utf8_lower(cells), "true").to_pandas()
            if _is_mostly_text(spellings):
                return self._get_labels(index).to_pandas()
        ascii_spellings = normalize_digits(spellings)
        is_grouped = has_thousands_separators(self.cells[index].drop_null().unique(), self.decimal_mark)
        normalized = normalize_numbers(ascii_spellings, self.decimal_mark, is_grouped)
        if name in self.schema.names and name not in self.schema.categorical and not is_grouped:
            require_unambiguous_numbers(name, ascii_spellings, self.decimal_mark)
        cells = pc.coalesce(normalized.take(pc.index_in(cells, spellings.combine_chunks())), self.cells[index])
        if (floats := cast_to_floats(cells)) is not None:
            return _convert_floats(floats)
        # Among mostly numbers, the normalized cells let the later error show only the cells that are not numbers.
        is_mostly_numeric = (pc.mean(is_plain_number(cells)).as_py() or 0) > 0.5
        return (
            cells if is_mostly_numeric and name not in self.schema.categorical else self._get_labels(index)
        ).to_pandas()


def _is_mostly_text(cells: pa.ChunkedArray) -> bool:
    has_letters = pc.match_substring_regex(cells, r"[^\PLeE]")  # any letter but an exponent's
    return (pc.mean(has_letters).as_py() or 0) >= 0.5


def _convert_floats(floats: pa.ChunkedArray) -> pd.Series:
    numbers = floats.to_numpy()
    is_integer = all(((chunk == np.rint(chunk)) & (np.abs(chunk) < 2**53)).all() for chunk in (numbers[:100], numbers))
    return pd.Series(numbers.astype(np.int64 if is_integer else np.float64), copy=False)


def _convert_ids(name: str, column: RawColumn, cells: pa.ChunkedArray) -> pd.Series:
    """Return the ids as integers if that conversion is lossless, else as text."""
    spellings = pc.run_end_encode(cells.combine_chunks()).values.drop_null()  # a subject's rows are usually adjacent
    rounded = spellings.filter(pc.match_substring_regex(spellings, r"^[1-9][.,][0-9]{1,5}E\+[1-9][0-9]$"))
    if column.is_number_cell is not None:
        numbers = cells.filter(column.is_number_cell).combine_chunks()
        rounded = numbers.filter(pc.greater_equal(numbers.cast(pa.float64()), float(_MAX_EXACT_WORKSHEET_INTEGER)))
    if len(rounded):
        examples = format_values(rounded.unique()[:4].to_pylist(), 3)
        raise DataError(
            f"Column {name!r} has ids that a spreadsheet has rounded ({examples}), "
            "so different subjects may share one. Export the ids again, stored as text."
        )
    for suffix in ("", "[.,]0"):
        if pc.all(pc.match_substring_regex(spellings, f"^(?:0|-?[1-9][0-9]{{0,17}}){suffix}$"), min_count=0).as_py():
            integers = (pc.utf8_slice_codeunits(cells, 0, -2) if suffix else cells).cast(pa.int64())
            return integers.to_pandas(types_mapper=NULLABLE_TYPES.get)
    return cells.to_pandas().astype("string")


def _convert_to_levels(column: RawColumn, levels: Sequence[str]) -> pd.Series:
    """Return the cells as text, with other notations of a fitted level (``1.0``, ``TRUE``) replaced by that level."""
    cells = replace_with_null(column.cells, [token for token in MISSING_TOKENS if token not in levels])
    if not column.is_marked_text and column.is_number_cell is not None:
        return cells.cast(pa.float64()).to_pandas()  # matched to the levels by value, as in a DataFrame
    known_levels, spellings = set(levels), cells.drop_null().unique()
    labels = []
    for text in spellings.to_pylist():
        integer = re.fullmatch(r"(-?[0-9]{1,18})(?:[.,]0+)?", text)
        notations = (text, str(int(integer[1])) if integer else text.replace(",", "."), _BOOLEANS.get(text.lower()))
        labels.append(next((notation for notation in notations if notation in known_levels), text))
    return pa.chunked_array([labels], pa.string()).take(pc.index_in(cells, spellings)).to_pandas()
