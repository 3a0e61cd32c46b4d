"""Plots of dynamic prediction: one subject's forecast, and the accuracy and calibration in a cohort."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pyrojlcm.errors import DataError
from pyrojlcm.prediction.landmarks import validate_time
from pyrojlcm.prediction.new_data import NewData
from pyrojlcm.prediction.subjects import predict_marker, predict_risk
from pyrojlcm.reporting import style
from pyrojlcm.reporting.plot_context import PlotContext
from pyrojlcm.reporting.style import AxesResult, AxesTarget

TIME_COUNT = 30
SCORE_LABELS = {"auc": "AUC", "brier": "Brier score"}
MARKER_SYMBOLS = "os^Dv<>ph*"


def prediction(
    context: PlotContext,
    newdata: Any,
    landmark: float,
    horizon: float,
    *,
    level: float = 0.95,
    allow_implausible: bool = False,
    ax: AxesTarget = None,
) -> AxesResult:
    """Plot one subject's measurements up to a landmark, and the predicted markers and risks after it.

    There is a panel for each marker, then one for each cause. A marker's band covers a new measurement.

    Parameters
    ----------
    newdata : DataFrame, path or (visits, subjects)
        One subject's rows. Later visits and the outcome are not read.
    landmark, horizon : float
        The time of the prediction, and the duration that it covers.
    allow_implausible : bool
        As in ``Fit.predict_risk``.
    """
    record, start = context.record, validate_time("landmark", landmark)
    durations = np.linspace(0, validate_time("horizon", horizon, 0), TIME_COUNT)
    cohort = NewData(record, newdata, allow_implausible).encode_history(start)
    if len(cohort) != 1:
        raise DataError(f"newdata must hold the rows of one subject for this plot, got {len(cohort):,} subjects.")
    options: dict[str, Any] = {"level": level, "allow_implausible": allow_implausible}
    risk_table = predict_risk(record, newdata, start, durations, **options) if context.causes else None
    marker_table = predict_marker(record, newdata, start + durations, start, **options) if context.markers else None
    if marker_table is None and risk_table is None:
        raise DataError("This model has neither a marker nor an event to predict.")
    axes = style.prepare_axes(ax, len(context.markers) + len(context.causes))
    if marker_table is not None:
        for panel, rows, (name, trajectory) in zip(
            axes, cohort.markers, marker_table.groupby("marker", sort=False), strict=False
        ):
            panel.plot(rows.time.numpy(), rows.value.numpy(), color=style.DARK_GRAY, **style.POINT_STYLE)
            style.draw_band(panel, trajectory["time"], trajectory, "mean", style.DARK_GRAY)
            style.set_labels(panel, context.encoder.time, name)
    if risk_table is not None:
        for panel, (name, risk) in zip(
            axes[len(context.markers) :], risk_table.groupby("cause", sort=False), strict=True
        ):
            style.draw_band(panel, start + risk["horizon"], risk, "risk", style.DARK_GRAY)
            panel.set_ylim(-0.02, 1.02)
            style.set_labels(
                panel, context.event_time_label, f"Risk of {name}" if len(context.causes) > 1 else "Risk of the event"
            )
    landmark_style: dict[str, Any] = {"linestyle": "--", "linewidth": 1}
    for panel in axes:
        panel.axvline(start, color=style.GRAY, **landmark_style)
    legend_entries = [style.build_legend_entry("Observed", **style.POINT_STYLE)] * bool(context.markers)
    legend_entries += [
        style.build_legend_entry(f"Predicted, with {level:.0%} interval"),
        style.build_legend_entry("Landmark", style.GRAY, **landmark_style),
    ]
    return style.finalize_axes(axes, legend_entries, ax)


def accuracy(table: pd.DataFrame, *, ax: AxesTarget = None) -> AxesResult:
    """Plot the AUC and the Brier score against the landmark, or against the horizon if there is one landmark.

    There are two panels for each cause.

    Parameters
    ----------
    table : DataFrame
        From ``Fit.evaluate`` or ``cross_validate``.
    """
    _require_columns(table, ["landmark", "horizon", "cause", *SCORE_LABELS], "evaluate or cross_validate")
    x_column, series_column = ("landmark", "horizon") if table["landmark"].nunique() > 1 else ("horizon", "landmark")
    causes = table.groupby("cause", sort=False)
    series_values = table[series_column].unique()
    ticks = np.unique(table[x_column])
    axes = style.prepare_axes(ax, 2 * len(causes), max_columns=2)
    line_styles = [_get_series_style(series_index) for series_index in range(len(series_values))]
    spacing = np.diff(ticks).min() / 2 if len(ticks) > 1 else ticks[0] / 10
    for row, (cause, cause_rows) in enumerate(causes):
        for panel, (score, y_label) in zip(axes[2 * row :], SCORE_LABELS.items(), strict=False):
            for series_index, value in enumerate(series_values):
                series_rows = cause_rows[cause_rows[series_column] == value].rename(
                    columns={f"{score}_{end}": end for end in ("lower", "upper")}
                )
                x = series_rows[x_column] + spacing * style.compute_dodge_offset(series_index, len(series_values))
                style.draw_error_bars(panel, x, series_rows, score, style.DARK_GRAY, **line_styles[series_index])
            if len(ticks) <= 8:
                panel.set_xticks(ticks)
            style.set_labels(panel, x_column.capitalize(), y_label, cause if len(causes) > 1 else "")
        axes[2 * row].axhline(0.5, color=style.GRAY, linewidth=0.8, linestyle=":")
        axes[2 * row].set_ylim(top=1.01)
        axes[2 * row + 1].set_ylim(bottom=0)
    legend_entries = [
        style.build_legend_entry(f"{series_column.capitalize()} {value:g}", **line_style)
        for value, line_style in zip(series_values, line_styles, strict=True)
    ]
    return style.finalize_axes(axes, legend_entries, ax)


def calibration(table: pd.DataFrame, *, ax: AxesTarget = None) -> AxesResult:
    """Plot observed against predicted risk, with one panel for each landmark, horizon and cause.

    Parameters
    ----------
    table : DataFrame
        From ``Fit.calibration``.
    """
    _require_columns(table, ["landmark", "horizon", "cause", "predicted", "observed", "lower", "upper"], "calibration")
    windows = table.groupby(["landmark", "horizon", "cause"], sort=False)
    axes = style.prepare_axes(ax, len(windows))
    for panel, ((landmark, horizon, cause), window_rows) in zip(axes, windows, strict=True):
        style.draw_error_bars(panel, window_rows["predicted"], window_rows, "observed", style.DARK_GRAY)
        _draw_identity_line(panel, window_rows[["predicted", "observed", "upper"]].max(axis=None))
        risk_label = f"Risk of {cause}" if table["cause"].nunique() > 1 else "Risk"
        title = f"{risk_label} from {landmark:g} to {landmark + horizon:g}"
        style.set_labels(panel, "Predicted risk", "Observed risk", title)
    return style.finalize_axes(axes, [], ax)


def _get_series_style(series_index: int) -> dict[str, Any]:
    line = {
        "linestyle": style.LINE_STYLES[series_index % len(style.LINE_STYLES)],
        "marker": MARKER_SYMBOLS[series_index % len(MARKER_SYMBOLS)],
    }
    return line | {
        "linewidth": 1.2,
        "markersize": 5,
        "markerfacecolor": "white" if series_index % 2 else style.DARK_GRAY,
    }


def _draw_identity_line(ax: Axes, max_risk: float) -> None:
    limits = np.array([-0.03, 1.05]) * max(max_risk, 0.01)
    ax.axline((0, 0), slope=1, color=style.GRAY, linewidth=0.8, zorder=1)
    ax.set(xlim=limits, ylim=limits, aspect="equal")


def _require_columns(table: Any, columns: list[str], source: str) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty or not set(columns) <= set(table.columns):
        raise DataError(f"table must be the result of {source}, with the columns {', '.join(columns)}.")
