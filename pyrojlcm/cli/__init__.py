"""The ``pyrojlcm`` command. Its modules import torch and pandas only when a command runs, so help starts quickly."""

import gc
import signal
import sys

from pyrojlcm.cli.commands import app


def main() -> None:
    """Run the command with the process's arguments."""
    # Unwind as for Ctrl-C, so that SIGTERM or SIGHUP stops the workers and discards staged files.
    for number in (member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    # torch creates 250,000 long-lived objects. Scanning them less often, and not at exit, saves most of a second.
    gc.set_threshold(50_000)
    try:
        app(prog_name="pyrojlcm")
    finally:
        gc.freeze()
