"""The Gaussian density of a subject's residuals with the random effects integrated out.

Each subject's rows are rotated so that the random-effects design is a q x q triangular matrix R. In those q directions
the residuals are N(0, sigma² I + R D R'), and in the others independent N(0, sigma²). The cost of an evaluation is
thus independent of the number of visits, and there is no catastrophic cancellation however small sigma is against D.
"""

import math

import torch
from torch import Tensor

from pyrojlcm.submodel.base import Prepared, concatenate_params
from pyrojlcm.submodel.factors import GaussianFactor
from pyrojlcm.submodel.tensor_ops import sum_tensors


def sum_by_subject(rows: Tensor, subject: Tensor, subject_count: int) -> Tensor:
    """Sum (..., row) into (..., subject)."""
    return rows.new_zeros(*rows.shape[:-1], subject_count).index_add(-1, subject, rows)


def reduce_rows(random: Tensor, columns: Tensor, subject: Tensor, subject_count: int) -> Prepared:
    """Reduce rows to per-subject statistics, for residuals that are a weighted sum of ``columns``.

    Parameters
    ----------
    random : (effect, row)
    columns : (column, row)
    subject : (row,)
    """
    effect_count, column_count = len(random), len(columns)
    residuals = torch.cat([random, columns])
    r_factor = residuals.new_zeros(effect_count, effect_count + column_count, subject_count)
    for k in range(effect_count):  # modified Gram-Schmidt, for all subjects at once
        products = sum_by_subject(residuals[k:] * residuals[k], subject, subject_count)
        norm = products[0].sqrt().clamp(min=1e-150)
        r_factor[k, k:] = products / norm
        residuals[k + 1 :] -= (r_factor[k, k + 1 :] / norm)[:, subject] * residuals[k]
    # Columns that the random effects span, such as baseline covariates, have a zero remainder.
    has_remainder = residuals[effect_count:].square().sum(1) > 1e-22 * columns.square().sum(1)
    residuals = residuals[effect_count:][has_remainder]
    visit_counts = sum_by_subject(columns.new_ones(1, len(subject)), subject, subject_count)
    remainder = [sum_by_subject(residuals * column, subject, subject_count) for column in residuals]
    loading = r_factor[:, :effect_count]
    identity = torch.eye(effect_count, dtype=residuals.dtype)
    covariance_terms = [
        torch.cat([identity[j, k].expand(1, subject_count), (loading[j, :, None] * loading[k]).flatten(0, 1)])
        for j in range(effect_count)
        for k in range(j + 1)
    ]
    return {
        "loading": loading.contiguous(),  # (direction, effect, subject)
        "projection": r_factor[:, effect_count:].contiguous(),  # (direction, column, subject)
        "remainder_selector": torch.eye(column_count, dtype=residuals.dtype)[:, has_remainder],
        "remainder": -0.5 * torch.cat([*remainder, visit_counts - effect_count]),
        "covariance_terms": torch.cat(covariance_terms, 1) if effect_count else residuals.new_zeros(1, 0),
        "visits": visit_counts[0],
        "constant": -0.5 * math.log(2 * math.pi) * visit_counts[0],
    }


def compute_marginal_log_density(weights: Tensor, covariance: Tensor, log_sd: Tensor, prepared: Prepared) -> Tensor:
    """Return the log density (batch, class, subject).

    Parameters
    ----------
    weights : (batch, class, column)
    covariance : (batch, class or 1, effect * effect)
    log_sd : (batch, class or 1, 1)
    """
    log_variance = 2 * log_sd
    variance = log_variance.exp()
    remainder_weights = weights @ prepared["remainder_selector"]
    squares = ((remainder_weights / variance)[..., None] * remainder_weights[..., None, :]).flatten(2)
    total = concatenate_params(squares, log_variance) @ prepared["remainder"]
    effect_count, _, subject_count = prepared["projection"].shape
    if not effect_count:
        return total + prepared["constant"]

    entries = iter((concatenate_params(variance, covariance) @ prepared["covariance_terms"]).split(subject_count, -1))
    lower = [[next(entries) for _ in range(j + 1)] for j in range(effect_count)]
    residuals = [weights @ direction for direction in prepared["projection"]]
    # An LDL' factorization written over the subject axis: twice as fast as batched LAPACK on matrices this small.
    for k in range(effect_count):
        pivot = lower[k][k]
        scaled = residuals[k] / pivot
        total = torch.addcmul(total, scaled, residuals[k], value=-0.5)
        for j in range(k + 1, effect_count):
            residuals[j] = torch.addcmul(residuals[j], lower[j][k], scaled, value=-1)
            multiplier = lower[j][k] / pivot
            for m in range(k + 1, j + 1):
                lower[j][m] = torch.addcmul(lower[j][m], multiplier, lower[m][k], value=-1)
    constant = prepared["constant"]
    for k in range(effect_count):
        constant = constant.add(lower[k][k].log(), alpha=-0.5)
    return total + constant


def compute_gaussian_factor(weights: Tensor, log_sd: Tensor, prepared: Prepared) -> GaussianFactor:
    """Return the density as a function of the random effects; the arguments are as for the marginal density."""
    loading, precision = prepared["loading"], (-2 * log_sd).exp()
    residuals = [(weights * precision) @ direction for direction in prepared["projection"]]
    score = sum_tensors([residual[:, :, None] * row for residual, row in zip(residuals, loading, strict=True)])
    return GaussianFactor(precision[..., None, None] * (loading[:, :, None] * loading[:, None]).sum(0), score)
