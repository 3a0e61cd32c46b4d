"""Classes that are redrawn at each visit, with shared random effects (based on Miao and Charalambous, 2022)."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit, exprel, softmax

from pyrojlcm.simulation.cohort import Parameter, Simulation, Truth, build_visit_table, list_class_parameters
from pyrojlcm.simulation.distributions import WeibullCensoring, WeibullHazards, list_covariance_parameters
from pyrojlcm.simulation.schedules import truncate_at_exit

FOLLOW_UP = 0.9
CENSORING = WeibullCensoring(scale=6, shape=1)
LOG_ODDS = np.array([-0.01, 0.8])  # class 2 against class 1, on (x1, time)

# One row for each class.
COEFFICIENTS = np.array([[2, 0.5], [4, 3]])  # on (x1, time)
RESIDUAL_SD = np.sqrt([0.1, 0.5])
RATE = np.array([0.2, 0.1])
X3_EFFECT = np.array([0.5, 0.8])
ASSOCIATION = np.array([[-0.5, -0.8], [-1.5, -0.4]])  # on the random intercept and slope

FORMULAS = {
    "longitudinal": "y ~ 0 + x1 + time",
    "random": "~ time",
    "survival": "Surv(event_time, event) ~ mixture(x3)",
    "membership": "~ x1 + time",
}
OPTIONS = {"G": 2, "gate": "logistic", "switching": "independent", "association": "effects", "residual": "specific"}


def draw_cohort(rng: np.random.Generator, n: int, visits: float | None) -> Simulation:
    interval_count = round(visits or 18)
    interval_edges = np.linspace(0, FOLLOW_UP, interval_count + 1).round(12)
    x1, x3, effects = rng.standard_normal(n), rng.integers(0, 2, n), rng.standard_normal((n, 2))
    class2_prob = expit(LOG_ODDS[0] * x1[:, None] + LOG_ODDS[1] * interval_edges[:-1])
    class_paths = (rng.random(class2_prob.shape) < class2_prob).astype(np.int8)
    outcome = CENSORING.apply_censoring(rng, _draw_event_times(rng, interval_edges, class_paths, x3, effects))
    outcome["event_time"] = np.minimum(outcome["event_time"], FOLLOW_UP)

    subject_index, time = truncate_at_exit(interval_edges[:-1], outcome["event_time"])
    visit_index = np.searchsorted(interval_edges, time)
    classes = class_paths[subject_index, visit_index].astype(np.int64)
    class2_prob = class2_prob[subject_index, visit_index]
    mean = COEFFICIENTS[classes, 0] * x1[subject_index] + effects[subject_index, 0]
    mean += (COEFFICIENTS[classes, 1] + effects[subject_index, 1]) * time
    marker = rng.normal(mean, RESIDUAL_SD[classes])

    table = build_visit_table(subject_index, {"time": time, "y": marker}, outcome | {"x1": x1, "x3": x3})
    index = pd.MultiIndex(
        [np.arange(1, n + 1), interval_edges[:-1]], [subject_index, visit_index], names=["id", "time"]
    )
    class_probs = np.column_stack([1 - class2_prob, class2_prob])
    compute_posterior = partial(_compute_posterior, table.copy(), class_probs)
    truth = Truth(index, classes, class_probs, outcome["event"], _list_parameters(), compute_posterior, None)
    return Simulation(table, dict(FORMULAS), OPTIONS | {"schedule": float(interval_edges[1])}, truth)


def _compute_hazard(
    classes: np.ndarray | int, x3: np.ndarray, intercept: np.ndarray, slope: np.ndarray, time: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hazard at `time`, and the slope of its logarithm."""
    log_hazard_slope = ASSOCIATION[classes, 1] * slope
    initial_hazard = RATE[classes] * np.exp(X3_EFFECT[classes] * x3 + ASSOCIATION[classes, 0] * intercept)
    return initial_hazard * np.exp(log_hazard_slope * time), log_hazard_slope


def _draw_event_times(
    rng: np.random.Generator, interval_edges: np.ndarray, class_paths: np.ndarray, x3: np.ndarray, effects: np.ndarray
) -> np.ndarray:
    """Draw event times, (subjects,), by inverting the piecewise cumulative hazard; inf if after the last interval."""
    remaining_hazard = rng.standard_exponential(len(x3))
    event_time = np.full(len(x3), np.inf)
    for start, duration, classes in zip(interval_edges[:-1], np.diff(interval_edges), class_paths.T, strict=True):
        hazard, log_hazard_slope = _compute_hazard(classes, x3, effects[:, 0], effects[:, 1], start)
        hazard_increment = hazard * duration * exprel(log_hazard_slope * duration)
        event_mask = (remaining_hazard >= 0) & (remaining_hazard < hazard_increment)
        slope = log_hazard_slope[event_mask]
        event_time[event_mask] = start + np.log1p(remaining_hazard[event_mask] * slope / hazard[event_mask]) / slope
        remaining_hazard -= hazard_increment
    return event_time


def _compute_posterior(table: pd.DataFrame, class_probs: np.ndarray) -> np.ndarray:
    """Return the posterior class probabilities, (visits, 2), computed in blocks of subjects to bound memory."""
    next_visit_time = table.groupby("id")["time"].shift(-1)
    table = table.assign(end=next_visit_time.fillna(table["event_time"]), event=table["event"] * next_visit_time.isna())
    table = table.assign(class_prob0=class_probs[:, 0], class_prob1=class_probs[:, 1])
    subjects_per_block = max(1, 300 // table["id"].value_counts().max())
    blocks = table.groupby(table["id"] // subjects_per_block)
    class2_posterior = np.concatenate([_compute_class2_posterior(block) for _, block in blocks])
    return np.column_stack([1 - class2_posterior, class2_posterior])


def _compute_class2_posterior(block: pd.DataFrame) -> np.ndarray:
    """Return P(class 2), (visits,), integrating the random effects on a grid to cover every mode."""
    intercept, slope = np.linspace(-5, 5, 101)[:, None], np.linspace(-5, 5, 51)
    columns = {name: column.to_numpy()[:, None, None] for name, column in block.items()}
    time, duration = columns["time"], columns["end"] - columns["time"]
    log_joint = []  # (visits, intercepts, slopes) for each class
    for class_index in range(2):
        hazard, log_hazard_slope = _compute_hazard(class_index, columns["x3"], intercept, slope, time)
        coefficients, residual_sd = COEFFICIENTS[class_index], RESIDUAL_SD[class_index]
        residual = columns["y"] - coefficients[0] * columns["x1"] - intercept - (coefficients[1] + slope) * time
        class_prob = columns[f"class_prob{class_index}"]
        marker_log_density = np.log(class_prob / residual_sd) - 0.5 * (residual / residual_sd) ** 2
        hazard_increment = hazard * (duration * exprel(log_hazard_slope * duration))
        event_log_density = columns["event"] * (np.log(hazard) + log_hazard_slope * duration) - hazard_increment
        log_joint.append(marker_log_density + event_log_density)
    visit_log_density = np.logaddexp(log_joint[0], log_joint[1])
    _, first_row_index, subject_index = np.unique(block["id"], return_index=True, return_inverse=True)
    weights = softmax(
        np.add.reduceat(visit_log_density, first_row_index) - 0.5 * (intercept**2 + slope**2), axis=(1, 2)
    )
    return (weights[subject_index] * np.exp(log_joint[1] - visit_log_density)).sum(axis=(1, 2)).clip(0, 1)


def _list_parameters() -> list[Parameter]:
    return [
        *list_class_parameters("membership", ["Intercept", "x1", "time"], [[0, *LOG_ODDS]], first_class=2),
        *list_class_parameters("longitudinal", ["x1", "time"], COEFFICIENTS),
        *list_covariance_parameters(["Intercept", "time"], np.eye(2)),
        *list_class_parameters("longitudinal", ["residual_sd"], RESIDUAL_SD),
        *WeibullHazards(list(1 / RATE), [1, 1]).list_parameters(),
        *list_class_parameters("survival", ["x3"], X3_EFFECT),
        *list_class_parameters("survival", ["association(Intercept)", "association(time)"], ASSOCIATION),
    ]
