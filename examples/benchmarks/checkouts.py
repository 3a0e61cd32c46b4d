"""Run benchmark functions with the package of a given checkout."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import harness


@contextmanager
def start_checkout_process(checkout):
    """Yield an executor with one process, whose children import pyrojlcm from the directory `checkout`."""
    checkout, context = checkout.resolve(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _prepend_import_path, (str(checkout),)) as executor:
        imported_checkout, _ = executor.submit(harness.run_in_new_process, _get_imported_checkout).result()
        if imported_checkout != checkout:
            sys.exit(f"Expected a pyrojlcm package in {checkout}, but imported the one in {imported_checkout}.")
        yield executor


def time_interleaved(function, feature, executors, stored_cohorts, repeat_count):
    """Return the fastest of `repeat_count` results of `function(feature, stored_cohort)` for each executor."""
    timings = [[] for _ in executors]
    runs = list(zip(executors, stored_cohorts, timings, strict=True))
    for _ in range(repeat_count):
        for executor, stored_cohort, checkout_timings in runs:
            checkout_timings.append(executor.submit(function, feature, stored_cohort).result())
        runs.reverse()  # so that a drift in machine speed favours neither checkout
    return [min(checkout_timings) for checkout_timings in timings]


def _prepend_import_path(checkout):
    sys.path.insert(0, checkout)
    os.environ["PYTHONPATH"] = checkout


def _get_imported_checkout():
    import pyrojlcm

    return Path(pyrojlcm.__file__).resolve().parents[1]
