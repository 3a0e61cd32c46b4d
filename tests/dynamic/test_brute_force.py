"""The dynamic likelihoods against sums over every path on a dense grid of random effects."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.marginalization.decoding import compute_switch_probability, decode_class_paths
from tests.dynamic.cases import CASES, SWITCHING, build_case, build_point, truncate_at_landmark
from tests.dynamic.oracle import Oracle

assert_allclose = partial(np.testing.assert_allclose, equal_nan=False)
TWO_EFFECTS = [name for name in CASES if name != "three-effects"]


@cache
def enumerate_paths(name):
    """Return the likelihood of a few subjects, the oracle, and for each subject its rows, occasions and paths."""
    case, has_three_effects = build_case(name), name == "three-effects"
    likelihood, subjects = case.take_first_subjects(4 if has_three_effects else 12)
    oracle = Oracle(case.model, case.point, 35) if has_three_effects else Oracle(case.model, case.point, 75, radius=7.0)
    return (
        likelihood,
        oracle,
        [
            (rows, *oracle.compute_path_integrands(rows, rows.event_time.iloc[0], rows.event.iloc[0]))
            for rows in subjects
        ],
    )


def sum_paths(paths, predicate=lambda path: True, weight=lambda path: 1.0):
    return sum((integrand * weight(path)).sum() for path, integrand in paths.items() if predicate(path))


@pytest.mark.parametrize("name", CASES)
def test_log_likelihood(name):
    likelihood, oracle, subjects = enumerate_paths(name)
    expected = [np.log(sum_paths(paths) / oracle.compute_entry_probability(rows)) for rows, _, paths in subjects]
    assert_allclose(
        likelihood.compute_log_likelihood(build_case(name).params)[0],
        expected,
        atol=3e-3 if name in SWITCHING else 3e-4,
    )


@pytest.mark.parametrize("name", CASES)
def test_class_probabilities(name):
    likelihood, _, subjects = enumerate_paths(name)
    expected = [
        sum_paths(paths, lambda path, j=j: path[j] == 0) / sum_paths(paths)
        for rows, times, paths in subjects
        for j in (np.searchsorted(times, rows.time) if name in SWITCHING else [0])
    ]
    assert_allclose(likelihood.compute_class_posterior(build_case(name).params)[0, 0], expected, atol=5e-3)


@pytest.mark.parametrize("name", TWO_EFFECTS)
def test_random_effects_and_the_marker_at_the_last_occasion(name):
    (likelihood, oracle, subjects), params = enumerate_paths(name), build_case(name).params
    time = torch.tensor([times[-1] + 0.25 for _, times, _ in subjects])
    class_probs, means, variances = likelihood.compute_marker_moments(params, 0, torch.arange(len(time)), time)
    (effects,), (effect_variances,) = likelihood.compute_effects_moments(params, 0)
    for i, (_, _, paths) in enumerate(subjects):
        intercept = sum_paths(paths, weight=lambda path: oracle.effects[path[0]][:, 0]) / sum_paths(paths)
        square = sum_paths(paths, weight=lambda path: oracle.effects[path[0]][:, 0] ** 2) / sum_paths(paths)
        assert_allclose(effect_variances[i, 0].sqrt(), (square - intercept**2) ** 0.5, atol=0.02)
        marker_means = [oracle.compute_marker_mean(g, time[i].item()) for g in range(2)]
        first_moment, second_moment = (
            sum_paths(paths, weight=lambda path: marker_means[path[-1]] ** k) / sum_paths(paths)  # noqa: B023
            for k in (1, 2)
        )
        mean = (class_probs * means).sum(1)[0, i].item()
        sd = ((class_probs * (variances + means**2)).sum(1)[0, i].item() - mean**2) ** 0.5
        assert_allclose(
            [effects[i, 0].item(), mean, sd],
            [intercept, first_moment, (second_moment - first_moment**2) ** 0.5],
            atol=0.02,
        )


@pytest.mark.parametrize("name", SWITCHING)
def test_most_probable_paths_and_the_probability_of_switching(name):
    (likelihood, _, subjects), params = enumerate_paths(name), build_case(name).params
    expected_paths, switch_probabilities = [], []
    for rows, times, paths in subjects:
        visit_indices = np.searchsorted(times, rows.time)
        expected_paths += np.array(max(paths, key=lambda path: paths[path].sum()))[visit_indices].tolist()
        switch_probabilities.append(
            sum_paths(paths, lambda path, indices=visit_indices: np.ptp(np.array(path)[indices]) > 0) / sum_paths(paths)
        )
    assert likelihood.map_shards(decode_class_paths, params).tolist() == expected_paths
    assert_allclose(likelihood.map_shards(compute_switch_probability, params)[0], switch_probabilities, atol=5e-3)


@pytest.mark.parametrize("name", TWO_EFFECTS)
def test_risk_is_the_ratio_of_likelihoods(name):
    case, landmark = build_case(name), 1.5
    cohort = truncate_at_landmark(case.data.cohort.take(torch.tensor([0, 3])), landmark)
    risk = case.build_likelihood(cohort).compute_incidence(
        case.params, landmark, torch.tensor([1.75, 3.4], dtype=torch.float64)
    )
    oracle, cause_count = Oracle(case.model, case.point, 37), risk.shape[1]
    histories = [
        case.visits[(case.visits.id == subject_id) & (case.visits.time <= landmark)] for subject_id in cohort.ids
    ]
    assert_allclose(
        risk[0, -1, 1], [oracle.compute_risk(rows, landmark, 1.9, cause_count) for rows in histories], atol=1e-3
    )
    # With survival, the outcomes' probabilities sum to one.
    survival_probabilities = [
        oracle.compute_likelihood(rows, 3.4, 0) / oracle.compute_likelihood(rows, landmark, 0) for rows in histories
    ]
    assert_allclose(risk[0, :, 1].sum(0).numpy() + survival_probabilities, 1, atol=1e-3)


@pytest.mark.parametrize("name", ["independent-effects", "sticky-value-competing", "value-entry"])
def test_replicated_paths_and_markers_follow_their_distribution_given_the_follow_up(name):
    case, draw_count = build_case(name), 4000
    cohort = case.data.cohort.take(case.data.cohort.events.time.argmax()[None])
    rows, oracle = case.visits[case.visits.id == cohort.ids[0]], Oracle(case.model, case.point, 37)
    times, paths = oracle.compute_path_integrands(rows.assign(y=np.nan), rows.event_time.iloc[0], rows.event.iloc[0])
    params = case.model.unpack_params(case.point.expand(draw_count, -1))
    # Nodes adapted at other parameters, as for posterior draws, give proposals that the resampling must correct.
    overrides = {("survival", term): (0, 0) for term in ("association", "association(Intercept)", "association(time)")}
    likelihood = replace(case, point=build_point(case.model, overrides)).build_likelihood(cohort)
    drawn = likelihood.replicate(params, torch.Generator().manual_seed(0))

    def assert_mean(samples, function):
        expected = sum_paths(paths, weight=function) / sum_paths(paths)
        assert abs(samples.mean() - expected) < 4 * samples.std() / draw_count**0.5

    def compute_marker_mean(path):
        return oracle.compute_marker_mean(path[0], times[0])

    def compute_marker_variance(path):
        residual_sd = oracle.get_parameter("longitudinal", "residual_sd", path[0])
        return (compute_marker_mean(path) - marker.mean().item()) ** 2 + residual_sd**2

    marker, classes = drawn["y"][:, 0], drawn["marker_class"].double()
    assert_mean(marker, compute_marker_mean)
    assert_mean((marker - marker.mean()).square(), compute_marker_variance)
    assert_mean(classes[:, 0], lambda path: path[0])
    if name in SWITCHING:
        second_visit = np.searchsorted(times, rows.time.iloc[1])
        assert_mean((classes[:, 1] - classes[:, 0]).abs(), lambda path: path[second_visit] != path[0])


def compute_log_likelihood_errors(name, overrides, node_count):
    """Return the largest error among 12 subjects with the default quadrature levels, and with refined levels."""
    case = build_case(name)
    case = replace(case, point=build_point(case.model, overrides))
    (refined, subjects), oracle = case.take_first_subjects(12), Oracle(case.model, case.point, node_count)
    expected = np.log(
        [
            oracle.compute_likelihood(rows, rows.event_time.iloc[0], rows.event.iloc[0])
            / oracle.compute_entry_probability(rows)
            for rows in subjects
        ]
    )
    likelihoods = Likelihood(case.model, refined.cohort), refined
    return [
        abs(likelihood.compute_log_likelihood(case.params)[0].numpy() - expected).max() for likelihood in likelihoods
    ]


def test_a_multimodal_posterior_of_the_random_effects_is_integrated():
    """With a small residual SD, one subject has a mode at which the random slope imitates a switch."""
    overrides = {("longitudinal", "sd(Intercept)"): (4.0,), ("longitudinal", "residual_sd"): (0.35,)}
    assert compute_log_likelihood_errors("sticky-varying", overrides, 201)[1] < 3e-3


def test_the_nodes_adapt_to_a_strong_association_at_exit_and_at_entry():
    overrides = {("survival", "association"): (1.5, -1.2), ("longitudinal", "residual_sd"): (2.0,)}
    default_error, refined_error = compute_log_likelihood_errors("value-entry", overrides, 101)
    assert default_error < 0.01
    assert refined_error < 3e-4
