"""lcmm's fits, and its estimates translated into our parameters."""

import re
import warnings
from functools import cache

import numpy as np
import torch

import pyrojlcm as pj
from pyrojlcm.inference.quasi_newton import OptimizerState
from pyrojlcm.inference.starts import OneClassFit, StartInitializer
from tests.shared import read_shared_json, read_shared_table

WEIBULL_ONE_MARKER = [
    *(f"paquid-g{G}" for G in (1, 2, 3, 4)),
    *(f"{data}-g{G}" for data in ("pbc", "aids") for G in (1, 2, 3)),
    "pbc-g2-logistic",
    "pbc-g2-class-effect",
]
OTHER_MODELS = [
    "paquid-g1-spline-link",
    *(
        f"pbc-g{G}-{kind}"
        for G in (1, 2)
        for kind in ("competing", "marker-only", "piecewise", "splines", "two-markers")
    ),
    *(f"pbc-g2-{kind}" for kind in ("diagonal", "proportional-covariance", "proportional-hazards")),
]


def get_reference_case(name):
    return read_shared_json("reference/lcmm.json")[name]


@cache
def load_reference_data(name):
    case = get_reference_case(name)
    return pj.JointData(read_shared_table(case["file"]), **case["data"])


def fit_case(name, **options):
    with warnings.catch_warnings():
        # Several of these cohorts have a second optimum; test_paquid_with_four_classes_has_two_optima checks the flag.
        warnings.filterwarnings("ignore", "Another optimum", pj.ConvergenceWarning)
        return pj.fit(load_reference_data(name), **get_reference_case(name)["options"] | options)


@cache
def fit_reference_case(name):
    """Return our fit, and lcmm's at the same optimum where two are nearly equal."""
    case, fit = get_reference_case(name), fit_case(name)
    optima = [case, *([case["higher"]] if "higher" in case else [])]
    return fit, min(optima, key=lambda optimum: abs(optimum["expected"]["loglik"] - fit.loglik))


def translate_estimates(estimates):
    """Translate a Weibull, one-marker fit into {(submodel, term, class): (value, se)}, and the random covariance.

    Membership log-odds stay against lcmm's last class.
    """
    translated, upper, submodel = {}, [], "membership"
    for row in estimates:
        name, value, se = row["name"], row["value"], row["se"]
        term, group = re.fullmatch(r"(.*?)(?: class ?(\d))?", name).groups()
        group = group and int(group)
        if "Weibull" in term:
            submodel = "survival"
            term, power = ("scale", -2) if "Weibull1" in term else ("shape", 2)
            value, se = abs(value) ** power, 2 * se * abs(value) ** (power - 1)
        elif term == "intercept" and submodel == "survival":
            submodel = "longitudinal"
        elif term == "stderr":
            term, value = "residual_sd", abs(value)
        if term.startswith("varcov"):
            upper.append(value)
        else:
            translated[submodel, {"intercept": "Intercept"}.get(term, term.replace("^", " ** ")), group] = value, se
    size = int((2 * len(upper)) ** 0.5)
    covariance = np.zeros((size, size))
    covariance[np.tril_indices(size)] = upper
    return translated, covariance + np.tril(covariance, -1).T


def reorder_as_lcmm(fit, translated):
    """Renumber our classes as lcmm's, matching them by their Weibull scales."""
    if fit.G == 1:
        return fit
    scales = fit.estimates.query("term == 'scale'").estimate.to_numpy()
    expected_scales = [translated["survival", "scale", g][0] for g in range(1, fit.G + 1)]
    return fit.reorder([int(np.abs(scales - scale).argmin()) + 1 for scale in expected_scales])


def draw_random_point(model, seed, scale=0.3):
    noise = torch.randn(model.layout.size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return model.layout.start + scale * noise * ~model.layout.get_site_mask(role="constant")


def draw_random_starts(objective, count):
    generator = torch.Generator().manual_seed(0)
    initializer = StartInitializer(objective.model.layout, OneClassFit.fit(objective, generator), generator)
    points = initializer.draw_random_starts(count)
    return OptimizerState.from_points(points, initializer.compute_initial_inverse_hessian(objective))
