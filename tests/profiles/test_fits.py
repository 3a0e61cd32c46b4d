"""Fitting with a profile, and the results that describe it."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal, weibull_min

import pyrojlcm as pj
from pyrojlcm.simulation import match_classes
from tests.profiles import oracle
from tests.profiles.cohorts import simulate_profile_cohort
from tests.profiles.configurations import CONFIGURATIONS


def build_data(table, profile, **formulas):
    return pj.JointData(table, longitudinal=None, profile=profile, **formulas)


@cache
def fit_profile_configuration(name="profile-alone"):
    return pj.fit(CONFIGURATIONS[name].data, **CONFIGURATIONS[name].options)


def test_one_class_is_the_sum_of_its_closed_form_terms():
    table = simulate_profile_cohort()
    fit = pj.fit(build_data(table, "~ age + size + smoker + sex + grade"), 1, mode="mle")
    continuous = table[["age", "size"]].to_numpy()
    normal = multivariate_normal.logpdf(continuous, continuous.mean(0), np.cov(continuous.T, ddof=0)).sum()
    counts = np.concatenate([table[["smoker", "sex"]].value_counts(), table["grade"].value_counts()])
    survival = pj.fit(build_data(table, None), 1, mode="mle")
    assert fit.loglik == pytest.approx(normal + counts @ np.log(counts / len(table)) + survival.loglik, abs=1e-4)
    assert fit.n_parameters == 5 + 3 + 2 + 2
    rho = fit.estimates.set_index("term").loc["rho", "estimate"]
    assert rho == pytest.approx(np.corrcoef(table["smoker"], table["sex"] == "male")[0, 1], abs=1e-4)


def test_the_scenario_is_recovered():
    simulation = pj.simulate("profiles", 1000, seed=1)
    fit = pj.fit(simulation.data, **simulation.options)
    fit = fit.reorder(match_classes(fit.class_probabilities, simulation.truth.classes))
    table = simulation.truth.parameters.merge(fit.estimates, on=["submodel", "term", "class"])
    assert len(table) == len(fit.estimates) == fit.n_parameters
    assert ((table["estimate"] - table["value"]).abs() < 4 * table["se"]).all()
    assert (fit.classes == simulation.truth.classes).mean() > 0.92


def test_units_change_nothing_but_the_jacobian():
    table = simulate_profile_cohort(missing=0.1)
    rescaled = table.assign(age=1e6 + 365 * table["age"], size=-1e-4 * table["size"])
    original_fit, rescaled_fit = (
        pj.fit(build_data(rows, "~ age + size + smoker + sex"), 2) for rows in (table, rescaled)
    )
    jacobian = len(table) * np.log(365) + table["size"].count() * np.log(1e-4)
    assert original_fit.loglik - rescaled_fit.loglik == pytest.approx(jacobian, abs=1e-2)
    np.testing.assert_allclose(original_fit.class_probabilities, rescaled_fit.class_probabilities, atol=1e-3)


@pytest.mark.parametrize(
    ("dependence", "fixed_values"),
    [("pairwise", {"rho": 0.1, "sd(age)": 6.0}), ("shared", {"gamma": 1.0, "loading(age)": 0.0})],
)
def test_profile_parameters_can_be_fixed(dependence, fixed_values):
    data = build_data(simulate_profile_cohort(), "~ age + smoker + sex")
    fixed = {("profile", term, None): value for term, value in fixed_values.items()}
    fit = pj.fit(data, 2, fixed=fixed, profile_dependence=dependence, starts=4)
    params = oracle.get_class_parameters(fit.record.model, fit.record.point[None], 2)
    assert {term: params[term] for term in fixed_values} == pytest.approx(fixed_values)
    assert fit.converged


def test_a_few_tied_values_do_not_become_a_class():
    table = simulate_profile_cohort()
    table.loc[:7, "size"] = 3.0
    fit = pj.fit(build_data(table, "~ size", survival=None), 2, mode="mle")
    assert fit.class_profiles().query("statistic == 'sd'")["estimate"].min() > 0.3


def test_a_class_of_tied_values_has_the_minimum_sd_and_is_flagged():
    table = simulate_profile_cohort()
    table.loc[table["truth"] == 2, "size"] = 0.0
    with pytest.warns(pj.ConvergenceWarning, match="SD of 'size' is at its floor"):
        fit = pj.fit(build_data(table, "~ size + age"), 2)
    assert fit.class_profiles().query("statistic == 'sd'")["estimate"].min() > 0.0099 * table["size"].std()


def test_binaries_that_imply_each_other_are_flagged():
    table = simulate_profile_cohort(1000)
    table["node"] *= table["smoker"]
    with pytest.warns(pj.ConvergenceWarning, match="end of the range"):
        fit = pj.fit(build_data(table, "~ smoker + node", survival=None), 1)
    rho = fit.estimates.set_index("term").loc["rho", "estimate"]
    assert rho == pytest.approx(table["smoker"].corr(table["node"]), abs=0.02)


def test_binaries_above_the_pairwise_limit_are_independent():
    table = pd.DataFrame(np.random.default_rng(0).integers(2, size=(60, 11))).add_prefix("b")
    data = build_data(table.assign(id=range(60)), list(table), survival=None)
    with pytest.warns(pj.DataWarning, match="at most 10"):
        fit = pj.fit(data, 1, mode="mle")
    np.testing.assert_allclose(fit.estimates["estimate"], table.mean(), atol=1e-4)


def test_too_many_continuous_covariates_are_refused():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 31))).add_prefix("x")
    with pytest.raises(pj.DataError, match="The limit is 30"):
        pj.fit(build_data(table.assign(id=range(60)), list(table), survival=None), 1)


def test_class_profiles_match_the_class_sample_statistics():
    table, profiles = CONFIGURATIONS["profile-alone"].visits, fit_profile_configuration().class_profiles()
    assert list(profiles) == ["class", "covariate", "statistic", "estimate", "lower", "upper"]
    assert ((profiles["lower"] < profiles["estimate"]) & (profiles["estimate"] < profiles["upper"])).all()
    actual = profiles.set_index(["class", "covariate", "statistic"])["estimate"]
    for class_number, class_rows in table.groupby("truth"):
        expected = {
            ("size", "mean"): class_rows["size"].mean(),
            ("size", "sd"): class_rows["size"].std(),
            ("age, size", "correlation"): class_rows["age"].corr(class_rows["size"]),
            ("sex=male", "proportion"): (class_rows["sex"] == "male").mean(),
        } | {
            (f"grade={level}", "proportion"): proportion
            for level, proportion in class_rows["grade"].value_counts(True).items()
        }
        assert {key: actual[class_number, *key] for key in expected} == pytest.approx(expected, abs=0.03)


def test_class_profiles_need_a_profile():
    with pytest.raises(pj.DataError, match="needs a profile"):
        pj.fit(build_data(simulate_profile_cohort(), None), 1).class_profiles()


def compute_class_survival(fit, table, time):
    classes = [oracle.get_class_parameters(fit.record.model, fit.record.point[None], g) for g in (1, 2)]
    return np.array(
        [
            weibull_min.sf(time, params["shape"], scale=params["scale"]) ** np.exp(params["trt"] * table["trt"])
            for params in classes
        ]
    )


@pytest.mark.parametrize("over", ["class", "cohort"])
def test_adjusted_survival_averages_the_subjects_curves(over):
    fit, table = fit_profile_configuration(), CONFIGURATIONS["profile-alone"].visits
    curves = fit.adjusted_survival([1.0, 3.0], over, given_time=1.0)
    weights = fit.class_probabilities.T if over == "class" else np.ones((2, len(table)))
    expected = np.average(compute_class_survival(fit, table, 3) / compute_class_survival(fit, table, 1), 1, weights)
    final_rows = curves[curves["time"] == 3]
    np.testing.assert_allclose(final_rows["survival"], expected, atol=1e-10)
    assert ((final_rows["lower"] < final_rows["survival"]) & (final_rows["survival"] < final_rows["upper"])).all()
    assert (curves.loc[curves["time"] == 1, ["survival", "lower", "upper"]] == 1).all(axis=None)


def test_class_and_risk_are_predicted_from_covariates_alone():
    fit = fit_profile_configuration()
    model, point = fit.record.model, fit.record.point[None]
    new_subjects = pd.DataFrame(
        {
            "id": [1, 2, 3],
            "trt": [0, 1, 1],
            "age": [60.0, np.nan, np.nan],
            "size": [3.0, 2.8, np.nan],
            "smoker": [1, 0, np.nan],
            "sex": ["male", None, None],
            "grade": ["II", "I", None],
        }
    )
    class_odds = np.exp([[oracle.get_class_parameters(model, point, g)["Intercept"]] for g in (1, 2)])
    weights = class_odds * oracle.compute_densities(model, point, new_subjects)
    weights /= weights.sum(0)
    np.testing.assert_allclose(fit.predict_class(new_subjects, given="covariates").T, weights, atol=1e-10)
    risk = fit.predict_risk(new_subjects, landmark=0, horizon=4)["risk"]
    np.testing.assert_allclose(risk, 1 - (weights * compute_class_survival(fit, new_subjects, 4)).sum(0), atol=1e-10)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_results_exist_for_every_kind_of_profile_model(name):
    fit, configuration = fit_profile_configuration(name), CONFIGURATIONS[name]
    curves = fit.adjusted_survival(draws=0).pivot(index="time", columns="class", values="survival")
    assert (curves.diff().dropna() < 0).all(axis=None)
    assert (curves[1] >= curves[2]).all()
    ages = fit.class_profiles().query("covariate == 'age' and statistic == 'mean'")["estimate"]
    np.testing.assert_allclose(ages, [50, 70], atol=1.5)
    assert (fit.evaluate(configuration.visits, landmark=1.0, horizon=3.0)["auc"].iloc[0]) > 0.65


def test_select_finds_the_classes():
    assert pj.select(CONFIGURATIONS["profile-alone"].data, G=[1, 2, 3]).best.G == 2


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_flat_priors_give_nearly_the_same_fit(name):
    fit = fit_profile_configuration(name)
    mle_fit = pj.fit(CONFIGURATIONS[name].data, mode="mle", init=fit, **CONFIGURATIONS[name].options)
    assert 0 <= mle_fit.loglik - fit.loglik < 1
    assert mle_fit.converged


@pytest.mark.filterwarnings("ignore::pyrojlcm.ConvergenceWarning")
def test_the_posterior_agrees_with_the_mode_and_is_exported_to_arviz():
    configuration, mode = CONFIGURATIONS["profile-alone"], fit_profile_configuration().class_profiles()
    fit = pj.fit(configuration.data, mode="bayes", chains=4, draws=50, **configuration.options)
    relative_differences = (fit.class_profiles()["estimate"] - mode["estimate"]) / (mode["upper"] - mode["lower"])
    assert relative_differences.abs().max() < 0.25
    posterior = fit.to_arviz().posterior
    assert any("profile" in name for name in posterior.data_vars)
