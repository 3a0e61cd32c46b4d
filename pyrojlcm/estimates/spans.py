"""The time range over which each class has data."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.common.threads import parallel_map
from pyrojlcm.data.rounding import round_interval
from pyrojlcm.data.ties import is_after
from pyrojlcm.submodel.params import ModelParams

MIN_EXPECTED_COUNT = 0.5  # expected observations that a class needs at or beyond a time


def describe_spans(likelihood: Likelihood, params: ModelParams) -> dict[str, Any]:
    """Return ``follow_up`` (first entry, last exit) and each class's ``spans`` at ``params``, as rounded aggregates.

    A class's spans are the first and last times of each of its ``markers``, and of its ``follow_up``.
    ``first_interval`` is the median time between a subject's first two visits.
    """
    cohort, events, unit_time = likelihood.cohort, likelihood.cohort.events, likelihood.get_units()[1]
    unit_posterior = likelihood.compute_class_posterior(params)[0]
    subject_posterior = unit_posterior if unit_time is None else likelihood.compute_subject_posterior(params)[0]

    def compute_class_spans(class_index: int) -> dict[str, Any]:
        if unit_time is None:
            markers = [
                _compute_span(rows.time, rows.time, subject_posterior[class_index, rows.subject])
                for rows in cohort.markers
            ]
        else:
            first, last = _compute_span(unit_time, unit_time, unit_posterior[class_index])
            markers = [
                [max(first, rows.time.min().item()), min(last, rows.time.max().item())] for rows in cohort.markers
            ]
        return {
            "markers": markers,
            "follow_up": events and _compute_span(events.entry, events.time, subject_posterior[class_index]),
        }

    spans = parallel_map(compute_class_spans, range(len(unit_posterior)))
    exact_spans = {"spans": spans, "follow_up": events and [events.entry.min().item(), events.time.max().item()]}
    first_interval = compute_first_interval(cohort.visits.subject.numpy(), cohort.visits.time.numpy())
    return round_spans(exact_spans) | {"first_interval": first_interval and float(f"{first_interval:.1e}")}


def compute_first_interval(subject: np.ndarray, times: np.ndarray) -> float | None:
    """Return the median time between a subject's first two distinct visit times, from rows sorted by both."""
    is_interval = (np.diff(subject) == 0) & is_after(times[1:], times[:-1])
    is_first = np.diff(subject[1:][is_interval], prepend=-1) > 0
    return float(np.median(np.diff(times)[is_interval][is_first])) if is_interval.any() else None


def round_spans(exact_spans: dict[str, Any]) -> dict[str, Any]:
    """Return ``spans`` and ``follow_up`` rounded outwards, since each exact limit is one subject's time."""
    follow_up = exact_spans["follow_up"]
    visit_limits = [time for span in exact_spans["spans"] for interval in span["markers"] for time in interval]
    visit_range_length = max(visit_limits, default=0.0) - min(visit_limits, default=0.0)

    def round_follow_up(interval: list[float] | None) -> list[float] | None:
        return interval and round_interval(interval, follow_up[1] - follow_up[0])

    spans = [
        {
            "markers": [round_interval(interval, visit_range_length) for interval in span["markers"]],
            "follow_up": round_follow_up(span["follow_up"]),
        }
        for span in exact_spans["spans"]
    ]
    return {"spans": spans, "follow_up": round_follow_up(follow_up)}


def _compute_span(starts: Tensor, ends: Tensor, weights: Tensor) -> list[float]:
    return [_find_earliest_time(starts, weights), -_find_earliest_time(-ends, weights)]


def _find_earliest_time(times: Tensor, weights: Tensor) -> float:
    """Return the first time at which the cumulative weight reaches ``MIN_EXPECTED_COUNT``, or half the total."""
    # The first row whose weight alone suffices is an upper bound, so only the rows before it need sorting.
    bound = times.where(weights >= MIN_EXPECTED_COUNT, times.max()).min()
    is_earlier = times < bound
    times, order = times[is_earlier].sort()
    index = torch.searchsorted(weights[is_earlier][order].cumsum(0), (weights.sum() / 2).clamp(max=MIN_EXPECTED_COUNT))
    return torch.cat([times, bound[None]])[index].item()
