"""The checks of test_device.py, which run on the simulated device and on CUDA."""

import pickle
import warnings
from unittest.mock import patch

import pandas as pd
import torch
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

import pyrojlcm as pj
from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.backends.objective import Objective
from pyrojlcm.cli import app
from pyrojlcm.fitting import build_model
from pyrojlcm.inference import nuts, svi
from pyrojlcm.serialization.archive import read_archive
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, FORMULAS
from tests.scaling import simulated_device

SMALL_DATA = pj.JointData(simulate_two_classes(60), **FORMULAS)


def install_device():
    """Install it after this module's imports, since a configuration's ``fork_rng`` would request its random state."""
    simulated_device.install()


def run_check(check, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", pj.ConvergenceWarning)
        check(*arguments)


def assert_matches_cpu(compute_results, device, tolerance=1e-8):
    """Compare the tensors and tables of ``compute_results(device)`` with the CPU's."""
    expected, initial_count = compute_results("cpu"), _count_device_operations(device)
    actual = compute_results(device)
    assert _count_device_operations(device) > initial_count, "the device was not used"
    for actual_leaf, expected_leaf in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(expected_leaf, pd.DataFrame):
            pd.testing.assert_frame_equal(actual_leaf, expected_leaf, rtol=tolerance, atol=tolerance)
        else:  # also compares devices
            torch.testing.assert_close(actual_leaf, expected_leaf, rtol=tolerance, atol=tolerance, equal_nan=True)


def _count_device_operations(device):
    if device == simulated_device.NAME:
        return simulated_device.traffic["operations"]
    return torch.cuda.memory_stats(device).get("allocation.all.allocated", 0)


def _build_likelihood(name, device, copy_count=1):
    """Return a configuration's likelihood and two points, with the nodes adapted to the first."""
    data, options = CONFIGURATIONS[name].data, CONFIGURATIONS[name].options | {"device": device}
    model = build_model(data, options.pop("G"), options)
    noise = torch.randn(2, model.layout.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    likelihood = Likelihood(model, data.cohort.take(torch.arange(len(data)).repeat(copy_count)))
    points = model.layout.start + 0.1 * noise
    likelihood.adapt(model.unpack_params(points[:1]), refine=True)
    return likelihood, points


def check_likelihoods(device, name):
    def compute_results(device):
        likelihood, points = _build_likelihood(name, device)
        params = likelihood.model.unpack_params(points.requires_grad_())
        log_likelihoods = likelihood.compute_log_likelihood(params)
        (gradient,) = torch.autograd.grad(log_likelihoods.sum(), points, create_graph=True)
        (hessian_row,) = torch.autograd.grad(gradient[:, -1].sum(), points)
        with torch.no_grad():
            params = likelihood.model.unpack_params(points)
            objective = Objective(likelihood.model, likelihood.cohort, None, likelihood)
            frozen = objective.freeze_outcome_params(points[0], objective.free)
            return [
                (log_likelihoods, gradient, hessian_row, likelihood.get_units()[0], likelihood.detect_collapse(params)),
                (likelihood.compute_class_posterior(params), frozen.compute_value(points)),
                [likelihood.compute_effects_moments(params, marker) for marker in range(len(likelihood.model.markers))],
                likelihood.replicate(params, torch.Generator().manual_seed(0)),
            ]

    assert_matches_cpu(compute_results, device)


def check_transfer_size(name):
    received = []
    for copy_count in (1, 2):
        likelihood, points = _build_likelihood(name, simulated_device.NAME, copy_count)
        simulated_device.traffic.clear()
        likelihood.compute_log_likelihood(likelihood.model.unpack_params(points))
        received.append(simulated_device.traffic["received"])
    assert 0 < received[0] == received[1], received
    assert (
        likelihood.elements_per_evaluation * 10 < _build_likelihood(name, "cpu", copy_count)[0].elements_per_evaluation
    )


def check_predictions(device, name, path):
    visits = CONFIGURATIONS[name].visits
    visits = visits[visits["id"].isin(visits["id"].unique()[:40])]

    def compute_results(device):
        fit = pj.load(path, gate=CONFIGURATIONS[name].options["gate"] if "own" in name else None, device=device)
        tables = [fit.predict_class(visits), fit.predict_risk(visits, 2, [1, 3], draws=5)]
        tables.append(fit.evaluate(visits, 2, 2, replicates=5))
        if fit.record.model.markers:
            tables.append(fit.predict_marker(visits, landmark=2, times=[2.5, 3], draws=5))
        if fit.record.model.options.switching:
            tables += [fit.class_paths(visits), fit.switch_probabilities(visits).to_frame()]
        return tables

    assert_matches_cpu(compute_results, device)


def check_fits(device, G, options):
    """Rounding changes the iterate at which an optimizer stops, so the tolerance is 1e-3."""
    with patch.multiple(nuts, WARM_UP_LENGTH=10, MAX_TREE_DEPTH=3), patch.object(svi, "MAX_STEP_COUNT", 20):
        assert_matches_cpu(
            lambda device: pj.fit(SMALL_DATA, G, starts=2, device=device, **options).estimates, device, 1e-3
        )


def check_reports(device, directory):
    def compute_results(device):
        fit = pj.fit(SMALL_DATA, 2, mode="bayes", starts=2, chains=2, draws=20, device=device)
        path = directory / "report.html"
        page = fit.report(path).read_text(encoding="utf-8")
        assert "Posterior predictive checks" in page and "Mean trajectories" in page
        assert "posterior_predictive" in fit.to_arviz()
        return [fit.class_intervals(), fit.residuals(), fit.loo().pointwise.to_frame()]

    assert_matches_cpu(compute_results, device, 1e-3)


def check_shards(device):
    with patch("pyrojlcm.backends.shards.MAX_SHARD_SIZE", 40):
        check_fits(device, 1, {"method": "svi"})


def check_workflows(device):
    def compute_results(device):
        selection = pj.select(SMALL_DATA, [1, 2], starts=2, device=device)
        scores = pj.cross_validate(SMALL_DATA, 1, 1, 3, folds=2, replicates=5, device=device)
        return [selection.table, scores, pickle.loads(pickle.dumps(selection.best)).class_probabilities]

    assert_matches_cpu(compute_results, device, 1e-3)


def check_commands(device, directory):
    visits = directory / "visits.csv"
    simulate_two_classes(60).to_csv(visits, index=False)

    def compute_results(device):
        output_directory, risks_path = directory / f"on-{len(device)}", directory / f"risks-{len(device)}.csv"
        for arguments in (
            ["fit", visits, "-G", 1, "--no-report", "--out", output_directory],
            ["predict", output_directory, visits, "--landmark", 1, "--horizon", 2, "--out", risks_path],
        ):
            initial_count = device != "cpu" and _count_device_operations(device)
            result = CliRunner().invoke(app, [*map(str, arguments), "--device", device], catch_exceptions=False)
            assert result.exit_code == 0, result.output
            assert device == "cpu" or _count_device_operations(device) > initial_count
        assert "device" not in str(read_archive(output_directory / "model.pyrojlcm")["model.json"])
        assert pj.load(output_directory / "model.pyrojlcm").record.model.options.device == "cpu"
        return [pd.read_csv(output_directory / "estimates.csv"), pd.read_csv(risks_path)]

    assert_matches_cpu(compute_results, device, 1e-3)


def check_mixed_device_errors():
    """The simulated device must raise wherever CUDA does."""
    cpu_tensor = torch.ones(3)
    device_tensor = cpu_tensor.to(simulated_device.NAME)
    for invalid_operation in (
        lambda: cpu_tensor + device_tensor,
        lambda: cpu_tensor[device_tensor.long()],
        lambda: torch.cat([cpu_tensor, device_tensor]),
        device_tensor.numpy,
    ):
        try:
            invalid_operation()
        except RuntimeError:
            continue
        raise AssertionError("the simulated device accepted an operation that CUDA rejects")
