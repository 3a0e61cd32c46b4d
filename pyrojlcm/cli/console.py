"""Output to stderr: progress, warnings and errors."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from pyrojlcm.cli.flag_hints import replace_arguments_with_flags
from pyrojlcm.errors import ConvergenceWarning, DataError, DataWarning, escape_control_characters


def print_stderr(message: str) -> None:
    typer.echo(escape_control_characters(message), err=True)


@contextmanager
def report_errors_and_warnings() -> Iterator[None]:
    """Show each warning as a line, and a user's error as one message and exit status 1. Bugs keep their traceback."""
    with warnings.catch_warnings():
        for category in (DataWarning, ConvergenceWarning):
            warnings.simplefilter("default", category)
        warnings.showwarning = lambda message, *_, **__: _print_labeled("Warning", message, "yellow")
        try:
            yield
        except BrokenPipeError:  # as in `| head`, for which Typer exits without a message
            raise
        except (DataError, OSError) as error:
            _print_labeled("Error", error, "red")
            raise typer.Exit(1) from None
        except MemoryError:
            _print_labeled("Error", "There is not enough memory. Use fewer subjects, classes or draws.", "red")
            raise typer.Exit(1) from None


def _print_labeled(kind: str, message: object, color: str) -> None:
    typer.secho(f"{kind}: ", fg=color, bold=True, nl=False, err=True)
    print_stderr(replace_arguments_with_flags(str(message)))
