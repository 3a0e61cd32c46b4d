"""A user's ``Gate`` gives the results of the equivalent logistic gate, or is rejected with the cause."""

import numpy as np
import pytest
import torch

import pyrojlcm as pj
from tests.configurations import CONFIGURATIONS, fit_configuration
from tests.custom_components import PowerGate


@pytest.mark.parametrize(("name", "terms"), [("neural", ["x"]), ("independent-effects", ["x", "time"])])
def test_a_weakly_penalized_quadratic_gate_equals_a_logistic_gate_on_squares(name, terms):
    configuration = CONFIGURATIONS[name]
    squared = "~ " + " + ".join(f"{term} + I({term}^2)" for term in terms)
    expanded_data = pj.JointData(configuration.visits, **configuration.formulas | {"membership": squared})
    expected, actual = (
        pj.fit(data, mode="mle", init=fit_configuration(name), **configuration.options | {"gate": gate})
        for data, gate in [(expanded_data, "logistic"), (configuration.data, PowerGate(scale=100.0))]
    )
    assert actual.gate == "PowerGate"
    assert actual.loglik == pytest.approx(expected.loglik, abs=5e-3)
    np.testing.assert_allclose(actual.class_probabilities, expected.class_probabilities, atol=5e-3)


@pytest.mark.parametrize("name", ["neural", "own-gate-piecewise", "two-markers-diagonal"])
def test_a_gate_compiles_to_one_graph(name):
    gate = fit_configuration(name).gate_module
    params, prepared = dict(gate.named_parameters()), gate.encoder(torch.linspace(-2, 2, 5).double()[:, None])
    with torch.random.fork_rng():
        compiled = torch.compile(gate.compute_class_log_probs, fullgraph=True, backend="aot_eager")(params, prepared)
    torch.testing.assert_close(compiled, gate.compute_class_log_probs(params, prepared))


def build_gate(**methods):
    return type("Faulty", (PowerGate,), methods)()


def build_gate_with_layer():
    gate = PowerGate()
    gate.layer = torch.nn.LayerNorm(1)
    return gate


def build_gate_with_logits(transform):
    return build_gate(compute_logits=lambda _, params, inputs: transform(params["power_weights"], inputs))


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        (PowerGate, "must be an instance"),
        (build_gate(__init__=lambda self: None), r"must call super\(\).__init__"),
        (PowerGate(power=np.int64(2)), "JSON-serializable"),
        (build_gate(compute_logits=pj.Gate.compute_logits), "must define compute_logits"),
        (build_gate(declare_weights=lambda *_: pj.Site("a", 1, "each")), "list of Site"),
        (build_gate(declare_weights=lambda *_: [pj.Site("a", 1, "class")]), "classes='class'"),
        (build_gate(declare_weights=lambda *_: [pj.Site("scale", 1, "each")]), "site name 'scale'"),
        (build_gate(declare_weights=lambda *_: [pj.Site("power", 1, "each")]), "site name 'power'"),
        (build_gate(declare_weights=lambda *_: [pj.Site("a", 1001, "each")]), "2002 weights"),
        (build_gate_with_layer(), "'layer.weight'.*would not be estimated"),
        (build_gate_with_logits(lambda weights, inputs: weights @ inputs.T), "raised RuntimeError"),
        (build_gate_with_logits(lambda weights, inputs: (weights @ inputs).mT), r"got torch.float64 \(3, 4, 2\)"),
        (build_gate_with_logits(lambda weights, inputs: (weights @ inputs).double()), "must return torch.float32"),
        (build_gate_with_logits(lambda weights, inputs: (1 / weights) @ inputs), "must be finite"),
        (build_gate_with_logits(lambda weights, inputs: weights @ (inputs - inputs.mean())), "not mix subjects"),
        (build_gate_with_logits(lambda weights, inputs: weights.cumsum(1) @ inputs), "must permute its classes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_gate_is_rejected(gate, message):
    with pytest.raises(pj.DataError, match=message):
        pj.fit(CONFIGURATIONS["neural"].data, 2, gate=gate)
