"""A fit as plain data: the model, its estimate and draws, aggregate statistics and, optionally, the fitted data."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError
from pyrojlcm.models.joint import JointModel
from pyrojlcm.submodel.params import ModelParams

MAX_BATCH_ELEMENTS = 500_000  # of the working arrays for one batch of points


@dataclass(frozen=True)
class Record:
    """The complete result of a fit.

    Attributes
    ----------
    point : (coordinate,)
        The estimate on the standardised scale; in Bayesian mode, a central point of the relabelled draws.
    covariance : (coordinate, coordinate)
        The covariance of the Laplace approximation, or of the draws.
    draws : (chain, draw, coordinate) or None
        Relabelled posterior draws.
    sample_stats
        The sampler's diagnostics, each (chain, draw).
    facts
        JSON-serialisable aggregates, with no subject's row or id: ``data`` (a description), ``estimation`` (the
        convergence diagnostics), ``loglik``, ``n_parameters``, ``classification`` and ``flags``.
    data
        The fitted rows, unless the fit was saved without them.
    """

    model: JointModel
    point: Tensor
    covariance: Tensor
    draws: Tensor | None
    sample_stats: dict[str, Tensor]
    facts: dict[str, Any]
    data: JointData | None

    @property
    def flags(self) -> list[dict[str, str]]:
        """The warnings about the estimation and the estimate, each with a ``kind`` and a ``message``."""
        return self.facts["estimation"]["flags"] + self.facts["flags"]

    @property
    def labels_pinned(self) -> bool:
        """Whether ``fixed``, ``priors`` or ``known_class`` determines the order of the classes."""
        return self.model.labels_pinned or bool(self.facts["data"]["known_classes"])

    def require_data(self, purpose: str) -> JointData:
        """Return the fitted data, or raise a ``DataError`` that names ``purpose``."""
        if self.data is None:
            raise DataError(
                f"{purpose} needs the fitted rows, and this model was saved without them (see include_data)."
            )
        return self.data

    @cached_property
    def fitted(self) -> Likelihood:
        """The likelihood of the fitted cohort. Call ``require_data`` first for a specific error message."""
        return self.bind(self.require_data("This result").cohort)

    def bind(self, cohort: Cohort) -> Likelihood:
        """Return a cohort's likelihood, with any quadrature adapted to that cohort alone at the estimate."""
        likelihood = Likelihood(self.model, cohort)
        likelihood.adapt(self.estimate, refine=True)
        return likelihood

    @cached_property
    def estimate(self) -> ModelParams:
        """The parameters at ``point``, as a batch of size 1."""
        return self.model.unpack_params(self.point[None])

    def sample_points(self, count: int, seed: int = 0) -> Tensor:
        """Return at most ``count`` points (draw, coordinate): thinned posterior draws, or Laplace draws."""
        if self.draws is not None:
            pooled = self.draws.flatten(0, 1)
            return pooled[torch.linspace(0, len(pooled) - 1, min(count, len(pooled)), dtype=torch.float64).long()]
        eigenvalues, eigenvectors = torch.linalg.eigh(self.covariance)
        covariance_factor = (
            eigenvectors * eigenvalues.clamp(min=0).sqrt() @ eigenvectors.T * (self.covariance.diagonal() > 0)
        )
        standard_normal = torch.randn(
            count, len(self.point), dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
        )
        return self.point + standard_normal @ covariance_factor

    def iterate_param_batches(self, points: Tensor, elements_per_point: int) -> Iterator[ModelParams]:
        """Yield the parameters of ``points`` (draw, coordinate), in batches whose working memory is bounded.

        At Laplace draws a gate's network is linearised around the estimate.
        """
        for point_batch in points.split(max(1, MAX_BATCH_ELEMENTS // max(1, elements_per_point))):
            yield self.model.unpack_params(point_batch, self.point if self.draws is None else None)

    def get_central_points(self, count: int = 400) -> Tensor:
        """Return the points over which a point estimate is averaged: the optimum alone, or posterior draws."""
        return self.point[None] if self.draws is None else self.sample_points(count)
