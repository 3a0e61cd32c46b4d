"""Split delimited text into cells with Arrow's CSV reader, which checks row lengths and distinguishes quoted cells."""

import csv
import re
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from pyrojlcm.common.limits import require_at_most
from pyrojlcm.common.messages import format_count
from pyrojlcm.data.columns import MISSING_TEXT
from pyrojlcm.data.compression import read_uncompressed
from pyrojlcm.data.raw_table import MAX_COLUMNS, MISSING_TOKENS, RawColumn, contains_characters, replace_with_null
from pyrojlcm.data.read_options import ReadOptions
from pyrojlcm.data.schema import MAX_HEADER_SEARCH_ROWS, Schema
from pyrojlcm.errors import DataError

SEPARATORS = (",", ";", "\t", "|", " ")
_UNIT_SEPARATOR = "\x1f"  # replaces a sep of several bytes, which Arrow does not accept
_SAMPLE_BYTES = 2**22
_SAMPLE_LINES = 2 * MAX_HEADER_SEARCH_ROWS
_SAMPLE_ROWS = 50
_BLOCK_BYTES = 2**22  # also the maximum length of a row
_MAX_SKIPPED_ROWS = 10**6  # each one costs a Python call
_LINE_END = re.compile(rb"\r\n?|\n")
_FOOTER_LINE = re.compile(r"```|#|\x1a|\(\d+ rows|[^\W\d_]{2,}:? +[^\W\d_]")


def read_delimited(path: Path, schema: Schema, options: ReadOptions) -> list[RawColumn]:
    """Read a text file's columns. If the subject column is absent, they have headings and no cells."""
    content = read_uncompressed(path)
    if options.encoding or not content.isascii():  # Arrow parses UTF-8
        content = bytearray(content.decode(options.encoding or "utf-8").removeprefix("\ufeff"), "utf-8")
    if not content or content.isspace():
        raise DataError(f"Cannot read {path.name!r}: the file is empty.")
    first_line_index = options.header or 0
    if first_line_index:
        line_end = next(islice(_LINE_END.finditer(content), first_line_index - 1, None), None)
        del content[: line_end.end() if line_end else None]
    sep = options.sep
    if sep and len(sep.encode()) > 1:
        content, sep = content.replace(sep.encode(), _UNIT_SEPARATOR.encode()), _UNIT_SEPARATOR
    lines = _split_sample_lines(content)
    sep, header_index = _find_header(lines, schema, sep, search=options.header is None)
    headings, line_count = _parse_record(lines, header_index, sep)
    require_at_most(len(headings), MAX_COLUMNS, f"columns in {path.name!r}", "Delete the unused ones.")
    if schema.subject not in schema.match_headings(headings):
        return [RawColumn(heading, pa.chunked_array([], pa.string())) for heading in headings]
    body_index = header_index + line_count
    del content[: len("".join(lines[:body_index]).encode())]
    return _read_body(_normalize_body(content, sep), headings, sep, schema, path.name, first_line_index + body_index)


def _split_sample_lines(content: bytearray) -> list[str]:
    """Return the first lines, with their line ends."""
    ends = [match.end() for match in islice(_LINE_END.finditer(content, 0, _SAMPLE_BYTES), _SAMPLE_LINES)]
    if len(ends) < _SAMPLE_LINES and len(content) <= _SAMPLE_BYTES:
        ends.append(len(content))
    return [content[start:end].decode() for start, end in pairwise([0, *ends])]


def _parse_record(lines: list[str], line_index: int, sep: str) -> tuple[list[str], int]:
    """Return the cells of the record that starts at a line, and the number of lines that it spans."""
    record_lines = lines[line_index : line_index + 20]
    reader = csv.reader(
        (line.replace("\t", " ").strip() + "\n" if sep == " " else line for line in record_lines),
        delimiter=sep,
        skipinitialspace=True,
    )
    try:
        return [cell.strip() for cell in next(reader, [])], reader.line_num
    except csv.Error:  # a field past the csv module's size limit, as under the wrong separator
        return [], 1


def _find_header(lines: list[str], schema: Schema, sep: str | None, search: bool) -> tuple[str, int]:
    """Return the separator and the line index that yield the most expected names."""
    first_index = next((index for index, line in enumerate(lines) if line.strip()), 0)
    line_indices = range(first_index, min(len(lines), MAX_HEADER_SEARCH_ROWS) if search else first_index + 1)
    matches = {}
    for candidate in (sep,) if sep else SEPARATORS:
        match = schema.find_header(_parse_record(lines, index, candidate)[0] for index in line_indices)
        matches[candidate] = match
        if match.name_count > 1:  # a better header under another separator could only be close below
            line_indices = line_indices[: match.row_index + 5]
    # Ties go to the separator that yields more cells, but not to a space: headings often contain spaces.
    best = max(
        matches,
        key=lambda candidate: (
            matches[candidate].name_count,
            candidate != " ",
            len(_parse_record(lines, first_index + matches[candidate].row_index, candidate)[0]),
        ),
    )
    return best, first_index + matches[best].row_index


def _normalize_body(body: bytearray, sep: str) -> bytearray:
    """Remove footer lines, and the padding that Arrow would read as cells or as part of a quoted cell."""
    separator = sep.encode()
    if sep == " ":
        body = body.replace(b"\t", b" ")
        while b"  " in body:
            body = body.replace(b"  ", b" ")
        for line_end in (b"\r", b"\n"):
            body = body.replace(b" " + line_end, line_end).replace(line_end + b" ", line_end)
        return body.strip(b" ")
    if b'"' in body and separator + b" " in body[:_SAMPLE_BYTES]:
        body = bytearray(re.sub(b"(" + re.escape(separator) + b') +"', rb'\1"', body))
    for line in reversed(body[-10_000:].splitlines(keepends=True)[1:]):
        if line.strip() and (separator in line or line.count(b'"') % 2 or not _FOOTER_LINE.match(line.decode())):
            break
        del body[-len(line) :]
    return body


def _read_body(
    body: bytearray, headings: list[str], sep: str, schema: Schema, file_name: str, first_line_index: int
) -> list[RawColumn]:
    sample_rows = _mask_quoted_cells(body, sep)
    # The header and the rows may differ in trailing separators, and R writes no heading for its row names.
    named_count = max(index for index, heading in enumerate(headings) if heading) + 1
    row_lengths = Counter(len(row) for row in sample_rows if len(row) >= named_count)
    row_length = max(row_lengths, key=lambda length: (row_lengths[length], length == len(headings)), default=0)
    row_length = row_length or len(headings)
    require_at_most(row_length, MAX_COLUMNS, f"columns in {file_name!r}", "Delete the unused ones.")
    # A fitted level such as NA is a value, unless this file quotes it to distinguish it from a missing value.
    levels = {level for levels in schema.fitted_levels.values() for level in levels}
    null_values = [token for token in MISSING_TOKENS if token not in levels or f'"{token}"'.encode() in body]
    cells = _parse_cells(body, sep, row_length, null_values, file_name, first_line_index)
    is_quoted = [
        any(row[index].startswith('"') for row in sample_rows if len(row) == row_length) for index in range(row_length)
    ]
    if row_length > len(headings):
        is_first_expected = schema.match_headings(headings)[0] in schema.names
        if _has_row_names(cells, len(headings), is_first_expected or is_quoted[0], file_name):
            cells, is_quoted = cells[1:], is_quoted[1:]
    columns = list(map(RawColumn, headings, cells, is_quoted, strict=False))  # unnamed trailing columns are dropped
    _require_no_rows_in_cells(columns, sep)
    return columns


def _mask_quoted_cells(body: bytearray, sep: str) -> list[list[str]]:
    """Split the first non-blank rows, with each non-empty quoted text replaced by one quote character."""
    sample = "".join(_split_sample_lines(body))
    masked = re.sub(r'"[^"]*"', lambda match: '"' if len(match[0]) > 2 else "", sample)
    return [line.split(sep) for line in re.split("[\r\n]", masked) if line.strip(f"{sep} \t")][:_SAMPLE_ROWS]


def _parse_cells(
    body: bytearray, sep: str, row_length: int, null_values: list[str], file_name: str, first_line_index: int
) -> list[pa.ChunkedArray]:
    invalid_rows: list[arrow_csv.InvalidRow] = []
    skipped_count = 0

    def handle_invalid_row(row: arrow_csv.InvalidRow) -> str:
        nonlocal skipped_count
        skipped_count += 1
        if not row.text.strip(f'{sep} \t"') and skipped_count <= _MAX_SKIPPED_ROWS:
            return "skip"
        invalid_rows.append(row)
        return "error"

    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(body or b"\n"),
            # One thread, so that the first invalid row is the one reported.
            arrow_csv.ReadOptions(
                column_names=list(map(str, range(row_length))), use_threads=False, block_size=_BLOCK_BYTES
            ),
            arrow_csv.ParseOptions(delimiter=sep, newlines_in_values=True, invalid_row_handler=handle_invalid_row),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                default_column_type=pa.string(),
                null_values=null_values,
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid:
        if not invalid_rows:
            raise
        row = invalid_rows[0]
        lines = f"\n{body.decode()}\n".replace("\r\n", "\n").replace("\r", "\n")
        first_line = re.split("[\r\n]", row.text)[0]
        line_number = first_line_index + lines.count("\n", 0, lines.find(f"\n{first_line}\n") + 1)
        raise DataError(
            f"Line {line_number} of {file_name!r} has {format_count(row.actual_columns, 'cell')}, but a row must have "
            f"{row_length}: {row.text[:80]!r}. Write a separator for every empty cell, quote text that contains "
            'the separator, and close every quote (").'
        ) from None
    columns = [_strip_cells(cells, null_values) for cells in table.columns]
    return [replace_with_null(cells, MISSING_TEXT) for cells in columns] if b'"' in body else columns


def _strip_cells(cells: pa.ChunkedArray, null_values: list[str]) -> pa.ChunkedArray:
    """Strip whitespace. Missing tokens that Arrow missed because of their padding become null."""
    if contains_characters(cells, " \t\xa0\r\n\u3000"):
        stripped = pc.utf8_trim_whitespace(cells)
        is_padded = pc.not_equal(pc.binary_length(cells), pc.binary_length(stripped))
        if pc.any(is_padded).as_py():
            cells = pc.if_else(pc.and_(is_padded, pc.is_in(stripped, pa.array(null_values))), None, stripped)
    return cells


def _has_row_names(cells: list[pa.ChunkedArray], heading_count: int, is_plausible: bool, file_name: str) -> bool:
    """Decide whether rows longer than the header start with row names or end with separators."""
    has_trailing_separators = all(column.null_count == len(column) for column in cells[heading_count:])
    has_row_names = (
        is_plausible and len(cells) == heading_count + 1 and pc.count_distinct(cells[0]).as_py() == len(cells[0])
    )
    if has_row_names == has_trailing_separators:
        raise DataError(
            f"The rows of {file_name!r} have more cells than its header ({len(cells)} and {heading_count}), so the "
            "headings cannot be assigned to columns. Add the missing headings, or remove the extra cells."
        )
    return has_row_names


def _require_no_rows_in_cells(columns: list[RawColumn], sep: str) -> None:
    """Reject a cell that contains whole rows: the text between two stray quotes is parsed as one cell."""
    for column in columns:
        if not contains_characters(column.cells, "\r\n"):
            continue
        is_multiline = pc.match_substring_regex(column.cells, r"[\r\n]")
        has_rows = pc.and_(is_multiline, pc.greater_equal(pc.count_substring(column.cells, sep), len(columns) - 1))
        if (row_index := pc.index(has_rows, True).as_py()) >= 0:
            raise DataError(
                f'In row {row_index + 1} of column {column.heading!r}, a cell that starts with a quote (") contains '
                f"whole rows: {column.cells[row_index].as_py()[:60]!r}. Close or remove that quote. If it is one "
                "note of several lines, delete the column, or save the table as Excel or Parquet."
            )
