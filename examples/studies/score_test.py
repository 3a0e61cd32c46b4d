"""The size and the power of the score test of conditional independence, with two classes.

Conditional independence holds in ``quadratic-gate``, and fails in ``shared-effects``.
"""

from runner import build_case_grid, build_study_parser, parse_positive_integer, run_study
from summaries import count_failures, format_mean_and_error, format_percentage, print_table

import pyrojlcm as pj

GATE_INPUTS = {"quadratic-gate": "~ x", "shared-effects": "~ age"}
SIGNIFICANCE_LEVEL = 0.05


def run_replicate(scenario, subjects, gate, seed):
    cohort = pj.simulate(scenario, subjects, seed)
    data = pj.JointData(cohort.visits, **cohort.formulas | {"membership": GATE_INPUTS[scenario]})
    fit = pj.fit(data, G=2, gate=gate, seed=seed, progress=False)
    test = fit.score_test()
    return {"converged": bool(fit.converged), "statistic": test.statistic, "pvalue": test.pvalue}


def main():
    parser = build_study_parser(__doc__, "score_test", replicates=400)
    parser.add_argument("--subjects", type=parse_positive_integer, default=500)
    arguments = parser.parse_args()
    cases = build_case_grid(scenario=GATE_INPUTS, subjects=[arguments.subjects], gate=["neural", "logistic"])
    table = run_study(run_replicate, cases, arguments).assign(rejected=lambda rows: rows["pvalue"] < SIGNIFICANCE_LEVEL)
    summary = table.groupby(["scenario", "gate"], sort=False).agg(
        replicates=("seed", "size"),
        failed=("converged", count_failures),
        rejected=("rejected", format_percentage),
        statistic=("statistic", format_mean_and_error),
    )
    print_table(
        f"Percent rejected at the {SIGNIFICANCE_LEVEL:.0%} level, and the mean statistic (Monte Carlo error)", summary
    )


if __name__ == "__main__":
    main()
