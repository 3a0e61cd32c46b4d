"""Plots of the predictive checks: observed statistics against the intervals of their replicates."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from pyrojlcm.diagnostics.predictive_checks import PredictiveChecks
from pyrojlcm.errors import DataError
from pyrojlcm.reporting import style
from pyrojlcm.reporting.plot_context import PlotContext
from pyrojlcm.reporting.style import AxesResult, AxesTarget


def ppc(
    context: PlotContext, checks: PredictiveChecks | None = None, *, by_class: bool = False, ax: AxesTarget = None
) -> AxesResult:
    """Plot each marker's quantiles over time, and the Kaplan-Meier curve, against those of replicated cohorts.

    Parameters
    ----------
    checks : PredictiveChecks, optional
        From ``Fit.ppc``. By default they are computed.
    by_class : bool
        Whether to draw a row of panels for each class.
    """
    checks = context.predictive_checks if checks is None else checks
    if not isinstance(checks, PredictiveChecks):
        raise DataError(f"checks must be the result of ppc(), not {type(checks).__name__}.")
    by_class = by_class and len(context.classes) > 1
    outcomes = [
        (marker_rows, context.encoder.time, f"{name} (centiles {_format_percentiles(marker_rows)})")
        for name, marker_rows in checks.markers.groupby("marker", sort=False)
    ]
    if len(checks.survival):
        time_label = context.format_event_axis_label(float(f"{checks.survival['time'].min():.3g}"))
        outcomes.append((checks.survival.assign(quantile=0), time_label, "Probability of being event-free"))
    if not outcomes:
        raise DataError("This plot needs a marker or an event, and the model has neither.")
    groups: list[Any] = list(context.classes) if by_class else ["overall"]
    panel_specs = [(group, *outcome) for group in groups for outcome in outcomes]
    axes = style.prepare_axes(ax, len(panel_specs), max_columns=len(outcomes) if len(outcomes) in (2, 3) else 3)
    for panel, (group, table, x_label, y_label) in zip(axes, panel_specs, strict=True):
        _draw_comparison(
            panel, table[table["class"] == group], style.get_class_color(group) if by_class else style.GRAY
        )
        style.set_labels(panel, x_label, y_label, f"Class {group}" * by_class)
    legend_entries = [
        style.build_legend_entry("Observed", **style.POINT_STYLE),
        style.build_legend_entry("Replicates: median and interval", style.GRAY),
    ]
    return style.finalize_axes(axes, legend_entries, ax)


def _format_percentiles(table: pd.DataFrame) -> str:
    return ", ".join(f"{100 * quantile:g}" for quantile in table["quantile"].unique())


def _draw_comparison(ax: Axes, table: pd.DataFrame, color: str) -> None:
    for _, quantile_rows in table.groupby("quantile"):
        if len(quantile_rows) == 1:  # a band would have no width
            style.draw_error_bars(ax, quantile_rows["time"], quantile_rows, "median", color, marker="_", markersize=12)
        style.draw_band(ax, quantile_rows["time"], quantile_rows, "median", color, linewidth=1.5)
        ax.plot(
            quantile_rows["time"].to_numpy(),
            quantile_rows["observed"].to_numpy(),
            color=style.DARK_GRAY,
            **style.POINT_STYLE,
        )
