"""Simulate, fit, and compare with the truth."""

import numpy as np
import pytest

import pyrojlcm as pj
from pyrojlcm.estimates.parameters import compute_natural_moments
from pyrojlcm.models.labels import find_label_indices
from pyrojlcm.simulation import match_classes
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, FORMULAS, fit_configuration


def get_true_classes(visits, fit):
    return visits.set_index(list(fit.classes.index.names)).truth.groupby(level=fit.classes.index.names).first()


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_every_configuration_recovers_its_truth(name):
    configuration, fit = CONFIGURATIONS[name], fit_configuration(name)
    truth = get_true_classes(configuration.visits, fit)
    fit = fit.reorder(match_classes(fit.classes, truth))
    assert fit.converged
    assert (fit.classes != truth.loc[fit.classes.index]).mean() <= configuration.misclassified
    mean, covariance = compute_natural_moments(fit.record)
    for key, value in configuration.truth.items():
        (row,) = find_label_indices(fit.record.model.labels, key, "truth")
        assert abs(mean[row] - value) < 3.5 * covariance[row, row].sqrt(), key


def test_the_four_class_scenario_has_lower_errors_than_the_paper():
    errors = []
    for seed in range(10):
        simulation = pj.simulate("four-class", 1000, seed)
        fit = pj.fit(simulation.data, 4)
        fit = fit.reorder(match_classes(fit.classes, simulation.truth.classes))
        shares = fit.predict_class(simulation.visits, given="covariates").to_numpy()
        errors.append(
            [
                (fit.classes != simulation.truth.classes).mean(),
                ((shares - simulation.truth.shares.to_numpy()) ** 2).mean(),
            ]
        )
        assert fit.converged and fit.gate == "neural"
    misclassified, share_error = np.mean(errors, 0)
    assert misclassified <= 0.010
    assert share_error <= 0.002


@pytest.mark.parametrize("seed", range(3))
def test_on_a_linear_gate_the_neural_gate_has_no_lower_held_out_likelihood(seed):
    train, test = pj.simulate("linear-gate", 500, seed), pj.simulate("linear-gate", 2000, 100 + seed)
    neural, logistic = (pj.fit(train.data, **train.options | {"gate": gate}).record for gate in ("neural", "logistic"))
    cohort = train.data.encoder.encode(test.visits, outcome=True)
    improvements = neural.bind(cohort).compute_log_likelihood(neural.estimate) - logistic.bind(
        cohort
    ).compute_log_likelihood(logistic.estimate)
    assert improvements.sum() >= -2 * improvements.std() * len(cohort) ** 0.5 - 1e-6
    assert neural.facts["estimation"]["gate_fell_back"]
    assert neural.facts["n_parameters"] == logistic.facts["n_parameters"]


def test_a_nonlinear_gate_has_effective_weights_and_a_calibrated_partial_dependence():
    simulation = pj.simulate("two-class", 1000, 0)
    fit, logistic = pj.fit(simulation.data, 2), pj.fit(simulation.data, 2, gate="logistic")
    fit = fit.reorder(match_classes(fit.classes, simulation.truth.classes))
    assert 1 < fit.n_parameters - logistic.n_parameters < 12  # of 30 weights
    assert fit.bic < logistic.bic
    assert fit.odds_ratios.empty
    curve = fit.partial_dependence().query("`class` == 1")
    truth = 0.1 + 0.8 * np.sin(np.pi * curve.value.astype(float))
    assert ((curve.lower < truth) & (truth < curve.upper)).mean() > 0.85
    # A smoother with k effective parameters is about as precise as a proportion among n / k subjects.
    binomial_width = 3.92 * np.sqrt(truth * (1 - truth) * (2 + fit.estimation["effective_weights"]) / 1000)
    assert ((curve.upper - curve.lower) / binomial_width).median() == pytest.approx(1, abs=0.25)


def test_the_subsample_retains_a_class_of_one_in_two_hundred():
    visits, rng = simulate_two_classes(20_000, 1), np.random.default_rng(1)
    rare = visits.id <= 100
    rare_visits = visits[rare]
    visits.loc[rare, "y"] = (
        rng.normal(10, 1, 101)[rare_visits.id]
        + 2.2 * rare_visits.time
        + 0.7 * rare_visits.trt
        + rng.normal(0, 0.6, len(rare_visits))
    )
    fit = pj.fit(pj.JointData(visits, **FORMULAS), 3)
    assert (fit.classes.loc[:100] == 3).mean() > 0.9
    assert (fit.classes == 3).sum() < 120


def test_a_large_cohort_learns_a_nonlinear_gate():
    simulation = pj.simulate("two-class", 5000, 0)
    fit = pj.fit(simulation.data, 2)
    fit = fit.reorder(match_classes(fit.classes, simulation.truth.classes))
    shares = fit.predict_class(simulation.visits, given="covariates").to_numpy()
    assert fit.converged
    assert ((shares - simulation.truth.shares.to_numpy()) ** 2).mean() < 0.001


@pytest.mark.filterwarnings("ignore:The gate is separated")  # the misspecified logistic gate is separated
@pytest.mark.parametrize(
    ("scenario", "n", "seed"), [("three-class", 100, 9007), ("three-class", 100, 9015), ("overlap", 1000, 9017)]
)
def test_the_network_corrects_the_class_assignments_that_a_logistic_gate_biases(scenario, n, seed):
    simulation = pj.simulate(scenario, n, seed)
    true_classes, gaps = simulation.truth.classes, {}
    for gate in ("logistic", "neural"):
        fit = pj.fit(simulation.data, **simulation.options | {"gate": gate})
        fit = fit.reorder(match_classes(fit.class_probabilities, true_classes))
        gaps[gate] = (fit.classes != true_classes).mean() - (
            simulation.truth.class_probabilities.idxmax(axis=1) != true_classes
        ).mean()
    assert gaps["logistic"] > 0.08
    assert gaps["neural"] < 0.04
