"""Time the shared-random-effects model, from a DataFrame to standard errors, against JM at tight tolerances."""

import argparse
import json
from pathlib import Path

import harness


def compare_case(name, case):
    import pandas as pd

    import pyrojlcm as pj

    table = pd.read_csv(case["file"])

    def run_fit(seed):
        result = pj.fit(pj.JointData(table, **case["data"]), **case["options"], seed=seed)
        return result.loglik, result.estimates.set_index("term").estimate["association"]

    run_fit(0)  # loads the modules that are imported on first use
    ((loglik, association), *_), seconds = harness.time_over_seeds(run_fit)
    jm_result = harness.run_r_script("jm_fits.R", case)
    return {
        "Case": name,
        "pyrojlcm (s)": f"{seconds:.2f}",
        "JM (s)": f"{jm_result['seconds']:.1f}",
        "Ratio": f"{jm_result['seconds'] / seconds:.0f}x",
        "Log-likelihoods": f"{loglik:.3f}, {jm_result['loglik']:.3f}",
        "Associations": f"{association:.4f}, {jm_result['association']:.4f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, required=True, help="directory with reference/jm.json and data/")
    reference_directory = parser.parse_args().reference.resolve()
    cases = json.loads((reference_directory / "reference" / "jm.json").read_text(encoding="utf-8"))
    harness.use_one_core()
    print(harness.describe_platform(harness.require_r("JM")))
    harness.print_table(
        compare_case(name, case | {"file": str(reference_directory / case["file"])}) for name, case in cases.items()
    )


if __name__ == "__main__":
    main()
