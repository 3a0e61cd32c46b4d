"""The container of a saved model: a ZIP file of JSON documents and NumPy arrays, with a checksum for each."""

import hashlib
import io
import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pyrojlcm.common.atomic_files import write_atomically
from pyrojlcm.errors import DataError
from pyrojlcm.serialization.migration import migrate_members
from pyrojlcm.serialization.size_limits import SizeLimits

FORMAT, VERSION = "pyrojlcm model", 2
MANIFEST = "manifest.json"
# By file name: an array for each ".npy", and plain data for each ".json".
type Members = dict[str, Any]


def write_archive(path: str | os.PathLike, members: Mapping[str, Any]) -> None:
    """Write the members atomically. The same members always produce the same bytes."""
    contents = {name: _encode_member(name, member) for name, member in members.items()}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    contents = {
        MANIFEST: _encode_member(MANIFEST, {"format": FORMAT, "version": VERSION, "sha256": checksums})
    } | contents
    with write_atomically(path) as temporary_path:
        with zipfile.ZipFile(temporary_path, "w") as archive:
            for name, content in contents.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o644 << 16
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
        # Never write a file that could not be loaded.
        limits = SizeLimits(temporary_path.stat().st_size, "Save fewer draws or columns, or set include_data=False.")
        limits.check_unpacked_sizes({name: len(content) for name, content in contents.items()})
        for name in filter(lambda name: not name.endswith(".npy"), contents):
            limits.check_json(name, contents[name])
        limits.check_members(members)


def read_archive(path: Path) -> Members:
    """Read the members, after checking the format's version, the unpacked size and every checksum."""
    if not path.is_file():
        raise DataError(f"There is no file {str(path)!r}. Check the path.")
    with path.open("rb") as file, translate_read_errors(path), zipfile.ZipFile(file) as archive:
        limits = SizeLimits(path.stat().st_size, "It was not read: save the model again.")
        limits.check_unpacked_sizes({entry.filename: entry.file_size for entry in archive.infolist()})
        manifest = _decode_member(MANIFEST, _read_member(archive, MANIFEST), limits)
        if manifest["format"] != FORMAT or manifest["version"] < 1:
            raise ValueError("its manifest names another format")
        if manifest["version"] > VERSION:
            raise DataError(
                f"It has format {manifest['version']}, from a newer pyrojlcm; this one reads up to {VERSION}. "
                "Upgrade with pip install --upgrade pyrojlcm."
            )
        if sorted(archive.namelist()) != sorted([MANIFEST, *manifest["sha256"]]):
            raise ValueError("members were added or removed")
        members = {}
        for name, checksum in manifest["sha256"].items():
            if hashlib.sha256(content := _read_member(archive, name)).hexdigest() != checksum:
                raise ValueError(f"{name} was altered")
            members[name] = _decode_member(name, content, limits)
        limits.check_members(members)
        migrate_members(members, manifest["version"])
        return members


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception that a file's contents cause into a DataError that names the file."""
    try:
        yield
    except DataError as error:
        raise DataError(f"Cannot load {path.name!r}. {error}") from error
    except Exception as error:  # zipfile, zlib, NumPy, torch and pandas each raise their own types
        reason = str(error) if isinstance(error, ValueError | zipfile.BadZipFile) else repr(error)
        raise DataError(
            f"Cannot load {path.name!r}: it is truncated, altered or not a saved model ({reason[:200]}). "
            "Copy it again, or save the model again."
        ) from error


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    # A member's declared size may be false, and zipfile enforces it only for these two compression methods.
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} has an unknown compression")
    with archive.open(entry) as member:
        return member.read(entry.file_size)


def _encode_member(name: str, member: Any) -> bytes:
    if not name.endswith(".npy"):
        return json.dumps(member, indent=1, default=lambda number: number.tolist()).encode()
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, member, allow_pickle=False)
    return buffer.getvalue()


def _decode_member(name: str, content: bytes, limits: SizeLimits) -> Any:
    if not name.endswith(".npy"):
        limits.check_json(name, content)
        return json.loads(content)
    # NumPy allocates what the header declares before it reads any data.
    buffer = io.BytesIO(content)
    if np.lib.format.read_magic(buffer) != (1, 0):
        raise ValueError(f"{name} has an unknown array format")
    shape, _, dtype = np.lib.format.read_array_header_1_0(buffer)
    if dtype.kind not in "biufcmM":
        raise ValueError(f"{name} does not hold numbers")
    if math.prod(shape) * dtype.itemsize != len(content) - buffer.tell() or max(shape, default=0) > len(content):
        raise ValueError(f"{name} does not have the shape in its header")
    return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
