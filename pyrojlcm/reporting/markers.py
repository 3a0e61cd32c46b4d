"""Plots of the markers: each class's trajectory, and goodness of fit."""

from collections.abc import Mapping
from itertools import batched
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from pyrojlcm.prediction.class_curves import class_trajectories, list_trajectory_times
from pyrojlcm.reporting import style
from pyrojlcm.reporting.nonparametric import compute_binned_means
from pyrojlcm.reporting.plot_context import PlotContext
from pyrojlcm.reporting.style import AxesResult, AxesTarget

TIME_COUNT = 120
MAX_QUANTILE_COUNT = 400  # points in a quantile plot


def trajectories(
    context: PlotContext,
    marker: str | None = None,
    *,
    covariates: Mapping[str, Any] | None = None,
    observed: bool = True,
    extrapolate: bool = False,
    level: float = 0.95,
    allow_implausible: bool = False,
    ax: AxesTarget = None,
) -> AxesResult:
    """Plot each class's mean trajectory with its band, over the measurements; one panel for each marker.

    Parameters
    ----------
    marker : str, optional
        By default, all markers.
    covariates : dict, optional
        Values by column. The others take their mean or most frequent level.
    observed : bool
        Whether to show the measurements, in the colour of their most probable class, if the fit has its rows.
    extrapolate : bool
        Whether to continue a class's curve, dotted, beyond the time range of its measurements.
    allow_implausible : bool
        As in ``predict_risk``, for ``covariates``.
    """
    names, observed = style.select_names("marker", marker, context.markers), observed and context.has_data
    times = list_trajectory_times(context.record, covariates, TIME_COUNT)
    table = class_trajectories(context.record, times, covariates, level=level, allow_implausible=allow_implausible)
    axes = style.prepare_axes(ax, len(names), max_columns=2)
    for panel, name in zip(axes, names, strict=True):
        if observed:
            marker_index = context.markers.index(name)
            rows = context.scatter_subsample.record.fitted.cohort.markers[marker_index]
            style.draw_scatter(
                panel,
                rows.time.numpy(),
                rows.value.numpy(),
                context.scatter_subsample.get_row_posterior(marker_index).argmax(0) + 1,
            )
        for class_number, curve in table[table["marker"] == name].groupby("class"):
            observed_range = curve[curve["observed"]]
            style.draw_band(panel, observed_range["time"], observed_range, "mean", style.get_class_color(class_number))
            if extrapolate:
                panel.plot(
                    curve["time"].to_numpy(),
                    curve["mean"].to_numpy(),
                    color=style.get_class_color(class_number),
                    linestyle=":",
                )
        style.set_labels(panel, context.encoder.time, name)
    legend_entries = [style.build_legend_entry("Observed", style.GRAY, **style.POINT_STYLE)] * observed
    legend_entries += [style.build_legend_entry("Beyond the class's data", linestyle=":")] * extrapolate
    return style.finalize_axes(axes, context.class_legend + legend_entries, ax)


def observed_predicted(context: PlotContext, marker: str | None = None, *, ax: AxesTarget = None) -> AxesResult:
    """Plot measurements against their subject-specific predictions, and the classes' means of both over time.

    There are two panels for each marker. The means weight each measurement by the probability of the class.
    """
    names = style.select_names("marker", marker, context.markers)
    tables = [context.get_marker_residuals(name) for name in names]
    axes = style.prepare_axes(ax, 2 * len(names), max_columns=2)
    for name, (table, is_plotted), scatter_axes, mean_axes in zip(names, tables, axes[::2], axes[1::2], strict=True):
        time, observed, predicted = table[["time", "observed", "fitted_subject"]].to_numpy().T
        posterior = context.get_row_posterior(context.markers.index(name))
        classes = posterior[:, is_plotted].argmax(0) + 1
        style.draw_scatter(scatter_axes, predicted[is_plotted], observed[is_plotted], classes)
        scatter_axes.axline((predicted.mean(),) * 2, slope=1, color=style.DARK_GRAY, linewidth=0.8)
        style.set_labels(scatter_axes, f"Predicted {name}", f"Observed {name}")
        for class_number, weights in enumerate(posterior, 1):
            mean_time, mean_observed, mean_predicted = compute_binned_means(time, [observed, predicted], weights)
            color = style.get_class_color(class_number)
            mean_axes.plot(mean_time, mean_predicted, color=color)
            mean_axes.plot(mean_time, mean_observed, color=color, **style.POINT_STYLE)
        style.set_labels(mean_axes, context.encoder.time, f"Mean {name}")
    legend_entries = [style.build_legend_entry("Observed", **style.POINT_STYLE), style.build_legend_entry("Predicted")]
    return style.finalize_axes(axes, context.class_legend + legend_entries, ax)


def residuals(context: PlotContext, marker: str | None = None, *, ax: AxesTarget = None) -> AxesResult:
    """Plot the subject-specific residuals against the predictions, time and normal quantiles, for each marker."""
    names = style.select_names("marker", marker, context.markers)
    tables = [context.get_marker_residuals(name) for name in names]
    axes = style.prepare_axes(ax, 3 * len(names))
    for name, (table, is_plotted), panels in zip(names, tables, batched(axes, 3, strict=True), strict=True):
        classes = context.get_row_posterior(context.markers.index(name))[:, is_plotted].argmax(0) + 1
        residual = table["residual_subject"].to_numpy()
        x_labels = {"fitted_subject": f"Predicted {name}", "time": context.encoder.time}
        for panel, (column, x_label) in zip(panels[:2], x_labels.items(), strict=True):
            x = table[column].to_numpy()
            style.draw_scatter(panel, x[is_plotted], residual[is_plotted], classes)
            panel.axhline(0, color=style.GRAY, linewidth=0.8)
            panel.plot(*compute_binned_means(x, [residual], np.ones(len(x))), color=style.DARK_GRAY, linewidth=1.5)
            style.set_labels(panel, x_label, "Residual")
        _draw_normal_quantiles(panels[2], residual)
    legend_entries = [*context.class_legend, style.build_legend_entry("Mean residual", linewidth=1.5)]
    return style.finalize_axes(axes, legend_entries, ax)


def _draw_normal_quantiles(ax: Axes, residual: np.ndarray) -> None:
    scores = ndtri((np.arange(len(residual)) + 0.5) / len(residual))
    # Evenly spaced normal scores keep every point in the tails, and subsample the centre.
    indices = np.unique(np.searchsorted(scores, np.linspace(scores[0], scores[-1], MAX_QUANTILE_COUNT)))
    ax.plot(scores[indices], np.sort(residual)[indices], color=style.DARK_GRAY, **style.SMALL_POINT_STYLE)
    ax.axline((0, residual.mean()), slope=residual.std(), color=style.GRAY, linewidth=0.8, zorder=1)
    style.set_labels(ax, "Normal quantile", "Residual")
