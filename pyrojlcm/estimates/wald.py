"""Wald tests of parameters and contrasts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.errors import DataError
from pyrojlcm.estimates.parameters import compute_natural_moments
from pyrojlcm.estimates.record import Record
from pyrojlcm.models.labels import find_label_indices

type Contrast = Mapping[tuple, float]


@dataclass(frozen=True)
class ChiSquareTest:
    """A test's statistic, degrees of freedom and p-value."""

    statistic: float
    df: int

    @property
    def pvalue(self) -> float:
        half_arguments = torch.tensor([self.df / 2, self.statistic / 2], dtype=torch.float64)
        return torch.special.gammaincc(*half_arguments).item()

    def __repr__(self) -> str:
        return f"ChiSquareTest(statistic={self.statistic:.4g}, df={self.df}, pvalue={self.pvalue:.3g})"


def compute_chi_square_test(vector: Tensor, covariance: Tensor, rtol: float = 1e-10) -> ChiSquareTest:
    """Test that a Gaussian ``vector`` (n,) has mean 0. The degrees of freedom are the rank of ``covariance`` (n, n)."""
    statistic = vector @ torch.linalg.pinv(covariance, rtol=rtol, hermitian=True) @ vector
    return ChiSquareTest(statistic.item(), int(torch.linalg.matrix_rank(covariance, rtol=rtol, hermitian=True)))


def wald_test(
    record: Record,
    hypothesis: tuple | Contrast | Sequence[tuple | Contrast],
    *,
    equal: bool = False,
    value: float | Sequence[float] = 0.0,
) -> ChiSquareTest:
    """Test parameters, or weighted sums of them, jointly against ``value``.

    Parameters
    ----------
    hypothesis
        A name ``(submodel, term[, class])``, where no class means every class; a contrast ``{name: weight}``; or a list
        of those.
    equal
        Test instead that each named term is the same in all classes.
    """
    contrasts: list[Contrast] = []
    for item in [hypothesis] if isinstance(hypothesis, tuple | Mapping) else hypothesis:
        contrasts += [item] if isinstance(item, Mapping) else _build_term_contrasts(record, item, equal)
    labels = record.model.labels
    contrast_matrix = torch.zeros(len(contrasts), len(labels), dtype=torch.float64)
    for row, contrast in enumerate(contrasts):
        for key, weight in contrast.items():
            contrast_matrix[row, find_label_indices(labels, key, "The contrast")] += weight
    null_value = np.asarray(value)
    if null_value.dtype.kind not in "iuf" or null_value.shape not in ((), (len(contrasts),)):
        raise DataError(f"value={value!r} is not valid. Pass one number, or {len(contrasts)}: one for each contrast.")
    mean, covariance = compute_natural_moments(record)
    difference = contrast_matrix @ mean - torch.tensor(null_value, dtype=torch.float64)
    variance = contrast_matrix @ covariance @ contrast_matrix.T
    sd = variance.diagonal().sqrt()
    if not len(contrasts) or not (sd > 0).all():
        raise DataError(
            f"hypothesis={hypothesis!r} has nothing to test: a contrast is empty, or has only fixed parameters."
        )
    return compute_chi_square_test(difference / sd, variance / sd / sd[:, None], rtol=1e-9)


def _build_term_contrasts(record: Record, key: tuple, equal: bool) -> list[dict[tuple, float]]:
    """Return the contrasts for "zero in every class" or, with ``equal``, "the same in every class"."""
    labels = [record.model.labels[index] for index in find_label_indices(record.model.labels, key, "The test")]
    if not equal:
        return [{label.key: 1.0} for label in labels]
    if labels[0].block.relative:
        raise DataError(f"{labels[0].term!r} is already measured against class 1: test it against its neutral value.")
    if len(labels) < 2:
        raise DataError(f"{labels[0]} does not differ by class, so equal=True has nothing to compare.")
    return [{label.key: 1.0, labels[0].key: -1.0} for label in labels[1:]]
