"""Regressions on latent classes that allow for their misclassification, as functions of arrays."""

from collections.abc import Callable

import numpy as np
import scipy

from pyrojlcm.errors import DataError

SEPARATION_THRESHOLD = 15.0  # log-odds per SD of a predictor, above which the likelihood is taken to have no maximum


def compute_misclassification_matrix(posterior: np.ndarray, assigned: np.ndarray) -> np.ndarray:
    """Return P(assigned class | true class), (true, assigned), from probabilities and assignments (subject, class)."""
    matrix = posterior.T @ assigned / np.maximum(posterior.sum(0), 1e-300)[:, None]
    if np.linalg.svd(matrix, compute_uv=False)[-1] < 1e-3:
        raise DataError(
            "A class is empty, or indistinguishable from the others, so misclassification cannot be corrected. "
            "Use fewer classes."
        )
    return matrix


def fit_class_regression(evidence: np.ndarray, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a multinomial logit to classes that are observed with error (Vermunt, 2010).

    Parameters
    ----------
    evidence : (subject, class)
        P(the subject's assignment | true class).
    predictors : (subject, term)
        Without an intercept.

    Returns
    -------
    estimate, se : (class - 1, 1 + term)
        Log-odds against the first class, the intercept first.
    """
    mean, sd = predictors.mean(0), predictors.std(0)
    design = np.c_[np.ones(len(predictors)), (predictors - mean) / sd]
    shape = evidence.shape[1] - 1, design.shape[1]

    def compute_prior(coefficients: np.ndarray) -> np.ndarray:
        return np.exp(_compute_class_log_probs(coefficients, design))

    def compute_posterior(prior: np.ndarray) -> np.ndarray:
        return prior * evidence / (prior * evidence).sum(1, keepdims=True)

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        prior = compute_prior(coefficients)
        return -np.log((prior * evidence).sum(1)).sum(), ((prior - compute_posterior(prior))[:, 1:].T @ design).ravel()

    def compute_information(coefficients: np.ndarray) -> np.ndarray:
        prior = compute_prior(coefficients)
        return _compute_multinomial_information(prior, design) - _compute_multinomial_information(
            compute_posterior(prior), design
        )

    optimum = _minimize_loss(compute_loss, compute_information, shape[0] * shape[1])
    unstandardization = np.kron(
        np.eye(shape[0]), np.block([[np.ones(1), -mean / sd], [np.zeros((len(sd), 1)), np.diag(1 / sd)]])
    )
    variance = np.diagonal(unstandardization @ np.linalg.solve(compute_information(optimum), unstandardization.T))
    return (unstandardization @ optimum).reshape(shape), np.sqrt(variance).reshape(shape)


def smooth_posterior(posterior: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Return P(class | predictors), (subject, class), from a multinomial logit with ``posterior`` as the response."""
    design = np.c_[np.ones(len(predictors)), (predictors - predictors.mean(0)) / predictors.std(0)]

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        class_log_probs = _compute_class_log_probs(coefficients, design)
        return -(posterior * class_log_probs).sum(), ((np.exp(class_log_probs) - posterior)[:, 1:].T @ design).ravel()

    def compute_information(coefficients: np.ndarray) -> np.ndarray:
        return _compute_multinomial_information(np.exp(_compute_class_log_probs(coefficients, design)), design)

    coefficients = _minimize_loss(compute_loss, compute_information, (posterior.shape[1] - 1) * design.shape[1])
    return np.exp(_compute_class_log_probs(coefficients, design))


def _compute_class_log_probs(coefficients: np.ndarray, design: np.ndarray) -> np.ndarray:
    log_odds = design @ coefficients.reshape(-1, design.shape[1]).T
    return scipy.special.log_softmax(np.c_[np.zeros(len(design)), log_odds], axis=1)


def _minimize_loss(compute_loss: Callable, compute_information: Callable, coefficient_count: int) -> np.ndarray:
    optimum = scipy.optimize.minimize(
        compute_loss, np.zeros(coefficient_count), jac=True, hess=compute_information, method="trust-ncg", tol=1e-8
    ).x
    if np.abs(optimum).max() > SEPARATION_THRESHOLD or np.linalg.eigvalsh(compute_information(optimum))[0] < 1e-5:
        raise DataError(
            "A predictor in formula separates the classes, so its odds ratio has no finite estimate. Remove it, or "
            "merge its levels."
        )
    return optimum


def _compute_multinomial_information(probabilities: np.ndarray, design: np.ndarray) -> np.ndarray:
    weighted = (probabilities[:, 1:, None] * design[:, None]).reshape(len(design), -1)
    same_class = np.kron(np.eye(probabilities.shape[1] - 1), np.ones((design.shape[1],) * 2))
    return same_class * np.tile(weighted.T @ design, probabilities.shape[1] - 1) - weighted.T @ weighted


def compute_corrected_means(
    weights: np.ndarray, outcome: np.ndarray, covariates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate an outcome's class means by weighted least squares (Bolck, Croon and Hagenaars, 2004).

    Parameters
    ----------
    weights : (subject, class)
        Rows of the inverse misclassification matrix, which sum to one and may be negative.
    outcome : (subject, output)
    covariates : (subject, term)
        The means are given at their average.

    Returns
    -------
    means : (class, output)
    covariance : (class * output, class * output)
        The sandwich estimate.
    """
    means, influence = solve_class_means(weights, outcome, covariates)
    return means, influence.T @ influence


def solve_class_means(
    weights: np.ndarray, outcome: np.ndarray, covariates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means of ``compute_corrected_means``, and each subject's influence (subject, class * output)."""
    G, standardized = weights.shape[1], (covariates - covariates.mean(0)) / covariates.std(0)
    cross_products = weights.T @ standardized
    gram = np.block([[np.diag(weights.sum(0)), cross_products], [cross_products.T, standardized.T @ standardized]])
    if weights.sum(0).min() < 1 or np.linalg.matrix_rank(gram) < len(gram):
        raise DataError("The subjects with this outcome are too few in some class. Use fewer classes or covariates.")
    inverse = np.linalg.inv(gram)
    means, slopes = np.split(inverse @ np.c_[weights, standardized].T @ outcome, [G])
    residuals = weights[..., None] * ((outcome - standardized @ slopes)[:, None] - means)
    scores = np.concatenate([residuals, standardized[..., None] * residuals.sum(1, keepdims=True)], 1)
    return means, (inverse[:G] @ scores).reshape(len(outcome), -1)
