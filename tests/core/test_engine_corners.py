"""Shards without events, the caller's gradient mode, and Pyro's vectorized handlers."""

from dataclasses import replace

import pandas as pd
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, TraceEnum_ELBO

import pyrojlcm as pj
from pyrojlcm.backends import shards
from pyrojlcm.inference.svi import point_guide
from tests.configurations import CONFIGURATIONS, fit_configuration


def split_sites(layout, points):
    return {slot.name: points[..., slot.span].unflatten(-1, slot.shape) for slot in layout.sampled}


def test_the_score_test_accepts_a_shard_without_events(monkeypatch):
    configuration = CONFIGURATIONS["constant"]
    visits = configuration.visits.assign(event=lambda table: table.event * (table.id > table.id.quantile(0.55)))
    fit = pj.fit(pj.JointData(visits, **configuration.formulas), 1)
    expected = fit.score_test().statistic
    monkeypatch.setattr(shards, "MAX_SHARD_SIZE", visits.id.nunique() - 1)
    sharded_fit = pj.Fit(replace(fit.record))
    assert sharded_fit.score_test().statistic == pytest.approx(expected, rel=1e-9)
    assert sharded_fit.record.fitted.shards[0].outcomes["survival"].event_indicator is None


def test_switching_predictions_work_in_inference_mode():
    fit, visits = fit_configuration("sticky-competing"), CONFIGURATIONS["sticky-competing"].visits
    with torch.inference_mode():
        actual = fit.predict_risk(visits, 1, 2, draws=2)
    pd.testing.assert_frame_equal(actual, fit.predict_risk(visits, 1, 2, draws=2))


def test_switching_without_random_effects_accepts_vectorized_particles():
    configuration = CONFIGURATIONS["sticky-competing"]
    data = pj.JointData(configuration.visits, **configuration.formulas | {"random": "~ 0"})
    model = pj.model(data, **configuration.options)
    losses = [
        TraceEnum_ELBO(count, max_plate_nesting=1, vectorize_particles=True).loss(
            model, lambda: point_guide(model.layout, model.layout.start)
        )
        for count in (1, 3)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-12)


@pytest.mark.parametrize(("name", "site"), [("constant", "class"), ("sticky-competing", "class_0")])
def test_parallel_predictive_pairs_each_draw_with_its_parameters(name, site):
    record = fit_configuration(name).record
    samples = split_sites(record.model.layout, record.point.repeat(2, 1))
    samples["membership.coefficients"][:, 0, 0] = torch.tensor([30.0, -30.0])
    model = poutine.uncondition(record.model.bind(record.data.cohort))
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        drawn = Predictive(model, samples, parallel=True)()
    assert drawn[site].reshape(2, -1).double().mean(1).tolist() == [0, 1]
    assert drawn["y"].reshape(2, -1).shape[1] == len(record.data.cohort.markers[0].value)


def test_simulated_markers_follow_the_class_sites_also_with_known_classes():
    record = fit_configuration("sticky-competing").record
    cohort = replace(record.data.cohort, known_class=torch.full((len(record.data.cohort),), 2))
    values = split_sites(record.model.layout, record.point.clone())
    values["y.class_coefficients"][:, 0] = torch.tensor([-50.0, 50.0])
    with torch.random.fork_rng():
        trace = poutine.trace(poutine.condition(poutine.uncondition(record.model.bind(cohort)), values)).get_trace()
    rows = cohort.markers[0]
    first_values = trace.nodes["y"]["value"][torch.searchsorted(rows.subject, torch.arange(len(cohort)))]
    assert torch.equal((first_values > rows.value.mean()).long(), trace.nodes["class_0"]["value"])


def test_a_first_call_in_inference_mode_leaves_the_model_differentiable():
    model = pj.model(CONFIGURATIONS["constant"].data, 2)
    with torch.random.fork_rng(), torch.inference_mode():
        model()
    point = model.layout.start.clone().requires_grad_()
    loss = TraceEnum_ELBO(max_plate_nesting=1).differentiable_loss(model, lambda: point_guide(model.layout, point))
    assert torch.autograd.grad(loss, point)[0].abs().sum() > 0
