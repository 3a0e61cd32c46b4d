"""Count, over seeds, the optima at which the default search ends on one reference case."""

import argparse
import json
from collections import Counter
from pathlib import Path

import harness


def main():
    harness.use_one_core()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, required=True, help="directory with reference/lcmm.json and data/")
    parser.add_argument("--case", default="paquid-g4")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    case = json.loads((arguments.reference / "reference" / "lcmm.json").read_text(encoding="utf-8"))[arguments.case]

    import pyrojlcm as pj

    data = pj.JointData(arguments.reference / case["file"], **case["data"])
    optimum_counts = Counter(
        f"{pj.fit(data, **case['options'], seed=seed).loglik:.3f}" for seed in range(arguments.seeds)
    )
    harness.print_table({"Log-likelihood": loglik, "Seeds": count} for loglik, count in optimum_counts.most_common())


if __name__ == "__main__":
    main()
