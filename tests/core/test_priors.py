"""Priors are stated and printed in the user's units."""

import math
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceEnum_ELBO
from scipy import stats

import pyrojlcm as pj
from pyrojlcm.inference.pyro_state import GeneratorMode
from pyrojlcm.inference.svi import point_guide
from pyrojlcm.models.prior_summary import summarize_priors
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, fit_configuration
from tests.core.references import draw_random_point


def select_estimates(fit, submodel, term):
    return fit.estimates.query("submodel == @submodel and term == @term").estimate.to_numpy()


def build_tight_prior(loc):
    return dist.Normal(torch.tensor(loc, dtype=torch.float64), 1e-3)


# Configuration, site, prior location, and the reported (submodel, term) with its expected value.
CASES = [
    ("constant", "survival.coefficients", math.log(0.7), ("survival", "trt"), math.log(0.7)),
    ("constant", "survival.log_shape", math.log(2.0), ("survival", "shape"), 2.0),
    ("constant", "y.coefficients", 0.4, ("longitudinal", "trt"), 0.4),
    ("constant", "y.class_coefficients", [[10.5, -0.9], [13.5, 0.9]], ("longitudinal", "Intercept"), [10.5, 13.5]),
    ("constant", "y.log_residual_sd", math.log(0.8), ("longitudinal", "residual_sd"), 0.8),
    ("constant", "y.effects_diagonal", [1.3, 0.2], ("longitudinal", "sd(Intercept)"), 1.3),
    ("constant", "membership.coefficients", 0.8, ("membership", "Intercept"), 0.8),
    ("trajectories-alone", "membership.coefficients", [-0.4, -0.7], ("membership", "x"), -0.7),
    ("splines-proportional", "survival.class_effect", -1.0, ("survival", "class"), -1.0),
    ("splines-proportional", "y.log_sd_ratio", math.log(0.6), ("longitudinal", "sd_ratio"), 0.6),
    ("splines-proportional", "survival.hazard_roots", 0.7, ("survival", "spline[2]"), 0.49),
    ("link", "y.link_roots", 2.0, ("longitudinal", "link[2]"), 4.0),
    ("value-entry", "survival.association", 0.2, ("survival", "association"), 0.2),
    ("profile-shared-competing", "profile.means", [[52.0], [68.0]], ("profile", "mean(age)"), [52.0, 68.0]),
    ("profile-shared-competing", "profile.loadings", 2.5, ("profile", "loading(age)"), 2.5),
]


@pytest.mark.filterwarnings("ignore::pyrojlcm.ConvergenceWarning")  # a tight prior at a wrong value distorts the fit
@pytest.mark.parametrize(("name", "site", "loc", "parameter", "expected"), CASES)
def test_a_tight_prior_determines_the_reported_value(name, site, loc, parameter, expected):
    configuration = CONFIGURATIONS[name]
    options = configuration.options | {"priors": {site: build_tight_prior(loc)}, "init": fit_configuration(name)}
    np.testing.assert_allclose(select_estimates(pj.fit(configuration.data, **options), *parameter), expected, atol=0.01)


def test_a_prior_on_the_weibull_rate_refers_to_time_1_and_covariates_of_zero():
    data = pj.JointData(simulate_two_classes().eval("age = 60 + 10 * x"), survival="Surv(event_time, event) ~ age")
    fit = pj.fit(data, 1, priors={"survival.log_rate": build_tight_prior(-2.0)})
    shape, scale = (select_estimates(fit, "survival", term).item() for term in ("shape", "scale"))
    assert -shape * math.log(scale) == pytest.approx(-2.0, abs=1e-3)


def test_the_posterior_combines_prior_and_likelihood_like_a_conjugate_normal():
    data = CONFIGURATIONS["constant"].data
    mle = pj.fit(data, 1, "mle").estimates.query("submodel == 'survival' and term == 'trt'").iloc[0]
    prior = dist.Normal(mle.estimate + 0.2, mle.se)
    posterior = pj.fit(data, 1, priors={"survival.coefficients": prior}).estimates.loc[mle.name]
    assert posterior.estimate == pytest.approx(mle.estimate + 0.1, abs=0.005)
    assert posterior.se == pytest.approx(mle.se / math.sqrt(2), rel=0.02)


def build_model_with_all_priors(name):
    """Return a Pyro model in which every site with units has a StudentT prior in the user's units."""
    configuration = CONFIGURATIONS[name]
    layout = pj.model(configuration.data, **configuration.options).layout
    names = [site for site in layout.to_user_scale(layout.start[None]) if site in layout.priors]
    priors = dict.fromkeys(names, dist.StudentT(9.0, 0.2, 0.3))
    return pj.model(configuration.data, **configuration.options, priors=priors)


@pytest.mark.parametrize("name", [name for name in CONFIGURATIONS if name != "pinned"])
def test_the_log_prior_follows_the_change_of_variables_formula(name):
    model = build_model_with_all_priors(name)
    layout, slots, point = model.layout, model.layout.user_scale_slots, draw_random_point(model, 1)
    indices = torch.cat([torch.arange(layout.size)[slot.span] for slot in slots])

    def convert(coordinates):
        converted = layout.to_user_scale(point.index_put((indices,), coordinates)[None])
        return torch.cat([converted[slot.name].flatten() for slot in slots])

    jacobian = torch.autograd.functional.jacobian(convert, point[indices])
    expected = stats.t(9, 0.2, 0.3).logpdf(convert(point[indices])).sum() + jacobian.slogdet().logabsdet
    for slot in layout.sampled:
        if slot not in slots:
            expected += layout.priors[slot.name].log_prob(point[slot.span].reshape(slot.shape)).sum()
    assert layout.compute_log_prior(point[None]).item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("name", ["link", "splines-proportional", "logistic-competing-entry"])
def test_the_pyro_model_has_the_same_priors(name):
    model = build_model_with_all_priors(name)
    point = draw_random_point(model, 2)
    expected = model.compute_log_likelihood(model.unpack_params(point[None]), model.shard).sum()
    expected = expected + model.compute_log_prior(point[None])
    loss = TraceEnum_ELBO(max_plate_nesting=1).loss(model, partial(point_guide, model.layout, point))
    assert -loss == pytest.approx(expected.item(), rel=1e-9)


def test_prior_draws_have_the_stated_distribution_in_the_users_units():
    model = build_model_with_all_priors("constant")
    with GeneratorMode(torch.Generator().manual_seed(0)):
        natural = model.to_natural(model.layout.sample_prior(2000))
    draws = {label.key[:3]: column for label, column in zip(model.labels, natural.T, strict=True)}
    log_rate = -draws["survival", "shape", 1] * draws["survival", "scale", 1].log()
    for values in (draws["longitudinal", "Intercept", 2], draws["survival", "trt", None], log_rate):
        assert stats.kstest(values, stats.t(9, 0.2, 0.3).cdf).pvalue > 0.01


def test_default_priors_print_their_marginal_distribution_in_the_users_units():
    model = fit_configuration("constant").record.model
    with GeneratorMode(torch.Generator().manual_seed(0)):
        natural = model.to_natural(model.layout.sample_prior(20_000))
    draws = natural[:, [label.key[:3] == ("longitudinal", "Intercept", 1) for label in model.labels]]
    priors = summarize_priors(model.layout)
    printed = priors["y.class_coefficients"]
    assert printed.scale[0, 0].item() == pytest.approx(draws.std().item(), rel=0.02)
    assert printed.loc[0, 0].item() == pytest.approx(draws.mean().item(), abs=0.02 * draws.std().item())
    assert "y.class_coefficients[Intercept]" in repr(priors)
    assert "survival.log_rate" in priors.approximate
    assert "y.class_coefficients" not in priors.approximate


def test_a_prior_that_differs_by_class_keeps_the_class_numbers():
    priors = {"y.class_coefficients": dist.Normal(torch.tensor([[14.0, 0.8], [10.0, -1.0]]), 0.5)}
    fit = pj.fit(CONFIGURATIONS["constant"].data, 2, priors=priors)
    np.testing.assert_allclose(select_estimates(fit, "longitudinal", "time"), [0.8, -1.0], atol=0.1)
    assert fit.class_probabilities[1].mean() < 0.5
    with pytest.raises(pj.DataError, match="priors"):
        fit.reorder([2, 1])


def test_a_format_1_prior_keeps_its_meaning():
    with warnings.catch_warnings(action="ignore", category=pj.ConvergenceWarning):  # 40 draws do not converge
        fit = pj.load(Path(__file__).parents[1] / "saving/format1/priors-bayes-rows.pyrojlcm")
    covariate_sd = fit.record.data.cohort.hazard.std(correction=0).item()
    prior = fit.priors["survival.coefficients"]
    assert (prior.loc.item(), prior.scale.item()) == pytest.approx((0.3 / covariate_sd, 0.05 / covariate_sd), rel=1e-5)


def test_a_gate_prior_does_not_exclude_one_class_from_a_selection():
    data = pj.JointData(simulate_two_classes(80), random="~ 1", membership="~ x")
    options = {"gate": "logistic", "priors": {"membership.coefficients": dist.Normal(0.0, 1.0)}, "progress": False}
    assert list(pj.select(data, [1, 2], **options).fits) == [1, 2]
    with pytest.raises(pj.DataError, match=r"Give one prior named 'membership\.coefficients'"):
        pj.fit(data, 2, **options | {"priors": {"membership.coefficients[x]": dist.Normal(0.0, 1.0)}})
