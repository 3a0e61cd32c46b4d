"""A second device gives the CPU's results: a simulated one always, and CUDA where there is a GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from typer.testing import CliRunner

import pyrojlcm as pj
from pyrojlcm.cli import app
from tests.configurations import CONFIGURATIONS, fit_configuration
from tests.scaling import device_checks as checks
from tests.scaling import simulated_device

PREDICTION_CONFIGURATIONS = [
    *("own-gate-piecewise", "logistic-competing-entry", "link", "profile-shared-competing"),
    *("sticky-competing", "value-entry"),
]
FIT_ARGUMENTS = {
    "quasi-newton": (2, {}),
    "em": (2, {"method": "em"}),
    "svi": (1, {"method": "svi", "batch_size": 30}),
    "hmc": (1, {"mode": "bayes", "chains": 2, "draws": 4}),
    "nuts": (1, {"mode": "bayes", "method": "nuts", "chains": 1, "draws": 4}),
    "association": (1, {"association": "value"}),
    "switching": (2, {"switching": "sticky"}),
}


@pytest.fixture(scope="module")
def run_simulated():
    """Run a check in a process that has the simulated device."""
    if not simulated_device.SUPPORTED:
        pytest.skip("this version of torch has no backends in Python")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), checks.install_device) as process:
        yield lambda *arguments: process.submit(checks.run_check, *arguments).result()


@pytest.fixture(params=[simulated_device.NAME, "cuda"])
def run_on_device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA device")
    run = checks.run_check if request.param == "cuda" else request.getfixturevalue("run_simulated")
    return lambda check, *arguments: run(check, request.param, *arguments)


def test_the_simulated_device_rejects_mixed_devices(run_simulated):
    run_simulated(checks.check_mixed_device_errors)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_likelihoods_and_their_derivatives_agree(run_on_device, name):
    run_on_device(checks.check_likelihoods, name)


@pytest.mark.parametrize("name", PREDICTION_CONFIGURATIONS)
def test_the_transfer_size_of_an_evaluation_is_independent_of_the_cohort_size(run_simulated, name):
    run_simulated(checks.check_transfer_size, name)


@pytest.mark.parametrize("name", PREDICTION_CONFIGURATIONS)
def test_a_loaded_models_predictions_agree(run_on_device, name, tmp_path):
    fit_configuration(name).save(tmp_path / "model")
    run_on_device(checks.check_predictions, name, tmp_path / "model")


@pytest.mark.parametrize("name", FIT_ARGUMENTS)
def test_fits_and_draws_agree(run_on_device, name):
    run_on_device(checks.check_fits, *FIT_ARGUMENTS[name])


def test_a_cohort_in_several_shards_agrees(run_on_device):
    run_on_device(checks.check_shards)


def test_selection_and_cross_validation_agree(run_on_device):
    run_on_device(checks.check_workflows)


def test_the_command_line_agrees_and_saves_no_device(run_on_device, tmp_path):
    run_on_device(checks.check_commands, tmp_path)


@pytest.mark.parametrize(
    ("device", "message"),
    [
        (f"cuda:{torch.cuda.device_count()}", "needs a GPU"),
        ("gpu", "not valid"),
        ("meta", "not valid"),
        (0, "not valid"),
    ],
)
def test_a_missing_device_is_refused_before_any_work(device, message, tmp_path):
    for call in (
        lambda: pj.fit(checks.SMALL_DATA, 2, device=device),
        lambda: pj.select(checks.SMALL_DATA, device=device),
        lambda: pj.cross_validate(checks.SMALL_DATA, 2, 1, 3, device=device),
        lambda: pj.load(tmp_path / "unread", device=device),
    ):
        with pytest.raises(pj.DataError, match=message):
            call()
    arguments = [
        "fit",
        str(tmp_path / "unread.csv"),
        "-G",
        "2",
        "--out",
        str(tmp_path / "out"),
        "--device",
        str(device),
    ]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code and message in " ".join(result.output.split())


def test_the_report_and_the_diagnostics_agree(run_on_device, tmp_path):
    run_on_device(checks.check_reports, tmp_path)
