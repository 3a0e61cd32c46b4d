"""The commands' signatures and help. Each passes its flags to ``actions``, which is slow to import."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from pyrojlcm import __version__
from pyrojlcm.cli import flags
from pyrojlcm.cli.console import report_errors_and_warnings

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # A flag may be spelled exactly as in Python: --class_hazards.
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda token: token.replace("_", "-"),
    },
)


def _run_action(action: str, arguments: dict[str, Any]) -> None:
    arguments |= arguments.pop("options", {})
    given = {name: value for name, value in arguments.items() if value is not None and value != []}
    actions = import_module("pyrojlcm.cli.actions")
    with report_errors_and_warnings():
        getattr(actions, action)(**given)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"pyrojlcm {__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_flags(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Joint latent class models for repeated measurements and a time to event. Start with: pyrojlcm demo"""


@app.command()
def demo(
    out: Annotated[
        Path | None, flags.build_flag(None, "Default: pyrojlcm-demo, numbered if that exists.", "DIRECTORY")
    ] = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Simulate a cohort, fit it, print the summary and write the report."""
    _run_action("demo", locals())


@app.command()
@flags.add_fit_flags
def fit(
    visits: flags.Visits = None,
    subjects: flags.Subjects = None,
    settings: flags.Settings = None,
    out: flags.OutputDirectory = Path("pyrojlcm-fit"),
    overwrite: flags.Overwrite = False,
    report: flags.Report = True,
    include_data: flags.IncludeData = None,
    subject: flags.Subject = None,
    time: flags.Time = None,
    longitudinal: flags.Longitudinal = None,
    mixture: flags.Mixture = None,
    random: flags.Random = None,
    survival: flags.Survival = None,
    causes: flags.Causes = None,
    membership: flags.Membership = None,
    profile: flags.Profile = None,
    known_class: flags.KnownClass = None,
    missing_values: flags.MissingValues = None,
    allow_extreme: flags.AllowExtreme = None,
    G: flags.Classes = None,
    criterion: flags.Criterion = None,
    n_jobs: flags.Jobs = None,
    sep: flags.Sep = None,
    decimal: flags.Decimal = None,
    header: flags.Header = None,
    encoding: flags.Encoding = None,
    sheet: flags.Sheet = None,
    **options: Any,
) -> None:
    """Fit a model, or choose among several G, and write the model, its tables and a report.

    Repeat a flag to give one value per marker or per cause.
    """
    _run_action("fit", locals())


@app.command()
def predict(
    model: flags.SavedModel,
    newdata: flags.NewData,
    subjects: flags.Subjects = None,
    landmark: flags.Landmark = None,
    horizon: flags.Horizon = None,
    allow_implausible: flags.AllowImplausible = None,
    given: flags.Given = None,
    settings: flags.Settings = None,
    out: flags.OutputTable = None,
    overwrite: flags.Overwrite = False,
    device: flags.Device = None,
    sep: flags.Sep = None,
    decimal: flags.Decimal = None,
    header: flags.Header = None,
    encoding: flags.Encoding = None,
    sheet: flags.Sheet = None,
) -> None:
    """Predict subjects' risks of the event or, without --horizon, their classes."""
    _run_action("predict", locals())


@app.command()
def evaluate(
    model: flags.SavedModel,
    newdata: flags.NewData,
    subjects: flags.Subjects = None,
    landmark: flags.Landmark = None,
    horizon: flags.Horizon = None,
    allow_implausible: flags.AllowImplausible = None,
    settings: flags.Settings = None,
    out: flags.OutputTable = None,
    overwrite: flags.Overwrite = False,
    device: flags.Device = None,
    sep: flags.Sep = None,
    decimal: flags.Decimal = None,
    header: flags.Header = None,
    encoding: flags.Encoding = None,
    sheet: flags.Sheet = None,
) -> None:
    """Score predicted risks against the observed events: AUC and Brier score."""
    _run_action("evaluate", locals())


@app.command()
def simulate(
    scenario: Annotated[
        str,
        typer.Argument(
            help="two-class, three-class, four-class, overlap, quadratic-gate, linear-gate, shared-effects, "
            "switching or profiles.",
            show_default=False,
        ),
    ],
    n: Annotated[int, typer.Option("-n", "--n", min=1, help="The number of subjects.", metavar="N")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same cohort.", metavar="N")] = 0,
    censoring: Annotated[float | None, flags.build_flag(None, "0.25 (default), 0.05 or 0.5.", "SHARE")] = None,
    visits: Annotated[float | None, flags.build_flag(None, "The mean number of visits per subject.", "N")] = None,
    out: Annotated[
        Path, typer.Option(help="The output directory, or a .csv file for the visits alone.", metavar="PATH")
    ] = Path("pyrojlcm-simulation"),
    overwrite: flags.Overwrite = False,
) -> None:
    """Simulate a cohort from a known model, with its true classes and the settings that fit it."""
    _run_action("simulate", locals())
