"""Sticky switching at unequal time gaps, against the matrix exponential of its generator."""

import numpy as np
import pandas as pd
import torch
from scipy.linalg import expm
from scipy.special import softmax
from scipy.stats import norm

import pyrojlcm as pj
from tests.binding import bind_likelihood
from tests.dynamic.cases import PARAMETERS, build_point

TIMES = np.array([0.0, 0.3, 2.5, 3.5])
MARKER = np.random.default_rng(0).normal(12, 1.5, (10, len(TIMES)))
CLASS_PROBS = softmax(PARAMETERS["membership", "Intercept"])
GENERATOR = PARAMETERS["membership", "switching_rate"][0] * (CLASS_PROBS - np.eye(2))


def build_likelihood():
    """Return a likelihood without random effects or missed visits, and a point of its model."""
    visits = pd.DataFrame({"id": np.arange(10).repeat(len(TIMES)), "time": np.tile(TIMES, 10), "y": MARKER.ravel()})
    data = pj.JointData(visits, longitudinal="y ~ 1", random="~ 0", survival=None)
    likelihood = bind_likelihood(data, 2, switching="sticky", residual="specific", schedule=tuple(TIMES.tolist()))
    return likelihood, build_point(likelihood.model)


def test_the_likelihood_equals_the_forward_algorithm():
    likelihood, point = build_likelihood()
    means, residual_sds = PARAMETERS["longitudinal", "Intercept"], PARAMETERS["longitudinal", "residual_sd"]
    joint_density = CLASS_PROBS
    for gap, marker in zip(np.diff(TIMES, prepend=0), MARKER.T, strict=True):
        joint_density = joint_density @ expm(gap * GENERATOR) * norm.pdf(marker[:, None], means, residual_sds)
    actual = likelihood.compute_log_likelihood(likelihood.model.unpack_params(point[None]))[0]
    np.testing.assert_allclose(actual, np.log(joint_density.sum(1)), rtol=1e-9)


def test_sampled_paths_switch_with_the_transition_probabilities():
    likelihood, point = build_likelihood()
    params = likelihood.model.unpack_params(point.expand(1000, -1))
    paths = likelihood.replicate(params, torch.Generator().manual_seed(0))["class"].reshape(-1, len(TIMES))
    expected = [1 - CLASS_PROBS @ expm(gap * GENERATOR).diagonal() for gap in np.diff(TIMES)]
    np.testing.assert_allclose(paths.diff().abs().double().mean(0), expected, atol=4 * 0.5 / len(paths) ** 0.5)
