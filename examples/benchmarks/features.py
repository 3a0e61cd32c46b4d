"""Time every feature at every size, in Python and as a command, and compare with lcmm, JM or another checkout."""

import argparse
import secrets
import tempfile
from functools import cache, partial
from pathlib import Path

import harness
from checkouts import start_checkout_process, time_interleaved
from feature_timing import time_as_command, time_in_python

MAX_R_SUBJECTS = {"lcmm, one iteration": 30_000, "JM, whole fit": 300}  # larger cohorts take many minutes
TIMERS = {"python": time_in_python, "command": time_as_command}


def parse_arguments(features):
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("--subjects", type=int, nargs="+", default=[300, 3000, 30_000, 300_000])
    add_argument("--features", nargs="+", default=[""], help="substrings of their names (default: all)")
    add_argument("--sides", nargs="+", choices=[*TIMERS, "peer"], help="default: all, or python with --baseline")
    add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: random")
    add_argument("--baseline", type=Path, metavar="PATH", help="a checkout to time alternately with this one")
    add_argument("--repeats", type=int, default=3, help="runs per cell and checkout with --baseline (default: 3)")
    arguments = parser.parse_args()
    arguments.sides = arguments.sides or (["python"] if arguments.baseline else [*TIMERS, "peer"])
    arguments.features = [feature for feature in features if any(text in feature.name for text in arguments.features)]
    if not arguments.features:
        parser.error(f"--features matches none of: {'; '.join(feature.name for feature in features)}")
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {arguments.repeats}")
    if arguments.baseline and "peer" in arguments.sides:
        parser.error("--sides peer cannot be combined with --baseline")
    return arguments


def format_timing(timing):
    suffix = "" if timing.converged else ", not converged"
    return f"{harness.format_number(timing.seconds)} s, {timing.megabytes:,.0f} MB{suffix}"


def measure_cell(timer, feature, stored_cohort):
    return format_timing(timer(feature, stored_cohort))


def measure_r_cell(feature, stored_cohort):
    seconds, r_seconds = time_in_python(feature, stored_cohort).seconds, feature.time_r_job(stored_cohort)
    return f"{harness.format_number(r_seconds)} s, {harness.format_number(r_seconds / seconds)}x"


def build_row(name, measure, feature, subject_counts, max_subjects, get_cohort):
    return {"Feature, by subjects": name} | {
        f"{count:,}": measure(feature, get_cohort(feature.scenario, count)) if count <= max_subjects else ""
        for count in subject_counts
    }


def print_timings(arguments, get_cohort):
    r_packages = [name for name in ("lcmm", "JM") if harness.get_r_version(name)]
    print(harness.describe_platform(harness.require_r(*r_packages) if r_packages else ()), f"Seed {arguments.seed}.")
    build = partial(build_row, subject_counts=arguments.subjects, get_cohort=get_cohort)
    for side, timer in TIMERS.items():
        if side in arguments.sides:
            print(f"\n{side.title()}\n")
            harness.print_table(
                build(feature.name, partial(measure_cell, timer), feature, max_subjects=feature.max_subjects)
                for feature in arguments.features
            )
    if "command" in arguments.sides:
        print(f"\n`pyrojlcm fit --help` takes {harness.run_command(['fit', '--help'])[0]:.2f} s.")
    if "peer" in arguments.sides:
        print("\nR\n")
        harness.print_table(
            build(f"{feature.name}: {r_job}", measure_r_cell, feature, max_subjects=MAX_R_SUBJECTS[r_job])
            for feature in arguments.features
            if (r_job := feature.r_job) and r_job.partition(",")[0] in r_packages
        )


def print_comparison(arguments, get_cohort):
    """Print each cell's best timing for this checkout and its ratio to the baseline's, and the largest ratio."""
    checkout, ratios = harness.BENCHMARK_DIRECTORY.parents[1], {}

    @cache
    def get_cohort_copies(scenario, subject_count):
        """Return one copy per checkout, since a release cannot load a later release's saved model."""
        stored_cohort = get_cohort(scenario, subject_count)
        return stored_cohort, stored_cohort.copy_to(stored_cohort.directory.with_suffix(".baseline"))

    def compare_cell(side, feature, stored_cohorts):
        current, baseline = time_interleaved(TIMERS[side], feature, executors, stored_cohorts, arguments.repeats)
        ratio = current.seconds / baseline.seconds
        ratios[f"{side}, {feature.name}, {stored_cohorts[0].directory.name}"] = ratio
        return f"{format_timing(current)} ({ratio:.2f}x of {format_timing(baseline)})"

    with start_checkout_process(checkout) as executor, start_checkout_process(arguments.baseline) as baseline_executor:
        executors = executor, baseline_executor
        print(harness.describe_platform(), f"Seed {arguments.seed}.")
        print(f"Best of {arguments.repeats} runs of {checkout}, and in brackets of {arguments.baseline}.")
        for side in arguments.sides:
            print(f"\n{side.title()}\n")
            measure = partial(compare_cell, side)
            harness.print_table(
                build_row(feature.name, measure, feature, arguments.subjects, feature.max_subjects, get_cohort_copies)
                for feature in arguments.features
            )
    if ratios:
        slowest_cell = max(ratios, key=ratios.get)
        print(f"\nLargest ratio: {ratios[slowest_cell]:.2f}x ({slowest_cell}).")


def main():
    harness.use_one_core()
    from feature_cases import FEATURES, StoredCohort

    arguments = parse_arguments(FEATURES)
    with tempfile.TemporaryDirectory() as directory:

        @cache
        def get_cohort(scenario, subject_count):
            path = Path(directory, f"{scenario}-{subject_count}")
            return harness.run_in_new_process(StoredCohort.simulate, path, scenario, subject_count, arguments.seed)[0]

        (print_comparison if arguments.baseline else print_timings)(arguments, get_cohort)


if __name__ == "__main__":
    main()
