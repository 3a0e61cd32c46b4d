"""The choice of the neural gate's scale does not depend on rounding errors or on the optimiser."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyrojlcm as pj
from pyrojlcm.inference.gate_training import select_candidate
from tests.configurations import CONFIGURATIONS

SCALES = np.array([0.0, 0.25, 0.5, 1.0, 2.0, 4.0])


def fit_perturbed(visits, formulas, options, relative_error, seed):
    noise = np.random.default_rng(seed).normal(size=len(visits))
    return pj.fit(pj.JointData(visits.assign(y=visits.y * (1 + relative_error * noise)), **formulas), **options)


def load_case(name):
    if name in CONFIGURATIONS:
        return CONFIGURATIONS[name].visits, CONFIGURATIONS[name].formulas, CONFIGURATIONS[name].options
    cohort = pj.simulate(name, 200, seed=7)
    return cohort.visits, cohort.data.encoder.arguments, cohort.options


@pytest.mark.parametrize("name", ["neural", "own-gate-piecewise", "three-class"])
def test_perturbing_the_data_by_1e_12_keeps_the_scale(name):
    fits = [fit_perturbed(*load_case(name), error, seed) for seed, error in enumerate([0, 1e-12, 1e-12])]
    scales = {fit.record.estimate["membership"]["scale"].item() for fit in fits}
    assert len(scales) == 1
    assert scales != {0.0}
    assert np.ptp([fit.loglik for fit in fits]) < 0.01


@given(first=st.integers(0, 5), noise=st.lists(st.floats(-0.4, 0.4), min_size=6, max_size=6))
def test_a_tie_selects_the_smallest_scale(first, noise):
    log_evidence = 10.0 * np.minimum(np.arange(6), first) + noise
    assert select_candidate(SCALES, log_evidence) == first


def test_the_best_candidate_of_a_scale_is_selected_across_starts():
    assert select_candidate(np.array([0.0, 1.0, 0.0, 1.0]), np.array([0.0, 3.0, -2.0, 3.5])) == 3


@pytest.mark.parametrize("seed", [0, 5])
def test_the_method_does_not_change_the_chosen_gate(seed):
    cohort = pj.simulate("quadratic-gate", 200, seed=seed)
    fits = [pj.fit(cohort.data, method=method, **cohort.options) for method in ("quasi-newton", "em", "svi")]
    assert [fit.gate for fit in fits] == ["neural" if seed else "logistic"] * 3
    assert np.ptp([fit.loglik for fit in fits]) < 0.1
