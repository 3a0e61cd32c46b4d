"""The code of the README and the manual runs without errors or warnings."""

from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pytest
import torch
from typer.testing import CliRunner

from pyrojlcm.cli import app
from tests.docs.pages import PAGES, parse_blocks


@pytest.fixture
def isolated_directory(tmp_path, monkeypatch):
    """Change to an empty directory, and restore the global state that a page's code can modify."""
    monkeypatch.chdir(tmp_path)
    with pyro.get_param_store().scope(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
    plt.close("all")


def run_command(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0 and "Warning:" not in result.output, f"{arguments}: {result.output}"
    return result.output


def run_page(page, capsys):
    namespace, output = {"__name__": "__main__"}, ""
    for block in parse_blocks(page):
        if block.directive == "file":
            Path(block.directive_argument).write_text(block.text, encoding="utf-8")
        elif block.directive == "prints":
            assert [line for line in block.text.splitlines() if line not in output] == [], output
        elif block.directive == "not run":
            assert block.directive_argument, f"The 'not run' directive at line {block.line} needs a reason."
            if block.language == "python":
                block.compile_code()
            for arguments in block.parse_commands():
                run_command([*arguments, "--help"])  # an unknown flag fails before the help is shown
        elif block.language == "python":
            exec(block.compile_code(), namespace)
            output += capsys.readouterr().out
        else:
            output += "".join(map(run_command, block.parse_commands()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_runs(page, isolated_directory, capsys):
    assert 2 * len(parse_blocks(page)) == page.read_text(encoding="utf-8").count("```"), "FENCE_PATTERN missed a block"
    run_page(page, capsys)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("```python\n1 / 0\n```", ZeroDivisionError),
        ("```sh\npyrojlcm fit \\\n    absent.csv -G 2\n```", AssertionError),
        ("```python\nprint('yes')\n```\n<!-- prints -->\n```text\nno\n```", AssertionError),
        ("<!-- not run: a GPU -->\n```python\nfit(\n```", SyntaxError),
        ("<!-- not run: a GPU -->\n```sh\npyrojlcm fit --no-such-flag\n```", AssertionError),
    ],
)
def test_invalid_page_fails(text, expected_error, isolated_directory, capsys):
    Path("page.md").write_text(text, encoding="utf-8")
    with pytest.raises(expected_error):
        run_page(Path("page.md"), capsys)
