"""The parameters of the cause-specific hazards: their sites, their units, and checks of their estimates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.common.messages import format_count
from pyrojlcm.data.cohort import Cohort, Events
from pyrojlcm.data.terms import Terms
from pyrojlcm.events import checks
from pyrojlcm.events.baseline_hazard import BaselineHazard
from pyrojlcm.submodel.base import (
    Block,
    Flag,
    Params,
    Scaling,
    Site,
    Submodel,
)
from pyrojlcm.submodel.standardization import Standardizer


@dataclass(frozen=True)
class Effect:
    """Covariates that share a site: they have the same causes and the same ``by_class``."""

    name: str
    columns: tuple[int, ...]
    causes: tuple[int, ...]
    by_class: bool


def _build_site_prefix(terms: Terms, causes: Sequence[int]) -> str:
    return "+".join(terms.causes[cause] for cause in causes) + "." if len(terms.causes) > 1 else ""


def _group_effects(terms: Terms) -> list[Effect]:
    columns: dict[tuple[tuple[int, ...], bool], list[int]] = {}
    for column, term in enumerate(terms.hazard):
        for causes in [term.causes] if term.shared else [(cause,) for cause in term.causes]:
            columns.setdefault((causes, term.by_class), []).append(column)
    return [
        Effect(
            _build_site_prefix(terms, causes) + "class_" * by_class + "coefficients",
            tuple(effect_columns),
            causes,
            by_class,
        )
        for (causes, by_class), effect_columns in columns.items()
    ]


def get_events(cohort: Cohort) -> Events:
    """Return a cohort's events, which the caller knows to be present."""
    if cohort.events is None:
        raise ValueError("this cohort's outcome is hidden")
    return cohort.events


class HazardParameters(Submodel):
    """Each cause's baseline, and the effects of the class and the covariates."""

    name = kind = "survival"

    @staticmethod
    def learn(
        cohort: Cohort,
        covariates: Tensor,
        terms: Terms,
        hazard: Sequence[BaselineHazard],
        knots: Sequence[int | Sequence[float] | None],
        class_hazards: Sequence[str],
    ) -> Scaling:
        events = get_events(cohort)
        effects = [
            # A baseline common to the classes cannot absorb the centering of a class-specific effect.
            Standardizer.learn(
                covariates[:, effect.columns],
                center=not (effect.by_class and any(class_hazards[cause] == "common" for cause in effect.causes)),
            )
            for effect in _group_effects(terms)
        ]
        baselines = [family.learn_scaling(events, events.cause == k + 1, knots[k]) for k, family in enumerate(hazard)]
        return {"effects": effects, "baselines": baselines}

    def __init__(
        self, terms: Terms, hazard: Sequence[BaselineHazard], class_hazards: Sequence[str], scaling: Scaling
    ) -> None:
        self.causes, self.class_hazards, self.terms = terms.causes, class_hazards, terms.hazard
        self.effects = _group_effects(terms)
        standardizers = [Standardizer.restore(effect_scaling) for effect_scaling in scaling["effects"]]
        self.baselines = []
        self.class_effects: dict[int, str] = {}
        sites: list[Site] = []
        blocks: list[Block] = []
        for cause, family in enumerate(hazard):
            prefix, label = _build_site_prefix(terms, [cause]), self._get_cause_label([cause])
            baseline = family.bind_cause(prefix, label, class_hazards[cause] == "specific", scaling["baselines"][cause])
            self.baselines.append(baseline)
            sites += baseline.sites
            blocks += baseline.blocks
            if class_hazards[cause] == "proportional":
                name = self.class_effects[cause] = prefix + "class_effect"
                sites.append(Site(name, 1, "contrast", prior_sd=4.0))
                blocks.append(Block(name, ("class",), True, relative=True, cause=label, ratio="hazard ratio"))
        for effect in self.effects:
            names = tuple(terms.hazard[column].name for column in effect.columns)
            sites.append(
                Site(effect.name, len(names), "each" if effect.by_class else "common", prior_sd=2.0, terms=names)
            )
            blocks.append(
                Block(
                    effect.name,
                    names,
                    effect.by_class,
                    cause=self._get_cause_label(effect.causes),
                    ratio="hazard ratio",
                )
            )
        self.sites, self.blocks = tuple(sites), tuple(blocks)
        # The effects whose centering the baselines absorb.
        self.scaled_effects = list(zip(self.effects, standardizers, strict=True))

    def _get_cause_label(self, causes: Sequence[int]) -> str | None:
        return self.causes[causes[0]] if len(causes) == 1 and len(self.causes) > 1 else None

    def _compute_centering_shift(self, natural: Params, cause: int, template: Tensor) -> Tensor:
        """Return the amount (batch, class or 1, 1) that centering the covariates subtracts from the log hazard."""
        shift = template.new_zeros(len(template), 1, 1)
        for effect, standardizer in self.scaled_effects:
            if cause in effect.causes and standardizer.is_centered:
                shift = shift + standardizer.compute_centering_shift(natural[effect.name])
        return shift

    def _convert_effects(self, params: Params) -> tuple[Params, list[Tensor]]:
        """Return the log hazard ratios in the user's units, and each cause's log baseline offset at covariates of 0."""
        natural = {
            effect.name: standardizer.to_natural(params[effect.name]) for effect, standardizer in self.scaled_effects
        }
        offsets = []
        for cause in range(len(self.baselines)):
            offset = -self._compute_centering_shift(natural, cause, params[self.sites[0].name])
            if name := self.class_effects.get(cause):
                class_offsets = offset + params[name]
                natural[name], offset = class_offsets - class_offsets[:, :1], class_offsets[:, :1]
            offsets.append(offset)
        return natural, offsets

    def to_natural(self, params: Params) -> Params:
        natural, offsets = self._convert_effects(params)
        for baseline, offset in zip(self.baselines, offsets, strict=True):
            natural |= baseline.to_natural(params, offset)
        return natural

    def to_user_scale(self, params: Params) -> Params:
        converted, offsets = self._convert_effects(params)
        converted |= {name: converted[name][:, 1:] for name in self.class_effects.values()}
        for baseline, offset in zip(self.baselines, offsets, strict=True):
            converted |= baseline.to_user_scale(params, offset)
        return converted

    def from_natural(self, natural: Params) -> Params:
        params = {
            effect.name: standardizer.from_natural(natural[effect.name]) for effect, standardizer in self.scaled_effects
        }
        for cause, baseline in enumerate(self.baselines):
            offset = -self._compute_centering_shift(natural, cause, natural[self.blocks[0].name])
            if name := self.class_effects.get(cause):
                class_offsets = natural[name] - offset
                offset = -class_offsets.mean(1, keepdim=True)
                params[name] = class_offsets + offset
            params |= baseline.from_natural(natural, offset)
        return params

    def detect_collapse(self, params: Params, cohort: Cohort, posterior: Tensor) -> Tensor:
        events, collapsed = get_events(cohort), super().detect_collapse(params, cohort, posterior)
        for cause, baseline in enumerate(self.baselines):
            is_steep = baseline.detect_steep_classes(params)
            if is_steep is not None and is_steep.shape[1] > 1:
                collapsed |= checks.detect_spikes(events.time, events.cause == cause + 1, posterior, is_steep)
        return collapsed

    def explain_collapse(self, cohort: Cohort) -> str:
        events, causes = get_events(cohort), range(len(self.causes))
        weibull_causes = [
            k + 1 for k in causes if self.baselines[k].has_shape_parameter and self.class_hazards[k] == "specific"
        ]
        times = events.time[torch.isin(events.cause, torch.tensor(weibull_causes, dtype=torch.int64))]
        if not len(times):
            return ""
        return (
            f"There are {format_count(len(times), 'event')} at {format_count(len(times.unique()), 'distinct time')}, "
            "and a class's Weibull can narrow onto one: set class_hazards='proportional' or hazard='piecewise'."
        )

    def collect_flags(self, params: Params, cohort: Cohort, posterior: Tensor) -> list[Flag]:
        events, names, flags = get_events(cohort), [term.name for term in self.terms], []
        for cause, baseline in enumerate(self.baselines):
            has_event = events.cause == cause + 1
            label = f" of cause {self.causes[cause]!r}" if len(self.causes) > 1 else ""
            baseline_terms = " and ".join(repr(block.terms[0]) for block in baseline.blocks)
            expected = posterior[0][:, has_event].sum(1)
            flags += checks.flag_small_event_counts(expected, self.class_hazards[cause], baseline_terms, label)
            if baseline.has_shape_parameter:
                flags += checks.flag_near_zero_times(events.time[has_event], label)
            effects = [effect for effect in self.effects if effect.causes[0] == cause]
            for causes in dict.fromkeys(effect.causes for effect in effects):
                # An effect that several causes share is determined by the events of any of them.
                columns = [column for effect in effects if effect.causes == causes for column in effect.columns]
                has_any_event = torch.isin(events.cause, torch.tensor(causes) + 1)
                is_varying = any(self.terms[column].varying for column in columns)
                causes_label = label * (len(causes) == 1)
                flags += checks.flag_levels_without_events(
                    cohort, has_any_event, names, columns, is_varying, causes_label
                )
                class_columns = [
                    column for column in columns if self.terms[column].by_class and not self.terms[column].varying
                ]
                flags += checks.flag_class_levels_without_events(
                    cohort.hazard[:, class_columns],
                    [names[column] for column in class_columns],
                    has_any_event,
                    posterior[0],
                    causes_label,
                )
        return flags
