"""One Pyro model is the engine: its trace gives the priors, and its pure function gives the same density."""

import pickle
from dataclasses import replace

import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import TraceEnum_ELBO
from torch.testing import assert_close

import pyrojlcm as pj
from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.inference.svi import point_guide
from pyrojlcm.marginalization.switching import SwitchingIntegrator
from pyrojlcm.membership.process import ClassProcess
from pyrojlcm.models.joint import JointModel
from pyrojlcm.submodel.tensor_tree import map_tensors
from tests.configurations import CONFIGURATIONS


def bind_model(name, subject_count=8, **options):
    configuration = CONFIGURATIONS[name]
    model = pj.model(configuration.data, **configuration.options | options)
    return model.bind(model.cohort.take(torch.arange(subject_count)))


def draw_points(model, count, seed=0):
    noise = torch.randn(count, model.layout.size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return model.layout.start + 0.2 * noise * ~model.layout.get_site_mask(role="constant")


@pytest.mark.parametrize("name", CONFIGURATIONS)
@settings(max_examples=2, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 10**6), mode=st.sampled_from(["map", "mle"]))
def test_the_pure_function_equals_the_enumerated_elbo(name, seed, mode):
    model = bind_model(name, mode=mode)
    points = draw_points(model, 1, seed).requires_grad_()
    params = model.unpack_params(points)
    shard = model.integrator.adapt_nodes(params, model.shard)
    actual = model.compute_log_likelihood(params, shard).sum() + model.compute_log_prior(points)[0]
    expected = -TraceEnum_ELBO(max_plate_nesting=1).differentiable_loss(
        model, lambda: point_guide(model.layout, points[0])
    )
    assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    is_sampled = ~model.layout.get_site_mask(role="constant")
    assert_close(*(torch.autograd.grad(value, points)[0] * is_sampled for value in (actual, expected)))


@pytest.mark.parametrize(
    "name", ["neural", "logistic-competing-entry", "link", "value-entry", "sticky-competing", "independent-effects"]
)
def test_torch_compile_accepts_the_function_as_one_graph(name):
    model = bind_model(name, subject_count=5)
    points = draw_points(model, 2).requires_grad_()
    shard = model.integrator.adapt_nodes(model.unpack_params(points), model.shard)

    def compute_objective(points):
        return model.compute_log_likelihood(model.unpack_params(points), shard).sum(1) + model.compute_log_prior(points)

    torch.compiler.reset()
    # The eager backend checks the graph's capture, and needs no C++ compiler.
    actual = torch.compile(compute_objective, fullgraph=True, backend="eager")(points)
    expected = compute_objective(points)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value.sum(), points)[0] for value in (actual, expected)))


@pytest.mark.parametrize("options", [{}, {"method": "em"}, {"mode": "bayes", "chains": 4, "draws": 20}])
@pytest.mark.filterwarnings("ignore::pyrojlcm.ConvergenceWarning")
def test_every_method_takes_its_priors_from_a_trace(options, monkeypatch):
    """A Pyro handler that replaces one site's distribution changes the fit, so no other code defines that prior."""

    class PriorReplacement(poutine.messenger.Messenger):
        def _pyro_sample(self, site):
            if site["name"] == "survival.coefficients":
                loc = torch.full(site["fn"].event_shape, -2.0, dtype=torch.float64)
                site["fn"] = pyro.distributions.Normal(loc, 1e-3).to_event(2)

    sample_sites = JointModel.sample_sites
    monkeypatch.setattr(JointModel, "sample_sites", lambda model: PriorReplacement()(sample_sites)(model))
    record = pj.fit(CONFIGURATIONS["constant"].data, 2, starts=2, **options).record
    assert record.estimate["survival"]["coefficients"].item() == pytest.approx(-2.0, abs=0.01)


def test_building_a_model_is_hidden_from_the_callers_handlers_and_draws_no_random_number():
    random_state = torch.get_rng_state()
    assert not poutine.trace(bind_model).get_trace("neural").stochastic_nodes
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_shard_holds_only_tensors_and_an_evaluation_leaves_it_unchanged(name):
    model = bind_model(name)
    params = model.unpack_params(draw_points(model, 2))
    shard = model.integrator.adapt_nodes(params, model.shard)
    without_tensors = pickle.dumps(map_tensors(shard, lambda tensor: tensor.tolist()))
    assert not any(library in without_tensors for library in (b"torch", b"numpy", b"pandas", b"JointModel", b"Encoder"))
    model.compute_log_likelihood(params, shard)
    assert pickle.dumps(map_tensors(shard, lambda tensor: tensor.tolist())) == without_tensors


def test_a_bound_model_is_a_pyro_module_that_can_be_pickled():
    model = bind_model("sticky-competing")
    elbo, point = TraceEnum_ELBO(max_plate_nesting=1), draw_points(model, 1)[0]
    losses = [
        elbo.loss(candidate, lambda: point_guide(model.layout, point))
        for candidate in (model, pickle.loads(pickle.dumps(model)))
    ]
    assert isinstance(model, pyro.nn.PyroModule) and losses[0] == losses[1]


@pytest.mark.parametrize(("name", "G"), [("two-markers-diagonal", 1), ("link", 1), ("two-markers-diagonal", 2)])
def test_quadrature_over_several_markers_or_a_link_equals_the_closed_form(name, G):
    """With known classes no class switches, so the switching integrator has the closed form's density."""
    model = bind_model(name, G=G, residual="common")
    cohort = replace(model.cohort, known_class=torch.arange(8) % G + 1)
    params, clock = model.unpack_params(draw_points(model, 1)), {"spacing": 1.0, "first_visit": 0.0}
    integrator = SwitchingIntegrator(
        G, model.membership, model.random_effects, model.markers, ClassProcess(model.encoder, None, None, clock)
    )
    shard = integrator.adapt_nodes(params, integrator.prepare(cohort))
    terms = integrator.compute_outcome_terms(params, shard)
    actual = integrator.sum_classes(params, integrator.compute_class_log_probs(params, shard), terms, shard)
    assert_close(
        actual, Likelihood(model, replace(cohort, events=None)).compute_log_likelihood(params), atol=1e-5, rtol=0
    )
