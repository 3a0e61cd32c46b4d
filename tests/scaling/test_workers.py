"""Warnings, failures and the lifetime of local workers."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import joblib
import pytest

import pyrojlcm as pj
from pyrojlcm.common.warning_relay import collect_warnings, emit_warning
from pyrojlcm.evaluation.parallel import run_jobs
from tests.scaling.cluster_jobs import emit_parity_warning, kill_worker

PARENT_SCRIPT = """
import numpy as np
from pyrojlcm.evaluation.parallel import run_jobs
from tests.scaling.cluster_jobs import print_pid_and_sleep
run_jobs(print_pid_and_sleep, [np.zeros(1_000_000)], 2, "", False)
"""


@pytest.mark.parametrize(("backend", "n_jobs"), [("loky", 1), ("threading", 3), ("loky", 2)])
def test_job_warnings_reach_the_caller_once_each(backend, n_jobs):
    with joblib.parallel_config(backend=backend), pytest.warns(pj.DataWarning) as caught:
        assert run_jobs(emit_parity_warning, range(6), n_jobs, "", False) == list(range(6))
    assert [(str(item.message), item.filename) for item in caught] == [("parity 0", __file__), ("parity 1", __file__)]


def test_collection_does_not_capture_another_threads_warning():
    with pytest.warns(pj.DataWarning, match="other thread"), collect_warnings() as collected:
        thread = threading.Thread(target=emit_warning, args=("other thread", pj.DataWarning))
        thread.start()
        thread.join()
        emit_warning("this thread", pj.DataWarning)
    assert collected == [("this thread", pj.DataWarning)]


def test_terminated_worker_raises_data_error():
    with pytest.raises(pj.DataError, match=r"worker process was terminated.*n_jobs=2.*memory"):
        run_jobs(kill_worker, [None], 2, "", False)


@pytest.mark.skipif(sys.platform == "win32", reason="a process keeps its parent id on Windows")
def test_workers_exit_with_their_parent_and_write_no_files(tmp_path):
    parent = subprocess.Popen(
        [sys.executable, "-c", PARENT_SCRIPT],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JOBLIB_TEMP_FOLDER": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    assert int(parent.stdout.readline()) != parent.pid
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    parent.kill()
    # The busy and the idle worker both inherit the pipe, so it closes only when both have exited.
    assert parent.communicate(timeout=20)[0] == b""
