"""The choice of the number of classes, as a plot and as tables."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from pyrojlcm.errors import DataError
from pyrojlcm.estimates.formatting import SectionBody
from pyrojlcm.reporting import style
from pyrojlcm.reporting.style import AxesResult, AxesTarget

# Greyscale, since colours denote classes.
CRITERION_STYLES: dict[str, dict[str, Any]] = {
    "bic": {"color": "black", "marker": "o", "linestyle": "-"},
    "aic": {"color": "#777777", "marker": "s", "linestyle": "--"},
    "sabic": {"color": "#777777", "marker": "^", "linestyle": ":"},
    "icl": {"color": "#444444", "marker": "D", "linestyle": "-."},
    "loo": {"color": "black", "marker": "v", "linestyle": "--"},
}
COLUMN_HEADINGS = {name: name.upper() for name in CRITERION_STYLES} | {
    "loglik": "log-likelihood",
    "n_parameters": "parameters",
    "loo_se": "SE of LOO",
    "mean_diagonal": "mean certainty",
    "score_statistic": "score test",
    "score_pvalue": "p",
}
COLUMN_FORMATTERS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(["loglik", "loo_se", "score_statistic", *CRITERION_STYLES], "{:.1f}".format),
    **dict.fromkeys(["entropy", "smallest_class", "mean_diagonal"], "{:.3f}".format),
    **dict.fromkeys(["n_parameters", "starts", "reached"], lambda count: f"{round(count, 1):g}"),
    "score_pvalue": lambda pvalue: "<0.001" if pvalue < 0.001 else f"{pvalue:.3f}",
    "converged": lambda converged: "yes" if converged else "no",
}


def get_selection_table(selection: Any) -> pd.DataFrame:
    """Return the validated table of a ``Selection``, or of the table itself."""
    table = selection if isinstance(selection, pd.DataFrame) else getattr(selection, "table", None)
    if not isinstance(table, pd.DataFrame) or table.empty or not table.columns.isin(list(CRITERION_STYLES)).any():
        raise DataError(
            f"selection must be the result of select, or its table: "
            f"one row per G, with columns among {list(CRITERION_STYLES)}."
        )
    return table


def split_selection_table(selection: pd.DataFrame) -> dict[str, SectionBody]:
    """Split ``select``'s table into parts that fit a page: the criteria, the classes and search, and the flags."""
    table = selection.rename_axis("G").reset_index()
    for name in table.columns.intersection(list(COLUMN_FORMATTERS)):
        table[name] = table[name].astype(object).map(COLUMN_FORMATTERS[name], na_action="ignore")
    flags = table.pop("flags").fillna("") if "flags" in table else pd.Series("", table.index)
    criterion_columns = [
        name for name in table.columns if name in ("loglik", "n_parameters", "loo_se", *CRITERION_STYLES)
    ]
    tables: dict[str, SectionBody] = {"Criteria": table[["G", *criterion_columns]].rename(columns=COLUMN_HEADINGS)}
    if len(criterion_columns) + 1 < len(table.columns):
        tables["Classes and search"] = table.drop(columns=criterion_columns).rename(columns=COLUMN_HEADINGS)
    if flagged := [(f"G = {G}", str(text)) for G, text in zip(table["G"], flags, strict=True) if text]:
        tables["Flags"] = flagged
    return tables


def criteria(table: Any, ax: AxesTarget = None) -> AxesResult:
    """Plot the information criteria against G, with the minimum of each circled.

    Parameters
    ----------
    table : DataFrame or Selection
        ``select``'s table. A fit that did not converge is crossed out, and is never circled.
    ax : Axes or Figure, optional
    """
    table = get_selection_table(table).sort_index()
    is_converged = table["converged"].eq(True) if "converged" in table else pd.Series(True, table.index)
    [axes] = style.prepare_axes(ax)
    minimum_style: dict[str, Any] = {"marker": "o", "markersize": 12, "markerfacecolor": "none", "linestyle": ""}
    unconverged_style: dict[str, Any] = {"marker": "x", "markersize": 11, "linestyle": ""}
    legend_entries = []
    for name in (name for name in CRITERION_STYLES if name in table):
        values = table[name].astype(float)
        line_style: dict[str, Any] = {"linewidth": 1.4, "markersize": 4.5, **CRITERION_STYLES[name]}
        axes.plot(values.index, values.to_numpy(), **line_style)
        for marked_values, marker_style in (
            (values[is_converged].dropna().nsmallest(1), minimum_style),
            (values[~is_converged], unconverged_style),
        ):
            axes.plot(marked_values.index, marked_values.to_numpy(), color=style.DARK_GRAY, **marker_style)
        legend_entries.append(style.build_legend_entry(name.upper(), **line_style))
    legend_entries += [style.build_legend_entry("Lowest", **minimum_style)] + [
        style.build_legend_entry("Not converged", **unconverged_style)
    ] * (not is_converged.all())
    axes.set_xticks(table.index)
    axes.ticklabel_format(axis="y", style="plain", useOffset=False)
    axes.margins(y=0.08)
    style.set_labels(axes, "Number of classes", "Criterion (lower is better)")
    return style.finalize_axes([axes], legend_entries, ax)
