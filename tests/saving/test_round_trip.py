"""A loaded model equals the saved one, and by default the file holds no subject-level data."""

import datetime
import json
import pickle
import subprocess
import sys
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch

import pyrojlcm as pj
from pyrojlcm.serialization.archive import read_archive, write_archive
from pyrojlcm.serialization.stored_tables import restore_table, store_table
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, build_gate_module, fit_configuration, get_load_arguments
from tests.saving.files import assert_identical, compute_predictions, load_with_flags, save_model, select_first_subjects

SUBPROCESS_SCRIPT = """
import pickle, sys
from pathlib import Path
import pyrojlcm as pj
from tests.configurations import get_load_arguments
from tests.saving.files import compute_predictions

directory, results = Path(sys.argv[1]), {}
for name, (newdata, configuration_name) in pickle.loads((directory / "requests").read_bytes()).items():
    fit = pj.load(directory / name, **get_load_arguments(configuration_name))
    results[name] = compute_predictions(fit, newdata), str(fit.summary())
(directory / "results").write_bytes(pickle.dumps(results))
"""


def test_every_configuration_predicts_identically_in_a_new_process(tmp_path):
    cases = {f"{name}-map": (name, fit_configuration(name)) for name in CONFIGURATIONS}
    cases["neural-bayes"] = "neural", fit_configuration("neural", "bayes")
    requests = {}
    for file, (name, fit) in cases.items():
        fit.save(tmp_path / file)
        requests[file] = select_first_subjects(CONFIGURATIONS[name].visits), name
    (tmp_path / "requests").write_bytes(pickle.dumps(requests))
    subprocess.run([sys.executable, "-c", SUBPROCESS_SCRIPT, tmp_path], cwd=Path(__file__).parents[2], check=True)
    results = pickle.loads((tmp_path / "results").read_bytes())
    for file, (_, fit) in cases.items():
        assert_identical(results[file][0], compute_predictions(fit, requests[file][0]))
        assert results[file][1] == str(fit.summary())


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_include_data_restores_the_table_and_class_probabilities(name, tmp_path):
    fit = fit_configuration(name)
    loaded = pj.load(save_model(fit, tmp_path, include_data=True), **get_load_arguments(name))
    assert json.dumps(loaded.record.facts) == json.dumps(fit.record.facts)
    pd.testing.assert_frame_equal(loaded.record.data.table, fit.record.data.table, check_exact=True)
    # Quadrature nodes are adapted again, so these agree closely and not to the last bit.
    tolerance = 1e-4 if fit.record.model.options.association else 1e-12
    pd.testing.assert_frame_equal(loaded.class_probabilities, fit.class_probabilities, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_by_default_no_member_has_one_entry_per_subject(name, tmp_path):
    def get_max_length(value):
        if isinstance(value, dict | list):
            return max([len(value), *map(get_max_length, value.values() if isinstance(value, dict) else value)])
        return max(np.shape(value), default=0)

    record = fit_configuration(name).record
    assert get_max_length(read_archive(save_model(fit_configuration(name), tmp_path))) <= max(50, len(record.point))
    assert len(record.data) > 50


def test_draws_and_sample_stats_are_restored(tmp_path):
    record = fit_configuration("neural", "bayes").record
    loaded = load_with_flags(save_model(pj.Fit(record), tmp_path)).record
    torch.testing.assert_close(loaded.draws, record.draws, rtol=0, atol=0)
    torch.testing.assert_close(loaded.sample_stats, record.sample_stats, rtol=0, atol=0, equal_nan=True)
    assert record.sample_stats


@pytest.fixture(scope="module")
def fit_with_exclusions():
    visits = simulate_two_classes(60).assign(id=lambda table: "patient-" + table.id.astype(str), note="confidential")
    visits["arm"] = pd.Categorical.from_codes(visits.trt, ["placebo", "active"])
    visits.loc[visits.id == "patient-7", "x"] = np.nan
    visits.loc[2, "time"] = np.nan
    with pytest.warns(pj.DataWarning):
        data = pj.JointData(visits, longitudinal="y ~ ns(time, df=2) + arm + scale(x)", random="~ 1")
    return pj.fit(data, G=1, priors={"survival.log_shape": dist.StudentT(4.0, 0.0, 1.0)})


def test_by_default_the_file_has_no_ids_or_rows(fit_with_exclusions, tmp_path):
    with zipfile.ZipFile(save_model(fit_with_exclusions, tmp_path)) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"placebo" in content
    assert b"patient-" not in content
    assert b"confidential" not in content
    for value in fit_with_exclusions.record.data.table.y:
        assert repr(value).encode() not in content
        assert np.float64(value).tobytes() not in content


def test_methods_that_need_the_rows_name_include_data(fit_with_exclusions, tmp_path):
    loaded = pj.load(save_model(fit_with_exclusions, tmp_path))
    for operation in (
        lambda: loaded.classes,
        loaded.residuals,
        lambda: save_model(loaded, tmp_path, include_data=True),
    ):
        with pytest.raises(pj.DataError, match="include_data"):
            operation()


def test_exclusions_and_priors_are_restored_without_a_second_warning(fit_with_exclusions, tmp_path):
    loaded = pj.load(save_model(fit_with_exclusions, tmp_path, include_data=True))
    assert len(loaded.record.data.excluded) == 2
    pd.testing.assert_frame_equal(loaded.record.data.excluded, fit_with_exclusions.record.data.excluded)
    pd.testing.assert_frame_equal(loaded.record.data.table, fit_with_exclusions.record.data.table)
    assert repr(loaded.priors) == repr(fit_with_exclusions.priors)
    assert pj.fit(loaded.record.data, G=1, init=loaded).loglik == pytest.approx(loaded.loglik, abs=0.1)


def test_saving_a_loaded_model_gives_the_same_bytes(fit_with_exclusions, tmp_path):
    path = save_model(fit_with_exclusions, tmp_path, include_data=True)
    pj.load(path).save(tmp_path / "again", include_data=True)
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_a_reordered_fit_keeps_its_order(tmp_path):
    fit = fit_configuration("neural").reorder([2, 1])
    pd.testing.assert_frame_equal(pj.load(save_model(fit, tmp_path)).estimates, fit.estimates)


def test_numpy_alone_reads_the_arrays(tmp_path):
    with np.load(save_model(fit_configuration("constant"), tmp_path), allow_pickle=False) as file:
        assert np.array_equal(file["point"], fit_configuration("constant").record.point)
        assert json.loads(file["model.json"])["G"] == 2


def test_columns_of_every_dtype_round_trip(tmp_path):
    def round_trip_table(table):
        write_archive(tmp_path / "table", {"model.json": {}} | store_table("rows", table))
        return restore_table("rows", read_archive(tmp_path / "table"))

    table = pd.DataFrame(
        {
            "small": np.array([1, 2, 3], dtype="int8"),
            "huge": pd.array([2**62 + 1, None, 3], dtype="Int64"),
            "flag": pd.array([True, None, False], dtype="boolean"),
            "âge/€": pd.array(["é", None, ""], dtype="string"),
            "text": ["007", np.nan, "7"],
            "mixed": [1, "a", 2.5],
            "grade": pd.Categorical(["low", None, "high"], ["low", "mid", "high"], ordered=True),
            "date": pd.to_datetime(["2020-01-01", None, "2021-05-06"]),
            5: [0.1, np.nan, np.inf],
        }
    )
    table = pd.concat([table, table[["small"]]], axis=1)
    pd.testing.assert_frame_equal(round_trip_table(table), table, check_exact=True)
    objects = pd.DataFrame({"day": [datetime.date(2020, 1, 2)], "dose": [Decimal("1.5")], "codes": [[1, 2]]})
    assert round_trip_table(objects).iloc[0].tolist() == ["2020-01-02", 1.5, "[1, 2]"]


def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    before = save_model(fit_configuration("constant"), tmp_path).read_bytes()
    monkeypatch.setattr(zipfile.ZipFile, "writestr", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_model(fit_configuration("neural"), tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(("name", "message"), [("absent/model", "there is no directory"), (".", "it is a directory")])
def test_an_unwritable_path_raises_os_error(tmp_path, name, message):
    with pytest.raises(OSError, match=message):
        fit_configuration("constant").save(tmp_path / name)


class ShiftedGateModule(torch.nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.inner = build_gate_module()
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, inputs):
        return self.inner(inputs + self.shift)


def test_a_different_gate_module_is_rejected(tmp_path):
    path = save_model(fit_configuration("own-gate-piecewise"), tmp_path)
    frozen_bias_module, relu_module = build_gate_module(), build_gate_module()
    frozen_bias_module[0].bias.requires_grad_(False)
    relu_module[1] = torch.nn.ReLU()
    assert pj.load(path, gate=ShiftedGateModule(0.0)).gate == "custom"
    for module, message in [
        (None, "pass the module.*gate=module"),
        ("neural", "must be the torch module"),
        (frozen_bias_module, "other names or shapes.*gate="),
        (relu_module, "class probabilities differ.*gate="),
        (ShiftedGateModule(0.01), "class probabilities differ.*buffers"),
    ]:
        with pytest.raises(pj.DataError, match=message):
            pj.load(path, gate=module)
    with pytest.raises(pj.DataError, match="Leave gate= out"):
        pj.load(save_model(fit_configuration("neural"), tmp_path), gate=build_gate_module())
