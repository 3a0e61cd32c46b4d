"""A small file that would expand to gigabytes is rejected within a memory limit, and compressible real data are not."""

import io
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import pyrojlcm as pj
from pyrojlcm.serialization.archive import read_archive
from tests.cohorts import simulate_two_classes
from tests.saving.files import save_model
from tests.saving.test_corrupt_files import encode_npy, replace_zip_entries


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    fit = pj.fit(pj.JointData(simulate_two_classes(60), random="~ 1"), G=1, hazard="piecewise")
    return save_model(fit, tmp_path_factory.mktemp("limits"), include_data=True)


def build_header(shape):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def assert_rejected_within_memory_limit(path, message):
    assert path.stat().st_size < 250_000
    tracemalloc.start()
    try:
        with pytest.raises(pj.DataError, match=message):
            pj.load(path)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("build_changes", "message"),
    [
        (lambda: {"model.json": b"[" + b"{}," * 3_000_000 + b"{}]"}, "Too many JSON values"),
        (lambda: {"rows.json": b"[" + b"[]," * 3_000_000 + b"[]]"}, "Too many JSON values"),
        (lambda: {"draws.npy": encode_npy(np.zeros(8_000_000))}, "Too many unpacked bytes"),
        (lambda: {"point.npy": build_header((10**9,))}, "shape in its header"),
        (lambda: {"check/gate_inputs.npy": build_header((10**9, 0))}, "shape in its header"),
        (lambda: {"rows/0.npy": encode_npy(np.zeros(10**6, np.int8))}, "Too many rows"),
        (lambda: {"rows/0.npy": encode_npy(np.zeros(10**5, np.int8))}, "differ in shape"),
        (
            lambda: {
                "rows.json": json.dumps([{"name": "id", "values": ["x" * 10**6], "dtype": "str"}]).encode(),
                "rows/0.npy": encode_npy(np.zeros(1000, np.int8)),
            },
            "Too many characters of text",
        ),
    ],
    ids=["description", "table JSON", "array", "header", "empty array", "rows", "ragged", "repeated text"],
)
def test_oversized_members_are_rejected(path, build_changes, message):
    assert_rejected_within_memory_limit(replace_zip_entries(path, build_changes(), update_checksums=True), message)


def test_an_oversized_manifest_is_rejected(path):
    changes = {"manifest.json": b"[" + b"{}," * 3_000_000 + b"{}]"}
    assert_rejected_within_memory_limit(replace_zip_entries(path, changes), "Too many JSON values")


@pytest.mark.parametrize(
    ("edit_members", "message"),
    [
        (lambda model: model["scaling"]["survival"]["baselines"][0].update(knots=list(range(4000))), "of 'knots'"),
        (lambda model: model["options"]["gate"].update(hidden=[1] * 4000), "of 'hidden'"),
        (lambda model: model["encoder"]["arguments"].update(subject="x" * 10**5), "characters in 'subject'"),
        (lambda model: model["facts"]["flags"].extend([0] * 10**5), "entries of 'flags'"),
        (lambda model: model["facts"]["data"].update(delayed_entry=10**7), "not a boolean"),
        (lambda model: model["encoder"]["state"].update(constraints=[[0.0] * 4000]), "of 'constraints'"),
        (lambda model: model.update(G=20), "other names or shapes"),
    ],
    ids=["knots", "layers", "text", "list", "boolean", "spline constraints", "classes"],
)
def test_oversized_values_in_model_json_are_rejected(path, monkeypatch, edit_members, message):
    edit_members(description := read_archive(path)["model.json"])
    monkeypatch.setattr("pyrojlcm.serialization.restoring.JointModel", lambda *_: pytest.fail("a model was built"))
    assert_rejected_within_memory_limit(
        replace_zip_entries(path, {"model.json": json.dumps(description).encode()}, True), message
    )


def test_many_constant_columns_and_long_notes_are_saved(tmp_path):
    visits = simulate_two_classes(3000).assign(note=lambda table: "seen, as planned; " * 20 + table.id.astype(str))
    visits = visits.join(pd.DataFrame(0.0, visits.index, [f"unused{index}" for index in range(600)]))
    assert visits.memory_usage().sum() > 50e6
    fit = pj.fit(pj.JointData(visits, random="~ 1"), G=1)
    assert pj.load(save_model(fit, tmp_path, include_data=True)).record.data.table.shape == visits.shape
