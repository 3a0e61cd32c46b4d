"""From settings to an output directory with the model, its tables and the report."""

from functools import partial
from pathlib import Path

import pandas as pd

import pyrojlcm as pj
from pyrojlcm.api import Fit
from pyrojlcm.cli.console import print_stderr
from pyrojlcm.cli.output import AddFile, write_csv, write_text
from pyrojlcm.cli.settings import (
    DATA_NAMES,
    FIT_NAMES,
    PATH_NAMES,
    Settings,
    format_toml,
    parse_class_counts,
    select_settings,
)
from pyrojlcm.common.messages import format_count
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError, escape_control_characters
from pyrojlcm.estimates.formatting import format_text
from pyrojlcm.loading import load
from pyrojlcm.models.options import validate_device

MODEL_FILE = "model.pyrojlcm"
TABLE_NAMES = ("estimates", "hazard_ratios", "odds_ratios", "classes", "selection", "excluded")
FIT_FILES = (MODEL_FILE, "report.html", "summary.txt", "settings-used.toml", *(f"{name}.csv" for name in TABLE_NAMES))


def load_model(path: Path, device: str = "cpu") -> Fit:
    """Load a saved model, or the one in a directory that ``fit`` wrote."""
    return load(path / MODEL_FILE if path.is_dir() else path, device=device)


def write_fit_outputs(add_file: AddFile, settings: Settings, report: bool) -> str:
    """Fit what the settings describe, write every output except the settings, and return the summary."""
    if "visits" not in settings:
        raise DataError("The data file is required, as in: pyrojlcm fit visits.csv -G 3")
    class_counts, options = parse_class_counts(settings.get("G")), _build_fit_options(settings)
    data = JointData(settings["visits"], settings.get("subjects"), **select_settings(settings, DATA_NAMES))
    print_stderr(f"Fitting {format_count(len(data), 'subject')} with G={', '.join(map(str, class_counts))}")
    fit, selection, comparison = _fit_or_select(
        data, class_counts, options, select_settings(settings, ("criterion", "n_jobs"))
    )
    summary = escape_control_characters(comparison + str(fit.summary()))
    if report:  # the slow step comes first, so that patient data are staged for the shortest time
        print_stderr("Writing the report")
        add_file("report.html", lambda path: fit.report(path, selection=selection))
    add_file("summary.txt", partial(write_text, summary + "\n"))
    add_file(MODEL_FILE, partial(fit.save, **select_settings(settings, ("include_data",))))
    for name, table in _collect_tables(fit, data, selection).items():
        add_file(f"{name}.csv", partial(write_csv, table))
    return summary


def write_settings_used(add_file: AddFile, settings: Settings) -> None:
    paths = {name: path.resolve() for name, path in select_settings(settings, PATH_NAMES).items()}
    add_file("settings-used.toml", partial(write_text, format_toml(settings | paths)))


def _fit_or_select(
    data: JointData, class_counts: list[int], options: Settings, selection_options: Settings
) -> tuple[Fit, pd.DataFrame | None, str]:
    """Return the chosen fit and, for several ``class_counts``, the selection table and its abridged text."""
    if len(class_counts) == 1:
        return pj.fit(data, class_counts[0], **options), None, ""
    selection = pj.select(data, class_counts, **selection_options, **options)
    fit = selection.best
    criteria_table = selection.table[["loglik", "n_parameters", selection.criterion, "entropy", "smallest_class"]]
    notes = [(f"G={flag.G}", flag.message) for flag in selection.flags.itertuples()]
    notes.append(("Chosen", f"G={fit.G}, by {selection.criterion.upper()}"))
    return fit, selection.table, f"{format_text(criteria_table.reset_index())}\n\n{format_text(notes)}\n\n"


def _collect_tables(fit: Fit, data: JointData, selection: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    classes = build_assignment_table(fit.class_probabilities)
    tables = (fit.estimates, fit.hazard_ratios, fit.odds_ratios, classes, selection, data.excluded)
    return {name: table for name, table in zip(TABLE_NAMES, tables, strict=True) if table is not None and len(table)}


def build_assignment_table(probabilities: pd.DataFrame) -> pd.DataFrame:
    """Return the most probable ``class``, then ``probability_1`` and so on."""
    table = probabilities.add_prefix("probability_")
    table.insert(0, "class", probabilities.to_numpy().argmax(1) + 1)
    return table


def _build_fit_options(settings: Settings) -> Settings:
    """Return ``fit``'s options, converting those that TOML cannot represent."""
    options = select_settings(settings, FIT_NAMES)
    validate_device(options.get("device", "cpu"))  # before a large file is read
    if isinstance(gate := options.get("gate"), dict):
        if not set(gate) <= {"hidden", "scale"} or not isinstance(gate.get("hidden", 1), int | list):
            raise DataError(f"gate={gate!r} is not valid. Write gate = {{hidden = [10], scale = 1.0}}.")
        options["gate"] = pj.NeuralGate(**gate)
    if (fixed := options.get("fixed")) is not None:
        is_row_list = isinstance(fixed, list) and all(isinstance(row, list) and row for row in fixed)
        if not is_row_list or any(isinstance(cell, list | dict) for row in fixed for cell in row):
            raise DataError('fixed must list [submodel, term, class, value], as in [["survival", "shape", 1, 2.0]].')
        options["fixed"] = {tuple(row[:-1]): row[-1] for row in fixed}
    if "init" in options:
        options["init"] = load_model(options["init"])
    return options
