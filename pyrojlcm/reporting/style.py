"""Colours, axes, labels and legends that all plots share. Nothing here modifies rcParams."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from pyrojlcm.errors import DataError, escape_control_characters

type AxesTarget = Axes | Sequence[Axes] | np.ndarray | Figure | None
type AxesResult = Axes | np.ndarray
type LegendEntry = tuple[Artist, str]

# The palette of Okabe and Ito, with its faint yellow last, then two colours of Paul Tol's.
CLASS_COLORS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
    "#882255",
    "#999933",
    "#F0E442",
)
DARK_GRAY, GRAY = "#333333", "#999999"
POINT_STYLE: dict[str, Any] = {"marker": "o", "markersize": 4, "linestyle": ""}
SMALL_POINT_STYLE: dict[str, Any] = {**POINT_STYLE, "markersize": 2.2}
LINE_STYLES = ("-", "--", ":", "-.")  # for series that are not classes
MAX_POINT_COUNT = 4000  # in a scatter plot


def get_class_color(class_number: int) -> str:
    """Return the colour of a class, numbered from 1."""
    return CLASS_COLORS[(int(class_number) - 1) % len(CLASS_COLORS)]


def escape_label(text: object, width: int = 48) -> str:
    """Wrap a user's text to ``width`` characters, and escape it from mathtext."""
    return textwrap.fill(escape_control_characters(str(text)), width).replace("$", r"\$")


def prepare_axes(ax: AxesTarget, panel_count: int = 1, max_columns: int = 3) -> list[Axes]:
    """Return ``panel_count`` axes: those in ``ax``, or new ones in the figure ``ax`` or in a new pyplot figure."""
    if ax is not None and not isinstance(ax, Figure):
        given_axes = list(np.ravel(np.array(ax, dtype=object)))
        if len(given_axes) != panel_count or not all(isinstance(panel, Axes) for panel in given_axes):
            raise DataError(
                f"This plot has {panel_count} panel{'s' * (panel_count > 1)}, so ax must be that many axes or a figure."
            )
        return given_axes
    if ax is None:
        import matplotlib.pyplot as plt  # selects a backend, which the report does not need

        ax = plt.figure()
    row_count = math.ceil(panel_count / max_columns)
    column_count = math.ceil(panel_count / row_count)
    ax.set_size_inches((7.0, 4.2) if panel_count == 1 else (min(9.6, 4.4 * column_count), 0.7 + 3.0 * row_count))
    ax.set_layout_engine("constrained", w_pad=0.08, h_pad=0.06)
    axes = [ax.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return axes


def set_labels(ax: Axes, x: object = "", y: object = "", title: object = "") -> None:
    ax.set_xlabel(escape_label(x))
    ax.set_ylabel(escape_label(y, 36))
    if title:
        ax.set_title(escape_label(title, 34), loc="left", fontsize="medium", fontweight="bold")


def set_category_ticks(ax: Axes, names: Iterable[object]) -> None:
    """Label the ticks 0, 1, ... of the horizontal axis with ``names``, rotated if they would overlap."""
    texts = [escape_label(f"{name:g}" if isinstance(name, float) else name, 20) for name in names]
    rotation_options: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    would_overlap = len(texts) * max(map(len, texts)) > 28
    ax.set_xticks(range(len(texts)), texts, **(rotation_options if would_overlap else {}))
    ax.set_xlim(-0.5, len(texts) - 0.5)


def _merge_style(overrides: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    return defaults | overrides


def draw_band(ax: Axes, x: ArrayLike, table: Any, column: str, color: str, **line_style: Any) -> None:
    """Draw ``table[column]`` as a line, within its ``lower`` and ``upper`` limits."""
    ax.fill_between(x, table["lower"], table["upper"], color=color, alpha=0.18, linewidth=0)
    ax.plot(x, np.asarray(table[column]), **_merge_style(line_style, color=color, linewidth=2))


def draw_error_bars(ax: Axes, x: ArrayLike, table: Any, column: str, color: str, **line_style: Any) -> None:
    """Draw ``table[column]`` as points, with bars from ``lower`` to ``upper``."""
    ax.vlines(x, table["lower"], table["upper"], color=color, linewidth=1.3)
    ax.plot(
        x, np.asarray(table[column]), **_merge_style(line_style, color=color, marker="o", markersize=5, linestyle="")
    )


def draw_scatter(ax: Axes, x: ArrayLike, y: ArrayLike, classes: np.ndarray) -> None:
    """Draw at most ``MAX_POINT_COUNT`` points in their classes' colours, rasterised even in a vector file."""
    indices = subsample_indices(len(classes))
    palette = to_rgba_array(CLASS_COLORS, alpha=np.clip(12 / math.sqrt(len(indices) + 1), 0.25, 0.7))
    x, y, colors = np.asarray(x)[indices], np.asarray(y)[indices], palette[(classes[indices] - 1) % len(CLASS_COLORS)]
    ax.scatter(x, y, s=7, c=colors, linewidths=0, rasterized=True, zorder=0.5)


def compute_dodge_offset(series_index: int, series_count: int) -> float:
    """Return the horizontal offset that separates one series from the others."""
    return (series_index - (series_count - 1) / 2) * min(0.15, 0.7 / series_count)


def build_legend_entry(text: object, color: str = DARK_GRAY, **line_style: Any) -> LegendEntry:
    """Return a legend handle and its label."""
    return Line2D([], [], **_merge_style(line_style, color=color, linewidth=2)), escape_label(text)


def build_class_legend(shares: Sequence[float]) -> list[LegendEntry]:
    """Return a legend entry for each class, with its share; none if G is 1."""
    return [
        build_legend_entry(
            f"Class {class_number} ({share:.{0 if share >= 0.01 else 1}%})", get_class_color(class_number)
        )
        for class_number, share in enumerate(shares, 1)
        if len(shares) > 1
    ]


def finalize_axes(axes: list[Axes], entries: Sequence[LegendEntry], target: AxesTarget) -> AxesResult:
    """Add the legend, outside the panels unless the user supplied them. Return the axes, as an array if several."""
    if entries:
        handles, texts = zip(*entries, strict=True)
        if target is not None and not isinstance(target, Figure):
            axes[0].legend(handles, texts, frameon=False, fontsize="small", loc="best")
        else:
            row_count = math.ceil(len(entries) / (5 if len(axes) == 1 else 6))
            column_count = math.ceil(len(entries) / row_count)
            axes[0].figure.legend(
                handles,
                texts,
                frameon=False,
                fontsize="small",
                loc="outside lower center",
                ncols=column_count,
                columnspacing=1.3,
            )
    return axes[0] if len(axes) == 1 else np.array(axes, dtype=object)


def subsample_indices(count: int, max_count: int = MAX_POINT_COUNT) -> np.ndarray:
    """Return at most ``max_count`` increasing indices below ``count``, drawn with a fixed seed."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, max_count), replace=False))


def select_names(kind: str, requested: str | None, names: Sequence[str]) -> list[str]:
    """Return ``[requested]`` after validating it, or all ``names`` if it is None."""
    if not names:
        raise DataError(f"This plot needs {'an event' if kind == 'cause' else 'a ' + kind}, and the model has none.")
    if requested is not None and requested not in names:
        raise DataError(f"There is no {kind} {requested!r}. Choose from {list(names)}.")
    return list(names) if requested is None else [requested]
