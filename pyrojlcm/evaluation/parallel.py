"""Independent jobs, with the same results in any number of processes, threads or machines."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from joblib.externals.loky.process_executor import TerminatedWorkerError
from joblib.parallel import LokyBackend, get_active_backend

from pyrojlcm.common.progress import create_progress_bar
from pyrojlcm.common.threads import set_local_thread_count, use_thread_pool
from pyrojlcm.common.warning_relay import WarningRecord, collect_warnings, emit_warning
from pyrojlcm.errors import DataError
from pyrojlcm.evaluation.watchdog import start_watchdog

type JobOutput[Result] = tuple[Result, list[WarningRecord]]

MESSAGE_BYTES = 8_000_000  # Dask warns of a task above 10 MB


def run_jobs[Result](
    function: Callable[[Any], Result], jobs: Sequence[Any], n_jobs: int | None, description: str, progress: bool | None
) -> list[Result]:
    """Call ``function`` on each job, through joblib's active backend. Data that jobs share belong in ``function``.

    ``n_jobs`` is 1 for this process, -1 for one per core, or None for whatever ``joblib.parallel_config`` says.
    Warnings that jobs pass to ``emit_warning`` are emitted in the caller, in job order, each distinct message once.
    """
    if n_jobs is not None and (isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise DataError(f"n_jobs={n_jobs!r} is not valid. Pass a number of processes, or -1 for one per core.")
    backend = get_active_backend()[0]
    if n_jobs != 1 and type(backend).__name__ == "DaskDistributedBackend":
        outputs: Iterable[JobOutput[Result]] = _run_on_cluster(backend, function, jobs)
    elif n_jobs == 1 or effective_n_jobs(n_jobs) == 1:
        outputs = (_run_job(function, job) for job in jobs)
    else:
        outputs = _run_with_joblib(backend, function, jobs, n_jobs)
    results, job_warnings = [], []
    with create_progress_bar(description, len(jobs), progress) as bar:
        for result, job_messages in outputs:
            results.append(result)
            job_warnings += job_messages
            bar.update()
    for message, category in dict.fromkeys(job_warnings):
        emit_warning(message, category)
    return results


def _run_job[Result](function: Callable[[Any], Result], job: Any) -> JobOutput[Result]:
    # Nested jobs run sequentially, since they would oversubscribe the cores.
    with parallel_config(backend="sequential"), use_thread_pool(), collect_warnings() as job_messages:
        return function(job), job_messages


def _run_with_joblib[Result](
    backend: Any, function: Callable[[Any], Result], jobs: Sequence[Any], n_jobs: int | None
) -> Iterator[JobOutput[Result]]:
    options: dict[str, Any] = {"return_as": "generator" if backend.supports_return_generator else "list"}
    if isinstance(backend, LokyBackend):
        backend_options = backend.backend_kwargs
        initargs = os.getpid(), backend_options.get("initializer"), backend_options.get("initargs", ())
        options |= {"initializer": start_watchdog, "initargs": initargs}
    # max_nbytes=None disables memory mapping, which would write patient data to temporary files.
    parallel = Parallel(n_jobs, batch_size=1, max_nbytes=None, **options)
    try:
        yield from parallel(delayed(_run_on_one_core)(function, job) for job in jobs)
    except TerminatedWorkerError as error:
        raise DataError(
            f"A worker process was terminated during a job with n_jobs={effective_n_jobs(n_jobs)}, usually because "
            "memory ran out: each worker holds a copy of the data. Reduce n_jobs, or set n_jobs=1."
        ) from error


def _run_on_one_core[Result](function: Callable[[Any], Result], job: Any) -> JobOutput[Result]:
    previous_thread_count = set_local_thread_count(1)
    try:
        return _run_job(function, job)
    finally:
        set_local_thread_count(previous_thread_count)


def _run_on_cluster[Result](
    backend: Any, function: Callable[[Any], Result], jobs: Sequence[Any]
) -> Iterator[JobOutput[Result]]:
    """Submit the jobs to the client of joblib's Dask backend, and upload ``function`` once for all of them.

    ``Parallel`` would scatter large arguments, which are lost with their worker, and would block forever once Dask has
    abandoned a job that repeatedly terminates its worker. The scheduler can always recompute a task's result.
    """
    import cloudpickle  # imported on first use, like Dask
    from distributed import KilledWorker

    submit, serialized = partial(backend.client.submit, pure=False), cloudpickle.dumps(function)
    fragments = [
        submit(bytes, serialized[start : start + MESSAGE_BYTES]) for start in range(0, len(serialized), MESSAGE_BYTES)
    ]
    futures = [submit(partial(_run_uploaded_job, job), fragments, **backend.submit_kwargs) for job in jobs]
    try:
        with backend.retrieval_context():  # secedes from the thread pool, if called from a worker
            yield from (future.result() for future in futures)
    except KilledWorker as error:
        raise DataError(
            f"A job terminated {error.allowed_failures + 1} Dask workers, usually because memory ran out: each running "
            "job holds a copy of the data. Use workers with more memory or fewer threads, or set n_jobs=1."
        ) from error
    finally:
        backend.client.cancel(futures + fragments)


def _run_uploaded_job(job: Any, fragments: list[bytes]) -> Any:
    return _run_on_one_core(pickle.loads(b"".join(fragments)), job)
