"""Jobs on a real Dask cluster of this machine: two processes of two threads each."""

import logging
import os
from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest

import pyrojlcm as pj
from pyrojlcm.evaluation.parallel import MESSAGE_BYTES, run_jobs
from tests.configurations import CONFIGURATIONS, fit_configuration
from tests.scaling.cluster_jobs import emit_parity_warning, fit_or_kill_worker, get_worker_state, kill_worker

distributed = pytest.importorskip("distributed", reason="the dask extra is not installed")
dask = pytest.importorskip("dask")

DATA = CONFIGURATIONS["constant"].data
# Each is large enough for joblib to scatter it, and so to lose it with a worker.
JOBS = [np.full(1000, seed) for seed in range(6)]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    # Workers get two OpenMP threads, which jobs must not use. Dask would also set these variables in this process.
    settings = {
        "distributed.nanny.pre-spawn-environ": {},
        "distributed.scheduler.allowed-failures": 1,
        "temporary-directory": str(tmp_path_factory.mktemp("dask")),
    }
    with (
        dask.config.set(settings),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            env={"OMP_NUM_THREADS": "2"},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def run_workflows():
    selection = pj.select(DATA, [1, 2])
    with pytest.warns(pj.ConvergenceWarning, match="chains have not converged"):
        bayes_selection = pj.select(DATA, [1], mode="bayes", chains=4, draws=10)
    return [
        selection.table,
        selection.best.estimates,
        selection.best.class_probabilities,
        bayes_selection.table,
        pj.cross_validate(DATA, 2, 1, 3, folds=3, replicates=5, starts=4),
        pd.DataFrame(pj.bootstrap_lrt(fit_configuration("constant"), 4, starts=2).null_statistics),
    ]


@pytest.fixture(scope="module")
def local_results():
    return run_workflows()


def assert_tables_equal(tables, expected):
    for table, expected_table in zip(tables, expected, strict=True):
        pd.testing.assert_frame_equal(table, expected_table, check_exact=True)


def test_the_dask_backend_runs_the_workflows_on_the_cluster_with_the_same_results(client, local_results):
    with joblib.parallel_config(backend="dask"), distributed.get_task_stream(client) as stream:
        assert_tables_equal(run_workflows(), local_results)
    jobs = [task for task in stream.data if "run_uploaded" in task["key"]]
    assert len(jobs) == 2 + (1 + 1) + 3 + 4


def test_joblibs_threads_give_the_same_results(local_results):
    with joblib.parallel_config(backend="threading", n_jobs=3):
        assert_tables_equal(run_workflows(), local_results)


def test_jobs_use_one_thread_and_shared_data_are_sent_once(client):
    payload = bytes(2 * MESSAGE_BYTES + 1)
    with joblib.parallel_config(backend="dask"), distributed.get_task_stream(client) as stream:
        processes, threads, sizes, sums = zip(
            *run_jobs(partial(get_worker_state, payload), JOBS, None, "", False), strict=True
        )
    assert set(processes) <= set(client.run(os.getpid).values())
    assert set(client.run(os.getenv, "OMP_NUM_THREADS").values()) == {"2"}
    assert set(threads) == {1} and set(sizes) == {len(payload)} and sums == tuple(range(0, 6000, 1000))
    uploads = {task["key"]: task["nbytes"] for task in stream.data if task["key"].startswith("bytes")}
    assert sum(uploads.values()) == pytest.approx(len(payload), rel=0.001)


def test_n_jobs_1_runs_in_process_even_on_a_cluster(client):
    with joblib.parallel_config(backend="dask"):
        assert run_jobs(partial(get_worker_state, b""), JOBS[:1], 1, "", False) == [(os.getpid(), 1, 0, 0)]


def test_a_workers_error_reaches_the_user(client):
    with joblib.parallel_config(backend="dask"), pytest.raises(pj.DataError, match="hazrd"):
        pj.cross_validate(DATA, 2, 1, 3, folds=2, hazrd=1)


def test_worker_warnings_reach_the_caller(client):
    with joblib.parallel_config(backend="dask"), pytest.warns(pj.DataWarning) as caught:
        run_jobs(emit_parity_warning, range(6), None, "", False)
    assert [str(item.message) for item in caught] == ["parity 0", "parity 1"]


def test_a_worker_killed_mid_run_changes_nothing(client, tmp_path):
    sentinel_path = tmp_path / "sentinel"
    job = partial(fit_or_kill_worker, DATA, sentinel_path)
    expected, workers = run_jobs(job, JOBS, 1, "", False), set(client.nthreads())
    sentinel_path.touch()
    with joblib.parallel_config(backend="dask"):
        assert run_jobs(job, JOBS, None, "", False) == expected
    assert not sentinel_path.exists() and len(workers - set(client.nthreads())) == 1
    client.wait_for_workers(2)  # closing the cluster while it restarts a worker would leave a warning


def test_a_job_that_kills_every_worker_raises_instead_of_hanging(client):
    with joblib.parallel_config(backend="dask"), pytest.raises(pj.DataError, match="terminated 2 Dask workers"):
        run_jobs(kill_worker, [None], None, "", False)
    client.wait_for_workers(2)
