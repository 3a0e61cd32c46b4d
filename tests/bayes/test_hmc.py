"""The samplers' transitions and adaptation, on Gaussian targets with known moments."""

import numpy as np
import torch

from pyrojlcm.common.progress import create_progress_bar
from pyrojlcm.inference.hmc import BatchedHMC, HMCState, step_hmc
from pyrojlcm.inference.nuts import PyroNUTS

COVARIANCE = torch.tensor([[9.0, 1.2], [1.2, 0.25]], dtype=torch.float64)
IDENTITY = torch.eye(2, dtype=torch.float64)


class GaussianPosterior:
    """The members of ``UnconstrainedPosterior`` that a sampler uses."""

    device, network_mask = torch.device("cpu"), torch.zeros(2, dtype=torch.bool)

    def __init__(self, covariance):
        self.precision, self.on_device, self.objective = covariance.inverse(), self, self

    def compute_value_and_gradient(self, positions):
        gradient = -positions @ self.precision
        return (gradient * positions).sum(1) / 2, gradient

    def compute_value(self, positions):
        return self.compute_value_and_gradient(positions)[0]


def build_sampler(covariance, chain_count, sampler_class=BatchedHMC):
    """Return a sampler with the identity metric, started at standard normal draws."""
    generator = torch.Generator().manual_seed(0)
    starts = torch.randn(chain_count, 2, dtype=torch.float64, generator=generator)
    return sampler_class(GaussianPosterior(covariance), starts, IDENTITY, lambda positions: positions, generator)


def warm_up(sampler, length_fraction=1.0):
    sampler.warm_up(create_progress_bar("", None, False), length_fraction)
    return sampler


def test_the_metropolis_step_removes_the_bias_of_a_large_step_size():
    sampler = build_sampler(IDENTITY, 4000)
    sampler.state.step_size = 1.4  # the leapfrog integrator alone would double the variance
    positions = torch.cat([sampler.draw()[0] for _ in range(20)])
    torch.testing.assert_close(positions.T.cov(), IDENTITY, atol=0.04, rtol=0)


def test_an_unstable_step_size_is_reported_as_a_divergence():
    sampler = build_sampler(1e-6 * IDENTITY, 4)
    assert sampler.draw()[1]["diverging"].all()


def test_the_warm_up_adapts_the_metric_and_the_step_size():
    sampler = warm_up(build_sampler(COVARIANCE, 16))
    torch.testing.assert_close(sampler.state.scale_tril @ sampler.state.scale_tril.T, COVARIANCE, atol=0, rtol=0.1)
    acceptance_rates = torch.cat([sampler.draw()[1]["acceptance_rate"] for _ in range(100)])
    assert 0.9 < acceptance_rates.mean() < 0.98  # the initial step size gives 0.995
    assert sampler.state.trajectory_length < 1.5  # a quarter period, pi / 2, would overshoot MAX_PHASE_ANGLE


def test_retuning_after_a_divergence_reduces_the_step_size():
    step_sizes = {}
    for diverged in (False, True):
        sampler = warm_up(build_sampler(COVARIANCE, 16))
        positions = torch.stack([sampler.draw()[0] for _ in range(20)], 1)
        sampler.retune(positions, diverged, create_progress_bar("", None, False))
        step_sizes[diverged] = sampler.state.step_size
    assert step_sizes[True] < 0.8 * step_sizes[False]


def test_nuts_moves_from_its_start_to_the_target():
    sampler = warm_up(build_sampler(COVARIANCE, 1, PyroNUTS), 0.5)
    positions = torch.cat([sampler.draw()[0] for _ in range(200)])
    torch.testing.assert_close(positions.T.cov(), COVARIANCE, atol=0, rtol=0.4)


def test_nuts_reports_divergences():
    sampler = warm_up(build_sampler(IDENTITY, 2, PyroNUTS), 0.2)
    assert not sampler.draw()[1]["diverging"].any()
    sampler.target.posterior.precision *= 1e8
    assert sampler.draw()[1]["diverging"].all()


def test_a_saved_and_restored_state_continues_with_the_same_draws(tmp_path):
    sampler = warm_up(build_sampler(COVARIANCE, 4), 0.35)
    sampler.draw()
    np.savez(tmp_path / "state.npz", allow_pickle=False, **sampler.state.to_arrays())
    expected = [sampler.draw() for _ in range(10)]
    with np.load(tmp_path / "state.npz") as arrays:
        state = HMCState.from_arrays(arrays, torch.device("cpu"))
    torch.testing.assert_close([step_hmc(state, sampler.posterior) for _ in range(10)], expected, atol=0, rtol=0)
