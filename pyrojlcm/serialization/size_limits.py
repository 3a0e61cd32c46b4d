"""Limits that keep the time and memory of loading proportional to a saved model's size on disk."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyrojlcm.common.limits import MAX_SAVED_BYTES, MAX_SAVED_JSON_BYTES, require_at_most
from pyrojlcm.common.option_types import MAX_KNOTS

TABLE_NAMES = ("rows", "excluded")
# Per byte on disk. A smaller file gets the allowance of one of MIN_FILE_SIZE bytes.
MIN_FILE_SIZE = 200_000
MAX_UNPACKED_BYTES_PER_BYTE = 250  # above what deflate achieves on a constant column, at the level that save uses
MAX_ITEMS_PER_BYTE = 4  # JSON values, or rows of a table
MAX_TEXT_PER_BYTE = 1000  # characters, once each text value is repeated in its rows
# For model.json, whose size does not depend on the cohort's.
MAX_DESCRIPTION_VALUES = 10**6
MAX_TEXT_LENGTH = 20_000
MAX_CONTAINER_LENGTH = 5_000
_MAX_LENGTH_BY_KEY = {"knots": MAX_KNOTS + 2, "constraints": 100, "hidden": 100, "schedule": 100_000}


class SizeLimits:
    """The checks for a file of ``file_size`` bytes. Each raises a DataError that ends with ``hint``."""

    def __init__(self, file_size: int, hint: str) -> None:
        self._file_size, self._hint = max(file_size, MIN_FILE_SIZE), hint
        self._json_value_count = 0

    def check_unpacked_sizes(self, sizes: Mapping[str, int]) -> None:
        """Check the members' sizes in bytes, before any is unpacked."""
        max_bytes = min(MAX_SAVED_BYTES, MAX_UNPACKED_BYTES_PER_BYTE * self._file_size)
        self._require_at_most(sum(sizes.values()), max_bytes, "unpacked bytes")
        json_bytes = sum(size for name, size in sizes.items() if not name.endswith(".npy"))
        self._require_at_most(json_bytes, MAX_SAVED_JSON_BYTES, "unpacked bytes of JSON")

    def check_json(self, name: str, content: bytes) -> None:
        """Bound the number of values before parsing, since three bytes of JSON can become 80 bytes of objects."""
        value_count = sum(map(content.count, (b",", b"[", b"{")))
        self._json_value_count += value_count
        self._require_at_most(self._json_value_count, MAX_ITEMS_PER_BYTE * self._file_size, "JSON values")
        if name.removesuffix(".json") not in TABLE_NAMES:
            self._require_at_most(value_count, MAX_DESCRIPTION_VALUES, f"values of {name}")

    def check_members(self, members: Mapping[str, Any]) -> None:
        """Check what the parsed members would expand to, before a model or a table is built from them."""
        self._check_description("model.json", members["model.json"])
        text_length = 0
        for table in TABLE_NAMES:
            for index, description in enumerate(members.get(f"{table}.json", ())):
                column = members[f"{table}/{index}.npy"]
                # pandas would pad shorter columns to the longest one.
                if column.ndim != 1 or column.shape != members[f"{table}/0.npy"].shape:
                    raise ValueError(f"the columns of {table} differ in shape")
                self._require_at_most(len(column), MAX_ITEMS_PER_BYTE * self._file_size, "rows")
                for values in filter(None, map(description.get, ("values", "categories"))):
                    lengths = np.fromiter((len(str(value)) for value in values), np.int64, len(values))
                    text_length += int(lengths[column[column >= 0]].sum())
        self._require_at_most(text_length, MAX_TEXT_PER_BYTE * self._file_size, "characters of text")

    def _check_description(self, key: str, value: Any) -> None:
        if isinstance(value, str):
            self._require_at_most(len(value), MAX_TEXT_LENGTH, f"characters in {key[:50]!r}")
        elif isinstance(value, dict):
            self._require_at_most(len(value), MAX_CONTAINER_LENGTH, f"entries of {key[:50]!r}")
            for child_key, child in value.items():
                self._check_description(key, child_key)
                self._check_description(str(child_key), child)
        elif isinstance(value, list | tuple):
            max_length = _MAX_LENGTH_BY_KEY.get(key, MAX_CONTAINER_LENGTH)
            self._require_at_most(len(value), max_length, f"entries of {key[:50]!r}")
            for child in value:
                self._check_description(key, child)

    def _require_at_most(self, count: int, limit: int, quantity: str) -> None:
        require_at_most(count, limit, f"{quantity} in a saved model", self._hint)
