"""Options from a TOML file and from flags, normalized to plain data under their Python names."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from pyrojlcm.common.arguments import READ_OPTIONS, validate_integer
from pyrojlcm.common.limits import MAX_CLASSES
from pyrojlcm.common.messages import format_suggestion
from pyrojlcm.common.option_types import KNOTS, parse_numbers
from pyrojlcm.errors import DataError
from pyrojlcm.models.option_declarations import FIT_OPTIONS

type Settings = dict[str, Any]

PATH_NAMES = ("visits", "subjects", "init")
DATA_NAMES = (
    *("subject", "time", "longitudinal", "mixture", "random", "survival", "causes", "membership", "profile"),
    *("known_class", "read_options", "missing_values", "allow_extreme"),
)
FIT_NAMES = tuple(FIT_OPTIONS)
CHECK_NAMES = ("allow_implausible",)
PREDICTION_NAMES = ("landmark", "horizon", "given", *CHECK_NAMES)
SETTING_NAMES = (
    "visits",
    "subjects",
    *DATA_NAMES,
    "G",
    "criterion",
    "n_jobs",
    *FIT_NAMES,
    "include_data",
    *PREDICTION_NAMES,
)
# TOML and flags have no None, so these take the word "none".
_NULLABLE_NAMES = (
    *("longitudinal", "mixture", "random", "survival", "membership", "profile"),
    *(name for name, option in FIT_OPTIONS.items() if option.default is None),
)
_TYPE_BY_NAME: dict[str, type] = {
    **dict.fromkeys(PATH_NAMES, str),
    **dict.fromkeys(("read_options", "missing_values"), dict),
    **dict.fromkeys(("include_data", "progress", *CHECK_NAMES), bool),
}
_MAX_SETTINGS_BYTES = 10**6


def merge_settings(file: Path | None, flags: Mapping[str, Any]) -> Settings:
    """Merge a settings file with the flags that were given, which take precedence."""
    settings = _read_settings_file(file) if file else {}
    settings |= {name: _parse_flag(name, value) for name, value in flags.items() if name not in READ_OPTIONS}
    if read_options := {name: flags[name] for name in READ_OPTIONS if name in flags}:
        settings["read_options"] = settings.get("read_options", {}) | read_options
    return {name: _parse_none(value) if name in _NULLABLE_NAMES else value for name, value in settings.items()}


def select_settings(settings: Settings, names: tuple[str, ...]) -> Settings:
    return {name: settings[name] for name in names if name in settings}


def parse_class_counts(value: Any) -> list[int]:
    """Parse G: a number, a list, or text such as ``1-4`` or ``2,4``."""
    if value is None or value == []:
        raise DataError("The number of classes is required, as in -G 3, or several to choose from, as in -G 1-4.")
    if not isinstance(value, str):
        return sorted(
            {validate_integer("G", G, 1, MAX_CLASSES) for G in (value if isinstance(value, list) else [value])}
        )
    counts: set[int] = set()
    for item in value.split(","):
        bounds_match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:(?:-|:|\.\.)\s*([0-9]{1,9})\s*)?", item)
        if bounds_match is None or int(bounds_match[1]) > int(bounds_match[2] or bounds_match[1]):
            raise DataError(f"G must be a number, a range such as 1-4, or a list such as 2,4, got {value!r}.")
        first, last = (
            validate_integer("G", int(bound), 1, MAX_CLASSES)
            for bound in (bounds_match[1], bounds_match[2] or bounds_match[1])
        )
        counts.update(range(first, last + 1))
    return sorted(counts)


def format_toml(settings: Settings) -> str:
    """Format settings so that ``merge_settings`` reads them back."""
    return tomli_w.dumps(_convert_to_toml_types(select_settings(settings, SETTING_NAMES)))


def _convert_to_toml_types(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _convert_to_toml_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_toml_types(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return "none" if value is None else value


def _read_settings_file(file: Path) -> Settings:
    if not file.is_file():
        raise DataError(f"There is no settings file {str(file)!r}. Check the path.")
    if file.stat().st_size > _MAX_SETTINGS_BYTES:
        raise DataError(f"{file.name!r} is too large to be a settings file. Pass a data file without --settings.")
    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"Cannot read {file.name!r} as TOML in UTF-8: {error}. Put text in straight quotes, and a path with "
            "backslashes in single ones."
        ) from error
    for name, value in settings.items():
        if name not in SETTING_NAMES:
            hint = (
                " It belongs under [read_options]." if name in READ_OPTIONS else format_suggestion(name, SETTING_NAMES)
            )
            if isinstance(value, dict) and set(value) <= set(SETTING_NAMES):
                hint = f" Remove the line [{name}]: options go at the top level."
            raise DataError(f"{name!r} in {file.name!r} is not an option.{hint}")
        if name in ("causes", "read_options", "priors", "gate") and isinstance(value, dict):
            _reject_nested_options(file, name, value)
        if not isinstance(value, _TYPE_BY_NAME.get(name, object)):
            expected = {str: "a path in quotes", dict: "a table", bool: "true or false"}[_TYPE_BY_NAME[name]]
            raise DataError(f"{name} in {file.name!r} must be {expected}, not {value!r}.")
    return settings | {
        name: file.parent / Path(path).expanduser() for name, path in select_settings(settings, PATH_NAMES).items()
    }


def _reject_nested_options(file: Path, table_name: str, entries: dict) -> None:
    """In TOML, every line below a ``[table]`` heading belongs to that table."""
    if nested_names := [name for name in entries if name in SETTING_NAMES]:
        raise DataError(f"{nested_names[0]!r} in {file.name!r} is nested in [{table_name}]. Move it above that line.")


def _parse_flag(name: str, value: Any) -> Any:
    if name == "causes":
        pairs = [text.partition("=") for text in value]
        if not all(status.strip() and cause.strip() for status, _, cause in pairs):
            raise DataError(
                f"--causes must be VALUE=NAME, as in --causes 1=transplant --causes 2=death, got {value!r}."
            )
        return {status.strip(): cause.strip() for status, _, cause in pairs}
    if name == "missing_values":
        return _parse_missing_values(value)
    option = FIT_OPTIONS.get(name)
    if isinstance(value, list):
        values = [_parse_flag(name, entry) for entry in value]
        if option and option.type is KNOTS and len(values) > 1 and all(isinstance(entry, int) for entry in values):
            raise DataError(f"Several counts in {name} are ambiguous. Pass one count, or locations such as 2.0,5.5.")
        return values[0] if len(values) == 1 else values
    if option and option.type.parse_flag and value.lower() != "none":
        return option.type.parse_flag(name, value)
    return parse_numbers(name, value) if name in ("landmark", "horizon") else value


def _parse_missing_values(entries: list[str]) -> dict[str, list[str | float]]:
    """Group ``COLUMN=VALUE`` entries by column. A value that is a finite number is read as one."""
    codes: dict[str, list[str | float]] = {}
    for entry in entries:
        column, _, text = (token.strip() for token in entry.rpartition("="))
        if not (column and text):
            raise DataError(f"--missing-values must be COLUMN=VALUE, as in --missing-values bili=999, got {entry!r}.")
        code: str | float = text
        if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
            code = int(text)
        elif re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
            code = float(text)
        codes.setdefault(column, []).append(code)
    return codes


def _parse_none(value: Any) -> Any:
    if isinstance(value, list):
        return [_parse_none(entry) for entry in value]
    return None if value in ("none", "None") else value
