"""How an option is declared: its type gives its validation, its documented type and the syntax of its flag."""

import inspect
import math
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Real
from typing import Any, Literal

from pyrojlcm.common.arguments import validate_choice, validate_integer
from pyrojlcm.errors import DataError

MAX_KNOTS = 50
type Knots = int | tuple[float, ...] | None


@dataclass(frozen=True)
class OptionType:
    """The values that an option takes.

    Attributes
    ----------
    description
        The type in a numpydoc parameter list.
    validate
        Returns the normalized value for ``(name, value)``, or raises DataError. None leaves that to the option's user.
    flag_type
        The type that the command line reads, or None if only a settings file can express the value.
    parse_flag
        Returns the value for ``(name, text)``, if it is not the text itself.
    """

    description: str
    validate: Callable[[str, Any], Any] | None = None
    flag_type: type | None = str
    metavar: str = "NAME"
    parse_flag: Callable[[str, str], Any] | None = None
    choices: tuple[str | None, ...] = ()


@dataclass(frozen=True)
class Option:
    """An option of ``fit``. With ``per``, it also takes a list with one value for each cause or marker."""

    type: OptionType
    default: Any
    help: str
    per: Literal["cause", "marker"] | None = None

    def validate_value(self, name: str, value: Any) -> Any:
        """Return one normalized value. None is valid if it is the default."""
        if self.type.validate is None or (value is None and self.default is None):
            return value
        return self.type.validate(name, value)


def declare_option(
    option_type: OptionType, help: str, default: Any = None, per: Literal["cause", "marker"] | None = None
) -> Any:
    """Return a dataclass field that declares an option. The default of a choice is its first value."""
    default = option_type.choices[0] if option_type.choices else default
    return field(metadata={"option": Option(option_type, default, help, per)})


def get_options(declarations: type) -> dict[str, Option]:
    """Return the options that a dataclass declares, by name."""
    return {declared.name: declared.metadata["option"] for declared in fields(declarations)}


def build_choice_type(*choices: str | None, objects: str = "") -> OptionType:
    """Return the type of ``choices``. If it also takes the classes named in ``objects``, its user validates it."""
    formatted_choices = ", ".join(map(repr, choices)).replace("'", '"')
    if objects:  # without braces, after which a numpydoc parser ignores the rest
        return OptionType(f"{formatted_choices}, {objects}", choices=choices)
    return OptionType(f"{{{formatted_choices}}}", partial(validate_choice, choices=choices), choices=choices)


def build_integer_type(low: int, high: int) -> OptionType:
    return OptionType("int", partial(validate_integer, low=low, high=high), int, "N")


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1


def is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def parse_numbers(name: str, text: str) -> float | list[float]:
    """Parse one number, or a list of several separated by commas."""
    try:
        numbers = [float(item) for item in text.split(",")]
    except ValueError:
        raise DataError(f"{name} must be a number, or several such as 1,2.5, got {text!r}.") from None
    return numbers[0] if len(numbers) == 1 else numbers


def _parse_knots(name: str, text: str) -> int | list[float]:
    if re.fullmatch("[0-9]{1,9}", text):
        return int(text)
    locations = parse_numbers(name, text)
    return locations if isinstance(locations, list) else [locations]


def _validate_knots(name: str, value: Any) -> Knots:
    if not is_list(value):
        return validate_integer(name, value, 0, MAX_KNOTS)
    if len(value) > MAX_KNOTS or not all(map(is_finite_number, value)):
        raise DataError(f"{name} must be a count, or a list of at most {MAX_KNOTS} numbers, got {value!r}.")
    return tuple(map(float, value))


def _validate_times(name: str, value: Any) -> float | tuple[float, ...]:
    if is_finite_number(value) and value > 0:
        return float(value)
    if is_list(value) and len(value) and all(map(is_finite_number, value)):
        return tuple(sorted(set(map(float, value))))
    raise DataError(f"{name} must be the planned visit times, or their positive spacing, got {value!r}.")


def _validate_mapping(name: str, value: Any) -> Mapping:
    if not isinstance(value, Mapping):
        raise DataError(f"{name} must be a dict, not {type(value).__name__}.")
    return value


BOOLEAN = OptionType("bool", partial(validate_choice, choices=(False, True)), bool, "")
KNOTS = OptionType("int or list of float", _validate_knots, str, "KNOTS", _parse_knots)
TIMES = OptionType("float or list of float", _validate_times, str, "TIMES", parse_numbers)
MAPPING = OptionType("dict", _validate_mapping, None)


def document_options[Function: Callable](options: Mapping[str, Option]) -> Callable[[Function], Function]:
    """Return a decorator that replaces ``{options}`` in a docstring with numpydoc entries for ``options``."""
    lines = []
    for name, option in options.items():
        text = option.help
        if option.per:
            text += f" A list gives one value for each {option.per}."
        if option.default is not None and not option.type.choices:
            text += f" Default: ``{option.default!r}``."
        lines += [f"{name} : {option.type.description}", textwrap.indent(textwrap.fill(text, 112), "    ")]

    def insert_entries(function: Function) -> Function:
        function.__doc__ = inspect.cleandoc(function.__doc__ or "").replace("{options}", "\n".join(lines))
        return function

    return insert_entries
