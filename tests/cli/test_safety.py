"""Invalid input produces one error message, and files are never lost, mixed or partly written."""

import csv
import tomllib
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pyrojlcm as pj
from pyrojlcm.cli.output import write_csv
from pyrojlcm.cli.settings import SETTING_NAMES, format_toml, merge_settings, parse_class_counts

FIT_COMMAND = "fit visits.csv -G 1 --no-report"


def snapshot_files():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_rejected(run_cli, command_line, message):
    before, result = snapshot_files(), run_cli(command_line, 1)
    assert result.stdout == ""
    assert result.stderr.count("Error: ") == 1
    assert message in result.stderr.splitlines()[-1]
    assert snapshot_files() == before


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit -G 2", "data file is required"),
        ("fit visits.csv", "number of classes is required"),
        ("fit absent.csv -G 2", "There is no file"),
        ("fit visits.csv -G 3-1", "a range such as 1-4"),
        ("fit visits.csv -G 1-999999999", "from 1 to 20"),
        (f"{FIT_COMMAND} --subject patient", "set it with --subject"),
        (f"{FIT_COMMAND} --header 1", "give their number as --header"),
        (f"{FIT_COMMAND} --hazard cox", "Choose from 'weibull'"),
        (f"{FIT_COMMAND} --hazard splines --hazard-knots few", "must be a number"),
        (f"{FIT_COMMAND} --causes death", "VALUE=NAME"),
        (f"{FIT_COMMAND} --membership '~ open(x)'", "not allowed in a formula"),
        (f"{FIT_COMMAND} --settings absent.toml", "no settings file"),
        (f"{FIT_COMMAND} --settings visits.csv", "as TOML"),
        (f"{FIT_COMMAND} --out visits.csv", "is a file"),
        (f"{FIT_COMMAND} --out visits.csv/results", "visits.csv"),
        ("predict visits.csv visits.csv", "not a saved model"),
        ("simulate five-class", "Choose one of"),
        ("simulate two-class --out visits.csv", "already exists"),
    ],
)
def test_an_invalid_command_prints_one_error(run_cli, command_line, message):
    assert_rejected(run_cli, command_line, message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hazzard = 'splines'", "Did you mean 'hazard'"),
        ("decimal = ','", "under [read_options]"),
        ("[data]\nsubject = 'ID'", "Remove the line [data]"),
        ("[causes]\n1 = 'death'\nmode = 'mle'", "is nested in [causes]"),
        ("subjects = 3", "a path in quotes"),
        ("include_data = 'no'", "true or false"),
        ("gate = {layers = 2}", "gate = {hidden"),
        ("fixed = [1]", "fixed must list"),
        ("priors = {'survival.log_rate' = {family = 'Normal'}}", "loc"),
    ],
)
def test_an_invalid_setting_prints_one_error(run_cli, text, message):
    Path("bad.toml").write_text(text)
    assert_rejected(run_cli, f"{FIT_COMMAND} --settings bad.toml", message)


def test_an_invalid_prediction_prints_one_error(run_cli):
    run_cli(FIT_COMMAND)
    for command_line, message in [
        ("predict pyrojlcm-fit visits.csv --horizon 1", "--landmark is required"),
        ("evaluate pyrojlcm-fit visits.csv --landmark 1", "--horizon is required"),
        ("predict pyrojlcm-fit visits.csv --landmark 1,2", "one landmark"),
        ("predict pyrojlcm-fit visits.csv --landmark 1 --horizon 1 --given all", "--given applies only to classes"),
        ("predict pyrojlcm-fit visits.csv --out risks.xlsx", "must end in .csv"),
        ("predict pyrojlcm-fit visits.csv --out absent/risks.csv", "there is no directory"),
        ("predict pyrojlcm-fit visits.csv --out pyrojlcm-fit/classes.csv", "--overwrite"),
        ("predict pyrojlcm-fit visits.csv --out visits.csv --overwrite", "an input of this command"),
    ]:
        assert_rejected(run_cli, command_line, message)


def test_hints_name_flags(run_cli):
    pd.read_csv("visits.csv").assign(site="Genève").to_csv("latin.csv", encoding="cp1252")
    assert_rejected(run_cli, "fit latin.csv -G 1", "--encoding 'cp1252'")


SETTING_VALUES = st.sampled_from(
    [True, -1, 2.5, "", "x", "none", [], [1], [[1], "x"], {}, {"a": 1}, {"a": {"family": [1]}}]
)


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(name=st.sampled_from(SETTING_NAMES), value=SETTING_VALUES)
def test_any_setting_gives_a_fit_or_a_message(run_cli, name, value):
    Path("any.toml").write_text(format_toml({"visits": "visits.csv", "G": 1, name: value}))
    result = run_cli("fit --settings any.toml --no-report --overwrite", None)
    assert (result.exit_code, result.stderr.splitlines()[-1][:5]) in [(0, "Wrote"), (1, "Error")]


@given(text=st.text() | st.text("0123-,:. "))
def test_any_G_gives_class_counts_or_a_data_error(text):
    with suppress(pj.DataError):
        assert set(parse_class_counts(text)) <= set(range(1, 21))


@given(text=st.text())
def test_any_text_round_trips_through_toml(text):
    assert tomllib.loads(format_toml({"causes": {text: [text]}})) == {"causes": {text: [text]}}


def test_flags_become_python_values():
    flags = {"hazard_knots": ["none", "2.5"], "link_knots": ["3"], "schedule": "0,1", "causes": ["2 = a=b"], "sep": ";"}
    assert merge_settings(None, flags) == {
        "hazard_knots": [None, [2.5]],
        "link_knots": 3,
        "schedule": [0.0, 1.0],
        "causes": {"2": "a=b"},
        "read_options": {"sep": ";"},
    }
    assert [parse_class_counts(G) for G in (3, [2, 1], "1-3", "1:2, 5")] == [[3], [1, 2], [1, 2, 3], [1, 2, 5]]


def test_overwriting_requires_the_flag_and_keeps_other_files(run_cli, monkeypatch):
    run_cli(f"{FIT_COMMAND} --survival 'Surv(event_time, event) ~ trt'")
    Path("pyrojlcm-fit/notes.txt").write_text("user notes")
    with monkeypatch.context() as patch:
        patch.setattr(pj, "fit", lambda *_, **__: pytest.fail("fit ran before the output was checked"))
        assert_rejected(run_cli, FIT_COMMAND, "--overwrite")
    assert Path("pyrojlcm-fit/hazard_ratios.csv").exists()
    run_cli(f"{FIT_COMMAND} --overwrite")
    assert not Path("pyrojlcm-fit/hazard_ratios.csv").exists()
    assert Path("pyrojlcm-fit/notes.txt").read_text() == "user notes"
    Path("visits.csv").rename("classes.csv")
    assert_rejected(run_cli, "fit classes.csv -G 1 --out . --overwrite", "an input of this command")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError("No space left on device"), MemoryError])
def test_a_failure_at_the_last_step_changes_nothing(run_cli, monkeypatch, failure):
    def write_partially_and_raise(_, path, selection):
        path.write_text("partial")
        raise failure

    run_cli(FIT_COMMAND)
    before = snapshot_files()
    monkeypatch.setattr(pj.Fit, "report", write_partially_and_raise)
    for output_flag in ("--overwrite", "--out new/directory"):
        assert run_cli(f"fit visits.csv -G 1 --random '~ 1' {output_flag}", None).exit_code != 0
    assert snapshot_files() == before


def test_text_cannot_become_a_spreadsheet_formula(tmp_path):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\n=1"]
    safe = ["-5", "a=b", "007", "a\r=1", 'x",=1']
    table = pd.DataFrame({"=name": pd.Categorical(texts + safe), "number": -1.5}, pd.Index(texts + safe, name="@id"))
    write_csv(table, tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'@id", "'=name", "number"]
    assert rows == [[text.replace("\r", "\n")] * 2 + ["-1.5"] for text in [*("'" + text for text in texts), *safe]]
