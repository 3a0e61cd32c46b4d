"""Models saved in each version of the format still load, and reproduce their saved results. See make_examples.py.

The files named ``lenient-*`` hold rows or formulas that their release accepted and that a new fit rejects or reads
differently, so make_examples.py cannot write them again.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyrojlcm as pj
from pyrojlcm.estimates.parameters import list_reported_indices
from pyrojlcm.serialization.archive import VERSION
from tests.configurations import build_gate_module
from tests.custom_components import Gompertz, PowerGate
from tests.saving.files import compute_reference_tables, load_with_flags

FILES = sorted(Path(__file__).parent.glob("format*/*.pyrojlcm"))
COMPARED_COLUMNS = {"estimates": ["estimate", "se"], "risks": ["risk"]}  # intervals are drawn at random


def test_every_version_has_examples():
    assert {path.parent.name for path in FILES} == {f"format{version + 1}" for version in range(VERSION)}


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_an_old_file_reproduces_its_saved_results(path):
    arguments = {"gate": build_gate_module()} if path.stem.startswith("own-gate") else {}
    if path.stem == "two-markers-diagonal" and path.parent.name != "format1":
        arguments = {"gate": PowerGate, "hazard": Gompertz}
    fit = load_with_flags(path, **arguments)
    tables = {kind: pd.DataFrame(**table) for kind, table in json.loads(path.with_suffix(".json").read_text()).items()}
    newdata = tables.pop("newdata")
    if path.stem == "lenient-repeated-rows":  # new data with duplicates are rejected, so the fitted results remain
        with pytest.raises(pj.DataError, match="repeated rows"):
            fit.predict_class(newdata, given="all")
        tables = {kind: tables[kind] for kind in ("estimates", "fitted_classes")}
        newdata = newdata.drop_duplicates()
    actual = compute_reference_tables(fit, newdata, "fitted_classes" in tables)
    if fit.mode == "bayes" and path.parent.name == "format1":  # whose tables hold the draws' means and SDs throughout
        draws = fit.record.model.to_natural(fit.record.draws.flatten(0, 1))[
            :, list_reported_indices(fit.record)
        ].numpy()
        actual["estimates"] = actual["estimates"].assign(estimate=draws.mean(0), se=draws.std(0, ddof=1))
    # Shared random effects are integrated by a quadrature that later releases may refine.
    tolerance = 1e-3 if fit.record.model.options.association else 1e-5
    for kind, expected in tables.items():
        columns = COMPARED_COLUMNS.get(kind, list(range(1, fit.G + 1)))
        np.testing.assert_allclose(actual[kind][columns], expected[columns].astype(float), rtol=tolerance, atol=1e-6)
    assert actual["estimates"].term.tolist() == tables["estimates"].term.tolist()
    if path.stem == "with-data":
        np.testing.assert_allclose(fit.class_probabilities[:3], actual["classes"], atol=1e-9)
