"""Positive spline bases and their integrals, for hazards and for the marker's link."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.errors import DataError


class SplineBasis:
    """B-splines of one degree on ``knots``, both ends included. Arguments outside the knots are clamped to them."""

    def __init__(self, knots: Sequence[float], degree: int) -> None:
        from scipy.interpolate import BSpline

        self.knots = tuple(knots)
        self.size = len(knots) - 1 + degree
        self._splines = BSpline(np.pad(knots, degree, mode="edge"), np.eye(self.size), degree)
        self._integrals = self._splines.antiderivative()
        self.areas = torch.from_numpy(self._integrals(knots[-1]))

    def clamp(self, x: Tensor) -> Tensor:
        return x.clamp(self.knots[0], self.knots[-1])

    def __call__(self, x: Tensor) -> Tensor:
        """Evaluate at (point,), returning (basis, point). Intervals between knots are closed on the right."""
        left_limit = np.nextafter(self.clamp(x).numpy(), self.knots[0])
        return torch.from_numpy(self._splines(left_limit).T.copy())

    def integrate(self, x: Tensor) -> Tensor:
        """Integrate from the first knot to (point,), returning (basis, point)."""
        return torch.from_numpy(self._integrals(self.clamp(x).numpy()).T.copy())

    def build_grid(self, points_per_interval: int = 256) -> Tensor:
        """Return a grid that includes every knot, and one point a full knot range beyond each boundary."""
        low, high = self.knots[0], self.knots[-1]
        fractional_indices = np.linspace(0, len(self.knots) - 1, points_per_interval * (len(self.knots) - 1) + 1)
        interior = np.interp(fractional_indices, np.arange(len(self.knots)), self.knots)
        return torch.from_numpy(np.concatenate([[2 * low - high], interior, [2 * high - low]]))


def select_knots(option: str, requested: int | Sequence[float], sample: Tensor, low: float, high: float) -> list[float]:
    """Return the boundary knots and the interior ones: the ``requested`` list, or that many quantiles of ``sample``."""
    if isinstance(requested, int):
        interior = np.quantile(sample.numpy(), np.arange(1, requested + 1) / (requested + 1)).tolist()
        if (np.diff([low, *interior, high]) <= 0).any():
            # Tied values, as with a ceiling effect, give duplicate quantiles.
            distinct = np.unique(sample.numpy())
            interior = np.quantile(distinct, np.arange(1, requested + 1) / (requested + 1)).tolist()
    else:
        interior = sorted(requested)
    knots = [low, *interior, high]
    if (np.diff(knots) <= 0).any():
        raise DataError(
            f"{option}={requested!r} gives the interior knots {[float(f'{knot:.6g}') for knot in interior]}. "
            f"Valid knots are distinct and lie strictly between {low:.6g} and {high:.6g}: give such a list, or a "
            "smaller number."
        )
    return knots


def invert_increasing(grid: Tensor, curve: Tensor, target: Tensor) -> Tensor:
    """Solve curve(x) = target for curves (..., point) on ``grid`` and targets (..., unit); extrapolate linearly."""
    right = torch.searchsorted(curve.contiguous(), target.contiguous()).clamp(1, len(grid) - 1)
    low, high = curve.gather(-1, right - 1), curve.gather(-1, right)
    return grid[right - 1] + (grid[right] - grid[right - 1]) * (target - low) / (high - low).clamp(min=1e-100)
