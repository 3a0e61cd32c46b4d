"""Each optimiser alone, with no other after it. test_recovery.py checks the expected optima against the truth."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import pyrojlcm as pj
from pyrojlcm.backends.objective import Objective
from pyrojlcm.inference import optimum
from pyrojlcm.inference.curvature import invert_empirical_fisher, refine_optimum
from pyrojlcm.inference.em import step_em
from pyrojlcm.inference.quasi_newton import BFGSState, OptimizerState, evaluate_points, run_bfgs, step_bfgs
from tests.configurations import CONFIGURATIONS, DYNAMIC, fit_configuration
from tests.core.references import draw_random_starts

# EM is rejected for dynamic models.
CASES = [
    (name, method) for name in CONFIGURATIONS for method in optimum.METHODS if method != "em" or name not in DYNAMIC
]


def build_objective(name):
    """Return a configuration's objective, and its value at the optimum of the default fit."""
    record = fit_configuration(name).record
    objective = Objective(record.model, record.data.cohort)
    objective.adapt(record.point, refine=True)
    return objective, objective.compute_value(record.point[None]).item()


def perturb_optimum(name, objective):
    point = fit_configuration(name).record.point
    noise = torch.randn(len(point), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return point + 0.3 * objective.free * noise


@pytest.mark.parametrize(("name", "method"), CASES)
def test_each_method_reaches_the_optimum_from_a_distant_start(name, method):
    objective, expected = build_objective(name)
    start = perturb_optimum(name, objective)
    assert objective.compute_value(start[None]) < expected - 100
    state = OptimizerState.from_points(start[None], invert_empirical_fisher(objective, start))
    optimum.get_optimizer(method, None, torch.Generator())(objective, state, 1000, 1e-3 if method == "svi" else 1e-5)
    # A network has many optima of nearly the same value, and SVI is a first-order method.
    tolerance = 0.02 if method != "svi" else 1.5 if objective.model.membership.has_network else 0.1
    assert objective.compute_value(state.tensor).item() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("method", "batch_size", "tolerance"),
    [("quasi-newton", None, 0.001), ("em", None, 0.001), ("svi", None, 0.001), ("svi", 60, 1.0)],
)
def test_each_method_separates_the_classes_from_the_one_class_fit(method, batch_size, tolerance):
    objective, expected = build_objective("constant")
    state = draw_random_starts(objective, 3)
    assert objective.compute_value(state.tensor).max() < expected - 50
    optimum.get_optimizer(method, batch_size, torch.Generator().manual_seed(0))(objective, state, 250, 1e-5)
    np.testing.assert_allclose(state.objective_values, objective.compute_value(state.tensor))
    assert state.objective_values.max() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("name", "method"), [("pinned", "em"), ("pinned", "svi"), ("value-entry", "svi")])
def test_fit_runs_the_requested_method(name, method, monkeypatch):
    monkeypatch.setattr(optimum, f"run_{method}", optimizer := Mock(wraps=getattr(optimum, f"run_{method}")))
    fit = pj.fit(CONFIGURATIONS[name].data, method=method, starts=4, **CONFIGURATIONS[name].options)
    assert optimizer.called
    assert fit.loglik == pytest.approx(fit_configuration(name).loglik, abs=0.02)


def test_the_refinement_converges_from_a_distant_start():
    objective, expected = build_objective("constant")
    laplace = refine_optimum(objective, perturb_optimum("constant", objective))
    assert laplace.converged and laplace.value == pytest.approx(expected, abs=1e-4)


def test_a_failed_start_does_not_stop_the_others():
    objective = SimpleNamespace(
        device=torch.device("cpu"),
        compute_value_and_gradient=lambda points: (points.log().sum(1) - points.sum(1), 1 / points - 1),
    )
    points = torch.tensor([[3.0, 0.1], [-1.0, 1.0], [0.01, 9.0]]).double()
    state = OptimizerState.from_points(points, torch.eye(2).double())
    run_bfgs(objective, state, 100, 1e-12)
    assert state.objective_values[1] == -np.inf
    np.testing.assert_allclose(state.points[[0, 2]], 1, atol=1e-5)


@pytest.mark.parametrize("step", [step_bfgs, step_em])
def test_a_run_that_is_saved_and_restored_at_every_iteration_equals_an_uninterrupted_one(step, tmp_path):
    objective, _ = build_objective("constant")
    starts, results, active_counts = draw_random_starts(objective, 5), [], set()
    for is_interrupted in (False, True):
        state = BFGSState.from_starts(starts, objective.device)
        evaluate_points(state, objective.compute_value_and_gradient)
        while state.active_count:
            step(state, objective, 40, 1e-5)
            active_counts.add(state.active_count)
            if is_interrupted:
                np.savez(tmp_path / "state.npz", allow_pickle=False, **state.to_arrays())
                with np.load(tmp_path / "state.npz") as arrays:
                    state = BFGSState.from_arrays(arrays, objective.device)
        results.append(state.to_arrays())
    assert len(active_counts) > 2, "the starts must converge at different iterations"
    np.testing.assert_equal(*results)
