"""Convert a user's column to one of two types: float64 numbers, or categories with text levels."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pyrojlcm.common.messages import format_count, format_values
from pyrojlcm.errors import DataError

type Column = Any  # a float64 ndarray (NaN when missing), or a pandas Categorical of text
MISSING_TEXT = ("", ".")
MINUS_SIGNS = "\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}"
# By default, Arrow converts 64-bit integers beside a null to floats, which merges large ids.
NULLABLE_TYPES = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
_SIGN_NOTATIONS = r"\([\d.,]+\)|\d*[.,]\d+-"  # (0.5) and 0.5-, which may be negative, or annotated
_MAY_BE_NUMBER = re.compile(r"\d|inf", re.IGNORECASE)
_MAX_CODE_COUNT = 12  # more distinct numbers than this, typed as text, are unlikely to be codes for categories


def format_level(value: object) -> str:
    """Return the text that names a level: 1, 1.0 and True are all ``"1"``."""
    if isinstance(value, bool | np.bool_) or (isinstance(value, float | np.floating) and float(value).is_integer()):
        return str(int(value))
    return str(value).strip()


def normalize_dtype(values: pd.Series) -> pd.Series:
    """Replace Arrow and sparse dtypes by pandas' standard ones, and narrow floats by the decimals that they store."""
    if isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    if isinstance(values.dtype, pd.ArrowDtype):
        array = pa.array(values)
        if pa.types.is_string_view(array.type):
            array = array.cast(pa.large_string())
        values = array.to_pandas(types_mapper=NULLABLE_TYPES.get).set_axis(values.index).rename(values.name)
    if isinstance(values.dtype, pd.CategoricalDtype) and values.dtype.categories.dtype == np.float32:
        return values.cat.rename_categories(_widen_floats(values.dtype.categories.to_numpy()))
    if values.dtype.kind == "f" and values.dtype.itemsize < 8:
        narrow = values.to_numpy(dtype=f"f{values.dtype.itemsize}", na_value=np.nan)
        return pd.Series(_widen_floats(narrow), index=values.index, name=values.name, copy=False)
    return values


def _widen_floats(narrow: np.ndarray) -> np.ndarray:
    """Return the float64 of the shortest decimal that rounds to each value: 1.1, not 1.100000023841858."""
    wide = narrow.astype(np.float64)
    pending = np.flatnonzero(np.isfinite(wide) & (wide != np.rint(wide)))
    digit_count = np.finfo(narrow.dtype).precision
    scale = 10.0 ** (digit_count - 1 - np.floor(np.log10(np.abs(wide[pending]))))
    for _ in range(4):  # 9 significant digits identify any float32
        candidates = np.rint(wide[pending] * scale) / scale
        is_exact = candidates.astype(narrow.dtype) == narrow[pending]
        wide[pending[is_exact]] = candidates[is_exact]
        pending, scale = pending[~is_exact], scale[~is_exact] * 10
    return wide


def mask_blank_text(values: pd.Series) -> pd.Series:
    """Replace blank text by missing values."""
    if pd.api.types.is_numeric_dtype(values.dtype):
        return values
    blanks = [value for value in values.unique().tolist() if isinstance(value, str) and not value.strip()]
    return values.mask(values.isin(blanks)) if blanks else values


def match_numbers_to_levels(values: pd.Series, levels: Sequence[str]) -> pd.Series:
    """Replace each number by the only fitted level of that value, such as 1 by ``"01"``, if it is not a level."""
    if values.dtype.kind not in "iuf" or all(len(level) == 1 and level in "0123456789" for level in levels):
        return values
    level_index = pd.Index(levels, dtype=object)
    numbers = pd.Series(_parse_numbers(level_index), index=level_index).dropna().drop_duplicates(keep=False)
    replacements = {number: level for level, number in numbers.items() if format_level(number) != level}
    if not replacements:
        return values
    return values.map({value: replacements.get(value, format_level(value)) for value in values.dropna().unique()})


def is_categorical(column: Column) -> bool:
    return isinstance(column, pd.Categorical)


def convert_to_floats(column: Column) -> np.ndarray:
    """Return numbers unchanged, and categories as their codes; NaN when missing."""
    return np.where(column.codes < 0, np.nan, column.codes) if is_categorical(column) else column


def convert_to_categorical(values: Any) -> pd.Categorical:
    """Return categories in their declared order, else sorted. Blank text is missing."""
    categorical = pd.Categorical(normalize_dtype(values) if isinstance(values, pd.Series) else values)
    labels = [format_level(level) for level in categorical.categories]
    return _remap_codes(categorical.codes, labels, [name for name in dict.fromkeys(labels) if name not in MISSING_TEXT])


def list_used_levels(column: Column) -> list[str]:
    """Return the levels that occur in ``column``, in order."""
    if not is_categorical(column):
        return _factorize_column(column)[1]
    counts = np.bincount(column.codes.astype(np.int64) + 1, minlength=len(column.categories) + 1)
    return column.categories[counts[1:] > 0].tolist()


def recode_levels(column: Column, levels: Sequence[str], name: str) -> pd.Categorical:
    """Return ``column`` coded by ``levels``, and reject any other level."""
    (codes, labels), known = _factorize_column(column), set(levels)
    if is_categorical(column) and labels == list(levels):
        return column
    if not known.issuperset(labels) and (unseen := [level for level in list_used_levels(column) if level not in known]):
        raise DataError(
            f"{name!r} has {format_count(len(unseen), 'level')} that the model was not fitted to: "
            f"{format_values(unseen)}. Recode to one of {format_values(levels, 10)}, or exclude those subjects."
        )
    return _remap_codes(codes, labels, levels)


def _factorize_column(column: Column) -> tuple[np.ndarray, list[str]]:
    """Return the (row,) codes, -1 where missing, and the label of each code."""
    if is_categorical(column):
        return column.codes, column.categories.tolist()
    codes, distinct = pd.factorize(column, sort=True)
    return codes, list(map(format_level, distinct))


def _remap_codes(codes: np.ndarray, labels: Sequence[str], levels: Sequence[str]) -> pd.Categorical:
    index_by_level = {level: index for index, level in enumerate(levels)}
    lookup = np.array([*(index_by_level.get(name, -1) for name in labels), -1], dtype=np.int32)
    return pd.Categorical.from_codes(lookup[codes], categories=pd.Index(levels, dtype=object), validate=False)


def convert_to_numbers(values: pd.Series) -> np.ndarray:
    """Return a column that must be numeric as float64, parsing numbers that are stored as text."""
    values = normalize_dtype(values)
    _require_real_dtype(values)
    if pd.api.types.is_numeric_dtype(values.dtype):
        return values.to_numpy(dtype=np.float64)
    categorical = convert_to_categorical(values)
    numbers = _parse_numbers(categorical.categories)
    if np.isnan(numbers).any():
        raise _build_non_numeric_error(values.name, categorical, "Correct them, or leave those cells empty.")
    return np.append(numbers, np.nan)[categorical.codes]


def convert_to_covariate(values: pd.Series, declared_categorical: bool = False) -> Column:
    """Return numbers or categories, by the column's type. Reject mostly numeric text with a few non-numeric values."""
    values = normalize_dtype(values)
    _require_real_dtype(values)
    declared_categorical |= isinstance(values.dtype, pd.CategoricalDtype)
    inferred_type = pd.api.types.infer_dtype(values, skipna=True)
    if inferred_type in ("floating", "integer", "mixed-integer-float", "boolean", "decimal", "empty"):
        return convert_to_numbers(values)
    categorical = convert_to_categorical(values)
    if declared_categorical or not any(map(_MAY_BE_NUMBER.search, categorical.categories)):
        return categorical
    numbers = _parse_numbers(categorical.categories)
    is_number = ~np.isnan(numbers)
    if is_number.all() and (inferred_type != "string" or categorical.categories.str.contains(".", regex=False).any()):
        if inferred_type == "string":
            _require_distinct_numbers(values.name, categorical.categories, numbers)
        return convert_to_numbers(values)
    if is_number.all():
        if len(is_number) > _MAX_CODE_COUNT:
            raise DataError(
                f"Column {values.name!r} holds numbers as text ({format_values(categorical.categories, 3)}). "
                f"Convert it with pandas.to_numeric, or write C({values.name}) if it is categorical."
            )
        return categorical
    if len(is_number) > _MAX_CODE_COUNT and (unit := _find_common_unit(categorical.categories)):
        raise DataError(
            f"Column {values.name!r} holds numbers with the unit {unit!r} "
            f"({format_values(categorical.categories, 3)}). Remove the unit, or write C({values.name}) if it is "
            "categorical."
        )
    is_numeric_notation = is_number | categorical.categories.str.fullmatch(_SIGN_NOTATIONS)
    if _has_decimal_commas(categorical.categories) or is_numeric_notation.mean() > 0.75:
        raise _build_non_numeric_error(
            values.name, categorical, f"Correct them, or write C({values.name}) if it is categorical."
        )
    return categorical


def _find_common_unit(texts: pd.Index) -> str | None:
    """Return the suffix that follows a number in most ``texts``, such as ``kg`` or ``%``."""
    counts = texts.astype("str").str.extract(r"^-?[\d.,]+\s*([^\d.,\s]\D*)$", expand=False).value_counts()
    return counts.index[0] if len(counts) and counts.iloc[0] > len(texts) / 2 else None


def _require_distinct_numbers(name: object, texts: pd.Index, numbers: np.ndarray) -> None:
    """Reject text such as the codes "250.1" and "250.10", which conversion to numbers would merge."""
    spellings = pd.Series(numbers, index=texts.str.removesuffix(".0"))
    spellings = spellings[~spellings.index.duplicated()]
    if len(colliding := spellings[spellings.duplicated(keep=False)].sort_values(kind="stable").index):
        raise DataError(
            f"Column {name!r} holds text that differs but is equal as numbers ({format_values(colliding, 4)}). "
            f"Write C({name}) if these are codes, or store the column as numbers."
        )


def _parse_numbers(texts: pd.Index) -> np.ndarray:
    """Return each of ``texts`` as a float64, or NaN if it is not a number."""
    texts = texts.astype("str").str.replace(f"[{MINUS_SIGNS}]", "-", regex=True)
    return np.asarray(pd.to_numeric(texts, errors="coerce"), dtype=np.float64)


def _has_decimal_commas(texts: pd.Index) -> bool:
    non_numeric = texts[np.isnan(_parse_numbers(texts))]
    return bool(non_numeric.str.fullmatch(r"[-+]?[\d.]*,\d+([eE][-+]?\d+)?").mean() > 0.5)


def _build_non_numeric_error(name: object, categorical: pd.Categorical, hint: str) -> DataError:
    is_text = np.isnan(_parse_numbers(categorical.categories))
    if _has_decimal_commas(categorical.categories):
        hint = "If the comma is the decimal mark, read the file with read_options={'decimal': ','}."
        hint += " If it separates thousands, remove it."
    if categorical.categories[is_text].str.fullmatch(_SIGN_NOTATIONS).all():
        hint = "If these are negative numbers, write them with a leading minus sign."
    examples = format_values(categorical.categories[is_text])
    rows = format_count(int(np.append(is_text, False)[categorical.codes].sum()), "row")
    return DataError(f"Column {name!r} must hold numbers, but has text in {rows}: {examples}. {hint}")


def _require_real_dtype(values: pd.Series) -> None:
    if values.dtype.kind in "mM" or (values.dtype == object and pd.api.types.infer_dtype(values).startswith("date")):
        raise DataError(
            f"Column {values.name!r} holds dates or durations. Convert it to a number, such as years since entry."
        )
    if values.dtype.kind == "c":
        raise DataError(f"Column {values.name!r} holds complex numbers. Convert it to real numbers.")
