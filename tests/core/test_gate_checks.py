"""Modules that cannot serve as a gate are rejected with the cause."""

import pyro
import pytest
import torch
from pyro.distributions import constraints
from pyro.nn import PyroModule, PyroParam, pyro_method
from torch import nn

import pyrojlcm as pj
from pyrojlcm.membership.module_copy import copy_without_pyro_effects
from tests.cohorts import simulate_two_classes


class Float32Linear(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.float())


class NoisyLinear(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + torch.randn_like(inputs))


@pytest.mark.parametrize(
    ("build_module", "message"),
    [
        (lambda: nn.LazyLinear(2), "lazy layer"),
        (lambda: Float32Linear(1, 2), "run in float64"),
        (lambda: nn.Sequential(nn.BatchNorm1d(1, track_running_stats=False), nn.Linear(1, 2)), "other subjects"),
        (lambda: NoisyLinear(1, 2), "output is random"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(1, 2)), "weights are 0"),
    ],
)
def test_unusable_module_is_rejected(build_module, message):
    with torch.random.fork_rng(), pytest.raises(pj.DataError, match=message):
        pj.fit(pj.JointData(simulate_two_classes(60), membership="~ x"), 2, gate=build_module(), progress=False)


class ConstrainedModule(PyroModule):
    def __init__(self):
        super().__init__()
        self.slope = PyroParam(torch.ones(2), constraints.positive)

    @pyro_method
    def get_slope(self):
        return self.slope

    def forward(self, inputs):
        return inputs * self.get_slope()


def test_a_copied_pyro_module_reads_the_given_weights_and_not_the_param_store():
    with pyro.get_param_store().scope():
        module, inputs = copy_without_pyro_effects(ConstrainedModule()), torch.ones(1, 1)
        for weights in (torch.zeros(2), torch.tensor([1.0, -1.0])):
            output = torch.func.functional_call(module, {"slope_unconstrained": weights}, (inputs,))
            torch.testing.assert_close(output[0], weights.exp())
        assert list(pyro.get_param_store().keys()) == []
