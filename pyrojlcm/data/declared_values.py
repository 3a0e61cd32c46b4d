"""The arguments that declare values missing (``missing_values``) or genuine (``allow_extreme``)."""

import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pyrojlcm.common.limits import require_at_most
from pyrojlcm.data.columns import MISSING_TEXT, format_level
from pyrojlcm.errors import DataError

MAX_MISSING_CODES = 100  # per column


def parse_missing_values(missing_values: Any) -> dict[str, list]:
    """Return the missing-value codes by column, as JSON."""
    if missing_values is None:
        return {}
    if not isinstance(missing_values, Mapping) or not all(isinstance(name, str) for name in missing_values):
        raise DataError(
            f"missing_values must map column names to codes, such as {{'y': [999, -99]}}, got {missing_values!r}."
        )
    parsed = {}
    for name, codes in missing_values.items():
        code_list = list(codes) if pd.api.types.is_list_like(codes) else [codes]
        require_at_most(len(code_list), MAX_MISSING_CODES, f"codes in missing_values[{name!r}]")
        parsed[name] = [_parse_code(code, name) for code in code_list]
    return parsed


def parse_allow_extreme(allow_extreme: Any) -> list[str]:
    """Return the columns whose extreme values are genuine."""
    if allow_extreme is None:
        return []
    is_list = pd.api.types.is_list_like(allow_extreme) and not isinstance(allow_extreme, Mapping)
    names = list(allow_extreme) if is_list else [allow_extreme]
    if not all(isinstance(name, str) for name in names):
        raise DataError(f"allow_extreme must be a column name or a list of column names, got {allow_extreme!r}.")
    return list(dict.fromkeys(names))


def mask_missing_values(
    table: pd.DataFrame, missing_values: Mapping[str, list], text_columns: Collection[str]
) -> pd.DataFrame:
    """Return ``table`` with the declared codes set to missing, in those of the columns that it has.

    A column that holds only numbers once its text codes are removed becomes numeric, unless it is in ``text_columns``.
    """
    table = table.copy(deep=False)
    for name, codes in missing_values.items():
        if list(table.columns).count(name) == 1:
            table[name] = _mask_codes(table[name], codes, name in text_columns)
    return table


def format_declaration_hint(name: str, codes: list) -> str:
    """Return the hint for values of column ``name`` that may be missing-value codes."""
    return f"If they mean missing, pass missing_values={{{name!r}: [{', '.join(map(format_level, codes))}]}}"


def _parse_code(code: Any, name: str) -> str | int | float:
    code = code.item() if isinstance(code, np.generic) else code
    if isinstance(code, str | int) or (isinstance(code, float) and math.isfinite(code)):
        return code
    raise DataError(f"Each code in missing_values[{name!r}] must be a finite number or text, got {code!r}.")


def _mask_codes(values: pd.Series, codes: list, keep_text: bool) -> pd.Series:
    numeric_codes = _parse_numbers(codes)
    numeric_codes = numeric_codes[np.isfinite(numeric_codes)]
    with np.errstate(over="ignore"):  # a code such as 99.9 may have been stored in single precision
        numeric_codes = np.append(numeric_codes, numeric_codes.astype(np.float32))
    if pd.api.types.is_numeric_dtype(values.dtype):
        return values.mask(np.isin(values.to_numpy(dtype=np.float64, na_value=np.nan), numeric_codes))
    indices, distinct = pd.factorize(values)
    numbers, text_codes = _parse_numbers(distinct), set(map(format_level, codes))
    is_code = np.isin(numbers, numeric_codes) | np.array(
        [format_level(value) in text_codes for value in distinct], dtype=bool
    )
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.remove_categories(list(distinct[is_code]))
    is_blank = np.array([format_level(value) in MISSING_TEXT for value in distinct], dtype=bool)
    is_text = np.isnan(numbers) & ~is_blank
    if not keep_text and is_text.any() and is_code[is_text].all():
        return pd.Series(np.append(np.where(is_code, np.nan, numbers), np.nan)[indices], index=values.index)
    return values.mask(np.append(is_code, False)[indices])


def _parse_numbers(values: Collection) -> np.ndarray:
    """Return each value as a float64, or NaN if it is not a number."""
    parsable = [value if isinstance(value, Real) else format_level(value) for value in values]
    return np.asarray(pd.to_numeric(pd.Series(parsable, dtype=object), errors="coerce"), dtype=np.float64)
