"""Static, independent and sticky classes in the ddI/ddC trial (Goldman et al. 1996), by LOO, DIC and AUC.

The file is the ``aids`` table of R's JM package, written as CSV. Its CD4 counts are already square roots.
"""

import argparse
from pathlib import Path

import pandas as pd

import pyrojlcm as pj

SCHEDULE = [0, 2, 6, 12, 18]  # months
LANDMARK, HORIZON = 6, 6
COMMON_OPTIONS = {
    "G": 2,
    "gate": "logistic",
    "association": "value",
    "class_hazards": "proportional",
    "residual": "specific",
}
MODELS = {
    "static": COMMON_OPTIONS,
    "independent": COMMON_OPTIONS | {"switching": "independent", "schedule": SCHEDULE},
    "sticky": COMMON_OPTIONS | {"switching": "sticky", "schedule": SCHEDULE},
    # Independent classes may only reflect non-normal residuals, so compare them with G=1.
    "one class": {"G": 1, "association": "value"},
}


def read_trial_data(path):
    return pj.JointData(
        path,
        subject="patient",
        time="obstime",
        longitudinal="CD4 ~ obstime + drug",
        mixture="~ obstime",
        survival="Surv(Time, death) ~ drug",
        membership="~ prevOI",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the trial's visits")
    parser.add_argument("--draws", type=int, help="per chain; by default, until the diagnostics pass")
    parser.add_argument("--folds", type=int, default=5)
    arguments = parser.parse_args()

    data, rows, fits = read_trial_data(arguments.file), {}, {}
    for name, options in MODELS.items():
        fit = fits[name] = pj.fit(data, mode="bayes", draws=arguments.draws, **options)
        accuracy = pj.cross_validate(data, landmark=LANDMARK, horizon=HORIZON, folds=arguments.folds, **options)
        loo = fit.loo()
        rows[name] = {"LOO": loo.deviance, "DIC": fit.dic().deviance, "AUC": accuracy["auc"].item()}
        rows[name] |= {"R-hat": fit.estimation["rhat"], "unreliable for LOO": len(loo.unreliable)}
        print(f"{name}: {', '.join(f'{key} {value:.6g}' for key, value in rows[name].items())}", flush=True)

    table = pd.DataFrame(rows).T
    print(f"\nLOO and DIC are deviances. The AUC is cross-validated, for months {LANDMARK} to {LANDMARK + HORIZON}.")
    print(table.round(3))
    print(f"Best by LOO: {table.LOO.idxmin()}; by DIC: {table.DIC.idxmin()}; by AUC: {table.AUC.idxmax()}.")
    sticky_fit = fits["sticky"]
    print("\nUnder sticky classes, the monthly rate at which a class is redrawn:")
    print(sticky_fit.estimates.query("term == 'switching_rate'")[["estimate", "lower", "upper"]].to_string(index=False))
    print(f"An expected {sticky_fit.switch_probabilities().mean():.1%} of patients changed class between their visits.")
    print(sticky_fit.class_prevalence().pivot(index="time", columns="class", values="share").round(3))


if __name__ == "__main__":
    main()
