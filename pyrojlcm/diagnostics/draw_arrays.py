"""Draws from the posterior and the prior, and the subjects' log-likelihoods under them."""

import torch
from torch import Tensor

from pyrojlcm.estimates.record import Record
from pyrojlcm.inference.pyro_state import GeneratorMode
from pyrojlcm.models.joint import JointModel

MAX_ARRAY_ELEMENTS = 20_000_000  # of an array by draw and subject
LAPLACE_SAMPLE_SHAPE = (4, 250)  # (chain, draw) of a sample from the Laplace approximation


def select_draw_indices(points: Tensor, elements_per_draw: int, max_elements: int = MAX_ARRAY_ELEMENTS) -> Tensor:
    """Return evenly spaced indices of each chain's draws, so that a result has about ``max_elements`` at most."""
    chain_count, draw_count = points.shape[:2]
    return torch.arange(
        0, draw_count, max(1, min(-(-chain_count * draw_count * elements_per_draw // max_elements), draw_count // 4))
    )


def sample_chain_points(record: Record, seed: int = 0) -> Tensor:
    """Return points (chain, draw, coordinate): the posterior's, or independent ones of the Laplace approximation."""
    if record.draws is not None:
        return record.draws
    return record.sample_points(LAPLACE_SAMPLE_SHAPE[0] * LAPLACE_SAMPLE_SHAPE[1], seed).unflatten(
        0, LAPLACE_SAMPLE_SHAPE
    )


@torch.no_grad()
def compute_pointwise_log_likelihood(record: Record, points: Tensor) -> Tensor:
    """Return the marginal log-likelihoods (chain, draw, subject) at ``points`` (chain, draw, coordinate)."""
    batches = record.iterate_param_batches(points.flatten(0, 1), record.fitted.elements_per_evaluation)
    return torch.cat([record.fitted.compute_log_likelihood(params) for params in batches]).unflatten(
        0, points.shape[:2]
    )


def sample_prior_points(model: JointModel, count: int, seed: int) -> Tensor:
    """Draw (draw, coordinate) from the priors, each restricted to positive values where the sign has no meaning."""
    with GeneratorMode(torch.Generator().manual_seed(seed)):
        return model.layout.sample_prior(count)
