"""Loading any file returns a model or raises DataError, and executes none of its contents."""

import copy
import hashlib
import io
import json
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyrojlcm as pj
from pyrojlcm.serialization import archive, size_limits
from tests.configurations import CONFIGURATIONS, fit_configuration
from tests.saving.files import compute_predictions, rewrite_archive, save_model, select_first_subjects

NAME = "logistic-competing-entry"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_model(fit_configuration(NAME), tmp_path_factory.mktemp("corrupt"))


def write_sibling_file(path, content):
    path.with_name("bytes.pyrojlcm").write_bytes(content)
    return path.with_name("bytes.pyrojlcm")


def replace_zip_entries(path, changes, update_checksums=False, compression=zipfile.ZIP_DEFLATED):
    """Replace members (None removes one), as with a ZIP tool; ``update_checksums`` also recomputes their checksums."""
    with zipfile.ZipFile(path) as source:
        contents = {name: source.read(name) for name in source.namelist()} | changes
    if update_checksums:
        manifest = json.loads(contents["manifest.json"])
        manifest["sha256"] |= {name: hashlib.sha256(content).hexdigest() for name, content in changes.items()}
        contents["manifest.json"] = json.dumps(manifest)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as target:
        for name, content in contents.items():
            if content is not None:
                target.writestr(name, content)
    return write_sibling_file(path, buffer.getvalue())


def encode_npy(array):
    np.save(buffer := io.BytesIO(), array, allow_pickle=True)
    return buffer.getvalue()


@given(fraction=st.floats(0, 0.9999))
def test_a_truncated_file_is_rejected(path, fraction):
    content = path.read_bytes()
    with pytest.raises(pj.DataError, match=r"'bytes\.pyrojlcm'.*truncated"):
        pj.load(write_sibling_file(path, content[: int(fraction * len(content))]))


@settings(max_examples=200)
@given(data=st.data())
def test_a_changed_byte_gives_the_same_contents_or_an_error(path, data):
    content = bytearray(path.read_bytes())
    # ZIP's own headers are at both ends.
    content[data.draw(st.integers(-600, 100) | st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    with suppress(pj.DataError):
        np.testing.assert_equal(archive.read_archive(write_sibling_file(path, content)), archive.read_archive(path))


@given(content=st.binary())
def test_arbitrary_bytes_are_rejected(path, content):
    with pytest.raises(pj.DataError, match="not a saved model"):
        pj.load(write_sibling_file(path, content))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"point.npy": encode_npy(np.zeros(3))}, "point.npy was altered"),
        ({"model.json": b"{}"}, "model.json was altered"),
        ({"point.npy": None}, "added or removed"),
        ({"../escape": b""}, "added or removed"),
        ({"manifest.json": None}, "not a saved model"),
        ({"manifest.json": b"[" * 100_000}, "not a saved model"),
        (
            {"manifest.json": b'{"format": "pyrojlcm model", "version": 99}'},
            "format 99, from a newer pyrojlcm.*Upgrade",
        ),
    ],
    ids=range(7),
)
def test_edited_zip_entries_are_rejected(path, changes, message):
    with pytest.raises(pj.DataError, match=message):
        pj.load(replace_zip_entries(path, changes))


def test_a_missing_file_is_reported(tmp_path):
    with pytest.raises(pj.DataError, match="There is no file"):
        pj.load(tmp_path / "absent")


def test_a_pickled_array_is_not_unpickled(path, tmp_path):
    class FileWritingPayload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(pj.DataError, match="does not hold numbers"):
        pj.load(
            replace_zip_entries(
                path, {"point.npy": encode_npy(np.array([FileWritingPayload()]))}, update_checksums=True
            )
        )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("role", ["longitudinal", "mixture", "random", "survival", "membership", "profile"])
def test_a_formula_is_not_run(path, tmp_path, role):
    def edit_members(members):
        arguments = members["model.json"]["encoder"]["arguments"]
        arguments[role] = f"{arguments[role] or '~ 1'} + I(open('{tmp_path.as_posix()}/ran', 'w'))"

    with pytest.raises(pj.DataError, match="not allowed in a formula"):
        pj.load(rewrite_archive(path, edit_members))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("limit", "name"), [("MAX_SAVED_BYTES", "big.npy"), ("MAX_SAVED_JSON_BYTES", "big.json")])
def test_a_file_too_large_is_rejected_before_unpacking(path, monkeypatch, limit, name):
    large = replace_zip_entries(path, {name: bytes(10**6)}, update_checksums=True)
    monkeypatch.setattr(size_limits, limit, 10**6)
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_: pytest.fail("a member was unpacked"))
    with pytest.raises(pj.DataError, match=r"Too many unpacked bytes.*limit is 1000000"):
        pj.load(large)


def test_what_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_SAVED_BYTES", 1000)
    with pytest.raises(pj.DataError, match="Too many unpacked bytes"):
        save_model(fit_configuration(NAME), tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_compression_without_a_bound_is_rejected(path):
    with pytest.raises(pj.DataError, match="unknown compression"):
        pj.load(replace_zip_entries(path, {}, compression=zipfile.ZIP_BZIP2))


@pytest.mark.parametrize(
    ("edit_members", "message"),
    [
        (lambda members: members["model.json"]["layout"].reverse(), "other names or shapes"),
        (lambda members: members["model.json"].update(G=3, written_by="0.0.1"), "pyrojlcm 0.0.1, which wrote it"),
        (lambda members: members["model.json"].update(G=10**9), "from 1 to 20"),
        (lambda members: members["model.json"]["scaling"]["markers"][0].update(sd=9.0), "estimates differ"),
        (lambda members: members["model.json"]["facts"].pop("loglik"), "altered"),
        (lambda members: members["model.json"]["facts"]["classification"].update(follow_up=[0, "x"]), "two finite"),
        (lambda members: members["model.json"]["facts"]["classification"].update(first_interval="x"), "first_interval"),
        (lambda members: members["model.json"]["facts"]["classification"]["spans"].pop(), "one entry per class"),
        (lambda members: members["point.npy"].fill(np.nan), "point is not finite"),
        (lambda members: members.update({"covariance.npy": np.eye(2)}), "covariance has the wrong shape"),
        (lambda members: members.update({"point.npy": np.array(["a"])}), "does not hold numbers"),
        (lambda members: members.update({"sample_stats/energy.npy": np.ones(2)}), "does not match the draws"),
    ],
    ids=range(12),
)
def test_inconsistent_members_are_rejected(path, edit_members, message):
    with pytest.raises(pj.DataError, match=message):
        pj.load(rewrite_archive(path, edit_members))


def test_rows_other_than_the_fitted_ones_are_rejected(tmp_path):
    def drop_first_visit(members):
        members.update({name: array[1:] for name, array in members.items() if name.startswith("rows/")})

    with pytest.raises(pj.DataError, match="not the ones that were fitted"):
        pj.load(rewrite_archive(save_model(fit_configuration(NAME), tmp_path, include_data=True), drop_first_visit))


def list_key_paths(value, parent_path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [
        key_path
        for key, child in children
        for key_path in [(*parent_path, key), *list_key_paths(child, (*parent_path, key))]
    ]


INVALID_VALUES = [None, True, -1, 0, 2.5, 10**30, float("nan"), "", "x", "splines", [], [[]], [0.5, 1], {}, {"a": 1}]


@settings(max_examples=150)
@given(data=st.data(), value=st.sampled_from(INVALID_VALUES))
def test_any_description_gives_a_working_model_or_a_data_error(path, data, value):
    def edit_members(members):
        *parent_path, last = data.draw(st.sampled_from(list_key_paths(parent := members["model.json"])))
        for key in parent_path:
            parent = parent[key]
        parent[last] = copy.deepcopy(value)

    with suppress(pj.DataError):
        fit = pj.load(rewrite_archive(path, edit_members))
        assert repr(fit).startswith("<Fit: G=2")
        assert len(compute_predictions(fit, select_first_subjects(CONFIGURATIONS[NAME].visits))["classes"]) == 4
