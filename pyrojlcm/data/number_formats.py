"""Parse numbers written with decimal commas, thousands separators or typographic characters."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from pyrojlcm.common.messages import format_values
from pyrojlcm.data.columns import MINUS_SIGNS
from pyrojlcm.errors import DataError

# Arrow's regular expressions (RE2) run in linear time.
_SIGN = f"[-+{MINUS_SIGNS}]?"
_EXPONENT = f"(?:[eE]{_SIGN}[0-9]+)?"
_GROUP_SPACE = "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}]"
_FULL_WIDTH_CHARACTERS = "\N{FULLWIDTH PLUS SIGN}-\N{FULLWIDTH DIGIT NINE}"
_LEADING_GROUP = "[1-9][0-9]{0,2}"
_OTHER_MARK = {".": ",", ",": "."}


def cast_to_floats(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return the cells as float64 if all are in plain notation, else None."""
    try:
        cells[:100].cast(pa.float64())  # a failing cast still visits every cell
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def infer_decimal_mark(columns: Sequence[pa.ChunkedArray]) -> str | None:
    """Return the mark that some cell can only use as a decimal mark. A point takes precedence over a comma."""
    heads = [cells[:1000] for cells in columns]  # these usually decide
    for mark in ".,":
        for cells in (*heads, *columns):
            cells = cells.filter(pc.match_substring(cells, mark))
            if pc.any(pc.and_not(_match_number(cells, mark), _match_ambiguous(cells, mark))).as_py():
                return mark
    return None


def normalize_digits(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrite full-width numbers in ASCII. Other cells are unchanged, since NFKC would also turn 10² into 102."""
    is_full_width = pc.match_substring_regex(cells, f"^[{_FULL_WIDTH_CHARACTERS}0-9.,+-]+$")
    return pc.if_else(is_full_width, pc.utf8_normalize(cells, "NFKC"), cells)


def has_thousands_separators(cells: pa.Array, decimal_mark: str) -> bool:
    """Return whether a column's other cells show that its ``1,250`` is 1250, or ``1.250`` with a decimal comma."""
    other_mark = _OTHER_MARK[decimal_mark]
    is_ambiguous = _match_ambiguous(cells, other_mark)
    if not pc.any(is_ambiguous).as_py():
        return False
    others = cells.filter(pc.invert(is_ambiguous))
    if not len(others) or not pc.all(_match_number(others, decimal_mark)).as_py():
        return False
    magnitudes = pc.abs(_rewrite_numbers(others, decimal_mark).cast(pa.float64()))
    is_grouped = pc.match_substring(others, other_mark)
    return pc.any(is_grouped).as_py() or pc.mean(pc.greater_equal(magnitudes, 100)).as_py() > 0.5


def normalize_numbers(cells: pa.ChunkedArray, decimal_mark: str, is_grouped: bool) -> pa.ChunkedArray:
    """Rewrite in plain notation the cells that have one numeric reading. Other cells are unchanged.

    ``is_grouped`` means that the column has thousands separators.
    """
    is_number = _match_number(cells, decimal_mark)
    if decimal_mark == ",":  # a cell such as 2.5 has one reading, whatever the file's decimal mark is
        is_point_number = pc.and_not(pc.and_not(_match_number(cells, "."), is_number), _match_ambiguous(cells, "."))
        cells = pc.if_else(is_point_number, _rewrite_numbers(cells, "."), cells)
    if not is_grouped:
        is_number = pc.and_not(is_number, _match_ambiguous(cells, _OTHER_MARK[decimal_mark]))
    return pc.if_else(is_number, _rewrite_numbers(cells, decimal_mark), cells)


def is_plain_number(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, r"^[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$")


def require_unambiguous_numbers(name: str, cells: pa.ChunkedArray, decimal_mark: str) -> None:
    """Reject ``1.250`` beside decimal commas, and ``1,250`` without them: each is either 1.25 or 1250."""
    other_mark = _OTHER_MARK[decimal_mark]
    if len(ambiguous := cells.filter(_match_ambiguous(cells, other_mark))):
        examples = format_values(ambiguous.unique()[:4].to_pylist(), 3)
        raise DataError(
            f"Column {name!r} has {examples}, in which {other_mark!r} has two readings. If it is the decimal mark, "
            f"read the file with read_options={{'decimal': {other_mark!r}}}. If it separates thousands, remove it."
        )


def require_no_thousands_points(name: str, cells: pa.ChunkedArray, floats: pa.ChunkedArray) -> None:
    """Reject ``1.315`` beside ``261``, in a file where no cell shows that the point is the decimal mark."""
    if pc.any(pc.match_substring(cells, ".")).as_py():
        is_hundreds = pc.and_(pc.greater_equal(floats, 100), pc.less(floats, 1000))
        if pc.any(pc.and_not(is_hundreds, pc.match_substring(cells, ".").fill_null(False))).as_py():
            require_unambiguous_numbers(name, cells, ",")


def _match_number(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    grouped = f"{_LEADING_GROUP}(?:(?:[{_OTHER_MARK[mark]}][0-9]{{3}})+|(?:{_GROUP_SPACE}[0-9]{{3}})+)"
    pattern = f"^{_SIGN}(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}$"
    return pc.match_substring_regex(cells, pattern)


def _match_ambiguous(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^{_SIGN}{_LEADING_GROUP}[{mark}][0-9]{{3}}$")


def _rewrite_numbers(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    cells = pc.replace_substring_regex(cells, f"[{_OTHER_MARK[mark]}]|{_GROUP_SPACE}", "")
    return pc.replace_substring_regex(pc.replace_substring(cells, mark, "."), f"[{MINUS_SIGNS}]", "-")
