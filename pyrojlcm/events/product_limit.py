"""The Kaplan-Meier and Aalen-Johansen estimators, with weights and delayed entry."""

from typing import NamedTuple

import numpy as np

from pyrojlcm.data.ties import merge_ties, snap_to


def estimate_kaplan_meier(
    event_counts: np.ndarray, exit_counts: np.ndarray, entry_counts: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the product-limit estimate from a life table, whose counts may be weighted.

    A subject is at risk at the step at which it exits. For another tie convention, split a time into several steps.

    Parameters
    ----------
    event_counts, exit_counts : (step,)
        The events at each step, and all exits, including the events.
    entry_counts : (step,), optional
        The subjects who are first at risk at each step. By default all are at risk at the first.

    Returns
    -------
    survival : (1 + step,)
        1, then the survival probability after each step.
    at_risk : (step,)
    """
    if entry_counts is None:
        at_risk = np.cumsum(exit_counts[::-1])[::-1]
    else:
        # Rounding error in the cumulative sum must not leave fewer subjects at risk than exit.
        at_risk = np.maximum(np.cumsum(entry_counts - exit_counts) + exit_counts, exit_counts)
    survival = np.ones(len(at_risk) + 1)
    np.cumprod(1 - _compute_hazard(event_counts, at_risk), out=survival[1:])
    return survival, at_risk


def _compute_hazard(event_counts: np.ndarray, at_risk: np.ndarray) -> np.ndarray:
    """Return the discrete hazard (..., step), which is 0 for an empty risk set."""
    return event_counts / np.maximum(at_risk, np.finfo(float).tiny)


class CumulativeIncidence(NamedTuple):
    """Right-continuous step functions."""

    time: np.ndarray  # (step,)
    incidence: np.ndarray  # (cause, step)
    at_risk: np.ndarray  # (step,) the total weight at risk just before the step


class RiskSets:
    """Subjects' entries and exits after ``start``, sorted once for any number of weightings.

    A subject is at risk in (entry, time], and ``cause`` is 0 if it is censored. Only equal times are tied.
    """

    def __init__(self, entry: np.ndarray, time: np.ndarray, cause: np.ndarray, start: float, cause_count: int) -> None:
        self._start, self._cause_count, self._is_included = start, cause_count, time > start
        entry, time, cause = (column[self._is_included] for column in (entry, time, cause))
        self._times, exit_step = np.unique(time, return_inverse=True)
        self._exit_index = cause * len(self._times) + exit_step
        # A subject whose exit is tied with its entry is still at risk at that step.
        self._entry_step = np.minimum(np.searchsorted(self._times, entry, side="right"), exit_step)
        self._is_initial = entry <= start

    @classmethod
    def from_observed(
        cls, entry: np.ndarray, time: np.ndarray, cause: np.ndarray, start: float, cause_count: int
    ) -> RiskSets:
        """Build the risk sets of recorded data, in which times that differ by rounding error are tied."""
        entry, time = np.split(snap_to(merge_ties(np.r_[entry, time]), [start]), 2)
        return cls(entry, time, cause, start, cause_count)

    def estimate_incidence(self, weights: np.ndarray) -> CumulativeIncidence:
        """Return the Aalen-Johansen estimate among those event-free at ``start``, for ``weights`` (subject,)."""
        weights, step_count, status_count = weights[self._is_included], len(self._times), self._cause_count + 1
        exits = np.bincount(self._exit_index, weights, status_count * step_count).reshape(status_count, -1)
        entry_counts, event_counts = np.bincount(self._entry_step, weights, step_count), exits[1:].sum(0)
        survival, at_risk = estimate_kaplan_meier(event_counts, exits[0] + event_counts, entry_counts)
        incidence = np.zeros((self._cause_count, step_count + 1))
        np.cumsum(_compute_hazard(exits[1:], at_risk) * survival[:-1], axis=1, out=incidence[:, 1:])
        times, at_risk = np.append(self._start, self._times), np.append(weights[self._is_initial].sum(), at_risk)
        return CumulativeIncidence(times, incidence, at_risk)
