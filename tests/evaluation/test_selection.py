"""Choosing the number of classes, and testing it."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import pyrojlcm as pj
from pyrojlcm.evaluation import likelihood_ratio, selection
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, FORMULAS, fit_configuration

DATA = CONFIGURATIONS["constant"].data


@cache
def get_selection():
    return pj.select(DATA, range(1, 5), mode="mle", starts=1)


def test_the_table_matches_each_fit_and_bic_selects_the_true_class_count():
    result = get_selection()
    assert result.best is result.fits[2]
    assert repr(result).endswith("Best by BIC: G=2")
    for G, fit in result.fits.items():
        for name in "loglik", "n_parameters", "aic", "bic", "sabic", "icl", "entropy", "converged":
            assert result.table.loc[G, name] == getattr(fit, name)
    row, probabilities = result.table.loc[2], result.best.class_probabilities
    assert row.smallest_class == pytest.approx(probabilities.mean().min())
    assert row.mean_diagonal == pytest.approx(probabilities.max(axis=1).groupby(result.best.classes).mean().mean())
    assert row.score_statistic == result.best.score_test().statistic
    assert result.table["flags"][[1, 2]].tolist() == ["score test rejects", ""]


def test_the_log_likelihood_is_nondecreasing_in_g_even_from_one_start():
    table = get_selection().table
    assert (table.loglik.diff().dropna() > -1e-6).all()


def test_a_decrease_under_priors_is_flagged_and_not_clamped():
    smaller = fit_configuration("constant").record
    for change, kind in (0.0, "no gain"), (-1.0, "likelihood fell"):
        larger = replace(smaller, facts=smaller.facts | {"loglik": smaller.facts["loglik"] + change})
        fit = pj.Fit(selection._select_better_fit(larger, pj.DataError(), smaller))
        assert (fit.loglik, fit.flags.kind.tolist()) == (smaller.facts["loglik"] + change, [kind])


@pytest.mark.parametrize("kind", ["empty class", "duplicate classes"])
def test_a_degenerate_fit_is_never_best(kind):
    def add_flags(*class_counts):
        return replace(get_selection(), flags=pd.DataFrame({"G": class_counts, "kind": kind, "message": ""}))

    assert get_selection().table.bic.drop(2).idxmin() == add_flags(2).best.G
    with pytest.raises(pj.DataError, match="Include a smaller G"):
        _ = add_flags(1, 2, 3, 4).best


def test_classes_that_cannot_differ_are_flagged():
    data = pj.JointData(simulate_two_classes(), longitudinal=None, survival="Surv(event_time, event) ~ 1")
    result = pj.select(data, [1, 2], "aic", fixed={("survival", "shape", None): 1.0})
    assert result.best.G == 1
    assert "no gain" in result.table["flags"][2] or "likelihood fell" in result.table["flags"][2]
    assert result.table.score_pvalue.isna().all()


def test_a_class_count_that_cannot_be_fitted_is_a_flagged_row():
    with pytest.warns(pj.ConvergenceWarning, match="G=5 was not fitted"):
        result = pj.select(pj.JointData(simulate_two_classes(14), **FORMULAS), [1, 5])
    assert list(result.fits) == [1]
    assert result.table["flags"][5] == "not fitted"
    assert "the limit is 4" in result.flags.message.iloc[-1]
    assert result.best.G == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"G": []}, "G is empty"),
        ({"G": [0]}, "G=0"),
        ({"criterion": "entropy"}, "criterion='entropy'"),
        ({"criterion": "loo"}, "needs mode='bayes'"),
        ({"hazrd": "weibull"}, "'hazrd' is not an option"),
    ],
)
def test_invalid_select_arguments_are_named(arguments, message):
    with pytest.raises(pj.DataError, match=message):
        pj.select(DATA, **arguments)


def test_the_bootstrap_rejects_too_few_classes_and_not_too_many():
    test = pj.bootstrap_lrt(fit_configuration("constant"), 4, starts=2)
    assert test.statistic == pytest.approx(2 * (fit_configuration("constant").loglik - pj.fit(DATA, 1).loglik))
    assert test.pvalue == 0.2
    assert 0 < np.median(test.null_statistics) < 20 < test.statistic
    assert pj.bootstrap_lrt(pj.fit(DATA, 3, init=get_selection().fits[3]), 3, starts=2).pvalue > 1 / 4


def test_the_bootstrap_needs_a_fit_with_two_classes():
    with pytest.raises(pj.DataError, match="at least 2"):
        pj.bootstrap_lrt(get_selection().fits[1])
    with pytest.raises(pj.DataError, match="takes a Fit"):
        pj.bootstrap_lrt(DATA)


def test_results_are_the_same_in_any_number_of_processes():
    def compute_results(n_jobs):
        return (
            pj.select(DATA, [1, 2], n_jobs=n_jobs).table,
            pj.cross_validate(DATA, 2, 1, 3, folds=2, replicates=5, n_jobs=n_jobs),
            pd.DataFrame(pj.bootstrap_lrt(fit_configuration("constant"), 2, starts=2, n_jobs=n_jobs).null_statistics),
        )

    thread_count = torch.get_num_threads()
    for sequential, parallel in zip(compute_results(1), compute_results(2), strict=True):
        pd.testing.assert_frame_equal(sequential, parallel, check_exact=True)
    assert torch.get_num_threads() == thread_count


def test_crosstab_counts_the_common_subjects():
    first = fit_configuration("constant")
    second = pj.fit(DATA.subset(range(1, 101)), 1)
    assert pj.crosstab(first, second)[1].tolist() == first.classes.loc[:100].value_counts().sort_index().tolist()
    counts = first.classes.value_counts()
    assert pj.crosstab(first, first.reorder([2, 1])).to_numpy().tolist() == [[0, counts[1]], [counts[2], 0]]


def test_a_bayesian_selection_has_loo_and_the_start_counts():
    with pytest.warns(pj.ConvergenceWarning, match="chains have not converged"):
        result = pj.select(DATA, [1, 2], "loo", mode="bayes", chains=4, draws=25)
    assert "G=2 (NOT converged)" in repr(result)
    assert (result.best.G, result.best.mode) == (2, "bayes")
    assert result.table.loo[2] == result.best.loo().deviance == pytest.approx(result.table.aic[2], abs=10)
    assert result.table.reached[2] > 1


def test_the_bootstrap_draws_a_profiles_covariates_too():
    record = fit_configuration("profile-marker-entry-missing").record
    observed, simulated = record.data.cohort, likelihood_ratio.draw_cohort(record, torch.Generator().manual_seed(0))
    age, observed_age = (pd.Series(cohort.profile_continuous[:, 0]) for cohort in (simulated, observed))
    assert abs(age.corr(observed_age)) < 0.25
    assert age.isna().equals(observed_age.isna())
    assert ((simulated.profile_discrete < 0) == (observed.profile_discrete < 0)).all()
    # The outcomes follow the new covariates, or the cohort would be far less likely than the real one.
    log_likelihood = record.bind(simulated).compute_log_likelihood(record.estimate)[0]
    assert log_likelihood.mean().item() == pytest.approx(
        record.facts["loglik"] / len(observed), abs=4 * log_likelihood.std().item() / len(observed) ** 0.5
    )


@pytest.mark.parametrize("gate", ["neural", "logistic"])
def test_duplicate_classes_that_approximate_a_nonlinear_gate_are_not_selected(gate):
    result = pj.select(pj.simulate("two-class", 1000, 9006).data, (2, 3), gate=gate)
    assert result.table["bic"].idxmin() == 3
    assert "the gate tells them apart" in dict(result.fits[3].flags.values)["duplicate classes"]
    assert result.best.G == 2


@pytest.mark.filterwarnings("ignore:Another optimum")
def test_classes_separated_by_the_gate_and_the_outcomes_are_not_duplicates():
    simulation = pj.simulate("three-class", 100, 9000)
    assert "duplicate classes" not in pj.fit(simulation.data, **simulation.options).flags["kind"].tolist()
