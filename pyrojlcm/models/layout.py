"""The layout of all parameters in one real vector, a "point", on which inference operates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution
from torch import Tensor

from pyrojlcm.common.pyro_lock import PYRO_LOCK
from pyrojlcm.errors import DataError
from pyrojlcm.models.priors import AffinePrior
from pyrojlcm.models.sites import condition_prior, expand_site, get_contrasts, list_start_values
from pyrojlcm.submodel.base import Site, Submodel, to_float64
from pyrojlcm.submodel.params import ModelParams


@dataclass(frozen=True)
class Slot:
    """A site's index range in the point."""

    submodel: str
    site: Site
    shape: torch.Size  # (free classes, size)
    span: slice

    @property
    def name(self) -> str:
        return f"{self.submodel}.{self.site.name}"

    @property
    def length(self) -> int:
        return self.shape[0] * self.shape[1]


class Layout:
    """Maps points (batch, coordinate) to the submodels' parameters and back, and evaluates their prior.

    The sites and their priors are read from one trace of ``sample_sites``, so that no evaluation needs Pyro's handlers.

    Attributes
    ----------
    start : (coordinate,)
        Every class at the one-class starting values.
    sampled
        The slots that are sample sites. The others are constant or empty.
    priors, proper_priors
        By site name, the priors in effect; and those with the masked ones of ``mode="mle"`` too.
    user_scale_slots
        The slots whose prior is stated in the user's units, each after the slots that its conversion depends on.
        All other priors refer to the standardized scale.
    """

    def __init__(self, submodels: Sequence[Submodel], G: int, sample_sites: Callable[[], ModelParams]) -> None:
        with PYRO_LOCK, poutine.block():
            trace = poutine.trace(poutine.condition(sample_sites, list_start_values(submodels, G))).get_trace()
        self.G, self.slots, self.size, self._contrasts = G, [], 0, get_contrasts(G)
        self.submodels = {submodel.name: submodel for submodel in submodels}
        values: Any = trace.nodes["_RETURN"]["value"]
        for submodel in submodels:
            for site in submodel.sites:
                value = values[submodel.name][site.name]
                self.slots.append(Slot(submodel.name, site, value.shape, slice(self.size, self.size + value.numel())))
                self.size += value.numel()
        self.start = self.build_vector([values[slot.submodel][slot.site.name] for slot in self.slots])
        self._lengths = [slot.length for slot in self.slots if slot.length]
        self.sampled = [slot for slot in self.slots if slot.name in trace]
        self.priors: dict[str, Any] = {}
        self.proper_priors: dict[str, Any] = {}
        self.user_scale_slots: list[Slot] = []
        # Normal priors are summed as one quadratic form, at a tenth of the cost of calling each log_prob.
        self.center, self.precision = torch.zeros(2, self.size, dtype=torch.float64)
        self._other_slots: list[Slot] = []
        slots_by_name = {slot.name: slot for slot in self.sampled}
        for name in trace.observation_nodes:
            self._read_prior(slots_by_name[name], trace.nodes[name]["fn"])
        self._log_normalizer = 0.5 * (self.precision[self.precision > 0] / (2 * torch.pi)).log().sum()

    def _read_prior(self, slot: Slot, distribution: Any) -> None:
        prior = distribution.prior if isinstance(distribution, AffinePrior) else distribution.base_dist
        if isinstance(prior, MaskedDistribution):
            self.proper_priors[slot.name] = prior.base_dist
            return
        self.priors[slot.name] = self.proper_priors[slot.name] = prior
        if isinstance(distribution, AffinePrior):
            self.user_scale_slots.append(slot)
        elif isinstance(prior, torch.distributions.Normal):
            self.center[slot.span], self.precision[slot.span] = prior.loc.flatten(), prior.scale.flatten() ** -2
        else:
            self._other_slots.append(slot)

    def to_user_scale(self, points: Tensor, submodel: str | None = None) -> dict[str, Tensor]:
        """Return, by site name, the sites that have units in the user's units; optionally of one submodel only."""
        params = self.unpack(points)
        return {
            f"{name}.{site}": value
            for name in ([submodel] if submodel else self.submodels)
            for site, value in self.submodels[name].to_user_scale(params[name]).items()
        }

    def condition_prior(self, slot: Slot, points: Tensor) -> AffinePrior:
        """Return the prior of one of ``user_scale_slots``, given the other coordinates of points (..., coordinate)."""
        free = {
            other.site.name: points[..., other.span].unflatten(-1, other.shape)
            for other in self.slots
            if other.submodel == slot.submodel
        }
        return condition_prior(self.submodels[slot.submodel], slot.site.name, self.priors[slot.name], free, self.G)

    def check_prior_names(self, names: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in self.priors]:
            name = str(unknown[0]).partition("[")[0]
            hint = f"It has {list(self.priors)}." if self.priors else "Only mode='map' and mode='bayes' have priors."
            if name in self.priors:  # `fit.priors` prints one line for each term
                hint = f"Give one prior named {name!r}, with a loc and a scale for each term in the printed order."
            raise DataError(f"There is no prior named {unknown[0]!r} in this model and mode. {hint}")

    def build_vector(self, slot_values: Sequence[Any]) -> Tensor:
        """Broadcast a scalar, or one number per element, for each slot and concatenate to (coordinate,)."""
        return torch.cat(
            [
                to_float64(value).expand(slot.shape).flatten()
                for slot, value in zip(self.slots, slot_values, strict=True)
            ]
        )

    def get_site_mask(self, **conditions: Any) -> Tensor:
        """Return a mask (coordinate,) of the sites with these attributes, such as ``role="weight"``."""
        return (
            self.build_vector([all(getattr(slot.site, k) == v for k, v in conditions.items()) for slot in self.slots])
            > 0
        )

    def get_submodel_mask(self, name: str) -> Tensor:
        """Return a mask (coordinate,) of one submodel's sites."""
        return self.build_vector([slot.submodel == name for slot in self.slots]) > 0

    def unpack(self, points: Tensor) -> ModelParams:
        # Small fits are bound by the number of torch calls, so none is made for a view that has its shape already.
        params: ModelParams = {name: {} for name in self.submodels}
        batch_size, segments = points.shape[0], iter(points[:, None].split(self._lengths, 2))
        for slot in self.slots:
            if slot.length:
                value = next(segments)
                value = value if slot.shape[0] == 1 else value.reshape(batch_size, *slot.shape)
                value = expand_site(slot.site, value, self._contrasts)
            else:
                value = points.new_zeros(batch_size, 1 if slot.site.classes == "common" else self.G, slot.site.size)
            params[slot.submodel][slot.site.name] = value
        return params

    def pack(self, params: ModelParams, batch_size: int) -> Tensor:
        """Invert ``unpack``. Sites that are not given get their starting values."""
        segments = []
        for slot in self.slots:
            value = params.get(slot.submodel, {}).get(slot.site.name)
            if value is None or not slot.length:
                value = self.start[slot.span].reshape(slot.shape)
            elif slot.site.classes == "contrast":
                value = self._contrasts.T @ value
            segments.append(value.expand(batch_size, *slot.shape).flatten(1))
        return torch.cat(segments, 1)

    def permute(self, points: Tensor, order: Tensor) -> Tensor:
        """Relabel: class g of the result is class ``order[..., g]`` of the input, for an order (G,) or (batch, G)."""
        index = order.expand(len(points), -1)[..., None]
        params = {
            name: {
                site: value if value.shape[1] == 1 else value.take_along_dim(index, 1)
                for site, value in submodel_params.items()
            }
            for name, submodel_params in self.unpack(points).items()
        }
        return self.pack(params, len(points))

    def compute_log_prior(self, points: Tensor) -> Tensor:
        """Return the log prior density (batch,)."""
        total = torch.addmv(self._log_normalizer, (points - self.center).square(), self.precision, alpha=-0.5)
        for slot in self._other_slots:
            total = total + self.priors[slot.name].log_prob(points[:, slot.span].unflatten(1, slot.shape)).sum((1, 2))
        for slot in self.user_scale_slots:
            total = total + self.condition_prior(slot, points).log_prob(points[:, slot.span].unflatten(1, slot.shape))
        return total

    def sample_prior(self, count: int) -> Tensor:
        """Draw (count, coordinate) from the priors, restricted to positive values for unsigned sites."""
        points = self.start.repeat(count, 1)
        prior: torch.distributions.Distribution
        for slot in [*(slot for slot in self.sampled if slot not in self.user_scale_slots), *self.user_scale_slots]:
            if slot in self.user_scale_slots:
                prior = self.condition_prior(slot, points)
            else:
                prior = self.proper_priors[slot.name].expand((count, *slot.shape))
            drawn = prior.sample()
            for _ in range(100 * slot.site.unsigned):
                drawn = torch.where(drawn > 0, drawn, prior.sample())
            points[:, slot.span] = drawn.flatten(1)
        return points

    def get_class_indices(self, one_class: Layout) -> Tensor:
        """Return the index in this point of each one-class coordinate, by class: (G, one-class coordinate)."""
        slots_by_name = {slot.name: slot for slot in self.slots}
        indices = [
            torch.arange(self.size)[slots_by_name[slot.name].span]
            .reshape(slots_by_name[slot.name].shape)
            .expand(self.G, -1)
            for slot in one_class.slots
            if slot.length
        ]
        return torch.cat(indices, 1)
