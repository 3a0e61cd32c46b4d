"""Time risks with intervals for subjects resampled from PBC, against lcmm's dynpred with as many draws."""

import argparse
import json
import tempfile
from pathlib import Path

import harness

LANDMARK, HORIZONS = 3, [1, 2, 5]


def resample_subjects(table, subjects):
    """Draw subjects who are at risk at the landmark, with their visits up to it, under new ids."""
    history = table[(table.years > LANDMARK) & (table.year <= LANDMARK)]
    sampled_ids = history[["id"]].drop_duplicates().sample(subjects, replace=True, random_state=0)
    return (
        sampled_ids.assign(new_id=range(1, subjects + 1))
        .merge(history)
        .drop(columns="id")
        .rename(columns={"new_id": "id"})
    )


def main():
    harness.use_one_core()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, required=True, help="directory with reference/lcmm.json and data/")
    parser.add_argument("--subjects", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=200)
    arguments = parser.parse_args()
    case = json.loads((arguments.reference / "reference" / "lcmm.json").read_text(encoding="utf-8"))["pbc-g3"]
    case["file"] = str(arguments.reference.resolve() / case["file"])
    print(harness.describe_platform(harness.require_r("lcmm")), end="\n\n")

    import pandas as pd

    import pyrojlcm as pj

    table = pd.read_csv(case["file"])
    fit = pj.fit(pj.JointData(table, **case["data"]), **case["options"])
    newdata = resample_subjects(table, arguments.subjects)
    (risks, *_), seconds = harness.time_over_seeds(
        lambda seed: fit.predict_risk(newdata, LANDMARK, HORIZONS, draws=arguments.draws, seed=seed)
    )
    with tempfile.TemporaryDirectory() as directory:
        newdata.to_csv(path := Path(directory, "newdata.csv"), index=False)
        request = {"newdata": str(path), "landmark": LANDMARK, "horizons": HORIZONS, "draws": arguments.draws}
        lcmm_result = harness.run_r_script("lcmm_dynpred.R", request | {"case": case})
    lcmm_risks = pd.DataFrame(
        lcmm_result["predicted"], columns=["subject", "landmark", "horizon", "median", "lower", "upper"]
    )
    merged_risks = risks.merge(
        lcmm_risks.astype(float), on=["subject", "horizon"], suffixes=("", "_lcmm"), validate="1:1"
    )
    limit_difference = (
        (merged_risks.lower - merged_risks.lower_lcmm).abs() + (merged_risks.upper - merged_risks.upper_lcmm).abs()
    ).mean() / 2
    row = {
        "Subjects": arguments.subjects,
        "Draws": arguments.draws,
        "pyrojlcm (s)": f"{seconds:.3f}",
        "dynpred (s)": f"{lcmm_result['seconds']:.1f}",
        "Ratio": f"{lcmm_result['seconds'] / seconds:.0f}x",
        "Mean absolute difference of the limits": f"{limit_difference:.4f}",
    }
    harness.print_table([row])


if __name__ == "__main__":
    main()
