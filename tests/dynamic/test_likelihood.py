"""Limits, invariances and the Pyro models of the dynamic likelihoods."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import TraceEnum_ELBO
from torch.testing import assert_close

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.backends.objective import Objective
from pyrojlcm.data.cohort import Events
from pyrojlcm.inference.svi import point_guide
from pyrojlcm.marginalization.quadrature_rules import NODE_COUNTS_BY_LEVEL
from pyrojlcm.models.surrogates import build_initialization_models
from tests.dynamic.cases import CASES, build_case, build_point, truncate_at_landmark

RATE = ("membership", "switching_rate")
TIMES = torch.tensor([2.0, 4.5], dtype=torch.float64)


def compute_log_likelihood(case, overrides=None):
    likelihood = Likelihood(case.model, case.data.cohort)
    params = case.model.unpack_params(build_point(case.model, overrides)[None])
    likelihood.adapt(params, refine=True)
    return likelihood.compute_log_likelihood(params)


@pytest.mark.parametrize(("rate", "limit"), [(1e3, "independent"), (1e-40, None)])
def test_sticky_tends_to_independent_and_to_static(rate, limit):
    sticky, limit_case = (build_case("independent-effects", switching=kind) for kind in ("sticky", limit))
    assert_close(compute_log_likelihood(sticky, {RATE: (rate,)}), compute_log_likelihood(limit_case), atol=4e-3, rtol=0)


@pytest.mark.parametrize("hazard", ["weibull", "piecewise", "splines"])
def test_a_zero_association_equals_the_closed_form(hazard):
    case = build_case("value-entry", hazard=hazard)
    point = build_point(case.model, {("survival", "association"): (0, 0)})
    closed_form_model = case.model.build_variant(association=None)
    expected = Likelihood(closed_form_model, case.data.cohort).compute_log_likelihood(
        closed_form_model.unpack_params(closed_form_model.transfer_params(case.model, point)[None])
    )
    assert_close(compute_log_likelihood(case, {("survival", "association"): (0, 0)}), expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("is_enumerated", [True, False])
def test_the_pyro_model_has_the_same_density(name, is_enumerated):
    case = build_case(name)
    cohort, points = case.data.cohort.take(torch.arange(6)), torch.stack([case.point, case.point + 0.02])
    likelihood = Likelihood(case.model, cohort)
    bound_model = case.model.bind(cohort)
    objective = Objective(case.model, cohort)
    starts = pyro.plate("start", 2, dim=-2)

    def model():
        with starts:
            bound_model() if is_enumerated else objective.pyro_model(None)

    def guide():
        with starts:
            point_guide(case.model.layout, points[:, None])

    expected = (
        likelihood.compute_log_likelihood(case.model.unpack_params(points)).sum()
        + case.model.compute_log_prior(points).sum()
    )
    elbo = TraceEnum_ELBO(max_plate_nesting=2, strict_enumeration_warning=is_enumerated)
    assert -elbo.loss(model, guide) == pytest.approx(expected.item(), abs=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_a_subjects_results_are_independent_of_other_subjects(name):
    case = build_case(name)
    cohort = truncate_at_landmark(case.data.cohort.take(torch.arange(8)), 0.5)
    assert (cohort.visits.subject.bincount(minlength=8) == 0).any()
    cohort_likelihood = case.build_likelihood(cohort)
    risk = cohort_likelihood.compute_incidence(case.params, 0.5, TIMES)
    log_likelihoods = cohort_likelihood.compute_log_likelihood(case.params)
    for i in range(4):
        subject_likelihood = case.build_likelihood(cohort.take(torch.tensor([i])))
        assert_close(subject_likelihood.compute_incidence(case.params, 0.5, TIMES)[..., 0], risk[..., i])
        assert_close(subject_likelihood.compute_log_likelihood(case.params)[:, 0], log_likelihoods[:, i])


@pytest.mark.parametrize("name", CASES)
def test_a_known_class_applies_at_every_occasion(name):
    case = build_case(name)
    cohort = replace(case.data.cohort.take(torch.arange(6)), known_class=torch.full((6,), 2))
    assert (case.build_likelihood(cohort).compute_class_posterior(case.params)[0, 1] > 1 - 1e-12).all()
    static = case.model.build_variant(switching=None)
    params = static.unpack_params(static.transfer_params(case.model, case.point)[None])
    baseline_cohort = truncate_at_landmark(cohort, 0.0).drop_markers()
    static_likelihood = Likelihood(static, baseline_cohort)
    static_likelihood.adapt(params, refine=True)
    assert_close(
        case.build_likelihood(baseline_cohort).compute_incidence(case.params, 0.0, TIMES),
        static_likelihood.compute_incidence(params, 0.0, TIMES),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.parametrize("name", CASES)
def test_relabeling_keeps_the_likelihood_and_natural_parameters_round_trip(name):
    case = build_case(name)
    swapped = replace(case, point=case.model.layout.permute(case.point[None], torch.tensor([1, 0]))[0])
    assert_close(
        swapped.take_first_subjects(10)[0].compute_log_likelihood(swapped.params),
        case.take_first_subjects(10)[0].compute_log_likelihood(case.params),
    )
    assert_close(case.model.from_natural(case.model.to_natural(case.point[None]))[0], case.point)


def test_the_levels_for_distant_modes_agree_with_the_finest_rule():
    case = build_case("sticky-varying")
    overrides = {("longitudinal", "sd(Intercept)"): (4.0,), ("longitudinal", "residual_sd"): (0.35,)}
    case = replace(case, point=build_point(case.model, overrides | {("longitudinal", "time"): (-0.1, 0.1)}))
    likelihood = case.build_likelihood(case.data.cohort)
    integrator, (shard,) = case.model.integrator, likelihood.shards
    partition = integrator.build_partition(shard.nodes, shard.nodes.levels * 0 + len(NODE_COUNTS_BY_LEVEL) - 1)
    expected = integrator.integrate(case.params, shard, integrator.build_integrand(case.params, shard), partition)
    assert shard.nodes.levels.max() >= 4
    assert_close(likelihood.compute_log_likelihood(case.params), expected[:, 0], atol=4e-3, rtol=0)


def test_the_finite_difference_hessian_and_frozen_outcome_terms_are_exact():
    case = build_case("sticky-value-competing")
    differenced, exact = (Objective(case.model, case.data.cohort.take(torch.arange(15))) for _ in range(2))
    exact.is_dynamic = False  # the Hessian by autograd
    for objective in differenced, exact:
        objective.adapt(case.point)
    assert_close(
        differenced.compute_information(case.point), exact.compute_information(case.point), atol=1e-3, rtol=1e-4
    )
    gate_mask = case.model.layout.get_submodel_mask("membership")
    perturbed = (case.point + 0.3 * gate_mask)[None]
    assert_close(
        differenced.freeze_outcome_params(case.point, gate_mask).compute_value(perturbed),
        differenced.compute_value(perturbed),
    )


@pytest.mark.parametrize(
    ("name", "entry"),
    [("sticky-value-competing", 0.0), ("value-entry", 0.0), ("value-entry", 1.5), ("effects-varying-competing", 0.0)],
)
def test_replicated_follow_up_has_the_predicted_risk(name, entry):
    case, copy_count = build_case(name), 3000
    subject = case.data.cohort.take(torch.tensor([0])).truncate_at(0.0).drop_markers()
    expected = (
        case.build_likelihood(truncate_at_landmark(subject, entry))
        .compute_incidence(case.params, entry, TIMES)[0, 0, 0, 0]
        .item()
    )
    copies = truncate_at_landmark(subject.take(torch.zeros(copy_count)), 0.0)
    copies = replace(
        copies, events=replace(copies.events, entry=copies.events.entry + entry, time=copies.events.time + 3)
    )
    events = Likelihood(case.model, copies).simulate(case.params, torch.Generator().manual_seed(0)).events
    observed = ((events.time <= TIMES[0]) & (events.cause == 1)).double().mean().item()
    assert abs(observed - expected) < 3.5 * (expected * (1 - expected) / copy_count) ** 0.5


@pytest.mark.parametrize("name", ["independent-effects", "value-entry"])
def test_replicated_markers_are_drawn_given_the_follow_up(name):
    case, draw_count = build_case(name), 1500
    cohort = case.data.cohort.take(torch.tensor([0]))
    cohort = replace(cohort, events=Events(cohort.events.entry * 0, cohort.events.time, torch.tensor([1])))
    rows = cohort.markers[0]
    class_probs, means, _ = case.build_likelihood(cohort.drop_markers()).compute_marker_moments(
        case.params, 0, rows.subject, rows.time
    )
    drawn = case.build_likelihood(cohort).replicate(
        case.model.unpack_params(case.point.expand(draw_count, -1)), torch.Generator().manual_seed(0)
    )["y"]
    assert ((drawn.mean(0) - (class_probs * means).sum(1)[0]).abs() < 3.5 * drawn.std(0) / draw_count**0.5).all()


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.floats(0.2, 9.0), st.booleans())
def test_missed_visits_fill_the_schedule(end_time, as_list):
    case = build_case("sticky-varying")
    model = case.model.build_variant(schedule=tuple(map(float, range(10))) if as_list else 1.0)
    cohort = case.data.cohort.take(torch.arange(6))
    occasions = model.prepare(
        replace(cohort, events=None), torch.full((6,), round(end_time, 2), dtype=torch.float64)
    ).chain.occasions
    for i in range(6):
        visit_times = cohort.visits.time[cohort.visits.subject == i].numpy()
        assert occasions.time[occasions.subject == i].tolist() == list(
            np.arange(visit_times[0], max(round(end_time, 2), visit_times[-1] + 1))
        )


@pytest.mark.parametrize("name", ["varying", "value-entry", "sticky-value-competing"])
def test_the_pyro_model_and_the_replicates_condition_on_known_classes(name):
    case, known_class = build_case(name), torch.arange(6) % 3
    cohort = replace(case.data.cohort.take(torch.arange(6)), known_class=known_class)
    likelihood = Likelihood(case.model, cohort)
    expected = likelihood.compute_log_likelihood(case.params).sum() + case.model.compute_log_prior(case.point[None])
    elbo = TraceEnum_ELBO(max_plate_nesting=1)
    loss = elbo.loss(case.model.bind(cohort), lambda: point_guide(case.model.layout, case.point))
    assert -loss == pytest.approx(expected.item(), abs=1e-7)
    drawn = likelihood.replicate(case.model.unpack_params(case.point.expand(30, -1)), torch.Generator().manual_seed(0))
    unit_class = known_class[likelihood.get_units()[0]]
    for key in "class", "marker_class":
        assert (drawn[key] + 1 == unit_class)[:, unit_class > 0].all()


@pytest.mark.parametrize("name", ["varying", "value-entry", "sticky-value-competing"])
def test_frozen_terms_keep_the_outcome_parameters_at_which_they_were_computed(name):
    case = build_case(name)
    likelihood, perturbed = case.take_first_subjects(6)[0], case.model.unpack_params(case.point[None] + 0.1)
    outcome_params = {outcome.name: case.params[outcome.name] for outcome in case.model.outcomes}
    assert_close(
        likelihood.freeze_outcome_params(case.params).compute_log_likelihood(perturbed),
        likelihood.compute_log_likelihood(perturbed | outcome_params),
    )


def test_the_surrogate_is_a_lower_bound_that_is_exact_for_known_classes():
    case = build_case("sticky-varying")
    surrogate, cohort = build_initialization_models(case.model)[0], case.data.cohort
    is_known = torch.arange(len(cohort)) % 2 == 1
    cohort = replace(cohort, known_class=2 * is_known)
    bound = Likelihood(surrogate, cohort).compute_log_likelihood(case.params)[0]
    gaps = case.build_likelihood(cohort).compute_log_likelihood(case.params)[0] - bound
    assert gaps[is_known].abs().max() < 1e-4
    assert gaps.min() > -case.model.integrator.tolerance
