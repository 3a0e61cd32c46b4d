"""Parallel map over a thread pool, with the same result for any number of threads.

Torch's intra-op threads split each operation, which gains little on arrays that fit the cache and changes the rounding
of sums. Here each thread runs entire tasks, with torch single-threaded inside.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

MAX_THREADS = 8  # the GIL serialises the Python code between operations, which limits the speed-up
_LOCK = threading.Lock()
_thread_state = threading.local()


def set_local_thread_count(thread_count: int) -> int:
    """Set torch's thread count for the calling thread, and return the previous count.

    OpenMP and MKL keep a count for each thread, but torch also makes the last one set the default of every thread that
    has yet to use it. Only a new thread can read that default, or restore it without changing its caller's count.
    """
    with _LOCK:
        previous_count = torch.get_num_threads()
        if previous_count != thread_count:
            default_count: list[int] = []
            _run_in_new_thread(lambda: default_count.append(torch.get_num_threads()))
            torch.set_num_threads(thread_count)
            _run_in_new_thread(lambda: torch.set_num_threads(default_count[0]))
    return previous_count


def _run_in_new_thread(function: Callable[[], None]) -> None:
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@contextmanager
def use_thread_pool() -> Iterator[None]:
    """Replace the calling thread's intra-op threads with a pool for ``parallel_map``, within this context."""
    if torch.get_num_threads() == 1:
        yield
        return
    thread_count = set_local_thread_count(1)
    try:
        with ThreadPoolExecutor(
            min(thread_count, MAX_THREADS), initializer=set_local_thread_count, initargs=(1,)
        ) as _thread_state.pool:
            yield
    finally:
        _thread_state.pool = None
        set_local_thread_count(thread_count)


def parallel_map[Task, Result](function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
    """Map ``function`` over ``tasks``, in the caller's gradient mode. Nested calls run on the calling thread.

    Keep pandas' conversions out of the tasks, or under a lock: they swap the process's warning filters.
    """
    tasks, with_gradients = list(tasks), torch.is_grad_enabled()
    if len(tasks) == 1:
        return [function(tasks[0])]

    def run_task(task: Task) -> Result:
        with torch.set_grad_enabled(with_gradients):
            return function(task)

    with use_thread_pool():
        pool = getattr(_thread_state, "pool", None)
        try:
            results = pool.map(run_task, tasks) if pool else map(function, tasks)
        except RuntimeError:  # pools reject work after the main thread exits, while other threads may still be fitting
            results = map(function, tasks)
        return list(results)
