"""Time the default fit of large four-class cohorts: on one and two cores, and one lcmm iteration if installed."""

import argparse
import secrets
import tempfile
import time
from pathlib import Path

import harness

MAX_LCMM_SUBJECTS = 100_000


def time_fit(core_count, stored_cohort):
    """Return the wall-clock seconds to read the DataFrame and to fit it, and the fit's log-likelihood."""
    import torch

    import pyrojlcm as pj

    torch.set_num_threads(core_count)
    table, start_time = stored_cohort.read_table(), time.perf_counter()
    data, read_time = pj.JointData(table, **stored_cohort.formulas), time.perf_counter()
    fit = pj.fit(data, **stored_cohort.options, progress=False)
    _ = fit.estimates, fit.class_probabilities
    return read_time - start_time, time.perf_counter() - read_time, fit.loglik if fit.converged else float("nan")


def measure_cohort(cohort_size, seed, with_lcmm):
    from feature_cases import StoredCohort

    subjects, visits = map(int, cohort_size.split("x"))
    with tempfile.TemporaryDirectory() as directory:
        stored_cohort, _ = harness.run_in_new_process(
            StoredCohort.simulate, Path(directory, "data"), "four-class", subjects, seed, visits
        )
        (read_seconds, one_core_seconds, loglik), memory = harness.run_in_new_process(time_fit, 1, stored_cohort)
        (_, two_core_seconds, two_core_loglik), two_core_memory = harness.run_in_new_process(time_fit, 2, stored_cohort)
        if loglik != two_core_loglik:
            raise SystemExit(
                f"Expected equal, converged log-likelihoods on one and two cores, got {loglik} and {two_core_loglik}."
            )
        lcmm_cell = ""
        if with_lcmm and subjects <= MAX_LCMM_SUBJECTS:
            seconds = harness.run_r_script("lcmm_iteration.R", stored_cohort.build_r_case({}))["seconds"]
            lcmm_cell = f"{seconds:.0f} s, {seconds / (read_seconds + one_core_seconds):.0f}x"
    return {
        "Subjects": f"{subjects:,}",
        "Visits": visits,
        "`JointData` (s)": harness.format_number(read_seconds),
        "Fit, one core (s)": f"{one_core_seconds:.1f}",
        "Fit, two cores (s)": f"{two_core_seconds:.1f} ({one_core_seconds / two_core_seconds:.2f}x)",
        "Peak memory (MB)": f"{max(memory, two_core_memory):,.0f}",
        "One lcmm iteration": lcmm_cell,
    }


def main():
    harness.use_one_core()
    parser = argparse.ArgumentParser(description=__doc__)
    cohorts = ["2000x5", "2000x65", "100000x5", "300000x5", "1000000x5"]
    parser.add_argument("--cohorts", nargs="+", default=cohorts, help="each as SUBJECTSxVISITS")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: random")
    parser.add_argument("--no-lcmm", action="store_true")
    arguments = parser.parse_args()
    with_lcmm = not arguments.no_lcmm and harness.get_r_version("lcmm")
    print(harness.describe_platform(harness.require_r("lcmm") if with_lcmm else ()), f"Seed {arguments.seed}.\n")
    harness.print_table(measure_cohort(cohort_size, arguments.seed, with_lcmm) for cohort_size in arguments.cohorts)


if __name__ == "__main__":
    main()
