"""Read the cells of the worksheet that holds the data."""

import datetime
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pyrojlcm.common.limits import require_at_most
from pyrojlcm.common.messages import format_values
from pyrojlcm.data.columns import format_level
from pyrojlcm.data.compression import require_archive_within_limits
from pyrojlcm.data.raw_table import MISSING_TOKENS, RawColumn
from pyrojlcm.data.read_options import ReadOptions
from pyrojlcm.data.schema import MAX_HEADER_SEARCH_ROWS, HeaderMatch, Schema
from pyrojlcm.errors import DataError

MAX_WORKSHEET_CELLS = 10**8
_MAX_WORKSHEET_ROWS = 2**20  # Excel's limit
_DATE_TYPES = (datetime.date, datetime.time, datetime.timedelta)


def read_workbook(path: Path, schema: Schema, options: ReadOptions) -> list[RawColumn]:
    """Read the columns that have a heading."""
    import openpyxl

    with path.open("rb") as file:
        require_archive_within_limits(zipfile.ZipFile(file), path)
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as workbook:
            sheet = _select_sheet(workbook.worksheets, schema, options, path.name)
            rows = islice(_iterate_rows(sheet), _find_header(sheet, schema, options.header).row_index, None)
            headings = {index: format_level(cell) for index, cell in enumerate(next(rows, ())) if cell is not None}
            records, cell_count = [], 0
            for row in filter(None, rows):
                cell_count += max(len(row), len(headings))
                require_at_most(cell_count, MAX_WORKSHEET_CELLS, f"cells in {path.name!r}", "Save it as CSV.")
                records.append([row[index] if index < len(row) else None for index in headings])
    names = schema.match_headings(list(headings.values()))
    return [
        _build_column(heading, [record[index] for record in records], schema.fitted_levels.get(name, ()))
        for index, (heading, name) in enumerate(zip(headings.values(), names, strict=True))
    ]


def _iterate_rows(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # some writers declare a range smaller than the data
    for row_count, row in enumerate(sheet.iter_rows(values_only=True), 1):
        require_at_most(row_count, _MAX_WORKSHEET_ROWS, f"rows in sheet {sheet.title!r}", "Save it as CSV.")
        yield row


def _find_header(sheet: Any, schema: Schema, header: int | None) -> HeaderMatch:
    start = header or 0
    rows = [
        [format_level(cell) for cell in row if cell is not None]
        for row in islice(_iterate_rows(sheet), start, start + MAX_HEADER_SEARCH_ROWS)
    ]
    first_index = next((index for index, row in enumerate(rows) if row), 0)
    match = schema.find_header(rows[first_index : None if header is None else first_index + 1])
    return HeaderMatch(start + first_index + match.row_index, match.name_count)


def _select_sheet(sheets: list[Any], schema: Schema, options: ReadOptions, file_name: str) -> Any:
    """Return the requested sheet; else the first if it has a header; else the one with the most expected names."""
    titles = [sheet.title for sheet in sheets]
    if options.sheet in titles:
        return sheets[titles.index(options.sheet)]
    if isinstance(options.sheet, int) and -len(sheets) <= options.sheet < len(sheets):
        return sheets[options.sheet]
    if options.sheet is not None:
        raise DataError(f"{file_name!r} has no sheet {options.sheet!r}. Its sheets are {format_values(titles, 20)}.")
    sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    if len(sheets) == 1 or _find_header(sheets[0], schema, options.header).name_count > 1:
        return sheets[0]
    name_counts = [_find_header(sheet, schema, options.header).name_count for sheet in sheets]
    candidates = [sheet for sheet, count in zip(sheets, name_counts, strict=True) if count == max(name_counts)]
    if len(candidates) > 1 and candidates[0] is not sheets[0]:
        raise DataError(
            f"Several sheets of {file_name!r} have the model's columns: "
            f"{format_values(sheet.title for sheet in candidates)}. To choose one, give 'sheet' in read_options."
        )
    return candidates[0]


def _build_column(heading: str, cells: list[Any], fitted_levels: Sequence[str]) -> RawColumn:
    missing_tokens = set(MISSING_TOKENS).difference(fitted_levels)
    texts = [None if cell is None or (text := format_level(cell)) in missing_tokens else text for cell in cells]
    cell_types = {type(cell) for cell, text in zip(cells, texts, strict=True) if text is not None}
    return RawColumn(
        heading,
        pa.chunked_array([texts], pa.string()),
        is_marked_text=str in cell_types,
        is_number_cell=np.array([isinstance(cell, int | float) for cell in cells], dtype=bool),
        is_date=bool(cell_types) and all(issubclass(cell_type, _DATE_TYPES) for cell_type in cell_types),
    )
