"""The objective against brute force and against Pyro, and the maps between parameter scales."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import TraceEnum_ELBO
from scipy import stats

import pyrojlcm as pj
from pyrojlcm.backends import shards
from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.backends.objective import Objective
from pyrojlcm.events.submodel import censor_at_entry
from pyrojlcm.inference.svi import point_guide
from tests.binding import bind_likelihood
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, STATIC
from tests.core import brute_force
from tests.core.references import draw_random_point
from tests.custom_components import Gompertz

WITHOUT_FIXED_PARAMETERS = [name for name in STATIC if name != "pinned"]


def build_likelihood(name, **options):
    configuration = CONFIGURATIONS[name]
    return bind_likelihood(configuration.data, **configuration.options | options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in STATIC if name != "own-gate-piecewise"),
        ("constant", {"G": 1}),
        ("constant", {"G": 3, "hazard": "piecewise", "class_hazards": "proportional"}),
        ("link", {"G": 3, "residual": "specific", "covariance": "proportional"}),
        ("free-variances", {"diagonal": True, "hazard": "splines"}),
        ("logistic-competing-entry", {"class_hazards": ["common", "proportional"]}),
    ],
)
def test_equals_a_dense_likelihood(name, options):
    likelihood, visits = build_likelihood(name, **options), CONFIGURATIONS[name].visits
    point = draw_random_point(likelihood.model, 1)
    actual = likelihood.compute_log_likelihood(likelihood.model.unpack_params(point[None]))[0, :12]
    first_visits = visits[visits.id.isin(likelihood.cohort.ids[:12])]
    np.testing.assert_allclose(
        actual, brute_force.compute_log_likelihoods(likelihood.model, point, first_visits), rtol=1e-9
    )


@pytest.mark.parametrize("hazard", ["weibull", "piecewise", "splines", Gompertz(prior_sd=1.5)], ids=str)
def test_an_entry_at_zero_and_an_exit_beyond_the_fitted_range_equal_a_dense_likelihood(hazard):
    visits = simulate_two_classes(40, entry=True)
    data = pj.JointData(visits, survival="Surv(entry, event_time, event) ~ trt")
    model, cohort = bind_likelihood(data, 2, hazard=hazard).model, data.cohort.take(torch.arange(4))
    entry, time = cohort.events.entry * torch.tensor([0, 1, 0, 1]), cohort.events.time + data.cohort.events.time.max()
    cohort = replace(cohort, events=replace(cohort.events, entry=entry, time=time))
    subjects = pd.DataFrame({"id": cohort.ids, "entry": entry, "event_time": time})
    visits, point = visits.drop(columns=["entry", "event_time"]).merge(subjects), draw_random_point(model, 1)
    actual = Likelihood(model, cohort).compute_log_likelihood(model.unpack_params(point[None]))[0]
    np.testing.assert_allclose(actual, brute_force.compute_log_likelihoods(model, point, visits), rtol=1e-9)


def test_a_non_normal_prior_of_network_weights_has_its_density():
    default_model = build_likelihood("neural").model
    model = build_likelihood("neural", priors={"membership.layer1": pyro.distributions.StudentT(3.0, 0.5, 2.0)}).model
    point = draw_random_point(model, 1)[None]
    weights = model.unpack_params(point)["membership"]["layer1"]
    expected = (stats.t.logpdf(weights, 3.0, 0.5, 2.0) - stats.norm.logpdf(weights)).sum()
    assert (model.compute_log_prior(point) - default_model.compute_log_prior(point)).item() == pytest.approx(expected)


def test_the_em_objective_is_the_objective_minus_the_entropy_of_the_responsibilities():
    likelihood = build_likelihood("logistic-competing-entry")
    objective, point = Objective(likelihood.model, likelihood.cohort), draw_random_point(likelihood.model, 1)[None]
    responsibilities = objective.compute_class_posterior(point)
    value, gradient = objective.compute_value_and_gradient(point)
    entropy = stats.entropy(responsibilities[0]).sum()
    assert entropy > 1
    torch.testing.assert_close(
        objective.compute_value_and_gradient(point, responsibilities), (value - entropy, gradient)
    )


@given(seed=st.integers(0, 10**6), log_residual=st.floats(-5, 1))
def test_ragged_visits_and_a_tiny_residual_variance_lose_no_precision(seed, log_residual):
    visits = simulate_two_classes(12, 3).sample(frac=0.5, random_state=seed).assign(square=lambda table: table.time**2)
    visits.loc[visits.id == visits.id.min(), "y"] = np.nan
    likelihood = bind_likelihood(pj.JointData(visits, longitudinal="y ~ time + square", random="~ time + square"), 2)
    layout = likelihood.model.layout
    point = draw_random_point(likelihood.model, seed)
    point[next(slot.span for slot in layout.slots if slot.name == "y.log_residual_sd")] = log_residual
    actual = likelihood.compute_log_likelihood(likelihood.model.unpack_params(point[None]))[0]
    np.testing.assert_allclose(actual, brute_force.compute_log_likelihoods(likelihood.model, point, visits), rtol=1e-7)


@pytest.mark.parametrize("mode", ["map", "mle"])
@pytest.mark.parametrize(("name", "G"), [*((name, 2) for name in STATIC), ("constant", 1)])
def test_equals_the_enumerated_elbo(name, G, mode):
    likelihood = build_likelihood(name, mode=mode, G=G)
    model, objective = likelihood.model, Objective(likelihood.model, likelihood.cohort)
    point = draw_random_point(model, 2).requires_grad_()
    loss = TraceEnum_ELBO(max_plate_nesting=1).differentiable_loss(
        model.bind(likelihood.cohort), lambda: point_guide(model.layout, point)
    )
    value, gradient = objective.compute_value_and_gradient(point.detach()[None])
    assert -loss.item() == pytest.approx(value.item(), rel=1e-9)
    torch.testing.assert_close(-torch.autograd.grad(loss, point)[0] * objective.free, gradient[0], rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", ["neural", "logistic-competing-entry", "link"])
def test_the_sharded_hessian_equals_differences_of_unsharded_gradients(name, monkeypatch):
    likelihood = build_likelihood(name)
    unsharded, point = Objective(likelihood.model, likelihood.cohort), draw_random_point(likelihood.model, 3)
    steps = 1e-5 * torch.eye(len(point), dtype=torch.float64)[unsharded.free]
    differences = (
        unsharded.compute_value_and_gradient(point - steps)[1] - unsharded.compute_value_and_gradient(point + steps)[1]
    ) / 2e-5
    monkeypatch.setattr(shards, "MAX_SHARD_SIZE", 100)
    sharded = Objective(likelihood.model, likelihood.cohort)
    assert len(sharded.full_likelihood.shards) > 1
    torch.testing.assert_close(sharded.compute_information(point), differences[:, unsharded.free], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", WITHOUT_FIXED_PARAMETERS)
def test_renumbering_splitting_and_the_users_units_keep_the_likelihood(name):
    likelihood = build_likelihood(name, gate="logistic", G=3)
    model, point = likelihood.model, draw_random_point(likelihood.model, 4)[None]
    expected = likelihood.compute_log_likelihood(model.unpack_params(point))
    renumbered = model.layout.permute(point, torch.tensor([2, 0, 1]))
    for equivalent in (renumbered, model.canonicalize(point), model.from_natural(model.to_natural(point))):
        torch.testing.assert_close(likelihood.compute_log_likelihood(model.unpack_params(equivalent)), expected)
    torch.testing.assert_close(model.compute_log_prior(renumbered), model.compute_log_prior(point))
    four_class_model = model.build_variant(G=4)
    split = four_class_model.transfer_params(model, point[0], [0, 1, 2, 1])
    torch.testing.assert_close(
        Likelihood(four_class_model, likelihood.cohort).compute_log_likelihood(
            four_class_model.unpack_params(split[None])
        ),
        expected,
    )


def test_a_user_defined_guide_reaches_the_fitted_optimum():
    data = CONFIGURATIONS["trajectories-alone"].data
    model, fit = pj.model(data, 2, gate="logistic"), pj.fit(data, 2, gate="logistic")
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        guide = pyro.infer.autoguide.AutoDelta(pyro.poutine.block(model, hide=["class"]))
        optimizer = pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.99})
        svi = pyro.infer.SVI(model, guide, optimizer, TraceEnum_ELBO(max_plate_nesting=1))
        losses = [svi.step() for _ in range(400)]
    expected = Objective(fit.record.model, data.cohort).compute_value(fit.record.point[None]).item()
    assert -losses[-1] == pytest.approx(expected, abs=0.1)
    assert isinstance(model.membership.gate, pyro.nn.PyroModule)


@pytest.mark.parametrize("name", ["free-variances", "splines-proportional", "logistic-competing-entry", "link"])
def test_outcome_samples_follow_their_log_prob(name):
    """At the parameters that generated the data, the score has mean zero."""
    record = pj.fit(CONFIGURATIONS[name].data, **CONFIGURATIONS[name].options | {"gate": "logistic"}).record
    model, cohort = record.model, record.data.cohort
    cohort = cohort.take(torch.arange(len(cohort)).repeat(12))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        guide = pyro.poutine.trace(lambda: point_guide(model.layout, record.point)).get_trace()
        drawn = pyro.poutine.trace(pyro.poutine.uncondition(pyro.poutine.replay(model.bind(cohort), guide))).get_trace()
    for outcome in model.outcomes:
        cohort = outcome.with_observed(cohort, drawn.nodes[outcome.name]["value"])
    (scores,) = Objective(model, cohort).map_scores(record.point, lambda scores: scores)
    assert (scores.sum(1).abs() < 4 * scores.norm(dim=1) + 0.01).all()

    drawn.compute_log_prob()
    classes, params = drawn.nodes["class"]["value"], record.estimate
    for outcome in model.outcomes:
        log_density = outcome.compute_log_density(params[outcome.name], outcome.prepare(cohort))[0]
        if outcome is model.survival:
            log_density = (
                log_density
                - outcome.compute_log_density(params[outcome.name], outcome.prepare(censor_at_entry(cohort)))[0]
            )
        torch.testing.assert_close(
            drawn.nodes[outcome.name]["log_prob"], log_density[classes, torch.arange(len(cohort))]
        )
