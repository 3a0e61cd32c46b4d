"""The time to event: proportional cause-specific hazards in each class, with censoring and delayed entry."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort, Events
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.events.baseline_hazard import MAX_LOG_HAZARD, BaselineHazard, add_log_relative_hazard
from pyrojlcm.events.follow_up import FollowUp, HazardDesign, HazardPoints, HazardQuadrature
from pyrojlcm.events.parameters import HazardParameters, get_events
from pyrojlcm.events.sampling import SamplingGrid
from pyrojlcm.submodel.base import LatentDraws, Outcome, Params, Prepared, Scaling, gather_class
from pyrojlcm.submodel.factors import EffectsTransforms
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_ops import add_by_occasion, gather_last_dim, scatter_add_last_dim, sum_tensors
from pyrojlcm.submodel.time_points import Occasions


def censor_at_entry(cohort: Cohort) -> Cohort:
    """Return the cohort with each subject followed from time 0, and censored at its entry."""
    events = get_events(cohort)
    return replace(cohort, events=Events(torch.zeros_like(events.entry), events.entry, torch.zeros_like(events.cause)))


class Survival(HazardParameters, Outcome):
    """One baseline per cause, times the exponential of the covariates' effects."""

    def __init__(
        self,
        encoder: Encoder,
        hazard: Sequence[BaselineHazard],
        class_hazards: Sequence[str],
        scaling: Scaling,
        clock: Scaling | None,
    ) -> None:
        super().__init__(encoder.terms, hazard, class_hazards, scaling)
        covariate_groups = {effect.name: (effect.columns, standardizer) for effect, standardizer in self.scaled_effects}
        self.design = HazardDesign(encoder, self.baselines, covariate_groups, clock, self.needs_quadrature)

    def compute_log_relative_hazard(self, params: Params, prepared: Prepared, cause: int) -> Tensor | None:
        """Return the log relative hazard of ``cause``, (batch, class or 1, unit or 1), or None if it has no terms."""
        summands = [params[effect.name] @ prepared[effect.name] for effect in self.effects if cause in effect.causes]
        if cause in self.class_effects:
            summands.append(params[self.class_effects[cause]])
        return sum_tensors(summands) if summands else None

    def prepare(self, cohort: Cohort, occasions: Occasions | None = None) -> FollowUp:
        return self.design.prepare(cohort, get_events(cohort), occasions)

    def compute_log_density(self, params: Params, prepared: FollowUp) -> Tensor:
        """Return log h(T)^d S(T), without conditioning on a delayed entry."""
        summands = []
        for cause in range(len(self.baselines)):
            cumulative_hazard, event_term = self.compute_cause_terms(params, prepared, cause)
            if event_term is None:
                summands.append(-cumulative_hazard)
            elif prepared.exit_occasion is None:
                summands.append(event_term - cumulative_hazard)
            else:
                summands.append(scatter_add_last_dim(-cumulative_hazard, prepared.exit_occasion, event_term))
        return sum_tensors(summands)

    def compute_cause_terms(self, params: Params, follow_up: FollowUp, cause: int) -> tuple[Tensor, Tensor | None]:
        """Return one cause's cumulative hazard (batch, class or 1, occasion), and d log h(T) (..., subject) if any."""
        baseline, exit_points = self.baselines[cause], follow_up.exit
        coefficients = baseline.compute_coefficients(params)
        log_ratio = self.compute_log_relative_hazard(params, exit_points.covariates, cause)
        if follow_up.exit_bases is not None:
            cumulative_hazard = baseline.compute_cumulative_hazard(coefficients, follow_up.exit_bases[cause], log_ratio)
        else:
            cumulative_hazard = coefficients.new_zeros(len(coefficients), 1, follow_up.occasion_count)
            if follow_up.quadrature is not None:
                increments = clamp_log_increments(
                    self.compute_log_increments(params, follow_up.quadrature, cause)
                ).exp()
                cumulative_hazard = add_by_occasion(cumulative_hazard, increments, follow_up.point_occasion)
        if follow_up.event_indicator is None:
            return cumulative_hazard, None
        if follow_up.exit_bases is not None:
            log_hazard = baseline.compute_log_hazard(coefficients, exit_points.bases[cause], log_ratio)
        else:
            log_hazard = add_log_relative_hazard(
                self._compute_log_baseline(coefficients, exit_points, cause), log_ratio
            )
        return cumulative_hazard, log_hazard * follow_up.event_indicator[cause]

    def _compute_log_baseline(self, coefficients: Tensor, points: HazardPoints, cause: int) -> Tensor:
        """Return the log baseline hazard, with the same upper bound as its integral."""
        return (
            self.baselines[cause].compute_log_hazard(coefficients, points.bases[cause], None).clamp(max=MAX_LOG_HAZARD)
        )

    def compute_log_increments(self, params: Params, quadrature: HazardQuadrature, cause: int) -> Tensor:
        """Return the logs (batch, class or 1, point) of terms that sum to each interval's cumulative hazard.

        They are scaled to the baseline's exact integral, so the only error is from variation of the hazard ratio.
        """
        baseline = self.baselines[cause]
        coefficients = baseline.compute_coefficients(params)
        low = baseline.compute_cumulative_hazard(coefficients, quadrature.low_bases[cause], None)
        high = baseline.compute_cumulative_hazard(coefficients, quadrature.high_bases[cause], None)
        # If both endpoints are clamped, high - low is 0, and a very large hazard would have no cumulative hazard.
        log_increments = (high - low).maximum(1e-14 * high).clamp(min=1e-100).log()
        if len(quadrature.point_interval) > high.shape[-1]:
            log_baseline = self._compute_log_baseline(coefficients, quadrature.points, cause)
            log_terms = (log_baseline + quadrature.log_weight).clamp(-300, 300)
            sums = scatter_add_last_dim(high.new_zeros(high.shape[-1]), quadrature.point_interval, log_terms.exp())
            log_increments = log_terms + gather_last_dim(log_increments - sums.log(), quadrature.point_interval)
        log_ratio = self.compute_log_relative_hazard(params, quadrature.points.covariates, cause)
        return add_log_relative_hazard(log_increments, log_ratio)

    def add_associations(
        self, params: ModelParams, log_hazards: list[Tensor], points: HazardPoints, effects: EffectsTransforms
    ) -> list[Tensor]:
        """Return each cause's (batch, class or 1, point) plus any association, as coefficients (..., node, point)."""
        return [log_hazard[:, :, None] for log_hazard in log_hazards]

    def compute_log_increments_by_cause(
        self, params: ModelParams, quadrature: HazardQuadrature, effects: EffectsTransforms
    ) -> list[Tensor]:
        """Return ``compute_log_increments`` with any association, each (batch, class or 1, node coefficient, point)."""
        log_increments = [
            self.compute_log_increments(params[self.name], quadrature, k) for k in range(len(self.causes))
        ]
        return self.add_associations(params, log_increments, quadrature.points, effects)

    def get_observed(self, cohort: Cohort) -> Tensor:
        """Return (subject, 2): the time, and the cause or 0."""
        events = get_events(cohort)
        return torch.stack([events.time, events.cause.double()], -1)

    def with_observed(self, cohort: Cohort, observed: Tensor) -> Cohort:
        return replace(cohort, events=replace(get_events(cohort), time=observed[:, 0], cause=observed[:, 1].long()))

    def prepare_sampling(self, cohort: Cohort, occasions: Occasions | None = None) -> SamplingGrid:
        return SamplingGrid.build(self.design, cohort, get_events(cohort), occasions)

    def sample(
        self, params: ModelParams, design: SamplingGrid, latent: LatentDraws, generator: torch.Generator | None
    ) -> Tensor:
        """Draw (batch, subject, 2), event-free at entry and with the cohort's censoring distribution."""
        survival_params, entry = params[self.name], design.censoring.entry
        classes = gather_last_dim(latent.classes, design.occasion)
        times = [design.censoring.sample(len(classes), generator).clamp(max=design.horizon)]
        if design.quadrature is not None:
            effects = {name: marker_effects[:, None, :, None] for name, marker_effects in latent.effects.items()}
            log_increments = self.compute_log_increments_by_cause(params, design.quadrature, effects)
        for cause, baseline in enumerate(self.baselines):
            coefficients = baseline.compute_coefficients(survival_params)
            thresholds = torch.empty_like(times[0]).exponential_(generator=generator)
            if design.quadrature is None:
                log_ratio = self.compute_log_relative_hazard(survival_params, design.points.covariates, cause)
                target = baseline.compute_cumulative_hazard(coefficients, design.low_bases[cause], None)
                target = target + (thresholds[:, None] if log_ratio is None else thresholds[:, None] / log_ratio.exp())
                times.append(gather_class(baseline.invert(coefficients, target), classes))
            else:
                increments = gather_class(log_increments[cause][:, :, 0], classes).clamp(max=8).exp()
                interval, fraction = design.locate_events(increments, thresholds)
                low, high = design.intervals.low[interval], design.intervals.high[interval]
                times.append(low + fraction * (high - low))
        time, first_cause = torch.stack(times).min(0)
        return torch.stack([time.maximum(entry * (1 + 1e-12) + 1e-300), first_cause.double()], -1)


def clamp_log_increments(log_increments: Tensor) -> Tensor:
    """Bound log cumulative hazards: underflow is slow to compute, and overflow would corrupt the gradient."""
    return torch.nn.functional.hardtanh(log_increments, -60.0, MAX_LOG_HAZARD)
