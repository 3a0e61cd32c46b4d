"""One class, with a current-value association (Harris, Nakhaei Rad and Skhosana 2026, eqs. 66-68)."""

from functools import partial

import numpy as np
from scipy.optimize import newton
from scipy.special import hyp1f1

from pyrojlcm.simulation.cohort import Simulation, Truth, build_id_index, build_visit_table
from pyrojlcm.simulation.distributions import PolynomialMarker, WeibullHazards
from pyrojlcm.simulation.schedules import truncate_at_exit

MARKER = PolynomialMarker([(0.507, 0.173)], [[0.985, 0.055], [0.055, 0.031]], 0.344)
SHAPE = 2.674
LOG_RATE = -15.774
AGE_EFFECT = 0.073
ASSOCIATION = 1.384
FOLLOW_UP = 15.0


def draw_cohort(rng: np.random.Generator, n: int, visits: float | None) -> Simulation:
    classes = np.zeros(n, dtype=np.int64)
    age = rng.normal(50, 10, n)
    subject_coefficients = MARKER.draw_subject_coefficients(rng, classes)
    # Each subject's log relative hazard is intercept + slope * time.
    intercept = LOG_RATE + AGE_EFFECT * age + ASSOCIATION * subject_coefficients[:, 0]
    slope = ASSOCIATION * subject_coefficients[:, 1]
    outcome = _draw_outcome(rng, intercept, slope)
    planned_times = np.linspace(0, FOLLOW_UP, round(visits or FOLLOW_UP), endpoint=False)
    subject_index, time = truncate_at_exit(planned_times, outcome["event_time"])
    marker = MARKER.draw_measurements(rng, subject_coefficients, subject_index, time)

    parameters = MARKER.list_parameters() + WeibullHazards([np.exp(-LOG_RATE / SHAPE)], [SHAPE]).list_parameters()
    parameters += [("survival", "age", None, AGE_EFFECT), ("survival", "association", 1, ASSOCIATION)]
    class_probs = np.ones((n, 1))
    compute_survival = partial(_compute_mean_survival, intercept, slope)
    return Simulation(
        build_visit_table(subject_index, {"time": time, "y": marker}, outcome | {"age": age}),
        MARKER.build_formulas() | {"survival": "Surv(event_time, event) ~ age"},
        {"G": 1, "association": "value"},
        Truth(
            build_id_index(n), classes, class_probs, outcome["event"], parameters, class_probs.copy, compute_survival
        ),
    )


def _compute_cumulative_hazard(time: np.ndarray | float, intercept: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """Return the integral of SHAPE t^(SHAPE - 1) exp(intercept + slope t) over [0, `time`], by Kummer's function."""
    return np.exp(intercept) * time**SHAPE * hyp1f1(SHAPE, SHAPE + 1, slope * time)


def _draw_outcome(rng: np.random.Generator, intercept: np.ndarray, slope: np.ndarray) -> dict[str, np.ndarray]:
    target_hazard = rng.standard_exponential(len(intercept))
    event = target_hazard < _compute_cumulative_hazard(FOLLOW_UP, intercept, slope)
    event_time = np.full(len(intercept), FOLLOW_UP)
    if event.any():
        event_time[event] = _invert_cumulative_hazard(target_hazard[event], intercept[event], slope[event])
    return {"event_time": event_time, "event": event.astype(np.int64)}


def _invert_cumulative_hazard(target_hazard: np.ndarray, intercept: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """Solve for the time by Newton's method on the log-log scale, where the function is convex or concave."""

    def compute_residual(log_time: np.ndarray) -> np.ndarray:
        return np.log(_compute_cumulative_hazard(np.exp(log_time), intercept, slope) / target_hazard)

    def compute_derivative(log_time: np.ndarray) -> np.ndarray:
        return SHAPE / hyp1f1(1, SHAPE + 1, -slope * np.exp(log_time))

    initial_log_time = (np.log(target_hazard) - intercept) / SHAPE
    return np.exp(newton(compute_residual, np.minimum(initial_log_time, np.log(FOLLOW_UP)), compute_derivative))


def _compute_mean_survival(intercept: np.ndarray, slope: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.array([[np.exp(-_compute_cumulative_hazard(time, intercept, slope)).mean()] for time in times])
