"""Pyro's own inference on ``pj.model``, and ``pj.import_samples`` of its draws."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import HMC, MCMC, NUTS, SVI, Predictive, TraceEnum_ELBO, autoguide, infer_discrete
from pyro.infer.inspect import get_model_relations

import pyrojlcm as pj
from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.backends.objective import Objective
from pyrojlcm.events.submodel import censor_at_entry
from pyrojlcm.inference.svi import point_guide
from pyrojlcm.marginalization.switching import SwitchingIntegrator
from tests.bayes.fits import build_small_data, fit_default_posterior
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, fit_configuration


@pytest.fixture(autouse=True)
def isolate_pyro():
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def split_sites(layout, points):
    """Return copies, since a guide trains its initial values in place."""
    return {slot.name: points[..., slot.span].unflatten(-1, slot.shape).clone() for slot in layout.sampled}


def bind_configuration(name):
    """Return a configuration's Pyro model, and the sites' values at its fitted optimum."""
    configuration, record = CONFIGURATIONS[name], fit_configuration(name).record
    return pj.model(configuration.data, **configuration.options), split_sites(record.model.layout, record.point)


def test_imported_draws_give_the_same_fit_whatever_each_chains_class_order(tmp_path):
    expected = fit_default_posterior()
    layout, draws = expected.record.model.layout, expected.record.draws.clone()
    draws[::2] = layout.permute(draws[::2].flatten(0, 1), torch.tensor([1, 0])).reshape(draws[::2].shape)
    fit = pj.import_samples(
        build_small_data(), split_sites(layout, draws) | {"class": torch.zeros(3)}, 2, gate="logistic"
    )
    assert fit.converged
    np.testing.assert_allclose(fit.estimates[["estimate", "se"]], expected.estimates[["estimate", "se"]], rtol=1e-9)
    assert (fit.bic, fit.loo().elpd) == pytest.approx((expected.bic, expected.loo().elpd))
    fit.save(tmp_path / "model")
    assert "from imported draws" in str(pj.load(tmp_path / "model").summary())


@pytest.mark.parametrize("name", ["neural", "pinned", "sticky-competing"])
def test_every_kind_of_model_is_imported(name):
    configuration, expected = CONFIGURATIONS[name], fit_configuration(name, "bayes")
    samples = split_sites(expected.record.model.layout, expected.record.draws)
    with pytest.warns(pj.ConvergenceWarning, match="Import more draws"):
        fit = pj.import_samples(configuration.data, samples, **configuration.options)
    np.testing.assert_allclose(fit.estimates.estimate, expected.estimates.estimate, atol=1e-9)
    assert fit.n_parameters == pytest.approx(expected.n_parameters, abs=3)


def test_draws_of_pyros_mcmc_are_imported():
    expected, model = fit_default_posterior(), pj.model(build_small_data(), 2, gate="logistic")
    initial_values = split_sites(model.layout, expected.record.point)
    kernel = NUTS(
        model, max_tree_depth=3, max_plate_nesting=1, init_strategy=autoguide.init_to_value(values=initial_values)
    )
    mcmc = MCMC(kernel, num_samples=25, warmup_steps=25, disable_progbar=True)
    mcmc.run()
    with pytest.warns(pj.ConvergenceWarning, match="not converged"):
        fit = pj.import_samples(build_small_data(), mcmc.get_samples(), 2, gate="logistic")
    assert ((fit.estimates.estimate - expected.estimates.estimate).abs() < 2.5 * expected.estimates.se).all()
    assert (fit.estimates.se > 0).all()


@pytest.mark.filterwarnings("ignore:The chains have not converged")
@pytest.mark.parametrize(("name", "step_count"), [("constant", 40), ("sticky-competing", 2)])
def test_draws_of_an_autoguide_under_enumeration_are_imported(name, step_count):
    (model, initial_values), configuration = bind_configuration(name), CONFIGURATIONS[name]
    parameters = poutine.block(model, expose=[*initial_values])
    guide = autoguide.AutoNormal(
        parameters, init_loc_fn=autoguide.init_to_value(values=initial_values), init_scale=0.01
    )
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.003}), TraceEnum_ELBO(max_plate_nesting=1))
    losses = [svi.step() for _ in range(step_count)]
    fit = pj.import_samples(configuration.data, Predictive(guide, num_samples=20)(), **configuration.options)
    assert np.isfinite(losses).all()
    assert fit.loglik == pytest.approx(fit_configuration(name).loglik, abs=2)


def test_infer_discrete_gives_the_most_probable_classes():
    model, site_values = bind_configuration("logistic-competing-entry")
    decoded = infer_discrete(poutine.condition(model, site_values), first_available_dim=-2, temperature=0)
    classes = poutine.trace(decoded).get_trace().nodes["class"]["value"]
    assert (classes + 1).tolist() == fit_configuration("logistic-competing-entry").classes.tolist()


def test_predictive_draws_classes_and_events_given_survival_to_entry():
    visits = simulate_two_classes(300, entry=True, scale=(1.0, 9.0))
    data = pj.JointData(visits, survival="Surv(entry, event_time, event) ~ 1")
    record = pj.fit(data, 2).record
    samples = split_sites(record.model.layout, record.point.expand(200, -1))
    drawn = Predictive(poutine.uncondition(pj.model(data, 2)), samples)()
    observed_proportion = (visits.groupby("id").truth.first() == 2).mean()
    population_proportions = record.facts["classification"]["gate_shares"]
    simulated_proportion = drawn["class"].double().mean().item()
    assert (
        min(abs(simulated_proportion - proportion) for proportion in (observed_proportion, 1 - observed_proportion))
        < 0.02
    )
    assert min(abs(simulated_proportion - proportion) for proportion in population_proportions) > 0.05
    assert (drawn["survival"][..., 0] > data.cohort.events.entry).all()


def test_the_graph_that_render_model_draws_links_the_class_to_each_outcome():
    relations = get_model_relations(bind_configuration("constant")[0])
    assert set(relations["observed"]) == {"y", "survival"}
    assert relations["sample_sample"]["class"] == ["membership.coefficients"]
    assert all("class" in relations["sample_sample"][site] for site in relations["observed"])


def bind_subjects(name, subject_indices):
    """Return a configuration's Pyro model of some subjects, its fitted record, and the sites at the optimum."""
    record = fit_configuration(name).record
    model = record.model.bind(record.data.cohort.take(subject_indices))
    return model, record, split_sites(record.model.layout, record.point)


@pytest.mark.parametrize(
    ("name", "edges"),
    [
        ("constant", ['"membership.coefficients" -> class', "class -> y", "class -> survival"]),
        ("value-entry", ["class -> survival", '"y.effects_diagonal" -> survival']),
        ("sticky-competing", ["class_0 -> class_1", '"persistence.log_rate" -> class_1', '"node" -> outcomes_1']),
    ],
)
def test_render_model_draws_the_dependencies(name, edges):
    source = pyro.render_model(bind_subjects(name, torch.arange(5))[0]).source
    assert all(edge in source for edge in edges)


def test_infer_discrete_samples_class_paths_from_their_posterior():
    copy_count, subject_indices = 400, torch.arange(5)
    model, _, site_values = bind_subjects("sticky-competing", subject_indices.repeat(copy_count))
    # A larger residual SD makes the classes uncertain.
    site_values["y.log_residual_sd"] += 1.5
    trace = poutine.trace(infer_discrete(poutine.condition(model, site_values), first_available_dim=-2)).get_trace()
    likelihood = Likelihood(model, model.cohort.take(subject_indices))
    params = poutine.condition(model.sample_params, site_values)()[0]
    expected = likelihood.map_shards(SwitchingIntegrator.compute_class_posterior, params)[0, 1]
    occasions = zip(likelihood.occasions.subject, likelihood.occasions.step, strict=True)
    actual = [trace.nodes[f"class_{step}"]["value"][subject::5].double().mean() for subject, step in occasions]
    assert ((expected > 0.1) & (expected < 0.9)).any()
    assert ((torch.stack(actual) - expected).abs() < 4 * (expected * (1 - expected) / copy_count).sqrt() + 0.005).all()


@pytest.mark.filterwarnings("ignore:The chains have not converged")
def test_mcmc_under_switching_targets_the_objective():
    model, record, site_values = bind_subjects("sticky-competing", torch.arange(6))
    kernel = HMC(
        model,
        step_size=1e-3,
        num_steps=1,
        adapt_step_size=False,
        max_plate_nesting=1,
        init_strategy=autoguide.init_to_value(values=site_values),
    )
    mcmc = MCMC(
        kernel,
        num_samples=4,
        warmup_steps=0,
        disable_progbar=True,
        hook_fn=lambda kernel, sample, *_: energies.append(kernel.potential_fn(sample).item()),
    )
    energies = []
    mcmc.run()
    fit = pj.import_samples(record.data, mcmc.get_samples(), **CONFIGURATIONS["sticky-competing"].options)
    objective_values = [
        Objective(model, model.cohort).compute_value(point[None]).item() for point in fit.record.draws[0]
    ]
    assert len(set(energies)) > 1
    np.testing.assert_allclose(objective_values, -np.array(energies), atol=1e-6)


@pytest.mark.parametrize("name", ["sticky-competing", "independent-effects", "value-entry"])
def test_predictive_draws_dynamic_outcomes_with_the_models_risk_and_marker_mean(name):
    copy_count = 1500
    subject_index = fit_configuration(name).record.data.cohort.markers[0].subject.bincount().argmax()
    model, record, site_values = bind_subjects(name, subject_index.repeat(copy_count))
    entry = model.cohort.events.entry[0].item()
    events = replace(model.cohort.events, time=model.cohort.events.entry + 6, cause=model.cohort.events.cause * 0)
    model = model.bind(replace(model.cohort, events=events))
    drawn = Predictive(poutine.uncondition(model), {site: value[None] for site, value in site_values.items()})()
    time, cause = drawn["survival"].reshape(copy_count, 2).T
    marker = drawn["y"].reshape(copy_count, -1)

    # The references condition on survival to entry, and on nothing else.
    subject = model.cohort.take(torch.tensor([0]))
    rows, entry_likelihood = subject.markers[0], record.bind(censor_at_entry(subject.drop_markers()))
    weights, means, _ = entry_likelihood.compute_marker_moments(record.estimate, 0, rows.subject, rows.time)
    assert ((marker.mean(0) - (weights * means).sum(1)[0]).abs() < 4 * marker.std(0) / copy_count**0.5).all()
    history = record.bind(censor_at_entry(subject.truncate_at(entry).drop_markers()))
    risk = history.compute_incidence(record.estimate, entry, time.new_tensor([entry + 3]))[0, 0, 0, 0]
    has_event = ((time <= entry + 3) & (cause == 1)).double()
    assert abs(has_event.mean() - risk) < 4 * (risk * (1 - risk) / copy_count).sqrt()
    assert (time > entry).all()

    # At the parameters that generated the data the score has mean zero, which tests the outcomes' dependence too.
    cohort = model.survival.with_observed(model.cohort, drawn["survival"].reshape(copy_count, 2))
    objective = Objective(model, model.markers[0].with_observed(cohort, marker.flatten()))
    objective.adapt(record.point)
    scores = torch.cat(objective.map_scores(record.point, lambda scores: scores), 1)
    assert (scores.sum(1).abs() < 4 * scores.norm(dim=1) + 0.01).all()
    if name == "sticky-competing":  # the marker follows the sampled classes
        is_second = drawn["class_1"].flatten() == 1
        mean_difference = marker[is_second, 1].mean() - marker[~is_second, 1].mean()
        assert mean_difference.item() == pytest.approx((means[0, 1, 1] - means[0, 0, 1]).item(), abs=0.25)


def test_conditioning_on_another_marker_gives_the_density_of_those_data():
    model, record, _ = bind_subjects("value-entry", torch.arange(5))
    marker = model.markers[0].get_observed(model.cohort) + 0.5
    expected = Objective(model, model.markers[0].with_observed(model.cohort, marker)).compute_value(record.point[None])
    conditioned = poutine.condition(model, {"y": marker})
    loss = TraceEnum_ELBO(max_plate_nesting=1).loss(conditioned, lambda: point_guide(model.layout, record.point))
    assert -loss == pytest.approx(expected.item(), rel=1e-9)


def test_outcomes_that_cannot_be_conditioned_or_drawn_separately_are_refused():
    model = bind_subjects("sticky-competing", torch.arange(5))[0]
    conditioned = poutine.condition(model, {"y": model.markers[0].get_observed(model.cohort) + 0.5})
    with pytest.raises(ValueError, match="cannot be conditioned"):
        poutine.trace(conditioned).get_trace().log_prob_sum()
    model, _, site_values = bind_subjects("value-entry", torch.arange(5))
    observed = {"y": model.markers[0].get_observed(model.cohort)}
    with pytest.raises(pj.DataError, match="drawn jointly"):
        poutine.condition(poutine.uncondition(model), site_values | observed)()


@pytest.mark.parametrize(
    ("transform_samples", "G", "message"),
    [
        (lambda samples: [samples], 2, "dict of tensors"),
        (lambda samples: {name: samples[name] for name in list(samples)[1:]}, 2, "lacks the sites 'membership"),
        (lambda samples: samples | {"y.log_sd_ratio": samples["survival.log_rate"]}, 2, "model lacks the sites"),
        (lambda samples: samples, 3, r"shape \(\[chains,\] draws, 2, 2\)"),
        (lambda samples: samples | {"survival.log_rate": samples["survival.log_rate"][:2]}, 2, "differ in their"),
        (lambda samples: {name: value * np.nan for name, value in samples.items()}, 2, "NaN"),
        (lambda samples: {name: value[0, :2] for name, value in samples.items()}, 2, "at least 4 draws"),
    ],
)
def test_samples_of_another_model_are_refused(transform_samples, G, message):
    record = fit_default_posterior().record
    with pytest.raises(pj.DataError, match=message):
        pj.import_samples(
            build_small_data(), transform_samples(split_sites(record.model.layout, record.draws)), G, gate="logistic"
        )
