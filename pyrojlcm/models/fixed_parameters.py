"""Parameters fixed at given values in the user's units."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pyrojlcm.errors import DataError
from pyrojlcm.models.labels import Label, find_label_indices, flatten_blocks, unflatten_blocks
from pyrojlcm.submodel.base import Params, Submodel
from pyrojlcm.submodel.tensor_ops import sum_tensors

VALID_RANGES = {
    "identity": (-math.inf, math.inf),
    "log": (0, math.inf),
    "root": (0, math.inf),
    "correlation": (-1, 1),
    "probability": (0, 1),
}


class FixedParameters:
    """Overwrites fixed parameters when a point is converted to the submodels' parameters.

    A reported parameter combines several standardized ones, so no coordinate can be dropped. The likelihood is instead
    constant in the fixed direction, which the prior identifies, or ``compute_constraint_penalty`` without a prior.
    """

    def __init__(self, labels: Sequence[Label], fixed: Mapping[tuple, float], G: int) -> None:
        self.G = G
        self.is_fixed = torch.zeros(len(labels), dtype=torch.bool)
        self.targets = torch.zeros(len(labels), dtype=torch.float64)
        for key, value in fixed.items():
            for index in find_label_indices(labels, key, "fixed"):
                interval = labels[index].block.interval
                low, high = VALID_RANGES[interval]
                if not (low < value < high or (interval == "root" and value == 0)):
                    raise DataError(
                        f"fixed gives {labels[index]} the value {value}. Valid values lie in ({low}, {high})."
                    )
                self.is_fixed[index], self.targets[index] = True, value
        self._constraints = {}
        for name in {labels[index].submodel.name for index in self.is_fixed.nonzero()}:
            label_mask = torch.tensor([label.submodel.name == name for label in labels])
            self._constraints[name] = self.is_fixed[label_mask], self.targets[label_mask]

    def __len__(self) -> int:
        return int(self.is_fixed.sum())

    def constrains(self, submodel: Submodel) -> bool:
        """Return whether any parameter of ``submodel`` is fixed."""
        return submodel.name in self._constraints

    def apply(self, submodel: Submodel, params: Params) -> Params:
        if not self.constrains(submodel):
            return params
        (is_fixed, targets), template = self._constraints[submodel.name], next(iter(params.values()))
        natural = flatten_blocks(submodel, submodel.to_natural(params), self.G, len(template))
        natural = torch.where(is_fixed, targets, natural)
        return params | submodel.from_natural(unflatten_blocks(submodel, natural, self.G))

    def compute_constraint_penalty(self, submodel: Submodel, params: Params) -> Tensor:
        """Return a penalty (batch,) that is zero exactly where ``params`` satisfy the constraints."""
        constrained, canonical_params = self.apply(submodel, params), submodel.canonicalize(params)
        gaps = [constrained[site.name] - canonical_params[site.name] for site in submodel.sites]
        return -5 * sum_tensors([gap.square().sum((1, 2)) for gap in gaps])
