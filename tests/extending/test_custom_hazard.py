"""A user's ``BaselineHazard`` gives the results of independent implementations, or is rejected with the cause."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.distributions import Gamma, Normal
from scipy import optimize, stats

import pyrojlcm as pj
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS
from tests.custom_components import Gompertz

VISITS = simulate_two_classes(150, entry=True)
SUBJECTS = VISITS.groupby("id").first()
DATA = pj.JointData(VISITS, longitudinal=None, survival="Surv(entry, event_time, event) ~ x")


class PowerHazard(pj.BaselineHazard):
    """The Weibull family, through the methods that a user defines."""

    def declare_priors(self, time_scale):
        return {"log_power": Normal(0.3, 0.7)}

    def compute_log_baseline(self, params, time):
        return params["log_power"] + params["log_power"].expm1() * time.log()

    def compute_cumulative_baseline(self, params, time):
        return time ** params["log_power"].exp()


class Exponential(pj.BaselineHazard):
    def compute_log_baseline(self, params, time):
        return torch.zeros_like(time)

    def compute_cumulative_baseline(self, params, time):
        return time


def get_estimates(fit):
    return fit.estimates.set_index("term").estimate


def test_gompertz_estimates_equal_scipys():
    def compute_negative_log_likelihood(point):
        rate, slope = np.exp(point[0] + point[2] * SUBJECTS.x), np.exp(point[1])
        distribution = stats.gompertz(rate / slope, scale=1 / slope)
        time = SUBJECTS.event_time
        return (
            distribution.logsf(SUBJECTS.entry)
            - np.where(SUBJECTS.event, distribution.logpdf(time), distribution.logsf(time))
        ).sum()

    expected = optimize.minimize(compute_negative_log_likelihood, [-2, -2, 0])
    fit = pj.fit(DATA, 1, "mle", hazard=Gompertz())
    assert fit.loglik == pytest.approx(-expected.fun, abs=1e-5)
    estimates = get_estimates(fit)
    point = [*np.log(estimates[["rate", "slope"]]), estimates["x"]]
    assert fit.loglik == pytest.approx(-compute_negative_log_likelihood(point), abs=1e-9)
    assert "Gompertz(prior_sd=1.0)" in str(fit.summary())


def test_a_hazard_without_parameters_estimates_events_per_time_at_risk():
    data = pj.JointData(VISITS, longitudinal=None, survival="Surv(entry, event_time, event) ~ 1")
    expected = SUBJECTS.event.sum() / (SUBJECTS.event_time - SUBJECTS.entry).sum()
    assert get_estimates(pj.fit(data, 1, "mle", hazard=Exponential()))["rate"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["independent-effects", "sticky-competing", "value-entry"])
def test_a_custom_weibull_equals_the_built_in_one_with_switching_association_and_causes(name):
    configuration = CONFIGURATIONS[name]
    hazard = [PowerHazard(), "piecewise"] if "hazard" in configuration.options else PowerHazard()
    expected, actual = (
        pj.fit(configuration.data, mode="mle", starts=4, **configuration.options | options)
        for options in ({}, {"hazard": hazard})
    )
    assert "log_power" in set(actual.estimates.term)
    assert actual.loglik == pytest.approx(expected.loglik, abs=2e-3)
    visits = configuration.visits.query("id <= 20 and event_time > 2")
    risks = [fit.predict_risk(visits, 2, 1, draws=0).risk for fit in (actual, expected)]
    np.testing.assert_allclose(*risks, atol=1e-3)


@pytest.mark.parametrize("term", ["slope", "rate"])
def test_fixed_and_priors_are_in_the_users_units(term):
    fixed = pj.fit(DATA, 1, "mle", hazard=Gompertz(), fixed={("survival", term): 0.15})
    with_prior = pj.fit(DATA, 1, hazard=Gompertz(), priors={f"survival.log_{term}": Normal(math.log(0.15), 1e-3)})
    assert get_estimates(with_prior)[term] == pytest.approx(0.15, rel=1e-3)
    assert with_prior.loglik == pytest.approx(fixed.loglik, abs=0.05)


def test_invert_equals_the_closed_form_over_many_orders_of_magnitude():
    baseline = Gompertz().bind_cause("", None, True, {"time_scale": 5.0, "log_rate": 0.0})
    scores = torch.linspace(-1, 1, 6, dtype=torch.float64).reshape(2, 3, 1)
    params = {"log_rate": scores.flip(1), "log_slope": scores}
    natural = baseline.to_natural(params, torch.zeros(1, 1, 1))
    cumulative = torch.logspace(-9, 4, 14, dtype=torch.float64).expand(2, 3, -1)
    expected = torch.log1p(cumulative * natural["slope"] / natural["rate"]) / natural["slope"]
    actual = baseline.invert(baseline.compute_coefficients(params), cumulative)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)


def test_the_gradient_is_finite_if_only_some_subjects_enter_late():
    visits = VISITS.assign(entry=VISITS.entry.where(VISITS.id % 2 == 0, 0.0))
    data = pj.JointData(visits, longitudinal=None, survival="Surv(entry, event_time, event) ~ 1")
    actual, expected = (pj.fit(data, 1, "mle", hazard=hazard).loglik for hazard in (PowerHazard(), "weibull"))
    assert actual == pytest.approx(expected, abs=1e-5)


def test_worker_processes_get_a_class_that_they_cannot_import():
    class LocalHazard(Gompertz):
        pass

    class LocalGate(pj.Gate):
        def declare_weights(self, input_count, G):
            return [pj.Site("squares", input_count, "contrast")]

        def compute_logits(self, params, inputs):
            return params["squares"] @ inputs.square()

    data, options = CONFIGURATIONS["neural"].data, {"hazard": LocalHazard(), "gate": LocalGate(0.5), "starts": 2}
    serial, parallel = (pj.select(data, [1, 2], n_jobs=n_jobs, **options) for n_jobs in (1, 2))
    pd.testing.assert_frame_equal(parallel.table, serial.table)
    assert parallel.best.gate == "LocalGate" and "LocalHazard" in str(parallel.best.summary())
    scores = pj.cross_validate(data, 2, 1, 4, folds=2, replicates=0, n_jobs=2, **options)
    assert scores.auc.item() > 0.65


def build_hazard(**methods):
    return type("Faulty", (Gompertz,), methods)()


@pytest.mark.parametrize(
    ("hazard", "message"),
    [
        (Gompertz, r"must be an instance, such as Gompertz\(\)"),
        (pj.BaselineHazard(), "must define compute_log_baseline"),
        (Gompertz(np.float32(1)), "JSON-serializable"),
        (build_hazard(__init__=lambda self, width=1: None), "does not store its constructor argument 'width'"),
        (build_hazard(get_config=lambda self: {"width": 1}), "must return the constructor's arguments"),
        (build_hazard(declare_priors=lambda *_: None), "must return a dict"),
        (build_hazard(declare_priors=lambda *_: {"slope": Gamma(1.0, 1.0)}), "Normal or LogNormal"),
        (build_hazard(declare_priors=lambda *_: {"rate": Normal(0.0, 1.0)}), "reserved"),
        (build_hazard(declare_priors=lambda *_: {"slope": Normal(0.0, 1.0)}), "not finite near.*'slope': 0"),
        (build_hazard(compute_log_baseline=lambda _, params, time: params["b"]), "elementwise.*KeyError"),
        (build_hazard(compute_log_baseline=lambda _, params, time: params["slope"]), r"returned \(2, 3, 1\)"),
        (build_hazard(compute_log_baseline=lambda _, params, time: time), "derivative of Faulty"),
        (
            build_hazard(compute_cumulative_baseline=lambda _, p, time: (p["slope"] * time).exp() / p["slope"]),
            "must tend to 0 at time 0",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_hazard_is_rejected(hazard, message):
    with pytest.raises(pj.DataError, match=message):
        pj.fit(DATA, 1, hazard=hazard)
