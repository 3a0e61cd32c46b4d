"""Each class's survival or cumulative incidence, against the weighted nonparametric curve."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.uncertainty import estimate_with_interval, split_subject_indices
from pyrojlcm.events.parameters import get_events
from pyrojlcm.events.product_limit import CumulativeIncidence, RiskSets
from pyrojlcm.prediction.class_curves import class_survival
from pyrojlcm.prediction.landmarks import censor_at_landmark, compute_risks, get_follow_up_range, validate_time
from pyrojlcm.reporting import style
from pyrojlcm.reporting.nonparametric import compute_weighted_quantiles
from pyrojlcm.reporting.plot_context import PlotContext
from pyrojlcm.reporting.style import AxesResult, AxesTarget
from pyrojlcm.submodel.params import ModelParams

TIME_COUNT, DRAW_COUNT = 48, 200
MAX_STEP_COUNT = 600  # drawn of a nonparametric curve
CANDIDATE_COUNT = 200  # subjects sampled from each class
REPRESENTATIVE_COUNT = 10  # candidates at evenly spaced quantiles of risk, from whom the interval is computed
MIN_AT_RISK = 2.0  # weight at risk below which a nonparametric curve ends
MIN_ENTERED = 5.0  # weight of each class that has entered by the default given_time


class RiskIntervals(NamedTuple):
    """Each unit's interval at risk: a subject's follow-up or, under switching, the part between two visits."""

    entry: np.ndarray
    time: np.ndarray
    cause: np.ndarray


def survival(
    context: PlotContext,
    cause: str | None = None,
    *,
    given_time: float | None = None,
    covariates: Mapping[str, Any] | None = None,
    level: float = 0.95,
    allow_implausible: bool = False,
    ax: AxesTarget = None,
) -> AxesResult:
    """Plot each class's survival or, with competing causes, its cumulative incidence: one panel for each cause.

    The model's curve, averaged over the covariates of the class's members, is compared with the Kaplan-Meier or
    Aalen-Johansen curve that weights each subject by its probability of the class. Both end with the class's follow-up.

    Parameters
    ----------
    cause : str, optional
        By default, all causes.
    given_time : float, optional
        The curves are for those who are event-free then. By default 0 or, with delayed entry, the time by which five
        members of each class have entered.
    covariates : dict, optional
        Plot only the model's curve, at these values and the other covariates' mean or most frequent level. This is the
        default for a fit without its rows.
    allow_implausible : bool
        As in ``predict_risk``, for ``covariates``.
    """
    names, has_competing_risks = style.select_names("cause", cause, context.causes), len(context.causes) > 1
    shows_observed = context.has_data and covariates is None
    start, end = _get_time_range(context, given_time)
    times = np.linspace(start, end, TIME_COUNT)
    if shows_observed:
        curves = estimate_class_incidence(context, times, level)
    else:
        curves = _estimate_reference_incidence(
            context, times, covariates, level=level, allow_implausible=allow_implausible
        )
    nonparametric_curves = estimate_nonparametric_curves(context, start) if shows_observed else []
    axes = style.prepare_axes(ax, len(names))
    for panel, name in zip(axes, names, strict=True):
        cause_index = context.causes.index(name)
        for class_number, span in enumerate(context.record.facts["classification"]["spans"], 1):
            last_exit = span["follow_up"][1]
            is_observed = times < last_exit + times[1] - start
            limits = (
                curves[:, class_number - 1, cause_index, is_observed]
                if has_competing_risks
                else 1 - curves[[0, 2, 1], class_number - 1, cause_index][:, is_observed]
            )
            table = dict(zip(("curve", "lower", "upper"), limits, strict=True))
            style.draw_band(panel, times[is_observed], table, "curve", style.get_class_color(class_number))
            if nonparametric_curves:
                _draw_steps(
                    panel,
                    nonparametric_curves[class_number - 1],
                    cause_index,
                    has_competing_risks,
                    last_exit,
                    style.get_class_color(class_number),
                )
        panel.set(xlim=(start, end), ylim=(-0.02, 1.02))
        y_label = f"Cumulative incidence of {name}" if has_competing_risks else "Probability of being event-free"
        style.set_labels(panel, context.format_event_axis_label(start), y_label)
    estimator = "Aalen-Johansen" if has_competing_risks else "Kaplan-Meier"
    legend_entries = [
        style.build_legend_entry("Model"),
        style.build_legend_entry(f"Weighted {estimator}", linewidth=0.9),
    ] * shows_observed
    return style.finalize_axes(axes, context.class_legend + legend_entries, ax)


def split_risk_intervals(context: PlotContext) -> RiskIntervals:
    """Return each unit's interval at risk and its exit cause. The interval is empty for a visit after the exit."""
    subject, visit_time = context.record.fitted.get_units()
    events = get_events(context.record.fitted.cohort)
    entry, time, cause = (column[subject].numpy() for column in (events.entry, events.time, events.cause))
    if visit_time is None:
        return RiskIntervals(entry, time, cause)
    has_next_visit = np.diff(subject.numpy()) == 0
    start = np.where(np.r_[False, has_next_visit], visit_time.numpy().clip(entry, time), entry)
    end = np.where(np.r_[has_next_visit, False], np.roll(start, -1), time)
    return RiskIntervals(start, end, cause * (end == time))


def estimate_nonparametric_curves(context: PlotContext, start: float) -> list[CumulativeIncidence]:
    """Return each class's weighted Aalen-Johansen curves from ``start``."""
    entry, time, cause = split_risk_intervals(context)
    is_at_risk = time > entry
    risk_sets = RiskSets.from_observed(
        entry[is_at_risk], time[is_at_risk], cause[is_at_risk], start, len(context.causes)
    )
    return [risk_sets.estimate_incidence(weights[is_at_risk]) for weights in context.posterior]


def estimate_class_incidence(context: PlotContext, times: np.ndarray, level: float) -> np.ndarray:
    """Return the incidence from ``times[0]`` and its limits (3, class, cause, time), averaged over each class."""
    record, start, grid = context.record, float(times[0]), torch.from_numpy(times)
    if not (context.encoder.terms.hazard or record.model.options.association):
        return _estimate_reference_incidence(context, times, None, level=level)
    likelihood = record.bind(_select_representatives(context, start, grid[len(grid) // 2 :][:1]))

    def compute_incidence(params: ModelParams) -> Tensor:
        return (
            compute_risks(likelihood, params, start, grid)
            .unflatten(3, (-1, REPRESENTATIVE_COUNT))
            .mean(4)
            .movedim(3, 1)
        )

    element_count = likelihood.elements_per_evaluation * len(context.causes) * len(grid)
    # The representatives' sampling error is nearly the same at every draw, so one pass over the cohort removes it.
    with torch.no_grad():
        correction = _average_over_cohort(context, start, grid) - compute_incidence(record.estimate)[0]
    return (
        (
            estimate_with_interval(record, compute_incidence, element_count, record.sample_points(DRAW_COUNT), level)
            + correction
        )
        .clamp(0, 1)
        .numpy()
    )


def _average_over_cohort(context: PlotContext, start: float, grid: Tensor) -> Tensor:
    """Return the incidence (class, cause, time) at the estimate, weighting subjects by their class probabilities."""
    record, cohort, G = context.record, context.record.fitted.cohort, len(context.classes)
    weights = grid.new_zeros(G, len(cohort)).index_add(
        1, record.fitted.get_units()[0], torch.from_numpy(context.posterior)
    )
    weights = (weights + 1e-300) / (weights + 1e-300).sum(1, keepdim=True)
    total = grid.new_zeros(G, len(context.causes), len(grid))
    for indices in split_subject_indices(len(cohort), total.numel()):
        baseline = censor_at_landmark(cohort.take(indices).truncate_at(-np.inf), start)
        for class_index in range(G):
            class_likelihood = record.bind(replace(baseline, known_class=torch.full_like(indices, class_index + 1)))
            total[class_index] += (
                compute_risks(class_likelihood, record.estimate, start, grid)[0] @ weights[class_index, indices]
            )
    return total


@torch.no_grad()
def _select_representatives(context: PlotContext, start: float, midpoint_time: Tensor) -> Cohort:
    """Return ``REPRESENTATIVE_COUNT`` subjects for each class in turn, with that known class and covariates only."""
    record, G = context.record, len(context.classes)
    subject = record.fitted.get_units()[0].numpy()
    candidate_indices = [
        compute_weighted_quantiles(subject, weight, _list_midpoint_probabilities(CANDIDATE_COUNT))
        for weight in context.posterior
    ]
    cohort = record.fitted.cohort.take(torch.from_numpy(np.concatenate(candidate_indices))).truncate_at(-np.inf)
    cohort = censor_at_landmark(
        replace(cohort, known_class=torch.arange(1, G + 1).repeat_interleave(CANDIDATE_COUNT)), start
    )
    risk = (
        compute_risks(record.bind(cohort), record.estimate, start, midpoint_time)[0]
        .sum((0, 1))
        .view(G, CANDIDATE_COUNT)
    )
    ranks = risk.argsort(dim=1, stable=True)[
        :, (_list_midpoint_probabilities(REPRESENTATIVE_COUNT) * CANDIDATE_COUNT).astype(int)
    ]
    return cohort.take((ranks + CANDIDATE_COUNT * torch.arange(G)[:, None]).flatten())


def _list_midpoint_probabilities(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def _estimate_reference_incidence(
    context: PlotContext, times: np.ndarray, covariates: Mapping[str, Any] | None, **options: Any
) -> np.ndarray:
    table = class_survival(context.record, times, covariates, times[0], draws=DRAW_COUNT, **options)
    columns = table[["incidence", "incidence_lower", "incidence_upper"]].to_numpy().T
    return columns.reshape(3, len(context.classes), len(times), -1).swapaxes(2, 3)


def _get_time_range(context: PlotContext, given_time: float | None) -> tuple[float, float]:
    start, end = get_follow_up_range(context.record)
    if given_time is not None:
        start = validate_time("given_time", given_time, 0)
    elif context.has_data and context.record.facts["data"]["delayed_entry"]:
        # Earlier risk sets are so small that one event would lower the entire nonparametric curve.
        entry = split_risk_intervals(context).entry
        entry_quantile = max(
            compute_weighted_quantiles(entry, weights, [MIN_ENTERED / max(weights.sum(), 4 * MIN_ENTERED)])
            for weights in context.posterior
        )
        start = max(start, float(f"{entry_quantile[0]:.3g}"))
    if start >= end:
        raise DataError(f"given_time={start:g} is not before the end of the follow-up, {end:g}. Use an earlier time.")
    return start, end


def _draw_steps(
    ax: Axes, steps: CumulativeIncidence, cause_index: int, has_competing_risks: bool, last_exit: float, color: str
) -> None:
    end = steps.time[(steps.time <= last_exit) & (steps.at_risk >= MIN_AT_RISK)].max(initial=steps.time[0])
    indices = np.unique(np.searchsorted(steps.time, np.linspace(steps.time[0], end, MAX_STEP_COUNT)))
    curve = steps.incidence[cause_index, indices]
    ax.step(steps.time[indices], curve if has_competing_risks else 1 - curve, where="post", color=color, linewidth=0.9)
