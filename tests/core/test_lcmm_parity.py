"""Our fits from default starts against R's lcmm 2.2.2."""

import re

import numpy as np
import pytest
import torch

import pyrojlcm as pj
from pyrojlcm.backends.objective import Objective
from pyrojlcm.inference.optimum import get_optimizer
from pyrojlcm.simulation import match_classes
from tests.core.references import (
    OTHER_MODELS,
    WEIBULL_ONE_MARKER,
    draw_random_starts,
    fit_case,
    fit_reference_case,
    get_reference_case,
    load_reference_data,
    reorder_as_lcmm,
    translate_estimates,
)
from tests.shared import read_shared_json, read_shared_table


def test_every_reference_case_is_covered():
    assert sorted(WEIBULL_ONE_MARKER + OTHER_MODELS) == sorted(read_shared_json("reference/lcmm.json"))


@pytest.mark.parametrize("name", WEIBULL_ONE_MARKER + OTHER_MODELS)
def test_likelihood_and_criteria(name):
    fit, optimum = fit_reference_case(name)
    expected = optimum["expected"]
    assert fit.converged
    assert fit.loglik == pytest.approx(expected["loglik"], abs=0.01)
    assert fit.n_parameters == len(fit.estimates) == expected["n_parameters"]
    assert (fit.aic, fit.bic) == pytest.approx((expected["aic"], expected["bic"]), abs=0.02)
    if fit.G > 1:
        assert fit.entropy == pytest.approx(expected["entropy"], abs=0.001)
        assert fit.icl == pytest.approx(expected["icl"], abs=0.2)
        assert sorted(fit.classes.value_counts()) == pytest.approx(sorted(expected["class_sizes"]), abs=1)


@pytest.mark.parametrize("name", WEIBULL_ONE_MARKER)
def test_estimates_and_standard_errors(name):
    fit, optimum = fit_reference_case(name)
    translated, covariance = translate_estimates(optimum["estimates"])
    # Our log-odds are against class 1 and lcmm's against the last, so move its last class first.
    fit = reorder_as_lcmm(fit, translated).reorder([fit.G, *range(1, fit.G)])
    table = fit.estimates
    for (submodel, term, group), (value, se) in translated.items():
        rows = table[(table.submodel == submodel) & (table.term == term)]
        ((estimate, our_se),) = (rows[rows["class"] == group % fit.G + 1] if group else rows)[["estimate", "se"]].values
        assert abs(estimate - value) < 0.05 * se, (term, group)
        assert our_se == pytest.approx(se, rel=0.05), (term, group)
    sd = np.sqrt(covariance.diagonal())
    expected = [*sd, *(covariance / np.outer(sd, sd))[np.tril_indices(len(sd), -1)]]
    random = table[table.term.str.match(r"sd\(|cor\(")]
    assert (abs(random.estimate - expected) < 0.05 * random.se).all()


@pytest.mark.parametrize("name", ["paquid-g3", "pbc-g3", "pbc-g2-competing"])
def test_class_probabilities(name):
    fit, expected = (
        fit_reference_case(name)[0],
        read_shared_table(f"reference/{name}-subjects.csv").set_index("subject"),
    )
    fit = fit.reorder(match_classes(fit.classes, expected["class"]))
    visits = read_shared_table(get_reference_case(name)["file"])
    for actual, given in ((fit.class_probabilities, "all"), (fit.predict_class(visits), "markers")):
        np.testing.assert_allclose(actual, expected.filter(like=given + "_").loc[actual.index], atol=0.005)


@pytest.mark.parametrize("name", WEIBULL_ONE_MARKER)
def test_weak_priors_barely_change_the_log_likelihood(name):
    assert fit_case(name, mode="map").loglik == pytest.approx(get_reference_case(name)["expected"]["loglik"], abs=1)


@pytest.mark.parametrize("seed", range(20))
def test_paquid_with_four_classes_reaches_the_best_on_every_seed(seed):
    assert fit_case("paquid-g4", seed=seed).loglik >= -9267.49


def test_paquid_with_four_classes_has_two_optima():
    case = get_reference_case("paquid-g4")
    gap = case["higher"]["expected"]["loglik"] - case["expected"]["loglik"]
    message = dict(fit_reference_case("paquid-g4")[0].flags.values)["other optimum"]
    assert float(re.search(r"only (\S+) lower", message)[1]) == pytest.approx(gap, abs=0.01)


@pytest.mark.parametrize("mode", ["mle", "map"])
def test_paquid_with_five_classes_is_a_nondegenerate_optimum(mode):
    fit = fit_case("paquid-g4", G=5, mode=mode)
    assert fit.converged
    assert fit.loglik > -9253
    assert fit.estimates.query("term == 'shape'").estimate.max() < 200  # a degenerate shape is in the thousands
    assert fit.estimation["collapsed"] > 0 or mode == "map"


def test_aids_with_four_classes_is_flagged():
    with pytest.warns(pj.ConvergenceWarning) as caught:
        fit = fit_case("aids-g3", G=4)
    assert {"small class", "no events"} <= set(fit.flags.kind)
    assert any("Class 4 has 0.0 expected events" in str(warning.message) for warning in caught)
    assert np.isfinite(fit.estimates[["estimate", "se", "lower", "upper"]]).all(axis=None)
    assert "few events" in set(fit_case("aids-g3", G=4, mode="map").flags.kind)


@pytest.mark.filterwarnings("ignore:Another optimum")
def test_a_class_never_collapses_onto_the_zeros_of_the_aids_data():
    fit = pj.fit(load_reference_data("aids-g3"), 3, "mle", gate="logistic", covariance="specific", residual="specific")
    assert fit.converged
    assert fit.estimates.query("term == 'residual_sd'").estimate.min() > 0.1


@pytest.mark.parametrize("name", ["pbc-g3", "paquid-g3"])
@pytest.mark.parametrize("method", ["em", "svi"])
def test_em_and_svi_reach_the_same_optimum(name, method):
    fit = fit_case(name, method=method, starts=8)
    assert fit.converged
    assert fit.loglik == pytest.approx(get_reference_case(name)["expected"]["loglik"], abs=0.01)


@pytest.mark.parametrize("name", ["pbc-g3", "paquid-g3"])
@pytest.mark.parametrize("method", ["em", "svi"])
def test_em_and_svi_reach_the_optimum_without_a_final_bfgs_run(name, method):
    record = fit_reference_case(name)[0].record
    objective = Objective(record.model, record.data.cohort)
    state = draw_random_starts(objective, 6)
    get_optimizer(method, None, torch.Generator())(objective, state, 250, 1e-5)
    assert state.objective_values.max() == pytest.approx(get_reference_case(name)["expected"]["loglik"], abs=0.05)
