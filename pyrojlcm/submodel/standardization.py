"""Linear transformations of a design matrix that leave the model unchanged."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.submodel.base import Scaling, to_float64


def compute_orthonormal_transform(design: Tensor) -> Tensor:
    """Return the upper-triangular T for which ``design @ T`` has orthogonal columns of mean square one.

    Each new column combines only earlier ones, so the result is invariant to a polynomial's units and origin.
    """
    row_count, column_count = design.shape
    if not column_count:
        return design.new_zeros(0, 0)
    r_factor = torch.linalg.qr(design, mode="r").R / row_count**0.5
    r_factor = r_factor * r_factor.diagonal().sign()[:, None]
    return torch.linalg.solve_triangular(r_factor, torch.eye(column_count, dtype=design.dtype), upper=True)


def restore_matrix(numbers: list, row_count: int, column_count: int) -> Tensor:
    """Restore a matrix from JSON, which does not preserve the shape of an empty one."""
    return to_float64(numbers).reshape(row_count, column_count)


@dataclass(frozen=True)
class Standardizer:
    """Covariates as ``(x - mean) @ transform``."""

    mean: Tensor
    transform: Tensor
    is_centered: bool = True

    @staticmethod
    def learn(design: Tensor, center: bool) -> Scaling:
        """Estimate from a design (row, column); center only where an intercept absorbs the shift."""
        mean = design.mean(0) if center else design.new_zeros(design.shape[1])
        return {"mean": mean.tolist(), "transform": compute_orthonormal_transform(design - mean).tolist()}

    @classmethod
    def restore(cls, scaling: Scaling) -> Standardizer:
        size = len(scaling["mean"])
        return cls(to_float64(scaling["mean"]), restore_matrix(scaling["transform"], size, size), any(scaling["mean"]))

    def apply(self, design: Tensor) -> Tensor:
        """Standardize (row, column) into (column, row)."""
        return ((design - self.mean) @ self.transform).T.contiguous()

    def to_natural(self, coefficients: Tensor) -> Tensor:
        return coefficients @ self.transform.T

    def from_natural(self, coefficients: Tensor) -> Tensor:
        return coefficients @ torch.linalg.inv(self.transform).T

    def compute_centering_shift(self, natural: Tensor) -> Tensor:
        """Return the amount (..., 1) that centering subtracts from the linear predictor."""
        return natural @ self.mean[:, None]
