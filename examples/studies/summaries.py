"""Comparison of fits with the true parameters, and summaries over replicates with Monte Carlo standard errors."""

import json

import numpy as np
import pandas as pd

from pyrojlcm.simulation import match_classes

PARAMETER_KEYS = ["submodel", "term", "class"]


def match_true_classes(fit, truth):
    """Return `fit` with its classes reordered to match `truth.classes`."""
    return fit.reorder(match_classes(fit.class_probabilities, truth.classes))


def to_records(table):
    """Return the rows of `table` as JSON-serialisable dictionaries."""
    return json.loads(table.to_json(orient="records", double_precision=15))


def unnest_records(table, column):
    """Return one row per record in `column`, joined to the other columns of `table`."""
    rows = table.dropna(subset=column).explode(column, ignore_index=True)
    return rows.drop(columns=column).join(pd.DataFrame(rows[column].tolist()))


def compute_parameter_errors(fit, truth):
    """Return each parameter's ``deviation`` from its true value, and ``covered``, which is False for a NaN interval."""
    table = truth.parameters.merge(fit.estimates, on=PARAMETER_KEYS)
    table["deviation"] = table["estimate"] - table["value"]
    table["covered"] = table["value"].between(table["lower"], table["upper"])
    return to_records(table[[*PARAMETER_KEYS, "value", "deviation", "covered"]])


def format_mean_and_error(estimates):
    """Return "mean (Monte Carlo standard error)", rounded to the second significant digit of the error."""
    estimates = estimates.dropna().astype(float)
    standard_error = estimates.sem()
    if not standard_error > 0:
        return f"{estimates.mean():.4g}"
    decimal_count = max(0, 1 - int(np.floor(np.log10(standard_error))))
    return f"{estimates.mean():.{decimal_count}f} ({standard_error:.{decimal_count}f})"


def format_percentage(successes):
    """Return the percentage of `successes` with its standard error. A missing value counts as a failure."""
    return format_mean_and_error(100.0 * successes.eq(True))


def count_failures(converged):
    """Return the number of replicates that raised an error or did not converge."""
    return int(converged.ne(True).sum())


def print_table(title, table):
    print(f"\n{title}\n{table.to_string()}")
