"""The joint normal distribution of all markers' random effects."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from pyrojlcm.random_effects.covariance import EffectsCovariance
from pyrojlcm.submodel.factors import GaussianFactor
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_ops import sum_tensors


class RandomEffects:
    """U = scale_tril @ whitened effects, which are standard normal. Each marker has one independent block.

    Parameters
    ----------
    covariances
        By marker name. A block's parameters are sites of its marker.
    """

    def __init__(self, covariances: dict[str, EffectsCovariance]) -> None:
        self.covariances = covariances
        edges = list(accumulate((covariance.size for covariance in covariances.values()), initial=0))
        self.size, self.bounds = edges[-1], dict(zip(covariances, pairwise(edges), strict=True))

    def _get_padding(self, marker: str) -> tuple[int, int]:
        start, stop = self.bounds[marker]
        return start, self.size - stop

    def compute_scale_tril(self, params: ModelParams) -> Tensor:
        """Return the Cholesky factor (batch, class or 1, effect, effect) of the standardized effects' covariance."""
        blocks = [
            torch.nn.functional.pad(covariance.compute_factor(params[name]), self._get_padding(name) * 2)
            for name, covariance in self.covariances.items()
        ]
        scale_tril = sum_tensors(blocks)
        # The sites are sign-unconstrained, but quadrature nodes must not depend on the sign.
        return torch.where(scale_tril.diagonal(dim1=-2, dim2=-1)[..., None, :] < 0, -scale_tril, scale_tril)

    def combine_factors(self, factors: dict[str, GaussianFactor]) -> GaussianFactor:
        """Return the product of markers' factors, as a function of all the effects."""
        if len(self.covariances) == 1:
            return next(iter(factors.values()))
        pad = torch.nn.functional.pad
        grams = [pad(factor.gram, (0, 0, *self._get_padding(name) * 2)) for name, factor in factors.items()]
        scores = [pad(factor.score, (0, 0, *self._get_padding(name))) for name, factor in factors.items()]
        return GaussianFactor(sum_tensors(grams), sum_tensors(scores))

    def split_by_marker(self, effects: Tensor, dim: int) -> dict[str, Tensor]:
        """Split the effect axis ``dim`` by marker name."""
        if len(self.covariances) == 1:
            return dict.fromkeys(self.covariances, effects)
        return {name: effects.narrow(dim, start, stop - start) for name, (start, stop) in self.bounds.items()}

    @staticmethod
    def compute_log_density(whitened_effects: Tensor) -> Tensor:
        """Return the log density of (batch, class, effect, ...), without the constant that quadrature weights hold."""
        return -0.5 * whitened_effects.square().sum(2)

    def sample(self, params: ModelParams, subject_count: int, generator: torch.Generator | None) -> Tensor:
        """Draw standardized effects (batch, class or 1, effect, subject)."""
        scale_tril = self.compute_scale_tril(params)
        shape = (len(scale_tril), 1, self.size, subject_count)
        return scale_tril @ torch.randn(shape, dtype=torch.float64, generator=generator)
