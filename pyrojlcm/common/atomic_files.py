"""Atomic file output that keeps a replaced file's permissions, and leaves no temporary file after a kill."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")


class StagedFile:
    """The future contents of ``target``, in a temporary file in ``directory``, on the same file system.

    Where the system supports it (Linux, ``O_TMPFILE``) the file has no name before ``commit``, so the kernel discards
    it even after SIGKILL. Elsewhere it is named ``pyrojlcm-*.partial``. Errors name ``display_path``.
    """

    def __init__(self, target: Path, directory: Path, display_path: str | os.PathLike) -> None:
        self._target, self._display_path = target, display_path
        self._partial_path = directory / f"pyrojlcm-{secrets.token_hex(8)}.partial"
        mode = 0o600 if target.exists() else 0o666  # a new file gets the umask's default
        descriptor = _open_unnamed_file(directory, mode)
        self.path = self._partial_path if descriptor is None else _DESCRIPTOR_DIRECTORY / str(descriptor)
        if descriptor is None:
            with self.translate_errors():
                os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
        self._descriptor = descriptor

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Replace the temporary path in an ``OSError`` with the path that the user gave."""
        try:
            yield
        except OSError as error:
            if error.errno is None or str(error.filename) not in ("None", str(self.path), str(self._partial_path)):
                raise
            raise OSError(error.errno, error.strerror, os.fspath(self._display_path)) from None

    def sync(self) -> None:
        """Flush the contents to disk, where a full disk or quota may first show."""
        with self.translate_errors(), self.path.open("rb+") as file:
            os.fsync(file.fileno())

    def commit(self) -> None:
        """Replace the target in one step."""
        with self.translate_errors():
            if self._target.exists():
                _copy_permissions(self._target, self.path)
            if self._descriptor is not None:  # link cannot replace a file, so the name exists until the next call
                os.link(self.path, self._partial_path, follow_symlinks=True)
            self._partial_path.replace(self._target)

    def close(self) -> None:
        """Discard the contents, unless they were committed."""
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._partial_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary path whose contents replace ``path`` in one step if the block finishes.

    A symbolic link at ``path`` is written through.
    """
    if Path(path).parent == _DESCRIPTOR_DIRECTORY:  # already staged by the caller
        yield Path(path)
        return
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {target.parent}.")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot write {path}: it is a directory or a device. Pass the path of a file.")
    with closing(StagedFile(target, target.parent, path)) as staged_file:
        with staged_file.translate_errors():
            yield staged_file.path
        staged_file.sync()
        staged_file.commit()


def _open_unnamed_file(directory: Path, mode: int) -> int | None:
    """Return a descriptor, or None if the system or file system (macOS, Windows, NFS) has no unnamed files."""
    if hasattr(os, "O_TMPFILE") and _DESCRIPTOR_DIRECTORY.is_dir():
        with suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the owner, group, mode and ACL. If the group cannot be kept, the new group gets no access."""
    source_stat = source.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, source_stat.st_gid), (source_stat.st_uid, -1)):
            with suppress(OSError):  # needs membership of the group; the owner needs root
                os.chown(destination, owner, group)
    with suppress(PermissionError):  # file systems without modes; otherwise the mode stays 600
        if destination.stat().st_gid == source_stat.st_gid:
            shutil.copystat(source, destination)
            os.utime(destination)
        else:
            destination.chmod(stat.S_IMODE(source_stat.st_mode) & ~stat.S_IRWXG)
