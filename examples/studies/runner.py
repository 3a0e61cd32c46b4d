"""Common options of the studies, and a parallel, resumable runner that keeps failed replicates."""

import argparse
import json
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path

import joblib
import pandas as pd

from pyrojlcm.common.warning_relay import collect_warnings
from pyrojlcm.evaluation.parallel import run_jobs


def build_study_parser(description, name, replicates):
    """Return an argument parser with the options common to all studies."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument(
        "--replicates", type=parse_positive_integer, default=replicates, help="for each case (default: %(default)s)"
    )
    add_argument("--first-seed", type=int, default=0, help="seed of the first replicate (default: 0)")
    add_argument("--jobs", type=int, help="processes, or -1 for all (default: 1, or the whole cluster)")
    add_argument(
        "--scheduler", metavar="ADDRESS", help="of a Dask cluster whose workers have pyrojlcm and share --output"
    )
    add_argument(
        "--output", type=Path, default=Path("study-results", name), help="output directory (default: %(default)s)"
    )
    return parser


def parse_positive_integer(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def build_case_grid(**factors):
    """Return every combination of the factors' levels, as dictionaries."""
    return [dict(zip(factors, levels, strict=True)) for levels in product(*factors.values())]


def run_study(run_replicate, cases, arguments):
    """Return one row per case and seed, holding the result of ``run_replicate(**case, seed=seed)``.

    Rows already stored in ``arguments.output`` are read from there. A replicate that raises keeps its row, with the
    message in ``error``.
    """
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.replicates)
    jobs = [case | {"seed": seed} for seed in seeds for case in cases]  # an interrupted run covers all cases
    output_directory = arguments.output.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    if pending_jobs := [job for job in jobs if not get_result_path(output_directory, job).exists()]:
        n_jobs = arguments.jobs or (-1 if arguments.scheduler else 1)
        with use_dask_cluster(arguments.scheduler) if arguments.scheduler else nullcontext():
            run_jobs(partial(run_and_store, run_replicate, output_directory), pending_jobs, n_jobs, "Replicates", None)
    table = pd.DataFrame(json.loads(get_result_path(output_directory, job).read_text(encoding="utf-8")) for job in jobs)
    errors = table["error"].dropna()
    print(f"{len(table)} replicates took {table['seconds'].sum() / 60:.1f} CPU minutes; {len(errors)} raised an error.")
    for message, count in errors.value_counts().items():
        print(f"{count} of them: {message}")
    if len(errors) == len(table):
        sys.exit(f"All replicates failed. Fix the error, and delete {arguments.output}.")
    return table


def get_result_path(output_directory, job):
    return output_directory / (",".join(f"{name}={value}" for name, value in job.items()) + ".json")


def run_and_store(run_replicate, output_directory, job):
    start_time = time.process_time()
    try:
        with collect_warnings():  # each study records `converged` instead
            result = run_replicate(**job) | {"error": None}
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    # Atomic rename, so that an interruption leaves no partial result file.
    temporary_path = get_result_path(output_directory, job).with_suffix(".part")
    temporary_path.write_text(
        json.dumps(job | result | {"seconds": time.process_time() - start_time}), encoding="utf-8"
    )
    temporary_path.replace(get_result_path(output_directory, job))


@contextmanager
def use_dask_cluster(address):
    import cloudpickle
    from distributed import Client

    # Workers cannot import the modules of this directory, so pickle them by value.
    for module in list(sys.modules.values()):
        if Path(vars(module).get("__file__") or "").parent == Path(__file__).parent:
            cloudpickle.register_pickle_by_value(module)
    with Client(address), joblib.parallel_config(backend="dask"):
        yield
