"""Terms that are functions of time: their values between visits, and their breakpoints (jumps and kinks)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.columns import Column
from pyrojlcm.data.covariate_lookup import build_rows_at
from pyrojlcm.data.design import Design
from pyrojlcm.data.model_columns import ModelColumns
from pyrojlcm.data.ties import compute_tie_tolerance
from pyrojlcm.data.time_expressions import Branch, list_branches
from pyrojlcm.errors import DataError

MAX_BREAKPOINTS = 200  # of one term between two visits
_BISECTION_STEPS = 48
_PROBE_COUNT = 16  # subintervals in which a branch that may not be monotone is searched
_ENDPOINT_MARGIN = 1e-11  # of an interval's length: its end points belong to the neighboring branches too
_SAMPLE_FRACTIONS = (0.125, 0.375, 0.625, 0.875, 1.0)


def compute_hazard_time_terms(model: ModelColumns, cohort: Cohort, subject: Tensor, time: Tensor) -> Tensor:
    """Return the (row, term) values of ``model.hazard_time_terms`` at (row,) subject indices and times.

    A covariate that changes by visit has the value of the last visit strictly before the time.
    """
    names = list(dict.fromkeys(name for factor in model.hazard_time_factors for name in factor.columns))
    earlier_time = time - 2 * compute_tie_tolerance(time)  # build_rows_at includes tied visits
    rows = build_rows_at(cohort, names, subject, earlier_time, model, carry_forward=True)
    table = _Trajectories(model, rows.columns, rows.time).evaluate(slice(None), time.cpu().numpy())
    return torch.from_numpy(
        model.build_hazard_design(table, len(rows), rows.format_subjects, model.hazard_time_terms)
    ).to(time.device)


def sample_hazard_design(model: ModelColumns, cohort: Cohort) -> Tensor:
    """Return (row, term) values that the changing covariates of the hazard take in follow-up."""
    if not model.hazard_time_terms:
        return cohort.visits.hazard
    assert cohort.events is not None
    fractions = cohort.events.time.new_tensor(_SAMPLE_FRACTIONS)
    time = cohort.events.entry[:, None].lerp(cohort.events.time[:, None], fractions).flatten()
    subject = torch.arange(len(cohort)).repeat_interleave(len(fractions))
    design = cohort.hazard[subject]
    design[:, model.hazard_time_terms] = compute_hazard_time_terms(model, cohort, subject, time)
    return torch.cat([design, cohort.visits.hazard])  # the visits hold every value that is carried forward


def substitute_follow_up_hazard(model: ModelColumns, cohort: Cohort) -> Cohort:
    """Return a cohort for diagnostics: ``hazard`` is taken at exit, and ``visits.hazard`` is sampled in follow-up."""
    if not model.hazard_time_terms or cohort.events is None:
        return cohort
    at_exit, subject = cohort.hazard.clone(), torch.arange(len(cohort))
    at_exit[:, model.hazard_time_terms] = compute_hazard_time_terms(model, cohort, subject, cohort.events.time)
    return replace(cohort, hazard=at_exit, visits=replace(cohort.visits, hazard=sample_hazard_design(model, cohort)))


def find_breakpoints(
    model: ModelColumns, cohort: Cohort, subject: Tensor, low: Tensor, high: Tensor, with_marker: bool
) -> tuple[Tensor, Tensor]:
    """Return the subjects and times at which a term of the hazard, or of the first marker, has a jump or a kink.

    No covariate may change by visit inside the (interval,) bounds ``low`` and ``high``.
    """
    designs: list[tuple[Design, list]] = [(model.hazard_design, model.hazard_time_factors)]
    if with_marker:
        designs += [(design, list(design.factors.values())) for design in model.markers[0]]
    branches = [
        (factor, branch)
        for design, factors in designs
        for factor in factors
        for branch in list_branches(factor, model.clock_slopes.keys(), design.state["transforms"])
    ]
    if not branches or not len(subject):
        return subject[:0], low[:0]
    names = list(dict.fromkeys(name for factor, _ in branches for name in factor.columns))
    rows = build_rows_at(cohort, names, subject, (low + high) / 2, model, carry_forward=True)
    trajectories = _Trajectories(model, rows.columns, rows.time)
    intervals = _Intervals(np.arange(len(rows)), low.cpu().numpy(), high.cpu().numpy())
    for factor, branch in branches:
        intervals = intervals.split_at(*_find_changes(branch, trajectories, intervals, factor.label))
    return subject[torch.from_numpy(intervals.row)], torch.from_numpy(intervals.low).to(low.device)


@dataclass(frozen=True)
class _Trajectories:
    """Columns known at one time per row, of which those that are linear in time can be moved to another."""

    model: ModelColumns
    columns: Mapping[str, Column]
    time: np.ndarray

    def evaluate(self, row: np.ndarray | slice, time: np.ndarray) -> dict[str, Column]:
        table = {name: column[row] for name, column in self.columns.items()}
        for name in table.keys() & self.model.clock_slopes.keys():
            table[name] = table[name] + self.model.clock_slopes[name] * (time - self.time[row])
        return table | {self.model.specification.time: time}


@dataclass(frozen=True)
class _Intervals:
    row: np.ndarray  # index in the trajectories
    low: np.ndarray
    high: np.ndarray

    def split_at(self, row: np.ndarray, time: np.ndarray) -> _Intervals:
        rows, lows, highs = np.r_[self.row, row], np.r_[self.low, time], np.r_[self.high, time]
        by_low, by_high = np.lexsort((lows, rows)), np.lexsort((highs, rows))
        return _Intervals(rows[by_low], lows[by_low], highs[by_high])


def _find_changes(
    branch: Branch, trajectories: _Trajectories, intervals: _Intervals, label: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and times at which a branch changes, by bisection for the first change, then the next."""

    def evaluate_branch(row: np.ndarray, time: np.ndarray) -> np.ndarray:
        return branch.evaluate(trajectories.evaluate(row, time))

    probe_count = 1 if branch.is_monotone else _PROBE_COUNT
    fractions = np.linspace(_ENDPOINT_MARGIN, 1 - _ENDPOINT_MARGIN, probe_count + 1)
    edges = intervals.low[:, None] + (intervals.high - intervals.low)[:, None] * fractions
    row, low, high = intervals.row.repeat(probe_count), edges[:, :-1].ravel(), edges[:, 1:].ravel()
    found_rows, found_times = [row[:0]], [low[:0]]
    for _ in range(MAX_BREAKPOINTS):
        initial = evaluate_branch(row, low)
        if not (has_change := initial != evaluate_branch(row, high)).any():
            return np.concatenate(found_rows), np.concatenate(found_times)
        row, low, high, initial = (values[has_change] for values in (row, low, high, initial))
        upper = high
        for _ in range(_BISECTION_STEPS):
            middle = (low + upper) / 2
            is_before = evaluate_branch(row, middle) == initial
            low, upper = np.where(is_before, middle, low), np.where(is_before, upper, middle)
        found_rows.append(row)
        found_times.append(low := upper)
    raise DataError(
        f"The term {label!r} changes more than {MAX_BREAKPOINTS} times between two visits, which is the limit. "
        "Write it as a smooth function of time."
    )
