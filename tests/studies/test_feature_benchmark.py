"""`features.py --baseline` times the baseline checkout's package, on the same data as this checkout's."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "benchmarks" / "features.py"
MOCK_PACKAGE = """
from pathlib import Path

import pandas as pd

load = select = None


def JointData(path, **formulas):
    subject_ids = pd.read_csv(path)["id"].unique()
    with Path(__file__).with_name("calls.txt").open("a") as log:
        print(len(subject_ids), file=log)
    return subject_ids
"""


def test_baseline_package_runs_once_per_repeat(tmp_path):
    (package_directory := tmp_path / "pyrojlcm").mkdir()
    (package_directory / "__init__.py").write_text(MOCK_PACKAGE, encoding="utf-8")
    options = ["--baseline", tmp_path, "--features", "read CSV", "--subjects", "50", "--repeats", "2", "--seed", "0"]
    output = subprocess.run([sys.executable, SCRIPT, *options], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert (package_directory / "calls.txt").read_text(encoding="utf-8").split() == ["50", "50"]
    assert re.search(r"^\| read CSV \| [\d.]+ s, .* \([\d.]+x of [\d.]+ s, ", output, re.MULTILINE), output
