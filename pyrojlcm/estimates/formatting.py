"""Table formatting: arrays as long tables, and tables and (heading, text) pairs as plain text or escaped HTML."""

import html
import textwrap
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyrojlcm.errors import escape_control_characters

type SectionBody = pd.DataFrame | list[tuple[str, str]]
LINE_WIDTH = 100
LEFT_ALIGNED_COLUMNS = {"marker", "cause", "term", "check", "outcome"}


def format_proportion(value: float) -> str | float:
    """Format a float with three decimals, and return an integer unchanged."""
    return f"{value:.3f}" if isinstance(value, float) else value


def escape_name(name: object) -> str:
    """Return a user's name or level on one line, with control characters as Python escapes."""
    return escape_control_characters(str(name)).replace("\n", r"\n").replace("\t", r"\t")


def format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table as strings. A missing class or cause marks a common term, and is shown as "all"."""
    return pd.DataFrame(
        {
            escape_name(column).replace("_", " "): [_format_cell(value, column) for value in table[column]]
            for column in table.columns
        }
    )


def format_text(body: SectionBody) -> str:
    if not isinstance(body, pd.DataFrame):
        body = [(escape_name(heading), escape_control_characters(line)) for heading, line in body]
        indent = max(len(heading) for heading, _ in body) + 2
        return "\n".join(
            textwrap.fill(line, LINE_WIDTH, initial_indent=heading.ljust(indent), subsequent_indent=" " * indent)
            for heading, line in body
        )
    columns = []
    for name, cells in format_cells(body).items():
        justify, width = str.ljust if name in LEFT_ALIGNED_COLUMNS else str.rjust, max(map(len, [name, *cells]))
        columns.append([justify(cell, width) for cell in [name, *cells]])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def format_html(body: SectionBody) -> str:
    if not isinstance(body, pd.DataFrame):
        rows = [
            _format_html_cell("th", heading, "left") + _format_html_cell("td", line, "left") for heading, line in body
        ]
        return f'<table class="pairs">{_format_html_rows(rows)}</table>'
    table = format_cells(body)
    alignments = ["left" if name in LEFT_ALIGNED_COLUMNS else "right" for name in table.columns]
    header = "".join(map(_format_html_cell, ["th"] * len(alignments), table.columns, alignments, strict=False))
    rows = [
        "".join(map(_format_html_cell, ["td"] * len(alignments), row, alignments, strict=False))
        for row in table.itertuples(index=False)
    ]
    content = f"<thead>{_format_html_rows([header])}</thead><tbody>{_format_html_rows(rows)}</tbody>"
    return f'<table class="numbers">{content}</table>'


def _format_cell(value: object, column: object) -> str:
    if pd.isna(value):
        return "all" if column in ("class", "cause") else ""
    if isinstance(value, Integral) and not isinstance(value, bool):
        return f"{int(value):,}"
    if not isinstance(value, float):
        return escape_name(value)
    if 1e4 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3f}" if value == 0 or 0.1 <= abs(value) < 1e4 else f"{value:#.3g}"


def _format_html_cell(tag: str, text: str, alignment: str) -> str:
    return f'<{tag} style="text-align:{alignment}">{html.escape(escape_control_characters(text))}</{tag}>'


def _format_html_rows(rows: list[str]) -> str:
    return "\n".join(f"<tr>{row}</tr>" for row in rows)


def build_long_table(axes: Mapping[str, Any], **columns: Any) -> pd.DataFrame:
    """Return a row for each combination of ``axes``, the last varying fastest. ``columns`` broadcast to their shape."""
    labels = {name: pd.Index(axis.numpy() if isinstance(axis, Tensor) else axis) for name, axis in axes.items()}
    shape = tuple(map(len, labels.values()))
    axis_indices = np.indices(shape).reshape(len(shape), -1)
    table = {name: axis[indices] for (name, axis), indices in zip(labels.items(), axis_indices, strict=True)}
    table |= {name: np.broadcast_to(column, shape).flatten() for name, column in columns.items()}
    return pd.DataFrame(table, copy=False)
