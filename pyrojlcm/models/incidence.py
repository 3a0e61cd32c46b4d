"""Risks after a landmark, by propagating the posterior of class and random effects over successive intervals."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.events.follow_up import HazardQuadrature, find_interval_occasions
from pyrojlcm.events.incidence import COMPETING_RISK_STEPS, advance_interval
from pyrojlcm.events.submodel import Survival
from pyrojlcm.marginalization.closed_form import Integrator
from pyrojlcm.marginalization.integrand import Integrand, evaluate_at_nodes
from pyrojlcm.marginalization.partition import QuadraturePartition
from pyrojlcm.marginalization.quadrature import QuadratureIntegrator, get_nodes
from pyrojlcm.marginalization.quadrature_rules import NODE_COUNTS_BY_LEVEL, get_quadrature_rule
from pyrojlcm.marginalization.shard import Shard
from pyrojlcm.marginalization.switching import SwitchingIntegrator, get_chain
from pyrojlcm.models.joint import JointModel
from pyrojlcm.submodel.params import ModelParams, get_batch_size, split_batch
from pyrojlcm.submodel.tensor_ops import scatter_add_last_dim
from pyrojlcm.submodel.time_points import enumerate_within_groups

STEP_COUNT = 6  # over the prediction window
# The minimum node count increases with the posterior SD of the future log hazard, whatever the history's level.
LOG_HAZARD_SD_THRESHOLDS, MIN_NODE_COUNTS = (0.15, 0.5, 0.9, 1.6), (3, 5, 8, 13, 21)


@dataclass(frozen=True)
class SubjectGrid:
    """Each subject's intervals after a landmark, for hazard ratios or classes that change with time.

    Attributes
    ----------
    interval_indices : (step, subject)
        Padded with the number of intervals.
    output_indices : (interval,)
        Into the flattened result (time, subject).
    future, interval_occasion, starts_occasion
        Under switching: a shard of the chain until the last time; each interval's occasion in it; and whether that
        occasion begins with the interval.
    """

    time_count: int
    quadrature: HazardQuadrature
    interval_indices: Tensor
    output_indices: Tensor
    future: Shard | None = None
    interval_occasion: Tensor | None = None
    starts_occasion: Tensor | None = None

    @classmethod
    def build(
        cls, model: JointModel, cohort: Cohort, history: Shard, landmark: float, times: Tensor
    ) -> SubjectGrid | None:
        """Return the grid of a cohort truncated at ``landmark``, or None if nobody is at risk before the last time."""
        assert model.survival is not None
        design, end = model.survival.design, times[-1].expand(len(cohort))
        future = model.integrator.prepare(cohort, [], end) if history.chain else None
        occasions = get_chain(future).occasions if future else None
        has_smooth_terms = model.encoder.model_columns.has_smooth_hazard_terms
        point_count = 4 if has_smooth_terms else 2 if design.has_association else 1
        step_count = COMPETING_RISK_STEPS if len(design.baselines) > 1 else STEP_COUNT if point_count > 1 else 1
        # Finer towards time 0, where a Weibull hazard can be infinite.
        fractions = torch.linspace(0, 1, step_count + 1, dtype=torch.float64)[1:-1] ** (1 if landmark > 0 else 2)
        grid = landmark + fractions * (times[-1] - landmark)
        intervals = design.split_follow_up(cohort, torch.full_like(end, landmark), end, occasions, times, grid)
        if not len(intervals.subject):
            return None
        step = enumerate_within_groups(intervals.subject)
        interval_indices = torch.full((int(step.max()) + 1, len(cohort)), len(step))
        interval_indices[step, intervals.subject] = torch.arange(len(step))
        output_indices = torch.searchsorted(times.contiguous(), intervals.high) * len(cohort) + intervals.subject
        common = len(times), design.build_quadrature(cohort, intervals, point_count), interval_indices, output_indices
        if occasions is None:
            return cls(*common)
        interval_occasion = find_interval_occasions(intervals, occasions)
        last_history_step = (get_chain(history).occasions.subject.cpu().bincount() - 1)[intervals.subject]
        occasion_step = occasions.step[interval_occasion].maximum(last_history_step)
        previous_step = torch.where(step == 0, last_history_step, occasion_step.roll(1))
        return cls(*common, future, interval_occasion, occasion_step > previous_step)

    def _compute_log_increments(
        self, integrator: Integrator, params: ModelParams, integrand: Integrand | None
    ) -> Tensor:
        """Return (batch, class, 1 + effect, cause, point, interval + 1); the last interval is padding."""
        survival = integrator.outcomes[Survival.name]
        assert isinstance(survival, Survival)
        effects = integrator.random_effects.split_by_marker(integrand.effects, 2) if integrand else {}
        by_cause = survival.compute_log_increments_by_cause(params, self.quadrature, effects)
        log_increments = torch.stack(torch.broadcast_tensors(*by_cause), 3).clamp(-60, 50)
        log_increments = torch.nn.functional.pad(
            log_increments.unflatten(-1, (len(self.output_indices), -1)).mT, (0, 1)
        )
        log_increments[:, :, 0, ..., -1] = -200.0
        return log_increments

    def build_partition(
        self, integrator: Integrator, params: ModelParams, history: Shard
    ) -> QuadraturePartition | None:
        """Return the nodes of ``history``, if any, refined for the future hazards at one point (a batch of one)."""
        if not isinstance(integrator, QuadratureIntegrator):
            return None
        nodes, level_count = get_nodes(history), len(NODE_COUNTS_BY_LEVEL)
        loadings = self._compute_log_increments(integrator, params, integrator.build_integrand(params, history))[
            0, :, 1:
        ]
        log_hazard_sd = loadings.square().sum(1).sqrt().amax((0, 1, 2))[self.interval_indices].amax(0)
        sd_bins = torch.searchsorted(log_hazard_sd.new_tensor(LOG_HAZARD_SD_THRESHOLDS), log_hazard_sd)
        rule_keys, rule_indices = (sd_bins * level_count + nodes.levels).unique(return_inverse=True)
        pairs = (divmod(key, level_count) for key in rule_keys.tolist())
        effect_count = integrator.random_effects.size
        rules = [get_quadrature_rule(effect_count, level, MIN_NODE_COUNTS[sd_bin]) for sd_bin, level in pairs]
        return QuadraturePartition.from_rules(nodes.indices, rules, rule_indices)

    def compute_risks(
        self, integrator: Integrator, params: ModelParams, history: Shard, partition: QuadraturePartition | None
    ) -> Tensor:
        """Return the cumulative incidence (batch, cause, time, subject)."""
        point_count = len(self.quadrature.point_interval) * len(self.quadrature.low_bases)
        if partition is not None:
            point_count = max(partition.element_count // 2, point_count * (1 + integrator.random_effects.size))
        batches = split_batch(params, integrator.G * point_count)
        return torch.cat([self._compute_batch_risks(integrator, batch, history, partition) for batch in batches])

    def _compute_batch_risks(
        self, integrator: Integrator, params: ModelParams, history: Shard, partition: QuadraturePartition | None
    ) -> Tensor:
        integrand = (
            integrator.build_integrand(params, history) if isinstance(integrator, QuadratureIntegrator) else None
        )
        log_increments = self._compute_log_increments(integrator, params, integrand)
        transitions = self._compute_transitions(integrator, params)
        risks = log_increments.new_zeros(get_batch_size(params), log_increments.shape[3], log_increments.shape[5])
        for subjects, basis, survival_probability in _iterate_posteriors(
            integrator, params, history, integrand, partition
        ):
            if log_increments.shape[2] == 1:
                survival_probability, basis = survival_probability.sum(2, keepdim=True), basis[:1, :1]
            for interval in self.interval_indices[:, subjects]:
                if transitions is not None:
                    class_probs, resample_probability = (tensor[..., interval] for tensor in transitions)
                    resampled = class_probs * survival_probability.sum(1, keepdim=True)
                    survival_probability = survival_probability.lerp(resampled, resample_probability)
                coefficients = log_increments[..., interval]
                hazards = evaluate_at_nodes(basis, coefficients.flatten(3)).exp_().unflatten(-1, coefficients.shape[3:])
                survival_probability, interval_risks = advance_interval(survival_probability, hazards.sum(-2))
                risks[..., interval] = interval_risks.sum((1, 2))
        shape = self.time_count, history.subject_count
        by_time = scatter_add_last_dim(risks.new_zeros(shape[0] * shape[1]), self.output_indices, risks[..., :-1])
        return by_time.unflatten(-1, shape).cumsum(2).clamp(max=1)

    def _compute_transitions(self, integrator: Integrator, params: ModelParams) -> list[Tensor] | None:
        """Return the class probabilities and the resampling probability at the start of each interval."""
        if self.future is None:
            return None
        assert isinstance(integrator, SwitchingIntegrator) and self.starts_occasion is not None
        class_probs, resample_probability = integrator.compute_transitions(params, self.future)
        at_start = self.starts_occasion.double()
        if resample_probability is not None:
            at_start = resample_probability[..., self.interval_occasion] * at_start
        return [
            torch.nn.functional.pad(tensor, (0, 1)) for tensor in (class_probs[..., self.interval_occasion], at_start)
        ]


def _iterate_posteriors(
    integrator: Integrator,
    params: ModelParams,
    history: Shard,
    integrand: Integrand | None,
    partition: QuadraturePartition | None,
) -> Iterator[tuple[Tensor | slice, Tensor, Tensor]]:
    """Yield by chunk its subjects, its nodes, and the posterior (batch, class, node, subject) at the landmark."""
    if integrand is None or partition is None:
        class_probs = integrator.compute_class_posterior(params, history)
        yield slice(None), class_probs.new_ones(1, 1), class_probs[:, :, None]
        return
    assert isinstance(integrator, QuadratureIntegrator)
    posteriors = integrator.iterate_joint_posteriors(params, history, integrand, partition)
    for chunk, posterior in zip(partition.chunks, posteriors, strict=True):
        if history.chain is not None:
            occasion = torch.arange(len(chunk.occasion_subject), device=posterior.device)
            last_occasion = torch.zeros_like(chunk.subjects).scatter_reduce(0, chunk.occasion_subject, occasion, "amax")
            posterior = posterior[..., last_occasion]
        yield chunk.subjects, chunk.rule.basis, posterior
