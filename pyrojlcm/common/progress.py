"""A progress bar on stderr."""

from tqdm.auto import tqdm


class _ProgressBar(tqdm):
    monitor_interval = 0  # tqdm would otherwise leave a thread running in the user's process


def create_progress_bar(description: str, total: int | None, show: bool | None, unit: str = "it") -> tqdm:
    """Return a bar that is displayed always (``show=True``), never (False), or after two seconds (None)."""
    return _ProgressBar(
        desc=description, total=total, unit=unit, disable=show is False, delay=0 if show else 2, leave=False
    )
