"""Checks that the events of one cause identify each class's hazard, covariate effects and a Weibull shape."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.common.messages import format_count, format_values
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.random_effects.identifiability import find_columns_without_events
from pyrojlcm.submodel.base import Flag

MIN_EVENTS_OFF_MODE = 5.0  # expected events that a concentrated class needs, excluding those at its modal time
MIN_EVENTS = {"specific": 4.0, "proportional": 1.0, "common": 0.0}  # expected in a class, by class_hazards
SIMPLER_CLASS_HAZARDS = {"specific": "'proportional' or 'common'", "proportional": "'common'"}
# Ratios of consecutive event times that mark the earlier ones as a recoded zero: if they are tied, and otherwise.
TIED_TIME_RATIO, SINGLE_TIME_RATIO = 20.0, 1e4
MAX_LEVELS = 50  # of a column that is searched for levels without events


def detect_spikes(times: Tensor, has_event: Tensor, posterior: Tensor, is_steep: Tensor) -> Tensor:
    """Return (batch,) whether a class of ``posterior`` (batch, class, subject) is concentrated on one event time.

    With a prior, such a Weibull need not be ``is_steep`` (batch, class), if that time is far from all others.
    """
    distinct, index = times[has_event].unique(return_inverse=True)
    expected = posterior.new_zeros(*posterior.shape[:2], len(distinct)).index_add(2, index, posterior[..., has_event])
    total, modal_count, class_size = expected.sum(2), expected.amax(2), posterior.sum(2)
    is_point_mass = (modal_count > 1.5) & (modal_count > 0.8 * class_size)
    return ((is_steep | is_point_mass) & (total > 0.5) & (total - modal_count < MIN_EVENTS_OFF_MODE)).any(1)


def flag_small_event_counts(expected: Tensor, class_hazards: str, terms: str, cause_label: str) -> list[Flag]:
    """Flag the classes whose ``expected`` events (class,) are too few for a class-specific hazard."""
    flags = []
    for index, count in enumerate(expected.tolist()):
        if count < MIN_EVENTS[class_hazards] and len(expected) > 1:
            message = (
                f"Class {index + 1} has {count:.1f} expected events{cause_label}, too few to estimate its hazard "
                f"({terms}). Try fewer classes, or class_hazards={SIMPLER_CLASS_HAZARDS[class_hazards]}."
            )
            flags.append(Flag("no events" if count < 1 else "few events", message))
    return flags


def flag_near_zero_times(times: Tensor, cause_label: str) -> list[Flag]:
    """Flag event ``times`` (event,) that are orders of magnitude before the rest, which dominate a Weibull's shape."""
    distinct, counts = times.unique(return_counts=True)
    threshold = torch.where(counts[:-1] > 1, TIED_TIME_RATIO, SINGLE_TIME_RATIO)
    gaps = (distinct[1:] > threshold * distinct[:-1]).nonzero()[:, 0]
    if not len(gaps):
        return []
    last = int(gaps[-1])
    message = (
        f"{format_count(int(counts[: last + 1].sum()), 'event')}{cause_label} at time {distinct[last]:.1g} or "
        f"earlier, with none until {distinct[last + 1]:.1g}, can determine a Weibull shape or form a class. If "
        "that time stands for 0, use half the unit in which times are recorded, or hazard='piecewise', which does not "
        "depend on it."
    )
    return [Flag("near-zero event times", message)]


def flag_levels_without_events(
    cohort: Cohort, has_event: Tensor, names: Sequence[str], columns: list[int], is_varying: bool, cause_label: str
) -> list[Flag]:
    """Flag the hazard's ``columns`` whose coefficient no event determines; ``names`` are those of all columns."""
    at_risk = cohort.visits.hazard if is_varying else cohort.hazard
    indices = find_columns_without_events(at_risk[:, columns], cohort.hazard[has_event][:, columns])
    if not indices:
        return []
    terms = [names[columns[index]] for index in indices]
    levels = [] if is_varying else _list_levels_without_events(cohort.baseline, has_event, terms)
    message = (
        f"No event{cause_label} occurred {f'with {" or ".join(levels)}' if levels else 'at some covariate values'}, so "
        f"the data do not determine the hazard ratio of {format_values(terms)}: its estimate and interval are "
        "arbitrary. Merge that level with another, or remove the term."
    )
    return [Flag("level without events", message)]


def flag_class_levels_without_events(
    design: Tensor, names: Sequence[str], has_event: Tensor, posterior: Tensor, cause_label: str
) -> list[Flag]:
    """Flag each two-valued column of ``design`` (subject, column) at one of whose values a class has no event."""
    flags = []
    for name, column in zip(names, design.T, strict=True):
        is_level = torch.stack([column == column.min(), column == column.max()], 1)
        if not is_level.any(1).all():
            continue
        expected = posterior[:, has_event] @ is_level[has_event].to(posterior)
        # A class or a level without any event is flagged separately.
        is_flagged = (expected < 0.5) & (expected.sum(1, keepdim=True) >= 1) & (expected.sum(0) > 0)
        for index, level in is_flagged.nonzero().tolist():
            message = (
                f"Class {index + 1} has {expected[index, level]:.1f} expected events{cause_label} with {name!r} = "
                f"{(column.min(), column.max())[level]:g}, so the data do not determine that class's hazard ratio. "
                "Take the term out of mixture(), or use fewer classes."
            )
            flags.append(Flag("level without events", message))
    return flags


def _list_levels_without_events(table: pd.DataFrame, has_event: Tensor, terms: list[str]) -> list[str]:
    levels = []
    for name, column in table.items():
        if any(str(name) in term for term in terms) and column.nunique() <= min(MAX_LEVELS, int(has_event.sum()) + 1):
            absent = set(column.dropna().unique().tolist()) - set(column[has_event.numpy()].unique().tolist())
            levels += [f"{name!r} = {format_values([level])}" for level in sorted(absent)]
    return levels[:5]
