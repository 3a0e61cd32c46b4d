"""Cumulative incidence, as a recursion over intervals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.events.submodel import Survival
from pyrojlcm.submodel.base import Params, Prepared

COMPETING_RISK_STEPS = 48  # between consecutive times, with competing risks


def build_time_grid(
    landmark: float, times: Tensor, step_count: int, knots: tuple[float, ...] = ()
) -> tuple[Tensor, Tensor]:
    """Split (landmark, last time] into about ``step_count`` intervals per time, with the knots as grid points.

    Return the grid, which starts at the landmark, and the index of each of ``times`` in it.
    """
    edges = torch.cat([times.new_tensor([landmark]), times])
    steps_per_interval = max(step_count // len(times), min(step_count, 8))
    # Finer towards time 0, where a Weibull hazard can be infinite.
    fractions = torch.linspace(0, 1, steps_per_interval + 1, dtype=torch.float64)[1:-1] ** torch.where(
        edges[:-1, None] > 0, 1, 3
    )
    interior_points = edges[:-1, None] + edges.diff()[:, None] * fractions
    interior_knots = times.new_tensor([knot for knot in knots if landmark < knot < times[-1]])
    grid = torch.cat([edges, interior_points.flatten(), interior_knots]).unique()
    return grid, torch.searchsorted(grid, times)


def advance_interval(survival_probability: Tensor, hazards: Tensor) -> tuple[Tensor, Tensor]:
    """Return the survival probability (..., subject) after an interval, and each cause's risk (..., cause, subject).

    The event probability is divided among the causes in proportion to their cumulative ``hazards`` in the interval.
    The risks are thus exact for one cause, non-negative, and sum with the survival probability to its initial value.
    """
    total_hazard = hazards.sum(-2)
    event_probability = survival_probability * -(-total_hazard).expm1()
    risks = event_probability[..., None, :]
    if hazards.shape[-2] > 1:
        risks = hazards * (risks / total_hazard.clamp(min=1e-300)[..., None, :])
    return survival_probability - event_probability, risks


@dataclass(frozen=True)
class CommonGrid:
    """Intervals after a landmark that all subjects share, which suffices if hazard ratios are constant in time."""

    bases: list[Tensor]  # by cause, the cumulative basis at the intervals' ends
    output_indices: list[int]  # of the requested times among those ends

    @classmethod
    def build(cls, survival: Survival, landmark: float, times: Tensor) -> CommonGrid:
        knots = tuple(knot for baseline in survival.baselines for knot in baseline.knots)
        steps = (COMPETING_RISK_STEPS, knots) if len(survival.causes) > 1 else (1, ())
        grid, output_indices = build_time_grid(landmark, times, *steps)
        return cls(survival.design.build_cumulative_bases(grid), output_indices.tolist())

    def compute_risks(self, survival: Survival, params: Params, covariates: Prepared, class_probs: Tensor) -> Tensor:
        """Return the risks (batch, cause, time, subject), given ``class_probs`` (batch, class, subject)."""
        increments, hazard_ratios = [], []
        for cause, baseline in enumerate(survival.baselines):
            cumulative = baseline.compute_cumulative_hazard(
                baseline.compute_coefficients(params), self.bases[cause], None
            )
            log_ratio = survival.compute_log_relative_hazard(params, covariates, cause)
            increments.append(cumulative.diff().clamp(min=0))
            hazard_ratios.append(cumulative.new_ones(1, 1, 1) if log_ratio is None else log_ratio.clamp(max=200).exp())
        increment, hazard_ratio = (
            torch.stack(torch.broadcast_tensors(*rows), 2) for rows in (increments, hazard_ratios)
        )
        # Without covariates the recursion has no subject axis, so the classes are mixed only at the requested times.
        survival_probability, risk = increment.new_ones(()), torch.zeros_like(increment[..., :1])
        risk_by_index = {}
        for index in range(increment.shape[-1] + 1):
            if index:
                hazards = increment[..., index - 1, None] * hazard_ratio
                survival_probability, interval_risk = advance_interval(survival_probability, hazards)
                risk = risk + interval_risk
            if index in self.output_indices:
                risk_by_index[index] = (risk * class_probs[:, :, None]).sum(1)
        return torch.stack([risk_by_index[index] for index in self.output_indices], 2)
