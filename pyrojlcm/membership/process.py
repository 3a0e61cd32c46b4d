"""The Markov chain of a subject's classes under switching."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.data.ties import is_tied
from pyrojlcm.membership.occasions import build_class_occasions
from pyrojlcm.membership.persistence import Persistence
from pyrojlcm.submodel.base import Scaling
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_ops import draw_classes
from pyrojlcm.submodel.time_points import Occasions


@dataclass(frozen=True)
class ClassChain:
    """A cohort's occasions, and what the transitions read at each; every tensor is (occasion,)."""

    occasions: Occasions
    is_first: Tensor
    time_gap: Tensor
    is_distinct: Tensor | None  # false for a row that is tied with the previous one; None if there is none
    known_class: Tensor | None  # 1..G, or 0 if unknown; None if no class is known


class Transitions(NamedTuple):
    """At each occasion the class is resampled from ``class_probs``, or else retained."""

    class_probs: Tensor  # (batch, class, 1, occasion)
    resample_probability: Tensor | None  # (batch, 1, 1, occasion); None if always 1

    def build_matrices(self) -> Tensor:
        """Return the transition probabilities (batch, previous class, class, 1, occasion)."""
        class_probs, resample_probability = self
        if resample_probability is None:
            resample_probability = torch.ones_like(class_probs[:, :1])
        identity = torch.eye(class_probs.shape[1], dtype=class_probs.dtype, device=class_probs.device)[..., None, None]
        return (resample_probability * class_probs)[:, None] + (1 - resample_probability)[:, None] * identity


class ClassProcess:
    """Classes are independent between occasions without ``persistence``. A known class is drawn once and retained."""

    def __init__(
        self,
        encoder: Encoder,
        persistence: Persistence | None,
        schedule: float | tuple[float, ...] | None,
        clock: Scaling,
    ) -> None:
        self.encoder, self.persistence = encoder, persistence
        self.schedule, self.first_visit_time = schedule or clock["spacing"], clock["first_visit"]

    def prepare(self, cohort: Cohort, end_time: Tensor | None) -> tuple[ClassChain, Tensor]:
        """Return the chain, and the gate's inputs (occasion, input).

        It covers the visits and the follow-up, and is extended to ``end_time`` (subject,) if that is later.
        """
        end = cohort.events.time if cohort.events else torch.full((len(cohort),), -torch.inf, dtype=torch.float64)
        end = end if end_time is None else end.maximum(end_time)
        occasions = build_class_occasions(cohort, end, self.schedule, self.first_visit_time)
        is_first, is_visit = occasions.step == 0, occasions.visit >= 0
        # Rows with tied times share one class. A format 1 model with independent classes draws a class per row.
        is_repeated = is_tied(occasions.time, occasions.time.roll(1)) & ~is_first
        chain = ClassChain(
            occasions,
            is_first,
            occasions.time.diff(prepend=occasions.time[:1]).masked_fill(is_first, 0.0),
            ~is_repeated if is_repeated.any() and not self.encoder.model_columns.is_format1 else None,
            cohort.known_class[occasions.subject] if cohort.known_class.any() else None,
        )
        gate_inputs = cohort.membership[occasions.subject]
        gate_inputs[is_visit] = cohort.visits.membership
        if gate_inputs.shape[1] and not is_visit.all():
            missed_visits = occasions.subject[~is_visit], occasions.time[~is_visit]
            gate_inputs[~is_visit] = self.encoder.build_membership_design(cohort, *missed_visits)
        return chain, gate_inputs

    def compute_transitions(self, params: ModelParams, class_log_probs: Tensor, chain: ClassChain) -> Transitions:
        """Return the transitions, for the gate's ``class_log_probs`` (batch, class, occasion or 1)."""
        class_probs = class_log_probs.exp().expand(-1, -1, len(chain.is_first))
        if chain.known_class is not None:
            is_known_class = (
                chain.known_class == 1 + torch.arange(class_probs.shape[1], device=class_probs.device)[:, None]
            )
            class_probs = class_probs.where(chain.is_first | (chain.known_class == 0), is_known_class.double())
        resample_probability = None
        if self.persistence is not None:
            probability = self.persistence.compute_resample_probability(params[self.persistence.name], chain.time_gap)
            resample_probability = probability.masked_fill(chain.is_first, 1.0)[:, :, None]
        elif chain.is_distinct is not None:
            resample_probability = chain.is_distinct.double().expand(len(class_probs), 1, 1, -1)
        return Transitions(class_probs[:, :, None], resample_probability)

    @staticmethod
    def sample(
        transitions: Transitions, chain: ClassChain, given_classes: Tensor | None, generator: torch.Generator | None
    ) -> Tensor:
        """Draw class paths (batch, occasion) that continue ``given_classes``, which is -1 where a class is drawn."""
        classes = draw_classes(transitions.class_probs[:, :, 0], generator)
        is_resampled = torch.ones_like(classes, dtype=torch.bool)
        if transitions.resample_probability is not None:
            uniform = torch.rand(classes.shape, dtype=torch.float64, generator=generator)
            is_resampled = uniform < transitions.resample_probability[:, 0, 0]
        if chain.known_class is not None:
            classes = classes.where(chain.known_class == 0, chain.known_class - 1)
        if given_classes is not None:
            classes, is_resampled = classes.where(given_classes < 0, given_classes), is_resampled | (given_classes >= 0)
        return classes.gather(1, (is_resampled * torch.arange(classes.shape[1])).cummax(1).values)
