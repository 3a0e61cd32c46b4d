"""The parameters of the joint model: their sample sites, and conversions between their representations."""

from functools import cached_property

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor

from pyrojlcm.events.submodel import Survival
from pyrojlcm.membership.gates import CENTER_SUFFIX
from pyrojlcm.membership.submodel import Membership
from pyrojlcm.models.fixed_parameters import FixedParameters
from pyrojlcm.models.labels import build_labels, flatten_blocks, unflatten_blocks
from pyrojlcm.models.layout import Layout, Slot
from pyrojlcm.models.options import ModelOptions
from pyrojlcm.models.priors import STANDARDIZED
from pyrojlcm.models.sites import expand_sites, sample_submodel
from pyrojlcm.submodel.base import Submodel
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_tree import map_tensors


class ParameterModel(PyroModule):
    """The prior of the submodels' parameters.

    A point (coordinate,) holds every site's free values on the standardized scale. ``ModelParams`` are what the
    densities take, and natural parameters (label,) are those reported, in the user's units.
    """

    membership: Membership
    survival: Survival | None

    def __init__(self, submodels: list[Submodel], options: ModelOptions, G: int) -> None:
        super().__init__()
        self.submodels, self.options, self.G = submodels, options, G
        self.layout = Layout(submodels, G, self.sample_sites)
        self.labels = [label for submodel in submodels for label in build_labels(submodel, G)]
        self.fixed_parameters = FixedParameters(self.labels, options.fixed, G)

    def sample_sites(self) -> ModelParams:
        """Sample every parameter site, and return the free values (..., free class, size)."""
        priors, is_flat = self.options.priors, self.options.mode == "mle"
        return {submodel.name: sample_submodel(submodel, self.G, priors, is_flat) for submodel in self.submodels}

    def sample_params(self) -> tuple[ModelParams, torch.Size]:
        """Sample the parameters. Return them with any outer plates flattened, and the batch shape of those plates."""
        # Predictive(parallel=True) leaves out the subjects' axis, which is the last batch axis.
        free = map_tensors(self.sample_sites(), lambda value: value[:, None] if value.dim() == 3 else value)
        outer_shape = torch.broadcast_shapes(*(value.shape[:-2] for sites in free.values() for value in sites.values()))
        params = {item.name: expand_sites(item, free[item.name], outer_shape, self.G) for item in self.submodels}
        for name, penalty in self._compute_constraint_penalties(params).items():
            pyro.factor(f"{name}.anchor", penalty.reshape(outer_shape))
        return self._apply_fixed_parameters(params), outer_shape

    @property
    def parameter_count(self) -> int:
        """The number of free parameters, without a network's weights."""
        return int(self.layout.get_site_mask(role="parameter").sum()) - len(self.fixed_parameters)

    @property
    def class_specific_slots(self) -> list[Slot]:
        """The outcomes' sites that differ between the classes."""
        return [slot for slot in self.layout.sampled if slot.site.classes != "common" and slot.submodel != "membership"]

    @cached_property
    def gate_slope_mask(self) -> Tensor:
        """A mask (coordinate,) of the gate's linear coefficients, without its intercepts."""
        slots = self.layout.slots
        columns = [torch.arange(slot.site.size) if slot.name == "membership.coefficients" else 0 for slot in slots]
        return self.layout.build_vector(columns) > 0

    def _apply_fixed_parameters(self, params: ModelParams) -> ModelParams:
        if not self.options.fixed:
            return params
        return {item.name: self.fixed_parameters.apply(item, params[item.name]) for item in self.submodels}

    def unpack_params(self, points: Tensor, center: Tensor | None = None) -> ModelParams:
        """Convert points (batch, coordinate) to the submodels' parameters; a network is linearized at ``center``."""
        params = self._apply_fixed_parameters(self.layout.unpack(points))
        if center is not None and self.membership.has_network:
            center_params = self.layout.unpack(center[None])["membership"]
            params["membership"] |= {name + CENTER_SUFFIX: value for name, value in center_params.items()}
        return params

    def _compute_constraint_penalties(self, unconstrained_params: ModelParams) -> dict[str, Tensor]:
        """Return by submodel the penalty that identifies the directions of fixed parameters when no prior does."""
        return {
            item.name: self.fixed_parameters.compute_constraint_penalty(item, unconstrained_params[item.name])
            for item in self.submodels
            if self.options.mode == "mle" and self.fixed_parameters.constrains(item)
        }

    def compute_log_prior(self, points: Tensor) -> Tensor:
        """Return the term (batch,) that the objective adds to the log-likelihood."""
        penalties = self._compute_constraint_penalties(self.layout.unpack(points)) if self.options.fixed else {}
        return sum(penalties.values(), self.layout.compute_log_prior(points))

    def canonicalize(self, points: Tensor) -> Tensor:
        """Return the equivalent points with every unsigned coordinate positive."""
        params = self.layout.unpack(points)
        return self.layout.pack(
            {submodel.name: submodel.canonicalize(params[submodel.name]) for submodel in self.submodels}, len(points)
        )

    def to_natural(self, points: Tensor) -> Tensor:
        """Return the reported parameters (batch, label)."""
        params = self.unpack_params(points)
        return torch.cat(
            [
                flatten_blocks(submodel, submodel.to_natural(params[submodel.name]), self.G, len(points))
                for submodel in self.submodels
            ],
            1,
        )

    def from_natural(self, natural: Tensor) -> Tensor:
        """Invert ``to_natural``. A network, which is not reported, gets its starting values."""
        segments = natural.split([len(build_labels(submodel, self.G)) for submodel in self.submodels], 1)
        pairs = zip(self.submodels, segments, strict=True)
        return self.layout.pack(
            {
                submodel.name: submodel.from_natural(unflatten_blocks(submodel, segment, self.G))
                for submodel, segment in pairs
            },
            len(natural),
        )

    def transfer_params(self, other: ParameterModel, point: Tensor, classes: list[int] | None = None) -> Tensor:
        """Express another model's point (coordinate,) in this one, matching parameters by name in the user's units.

        Class g takes class ``classes[g]`` of ``other``, from 0; a class taken twice has its probability halved, so the
        likelihood is unchanged. Parameters that ``other`` lacks keep their starting values.
        """
        classes = list(range(self.G)) if classes is None else classes
        source_params = dict(zip((label.key for label in other.labels), other.to_natural(point[None])[0], strict=True))
        natural = self.to_natural(self.layout.start[None])
        for index, label in enumerate(self.labels):
            kind, term, class_number, outcome_name = label.key
            source = classes[(class_number or 1) - 1]
            value = source_params.get(
                (kind, term, source + 1, outcome_name), source_params.get((kind, term, None, outcome_name))
            )
            if value is not None:
                copy_count = classes.count(source) if (kind, term) == ("membership", "Intercept") else 1
                natural[0, index] = value - natural.new_tensor(copy_count).log()
        params, source_terms = self.layout.unpack(self.from_natural(natural)), {key[1] for key in source_params}
        # A new baseline starts on the standardized scale, where it is independent of the transferred hazard ratios.
        for baseline in self.survival.baselines if self.survival else []:
            if not source_terms.issuperset(term for block in baseline.blocks for term in block.terms):
                for site in baseline.sites:
                    del params[Survival.name][site.name]
        return self.layout.pack(params, 1)[0]

    @cached_property
    def labels_pinned(self) -> bool:
        """Whether ``fixed`` or ``priors`` distinguishes the classes, so that they cannot be renumbered."""
        if not (self.options.fixed or self.options.priors) or self.G == 1:
            return False
        noise = torch.randn(self.layout.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        point = self.layout.pack(self.unpack_params((self.layout.start + 0.1 * noise)[None]), 1)
        rolled = self.layout.permute(point, torch.arange(self.G).roll(1))
        # Format 1 fits were renumbered regardless of their priors, which are on the standardized scale.
        has_user_priors = any(not prior.get(STANDARDIZED) for prior in self.options.priors.values())
        if has_user_priors and not self.layout.compute_log_prior(point).allclose(
            self.layout.compute_log_prior(rolled), 1e-9, 1e-7
        ):
            return True
        return bool(self.options.fixed) and not torch.allclose(
            self.layout.pack(self.unpack_params(rolled), 1), self.canonicalize(rolled), atol=1e-6
        )
