"""Exit a worker process when its parent exits. This module does not import torch, so the watchdog starts early."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

POLL_INTERVAL_SECONDS = 0.25


def start_watchdog(parent_pid: int, initializer: Callable[..., Any] | None, initargs: tuple) -> None:
    """Exit once ``parent_pid`` is no longer this process's parent. Also run the user's ``initializer``, if any."""
    threading.Thread(target=_exit_when_orphaned, args=(parent_pid,), daemon=True).start()
    if initializer is not None:
        initializer(*initargs)


def _exit_when_orphaned(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(POLL_INTERVAL_SECONDS)
    os._exit(1)
