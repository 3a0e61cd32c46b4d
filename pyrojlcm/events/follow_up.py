"""The tensors from which hazards are evaluated at times, and integrated over follow-up."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort, Events
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.data.time_terms import compute_hazard_time_terms, find_breakpoints
from pyrojlcm.events.baseline_hazard import BaselineHazard
from pyrojlcm.submodel.base import Prepared, Scaling
from pyrojlcm.submodel.standardization import Standardizer
from pyrojlcm.submodel.time_points import Intervals, Occasions, TimePoints, enumerate_within_groups, split_intervals

MAX_POINTS_PER_INTERVAL = 16


@dataclass(frozen=True)
class HazardPoints:
    """(subject, time) pairs at which the hazards are evaluated. The last axis of every tensor is the point."""

    covariates: Prepared
    bases: list[Tensor]  # by cause
    subject: Tensor | None  # None if the points are the subjects
    marker_design: tuple[Tensor, Tensor] | None  # fixed and random, with an association


@dataclass(frozen=True)
class HazardQuadrature:
    """Gauss-Legendre points in intervals of follow-up."""

    points: HazardPoints
    point_interval: Tensor  # (point,)
    log_weight: Tensor  # (point,)
    low_bases: list[Tensor]  # by cause, the cumulative basis (basis, interval) at the intervals' ends
    high_bases: list[Tensor]


@dataclass(frozen=True)
class FollowUp:
    """Each subject's follow-up from time 0 to its exit.

    The cumulative hazard has the closed form of ``exit_bases`` if hazard ratios are constant in time. Otherwise it
    is the sum over ``quadrature``, which is None if no subject has any follow-up.
    """

    occasion_count: int
    exit: HazardPoints
    event_indicator: Tensor | None  # (cause, subject); None without any event
    exit_bases: list[Tensor] | None = None
    quadrature: HazardQuadrature | None = None
    point_occasion: Tensor | None = None  # (point,)
    exit_occasion: Tensor | None = None  # (subject,); None if each subject is one occasion


@dataclass(frozen=True)
class HazardDesign:
    """Builds those tensors from a cohort.

    Attributes
    ----------
    covariate_groups
        By site name, the columns of the hazard's design and their standardization.
    clock
        The time scaling; None if hazard ratios are constant in time and each subject has one class.
    """

    encoder: Encoder
    baselines: Sequence[BaselineHazard]
    covariate_groups: dict[str, tuple[tuple[int, ...], Standardizer]]
    clock: Scaling | None
    has_association: bool

    def prepare_covariates(self, covariates: Tensor) -> Prepared:
        """Standardize a design (unit, term) into each site's (term, unit)."""
        groups = self.covariate_groups.items()
        return {name: standardizer.apply(covariates[:, columns]) for name, (columns, standardizer) in groups}

    def build_cumulative_bases(self, time: Tensor) -> list[Tensor]:
        return [baseline.build_cumulative_basis(time) for baseline in self.baselines]

    def build_points(self, cohort: Cohort, subject: Tensor | None, time: Tensor) -> HazardPoints:
        """Return the points at (point,) subject indices and times; None stands for every subject in order."""
        bases = [baseline.build_hazard_basis(time) for baseline in self.baselines]
        if subject is None and self.clock is None:
            return HazardPoints(self.prepare_covariates(cohort.hazard), bases, None, None)
        rows = torch.arange(len(cohort)) if subject is None else subject
        covariates, marker_design = cohort.hazard[rows], None
        if self.encoder.terms.has_varying_hazard_terms:
            visit = TimePoints(cohort.visits.subject, cohort.visits.time).find_latest(rows, time, inclusive=False)
            covariates[visit >= 0] = cohort.visits.hazard[visit[visit >= 0]]
        if (columns := self.encoder.model_columns).hazard_time_terms:
            covariates[:, columns.hazard_time_terms] = compute_hazard_time_terms(columns, cohort, rows, time)
        if self.has_association:
            fixed, random = self.encoder.build_marker_design(cohort, 0, rows, time)
            marker_design = fixed.T.contiguous(), random.T.contiguous()
        return HazardPoints(self.prepare_covariates(covariates), bases, subject, marker_design)

    def split_follow_up(
        self, cohort: Cohort, start: Tensor, end: Tensor, occasions: Occasions | None, *grids: Tensor
    ) -> Intervals:
        """Split (start, end] at each possible discontinuity of a class, covariate or baseline, and at ``grids``."""
        assert self.clock is not None
        subject_times: list[TimePoints] = [] if occasions is None else [occasions]
        if occasions is None and self.encoder.terms.has_varying_hazard_terms:
            subject_times = [TimePoints(cohort.visits.subject, cohort.visits.time)]
        knots = start.new_tensor([knot for baseline in self.baselines for knot in baseline.knots[1:-1]])
        start, common_times = start.clamp(min=self.clock["origin"]), torch.cat([knots, *grids])
        intervals = split_intervals(start, end, subject_times, common_times)
        subject, time = find_breakpoints(
            self.encoder.model_columns, cohort, intervals.subject, intervals.low, intervals.high, self.has_association
        )
        if not len(subject):
            return intervals
        return split_intervals(start, end, [*subject_times, TimePoints(subject, time)], common_times)

    def build_quadrature(self, cohort: Cohort, intervals: Intervals, point_counts: Tensor | int) -> HazardQuadrature:
        """Return the quadrature with ``point_counts`` (interval,) points."""
        point_counts = torch.as_tensor(point_counts).expand(len(intervals.subject))
        point_interval = torch.repeat_interleave(point_counts)
        fraction, weight = _get_legendre_rules()[
            :, point_counts[point_interval], enumerate_within_groups(point_interval)
        ]
        low, length = intervals.low[point_interval], (intervals.high - intervals.low)[point_interval]
        # Quadratic spacing from time 0, where a Weibull hazard can be infinite.
        is_quadratic = (low == 0) & (point_counts[point_interval] > 1)
        time = low + length * torch.where(is_quadratic, fraction.square(), fraction)
        return HazardQuadrature(
            self.build_points(cohort, intervals.subject[point_interval], time.maximum(low.nextafter(low + 1))),
            point_interval,
            torch.where(is_quadratic, 2 * fraction * weight, weight).log(),
            self.build_cumulative_bases(intervals.low),
            self.build_cumulative_bases(intervals.high),
        )

    def _count_points(self, intervals: Intervals, is_switching: bool) -> Tensor | int:
        """Return point counts that grow with interval length. Under switching intervals are short: 1 can suffice."""
        has_smooth_terms = self.encoder.model_columns.has_smooth_hazard_terms
        if self.clock is None or not (self.has_association or has_smooth_terms):
            return 1
        root_length, is_at_zero = ((intervals.high - intervals.low) / self.clock["span"]).sqrt(), intervals.low == 0
        if has_smooth_terms:
            return (12 * root_length).ceil().long().clamp(3, MAX_POINTS_PER_INTERVAL - 4) + 4 * is_at_zero
        if is_switching:
            return (4 * root_length).ceil().long().clamp(1, MAX_POINTS_PER_INTERVAL) + is_at_zero
        return (10 * root_length).ceil().long().clamp(2, MAX_POINTS_PER_INTERVAL)

    def prepare(self, cohort: Cohort, events: Events, occasions: Occasions | None) -> FollowUp:
        """Return the follow-up (0, events.time] of the cohort's subjects."""
        exit_points, event_indicator = self.build_points(cohort, None, events.time), None
        if events.cause.any():
            event_indicator = (events.cause == torch.arange(1, len(self.baselines) + 1)[:, None]).double()
        if self.clock is None:
            return FollowUp(len(cohort), exit_points, event_indicator, self.build_cumulative_bases(events.time))
        intervals = self.split_follow_up(cohort, torch.zeros_like(events.time), events.time, occasions)
        quadrature = point_occasion = None
        if len(intervals.subject):
            quadrature = self.build_quadrature(cohort, intervals, self._count_points(intervals, occasions is not None))
            point_occasion = find_interval_occasions(intervals, occasions)[quadrature.point_interval]
        if occasions is None:
            return FollowUp(len(cohort), exit_points, event_indicator, None, quadrature, point_occasion)
        exit_occasion = occasions.find_latest(torch.arange(len(cohort)), events.time, inclusive=False)
        return FollowUp(len(occasions), exit_points, event_indicator, None, quadrature, point_occasion, exit_occasion)


def find_interval_occasions(intervals: Intervals, occasions: Occasions | None) -> Tensor:
    """Return the occasion (interval,) whose class holds in each interval."""
    if occasions is None:
        return intervals.subject
    return occasions.find_latest(intervals.subject, intervals.high, inclusive=False)


@cache
def _get_legendre_rules() -> Tensor:
    """Return the nodes and weights on (0, 1), as (2, point count of the rule, point)."""
    rules = np.zeros((2, MAX_POINTS_PER_INTERVAL + 2, MAX_POINTS_PER_INTERVAL + 1))
    for point_count in range(1, MAX_POINTS_PER_INTERVAL + 2):
        nodes, weights = np.polynomial.legendre.leggauss(point_count)
        rules[:, point_count, :point_count] = (nodes + 1) / 2, weights / 2
    return torch.from_numpy(rules)
