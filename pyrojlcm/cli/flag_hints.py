"""The library's messages name Python arguments; on the command line they name the flags."""

import ast
import re
import shlex
from typing import Any

from pyrojlcm.models.option_declarations import FIT_OPTIONS

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_CONTAINER_ITEMS = rf"(?:{_STRING}|[-+\w\s.,:\[\]])*"
_LITERAL = rf"{_STRING}|True|None|\[(?:{_STRING}|[-+\w\s.,])*\]|\{{{_CONTAINER_ITEMS}\}}"
_ARGUMENT_NAMES = "|".join(
    [
        "subject|time|longitudinal|mixture|random|survival|causes|membership|profile|known_class|read_options",
        "missing_values|allow_extreme|criterion|include_data|given|allow_implausible",
        # The options of fit whose flag takes the value as it is written in Python.
        *(
            name
            for name, option in FIT_OPTIONS.items()
            if option.type.flag_type in (str, bool) and not option.type.parse_flag
        ),
    ]
)
# A literal value, or none, as in "see causes=."
_ARGUMENT = re.compile(rf"(?<![\w'\"-])({_ARGUMENT_NAMES})=(?:({_LITERAL})|(?=[).,; ]|$))")
_PHRASE_REPLACEMENTS = (
    (r"'(header|sheet|sep|decimal|encoding)' in read_options", r"--\1"),
    (r"give '(sep|sheet)'", r"give --\1"),
    (r"`excluded` lists", "excluded.csv lists"),
)


def replace_arguments_with_flags(message: str) -> str:
    """Rewrite ``allow_extreme=['y']`` as ``--allow-extreme y``, and so on, with values quoted for a shell."""
    for pattern, replacement in _PHRASE_REPLACEMENTS:
        message = re.sub(pattern, replacement, message)
    return _ARGUMENT.sub(_format_match, message)


def _format_match(match: re.Match) -> str:
    try:
        return " ".join(_format_flags(match[1], ast.literal_eval(match[2] or "True"))) or match[0]
    except ValueError, SyntaxError, TypeError:  # not a literal, or no flag has that form
        return match[0]


def _format_flags(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    match value:
        case True:
            return [flag]
        case list():
            return [text for item in value for text in _format_flags(name, item)]
        case dict() if name == "read_options":
            return [f"--{option} {item!r}" for option, item in value.items()]  # quoted, so that ',' is legible
        case dict() if name == "causes":
            return _format_flags(name, [f"{status}={cause}" for status, cause in value.items()])
        case dict() if name == "missing_values":
            return _format_flags(name, [f"{column}={code}" for column, codes in value.items() for code in codes])
        case dict():
            raise ValueError(f"{name} has no flag for a table")
    return [f"{flag} {shlex.quote('none' if value is None else str(value))}"]
