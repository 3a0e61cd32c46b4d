"""Four classes that differ in two normal and two binary covariates, and in their effects on survival. No marker."""

from functools import partial

import numpy as np
from scipy.stats import multivariate_normal

from pyrojlcm.errors import DataError
from pyrojlcm.simulation.cohort import (
    Parameter,
    Simulation,
    Truth,
    build_id_index,
    build_visit_table,
    list_class_parameters,
)
from pyrojlcm.simulation.distributions import WeibullCensoring, WeibullHazards, compute_class_posterior, draw_categories

COVARIATES = ["x1", "x2", "b1", "b2"]
BINARY_CELLS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
RHO = 0.2
CENSORING: dict[float | None, WeibullCensoring] = {
    0.05: WeibullCensoring(scale=44, shape=2),
    0.25: WeibullCensoring(scale=15, shape=2),
    0.5: WeibullCensoring(scale=7.4, shape=2),
}

# One row for each class.
CLASS_PROBS = np.array([0.35, 0.28, 0.22, 0.15])
MEANS = 1.65 * np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]])
SDS = np.array([[1.0, 0.8], [0.8, 1.0], [0.9, 0.9], [1.1, 0.8]])
CORRELATIONS = np.array([0.3, -0.2, 0.0, 0.4])
PROPORTIONS = np.array([[0.25, 0.3], [0.7, 0.35], [0.35, 0.7], [0.75, 0.65]])
HAZARDS = WeibullHazards(scales=[10, 5, 7, 3], shapes=[1.5, 2, 1.2, 2.5])
LOG_HAZARD_RATIOS = np.array([[0.3, -0.2, 0.5, 0], [-0.3, 0.3, 0, 0.5], [0.4, 0.2, -0.5, 0.3], [0, -0.4, 0.4, -0.5]])

FORMULAS = {
    "longitudinal": None,
    "survival": "Surv(event_time, event) ~ " + " + ".join(f"mixture({name})" for name in COVARIATES),
    "profile": "~ " + " + ".join(COVARIATES),
}


def draw_cohort(rng: np.random.Generator, n: int, censoring: WeibullCensoring, visits: float | None) -> Simulation:
    if visits is not None:
        raise DataError(f"`visits` must be None for the scenario 'profiles', which has no marker, got {visits!r}.")
    class_probs = np.tile(CLASS_PROBS, (n, 1))
    classes = draw_categories(rng, class_probs)
    scale_tril = np.linalg.cholesky(_build_covariances())[classes]
    continuous_covariates = MEANS[classes] + np.einsum("nij,nj->ni", scale_tril, rng.standard_normal((n, 2)))
    cell_index = draw_categories(rng, _compute_cell_probabilities()[classes])
    log_hazard_ratios = np.column_stack([continuous_covariates, BINARY_CELLS[cell_index]]) @ LOG_HAZARD_RATIOS.T
    outcome = censoring.apply_censoring(
        rng, HAZARDS.draw_event_times(rng, classes, log_hazard_ratios[np.arange(n), classes])
    )

    covariates = dict(zip(COVARIATES, [*continuous_covariates.T, *BINARY_CELLS[cell_index].T], strict=True))
    compute_posterior = partial(_compute_posterior, continuous_covariates, cell_index, log_hazard_ratios, outcome)
    compute_survival = partial(_compute_mean_survival, classes, log_hazard_ratios)
    return Simulation(
        build_visit_table(np.arange(n), {}, outcome | covariates),
        dict(FORMULAS),
        {"G": len(CLASS_PROBS), "profile_dependence": "pairwise"},
        Truth(
            build_id_index(n),
            classes,
            class_probs,
            outcome["event"],
            _list_parameters(),
            compute_posterior,
            compute_survival,
        ),
    )


def _build_covariances() -> np.ndarray:
    """Return the covariance of the normal covariates, (G, 2, 2)."""
    return np.array(
        [
            np.outer(sd, sd) * [[1, correlation], [correlation, 1]]
            for sd, correlation in zip(SDS, CORRELATIONS, strict=True)
        ]
    )


def _compute_cell_probabilities() -> np.ndarray:
    """Return the probability of each pair of binary values, (G, cells), with correlation `RHO`."""
    proportions = PROPORTIONS[:, None]
    independent_probs = np.where(BINARY_CELLS, proportions, 1 - proportions).prod(axis=2)
    standardized = (BINARY_CELLS - proportions) / np.sqrt(proportions * (1 - proportions))
    return independent_probs * (1 + RHO * standardized.prod(axis=2))


def _compute_posterior(
    continuous_covariates: np.ndarray,
    cell_index: np.ndarray,
    log_hazard_ratios: np.ndarray,
    outcome: dict[str, np.ndarray],
) -> np.ndarray:
    log_densities = [
        multivariate_normal.logpdf(continuous_covariates, *moments)
        for moments in zip(MEANS, _build_covariances(), strict=True)
    ]
    profile_log_density = np.column_stack(log_densities) + np.log(_compute_cell_probabilities().T[cell_index])
    return compute_class_posterior(
        CLASS_PROBS, profile_log_density + HAZARDS.compute_log_density(**outcome, log_hazard_ratio=log_hazard_ratios)
    )


def _compute_mean_survival(classes: np.ndarray, log_hazard_ratios: np.ndarray, times: np.ndarray) -> np.ndarray:
    hazard_ratio = np.exp(log_hazard_ratios[np.arange(len(classes)), classes])
    survival_sums = [
        np.bincount(classes, np.exp(-cumulative_hazard[classes] * hazard_ratio), len(CLASS_PROBS))
        for cumulative_hazard in HAZARDS.compute_cumulative_hazard(times)
    ]
    class_sizes = np.bincount(classes, minlength=len(CLASS_PROBS))
    return np.array(survival_sums) / np.where(class_sizes > 0, class_sizes, np.nan)


def _list_parameters() -> list[Parameter]:
    return [
        *list_class_parameters("membership", ["Intercept"], np.log(CLASS_PROBS[1:] / CLASS_PROBS[0]), first_class=2),
        *HAZARDS.list_parameters(),
        *list_class_parameters("survival", COVARIATES, LOG_HAZARD_RATIOS),
        *list_class_parameters("profile", ["mean(x1)", "mean(x2)"], MEANS),
        *list_class_parameters("profile", ["sd(x1)", "sd(x2)"], SDS),
        *list_class_parameters("profile", ["cor(x1, x2)"], CORRELATIONS),
        *list_class_parameters("profile", ["P(b1=1)", "P(b2=1)"], PROPORTIONS),
        ("profile", "rho", None, RHO),
    ]
