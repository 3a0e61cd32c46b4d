"""The implementation of each command. The arguments are the flags that the user passed."""

import shlex
from collections.abc import Callable
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import typer

import pyrojlcm as pj
from pyrojlcm.api import Fit
from pyrojlcm.cli.console import print_stderr
from pyrojlcm.cli.fit_output import (
    FIT_FILES,
    build_assignment_table,
    load_model,
    write_fit_outputs,
    write_settings_used,
)
from pyrojlcm.cli.output import AddFile, open_output_directory, open_output_file, write_csv, write_text
from pyrojlcm.cli.settings import CHECK_NAMES, Settings, format_toml, merge_settings, select_settings
from pyrojlcm.data.specification import Specification
from pyrojlcm.data.tables import load_table
from pyrojlcm.errors import DataError

if TYPE_CHECKING:  # the scenarios import SciPy modules that take half a second, and a fit does not need them
    from pyrojlcm.simulation import Simulation

DEMO_DIRECTORY = "pyrojlcm-demo"
DEMO_COHORT: dict[str, Any] = {"scenario": "three-class", "n": 500, "seed": 0}
INPUT_FILES, TRUTH_FILES = ("visits.csv", "settings.toml"), ("true_classes.csv", "true_parameters.csv")


def demo(overwrite: bool, out: Path | None = None) -> None:
    if out is None:
        directories = map(Path, chain([DEMO_DIRECTORY], (f"{DEMO_DIRECTORY}-{number}" for number in count(2))))
        out = next(directory for directory in directories if overwrite or not directory.exists())
        if out.name != DEMO_DIRECTORY:
            print_stderr(
                f"{DEMO_DIRECTORY} already exists, so this run goes to {out}. Add --overwrite to replace it instead."
            )
    with open_output_directory(out, INPUT_FILES + FIT_FILES, overwrite) as add_file:
        print_stderr("Simulating a cohort with three classes")
        cohort = pj.simulate(**DEMO_COHORT)
        summary = write_fit_outputs(add_file, _build_true_settings(cohort) | {"visits": cohort.visits}, report=True)
        _write_inputs(add_file, cohort)
    typer.echo(summary)
    print_stderr(f"\nWrote {out}. Open {out / 'report.html'} in a browser.")
    print_stderr(
        f"For your own data, copy and edit {out / 'settings.toml'}, then run: pyrojlcm fit --settings settings.toml"
    )


def fit(out: Path, overwrite: bool, report: bool, settings: Path | None = None, **flags: Any) -> None:
    options = merge_settings(settings, flags)
    inputs = list(select_settings(options, ("visits", "subjects")).values())
    with open_output_directory(out, FIT_FILES, overwrite, inputs) as add_file:
        summary = write_fit_outputs(add_file, options, report)
        write_settings_used(add_file, options)
    typer.echo(summary)
    print_stderr(f"\nWrote {out}." + f" Open {out / 'report.html'} in a browser." * report)


def predict(**arguments: Any) -> None:
    _write_result_table(_compute_predictions, **arguments)


def evaluate(**arguments: Any) -> None:
    _write_result_table(
        lambda fit, data, options: fit.evaluate(
            data, *_get_landmark_and_horizon(options), **select_settings(options, CHECK_NAMES)
        ),
        **arguments,
    )


def simulate(out: Path, overwrite: bool, **arguments: Any) -> None:
    if out.suffix.lower() == ".csv":
        with open_output_file(out, overwrite) as file:
            write_csv(pj.simulate(**arguments).visits, file)
        print_stderr(f"Wrote {out}.")
        return
    with open_output_directory(out, INPUT_FILES + TRUTH_FILES, overwrite) as add_file:
        cohort = pj.simulate(**arguments)
        _write_inputs(add_file, cohort)
        add_file("true_classes.csv", partial(write_csv, cohort.truth.classes.to_frame()))
        add_file("true_parameters.csv", partial(write_csv, cohort.truth.parameters))
    print_stderr(
        f"Wrote {out}. To fit the true model: pyrojlcm fit --settings {shlex.quote(str(out / 'settings.toml'))}"
    )


def _build_true_settings(cohort: Simulation) -> Settings:
    columns = {"visits": "visits.csv", "subject": "id", "time": "time", "survival": "Surv(event_time, event) ~ 1"}
    return columns | cohort.formulas | cohort.options


def _write_inputs(add_file: AddFile, cohort: Simulation) -> None:
    add_file("visits.csv", partial(write_csv, cohort.visits))
    add_file("settings.toml", partial(write_text, format_toml(_build_true_settings(cohort))))


def _write_result_table(
    compute: Callable[[Fit, pd.DataFrame, Settings], pd.DataFrame],
    model: Path,
    newdata: Path,
    overwrite: bool,
    subjects: Path | None = None,
    settings: Path | None = None,
    out: Path | None = None,
    **flags: Any,
) -> None:
    """Write the table ``compute(fit, new data, settings)``. Data files named in the settings are not used."""
    options = merge_settings(settings, flags)
    with open_output_file(out, overwrite, [path for path in (model, newdata, subjects) if path]) as file:
        fit = load_model(model, **select_settings(options, ("device",)))
        arguments = fit.record.model.encoder.arguments
        arguments["read_options"] = (arguments["read_options"] or {}) | options.get("read_options", {})
        write_csv(
            compute(
                fit,
                load_table(newdata, subjects, Specification(**arguments), fit.record.model.encoder.model_columns.state),
                options,
            ),
            file,
        )
    if out:
        print_stderr(f"Wrote {out}.")


def _compute_predictions(fit: Fit, data: pd.DataFrame, options: Settings) -> pd.DataFrame:
    if "horizon" in options:
        if options.get("given", "markers") != "markers":
            raise DataError(
                "--given applies only to classes, since risks always use the markers. Omit --given or --horizon."
            )
        return fit.predict_risk(data, *_get_landmark_and_horizon(options), **select_settings(options, CHECK_NAMES))
    if not isinstance(options.get("landmark", 0), int | float):
        raise DataError(
            f"Classes are predicted at one landmark, got {options['landmark']!r}. Pass one number, or add "
            "--horizon for risks."
        )
    return build_assignment_table(
        fit.predict_class(data, **select_settings(options, ("given", "landmark", *CHECK_NAMES)))
    )


def _get_landmark_and_horizon(options: Settings) -> tuple[Any, Any]:
    if missing := [name for name in ("landmark", "horizon") if name not in options]:
        raise DataError(
            f"--{missing[0]} is required. With --landmark 2 --horizon 5, the risk is that from time 2 to time 7, "
            "given the visits up to time 2."
        )
    return options["landmark"], options["horizon"]
