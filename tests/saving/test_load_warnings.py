"""A loaded model warns as its fit did."""

from dataclasses import replace

import pytest

import pyrojlcm as pj
from tests.configurations import fit_configuration
from tests.saving.files import save_model


def test_load_warns_of_flags(tmp_path):
    record = fit_configuration("constant").record
    flags = [{"kind": "empty class", "message": "Class 2 is empty."}, {"kind": "few events", "message": "A note."}]
    path = save_model(pj.Fit(replace(record, facts=record.facts | {"flags": flags})), tmp_path)
    with pytest.warns(pj.ConvergenceWarning) as caught:
        pj.load(path)
    assert [(str(item.message), item.filename) for item in caught] == [("Class 2 is empty.", __file__)]
