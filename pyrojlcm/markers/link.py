"""A monotone I-spline link from a skewed or bounded marker to a Gaussian latent scale."""

import torch
from torch import Tensor

from pyrojlcm.submodel.splines import SplineBasis, invert_increasing


class SplineLink:
    """H(y) = weighted sum of I-splines: 0 at the observed minimum, and the sum of the weights at the maximum.

    Outside that range H is extrapolated linearly with its average slope, since the slope at a boundary may be zero.
    """

    def __init__(self, knots: list[float]) -> None:
        self.splines = SplineBasis(knots, degree=2)
        self.span = knots[-1] - knots[0]
        self.linear_weights = self.splines.areas / self.span  # the weights for which H is linear from 0 to 1

    def evaluate_basis(self, value: Tensor) -> Tensor:
        """Return the I-splines (weight, row)."""
        extrapolation = (value - self.splines.clamp(value)) / self.span
        return self.splines.integrate(value) / self.splines.areas[:, None] + extrapolation

    def evaluate_derivative_basis(self, value: Tensor) -> Tensor:
        """Return the I-splines' derivatives (weight, row)."""
        interior_slopes = self.splines(value) / self.splines.areas[:, None]
        return torch.where(value == self.splines.clamp(value), interior_slopes, 1 / self.span)

    def invert(self, weights: Tensor, latent: Tensor) -> Tensor:
        """Map latent values (batch, ...) to the marker's scale, for weights (batch, 1, weight)."""
        grid = self.splines.build_grid()
        curves = weights[:, 0] @ self.evaluate_basis(grid)
        return invert_increasing(grid, curves, latent.flatten(1)).reshape(latent.shape)
