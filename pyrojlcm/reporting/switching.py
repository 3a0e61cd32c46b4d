"""Classes over time, where subjects switch between them."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from pyrojlcm.prediction.paths import class_paths, class_prevalence
from pyrojlcm.reporting import style
from pyrojlcm.reporting.plot_context import PlotContext
from pyrojlcm.reporting.style import AxesResult, AxesTarget

MAX_PATH_COUNT = 80  # subjects whose paths are drawn


def paths(context: PlotContext, *, ax: AxesTarget = None) -> AxesResult:
    """Plot the most probable class paths of up to 80 subjects taken at random, and the classes' shares over time."""
    table, shares = class_paths(context.subsample_subjects(MAX_PATH_COUNT).record), class_prevalence(context.record)
    path_axes, share_axes = style.prepare_axes(ax, 2)
    _draw_paths(path_axes, table)
    style.set_labels(path_axes, context.encoder.time, "Subjects")
    for class_number, class_rows in shares.groupby("class"):
        share_axes.plot(
            class_rows["time"].to_numpy(),
            class_rows["share"].to_numpy(),
            color=style.get_class_color(class_number),
            linewidth=2,
        )
    share_axes.set_ylim(-0.02, 1.02)
    style.set_labels(share_axes, context.encoder.time, "Share of those under observation")
    return style.finalize_axes([path_axes, share_axes], context.class_legend, ax)


def _draw_paths(ax: Axes, table: pd.DataFrame) -> None:
    """Draw a row per subject, in which a visit's class extends to the next visit, or by the median interval."""
    by_subject = table.groupby("subject", sort=False, observed=True)
    intervals = by_subject["time"].shift(-1) - table["time"]
    ends = table["time"] + intervals.fillna(intervals.median() if intervals.notna().any() else 1.0)
    row = by_subject["class"].mean().rank(method="first").to_numpy()[by_subject.ngroup()]
    for class_number, visits in table.groupby("class").indices.items():
        left, right, bottom = table["time"].to_numpy()[visits], ends.to_numpy()[visits], row[visits] - 0.45
        corners = np.array([[left, bottom], [right, bottom], [right, bottom + 0.9], [left, bottom + 0.9]]).transpose(
            2, 0, 1
        )
        ax.add_collection(PolyCollection(list(corners), color=style.get_class_color(class_number), linewidths=0.2))
    ax.set(xlim=(table["time"].min(), ends.max()), ylim=(row.max() + 0.6, 0.4), yticks=[])
