"""One self-contained HTML page about a fit."""

import base64
import os
import platform
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from markupsafe import Markup

import pyrojlcm
from pyrojlcm.common.atomic_files import write_atomically
from pyrojlcm.diagnostics.score_test import SIGNIFICANCE_LEVEL
from pyrojlcm.errors import DataError, escape_control_characters
from pyrojlcm.estimates import summary
from pyrojlcm.estimates.formatting import SectionBody, format_html, format_proportion
from pyrojlcm.estimates.record import Record
from pyrojlcm.models.prior_summary import summarize_priors
from pyrojlcm.reporting import figures, methods_text
from pyrojlcm.reporting.failed_checks import list_failed_checks
from pyrojlcm.reporting.figures import FigureSpec, RenderedFigure
from pyrojlcm.reporting.plot_context import PlotContext
from pyrojlcm.reporting.selection import criteria, get_selection_table, split_selection_table

LIBRARIES = ("pyro-ppl", "torch", "numpy", "pandas", "formulaic", "matplotlib")
FORMULA_NAMES = ("longitudinal", "mixture", "random", "survival", "membership", "profile")
NO_CHECKS_MESSAGE = "The fit has no flag. The checks of the model need its rows, and were not run."
PROBABILITY_THRESHOLDS = (0.7, 0.8, 0.9)


@dataclass(frozen=True)
class Table:
    body: SectionBody
    title: str = ""
    note: str = ""


type Block = str | Table | RenderedFigure


def report(record: Record, path: str | os.PathLike, selection: Any = None) -> Path:
    """Write one self-contained HTML page: the data, model, estimation, classes, estimates, plots and methods.

    The page names no subject. For a model that was saved without its rows, it lists what is omitted.

    Parameters
    ----------
    path : str or path
        A file that exists is replaced, once the page is complete.
    selection : Selection or DataFrame, optional
        The result of ``select``, or its table, to show how the number of classes was chosen.
    """
    table = None if selection is None else get_selection_table(selection)
    if Path(path).is_dir():
        raise DataError(f"path={str(path)!r} is a directory. Pass the name of a file, such as report.html.")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(_render_page(record, table), encoding="utf-8")
    return Path(path)


def _render_page(record: Record, selection: pd.DataFrame | None) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["table"] = lambda body: Markup(format_html(body))  # as_html escapes every cell
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = environment.from_string(files("pyrojlcm.reporting").joinpath("report.html.jinja").read_text("utf-8"))
    context, fit_summary = PlotContext(record), summary.summary(record)
    chapters = _build_chapters(context, fit_summary, selection)
    _add_figures(chapters, context, selection)
    outcomes = methods_text.join_names(
        context.markers + [f"time to {cause}" for cause in context.causes] or ["covariates"]
    )
    subjects, mode = record.facts["data"]["subjects"], summary.MODE_DESCRIPTIONS[record.model.options.mode]
    subtitle = f"Classes of {outcomes}, in {subjects:,} subjects; {mode}."
    page = template.render(
        title=fit_summary.title, lead=subtitle, chapters={name: blocks for name, blocks in chapters.items() if blocks}
    )
    return escape_control_characters(page)


def _build_chapters(
    context: PlotContext, fit_summary: summary.Summary, selection: pd.DataFrame | None
) -> dict[str, list[Block]]:
    """Return every chapter in order, with its text and tables."""
    record, sections = context.record, dict(fit_summary.sections)

    def pop_tables(*titles: str, show_title: bool = True) -> list[Block]:
        present_titles = [title for title in titles if title in sections]
        return [
            Table(sections.pop(title), title * show_title, fit_summary.notes.get(title, "")) for title in present_titles
        ]

    sections.pop("Warnings", None)
    flags = record.flags + list_failed_checks(context, selection)
    no_warning_note = [] if flags else ["The fit raised no warning." if context.has_data else NO_CHECKS_MESSAGE]
    no_exclusion_note = [] if record.facts["data"]["excluded"] else ["No row or subject was left out."]
    return {
        "Warnings": [Table(summary.describe_flags(flags))] if flags else [],
        "Data": [*pop_tables("Data", show_title=False), *no_exclusion_note],
        "Model": [
            methods_text.describe_model(record),
            *pop_tables("Model", show_title=False),
            _build_formula_table(record),
        ],
        "Estimation": [*pop_tables("Estimation", show_title=False), *no_warning_note],
        "Number of classes": [] if selection is None else _build_selection_blocks(selection, record.model.G),
        "Classes": [
            *pop_tables("Classes", show_title=False),
            *pop_tables("Classification"),
            *_build_certainty_blocks(context),
        ],
        "Estimates": pop_tables(*sections),
        "Checks": [*_build_score_test_blocks(context), *_build_predictive_check_blocks(context)],
        "Left out": [],
        "Methods": [
            methods_text.describe_methods(record, selection),
            *_build_prior_blocks(record),
            Table(_list_versions(record), "Software"),
        ],
    }


def _add_figures(chapters: dict[str, list[Block]], context: PlotContext, selection: pd.DataFrame | None) -> None:
    specs, omitted = list(figures.list_figures(context)), []
    if selection is not None and len(selection) > 1:
        caption = "The lowest value of each criterion is ringed."
        specs.append(
            FigureSpec("Number of classes", "Information criteria", caption, lambda _, ax: criteria(selection, ax))
        )
    for spec in specs:
        try:
            chapters[spec.chapter].append(figures.render_figure(spec, context))
        except DataError as error:
            omitted.append((spec.title, str(error)))
    if not context.has_data:
        chapters["Left out"].append(
            "This model was saved without its rows, so nothing here is set against the observed data. "
            "Save it with include_data=True for the whole report."
        )
    if omitted:
        chapters["Left out"].append(Table(omitted))


def _build_formula_table(record: Record) -> Table:
    arguments = record.model.encoder.arguments
    return Table(
        [(name, str(formula)) for name in FORMULA_NAMES for formula in np.atleast_1d(arguments[name]) if formula],
        "Formulas",
    )


def _build_prior_blocks(record: Record) -> list[Block]:
    lines = summarize_priors(record.model.layout).format_rows()
    return [Table(lines, "Priors", "In the units of the data.")] if lines else []


def _build_selection_blocks(selection: pd.DataFrame, G: int) -> list[Block]:
    notes = {
        "Criteria": f"Lower is better. This report is of G = {G}.",
        "Classes and search": "Mean certainty: the mean diagonal of the classification table. The score test is of "
        "conditional independence. Reached: the starts that agreed on the optimum.",
    }
    return [Table(body, title, notes.get(title, "")) for title, body in split_selection_table(selection).items()]


def _build_certainty_blocks(context: PlotContext) -> list[Block]:
    if not context.has_data or len(context.classes) == 1:
        return []
    max_probability, assigned = context.posterior.max(0), context.posterior.argmax(0) + 1
    proportions = (
        pd.DataFrame({f"above {limit}": max_probability > limit for limit in PROBABILITY_THRESHOLDS})
        .groupby(assigned)
        .mean()
    )
    note = "The share of each class's members whose probability of it is above each limit."
    return [
        Table(proportions.map(format_proportion).rename_axis("assigned").reset_index(), "Certainty of assignment", note)
    ]


def _build_score_test_blocks(context: PlotContext) -> list[Block]:
    if (test := context.score_test) is None:
        return []
    interpretation = "This gives no evidence that the markers say more about the event than the classes do."
    if test.pvalue < SIGNIFICANCE_LEVEL:
        interpretation = (
            "The markers still say something about the event within classes, which the model assumes they do not. "
            "Consider more classes, or a model with association."
        )
    pvalue = "< 0.001" if test.pvalue < 0.001 else f"= {test.pvalue:.3f}"
    statistic = f"{test.statistic:.2f} on {test.df} degree{'s' * (test.df != 1)} of freedom"
    return [f"The score test of conditional independence gives {statistic} (p {pvalue}). {interpretation}"]


def _build_predictive_check_blocks(context: PlotContext) -> list[Block]:
    if not context.reports_predictive_checks:
        return []
    table = context.predictive_checks.pvalues.rename(columns={"pvalue": "p"}).map(format_proportion)
    return [Table(table, "Posterior predictive p-values", "A small value shows misfit.")]


def _list_versions(record: Record) -> list[tuple[str, str]]:
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    return [
        ("Written by", f"pyrojlcm {pyrojlcm.__version__}, on Python {platform.python_version()}"),
        ("Libraries", libraries),
        ("Seed of the fit", str(record.facts["estimation"]["seed"])),
    ]
