"""The samplers, relabelling and the convergence diagnostics, on fitted models."""

import json
import warnings

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from arviz_stats.base import array_stats
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pyrojlcm as pj
from pyrojlcm.backends.objective import Objective
from pyrojlcm.diagnostics.monitor import Monitor
from pyrojlcm.inference import chains
from pyrojlcm.inference.diagnostics import compute_rhat_and_ess, diagnose_draws
from pyrojlcm.inference.hmc import BatchedHMC, compute_geometric_mean
from pyrojlcm.inference.relabelling import Relabeller
from pyrojlcm.inference.reparameterization import UnconstrainedPosterior
from tests.bayes.fits import build_small_data, fit_default_posterior
from tests.configurations import CONFIGURATIONS, fit_configuration


def fit_posterior(data=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pj.ConvergenceWarning)
        return pj.fit(data or build_small_data(), **{"G": 2, "mode": "bayes", "gate": "logistic"} | options)


def compute_monitored_draws(fit):
    draws = fit.record.draws
    return Monitor(fit.record.model, fit.record.data.cohort)(draws.flatten(0, 1)).unflatten(0, draws.shape[:2])


def test_defaults_sample_until_the_diagnostics_pass():
    fit = fit_default_posterior()
    rhat, ess = compute_rhat_and_ess(compute_monitored_draws(fit))
    assert fit.converged and rhat.max() <= 1.01 and ess.min() >= 400
    assert not fit.record.sample_stats["diverging"].any()
    assert fit.estimation["missed_share"] < 0.01
    assert "R-hat at most" in str(fit.summary())
    json.dumps(fit.record.facts, allow_nan=False)


def test_hmc_and_nuts_agree_within_monte_carlo_error():
    means, variances, sds = [], [], []
    for fit in fit_default_posterior(), fit_posterior(method="nuts", chains=1, draws=250):
        draws = compute_monitored_draws(fit)
        means.append(draws.mean((0, 1)))
        sds.append(draws.std((0, 1)))
        variances.append(sds[-1] ** 2 / compute_rhat_and_ess(draws)[1])
    assert ((means[0] - means[1]).abs() < 3.5 * sum(variances).sqrt()).all()
    assert (sds[0] / sds[1]).log().abs().max() < 0.3


def test_a_variance_near_zero_has_the_posterior_that_a_grid_gives():
    y = np.random.default_rng(1).normal(size=(25, 3))
    visits = pd.DataFrame({"id": np.repeat(range(25), 3), "time": np.tile(range(3), 25), "y": y.ravel()})
    record = fit_posterior(
        pj.JointData(visits, longitudinal="y ~ 1", random="~ 1", survival=None), G=1, draws=200
    ).record
    assert [slot.site.name for slot in record.model.layout.sampled] == [
        "class_coefficients",
        "effects_diagonal",
        "log_residual_sd",
    ]
    axes = np.linspace(-0.7, 0.7, 21), (np.arange(30) + 0.5) / 30, np.linspace(-0.55, 0.45, 21)
    grid = torch.cartesian_prod(*map(torch.from_numpy, axes))
    weight = Objective(record.model, record.data.cohort).compute_value(grid).softmax(0)
    mean = weight @ grid
    sd = (weight @ (grid - mean).square()).sqrt()
    assert mean[1] < 2.5 * sd[1]
    assert ((record.draws.mean((0, 1)) - mean).abs() < 4 * sd / compute_rhat_and_ess(record.draws)[1].sqrt()).all()
    np.testing.assert_allclose(record.draws.std((0, 1)), sd, rtol=0.08)


@pytest.mark.parametrize("name", ["neural", "own-gate-piecewise"])
def test_the_unconstrained_posterior_has_the_jacobian_and_gradient_that_autograd_gives(name):
    record = fit_configuration(name).record
    objective = Objective(record.model, record.data.cohort)
    posterior = UnconstrainedPosterior(
        objective, record.model.canonicalize(record.point[None])[0], record.covariance.diagonal().sqrt()
    )
    position = posterior.to_positions(posterior.base_point[None], min_scaled_value=0.5) + 0.01
    torch.testing.assert_close(posterior.to_positions(posterior.to_points(position)), position)
    jacobian = torch.autograd.functional.jacobian(
        lambda value: posterior.to_points(value[None])[0, posterior.free], position[0]
    )
    value, gradient = posterior.compute_value_and_gradient(position)
    torch.testing.assert_close(value, objective.compute_value(posterior.to_points(position)) + jacobian.slogdet()[1])
    offsets = 1e-6 * torch.eye(posterior.size, dtype=torch.float64)
    differences = (posterior.compute_value(position + offsets) - posterior.compute_value(position - offsets)) / 2e-6
    torch.testing.assert_close(gradient[0], differences, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_every_model_is_sampled_checked_and_exported(name):
    fit, configuration = fit_configuration(name, "bayes"), CONFIGURATIONS[name]
    record, point = fit.record, fit_configuration(name)
    assert record.draws.shape[:2] == (4, 25) and record.sample_stats["acceptance_rate"].mean() > 0.6
    assert (
        record.model.membership.has_network
        == pj.model(configuration.data, **configuration.options).membership.has_network
    )
    # Effective weights come from two separate searches, which agree only to the optimiser's tolerance.
    assert round(fit.n_parameters - point.n_parameters, 2) >= 0
    merged = fit.estimates.merge(point.estimates, on=list(point.estimates.columns[:-4])).query(
        "submodel != 'membership'"
    )
    assert ((merged.estimate_x - merged.estimate_y).abs() <= 3 * np.maximum(merged.se_x, merged.se_y) + 1e-9).all()
    intervals = fit.class_intervals()
    np.testing.assert_allclose(intervals["mean"], fit.class_probabilities.to_numpy().ravel())
    assert fit.ppc(draws=20).pvalues.pvalue.median() > 0.1
    assert fit.waic().elpd < fit.loglik + 5
    exported = fit.to_arviz()
    assert exported["log_likelihood"]["joint"].shape == (4, 25, len(configuration.data.cohort))


@given(st.integers(0, 1000))
def test_relabelling_inverts_any_permutation(seed):
    record = fit_default_posterior().record
    draws, generator = record.sample_points(20), torch.Generator().manual_seed(seed)
    shuffled = record.model.layout.permute(draws, torch.rand(20, 2, generator=generator).argsort(1))
    objective = Objective(record.model, record.data.cohort)
    torch.testing.assert_close(Relabeller(objective, record.point, pinned=False)(shuffled), draws)
    assert Relabeller(objective, record.point, pinned=True)(shuffled) is shuffled


def test_a_chain_with_switched_labels_is_relabelled_before_the_diagnostics():
    record = fit_default_posterior().record
    objective, draws = Objective(record.model, record.data.cohort), record.draws[:2, :10]
    posterior = UnconstrainedPosterior(objective, record.point, record.covariance.diagonal().sqrt())
    switched = draws[0], record.model.layout.permute(draws[1], torch.tensor([1, 0]))
    positions = list(torch.stack([posterior.to_positions(chain) for chain in switched], 1))
    run = chains.ChainRun(
        posterior, Relabeller(objective, record.point, pinned=False), lambda points: points, positions
    )
    run.update()
    torch.testing.assert_close(run.points, draws)


def test_relabelling_inverts_a_cycle_of_three_classes_on_a_large_cohort():
    cohort = pj.simulate("three-class", n=1200, seed=0)
    record = fit_posterior(cohort.data, G=3, mode="map", gate="constant", starts=6).record
    cycled = record.model.layout.permute(record.point.expand(2, -1), torch.tensor([[1, 2, 0], [2, 0, 1]]))
    restored = Relabeller(Objective(record.model, cohort.data.cohort), record.point, pinned=False)(cycled)
    torch.testing.assert_close(restored, record.point.expand(2, -1))


@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.8])
def test_diagnostics_equal_those_of_arviz_stats(correlation):
    noise = np.random.default_rng(0).normal(size=(4, 401))
    for step in range(1, 401):
        noise[:, step] += correlation * noise[:, step - 1]
    draws = np.exp(noise + np.array([0, 0, 0, 0.1])[:, None]).round(2)
    rhat, ess = compute_rhat_and_ess(torch.from_numpy(draws)[..., None])
    assert rhat.item() == pytest.approx(float(array_stats.rhat(draws)), abs=1e-6)
    # ArviZ also adds the first half of the pair of autocorrelations at which the sum stops.
    assert ess.item() == pytest.approx(float(array_stats.ess(draws)), rel=0.03)


def test_constant_chains_fail_the_diagnostics():
    assert not diagnose_draws(torch.ones(4, 500, 1, dtype=torch.float64)).passed


@given(st.integers(0, 1000))
def test_the_metric_of_a_gaussian_is_its_covariance(seed):
    covariance = torch.from_numpy(stats.wishart(8, np.eye(4)).rvs(random_state=seed))
    torch.testing.assert_close(compute_geometric_mean(covariance, covariance.inverse()), covariance)


def test_the_draw_limit_gives_an_unconverged_fit_with_a_hint(monkeypatch):
    monkeypatch.setattr(chains, "INITIAL_DRAW_COUNT", 8)
    monkeypatch.setattr(chains, "MAX_AUTOMATIC_DRAWS", 12)
    with pytest.warns(pj.ConvergenceWarning, match="cap of 12 draws per chain. Use fewer classes"):
        fit = pj.fit(build_small_data(), G=1, mode="bayes", chains=2)
    assert not fit.converged and fit.record.draws.shape[:2] == (2, 12)


def patch_transitions(monkeypatch, action):
    """Call ``action(count, stats)`` after each transition after the first warm-up."""
    draw, warm_up, count = BatchedHMC.draw, BatchedHMC.warm_up, iter(range(10**6))

    def draw_with_action(self):
        positions, sample_stats = draw(self)
        action(next(count), sample_stats)
        return positions, sample_stats

    def warm_up_and_patch(self, bar, length_fraction):
        warm_up(self, bar, 0.35)
        monkeypatch.setattr(BatchedHMC, "draw", draw_with_action)

    monkeypatch.setattr(BatchedHMC, "warm_up", warm_up_and_patch)


def test_an_interrupted_run_returns_the_draws_so_far(monkeypatch):
    def interrupt(count, _):
        if count == 9:
            raise KeyboardInterrupt

    patch_transitions(monkeypatch, interrupt)
    fit = fit_posterior(G=1, chains=3)
    assert fit.record.draws.shape[:2] == fit.record.sample_stats["energy"].shape == (3, 9)
    assert not fit.converged and "interrupted" in set(fit.flags.kind)


@pytest.mark.parametrize(("draws", "retunings", "divergences"), [(None, 1, 0), (10, 0, 1)])
def test_a_divergence_retunes_the_sampler_or_is_reported(monkeypatch, draws, retunings, divergences):
    monkeypatch.setattr(chains, "INITIAL_DRAW_COUNT", 10)
    monkeypatch.setattr(chains, "MAX_AUTOMATIC_DRAWS", 10)
    patch_transitions(monkeypatch, lambda count, sample_stats: sample_stats["diverging"][:1].fill_(count == 5))
    fit = fit_posterior(G=1, chains=3, draws=draws)
    assert (fit.estimation["retunings"], fit.estimation["divergences"]) == (retunings, divergences)
    assert ("divergences" in set(fit.flags.kind)) == bool(divergences)


def test_an_optimum_of_equal_mass_that_the_chains_miss_is_reported():
    # Two classes for three evenly spaced groups: the middle one can join either side.
    rng = np.random.default_rng(0)
    half = np.repeat([-4.0, 0.0], [60, 15])[:, None] + rng.normal(0, 0.4, (75, 4))
    y = np.r_[half, -1.0005 * half]
    visits = pd.DataFrame({"id": np.repeat(range(150), 4), "time": np.tile(range(4), 150), "y": y.ravel()})
    data = pj.JointData(visits, longitudinal="y ~ 1", random="~ 0", survival=None)
    fit = fit_posterior(data, chains=4, draws=30)
    assert "other optimum" in set(fit.flags.kind)
    assert fit.estimation["missed_share"] == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("method", ["hmc", "nuts"])
def test_sampling_is_reproducible_and_keeps_the_process_state(method):
    state, names = torch.get_rng_state(), set(pyro.get_param_store().keys())
    first, second = (fit_posterior(G=1, method=method, chains=1, draws=4) for _ in range(2))
    assert torch.equal(first.record.draws, second.record.draws)
    assert torch.equal(state, torch.get_rng_state()) and names == set(pyro.get_param_store().keys())
