"""Censoring, hazard and marker distributions of the scenarios."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import softmax

from pyrojlcm.simulation.cohort import Parameter, list_class_parameters


def draw_categories(rng: np.random.Generator, probabilities: np.ndarray) -> np.ndarray:
    """Draw one zero-based category index for each row of `probabilities` (rows, categories)."""
    return (rng.random((len(probabilities), 1)) >= probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)


def compute_class_posterior(class_probs: np.ndarray, log_likelihood: np.ndarray) -> np.ndarray:
    """Return posterior class probabilities from `class_probs` and `log_likelihood`, all of shape (subjects, G)."""
    with np.errstate(divide="ignore"):  # class_probs can contain zeros
        return softmax(np.log(class_probs) + log_likelihood, axis=1)


@dataclass(frozen=True)
class WeibullCensoring:
    """Weibull censoring times, independent of the covariates, marker and event."""

    scale: float
    shape: float

    def apply_censoring(self, rng: np.random.Generator, event_time: np.ndarray) -> dict[str, np.ndarray]:
        """Draw censoring times, and return the observed ``event_time`` and ``event`` indicator, each (subjects,)."""
        censoring_time = self.scale * rng.weibull(self.shape, len(event_time))
        return {
            "event_time": np.minimum(event_time, censoring_time),
            "event": (event_time <= censoring_time).astype(np.int64),
        }


@dataclass(frozen=True)
class WeibullHazards:
    """One Weibull per class: S(t) = exp(-(t / scale)^shape exp(log_hazard_ratio))."""

    scales: Sequence[float]
    shapes: Sequence[float]

    def draw_event_times(
        self, rng: np.random.Generator, classes: np.ndarray, log_hazard_ratio: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Draw uncensored event times, (subjects,), by inverting the cumulative hazard."""
        baseline_cumulative_hazard = rng.standard_exponential(len(classes)) * np.exp(-log_hazard_ratio)
        return np.take(self.scales, classes) * baseline_cumulative_hazard ** (1 / np.take(self.shapes, classes))

    def compute_cumulative_hazard(self, times: np.ndarray) -> np.ndarray:
        """Return the cumulative baseline hazard, (times, G)."""
        return (times[:, None] / np.asarray(self.scales)) ** np.asarray(self.shapes)

    def compute_survival(self, times: np.ndarray) -> np.ndarray:
        """Return the baseline survival probability, (times, G)."""
        return np.exp(-self.compute_cumulative_hazard(times))

    def compute_log_density(
        self, event_time: np.ndarray, event: np.ndarray, log_hazard_ratio: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the log-likelihood of each outcome in each class, (subjects, G)."""
        scales, shapes = np.asarray(self.scales), np.asarray(self.shapes)
        log_hazard = np.log(shapes / scales) + (shapes - 1) * np.log(event_time[:, None] / scales) + log_hazard_ratio
        return event[:, None] * log_hazard - self.compute_cumulative_hazard(event_time) * np.exp(log_hazard_ratio)

    def list_parameters(self) -> list[Parameter]:
        return list_class_parameters("survival", ["scale", "shape"], np.column_stack([self.scales, self.shapes]))


def list_covariance_parameters(terms: Sequence[str], covariance: np.ndarray) -> list[Parameter]:
    """Return the SDs and correlations of a `covariance` (effects, effects) that is common to the classes."""
    sd = np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(sd, sd)
    values_by_term = {f"sd({term})": sd[index] for index, term in enumerate(terms)}
    values_by_term |= {f"cor({terms[i]}, {terms[j]})": correlation[i, j] for i, j in combinations(range(len(terms)), 2)}
    return [("longitudinal", term, None, value) for term, value in values_by_term.items()]


@dataclass(frozen=True)
class PolynomialMarker:
    """A linear mixed model that is polynomial in `time_column`, with random effects on its leading terms.

    `coefficients` is (G, terms). `covariance` is (effects, effects), and each class multiplies its SDs by its
    entry of `sd_multipliers`.
    """

    coefficients: Sequence[Sequence[float]]
    covariance: Sequence[Sequence[float]]
    residual_sd: float
    sd_multipliers: Sequence[float] | None = None
    time_column: str = "time"

    @property
    def terms(self) -> list[str]:
        return ["Intercept", self.time_column, f"I({self.time_column} ** 2)"][: len(self.coefficients[0])]

    @property
    def class_sd_multipliers(self) -> np.ndarray:
        return np.ones(len(self.coefficients)) if self.sd_multipliers is None else np.asarray(self.sd_multipliers)

    def build_formulas(self) -> dict[str, str]:
        fixed_terms = " + ".join(self.terms[1:])
        random_terms = " + ".join(self.terms[1 : len(self.covariance)]) or "1"
        return {"longitudinal": f"y ~ {fixed_terms}", "random": f"~ {random_terms}"}

    def draw_subject_coefficients(self, rng: np.random.Generator, classes: np.ndarray) -> np.ndarray:
        """Draw each subject's coefficients, the class's plus the random effects, (subjects, terms)."""
        effect_count = len(self.covariance)
        effects = rng.standard_normal((len(classes), effect_count)) @ np.linalg.cholesky(self.covariance).T
        subject_coefficients = np.asarray(self.coefficients, dtype=np.float64)[classes]
        subject_coefficients[:, :effect_count] += effects * self.class_sd_multipliers[classes, None]
        return subject_coefficients

    def draw_measurements(
        self, rng: np.random.Generator, subject_coefficients: np.ndarray, subject_index: np.ndarray, time: np.ndarray
    ) -> np.ndarray:
        """Draw the marker at each visit, (visits,)."""
        mean = sum(coefficient[subject_index] * time**power for power, coefficient in enumerate(subject_coefficients.T))
        return mean + self.residual_sd * rng.standard_normal(len(time))

    def compute_log_density(self, subject_index: np.ndarray, time: np.ndarray, marker: np.ndarray) -> np.ndarray:
        """Return the log-likelihood of each subject's values in each class, (subjects, G), by Woodbury's identity."""
        powers = np.arange(len(self.covariance))
        time_power_sums = np.column_stack(
            [np.bincount(subject_index, time**power) for power in range(2 * len(powers) - 1)]
        )
        gram = time_power_sums[:, powers[:, None] + powers] / self.residual_sd**2
        class_deviances = []
        for coefficients, multiplier in zip(self.coefficients, self.class_sd_multipliers, strict=True):
            scale_tril = multiplier * np.linalg.cholesky(self.covariance)
            residual = (marker - np.polynomial.polynomial.polyval(time, coefficients)) / self.residual_sd
            scores = np.column_stack([np.bincount(subject_index, residual * time**power) for power in powers])
            scores = scores @ scale_tril / self.residual_sd
            precision = np.eye(len(powers)) + scale_tril.T @ gram @ scale_tril
            woodbury_correction = (scores * np.linalg.solve(precision, scores[..., None])[..., 0]).sum(axis=1)
            class_deviances.append(
                np.bincount(subject_index, residual**2) - woodbury_correction + np.linalg.slogdet(precision)[1]
            )
        return -0.5 * (
            np.column_stack(class_deviances) + time_power_sums[:, :1] * np.log(2 * np.pi * self.residual_sd**2)
        )

    def list_parameters(self) -> list[Parameter]:
        covariance = self.class_sd_multipliers[0] ** 2 * np.asarray(self.covariance)
        parameters = list_class_parameters("longitudinal", self.terms, self.coefficients)
        parameters += list_covariance_parameters(self.terms[: len(covariance)], covariance)
        if self.sd_multipliers is not None:
            sd_ratios = self.class_sd_multipliers[1:] / self.class_sd_multipliers[0]
            parameters += list_class_parameters("longitudinal", ["sd_ratio"], sd_ratios, first_class=2)
        return [*parameters, ("longitudinal", "residual_sd", None, self.residual_sd)]
