"""How often AIC and BIC choose correctly between switching and static classes, and each model's test AUC."""

from runner import build_case_grid, build_study_parser, parse_positive_integer, run_study
from summaries import unnest_records

import pyrojlcm as pj

TEST_SUBJECT_COUNT = 1000
LANDMARK, HORIZON = 0.5, 0.3
TRUE_MODELS = {"switching": "independent", "two-class": "static"}


def fit_static_and_switching(scenario, subjects, seed):
    """Fit static and independent classes to one cohort. Static classes cannot have time in their gate."""
    cohort = pj.simulate(scenario, subjects, seed)
    options = cohort.options | {"gate": "logistic", "seed": seed, "progress": False}
    time_constant_membership = {"membership": "~ x1"} if scenario == "switching" else {}
    static_data = pj.JointData(cohort.visits, **cohort.formulas | time_constant_membership)
    return {
        "static": pj.fit(static_data, **options | {"switching": None, "schedule": None}),
        "independent": pj.fit(cohort.data, **options | {"switching": "independent"}),
    }


def run_replicate(scenario, subjects, seed):
    rows = []
    for name, fit in fit_static_and_switching(scenario, subjects, seed).items():
        row = {"model": name, "aic": fit.aic, "bic": fit.bic, "converged": bool(fit.converged)}
        if scenario == "switching":
            test_visits = pj.simulate(scenario, TEST_SUBJECT_COUNT, 10_000 + seed).visits
            row["auc"] = fit.evaluate(test_visits, LANDMARK, HORIZON, replicates=0)["auc"].item()
        rows.append(row)
    return {"fits": rows}


def main():
    parser = build_study_parser(__doc__, "switching", replicates=20)
    parser.add_argument("--subjects", type=parse_positive_integer, default=300)
    arguments = parser.parse_args()
    results = run_study(run_replicate, build_case_grid(scenario=TRUE_MODELS, subjects=[arguments.subjects]), arguments)

    for scenario, table in unnest_records(results, "fits").groupby("scenario"):
        true_model = TRUE_MODELS[scenario]
        print(f"\nScenario {scenario!r}, {arguments.subjects} subjects: the true model is {true_model}.")
        for criterion in "aic", "bic":
            chosen = table.pivot(index="seed", columns="model", values=criterion).idxmin(axis=1)
            print(
                f"{criterion.upper()} chose it in {(chosen == true_model).sum()} of {arguments.replicates} replicates."
            )
        print(f"{table['converged'].sum()} of {2 * arguments.replicates} fits converged.")
        if scenario == "switching":
            print(f"AUC from {LANDMARK} to {LANDMARK + HORIZON}, on {TEST_SUBJECT_COUNT} new subjects:")
            print(table.groupby("model")["auc"].agg(["mean", "std"]).round(3))


if __name__ == "__main__":
    main()
