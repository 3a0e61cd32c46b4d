"""Reject one category that is typed in several ways."""

import re
import unicodedata
from collections.abc import Callable

from pyrojlcm.data.columns import is_categorical, list_used_levels
from pyrojlcm.data.rows import Rows
from pyrojlcm.errors import DataError

_GENOTYPE = re.compile(r"(?:([a-z])[/|]?\1)+")  # AA, Aa and aa differ by case alone
_MAX_CODE_LENGTH = 2


def require_one_spelling(rows: Rows, name: str, are_distinct: Callable[[list[str]], bool]) -> None:
    """Reject levels of column ``name`` such as ``dead`` and ``Dead``, unless ``are_distinct`` accepts them."""
    column = rows.columns[name]
    if not is_categorical(column):
        return
    spellings: dict[str, list[str]] = {}
    for level in list_used_levels(column):
        spellings.setdefault(normalize_spelling(level), []).append(level)
    for levels in spellings.values():
        if len(levels) > 1 and not are_distinct(levels):
            rarest = min(levels, key=lambda level: (column == level).sum())
            # Levels that print alike are shown with escapes.
            format_text = repr if all(unicodedata.is_normalized("NFKC", level) for level in levels) else ascii
            raise DataError(
                f"Column {name!r} has the values {' and '.join(map(format_text, levels))}, which differ only in case, "
                f"spacing or punctuation; {format_text(rarest)} occurs for {rows.format_subjects(column == rarest)}. "
                "Use one spelling for each category, or clearly different names if they are different categories."
            )


def require_matching_literals(name: str, levels: list[str], literals: set[str], argument: str) -> None:
    """Reject a literal of ``argument`` that is not a level of column ``name``, but another spelling of one."""
    by_spelling = {normalize_spelling(level): level for level in levels if level not in literals}
    for literal in sorted(literals - set(levels)):
        if level := by_spelling.get(normalize_spelling(literal)):
            raise DataError(
                f"The model names the value {literal!r}, but column {name!r} spells it {level!r}. Use that spelling "
                f"in {argument}."
            )


def are_case_sensitive_codes(levels: list[str], is_declared: bool) -> bool:
    """Return whether ``levels`` are genotypes, or short codes in a column that is declared categorical."""
    if len({level.casefold() for level in levels}) > 1:
        return False
    return is_genotype(levels[0]) or (is_declared and len(levels[0]) <= _MAX_CODE_LENGTH)


def is_genotype(level: str) -> bool:
    return bool(_GENOTYPE.fullmatch(level.casefold()))


def normalize_spelling(level: str) -> str:
    """Return ``level`` without case, spaces, invisible characters, a final period, or hyphens between letters."""
    text = "".join(filter(str.isprintable, "".join(unicodedata.normalize("NFKC", level).casefold().split())))
    return re.sub(r"(?<=[^\W\d_])[-_](?=[^\W\d_])", "", text).rstrip(".")
