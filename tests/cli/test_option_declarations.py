"""One declaration gives an option its validation, flag, setting, documentation and saved value."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pyrojlcm as pj
from pyrojlcm.events.baselines import BUILTIN_HAZARDS
from pyrojlcm.membership.gates import BUILTIN_GATES
from pyrojlcm.models.option_declarations import FIT_OPTIONS, MODEL_OPTIONS
from tests.cohorts import simulate_two_classes

ROOT = Path(__file__).parents[2]
DECLARATION = '    ties: tuple = declare_option(build_choice_type("breslow", "efron"), "Tied events.", per="cause")\n'
CHECK_NEW_OPTION = """
import importlib.util, pydoc, sys
from pathlib import Path
from typer.testing import CliRunner
import pyrojlcm as pj
from pyrojlcm.cli import app

def run_command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False, env={"COLUMNS": "200"}).output

def fit_ties(arguments):
    run_command(f"fit visits.csv -G 1 --no-report --overwrite {arguments}")
    return pj.load("pyrojlcm-fit/model.pyrojlcm").record.model.options.ties

assert "Tied events. One of: breslow (default), efron." in run_command("fit --help")
assert "torch" not in sys.modules
assert 'ties : {"breslow", "efron"}' in pydoc.render_doc(pj.fit)
assert "--ties exact is not valid. Choose from 'breslow', 'efron'" in run_command("fit visits.csv -G 1 --ties exact")
assert fit_ties("") == ("breslow",)
assert fit_ties("--ties efron") == ("efron",)
assert fit_ties("--settings pyrojlcm-fit/settings-used.toml") == ("efron",)
assert pj.load(sys.argv[1]).record.model.options.ties == ("breslow",)
if importlib.util.find_spec("griffe"):
    import griffe
    extensions = griffe.load_extensions(sys.argv[2])
    package = griffe.load("pyrojlcm", search_paths=["."], docstring_parser="numpy", extensions=extensions)
    entries = {entry.name: entry.description for entry in package["fit"].docstring.parsed[1].value}
    assert entries["ties"] == "Tied events. A list gives one value for each cause."
"""


def test_one_added_line_declares_an_option_everywhere(tmp_path):
    shutil.copytree(ROOT / "pyrojlcm", tmp_path / "pyrojlcm")
    declarations = tmp_path / "pyrojlcm/models/option_declarations.py"
    declarations.write_text(declarations.read_text().replace("    device: str =", DECLARATION + "    device: str ="))
    simulate_two_classes(80).to_csv(tmp_path / "visits.csv")
    arguments = ROOT / "tests/saving/format1/constant.pyrojlcm", ROOT / "docs/griffe_facade.py"
    subprocess.run([sys.executable, "-c", CHECK_NEW_OPTION, *arguments], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("name", "classes"), [("gate", BUILTIN_GATES), ("hazard", BUILTIN_HAZARDS)])
def test_the_declared_choices_are_the_built_in_classes(name, classes):
    assert FIT_OPTIONS[name].type.choices == tuple(builtin.label for builtin in classes)


def test_knot_counts_stay_counts_when_options_are_parsed_again(tmp_path):
    """``load`` and ``bootstrap_lrt`` both parse the options of an earlier fit."""
    data = pj.JointData(simulate_two_classes(80), random="~ 1")
    pj.fit(data, 1, hazard="piecewise", link="splines", link_knots=1).save(tmp_path / "model")
    options = pj.load(tmp_path / "model").record.model.options
    refitted = pj.fit(data, 1, **{name: getattr(options, name) for name in MODEL_OPTIONS}).record.model
    assert (refitted.options.hazard_knots, refitted.options.link_knots) == ((3,), (1,))
    assert len(refitted.survival.baselines[0].knots) == 5
