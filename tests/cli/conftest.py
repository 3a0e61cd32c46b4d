import shlex

import pytest
from typer.testing import CliRunner

from pyrojlcm.cli import app
from tests.cohorts import simulate_two_classes


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """Run a command line in this process, in a directory that holds visits.csv. Any traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    simulate_two_classes(80).to_csv("visits.csv", index=False)

    def invoke_command(command_line, status=0):
        result = CliRunner().invoke(app, shlex.split(command_line), catch_exceptions=False)
        assert status in (None, result.exit_code), result.output
        return result

    return invoke_command
