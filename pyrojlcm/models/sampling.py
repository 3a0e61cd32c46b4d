"""Draws of the outcomes of a cohort's subjects, at their covariates, entry times and visits."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.events.sampling import compute_sampling_horizon
from pyrojlcm.events.submodel import Survival, censor_at_entry
from pyrojlcm.marginalization.closed_form import Integrator
from pyrojlcm.marginalization.shard import Shard
from pyrojlcm.profiles.submodel import Profile
from pyrojlcm.submodel.base import LatentDraws
from pyrojlcm.submodel.params import ModelParams, split_batch
from pyrojlcm.submodel.tensor_ops import draw_classes


class OutcomeSampler:
    """Draws the latent variables given a censored cohort, and then each outcome from its submodel, on the CPU.

    Any quadrature nodes are adapted to ``node_params``.
    """

    def __init__(self, integrator: Integrator, cohort: Cohort, node_params: ModelParams) -> None:
        self.integrator, self.cohort, self.node_params = integrator, cohort, node_params
        self.names = integrator.list_observed_outcomes(cohort)
        self._designs: dict[tuple[str, int], Any] = {}

    def _prepare(self, cohort: Cohort, names: list[str], end_time: Tensor | None = None) -> Shard:
        shard = self.integrator.prepare(cohort, [name for name in names if name in self.names], end_time)
        return self.integrator.adapt_nodes(self.node_params, shard) if shard.outcomes else shard

    @cached_property
    def entry_shard(self) -> Shard:
        """What is known at entry: the profile, and that there was no event. Classes switch until the horizon."""
        if self.cohort.events is None:
            return self._prepare(self.cohort, [Profile.name])
        names = [Profile.name, Survival.name] if self.cohort.has_delayed_entry else [Profile.name]
        return self._prepare(censor_at_entry(self.cohort), names, compute_sampling_horizon(self.cohort.events))

    @cached_property
    def _follow_up_shard(self) -> Shard:
        events = self.cohort.events and replace(self.cohort.events, entry=0 * self.cohort.events.entry)
        return self._prepare(replace(self.cohort, events=events), [Profile.name, Survival.name])

    @cached_property
    def _profile_shard(self) -> Shard:
        return self._prepare(self.cohort, [Survival.name] if self.cohort.has_delayed_entry else [])

    def _get_design(self, name: str, shard: Shard) -> Any:
        if (name, id(shard)) not in self._designs:
            occasions = shard.chain.occasions if shard.chain else None
            self._designs[name, id(shard)] = self.integrator.outcomes[name].prepare_sampling(self.cohort, occasions)
        return self._designs[name, id(shard)]

    def draw_outcome(
        self, name: str, params: ModelParams, latent: LatentDraws, shard: Shard, generator: torch.Generator | None
    ) -> Tensor:
        """Draw one outcome (batch, ...) of subjects who survived to entry, given ``latent`` draws for ``shard``."""
        if name == Profile.name and self.cohort.has_delayed_entry and self.integrator.entry_expectation:
            return self.integrator.entry_expectation.sample_entrants(params, self.cohort, latent.classes, generator)
        return self.integrator.outcomes[name].sample(params, self._get_design(name, shard), latent, generator)

    def simulate(self, params: ModelParams, generator: torch.Generator) -> Cohort:
        """Draw one new cohort (batch size 1), given the profile's covariates."""
        latent, cohort = self.integrator.draw_latent(params, self.entry_shard, generator), self.cohort
        for name in self.names:
            if name != Profile.name:
                drawn = self.draw_outcome(name, params, latent, self.entry_shard, generator)
                cohort = self.integrator.outcomes[name].with_observed(cohort, drawn[0])
        return cohort

    def replicate(self, params: ModelParams, generator: torch.Generator) -> dict[str, Tensor]:
        """Draw outcomes by submodel name, each as its ``sample`` returns them, for predictive checks.

        Markers are drawn at the observed visits, with classes and random effects given the observed follow-up, since
        only survivors are observed; follow-up is drawn given entry. ``"class"`` and ``"marker_class"`` (batch, unit)
        hold the classes, from 0, that generated the follow-up and the markers.
        """
        element_count = 0
        if Survival.name in self.names and (grid := self._get_design(Survival.name, self.entry_shard)).quadrature:
            element_count = 4 * self.integrator.G * len(grid.occasion)
        batches = [self._replicate_batch(batch, generator) for batch in split_batch(params, element_count)]
        return (
            batches[0]
            if len(batches) == 1
            else {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        )

    def _replicate_batch(self, params: ModelParams, generator: torch.Generator) -> dict[str, Tensor]:
        integrator, drawn = self.integrator, {}
        for class_name, shard, names in (
            ("class", self.entry_shard, [name for name in self.names if name == Survival.name]),
            ("marker_class", self._follow_up_shard, list(integrator.markers)),
        ):
            latent = integrator.draw_latent(params, shard, generator)
            drawn[class_name] = latent.classes[:, shard.chain.occasions.is_unit] if shard.chain else latent.classes
            drawn |= {name: self.draw_outcome(name, params, latent, shard, generator) for name in names}
        if Profile.name in self.names:
            shard = self._profile_shard
            logits = integrator.condition_on_entry(params, shard)[0].expand(-1, -1, shard.subject_count)
            logits = logits if shard.class_log_mask is None else logits + shard.class_log_mask
            latent = LatentDraws(draw_classes(logits.softmax(1), generator), {})
            drawn[Profile.name] = self.draw_outcome(Profile.name, params, latent, shard, generator)
        return drawn
