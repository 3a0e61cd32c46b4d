"""Time complete fits, from a DataFrame to standard errors, against lcmm's search from random starts."""

import argparse
import json
from pathlib import Path

import harness

LCMM_START_COUNT = 50  # for gridsearch


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, required=True, help="directory with reference/lcmm.json and data/")
    parser.add_argument("--cases", nargs="+", help="default: paquid-g3, paquid-g4 and every case with two classes")
    parser.add_argument("--lcmm-starts", type=int, default=3, help=f"starts to time, then scaled to {LCMM_START_COUNT}")
    arguments = parser.parse_args()
    if arguments.lcmm_starts < 1:
        parser.error("--lcmm-starts must be at least 1")
    cases_path = arguments.reference / "reference" / "lcmm.json"
    if not cases_path.exists():
        parser.error(f"{cases_path} does not exist")
    cases = json.loads(cases_path.read_text(encoding="utf-8"))
    two_class_cases = [name for name, case in cases.items() if case["options"]["G"] == 2]
    names = arguments.cases or ["paquid-g3", "paquid-g4", *two_class_cases]
    if unknown_names := [name for name in names if name not in cases]:
        parser.error(f"unknown cases {', '.join(unknown_names)}; choose from {', '.join(cases)}")
    reference_directory = arguments.reference.resolve()
    selected_cases = {name: cases[name] | {"file": str(reference_directory / cases[name]["file"])} for name in names}
    return selected_cases, arguments.lcmm_starts


def time_pyrojlcm(case):
    """Return the lowest log-likelihood over the seeds, and the median seconds."""
    import pandas as pd

    import pyrojlcm as pj

    table = pd.read_csv(case["file"])

    def run_fit(seed):
        result = pj.fit(pj.JointData(table, **case["data"]), **case["options"], seed=seed)
        return result.loglik, result.estimates

    run_fit(0)  # loads the modules that are imported on first use
    results, seconds = harness.time_over_seeds(run_fit)
    return min(loglik for loglik, _ in results), seconds


def compare_case(name, case, starts):
    loglik, seconds = time_pyrojlcm(case)
    lcmm_result = harness.run_r_script("lcmm_fits.R", {"case": case, "starts": starts})
    lcmm_seconds = lcmm_result["one_class_seconds"] + LCMM_START_COUNT * lcmm_result["seconds_per_start"]
    return {
        "Case": name,
        "pyrojlcm (s)": f"{seconds:.2f}",
        "lcmm, one start (s)": f"{lcmm_result['seconds_per_start']:.1f}",
        f"lcmm, {LCMM_START_COUNT} starts (s)": f"{lcmm_seconds:.1f}",
        "Ratio": f"{lcmm_seconds / seconds:.0f}x",
        "pyrojlcm log-likelihood": f"{loglik:.3f}",
        "lcmm log-likelihood": f"{lcmm_result['loglik']:.3f}"
        + ("" if lcmm_result["converged"] else " (not converged)"),
        "Reference": f"{case['expected']['loglik']:.3f}",
    }


def main():
    harness.use_one_core()
    cases, starts = parse_arguments()
    print(harness.describe_platform(harness.require_r("lcmm")), end="\n\n")
    harness.print_table(compare_case(name, case, starts) for name, case in cases.items())
    print(
        f"\npyrojlcm: median time and lowest log-likelihood of {len(harness.SEEDS)} seeds, imports excluded."
        f"\nlcmm: the one-class fit, plus the mean time of {starts} random starts of at most 30 iterations, scaled to"
        f" {LCMM_START_COUNT}.\nIts log-likelihood is that of the best of those {starts}, run to convergence untimed."
    )


if __name__ == "__main__":
    main()
