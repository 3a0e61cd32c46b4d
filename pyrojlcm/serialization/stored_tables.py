"""A table as JSON and plain arrays, keeping its columns' names, types and categories."""

import re
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from pyrojlcm.serialization.archive import Members

_SUPPORTED_DTYPES = re.compile(r"object|str|string|boolean|U?Int(8|16|32|64)|Float(32|64)")


def store_table(name: str, table: pd.DataFrame) -> Members:
    """Return ``name.json``, which describes the columns, and ``name/index.npy`` for each. The index is dropped."""
    members: Members = {f"{name}.json": []}
    for index, (column_name, column) in enumerate(table.items()):
        description, members[f"{name}/{index}.npy"] = _store_column(column)
        members[f"{name}.json"].append({"name": _to_json_scalar(column_name)} | description)
    return members


def restore_table(name: str, members: Members) -> pd.DataFrame:
    """Invert ``store_table``."""
    descriptions = members[f"{name}.json"]
    columns = {
        index: _restore_column(description, members[f"{name}/{index}.npy"])
        for index, description in enumerate(descriptions)
    }
    return pd.DataFrame(columns).set_axis([description["name"] for description in descriptions], axis=1)


def _store_column(column: pd.Series) -> tuple[dict[str, Any], np.ndarray]:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return {}, column.to_numpy()
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = [_to_json_scalar(category) for category in column.cat.categories]
        return {"categories": categories, "ordered": bool(column.cat.ordered)}, column.cat.codes.to_numpy()
    if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
        column = column.map(_to_json_scalar, na_action="ignore")
    codes, values = pd.factorize(column)
    dtype_name = str(column.dtype) if _SUPPORTED_DTYPES.fullmatch(str(column.dtype)) else None
    return {"values": [_to_json_scalar(value) for value in values], "dtype": dtype_name}, codes


def _restore_column(description: dict[str, Any], array: np.ndarray) -> Any:
    if "categories" in description:
        return pd.Categorical.from_codes(array, description["categories"], description["ordered"])
    if "values" not in description:
        return array
    if (dtype := description["dtype"]) is not None and not _SUPPORTED_DTYPES.fullmatch(dtype):
        raise ValueError("a column has an unknown type")
    return pd.Series(description["values"], dtype=dtype).reindex(array).reset_index(drop=True)


def _to_json_scalar(value: Any) -> str | int | float:
    """Return a number or string unchanged, and any other value, such as a date, as a string."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    return value if isinstance(value, str | int | float) else str(value)
