"""The integrator of a model in which each subject has one class, and only Gaussian markers have random effects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.events.submodel import Survival, censor_at_entry
from pyrojlcm.marginalization.profile_entry import EntryExpectation
from pyrojlcm.marginalization.shard import Nodes, Shard
from pyrojlcm.markers.submodel import Marker
from pyrojlcm.membership.submodel import Membership
from pyrojlcm.random_effects.posterior import GaussianPosterior
from pyrojlcm.random_effects.submodel import RandomEffects
from pyrojlcm.submodel.base import LatentDraws, Outcome
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_ops import LOG_ZERO, draw_classes, left_multiply, logsumexp_classes, sum_tensors


class EffectsPosterior(NamedTuple):
    """The posterior of one marker's random effects in the user's units, as a mixture over each occasion's class."""

    class_probs: Tensor  # (batch, class, occasion)
    mean: Tensor  # (batch, class or 1, effect, occasion)
    covariance: Tensor  # (batch, class or 1, effect, effect, occasion)


class Integrator:
    """Marginalizes the latent variables of the submodels. It holds no data: every method reads a ``Shard``.

    Subclasses replace the closed form by quadrature, and the sum over classes by the forward recursion.
    """

    def __init__(
        self,
        G: int,
        membership: Membership,
        random_effects: RandomEffects,
        outcomes: Sequence[Outcome],
        entry_expectation: EntryExpectation | None,
    ) -> None:
        self.G, self.membership, self.random_effects = G, membership, random_effects
        self.outcomes, self.entry_expectation = {outcome.name: outcome for outcome in outcomes}, entry_expectation
        self.markers = {outcome.name: outcome for outcome in outcomes if isinstance(outcome, Marker)}

    def list_observed_outcomes(self, cohort: Cohort) -> list[str]:
        """Return the names of the outcomes that ``cohort`` holds."""
        return [name for name in self.outcomes if name != Survival.name or cohort.events is not None]

    def prepare(self, cohort: Cohort, names: Sequence[str] | None = None, end_time: Tensor | None = None) -> Shard:
        """Return the shard of the outcomes ``names`` (default: all); switching continues until ``end_time``."""
        names = self.list_observed_outcomes(cohort) if names is None else names
        shard = Shard(len(cohort), {}, {name: self.outcomes[name].prepare(cohort) for name in names})
        if Survival.name in names and cohort.has_delayed_entry:
            follow_up = self.outcomes[Survival.name].prepare(censor_at_entry(cohort))
            profile_entry = self.entry_expectation.prepare(cohort) if self.entry_expectation else None
            entry = Shard(len(cohort), {}, {Survival.name: follow_up}, profile_entry=profile_entry)
            shard = replace(shard, entry=entry)
        return self.prepare_classes(shard, cohort)

    def prepare_classes(self, shard: Shard, cohort: Cohort) -> Shard:
        """Complete a shard with what depends on the gate or on G. Its outcomes may come from another such model."""
        return replace(
            shard,
            gate_inputs=self.membership.prepare(cohort.membership),
            class_log_mask=self._build_class_log_mask(cohort.known_class),
            nodes=self.initialize_nodes(shard),
            entry=shard.entry and replace(shard.entry, nodes=self.initialize_nodes(shard.entry)),
        )

    def _build_class_log_mask(self, known_class: Tensor) -> Tensor | None:
        if self.G == 1 or not known_class.any():
            return None
        return ((known_class > 0) & (known_class != torch.arange(1, self.G + 1)[:, None]))[None].double() * LOG_ZERO

    def initialize_nodes(self, shard: Shard) -> Nodes | None:
        """Return quadrature nodes that are not adapted yet, or None if ``shard`` needs none."""
        return None

    def adapt_nodes(self, params: ModelParams, shard: Shard, refine: bool = False) -> Shard:
        """Return the shard with any nodes adapted to the first batch element; with ``refine``, to their tolerance."""
        return shard

    def ensure_nodes(self, params: ModelParams, shard: Shard) -> Shard:
        """Return the shard as it is, unless its nodes were never adapted."""
        return shard if shard.is_adapted else self.adapt_nodes(params, shard)

    def estimate_element_count(self, shard: Shard) -> int:
        """Return the approximate number of working-array elements of an evaluation, per batch element."""
        point_count = self.entry_expectation.point_count if self.entry_expectation and shard.entry else 1
        return self.G * shard.occasion_count * point_count

    def compute_class_log_probs(self, params: ModelParams, shard: Shard) -> Tensor:
        """Return the gate's log class probabilities, (batch, class, occasion or 1)."""
        return self.membership.compute_class_log_probs(params[self.membership.name], shard.gate_inputs)

    def compute_log_densities(self, params: ModelParams, shard: Shard) -> dict[str, Tensor]:
        """Return each outcome's log density (batch, class or 1, subject), given the class and the earlier outcomes."""
        return {
            name: self.outcomes[name].compute_log_density(params[name], prepared)
            for name, prepared in shard.outcomes.items()
        }

    def compute_outcome_terms(self, params: ModelParams, shard: Shard) -> Any:
        """Return all that ``sum_classes`` needs besides the gate: here the log density (batch, class or 1, subject)."""
        terms = list(self.compute_log_densities(params, shard).values())
        if shard.class_log_mask is not None:
            terms.append(shard.class_log_mask)
        return sum_tensors(terms) if terms else shard.gate_inputs["inputs"].new_zeros(1, 1, shard.subject_count)

    def freeze_outcome_terms(self, params: ModelParams, shard: Shard) -> Shard:
        """Return a shard for evaluations in which only the gate's parameters differ from ``params``."""
        terms = self.compute_outcome_terms(params, shard), self.compute_log_entry_survival(params, shard)
        return replace(shard, frozen_terms=terms)

    def compute_log_entry_survival(self, params: ModelParams, shard: Shard) -> Tensor | None:
        """Return the log probability (batch, class or 1, subject) of no event before a delayed entry, if any."""
        if shard.entry is None:
            return None
        if self.entry_expectation is not None:
            assert shard.entry.profile_entry is not None
            follow_up = shard.entry.outcomes[Survival.name]
            return self.entry_expectation.compute_log_survival(params, shard.entry.profile_entry, follow_up)
        return self.compute_outcome_terms(params, shard.entry)

    def condition_on_entry(self, params: ModelParams, shard: Shard) -> tuple[Tensor, Tensor | None]:
        """Return the class logits (batch, class, subject or 1) given survival to entry, and that log survival."""
        logits = self.compute_class_log_probs(params, shard)
        log_entry_survival = self.compute_log_entry_survival(params, shard)
        return logits if log_entry_survival is None else logits + log_entry_survival, log_entry_survival

    def sum_classes(self, params: ModelParams, class_log_probs: Tensor, outcome_terms: Any, shard: Shard) -> Tensor:
        """Return the log density (batch, subject) of the outcomes."""
        return logsumexp_classes(class_log_probs + outcome_terms)

    def compute_class_posterior(self, params: ModelParams, shard: Shard) -> Tensor:
        """Return the posterior class probabilities (batch, class, occasion)."""
        terms = shard.frozen_terms[0] if shard.frozen_terms else self.compute_outcome_terms(params, shard)
        return (self.compute_class_log_probs(params, shard) + terms).softmax(1)

    def compute_effects_posterior(self, params: ModelParams, shard: Shard, marker_name: str) -> EffectsPosterior:
        """Return the posterior of the random effects of one marker."""
        marker, class_probs = self.markers[marker_name], self.compute_class_posterior(params, shard)
        if not marker.covariance.size:
            mean = class_probs.new_zeros(len(class_probs), 1, 0, shard.subject_count)
            return EffectsPosterior(class_probs, mean, mean[:, :, None] * mean[:, :, :, None])
        marker_params = params[marker_name]
        scale_tril = marker.covariance.compute_factor(marker_params)
        factor = marker.compute_gaussian_factor(marker_params, shard.outcomes[marker_name], None, shard.subject_count)
        transform = marker.compute_natural_params(marker_params).effects_transform @ scale_tril
        mean, scale = (
            left_multiply(transform, moment) for moment in GaussianPosterior(scale_tril, factor).compute_moments()
        )
        return EffectsPosterior(class_probs, mean[:, :, :, 0], (scale[:, :, None] * scale[:, :, :, None]).sum(4))

    def draw_latent(
        self, params: ModelParams, shard: Shard, generator: torch.Generator | None, classes: Tensor | None = None
    ) -> LatentDraws:
        """Draw the classes, unless given, and the random effects, given a shard without markers."""
        if classes is None:
            classes = draw_classes(self.compute_class_posterior(params, shard), generator)
        if not self.markers:
            return LatentDraws(classes, {})
        effects = self._draw_effects(params, shard, generator)
        if effects.shape[1] > 1:
            effects = effects.take_along_dim(classes[:, None, None], 1)
        return LatentDraws(classes, self.random_effects.split_by_marker(effects[:, 0], 1))

    def _draw_effects(self, params: ModelParams, shard: Shard, generator: torch.Generator | None) -> Tensor:
        """Draw standardized random effects (batch, class or 1, effect, subject) given each class."""
        return self.random_effects.sample(params, shard.subject_count, generator)
