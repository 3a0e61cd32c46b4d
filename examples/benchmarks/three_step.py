"""Bias and coverage of the three-step methods, against regression on the assigned classes."""

import argparse

import harness
import numpy as np

import pyrojlcm as pj
from pyrojlcm.evaluation.three_step import fit_class_regression
from pyrojlcm.simulation import match_classes

EFFECT_SIZE = 1.5  # class difference in SDs of the external variable, which equals its log odds ratio


def run_replicate(subjects, seed):
    """Return (corrected estimate, naive estimate, covered) for the variable as a predictor and as an outcome."""
    cohort = pj.simulate("linear-gate", subjects, seed=seed)
    fit, true_classes = pj.fit(cohort.data, **cohort.options, progress=False), cohort.truth.classes
    fit = fit.reorder(match_classes(fit.class_probabilities, true_classes))
    external_variable = (
        EFFECT_SIZE * (true_classes - 1) + np.random.default_rng(1000 + seed).normal(size=subjects)
    ).to_frame("w")
    corrected = (
        fit.class_predictors("~ w", external_variable).iloc[1],
        fit.class_outcome("w", external_variable).iloc[1],
    )
    naive = (
        fit_class_regression(np.eye(2)[fit.classes - 1], external_variable.to_numpy())[0][0, 1],
        external_variable.w[fit.classes == 2].mean(),
    )
    return [
        (row.estimate, naive_estimate, row.lower < EFFECT_SIZE < row.upper)
        for row, naive_estimate in zip(corrected, naive, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=2000)
    parser.add_argument("--replicates", type=int, default=40)
    arguments = parser.parse_args()
    results = np.array([run_replicate(arguments.subjects, seed) for seed in range(arguments.replicates)])
    means, standard_errors = results.mean(0), results.std(0) / len(results) ** 0.5
    harness.print_table(
        {
            "Quantity": name,
            "Truth": EFFECT_SIZE,
            "Three-step": f"{mean[0]:.2f} ± {error[0]:.2f}",
            "Assigned classes": f"{mean[1]:.2f} ± {error[1]:.2f}",
            "Three-step coverage": f"{mean[2]:.0%}",
        }
        for name, mean, error in zip(
            ("Log odds ratio", "Outcome's mean in class 2"), means, standard_errors, strict=True
        )
    )


if __name__ == "__main__":
    main()
