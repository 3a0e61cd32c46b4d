"""True gates. Each function draws the covariates, each (n,), and returns them with the class probabilities, (n, G)."""

import numpy as np
from scipy.special import expit

type Membership = tuple[dict[str, np.ndarray], np.ndarray]

LINEAR_LOG_ODDS = {"Intercept": -0.8, "x1": 1.0, "x2": 0.7}


def draw_sine_membership(rng: np.random.Generator, n: int) -> Membership:
    x = rng.random(n)
    return {"x": x}, _append_complement(0.1 + 0.8 * np.sin(np.pi * x))


def draw_quadratic_membership(rng: np.random.Generator, n: int) -> Membership:
    x = rng.random(n)
    return {"x": x}, _append_complement((x - 0.5) ** 2)


def draw_bimodal_membership(rng: np.random.Generator, n: int) -> Membership:
    x = rng.uniform(-5, 12, n)
    return {"x": x}, _append_complement(_compute_bell_curve(x) * (x < 3), _compute_bell_curve(x - 6) * (x >= 3))


def draw_bimodal_and_tail_membership(rng: np.random.Generator, n: int) -> Membership:
    x = rng.uniform(-5, 12, n)
    return {"x": x}, _append_complement(
        _compute_bell_curve(x) * (x < 3), (1 - _compute_bell_curve(x)) * (x < 0), _compute_bell_curve(x - 6) * (x >= 3)
    )


def draw_logistic_membership(rng: np.random.Generator, n: int) -> Membership:
    inputs = {"x1": rng.standard_normal(n), "x2": rng.integers(0, 2, n)}
    log_odds = LINEAR_LOG_ODDS["Intercept"] + sum(
        LINEAR_LOG_ODDS[name] * covariate for name, covariate in inputs.items()
    )
    return inputs, _append_complement(expit(-log_odds))


def _compute_bell_curve(x: np.ndarray) -> np.ndarray:
    return 2 * expit(-0.1 * np.square(x * x))


def _append_complement(*class_probs: np.ndarray) -> np.ndarray:
    return np.column_stack([*class_probs, np.maximum(1 - sum(class_probs), 0)])
