"""Control characters in names, levels and ids never reach the terminal, and are preserved in files."""

import pickle
import shlex
import tomllib
import unicodedata
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyrojlcm as pj
from pyrojlcm.errors import escape_control_characters

CONTROLS = "\x1b]0;title\x07\x7f\x9b\u202e"


def find_controls(text):
    return {character for character in text if unicodedata.category(character) == "Cc" or character == "\u202e"} - {
        "\n",
        "\t",
    }


@given(text=st.text(st.characters()))
def test_escaping_removes_controls_and_keeps_printable_text(text):
    escaped = escape_control_characters(text)
    assert not find_controls(escaped) and escape_control_characters(escaped) == escaped
    assert escaped == text or not text.isprintable()


@pytest.mark.parametrize("exception_type", [pj.DataError, pj.DataWarning, pj.ConvergenceWarning])
def test_exception_messages_are_escaped(exception_type):
    assert str(pickle.loads(pickle.dumps(exception_type("é\x1b[2J\r")))) == r"é\x1b[2J\r"


def test_commands_print_no_controls_and_settings_used_repeats_the_fit(run_cli):
    table, cause, subject = pd.read_csv("visits.csv"), f"de{CONTROLS}ath", f"i{CONTROLS}d"
    table = table.assign(id=f"p{CONTROLS}" + table.id.astype(str), arm=f"a{CONTROLS}" + table.trt.astype(str))
    table.rename(columns={"id": subject}).to_csv("visits.csv", index=False)
    flags = ["--subject", subject, "--causes", f"1={cause}", "--longitudinal", "y ~ time + arm", "--no-report"]
    results = [
        run_cli(shlex.join(["fit", "visits.csv", "-G", "1", *flags])),
        run_cli(shlex.join(["fit", "--settings", "pyrojlcm-fit/settings-used.toml", "--no-report", "--out", CONTROLS])),
        run_cli("predict pyrojlcm-fit visits.csv"),
        run_cli("fit visits.csv -G 1 --out other", 1),
    ]
    assert not find_controls("".join(result.output for result in results))
    assert results[0].stdout == results[1].stdout and r"a\x1b]0;title" in results[0].stdout
    assert tomllib.loads(Path("pyrojlcm-fit/settings-used.toml").read_text("utf-8"))["causes"] == {"1": cause}
    assert set(pd.read_csv("pyrojlcm-fit/classes.csv")[subject]) == set(table.id)
