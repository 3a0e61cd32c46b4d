"""Validate ``read_options``, which may come from a saved model or a settings file."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from pyrojlcm.common.arguments import READ_OPTIONS, validate_choice, validate_integer
from pyrojlcm.common.messages import format_suggestion, format_values
from pyrojlcm.errors import DataError

MAX_SEPARATOR_LENGTH = 8
_MAX_HEADER_INDEX = 10**6
_SEPARATOR_ALIASES = {r"\t": "\t", r"\|": "|", r"\s+": " ", r"\s": " ", " +": " "}
_NON_FILE_CODECS = ("idna", "punycode")  # these decode in quadratic time


@dataclass(frozen=True)
class ReadOptions:
    """The validated options. None means that the value is inferred from the file."""

    sep: str | None = None
    decimal: str | None = None
    header: int | None = None
    encoding: str | None = None
    sheet: str | int | None = None


def parse_read_options(options: Mapping[str, Any]) -> ReadOptions:
    if unknown := [str(name) for name in options if name not in READ_OPTIONS]:
        hint = format_suggestion(unknown[0], READ_OPTIONS)
        raise DataError(f"read_options takes {format_values(READ_OPTIONS)}, not {unknown[0]!r}.{hint}")
    sep, decimal, header, encoding, sheet = map(options.get, ("sep", "decimal", "header", "encoding", "sheet"))
    if not isinstance(sheet, str | Integral | None):
        raise DataError(f"sheet={sheet!r} is not valid. Pass a sheet's name, or its index from 0.")
    return ReadOptions(
        sep=None if sep in (None, "") else _parse_separator(sep),
        decimal=None if decimal is None else validate_choice("decimal", decimal, (".", ",")),
        header=None if header is None else validate_integer("header", header, 0, _MAX_HEADER_INDEX),
        encoding=None if encoding is None else _parse_encoding(encoding),
        sheet=int(sheet) if isinstance(sheet, Integral) else sheet,
    )


def _parse_separator(sep: Any) -> str:
    if isinstance(sep, str):
        literal = sep.removeprefix(r"\s*").removesuffix(r"\s*")  # cells are stripped of whitespace anyway
        literal = _SEPARATOR_ALIASES.get(literal, literal.strip(" ") or literal[:1])
        is_pattern = len(literal) > 1 and not set(literal).isdisjoint("\\[](){}*+?")
        if 0 < len(literal) <= MAX_SEPARATOR_LENGTH and not is_pattern and set(literal).isdisjoint('"\r\n\0'):
            return literal
    raise DataError(
        f"sep={sep!r:.40} is not valid. Pass the separator as literal text of at most {MAX_SEPARATOR_LENGTH} "
        "characters, not as a regular expression; ' ' means any run of whitespace."
    )


def _parse_encoding(encoding: Any) -> str:
    try:
        if codecs.lookup(encoding).name not in _NON_FILE_CODECS:
            return encoding
    except LookupError, TypeError, ValueError:
        pass
    raise DataError(f"encoding={encoding!r:.40} is not valid. Pass a text encoding, such as 'cp1252' or 'utf-16'.")
