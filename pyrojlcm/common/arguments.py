"""Validation of scalar arguments."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from pyrojlcm.errors import DataError

READ_OPTIONS = ("sep", "decimal", "header", "encoding", "sheet")  # here, so that the CLI need not import pandas


def validate_choice(name: str, value: Any, choices: Sequence) -> Any:
    """Return ``value`` if it is one of ``choices``."""
    if not isinstance(value, str | bool | None) or value not in choices:
        raise DataError(f"{name}={value!r} is not valid. Choose from {', '.join(map(repr, choices))}.")
    return value


def validate_integer(name: str, value: Any, low: int, high: int) -> int:
    """Return ``value`` if it is an integer from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise DataError(f"{name}={value!r} is not valid. Pass a whole number from {low} to {high}.")
    return int(value)


def get_tail_probabilities(level: float) -> tuple[float, float]:
    """Return the lower and upper probability of the central interval with coverage ``level``."""
    if not (isinstance(level, float) and 0 < level < 1):
        raise DataError(f"level={level!r} is not valid. Pass a probability between 0 and 1, such as 0.95.")
    return (1 - level) / 2, (1 + level) / 2


def validate_seed(value: Any) -> int:
    return validate_integer("seed", value, 0, 2**63 - 1)
