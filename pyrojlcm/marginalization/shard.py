"""The tensors that the likelihood reads about some subjects."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from pyrojlcm.marginalization.partition import IntegrandIndices, QuadraturePartition
from pyrojlcm.membership.process import ClassChain
from pyrojlcm.random_effects.posterior import AffineTransform
from pyrojlcm.submodel.base import Prepared
from pyrojlcm.submodel.tensor_tree import map_tensors, move_tensors


@dataclass(frozen=True)
class Nodes:
    """Each subject's quadrature nodes, relative to a Gaussian approximation that is a function of the parameters.

    Attributes
    ----------
    transform
        From a rule's nodes to the approximation's standard coordinates.
    class_weights : (batch or 1, class, occasion) or None
        Under switching, the weight with which the approximation assigns each measurement to each class.
    levels, error : (subject,)
        The rule's level, and the latest error estimate of the log integral.
    """

    indices: IntegrandIndices
    transform: AffineTransform
    class_weights: Tensor | None
    levels: Tensor
    partition: QuadraturePartition
    error: Tensor
    is_adapted: bool = False


@dataclass(frozen=True)
class Shard:
    """Subjects' data as tensors alone. An evaluation never changes a shard.

    Attributes
    ----------
    outcomes
        Each outcome's prepared data, by submodel name. Results are conditional on exactly these.
    class_log_mask : (1, class, occasion) or None
        LOG_ZERO for the classes that ``known_class`` excludes.
    chain
        The occasions under switching. Otherwise each subject is one occasion.
    entry
        The same subjects censored at their delayed entry, with no other outcome than survival.
    profile_entry
        In an ``entry`` shard, the data of the expectation over the profile covariates.
    frozen_terms
        The outcomes' terms at fixed parameters, while only the gate is optimized.
    """

    subject_count: int
    gate_inputs: Prepared
    outcomes: dict[str, Any]
    class_log_mask: Tensor | None = None
    chain: ClassChain | None = None
    nodes: Nodes | None = None
    entry: Shard | None = None
    profile_entry: Prepared | None = None
    frozen_terms: tuple[Any, Tensor | None] | None = None

    @property
    def occasion_count(self) -> int:
        return self.subject_count if self.chain is None else len(self.chain.is_first)

    @property
    def is_adapted(self) -> bool:
        """Whether it has no quadrature nodes, or nodes that were adapted to some parameters."""
        return self.nodes is None or self.nodes.is_adapted

    def get_quadrature_errors(self) -> Tensor:
        """Return the error of each subject's log-likelihood as last estimated, (subject,) on the CPU."""
        errors = [shard.nodes.error.cpu() for shard in (self, self.entry) if shard and shard.nodes]
        return sum(errors, torch.zeros(self.subject_count, dtype=torch.float64))

    def to(self, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> Self:
        """Return the shard on ``device``, with its floating-point tensors of ``dtype``."""
        shard = self
        if dtype is not None:
            shard = map_tensors(shard, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        return shard if device is None else move_tensors(shard, device)
