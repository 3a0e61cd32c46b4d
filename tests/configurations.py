"""The one table of model configurations. Every feature that must work for every model is tested over it."""

import warnings
from functools import cache

import numpy as np
import torch

import pyrojlcm as pj
from tests.cohorts import simulate_two_classes
from tests.configuration_row import Configuration
from tests.custom_components import Gompertz, PowerGate
from tests.dynamic.configurations import CONFIGURATIONS as DYNAMIC
from tests.profiles.configurations import CONFIGURATIONS as PROFILES

FORMULAS = {"longitudinal": "y ~ time + trt", "mixture": "~ time", "survival": "Surv(event_time, event) ~ trt"}
DELAYED_ENTRY_FORMULA = "Surv(entry, event_time, event) ~ trt"
TRUE_SLOPES = {("longitudinal", "time", 1): -1.0, ("longitudinal", "time", 2): 0.8}


def build_gate_module():
    """Return a user's gate module, built without changing the global random state."""
    with torch.random.fork_rng():
        return torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))


def compute_quadratic_log_odds(x):
    return 2.5 - 2.5 * x**2


def build_configuration(simulation_options=None, formulas=None, truth=TRUE_SLOPES, misclassified=0.05, **options):
    return Configuration(
        lambda: simulate_two_classes(**simulation_options or {}),
        FORMULAS | (formulas or {}),
        {"G": 2} | options,
        truth,
        misclassified,
    )


CONFIGURATIONS = {
    "constant": build_configuration(
        truth=TRUE_SLOPES | {("survival", "scale", 1): 4.0, ("survival", "trt", None): 0.5}
    ),
    "neural": build_configuration(
        {"gate": compute_quadratic_log_odds}, {"membership": "~ x"}, gate=pj.NeuralGate(hidden=(4,))
    ),
    "own-gate-piecewise": build_configuration(
        {"gate": compute_quadratic_log_odds},
        {"membership": "~ x"},
        gate=build_gate_module(),
        hazard="piecewise",
        hazard_knots=2,
    ),
    "logistic-competing-entry": build_configuration(
        {"competing": True, "entry": True, "n": 300},
        {
            "membership": "~ x + trt",
            "survival": 'Surv(entry, event_time, event) ~ cause(mixture(trt), "death") + common(x)',
            "causes": {1: "death", 2: "dropout"},
        },
        TRUE_SLOPES | {("membership", "x", 2): -1.0, ("survival", "trt", 1): 0.5},
        gate="logistic",
        hazard=["weibull", "piecewise"],
        hazard_knots=[4.0],
        class_hazards=["specific", "common"],
    ),
    "splines-proportional": build_configuration(
        {"effect_sd": ((1.0, 0.3), (0.5, 0.15)), "entry": True},
        {"membership": "~ x", "survival": DELAYED_ENTRY_FORMULA},
        TRUE_SLOPES | {("longitudinal", "sd_ratio", 2): 0.5, ("survival", "class", 2): 1.6 * np.log(4 / 9)},
        hazard="splines",
        hazard_knots=1,
        class_hazards="proportional",
        covariance="proportional",
    ),
    "free-variances": build_configuration(
        {"effect_sd": ((1.0, 0.2), (0.6, 0.5)), "correlation": (0.5, -0.4), "residual_sd": (0.4, 0.9)},
        {"membership": "~ x"},
        {
            ("longitudinal", "sd(time)", 1): 0.2,
            ("longitudinal", "sd(time)", 2): 0.5,
            ("longitudinal", "cor(Intercept, time)", 1): 0.5,
            ("longitudinal", "cor(Intercept, time)", 2): -0.4,
            ("longitudinal", "residual_sd", 1): 0.4,
            ("longitudinal", "residual_sd", 2): 0.9,
        },
        gate="logistic",
        covariance="specific",
        residual="specific",
    ),
    "two-markers-diagonal": build_configuration(
        {"correlation": (0, 0), "gate": compute_quadratic_log_odds},
        {
            "longitudinal": ["y ~ time + trt", "z ~ time"],
            "mixture": ["~ time", "~ time"],
            "random": ["~ time", "~ 1"],
            "membership": "~ x",
        },
        {("longitudinal", "time", 1, "y"): -1.0, ("longitudinal", "time", 1, "z"): 0.5},
        diagonal=True,
        gate=PowerGate(),
        hazard=Gompertz(prior_sd=1.5),
    ),
    "link": build_configuration(
        {"transform": lambda latent: np.exp(latent / 8)},
        truth={("survival", "scale", 1): 4.0, ("longitudinal", "trt", None): 0.7 / 0.6},
        link="splines",
        link_knots=2,
    ),
    "trajectories-alone": build_configuration(
        {"effect_sd": np.zeros((2, 2))}, {"survival": None, "random": "~ 0", "membership": "~ x"}, gate="logistic"
    ),
    "survival-alone": build_configuration(
        {"scale": (3.0, 8.0), "shape": (5.0, 8.0)},
        {"longitudinal": None, "mixture": None},
        {("survival", "scale", 1): 3.0, ("survival", "shape", 1): 5.0},
    ),
    "pinned": build_configuration(
        formulas={"survival": "Surv(event_time, event) ~ mixture(trt)"},
        fixed={("longitudinal", "time", 1): -1.0, ("survival", "shape", None): 1.6},
        truth={("longitudinal", "time", 2): 0.8, ("survival", "scale", 1): 4.0},
    ),
}

STATIC = list(CONFIGURATIONS)  # one class per subject, and no profile
CONFIGURATIONS |= DYNAMIC | PROFILES


def get_load_arguments(name):
    """Return the user's code that ``load`` needs for a fit of the configuration ``name``."""
    options, user_types = CONFIGURATIONS[name].options, (torch.nn.Sequential, PowerGate, Gompertz)
    return {key: options[key] for key in ("gate", "hazard") if isinstance(options.get(key), user_types)}


@cache
def fit_configuration(name, mode="map"):
    """Fit a configuration once per process. A Bayesian fit has too few draws to converge."""
    configuration = CONFIGURATIONS[name]
    if mode != "bayes":
        return pj.fit(configuration.data, mode=mode, **configuration.options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pj.ConvergenceWarning)
        return pj.fit(configuration.data, mode=mode, chains=4, draws=25, **configuration.options)
