"""``fit(guide=...)``, against the sampler."""

from functools import cache, partial

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import autoguide
from scipy import stats

import pyrojlcm as pj
from pyrojlcm.diagnostics.arviz_bridge import compute_pareto_k
from pyrojlcm.inference import variational
from pyrojlcm.posterior.base import NETWORK_SD
from tests.bayes.fits import build_small_data, fit_default_posterior
from tests.configurations import CONFIGURATIONS, fit_configuration


@cache
def fit_guide():
    return pj.fit(build_small_data(), 2, gate="logistic", guide=autoguide.AutoMultivariateNormal, draws=1000)


@cache
def fit_map():
    return pj.fit(build_small_data(), 2, gate="logistic")


@pytest.fixture
def reduce_step_count(monkeypatch):
    monkeypatch.setattr(variational, "STEP_COUNT", 5)


def test_a_multivariate_normal_guide_agrees_with_the_sampler():
    fit, expected = fit_guide(), fit_default_posterior().estimates
    assert (fit.mode, fit.converged) == ("bayes", True)
    assert ((fit.estimates.estimate - expected.estimate).abs() < 0.25 * expected.se).all()
    np.testing.assert_allclose(fit.estimates.se, expected.se, rtol=0.2)


def test_a_variational_fit_is_described_saved_and_exported(tmp_path):
    fit = fit_guide()
    fit.save(tmp_path / "model")
    loaded = pj.load(tmp_path / "model")
    assert loaded.estimates.equals(fit.estimates)
    assert "1000 from AutoMultivariateNormal" in str(loaded.summary())
    assert "variational inference" in loaded.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert loaded.to_arviz().attrs["approximation"] == "variational, by AutoMultivariateNormal"


@pytest.mark.parametrize(
    "guide",
    [
        *("AutoDiagonalNormal", "AutoGaussian", "AutoIAFNormal", "AutoLaplaceApproximation", "AutoStructured"),
        *("AutoHierarchicalNormalMessenger", "AutoNormalMessenger", "AutoRegressiveMessenger"),
        partial(autoguide.AutoLowRankMultivariateNormal, rank=2),
    ],
)
@pytest.mark.filterwarnings("ignore:The guide")
def test_a_guide_keeps_the_random_state_and_the_param_store(guide, reduce_step_count):
    random_state = torch.get_rng_state()
    with pyro.get_param_store().scope():
        fit = pj.fit(build_small_data(), 2, gate="logistic", guide=guide, draws=100, init=fit_map())
        assert list(pyro.get_param_store().keys()) == []
    assert torch.equal(torch.get_rng_state(), random_state)
    assert fit.record.draws.shape[:2] == (1, 100) and (fit.estimates.se > 0).all()


@pytest.mark.parametrize("guide", ["AutoDelta", partial(autoguide.AutoDelta, init_loc_fn=autoguide.init_to_feasible)])
def test_a_point_guide_gives_the_map_fit(guide):
    fit = pj.fit(build_small_data(), 2, gate="logistic", guide=guide)
    assert fit.mode == "map" and fit.estimates.equals(fit_map().estimates)


@pytest.mark.filterwarnings("ignore:The guide")
def test_the_laplace_guide_has_the_mode_and_covariance_of_the_map_fit():
    record = pj.fit(build_small_data(), 2, gate="logistic", guide="AutoLaplaceApproximation").record
    expected = fit_map().record
    sd = expected.covariance.diagonal().sqrt()
    assert ((record.point - expected.point).abs() < 0.25 * sd).all()
    assert ((record.covariance - expected.covariance).abs() < 0.1 * sd * sd[:, None]).all()


@pytest.mark.filterwarnings("ignore:The guide")
def test_the_laplace_guide_estimates_the_variances_of_network_weights():
    configuration = CONFIGURATIONS["neural"]
    options = configuration.options | {
        "guide": "AutoLaplaceApproximation",
        "draws": 200,
        "init": fit_configuration("neural"),
    }
    record = pj.fit(configuration.data, **options).record
    weight_mask = record.model.layout.get_site_mask(role="weight")
    assert record.draws[0, :, weight_mask].std(0).median() > 3 * NETWORK_SD


def test_an_untrained_guide_is_flagged(reduce_step_count):
    with pytest.warns(pj.ConvergenceWarning, match="Pareto's k"):
        fit = pj.fit(build_small_data(), 2, gate="logistic", guide="AutoNormal")
    assert not fit.converged


@pytest.mark.filterwarnings("ignore:The guide")  # five steps do not train it
@pytest.mark.parametrize("name", ["neural", "pinned", "value-entry", "sticky-competing", "profile-alone"])
def test_every_kind_of_model_takes_a_guide(name, reduce_step_count):
    configuration = CONFIGURATIONS[name]
    fit = pj.fit(
        configuration.data, guide="AutoNormal", draws=100, init=fit_configuration(name), **configuration.options
    )
    assert (fit.classes == fit_configuration(name).classes).mean() > 0.97
    assert fit.record.draws.shape[:2] == (1, 100)


@pytest.mark.filterwarnings("ignore:.*The guide")
def test_select_fits_the_guide_for_each_class_count(reduce_step_count):
    selection = pj.select(build_small_data(), [1, 2], guide="AutoNormal", draws=100)
    assert [fit.estimation["guide"] for fit in selection.fits.values()] == ["AutoNormal"] * 2


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_estimates_the_tail_index(shape):
    weights = stats.genpareto(shape).rvs(20_000, random_state=0)
    assert compute_pareto_k(np.log(weights)) == pytest.approx(shape, abs=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guide": "AutoNormall"}, "Did you mean 'AutoNormal'"),
        ({"guide": 3}, "autoguide class"),
        ({"guide": "AutoDelta", "draws": 100}, "MAP fit without draws"),
        ({"guide": "AutoNormalizingFlow"}, "from the model alone"),
        ({"guide": "AutoGuide"}, "from the model alone"),
        ({"guide": "AutoGuideList"}, "samples no parameter"),
        ({"guide": "AutoNormal", "mode": "mle"}, "cannot be combined"),
        ({"guide": "AutoNormal", "chains": 4}, "cannot be combined"),
        ({"guide": "AutoNormal", "draws": 10}, "from 100"),
    ],
)
def test_unusable_guides_are_rejected(options, message, reduce_step_count):
    with pytest.raises(pj.DataError, match=message):
        pj.fit(build_small_data(), 1, **options)
