"""Parameter recovery in scenarios I to III and ``overlap`` of Harris, Nakhaei Rad and Skhosana (2026).

Both gates are fitted to the same cohorts, with the true number of classes and default settings. In ``overlap`` there
is also an oracle, a logistic gate on the true log-odds, which isolates the error that is not due to the gate.
"""

import numpy as np
from runner import build_case_grid, build_study_parser, parse_positive_integer, run_study
from scipy.integrate import trapezoid
from summaries import (
    PARAMETER_KEYS,
    compute_parameter_errors,
    count_failures,
    format_mean_and_error,
    match_true_classes,
    print_table,
    unnest_records,
)

import pyrojlcm as pj

SCENARIOS = ["two-class", "three-class", "four-class", "overlap"]
CASE_COLUMNS = ["scenario", "subjects", "gate"]
TIME_POINT_COUNT = 200  # for the trapezoid rule


def run_replicate(scenario, subjects, censoring, gate, seed):
    cohort = pj.simulate(scenario, subjects, seed, censoring=None if scenario == "overlap" else censoring)
    truth = cohort.truth
    visits, formulas = cohort.visits, cohort.formulas
    if gate == "oracle":
        visits = visits.assign(log_odds=visits["id"].map(np.log(truth.shares[2] / truth.shares[1])))
        formulas, gate = formulas | {"membership": "~ log_odds"}, "logistic"
    options = cohort.options | {"gate": gate, "seed": seed, "progress": False}
    fit = match_true_classes(pj.fit(pj.JointData(visits, **formulas), **options), truth)
    class_probs = fit.predict_class(visits, given="covariates")
    return {
        "converged": bool(fit.converged),
        "network": fit.gate == "neural",
        "censored": truth.censored,
        "misclassified": float((fit.classes != truth.classes).mean()),
        "misclassified_by_truth": float((truth.class_probabilities.idxmax(axis=1) != truth.classes).mean()),
        "shares_mse": float(np.mean((class_probs.to_numpy() - truth.shares.to_numpy()) ** 2)),
        "survival_ise": compute_survival_ise(fit, truth, visits["event_time"].max()),
        "parameters": compute_parameter_errors(fit, truth),
    }


def compute_survival_ise(fit, truth, end_time):
    """Return the squared error of the paper's equation 12, averaged over subjects and over (0, `end_time`).

    That is the classes' survival curves weighted by a subject's class probabilities. Its true value is the same sum
    under the true parameters.
    """
    times = np.linspace(0, end_time, TIME_POINT_COUNT)
    curves = fit.class_survival(times, draws=0).pivot(index="class", columns="time", values="survival")
    estimated_survival = fit.class_probabilities.to_numpy() @ curves.to_numpy()
    true_survival = truth.class_probabilities.to_numpy() @ truth.survival(times).to_numpy().T
    return float(trapezoid((estimated_survival - true_survival) ** 2, times).mean() / end_time)


def summarize_cases(table, parameters):
    coverage = parameters.groupby([*CASE_COLUMNS, "seed"])["covered"].mean().rename("coverage")
    table = table.join(coverage, on=[*CASE_COLUMNS, "seed"]).assign(
        coverage=lambda rows: 100 * rows["coverage"].fillna(0),
        gap=table["misclassified"] - table["misclassified_by_truth"],
    )
    measure_names = [
        "censored",
        "coverage",
        "misclassified",
        "misclassified_by_truth",
        "gap",
        "shares_mse",
        "survival_ise",
    ]
    return table.groupby(CASE_COLUMNS, sort=False).agg(
        replicates=("seed", "size"),
        failed=("converged", count_failures),
        with_network=("network", "sum"),
        **{name: (name, format_mean_and_error) for name in measure_names},
    )


def summarize_parameters(parameters):
    return parameters.groupby([*CASE_COLUMNS, *PARAMETER_KEYS], dropna=False, sort=False).agg(
        true=("value", "first"),
        bias=("deviation", format_mean_and_error),
        mse=("squared", format_mean_and_error),
        coverage=("covered", format_mean_and_error),
    )


def summarize_terms(parameters):
    """Average over the classes within each replicate, so that the Monte Carlo errors account for their dependence."""
    means = parameters.groupby([*CASE_COLUMNS, "term", "seed"], sort=False)[["deviation", "squared", "covered"]].mean()
    means.columns = ["bias", "mse", "coverage"]
    return means.groupby([*CASE_COLUMNS, "term"], sort=False).agg(format_mean_and_error)


def main():
    parser = build_study_parser(__doc__, "recovery", replicates=100)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--subjects", nargs="+", type=parse_positive_integer, default=[100, 1000])
    parser.add_argument("--censoring", type=float, choices=[0.05, 0.25, 0.5], default=0.25, help="ignored by overlap")
    arguments = parser.parse_args()
    cases = build_case_grid(
        scenario=arguments.scenarios,
        subjects=arguments.subjects,
        censoring=[arguments.censoring],
        gate=["neural", "logistic", "oracle"],
    )
    cases = [case for case in cases if case["gate"] != "oracle" or case["scenario"] == "overlap"]
    table = run_study(run_replicate, cases, arguments)
    parameters = unnest_records(table, "parameters").assign(squared=lambda rows: rows["deviation"] ** 2)
    print_table("Each parameter: mean (Monte Carlo error)", summarize_parameters(parameters))
    print_table("Each term, averaged over the classes", summarize_terms(parameters))
    print_table("Each case", summarize_cases(table, parameters))


if __name__ == "__main__":
    main()
