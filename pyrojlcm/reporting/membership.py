"""Plots of class membership: the gate's curves, the subjects' class probabilities and the covariate profiles."""

from typing import Any

import numpy as np
from matplotlib.patches import StepPatch

from pyrojlcm.prediction.gate_curves import partial_dependence
from pyrojlcm.prediction.membership_intervals import class_intervals
from pyrojlcm.prediction.profiles import class_profiles
from pyrojlcm.reporting import style
from pyrojlcm.reporting.plot_context import PlotContext
from pyrojlcm.reporting.style import AxesResult, AxesTarget

MAX_INTERVAL_COUNT = 300  # subjects in the plot of intervals


def gate(context: PlotContext, column: str | None = None, *, level: float = 0.95, ax: AxesTarget = None) -> AxesResult:
    """Plot each class's share against the gate's inputs, one panel for each, averaging over the others.

    Parameters
    ----------
    column : str, optional
        By default, all inputs.
    """
    table = partial_dependence(context.record, column, level=level)
    inputs = table.groupby("column", sort=False)
    axes = style.prepare_axes(ax, len(inputs))
    for panel, (name, curves) in zip(axes, inputs, strict=True):
        levels = context.encoder.get_column_summary(name)["levels"]
        for class_number, class_rows in curves.groupby("class"):
            if levels:
                x = np.arange(len(levels)) + style.compute_dodge_offset(class_number - 1, len(context.classes))
                style.draw_error_bars(panel, x, class_rows, "share", style.get_class_color(class_number))
            else:
                style.draw_band(
                    panel, class_rows["value"].astype(float), class_rows, "share", style.get_class_color(class_number)
                )
        if levels:
            style.set_category_ticks(panel, levels)
        panel.set_ylim(-0.02, 1.02)
        style.set_labels(panel, name, "Class share")
    return style.finalize_axes(axes, context.class_legend, ax)


def classification(context: PlotContext, *, ax: AxesTarget = None) -> AxesResult:
    """Plot the fitted class probabilities as stacked bars, sorted by the class assigned and by its probability."""
    posterior = context.posterior
    order = np.lexsort((-posterior.max(0), posterior.argmax(0)))
    edges = np.linspace(0, len(order), min(len(order), 600) + 1)
    probabilities = posterior[:, order[((edges[1:] + edges[:-1]) / 2).astype(int)]]
    # The assigned class goes at the bottom, so that its probability can be read off the axis.
    is_assigned = np.arange(len(probabilities))[:, None] == probabilities.argmax(0)
    top = np.where(is_assigned, 0, np.cumsum(probabilities * ~is_assigned, 0)) + probabilities.max(0)
    [axes] = style.prepare_axes(ax)
    for class_number, upper, lower in zip(context.classes, top, top - probabilities, strict=True):
        # Axes.stairs would update the data limits, in a Python loop over every segment.
        axes.add_artist(StepPatch(upper, edges, baseline=lower, color=style.get_class_color(class_number), linewidth=0))
    axes.set(xlim=(0, len(order)), ylim=(0, 1))
    style.set_labels(axes, f"{context.unit_label}, by assigned class", "Class probability")
    return style.finalize_axes([axes], context.class_legend, ax)


def membership(
    context: PlotContext,
    newdata: Any = None,
    given: str | None = None,
    landmark: float | None = None,
    *,
    level: float = 0.95,
    allow_implausible: bool = False,
    ax: AxesTarget = None,
) -> AxesResult:
    """Plot each subject's probability of its most probable class, with an interval for parameter uncertainty.

    The arguments are those of ``Fit.class_intervals``. At most 300 subjects are shown, taken at random.
    """
    record = context.record if newdata is not None else context.subsample_subjects(MAX_INTERVAL_COUNT).record
    table = class_intervals(record, newdata, given, landmark, level, allow_implausible=allow_implausible)
    G = len(context.classes)
    unit_indices = style.subsample_indices(len(table) // G, MAX_INTERVAL_COUNT)
    assigned = table.iloc[unit_indices * G + table["mean"].to_numpy().reshape(-1, G)[unit_indices].argmax(1)]
    assigned = assigned.sort_values(["class", "mean"], ascending=[True, False], ignore_index=True)
    [axes] = style.prepare_axes(ax)
    for class_number, class_rows in assigned.groupby("class"):
        axes.vlines(
            class_rows.index + 1,
            class_rows["lower"],
            class_rows["upper"],
            color=style.get_class_color(class_number),
            alpha=0.4,
            linewidth=1,
        )
        axes.plot(
            class_rows.index + 1,
            class_rows["mean"].to_numpy(),
            color=style.get_class_color(class_number),
            **style.SMALL_POINT_STYLE,
        )
    axes.set(xticks=[], ylim=(-0.02, 1.02))
    style.set_labels(axes, f"{context.unit_label}, by assigned class", "Probability of the assigned class")
    return style.finalize_axes([axes], context.class_legend, ax)


def profiles(context: PlotContext, *, level: float = 0.95, ax: AxesTarget = None) -> AxesResult:
    """Plot the classes' covariate profiles, one panel for each covariate.

    A continuous one shows its mean, with an interval and a pale bar of one SD each way; a discrete one, its shares.
    """
    table, terms = class_profiles(context.record, level=level), context.encoder.terms
    rows = {key: class_rows.set_index("covariate") for key, class_rows in table.groupby(["statistic", "class"])}
    axes = style.prepare_axes(ax, len(terms.profile_continuous) + len(terms.profile_levels))
    for panel, name in zip(axes, terms.profile_continuous, strict=False):
        for class_number in context.classes:
            mean, sd = rows["mean", class_number].loc[[name]], rows["sd", class_number].loc[name, "estimate"]
            low, high = mean["estimate"] - sd, mean["estimate"] + sd
            panel.vlines(
                [class_number - 1], low, high, color=style.get_class_color(class_number), alpha=0.2, linewidth=10
            )
            style.draw_error_bars(panel, [class_number - 1], mean, "estimate", style.get_class_color(class_number))
        style.set_category_ticks(panel, context.classes)
        style.set_labels(panel, "Class", name)
    for panel, (name, levels) in zip(axes[len(terms.profile_continuous) :], terms.profile_levels, strict=True):
        plotted_levels = levels[1:] if len(levels) == 2 else levels
        for class_number in context.classes:
            class_rows = rows["proportion", class_number].loc[[f"{name}={level}" for level in plotted_levels]]
            x = np.arange(len(plotted_levels)) + style.compute_dodge_offset(class_number - 1, len(context.classes))
            style.draw_error_bars(panel, x, class_rows, "estimate", style.get_class_color(class_number))
        style.set_category_ticks(panel, plotted_levels)
        panel.set_ylim(-0.02, 1.02)
        style.set_labels(panel, name, "Proportion")
    sd_legend = [style.build_legend_entry("Mean ± SD", linewidth=6, alpha=0.2)] * bool(terms.profile_continuous)
    return style.finalize_axes(axes, context.class_legend + sd_legend, ax)
