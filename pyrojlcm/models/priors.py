"""Priors as plain data, so that a fit can be saved without pickling a distribution."""

from collections.abc import Mapping
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrojlcm.errors import DataError
from pyrojlcm.submodel.base import to_float64

FAMILIES = {
    "Normal": ("loc", "scale"),
    "StudentT": ("df", "loc", "scale"),
    "Cauchy": ("loc", "scale"),
    "Laplace": ("loc", "scale"),
    "Logistic": ("loc", "scale"),
    "SoftLaplace": ("loc", "scale"),
}
STANDARDIZED = "standardized"  # key of a description whose numbers refer to the standardized scale


def describe_prior(name: str, prior: Any) -> dict[str, Any]:
    """Reduce a distribution to its family and parameters; a description is validated and returned."""
    while isinstance(prior, torch.distributions.Independent):
        prior = prior.base_dist
    family = prior.get("family") if isinstance(prior, Mapping) else type(prior).__name__
    if not isinstance(family, str) or family not in FAMILIES:
        raise DataError(
            f"The prior of {name!r} is {family}. Every site is a real number (a logarithm or a signed root where the "
            f"parameter is positive), so choose from {', '.join(FAMILIES)}."
        )
    get_parameter = prior.__getitem__ if isinstance(prior, Mapping) else lambda key: getattr(prior, key)
    scale_key = {STANDARDIZED: True} if isinstance(prior, Mapping) and prior.get(STANDARDIZED) is True else {}
    try:
        return (
            {"family": family} | {key: to_float64(get_parameter(key)).tolist() for key in FAMILIES[family]} | scale_key
        )
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"The {family} prior of {name!r} needs numbers for {', '.join(FAMILIES[family])}.") from error


def build_prior(name: str, description: Mapping[str, Any], shape: torch.Size) -> dist.TorchDistribution:
    """Build the distribution of a site of ``shape`` (class, size)."""
    try:
        parameters = {key: to_float64(description[key]).expand(shape) for key in FAMILIES[description["family"]]}
        if not all(parameter.isfinite().all() for parameter in parameters.values()) or parameters["scale"].min() <= 0:
            raise ValueError("a parameter is out of range")
        # Unvalidated, so that a start that overflows gets a NaN density instead of an exception.
        return getattr(dist, description["family"])(**parameters, validate_args=False)
    except (RuntimeError, ValueError) as error:
        raise DataError(
            f"The prior of {name!r} needs valid parameters that broadcast to shape {tuple(shape)}."
        ) from error


class AffinePrior(dist.TorchDistribution):
    """The distribution of a site x (class, size) for which ``matrix @ x.flatten() + offset`` has ``prior``.

    Parameters
    ----------
    prior : batch shape (class, size)
    matrix : (..., element, element)
    offset : (..., element)
    """

    arg_constraints: ClassVar[dict] = {}
    support = dist.constraints.independent(dist.constraints.real, 2)
    has_rsample = True

    def __init__(self, prior: dist.TorchDistribution, matrix: Tensor, offset: Tensor) -> None:
        self.prior, self.matrix, self.offset = prior, matrix, offset
        super().__init__(offset.shape[:-1], prior.batch_shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        transformed = (self.matrix @ value.flatten(-2)[..., None])[..., 0] + self.offset
        log_density = self.prior.log_prob(transformed.unflatten(-1, self.event_shape)).sum((-2, -1))
        return log_density + torch.linalg.slogdet(self.matrix).logabsdet

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        transformed = self.prior.rsample(torch.Size(sample_shape) + self.batch_shape).flatten(-2)
        value = torch.linalg.inv(self.matrix) @ (transformed - self.offset)[..., None]
        return value[..., 0].unflatten(-1, self.event_shape)
