"""The types and help of the command's flags."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pyrojlcm.cli.flag_hints import replace_arguments_with_flags
from pyrojlcm.common.option_types import KNOTS, Option
from pyrojlcm.models.option_declarations import ESTIMATION_OPTIONS, MODEL_OPTIONS

DATA_PANEL, FILES_PANEL, MODEL_PANEL, ESTIMATION_PANEL = "Columns and formulas", "Reading files", "Model", "Estimation"


def build_flag(panel: str | None, text: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


def build_flag_annotation(declaration: Option, panel: str | None) -> Any:
    """Return the annotation from which Typer builds the flag of a declared option."""
    text, option_type = declaration.help.replace("``", ""), declaration.type
    if option_type.choices:
        default, *others = (choice or "none" for choice in option_type.choices)
        text += f" One of: {', '.join([f'{default} (default)', *others])}."
    elif declaration.default is not None and option_type.flag_type is not bool:
        text += f" Default: {declaration.default}."
    if option_type is KNOTS:
        text += " Write a count as 3, and locations as 2.0,5.5."
    flag_type: Any = list[str] if declaration.per and option_type.flag_type is str else option_type.flag_type
    return Annotated[flag_type | None, build_flag(panel, replace_arguments_with_flags(text), option_type.metavar)]


def add_fit_flags[Command: Callable](command: Command) -> Command:
    """Replace ``**options`` in the signature of ``command`` with a flag for each declared option that has one."""
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    for panel, declarations in ((MODEL_PANEL, MODEL_OPTIONS), (ESTIMATION_PANEL, ESTIMATION_OPTIONS)):
        parameters += [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=build_flag_annotation(declaration, panel)
            )
            for name, declaration in declarations.items()
            if declaration.type.flag_type
        ]
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    return command


Text = str | None
Texts = list[str] | None
Integer = int | None

Visits = Annotated[Path | None, typer.Argument(help="A data file with one row per visit.", show_default=False)]
NewData = Annotated[Path, typer.Argument(help="A data file with the model's columns.", show_default=False)]
SavedModel = Annotated[Path, typer.Argument(help="A saved model, or fit's output directory.", show_default=False)]
Subjects = Annotated[Path | None, build_flag(None, "A second data file, with one row per subject.", "FILE")]
Settings = Annotated[Path | None, build_flag(None, "A TOML file of options; flags override it.", "FILE")]
OutputDirectory = Annotated[Path, typer.Option(help="The output directory.", metavar="DIRECTORY")]
OutputTable = Annotated[Path | None, build_flag(None, "A CSV file to write, instead of printing.", "FILE")]
Overwrite = Annotated[bool, build_flag(None, "Replace earlier output.", "", "--overwrite")]
Report = Annotated[bool, build_flag(None, "Write report.html, as by default.", "")]
IncludeData = Annotated[bool | None, build_flag(None, "Keep the rows in the saved model.", "", "--include-data")]

Subject = Annotated[Text, build_flag(DATA_PANEL, "The column of ids. Default: id.", "COLUMN")]
Time = Annotated[Text, build_flag(DATA_PANEL, "The column of visit times. Default: time.", "COLUMN")]
Longitudinal = Annotated[Texts, build_flag(DATA_PANEL, "Once per marker, or none. Default: 'y ~ time'.", "FORMULA")]
Mixture = Annotated[Texts, build_flag(DATA_PANEL, "Terms that differ by class. Default: all.", "FORMULA")]
Random = Annotated[Texts, build_flag(DATA_PANEL, "Random effects; '~ 0' for none. Default: '~ time'.", "FORMULA")]
Survival = Annotated[Text, build_flag(DATA_PANEL, "Or none. Default: 'Surv(event_time, event) ~ 1'.", "FORMULA")]
Causes = Annotated[Texts, build_flag(DATA_PANEL, "Once per competing cause, as in 2=death.", "VALUE=NAME")]
Membership = Annotated[Text, build_flag(DATA_PANEL, "The gate's inputs, as in '~ age + sex'.", "FORMULA")]
Profile = Annotated[Text, build_flag(DATA_PANEL, "Covariates whose distribution differs by class.", "FORMULA")]
KnownClass = Annotated[Text, build_flag(DATA_PANEL, "A column with some subjects' classes.", "COLUMN")]
MissingValues = Annotated[
    Texts, build_flag(DATA_PANEL, "A code that means missing, as in bili=999. Repeatable.", "COLUMN=VALUE")
]
AllowExtreme = Annotated[
    Texts, build_flag(DATA_PANEL, "A column whose extreme values are genuine. Repeatable.", "COLUMN")
]

Sep = Annotated[Text, build_flag(FILES_PANEL, "The separator, as literal text. By default, inferred.", "TEXT")]
Decimal = Annotated[Text, build_flag(FILES_PANEL, "The decimal mark, '.' or ','. By default, inferred.", "TEXT")]
Header = Annotated[
    Integer, build_flag(FILES_PANEL, "The number of lines above the column names. By default, inferred.", "N")
]
Encoding = Annotated[Text, build_flag(FILES_PANEL, "Such as cp1252 or utf-16. Default for text files: UTF-8.", "NAME")]
Sheet = Annotated[
    Text, build_flag(FILES_PANEL, "An Excel sheet's name. Default: the first with the model's columns.", "NAME")
]

Classes = Annotated[
    Text, build_flag(MODEL_PANEL, "The number of classes, or several: 3, 1-4 or 2,4.", "N", "-G", "--G")
]
Criterion = Annotated[
    Text, build_flag(MODEL_PANEL, "Chooses among several G: bic (default), aic, sabic, icl, loo.", "NAME")
]
Jobs = Annotated[
    Integer, build_flag(ESTIMATION_PANEL, "Processes for several G; -1 for one per core. Default: 1.", "N")
]
Device = build_flag_annotation(MODEL_OPTIONS["device"], None)

Landmark = Annotated[Text, build_flag(None, "The time up to which visits are known, or several: 2,4.", "TIMES")]
Horizon = Annotated[Text, build_flag(None, "The prediction window after the landmark, or several: 1,5.", "DURATIONS")]
Given = Annotated[
    Text,
    build_flag(None, "For classes: markers, covariates, all. Default: markers, and no event by --landmark.", "NAME"),
]
AllowImplausible = Annotated[
    bool | None, build_flag(None, "Accept values and times far outside the fitted cohort's.", "", "--allow-implausible")
]
