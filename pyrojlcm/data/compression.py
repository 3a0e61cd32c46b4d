"""Decompress data files, within limits on their uncompressed size."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from pyrojlcm.common.messages import format_values
from pyrojlcm.errors import DataError

MAX_UNCOMPRESSED_BYTES = 4 * 10**9
MAX_COMPRESSION_RATIO = 200  # tables compress by a factor of 3 to 50
RATIO_EXEMPT_BYTES = 10**8
MAX_CELLS = 5 * 10**8  # of a Parquet or SPSS file, which can encode a constant column in a few bytes
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_CHUNK_BYTES = 2**20


def read_uncompressed(path: Path) -> bytearray:
    """Return the file's content, decompressed if its suffix names a compression format."""
    suffix = path.suffix.lower()
    if suffix not in COMPRESSED_SUFFIXES:
        with path.open("rb") as file:
            content = bytearray(path.stat().st_size)
            del content[file.readinto(content) :]
        return content
    content = bytearray()
    with path.open("rb") as file, _open_zip_entry(file, path) if suffix == ".zip" else _OPENERS[suffix](file) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            content += chunk
            # The ratio is taken over the bytes consumed so far, so that memory stays small until the error.
            require_size_within_limits(path, len(content), file.tell())
    return content


def require_archive_within_limits(archive: zipfile.ZipFile, path: Path) -> None:
    """Check the sizes in a ZIP directory. ``zipfile`` returns no more of an entry than its declared size."""
    entries = archive.infolist()
    require_size_within_limits(path, sum(entry.file_size for entry in entries), path.stat().st_size)
    # For other methods, zipfile decompresses a whole input buffer at once, whatever size is declared.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise DataError(f"{path.name!r} uses a ZIP compression method other than deflate. Extract it first.")


def require_size_within_limits(path: Path, uncompressed_bytes: int, compressed_bytes: int) -> None:
    if uncompressed_bytes > min(MAX_UNCOMPRESSED_BYTES, RATIO_EXEMPT_BYTES + MAX_COMPRESSION_RATIO * compressed_bytes):
        raise DataError(
            f"{path.name!r} is too large when decompressed. The limit is {RATIO_EXEMPT_BYTES // 10**6} MB plus "
            f"{MAX_COMPRESSION_RATIO} times the compressed size, and at most {MAX_UNCOMPRESSED_BYTES // 10**9} GB. "
            "If you trust the file, pass it as an uncompressed CSV file or as a DataFrame."
        )


def _open_zip_entry(file: IO[bytes], path: Path) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    require_archive_within_limits(archive, path)
    names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise DataError(f"{path.name!r} must contain one file, but contains {len(names)} ({format_values(names)}).")
    return archive.open(names[0])
