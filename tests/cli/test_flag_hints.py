"""Messages name flags, and those flags remove the error."""

import re
import shlex

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyrojlcm as pj
from pyrojlcm.cli.flag_hints import replace_arguments_with_flags
from pyrojlcm.cli.settings import merge_settings

FIT_COMMAND = "fit visits.csv -G 1 --no-report --overwrite"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pass missing_values={'y': [999, -9]}.", "pass --missing-values y=999 --missing-values y=-9."),
        ("pass allow_implausible=True.", "pass --allow-implausible."),
        ("Use class_hazards='common', or survival=None", "Use --class-hazards common, or --survival none"),
        ("causes={1: 'first', 2: 'second'}", "--causes 1=first --causes 2=second"),
        ("See causes=.", "See --causes."),
        ("gate={'layers': 2} is not valid", "gate={'layers': 2} is not valid"),
        ("With G=2, I(time=='a') and 'mode=' stay", "With G=2, I(time=='a') and 'mode=' stay"),
    ],
)
def test_arguments_become_flags(message, expected):
    assert replace_arguments_with_flags(message) == expected


@given(column=st.text() | st.text("$(); '\"\\`ab"))
def test_a_column_name_stays_one_shell_word(column):
    assert shlex.split(replace_arguments_with_flags(f"allow_extreme=[{column!r}]")) == ["--allow-extreme", column]


def test_missing_value_flags_are_grouped_by_column():
    flags = {"missing_values": ["y=999", "a=b = -9.5", "y=n/a"]}
    assert merge_settings(None, flags) == {"missing_values": {"y": [999, "n/a"], "a=b": [-9.5]}}
    with pytest.raises(pj.DataError, match="COLUMN=VALUE"):
        merge_settings(None, {"missing_values": ["999"]})


def test_the_suggested_flags_resolve_an_extreme_value(run_cli):
    table = pd.read_csv("visits.csv")
    table.assign(y=table.y.mask(table.index == 7, 9999)).to_csv("visits.csv", index=False)
    suggested = re.findall(r"--missing-values y=9999|--allow-extreme y", run_cli(FIT_COMMAND, 1).stderr)
    for flag, expected_count in zip(suggested, [len(table) - 1, len(table)], strict=True):
        first = run_cli(f"{FIT_COMMAND} {flag}")
        assert pj.load("pyrojlcm-fit/model.pyrojlcm").record.facts["data"]["measurements"] == {"y": expected_count}
        assert run_cli(f"{FIT_COMMAND} --settings pyrojlcm-fit/settings-used.toml").stdout == first.stdout


@pytest.mark.parametrize(
    "arguments", ["predict {}", "predict {} --landmark 1 --horizon 2", "evaluate {} --landmark 1 --horizon 2"]
)
def test_the_suggested_flag_accepts_data_in_other_units(run_cli, arguments):
    run_cli(FIT_COMMAND)
    table = pd.read_csv("visits.csv")
    table.assign(y=table.y * 1000).to_csv("scaled.csv", index=False)
    command = arguments.format("pyrojlcm-fit scaled.csv")
    assert "--allow-implausible" in run_cli(command, 1).stderr
    assert len(run_cli(f"{command} --allow-implausible").stdout.splitlines()) > 1


def test_classes_at_a_landmark_condition_on_survival_unless_given_says_otherwise(run_cli):
    run_cli("fit visits.csv -G 2 --no-report")
    fit, probabilities = pj.load("pyrojlcm-fit/model.pyrojlcm"), []
    for flag, given_value in [("", None), ("--given markers", "markers")]:
        run_cli(f"predict pyrojlcm-fit visits.csv --landmark 0.5 --out classes.csv --overwrite {flag}")
        probabilities.append(pd.read_csv("classes.csv").probability_1.tolist())
        assert probabilities[-1] == pytest.approx(fit.predict_class("visits.csv", given_value, 0.5)[1].tolist())
    assert probabilities[0] != probabilities[1]
