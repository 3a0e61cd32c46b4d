"""Emit the package's warnings, or collect them without changing the process-wide warning filters.

``warnings.catch_warnings`` is not thread-safe. A context variable is, so concurrent jobs collect only their warnings.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type WarningRecord = tuple[str, type[Warning]]

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_collected_warnings: ContextVar[list[WarningRecord] | None] = ContextVar("collected_warnings", default=None)


def emit_warning(message: str, category: type[Warning]) -> None:
    """Warn at the first frame outside the package or, within ``collect_warnings``, append to its list."""
    if (collected := _collected_warnings.get()) is None:
        warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
    else:
        collected.append((message, category))


@contextmanager
def collect_warnings() -> Iterator[list[WarningRecord]]:
    """Collect this thread's calls of ``emit_warning`` instead of emitting them."""
    collected: list[WarningRecord] = []
    with _collected_warnings.set(collected):
        yield collected
