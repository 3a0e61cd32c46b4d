"""The package's error and warnings, whose messages are safe to print on a terminal."""

import re

# C0 and C1 controls apart from tab and newline, Unicode line separators, bidirectional overrides, and surrogates.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    r"""Replace each character that a terminal would act on with its Python escape, such as ``\x1b``."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class _EscapedMessage(Exception):
    """Messages quote column names, levels and ids, which come from the user's files."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(escape_control_characters(arg) if isinstance(arg, str) else arg for arg in args))


class DataError(_EscapedMessage, ValueError):
    """The data, a formula or an option cannot be used; the message says what to change."""


class DataWarning(_EscapedMessage, UserWarning):
    """Some data were excluded, or a result extrapolates beyond the data."""


class ConvergenceWarning(_EscapedMessage, UserWarning):
    """A fit did not converge, or has a class or parameter that should not be trusted."""
