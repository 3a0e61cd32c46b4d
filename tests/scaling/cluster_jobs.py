"""Jobs for test_cluster.py and test_workers.py, in a module that workers can import."""

import os
import signal
import time

import torch

import pyrojlcm as pj
from pyrojlcm.common.warning_relay import emit_warning


def get_worker_state(payload, job):
    return os.getpid(), torch.get_num_threads(), len(payload), job.sum()


def kill_worker(job=None):
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def fit_or_kill_worker(data, sentinel_path, job):
    """Fit with the job's seed. The first worker to finish seed 2 kills itself before it returns."""
    loglik = pj.fit(data, 2, seed=int(job[0]), starts=4).loglik
    if job[0] == 2 and sentinel_path.exists():
        sentinel_path.unlink()
        kill_worker()
    return loglik


def emit_parity_warning(job):
    emit_warning(f"parity {job % 2}", pj.DataWarning)
    return job


def print_pid_and_sleep(array):
    print(os.getpid(), flush=True)
    time.sleep(60)
