"""The intervals on which event times are drawn, and the search for the interval of each event."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort, Events
from pyrojlcm.events.censoring import CensoringDistribution
from pyrojlcm.events.follow_up import HazardDesign, HazardPoints, HazardQuadrature, find_interval_occasions
from pyrojlcm.submodel.time_points import Intervals, Occasions

GRID_INTERVAL_COUNT = 48  # a hazard ratio that changes with time is approximated as constant within each interval


def compute_sampling_horizon(events: Events) -> Tensor:
    """Return an upper bound on replicated censoring times; without censoring, a time that few event times exceed."""
    return (events.entry.max() + (events.time - events.entry).max()) * (1 if (events.cause == 0).any() else 3)


@dataclass(frozen=True)
class SamplingGrid:
    """Intervals from each subject's entry to ``horizon``, with one point each. A constant hazard ratio needs one."""

    censoring: CensoringDistribution
    horizon: Tensor
    intervals: Intervals
    occasion: Tensor  # (interval,)
    points: HazardPoints
    low_bases: list[Tensor]
    quadrature: HazardQuadrature | None  # None if each subject has one interval

    @classmethod
    def build(cls, design: HazardDesign, cohort: Cohort, events: Events, occasions: Occasions | None) -> SamplingGrid:
        if design.clock is None:
            horizon, subject = events.time.new_tensor(torch.inf), torch.arange(len(cohort))
            intervals = Intervals(subject, events.entry, horizon.expand(len(cohort)))
            points = design.build_points(cohort, None, events.time)
            low_bases = design.build_cumulative_bases(events.entry)
            return cls(CensoringDistribution(events), horizon, intervals, subject, points, low_bases, None)
        horizon = compute_sampling_horizon(events)
        grid = torch.linspace(events.entry.min(), horizon, GRID_INTERVAL_COUNT + 1, dtype=torch.float64)[1:-1]
        intervals = design.split_follow_up(cohort, events.entry, horizon.expand(len(cohort)), occasions, grid)
        quadrature = design.build_quadrature(cohort, intervals, 1)
        occasion = find_interval_occasions(intervals, occasions)
        return cls(
            CensoringDistribution(events),
            horizon,
            intervals,
            occasion,
            quadrature.points,
            quadrature.low_bases,
            quadrature,
        )

    def locate_events(self, increments: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        """Find where the sum of ``increments`` (batch, interval) reaches ``thresholds`` (batch, subject).

        Return the interval and the fraction of its increment that is needed, which is infinite if it never does.
        """
        offsets = torch.searchsorted(self.intervals.subject, torch.arange(thresholds.shape[1] + 1))
        # One cumulative sum covers all subjects; each threshold is offset by the sum at the subject's start.
        cumulative = torch.nn.functional.pad(increments.cumsum(1), (1, 0))
        thresholds = cumulative[:, offsets[:-1]] + thresholds
        interval = torch.searchsorted(cumulative, thresholds) - 1
        has_event, interval = interval < offsets[1:], interval.clamp(0, increments.shape[1] - 1)
        fraction = (thresholds - cumulative.gather(1, interval)) / increments.gather(1, interval)
        return interval, fraction.where(has_event, torch.inf)
