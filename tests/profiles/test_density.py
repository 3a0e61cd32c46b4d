"""The profile's density, sampler and parameter maps, against brute force."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.profiles.discrete import PairwiseBinaries
from pyrojlcm.submodel.base import LatentDraws
from tests.profiles import oracle
from tests.profiles.cohorts import simulate_profile_cohort

ALL_COVARIATES = "~ age + size + dose + smoker + sex + node + grade"
PROFILES = [
    (ALL_COVARIATES, "pairwise"),
    (ALL_COVARIATES, "shared"),
    ("~ size + dose", "shared"),
    ("~ smoker + sex + node", "pairwise"),
    ("~ smoker + sex + node", "shared"),
    ("~ size + smoker", "pairwise"),
    ("~ size + smoker", "shared"),
    ("~ grade", "pairwise"),
]


def compute_log_density(likelihood, point, cohort=None):
    profile = likelihood.model.profile
    prepared = profile.prepare(cohort or likelihood.cohort)
    return profile.compute_log_density(likelihood.model.unpack_params(point)["profile"], prepared)[0]


@pytest.mark.parametrize("missing", [0.0, 0.3])
@pytest.mark.parametrize(("profile", "dependence"), PROFILES)
def test_density_equals_brute_force(profile, dependence, missing):
    table = simulate_profile_cohort(40, missing=missing)
    likelihood = oracle.build_likelihood(table, profile, profile_dependence=dependence)
    point = oracle.draw_random_point(likelihood.model, 1)
    assert len(likelihood.cohort) == len(table)
    expected = np.log(oracle.compute_densities(likelihood.model, point, table[:15]))
    # Only the shared effect's 20 nodes are not exact.
    tolerance = 1e-4 if dependence == "shared" else 1e-10
    np.testing.assert_allclose(compute_log_density(likelihood, point)[:, :15], expected, rtol=0, atol=tolerance)


def test_many_cells_equal_brute_force():
    table = pd.DataFrame(np.random.default_rng(0).integers(2, size=(200, 7)), columns=list("abcdefg")).reset_index()
    likelihood = oracle.build_likelihood(table.rename(columns={"index": "id"}), list("abcdefg"))
    point = oracle.draw_random_point(likelihood.model, 2)
    expected = np.log(oracle.compute_densities(likelihood.model, point, table[:10]))
    np.testing.assert_allclose(compute_log_density(likelihood, point)[:, :10], expected, atol=1e-10)


@pytest.mark.parametrize(("profile", "dependence"), PROFILES)
def test_natural_parameters_round_trip(profile, dependence):
    model = oracle.build_likelihood(simulate_profile_cohort(40), profile, G=3, profile_dependence=dependence).model
    points = torch.cat([oracle.draw_random_point(model, seed, 0.8) for seed in range(8)])
    torch.testing.assert_close(model.from_natural(model.to_natural(points)), model.canonicalize(points))


@given(st.integers(2, 5), st.integers(1, 3), st.integers(0, 10**6), st.sampled_from([-1, 1]))
def test_cells_are_probabilities_at_both_ends_of_the_range(binary_count, G, seed, sign):
    logits = np.random.default_rng(seed).normal(0, 2, (G, binary_count))
    binaries = PairwiseBinaries(("b",) * binary_count, {"logits": 0.0})
    params = {"logits": torch.tensor(logits)[None], "dependence": torch.tensor([[[sign * 1e9]]], dtype=torch.float64)}
    cells, proportions = list(itertools.product((0, 1), repeat=binary_count)), 1 / (1 + np.exp(-logits))
    expected = np.array(
        [
            [oracle.compute_bahadur_probability(cell, p, binaries.compute_rho(params).item()) for cell in cells]
            for p in proportions
        ]
    )
    relative = expected / [[oracle.compute_bahadur_probability(cell, p, 0) for cell in cells] for p in proportions]
    assert relative.min() == pytest.approx(0, abs=1e-8)  # rho is at the boundary of its valid range
    actual = binaries.compute_cell_log_probs(params, binaries.all_cells)[0].exp()
    np.testing.assert_allclose(actual, expected, atol=1e-12)
    np.testing.assert_allclose(actual.sum(1), 1, atol=1e-12)
    assert (actual >= 0).all()


@pytest.mark.parametrize("dependence", ["pairwise", "shared"])
def test_draws_follow_the_density(dependence):
    """The score has mean zero only under the density's own distribution."""
    likelihood = oracle.build_likelihood(
        simulate_profile_cohort(200, missing=0.1), ALL_COVARIATES, profile_dependence=dependence
    )
    model, cohort = likelihood.model, likelihood.cohort.take(torch.arange(8000) % 200)
    point = oracle.draw_random_point(model, 3, 0.6)
    classes = torch.ones(1, len(cohort), dtype=torch.int64)
    drawn = model.profile.sample(
        model.unpack_params(point), cohort, LatentDraws(classes, {}), torch.Generator().manual_seed(0)
    )[0]
    assert torch.equal(drawn.isnan(), model.profile.get_observed(cohort).isnan())
    prepared = model.profile.prepare(model.profile.with_observed(cohort, drawn))

    def compute_class_log_density(points):
        return model.profile.compute_log_density(model.unpack_params(points)["profile"], prepared)[0, 1]

    base_log_density = compute_class_log_density(point)
    scores = torch.stack(
        [
            compute_class_log_density(point + 1e-6 * step) - base_log_density
            for step in torch.eye(point.shape[1], dtype=torch.float64)
        ]
    )
    scores = scores[scores.std(1) > 1e-10]
    assert (scores.mean(1) / scores.std(1) * len(cohort) ** 0.5).abs().max() < 4


def test_replicated_profiles_are_drawn_from_the_known_class():
    likelihood, draw_count = oracle.build_likelihood(simulate_profile_cohort(40), "~ age"), 1000
    model, expected = likelihood.model, torch.tensor([50.0, 70.0], dtype=torch.float64)
    natural = model.to_natural(model.layout.start[None])
    natural[0, [label.term == "mean(age)" for label in model.labels]] = expected
    point = model.from_natural(natural)
    cohort = replace(likelihood.cohort.take(torch.arange(2)), known_class=torch.tensor([1, 2]))
    params = model.unpack_params(point.expand(draw_count, -1))
    ages = Likelihood(model, cohort).replicate(params, torch.Generator().manual_seed(0))["profile"][..., 0]
    assert ((ages.mean(0) - expected).abs() < 4 * ages.std(0) / draw_count**0.5).all()
