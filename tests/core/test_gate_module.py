"""``Fit.gate_module`` is the trained gate, as a PyroModule."""

import numpy as np
import pyro
import pytest
import torch
from pyro.nn import PyroModule

import pyrojlcm as pj
from tests.configurations import CONFIGURATIONS, fit_configuration


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("neural", "map"),
        ("neural", "bayes"),
        ("own-gate-piecewise", "map"),
        ("logistic-competing-entry", "map"),
        ("constant", "map"),
    ],
)
def test_the_module_gives_the_class_probabilities_given_covariates(name, mode):
    fit, subjects = fit_configuration(name, mode), CONFIGURATIONS[name].visits.groupby("id", as_index=False).first()
    with pyro.get_param_store().scope():
        gate = fit.gate_module
        actual = gate(torch.tensor(subjects[list(gate.input_names)].to_numpy(float)))
        assert list(pyro.get_param_store().keys()) == []
    assert isinstance(gate, PyroModule)
    expected = fit.predict_class(subjects.drop(columns="entry"), given="covariates")
    np.testing.assert_allclose(actual.detach(), expected, atol=1e-12)


def test_a_logistic_gate_equals_the_reported_coefficients_and_has_gradients():
    fit = fit_configuration("free-variances")
    intercept, slope = fit.estimates.query("submodel == 'membership'").estimate
    gate, inputs = fit.gate_module, torch.linspace(-2, 2, 6).reshape(2, 3, 1)
    probabilities = gate(inputs)[..., 1]
    torch.testing.assert_close(probabilities, torch.sigmoid(intercept + slope * inputs[..., 0].double()))
    probabilities.sum().backward()
    assert all(parameter.grad.any() for parameter in gate.parameters())


def test_changing_the_module_leaves_the_fit_unchanged():
    fit, inputs = fit_configuration("neural"), torch.zeros(1, 1)
    gate = fit.gate_module
    expected = gate(inputs)
    for tensor in gate.state_dict().values():
        tensor.add_(torch.arange(tensor.numel()).reshape(tensor.shape) + 1)
    assert not torch.equal(gate(inputs), expected)
    assert torch.equal(fit.gate_module(inputs), expected)


def test_wrong_inputs_and_an_untrained_gate_are_rejected():
    with pytest.raises(pj.DataError, match=r"\(\.\.\., 1\) for \['x'\], got \(5, 2\)"):
        fit_configuration("neural").gate_module(torch.zeros(5, 2))
    with pytest.raises(pj.DataError, match="no parameters yet"):
        pj.NeuralGate()(torch.zeros(5, 1))
