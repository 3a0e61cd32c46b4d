"""A user's gate module and Pyro settings neither break a fit nor are changed by it."""

import pickle

import pyro
import pytest
import torch
from pyro.nn import PyroModule, PyroParam, PyroSample

import pyrojlcm as pj
from tests.configurations import CONFIGURATIONS, fit_configuration

DATA = CONFIGURATIONS["neural"].data


def build_gate(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        linear = PyroModule[torch.nn.Linear] if kind == "pyro" else torch.nn.Linear
        middle = torch.nn.BatchNorm1d(4) if kind == "batch_norm" else linear(4, 4).requires_grad_(False)
        layers = linear(1, 4), torch.nn.Tanh(), middle, linear(4, 2)
        if kind != "pyro":
            return torch.nn.Sequential(*layers)
        layers[0].bias = PyroParam(torch.zeros(4))
        return PyroModule[torch.nn.Sequential](*layers)


@pytest.mark.parametrize("module_local_params", [False, True])
@pytest.mark.parametrize("kind", ["frozen", "batch_norm", "pyro"])
def test_a_gate_module_learns_the_curve_and_leaves_the_param_store_empty(kind, module_local_params, tmp_path):
    with pyro.get_param_store().scope(), pyro.settings.context(module_local_params=module_local_params):
        fit = pj.fit(DATA, 2, gate=build_gate(kind))
        fit.save(tmp_path / "model")
        copies = pj.load(tmp_path / "model", gate=build_gate(kind)), pickle.loads(pickle.dumps(fit))
        visits = CONFIGURATIONS["neural"].visits
        assert all(copy.predict_class(visits).equals(fit.predict_class(visits)) for copy in copies)
        assert list(pyro.get_param_store().keys()) == []
    assert fit.gate == "custom"
    assert fit.loglik > fit_configuration("neural").loglik - 15  # constant shares are 70 lower


def test_a_gate_module_with_a_pyro_sample_is_rejected():
    gate = PyroModule[torch.nn.Linear](1, 2)
    gate.bias = PyroSample(pyro.distributions.Normal(0.0, 1.0).expand([2]).to_event(1))
    with torch.random.fork_rng(), pytest.raises(pj.DataError, match="not as PyroSample"):
        pj.fit(DATA, 2, gate=gate)


def test_svi_is_the_same_under_module_local_params():
    data = CONFIGURATIONS["constant"].data
    expected = pj.fit(data, 2, method="svi", starts=2).loglik
    with pyro.settings.context(module_local_params=True):
        assert pj.fit(data, 2, method="svi", starts=2).loglik == expected
        assert pyro.settings.get("module_local_params")
