"""Output directories and CSV tables, written atomically."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pandas as pd

from pyrojlcm.common.atomic_files import StagedFile, write_atomically
from pyrojlcm.errors import DataError, escape_control_characters

# Takes a file name, and a function that writes the file's contents to the temporary path that it is given.
type AddFile = Callable[[str, Callable[[Path], object]], None]

_FORMULA = r"\s*[=+\-@]|\t"
_NUMBER = r"[-+]?[0-9.]+"


@contextmanager
def open_output_directory(
    directory: Path, names: Sequence[str], overwrite: bool, inputs: Sequence[Path] = ()
) -> Iterator[AddFile]:
    """Yield a function that stages files, which appear in ``directory`` together if the block finishes.

    ``names`` are all the files that the command may write. Those left by an earlier run are removed, so that two runs
    are never mixed; any other file in the directory stays.
    """
    if directory.exists() and not directory.is_dir():
        raise DataError(f"{str(directory)!r} is a file. --out must be a directory.")
    for name in names:
        _check_overwrite(directory / name, overwrite, inputs)
    existing_ancestor = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    StagedFile(directory, existing_ancestor, directory).close()  # fails before the fit if it is not writable
    staged_files: dict[str, StagedFile] = {}
    with ExitStack() as stack:

        def add_file(name: str, write_contents: Callable[[Path], object]) -> None:
            target = directory / name
            staged_file = stack.enter_context(closing(StagedFile(target, existing_ancestor, target)))
            with staged_file.translate_errors():
                write_contents(staged_file.path)
            staged_file.sync()
            staged_files[name] = staged_file

        yield add_file
        for name in names:  # again, since another run may have finished meanwhile
            _check_overwrite(directory / name, overwrite, inputs)
        directory.mkdir(parents=True, exist_ok=True)
        for name in names:
            if name in staged_files:
                staged_files[name].commit()
            else:
                (directory / name).unlink(missing_ok=True)


@contextmanager
def open_output_file(path: Path | None, overwrite: bool, inputs: Sequence[Path] = ()) -> Iterator[Path | None]:
    """Yield a temporary file that becomes ``path`` if the block finishes, or None for stdout."""
    if path is None:
        yield None
        return
    if path.suffix.lower() != ".csv":
        raise DataError(f"The table is written as CSV, so --out must end in .csv, unlike {path.name!r}.")
    _check_overwrite(path, overwrite, inputs)
    with write_atomically(path) as temporary_path:
        yield temporary_path


def write_csv(table: pd.DataFrame, path: Path | None) -> None:
    """Write a table, with its index if that is named, so that no text can run as a spreadsheet's formula."""
    table = table.reset_index(allow_duplicates=True) if any(table.index.names) else table
    columns = {index: _escape_formulas(column) for index, (_, column) in enumerate(table.items())}
    column_names = _escape_formulas(pd.Series(table.columns.map(str), dtype=object)).tolist()
    text = pd.DataFrame(columns).to_csv(path, header=column_names, index=False, lineterminator=None if path else "\n")
    if path is None:
        sys.stdout.write(escape_control_characters(text))


def write_text(text: str, path: Path) -> None:
    """Write UTF-8. Undecodable bytes in a quoted file name become question marks."""
    path.write_text(text, encoding="utf-8", errors="replace")


def _escape_formulas(column: pd.Series) -> pd.Series:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if column.dtype.kind in "biufmM":
        return column
    # The csv module would not quote a bare carriage return, which starts a new row in a spreadsheet.
    text = column.astype("string").str.replace(r"\r\n?", "\n", regex=True)
    return text.mask((text.str.match(_FORMULA) & ~text.str.fullmatch(_NUMBER)).fillna(False), "'" + text)


def _check_overwrite(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    if not path.exists():
        return
    if path.is_dir() or any(source.exists() and path.samefile(source) for source in inputs):
        kind = "a directory" if path.is_dir() else "an input of this command"
        raise DataError(f"{str(path)!r} is {kind}, and is never replaced. Choose another --out.")
    if not overwrite:
        raise DataError(f"{str(path)!r} already exists. Choose another --out, or add --overwrite to replace it.")
