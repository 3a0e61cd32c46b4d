"""Read a table from a file, in the format that its suffix names."""

from collections.abc import Mapping
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from pyrojlcm.common.limits import require_at_most
from pyrojlcm.data.column_types import convert_columns
from pyrojlcm.data.columns import NULLABLE_TYPES
from pyrojlcm.data.compression import COMPRESSED_SUFFIXES, MAX_CELLS, read_uncompressed, require_size_within_limits
from pyrojlcm.data.delimited import read_delimited
from pyrojlcm.data.read_options import ReadOptions, parse_read_options
from pyrojlcm.data.schema import Schema
from pyrojlcm.data.workbooks import read_workbook
from pyrojlcm.errors import DataError

_HEADER_HINT = " If there are lines above the column names, give their number as 'header' in read_options;"
_LAYOUT_HINTS = {
    "text": _HEADER_HINT + " if the columns were split wrongly, give 'sep'.",
    "excel": _HEADER_HINT + " if the table is on another sheet, give 'sheet'.",
}
_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat"), "text"),
    **dict.fromkeys((".xlsx", ".xlsm"), "excel"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".sav", ".zsav"), "spss"),
    ".sas7bdat": "sas",
    ".xpt": "xport",
    ".dta": "stata",
}


def read_file(source: str | PathLike, schema: Schema, read_options: Mapping[str, Any]) -> pd.DataFrame:
    """Read a local file, with its original headings. A format ignores the options that do not apply to it."""
    path, options = Path(source).expanduser(), parse_read_options(read_options)
    if not path.is_file():
        raise DataError(f"There is no file {str(path)!r}. Check the path.")
    if (file_format := _get_format(path)) is None:
        raise DataError(f"Cannot infer the format of {path.name!r}. Save it as one of {', '.join(_FORMATS)}.")
    try:
        table = _read_format(path, file_format, schema, options)
    except DataError, MemoryError:
        raise
    except ImportError as error:
        extra = "spss" if file_format == "xport" else file_format
        raise DataError(f"Reading {path.name!r} needs an extra: pip install 'pyrojlcm[{extra}]'.") from error
    except UnicodeError as error:
        encoding = options.encoding or ("declared" if file_format == "sas" else "UTF-8")
        raise DataError(
            f"{path.name!r} is not in the {encoding} encoding. Specify its encoding, as in "
            "read_options={'encoding': 'cp1252'} or 'utf-16'."
        ) from error
    except Exception as error:  # each reader raises different errors for a corrupt file
        raise DataError(f"Cannot read {path.name!r}: {str(error).strip().rstrip('.')}.") from error
    return table.rename(columns=lambda name: str(name).strip())


def get_layout_hint(source: str | PathLike) -> str:
    """Return the options to try when a file's columns are not the expected ones."""
    return _LAYOUT_HINTS.get(_get_format(Path(source)) or "", "")


def _get_format(path: Path) -> str | None:
    return _FORMATS.get((path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower())


def _read_format(path: Path, file_format: str, schema: Schema, options: ReadOptions) -> pd.DataFrame:
    if file_format in ("text", "excel"):
        read_columns = read_delimited if file_format == "text" else read_workbook
        return convert_columns(read_columns(path, schema, options), schema, options.decimal)
    if file_format == "parquet":
        return _read_parquet(path)
    if file_format in ("spss", "xport"):
        import pyreadstat

        if file_format == "xport":  # pandas' reader converts 0 to 5e-79
            return pyreadstat.read_xport(str(path), encoding=options.encoding)[0]
        metadata = pyreadstat.read_sav(str(path), metadataonly=True)[1]
        _require_cell_count_within_limit(path, (metadata.number_rows or 0) * len(metadata.column_names))
        return pyreadstat.read_sav(str(path), encoding=options.encoding, dates_as_pandas_datetime=True)[0]
    source = BytesIO(read_uncompressed(path)) if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    if file_format == "stata":
        return pd.read_stata(source, convert_categoricals=False)
    return pd.read_sas(source, format="sas7bdat", encoding=options.encoding or "infer")


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet  # not at module level, where it would slow down every import

    with parquet.ParquetFile(path) as file:
        metadata = file.metadata
        _require_cell_count_within_limit(path, metadata.num_rows * metadata.num_columns)
        byte_count = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
        require_size_within_limits(path, byte_count, path.stat().st_size)
        return file.read().to_pandas(types_mapper=NULLABLE_TYPES.get)


def _require_cell_count_within_limit(path: Path, cell_count: int) -> None:
    require_at_most(cell_count, MAX_CELLS, f"cells in {path.name!r}", "Pass the model's columns as a DataFrame.")
