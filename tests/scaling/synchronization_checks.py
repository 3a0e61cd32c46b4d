"""The checks of test_synchronization.py, which run in a process that has the simulated device."""

import copy

import numpy as np
import torch

from pyrojlcm.backends.objective import Objective
from pyrojlcm.fitting import build_model
from pyrojlcm.inference.em import step_em
from pyrojlcm.inference.hmc import BatchedHMC
from pyrojlcm.inference.quasi_newton import BFGSState, OptimizerState, evaluate_points, step_bfgs
from pyrojlcm.inference.reparameterization import UnconstrainedPosterior
from tests.configurations import CONFIGURATIONS
from tests.scaling import simulated_device

DEVICE_NAMES = ("cpu", simulated_device.NAME)


def install_device():
    """Install it after this module's imports, since a configuration's ``fork_rng`` would request its random state."""
    simulated_device.install()


class MixtureObjective:
    """A mixture of two Gaussians over the coordinates of ``model``, which never synchronizes."""

    def __init__(self, model):
        self.model, self.device = model, torch.device(model.options.device)

    def replace_free_mask(self, free):
        return copy.copy(self)

    def compute_class_posterior(self, points):
        return torch.stack([points, -points], 1).softmax(1)

    def compute_value_and_gradient(self, points, responsibilities=None):
        if responsibilities is None:
            return (points.cosh().log() - points.square() + points).sum(1), points.tanh() - 2 * points + 1
        slopes = responsibilities[:, 0] - responsibilities[:, 1] + 1
        return (slopes * points - points.square()).sum(1), slopes - 2 * points


def build_objective(name, device_name):
    configuration = CONFIGURATIONS["neural" if name == "mixture" else name]
    options = configuration.options | {"device": device_name}
    model = build_model(configuration.data, options.pop("G"), options)
    if name == "mixture":
        return MixtureObjective(model)
    objective = Objective(model, configuration.data.cohort.take(torch.arange(30)))
    objective.adapt(model.layout.start)
    return objective


def draw_points(objective):
    start = objective.model.layout.start
    return start + 0.1 * torch.randn(3, len(start), dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def count_synchronizations(function, *arguments):
    simulated_device.traffic.clear()
    function(*arguments)
    return simulated_device.traffic["reads"] + simulated_device.traffic["blocking_uploads"]


def check_counter():
    tensor, indices = torch.ones(3).to(simulated_device.NAME), torch.arange(2)
    for function in (
        *(tensor[0].item, tensor.tolist, tensor.nonzero, tensor.cpu, lambda: bool(tensor.all())),
        *(lambda: tensor[tensor > 0], lambda: torch.ones(3).copy_(tensor)),
        *(lambda: tensor[indices], lambda: indices.to(tensor.device)),
    ):
        assert count_synchronizations(function) == 1
    assert count_synchronizations(lambda: tensor[indices.to(tensor.device, non_blocking=True)].sum()) == 0


def check_optimizer(name, method):
    results = []
    for device_name in DEVICE_NAMES:
        objective = build_objective(name, device_name)
        points = draw_points(objective)
        starts = OptimizerState.from_points(points, 0.01 * torch.eye(points.shape[1], dtype=torch.float64))
        starts.inverse_hessian[0] = 0  # converges immediately, so that the rows are reordered
        state = BFGSState.from_starts(starts, objective.device)
        evaluate_points(state, objective.compute_value_and_gradient)
        step = step_em if method == "em" else step_bfgs
        counts = [count_synchronizations(step, state, objective, 100, 1e-9) for _ in range(3)]
        results.append(state.to_arrays())
    assert counts == [1] * 3, counts
    assert results[1]["start_indices"].tolist() == [1, 2, 0] and results[1]["has_improved"].any()
    for field_name, expected in results[0].items():
        np.testing.assert_allclose(results[1][field_name], expected, rtol=1e-6, atol=1e-8)


def check_sampler(name):
    results = []
    for device_name in DEVICE_NAMES:
        objective = build_objective(name, device_name)
        points = draw_points(objective)
        posterior = UnconstrainedPosterior(objective, points[0], torch.ones_like(points[0]))
        covariance = 1e-3 * torch.eye(posterior.size, dtype=torch.float64)
        sampler = BatchedHMC(posterior, posterior.to_positions(points), covariance, None, torch.Generator())
        sampler.state.max_step_count = 2
        sampler.draw()  # moves the posterior's constants
        count = count_synchronizations(sampler.draw)
        results.append(sampler.draw())
    assert count == 1, count
    torch.testing.assert_close(results[1], results[0])
