"""Predicting dementia in PAQUID: both gates with 2 to 4 classes, one class, and the shared-effects model.

A replicate is one 5-fold cross-validation, whose seed gives all models the same folds. The file is lcmm's
``paquid``, for the subjects with agedem > age_init, with normMMSE (from NormPsy) and age65 = (age - 65) / 10.
"""

import hashlib
from functools import partial
from pathlib import Path

from runner import build_case_grid, build_study_parser, run_study
from summaries import count_failures, format_mean_and_error, print_table, to_records, unnest_records

import pyrojlcm as pj
from pyrojlcm.common.warning_relay import collect_warnings

FORMULAS = {
    "subject": "ID",
    "time": "age",
    "longitudinal": "normMMSE ~ age65 + I(age65**2) + CEP",
    "mixture": "~ age65 + I(age65**2)",
    "random": "~ age65 + I(age65**2)",
    "survival": "Surv(age_init, agedem, dem) ~ CEP + male",
    "membership": "~ CEP + male",
}
# With G=1 the gate has no parameters, so both gates give the same model.
MODELS = {"one-class": {"G": 1}, "shared-effects": {"G": 1, "association": "value"}} | {
    f"{gate}-{G}": {"G": G, "gate": gate} for G in (2, 3, 4) for gate in ("logistic", "neural")
}
LANDMARKS, HORIZON = [75, 80, 85], 5
SCORES = ["auc", "brier", "integrated_brier", "log_score", "marker_rmse"]


def run_replicate(data, checksum, model, seed):
    """Cross-validate `model`, and fit it to all subjects. `checksum` only distinguishes the result files."""
    options = MODELS[model] | {"seed": seed, "progress": False}
    with collect_warnings() as messages:
        scores = pj.cross_validate(data, landmark=LANDMARKS, horizon=HORIZON, **options)
    fit = pj.fit(data, **options)
    return {
        "converged": bool(fit.converged) and not any("'not converged'" in message for message, _ in messages),
        "network": fit.gate == "neural",
        **{name: float(getattr(fit, name)) for name in ("loglik", "n_parameters", "bic")},
        "scores": to_records(scores),
    }


def main():
    parser = build_study_parser(__doc__, "paquid", replicates=5)
    parser.add_argument("file", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    data = pj.JointData(arguments.file, **FORMULAS)
    checksum = hashlib.sha256(arguments.file.read_bytes()).hexdigest()[:8]
    table = run_study(
        partial(run_replicate, data), build_case_grid(checksum=[checksum], model=arguments.models), arguments
    )
    fit_summary = table.groupby("model", sort=False).agg(
        failed=("converged", count_failures),
        with_network=("network", "sum"),
        **{name: (name, "median") for name in ("loglik", "n_parameters", "bic")},
    )
    print_table(
        "Fits to all subjects: medians over the seeds. A replicate fails if any of its six fits fails",
        fit_summary.round(1),
    )
    scores = unnest_records(table, "scores")
    columns = ["at_risk", "events", "auc", "auc_lower", "auc_upper", "brier", "brier_lower", "brier_upper"]
    by_landmark = scores.groupby(["landmark", "model"])[columns].mean().round(3)
    print_table("Held-out scores and their 95% intervals: means over the replicates", by_landmark)
    means = scores.groupby(["model", "seed"], sort=False)[SCORES].mean(numeric_only=True)
    print_table(
        "Means over the landmarks (standard error over fold assignments)",
        means.groupby("model", sort=False).agg(format_mean_and_error),
    )


if __name__ == "__main__":
    main()
