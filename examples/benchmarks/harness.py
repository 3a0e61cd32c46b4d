"""Benchmark helpers: thread limits, timing, peak memory, R scripts and Markdown tables."""

import gc
import json
import multiprocessing
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
SEEDS = (0, 1, 2)


def use_one_core():
    """Limit this process and its children, R included, to one thread. Call it before importing NumPy or torch."""
    for library in "OMP", "OPENBLAS", "MKL":
        os.environ[f"{library}_NUM_THREADS"] = "1"
    os.environ["VECLIB_MAXIMUM_THREADS"] = "1"


def time_call(function, *arguments, **keywords):
    """Return the function's result and its CPU seconds, which depend less on machine load than wall-clock time."""
    gc.collect()  # a full collection of the imported objects takes 0.2 s, and would otherwise fall in some jobs
    start_time = time.process_time()
    result = function(*arguments, **keywords)
    return result, time.process_time() - start_time


def time_over_seeds(function):
    """Call `function(seed)` for each seed, and return the results and the median CPU seconds."""
    results, seconds = zip(*(time_call(function, seed) for seed in SEEDS), strict=True)
    return results, statistics.median(seconds)


def run_in_new_process(function, *arguments):
    """Return the function's result, and the peak resident memory in MB of a new process that runs nothing else.

    The package is imported before the function is called.
    """
    # A spawned process would inherit this one's peak on Linux; a child of the fork server does not.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preload"])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(_call_with_peak_memory, function, arguments).result()


def _call_with_peak_memory(function, arguments):
    import resource  # not on Windows, where the benchmarks without memory figures still run

    return function(*arguments), _get_peak_megabytes(resource.getrusage(resource.RUSAGE_SELF))


def _get_peak_megabytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def run_command(arguments):
    """Run `pyrojlcm`, and return the CPU seconds and the peak memory in MB of its process, from start to exit."""
    with tempfile.TemporaryFile("w+") as output:
        # -P: a package in the working directory must not shadow the one on PYTHONPATH.
        command = [sys.executable, "-P", "-m", "pyrojlcm", *map(str, arguments)]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
        if status:
            output.seek(0)
            sys.exit(output.read())
    return usage.ru_utime + usage.ru_stime, _get_peak_megabytes(usage)


def get_r_version(package):
    """Return an R package's version, or None if it or R is not installed."""
    if shutil.which("Rscript") is None:
        return None
    command = ["Rscript", "-e", f"cat(format(packageVersion('{package}')))"]
    return subprocess.run(command, capture_output=True, text=True).stdout or None


def require_r(*packages):
    """Return the versions of R and of these packages, or exit with the names of the missing ones."""
    versions = {package: get_r_version(package) for package in ("base", "jsonlite", *packages)}
    if missing := [package for package, installed_version in versions.items() if not installed_version]:
        sys.exit(f"This benchmark needs Rscript on the PATH, with the R packages {', '.join(missing)}.")
    return [f"R {versions['base']}", *(f"{package} {versions[package]}" for package in packages)]


def run_r_script(script, request):
    """Run an R script of this directory with the paths of a JSON `request` and a JSON reply, and return the reply."""
    with tempfile.TemporaryDirectory() as directory:
        request_file, reply_file = Path(directory, "request.json"), Path(directory, "reply.json")
        request_file.write_text(json.dumps(request), encoding="utf-8")
        subprocess.run(
            ["Rscript", script, request_file, reply_file],
            cwd=BENCHMARK_DIRECTORY,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return json.loads(reply_file.read_text(encoding="utf-8"))


def describe_platform(r_versions=()):
    """Return the processor and software versions, with `r_versions` from `require_r`."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = next(names, platform.processor() or platform.machine())
    software = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in ("pyrojlcm", "torch"))]
    return f"{processor} ({platform.system()}); {', '.join([*software, *r_versions])}."


def format_number(number):
    """Return a positive `number` with two significant digits, or as an integer from 10 up."""
    return f"{number:,.0f}" if number >= 9.95 else f"{number:#.2g}"


def print_table(rows):
    """Print dictionaries with the same keys as a Markdown table, each row as soon as it is ready."""
    for index, row in enumerate(rows):
        if index == 0:
            print("| " + " | ".join(row) + " |\n|---|" + "---:|" * (len(row) - 1))
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)
