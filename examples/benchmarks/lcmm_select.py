"""Time the choice among one to five classes on PAQUID, against lcmm's search from random starts for each."""

import argparse
import json
from pathlib import Path

import harness
from lcmm_fits import LCMM_START_COUNT

CLASS_COUNTS = [2, 3, 4, 5]


def main():
    harness.use_one_core()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, required=True, help="directory with reference/lcmm.json and data/")
    parser.add_argument("--lcmm-starts", type=int, default=1, help=f"starts to time, then scaled to {LCMM_START_COUNT}")
    arguments = parser.parse_args()
    case = json.loads((arguments.reference / "reference" / "lcmm.json").read_text(encoding="utf-8"))["paquid-g2"]
    case["file"] = str(arguments.reference.resolve() / case["file"])
    print(harness.describe_platform(harness.require_r("lcmm")), end="\n\n")

    import pandas as pd

    import pyrojlcm as pj

    table = pd.read_csv(case["file"])

    def run_selection(seed, class_counts=(1, *CLASS_COUNTS)):
        data = pj.JointData(table, **case["data"])
        return pj.select(data, class_counts, mode="mle", gate="logistic", seed=seed, progress=False).table

    run_selection(0, [1])  # loads the modules that are imported on first use
    tables, seconds = harness.time_over_seeds(run_selection)
    lcmm_result = harness.run_r_script(
        "lcmm_select.R", {"case": case, "sizes": CLASS_COUNTS, "starts": arguments.lcmm_starts}
    )
    seconds_per_start = dict(
        zip([1, *CLASS_COUNTS], [lcmm_result["one_class_seconds"], *lcmm_result["seconds_per_start"]], strict=True)
    )
    harness.print_table(
        {
            "G": G,
            "lcmm, one start (s)": f"{start_seconds:.1f}",
            "pyrojlcm log-likelihood, by seed": ", ".join(
                f"{selection_table.loglik[G]:.3f}" for selection_table in tables
            ),
        }
        for G, start_seconds in seconds_per_start.items()
    )
    lcmm_seconds = lcmm_result["one_class_seconds"] + LCMM_START_COUNT * sum(lcmm_result["seconds_per_start"])
    print(
        f"\npyrojlcm: {seconds:.1f} s for the whole table, the median of {len(harness.SEEDS)} seeds."
        f"\nlcmm: {lcmm_seconds:.0f} s, scaled from {arguments.lcmm_starts} to {LCMM_START_COUNT} starts of at most"
        f" 30 iterations for each G, with none run to convergence.\nRatio: {lcmm_seconds / seconds:.0f}x"
    )


if __name__ == "__main__":
    main()
