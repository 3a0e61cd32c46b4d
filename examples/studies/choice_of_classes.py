"""How often each criterion chooses the true number of classes, among 2 to 5, in scenarios I to III."""

import pandas as pd
from runner import build_case_grid, build_study_parser, parse_positive_integer, run_study
from summaries import count_failures, format_percentage, print_table, to_records, unnest_records

import pyrojlcm as pj

SCENARIOS = ["two-class", "three-class", "four-class"]
CASE_COLUMNS = ["scenario", "gate"]
CRITERIA = ["bic", "icl", "aic"]
CLASS_COUNTS = range(2, 6)


def run_replicate(scenario, subjects, gate, seed):
    cohort = pj.simulate(scenario, subjects, seed)
    options = cohort.options | {"G": CLASS_COUNTS, "gate": gate}
    selection = pj.select(cohort.data, **options, seed=seed, progress=False)
    fit_table = selection.table[["loglik", "n_parameters", *CRITERIA, "converged", "flags"]]
    return {
        "true": cohort.options["G"],
        "best": selection.best.G,
        **{f"lowest_{name}": int(fit_table[name].idxmin()) for name in CRITERIA},
        "fits": to_records(fit_table.reset_index()),
    }


def main():
    parser = build_study_parser(__doc__, "choice_of_classes", replicates=50)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--subjects", type=parse_positive_integer, default=1000)
    arguments = parser.parse_args()
    cases = build_case_grid(scenario=arguments.scenarios, subjects=[arguments.subjects], gate=["neural", "logistic"])
    table = run_study(run_replicate, cases, arguments)
    groups = [table[name] for name in CASE_COLUMNS]
    is_correct = table[["best", *(f"lowest_{name}" for name in CRITERIA)]].eq(table["true"], axis=0)
    print_table("Percent correct (Monte Carlo error)", is_correct.groupby(groups, sort=False).agg(format_percentage))
    print_table("The G of select(...).best", pd.crosstab(groups, table["best"]))
    print_table("The G of lowest BIC", pd.crosstab(groups, table["lowest_bic"]))
    print_table(
        "Failed fits",
        unnest_records(table, "fits").groupby([*CASE_COLUMNS, "G"])["converged"].agg(count_failures).unstack(),
    )


if __name__ == "__main__":
    main()
