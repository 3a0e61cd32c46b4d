"""The study of examples/calibration.py, with fewer replications."""

import runpy
from pathlib import Path

import numpy as np


def test_ranks_are_uniform_and_class_probabilities_calibrated():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "calibration.py"))
    ranks, table = example["study"](8, draws=15)
    assert example["uniformity"](ranks) > 0.01
    assert np.isin(ranks, [0, example["KEPT"]]).mean() < 0.12
    assert ((table["mean"] - table["true"]).abs() < 3 * table["se"]).all()
    assert table["true"].iloc[0] < 0.1 and table["true"].iloc[-1] > 0.9
