"""Numerical utilities shared by several submodels."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.submodel.base import to_float64


@cache
def get_normal_quadrature(count: int) -> tuple[Tensor, Tensor]:
    """Return the Gauss-Hermite nodes and weights for an expectation under a standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return to_float64(nodes), to_float64(weights / weights.sum())


def cholesky_or_nan(covariance: Tensor) -> Tensor:
    """Return the Cholesky factors, with NaN for batch elements that are not positive definite."""
    scale_tril, error_code = torch.linalg.cholesky_ex(covariance)
    return torch.where(error_code[..., None, None] > 0, torch.nan, scale_tril)
