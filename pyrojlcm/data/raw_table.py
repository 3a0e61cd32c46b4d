"""The untyped cells of a text file or a worksheet, and the rows among them that are not data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyrojlcm.data.schema import is_number_text

MAX_COLUMNS = 100_000
# Unlike pandas' list, without "None", which is a treatment or a symptom in clinical data.
MISSING_TOKENS = (
    *("", ".", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null"),
    *("#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"),
)
_SUMMARY_LABEL = re.compile(r"(?:grand )?(?:totals?|sum|mean|average|median|count):?", re.IGNORECASE)
_MAX_FOOTER_ROWS = 20


@dataclass(frozen=True)
class RawColumn:
    """A column's cells as stripped text, null where missing. A missing token that remains was marked as text."""

    heading: str
    cells: pa.ChunkedArray
    is_marked_text: bool = False  # quoted in a text file; stored as text in a worksheet
    is_number_cell: np.ndarray | None = None  # in a worksheet
    is_date: bool = False

    def filter_rows(self, mask: np.ndarray) -> RawColumn:
        is_number_cell = None if self.is_number_cell is None else self.is_number_cell[mask]
        return replace(self, cells=self.cells.filter(mask), is_number_cell=is_number_cell)


def contains_characters(cells: pa.ChunkedArray, characters: str) -> bool:
    """Search the cells' UTF-8 buffers, which is much faster than testing each cell. May give false positives."""
    buffers = (bytes(chunk.buffers()[2] or b"") for chunk in cells.chunks)
    return any(character.encode()[:1] in buffer for buffer in buffers for character in characters)


def replace_with_null(cells: pa.ChunkedArray, tokens: Sequence[str]) -> pa.ChunkedArray:
    is_token = pc.is_in(cells, pa.array(tokens, pa.string()))
    return pc.if_else(is_token, None, cells) if pc.any(is_token).as_py() else cells


def replace_missing_tokens(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replace the tokens that remain in a ``RawColumn``. Each has one of these characters."""
    return replace_with_null(cells, MISSING_TOKENS) if contains_characters(cells, "Nn#") else cells


def drop_non_data_rows(columns: list[RawColumn], subject_index: int) -> list[RawColumn]:
    """Drop blank rows, repeated headers, a row of units below the header, and totals and notes below the data."""
    is_blank = np.ones(len(columns[0].cells), dtype=bool)
    is_header = is_blank.copy()
    for column in (columns[subject_index], *columns):
        if is_blank.any():
            is_blank &= column.cells.is_null().to_numpy()
        if is_header.any() and column.heading:
            is_header &= pc.equal(column.cells, column.heading).fill_null(False).to_numpy()
    is_data = ~(is_blank | is_header)
    row_indices = np.flatnonzero(is_data)
    if len(row_indices) > 1:
        is_data[row_indices[0]] = not _is_units_row(columns, subject_index, row_indices[:2])
        is_data[_find_footer_rows(columns, subject_index, row_indices)] = False
    return columns if is_data.all() else [column.filter_rows(is_data) for column in columns]


def _get_row(columns: list[RawColumn], row_index: int) -> list[str | None]:
    return [column.cells[row_index].as_py() for column in columns]


def _is_units_row(columns: list[RawColumn], subject_index: int, row_indices: np.ndarray) -> bool:
    first_row, second_row = (_get_row(columns, row_index) for row_index in row_indices)
    if any(map(is_number_text, first_row)) or first_row[subject_index] == second_row[subject_index]:
        return False
    # Two words above numbers: one alone may be a data value, such as "<5".
    text_count = sum(
        cell is not None and cell not in MISSING_TOKENS and is_number_text(cell_below)
        for cell, cell_below in zip(first_row, second_row, strict=True)
    )
    return text_count >= (1 if first_row[subject_index] is None else 2)


def _find_footer_rows(columns: list[RawColumn], subject_index: int, row_indices: np.ndarray) -> list[int]:
    footer_rows = []
    first_row = _get_row(columns, row_indices[0])
    for row_index in row_indices[:0:-1][:_MAX_FOOTER_ROWS]:
        row = _get_row(columns, row_index)
        (label_index, label), *other_cells = [(index, cell) for index, cell in enumerate(row) if cell is not None]
        if label_index != subject_index and row[subject_index] is not None:
            break
        is_note = not other_cells and " " in label and " " not in (first_row[label_index] or " ")
        is_unique = pc.sum(pc.equal(columns[label_index].cells, label)).as_py() == 1
        if not (is_unique and (is_note or _SUMMARY_LABEL.fullmatch(label))):
            break
        footer_rows.append(row_index)
    return footer_rows
