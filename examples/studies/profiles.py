"""Simulation study of the scenario ``profiles``: the choice of G, classification, coverage and bias.

Each replicate is fitted with 1 to 5 classes, and with the conventional survival mixture, which has no profile.
"""

import numpy as np
import pandas as pd
from runner import build_case_grid, build_study_parser, parse_positive_integer, run_study
from summaries import PARAMETER_KEYS, compute_parameter_errors, match_true_classes, unnest_records

import pyrojlcm as pj

TRUE_G, CLASS_COUNTS = 4, range(1, 6)


def compute_rand_index(first_labels, second_labels):
    """Return the proportion of subject pairs on which the two partitions agree."""

    def count_pairs(counts):
        return float((counts * (counts - 1)).sum() / 2)

    table = pd.crosstab(first_labels, second_labels).to_numpy()
    disagreement_count = count_pairs(table.sum(0)) + count_pairs(table.sum(1)) - 2 * count_pairs(table)
    return 1 - disagreement_count / count_pairs(table.sum())


def score_fit(fit, truth):
    fit = match_true_classes(fit, truth)
    return {
        "converged": bool(fit.converged),
        "rand": compute_rand_index(fit.classes, truth.classes),
        "parameters": compute_parameter_errors(fit, truth),
    }


def run_replicate(subjects, seed):
    cohort = pj.simulate("profiles", subjects, seed)
    truth, data_without_profile = cohort.truth, pj.JointData(cohort.visits, **cohort.formulas | {"profile": None})
    fits = {G: pj.fit(cohort.data, G, seed=seed, progress=False) for G in CLASS_COUNTS}
    return {
        "chosen": min(fits, key=lambda G: fits[G].bic),
        "true_rand": compute_rand_index(truth.class_probabilities.idxmax(axis=1), truth.classes),
        "profile": score_fit(fits[TRUE_G], truth),
        "conventional": score_fit(pj.fit(data_without_profile, TRUE_G, seed=seed, progress=False), truth),
    }


def print_report(results):
    print(f"BIC chose: {results['chosen'].value_counts().sort_index().to_dict()}")
    print(f"Rand index with the true parameters: {results['true_rand'].mean():.4f}")
    for model in ("profile", "conventional"):
        scores = pd.DataFrame(results[model].dropna().tolist())
        parameter_groups = unnest_records(scores, "parameters").groupby(PARAMETER_KEYS, dropna=False, sort=False)
        table = parameter_groups.agg(
            bias=("deviation", "mean"),
            rmse=("deviation", lambda deviation: np.sqrt(np.mean(deviation**2))),
            coverage=("covered", "mean"),
        )
        print(
            f"\n{model}: {scores['converged'].sum()} of {len(results)} converged; "
            f"Rand index {scores['rand'].mean():.4f}; coverage {table['coverage'].mean():.3f} "
            f"({table['coverage'].min():.3f} to {table['coverage'].max():.3f})"
        )
        table["absolute bias"] = table.pop("bias").abs()
        groups = [
            "log hazard ratio" if submodel == "survival" and term not in ("scale", "shape") else term.split("(")[0]
            for submodel, term, _ in table.index
        ]
        print(table.groupby(np.array(groups), sort=False).mean().round(3).to_string())


def main():
    parser = build_study_parser(__doc__, "profiles", replicates=200)
    parser.add_argument("--subjects", type=parse_positive_integer, default=1000)
    arguments = parser.parse_args()
    print_report(run_study(run_replicate, build_case_grid(subjects=[arguments.subjects]), arguments))


if __name__ == "__main__":
    main()
