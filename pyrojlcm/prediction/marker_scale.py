"""Means and prediction limits on a marker's observed scale, from the moments of its Gaussian latent process."""

import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.common.arguments import get_tail_probabilities
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.uncertainty import estimate_quantity
from pyrojlcm.markers.submodel import Marker
from pyrojlcm.submodel.base import Params
from pyrojlcm.submodel.numerics import get_normal_quadrature
from pyrojlcm.submodel.params import ModelParams

NODE_COUNT = 20  # of the Gauss-Hermite rule that averages through a link
BISECTION_COUNT = 40


def require_markers(record: Record, purpose: str) -> list[Marker]:
    """Return the marker submodels, or raise a ``DataError`` that names ``purpose``."""
    if not record.model.markers:
        raise DataError(f"{purpose} needs a marker. Pass a longitudinal formula to JointData.")
    return list(record.model.markers)


def count_mean_elements(record: Record, marker: Marker, row_count: int) -> int:
    """Return the approximate number of working-array elements per point, for the means of ``row_count`` rows."""
    return record.model.G * row_count * (NODE_COUNT if marker.link else 2)


def to_marker_scale(marker: Marker, params: Params, latent: Tensor) -> Tensor:
    """Map latent values (batch, ...) to the marker's scale; through a link, within the range that was fitted."""
    return marker.link.splines.clamp(marker.to_marker(params, latent)) if marker.link else latent


def compute_marker_mean(marker: Marker, params: Params, mean: Tensor, variance: Tensor) -> Tensor:
    """Return the mean of a measurement (batch, class or 1, row) whose noise-free latent value has these moments."""
    if not marker.link:
        return mean
    nodes, weights = get_normal_quadrature(NODE_COUNT)
    sd = (variance + marker.compute_natural_params(params).residual_sd.square()).sqrt()
    return to_marker_scale(marker, params, mean[..., None] + sd[..., None] * nodes) @ weights


def compute_class_means(marker: Marker, params: Params, fixed: Tensor, random: Tensor) -> Tensor:
    """Return each class's mean (batch, class or 1, row) over the random effects, for designs (row, term)."""
    natural_params = marker.compute_natural_params(params)
    variance = (random @ marker.compute_effects_factor(params)).square().sum(-1)
    return compute_marker_mean(marker, params, natural_params.coefficients @ fixed.T, variance)


def compute_subject_means(
    likelihood: Likelihood, marker: Marker, params: ModelParams, subject: Tensor, time: Tensor
) -> Tensor:
    """Return the mean (batch, row) at subject indices and times (row,), conditional on the cohort's data."""
    probabilities, mean, variance = likelihood.compute_marker_moments(params, marker.index, subject, time)
    return (probabilities * compute_marker_mean(marker, params[marker.name], mean, variance)).sum(1)


def compute_measurement_limits(
    record: Record, likelihood: Likelihood, marker: Marker, subject: Tensor, time: Tensor, points: Tensor, level: float
) -> Tensor:
    """Return the limits (2, row) of a new measurement: quantiles of a mixture with one Gaussian for each class.

    Each Gaussian has the moments of its class over ``points``, on the latent scale of the estimate.
    """
    estimate_params = record.estimate[marker.name]
    origin = likelihood.compute_marker_moments(record.estimate, marker.index, subject, time)[1]

    def compute_moments(params: ModelParams) -> Tensor:
        probabilities, mean, variance = likelihood.compute_marker_moments(params, marker.index, subject, time)
        sd = (variance + marker.compute_natural_params(params[marker.name]).residual_sd.square()).sqrt()
        if marker.link:  # each point has its own latent scale
            marker_limits = marker.to_marker(params[marker.name], torch.stack([mean - sd, mean + sd], 1))
            low, high = (
                marker.to_latent(estimate_params, marker_limits.flatten()).reshape(marker_limits.shape).unbind(1)
            )
            mean, sd = (low + high) / 2, (high - low) / 2
        offset, weight = mean - origin, probabilities.clamp(min=1e-200)
        return torch.stack(
            torch.broadcast_tensors(weight, weight * offset, weight * (offset.square() + sd.square())), 1
        )

    element_count = likelihood.elements_per_evaluation + count_mean_elements(record, marker, len(time))
    weight, first_moment, second_moment = estimate_quantity(
        record, compute_moments, element_count, points if len(points) else None
    )
    offset = first_moment / weight
    latent = _compute_mixture_quantiles(
        weight, origin[0] + offset, (second_moment / weight - offset.square()).sqrt(), get_tail_probabilities(level)
    )
    return to_marker_scale(marker, estimate_params, latent[None])[0]


def _compute_mixture_quantiles(weight: Tensor, mean: Tensor, sd: Tensor, probabilities: tuple[float, ...]) -> Tensor:
    """Return the quantiles (probability, row) of Gaussian mixtures (class, row), by bisection.

    The components' quantiles bracket the mixture's.
    """
    target = mean.new_tensor(probabilities)[:, None]
    low, high = (mean + sd * torch.special.ndtri(target)[..., None]).aminmax(dim=1)
    for _ in range(BISECTION_COUNT):
        middle = (low + high) / 2
        is_below = (weight * torch.special.ndtr((middle[:, None] - mean) / sd)).sum(1) < target
        low, high = torch.where(is_below, middle, low), torch.where(is_below, high, middle)
    return (low + high) / 2
