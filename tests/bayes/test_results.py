"""Intervals, predictive checks, criteria and the ArviZ export of a Bayesian fit."""

from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pyrojlcm as pj
from pyrojlcm.diagnostics.draw_arrays import sample_prior_points, select_draw_indices
from pyrojlcm.estimates import uncertainty
from tests.bayes.fits import build_small_data, fit_default_posterior
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, fit_configuration

GROUPS = [
    "posterior",
    "sample_stats",
    "prior",
    "prior_predictive",
    "posterior_predictive",
    "observed_data",
    "log_likelihood",
]


@pytest.fixture(scope="module")
def exported():
    return fit_default_posterior().to_arviz()


def test_intervals_of_new_subjects_are_the_quantiles_of_the_gate_in_the_users_units(exported):
    table = fit_default_posterior().class_intervals(
        pd.DataFrame({"id": ["a", "b"], "x": [-1.0, 2.0]}), given="covariates"
    )
    intercept, slope = (exported["posterior"][f"membership_{name}"].values.ravel() for name in ("intercept", "slopes"))
    second = 1 / (1 + np.exp(-intercept - np.outer([-1.0, 2.0], slope)))
    class_rows = table[table["class"] == 2]
    assert list(class_rows.subject) == ["a", "b"]
    np.testing.assert_allclose(class_rows["mean"], second.mean(1), atol=0.01)
    np.testing.assert_allclose(class_rows[["lower", "upper"]].T, np.quantile(second, [0.025, 0.975], axis=1), atol=0.02)


def test_intervals_at_a_landmark_ignore_later_visits():
    visits = simulate_two_classes(10, seed=5)
    altered = visits.assign(y=visits.y.where(visits.time <= 1, 99.0), event=1 - visits.event)
    first, second = (fit_default_posterior().class_intervals(table, landmark=1.0) for table in (visits, altered))
    pd.testing.assert_frame_equal(first, second)
    with pytest.raises(pj.DataError, match="apply to newdata"):
        fit_default_posterior().class_intervals(landmark=1.0)


def test_intervals_do_not_depend_on_the_chunk_size(monkeypatch):
    expected = fit_default_posterior().class_intervals()
    monkeypatch.setattr(uncertainty, "MAX_CHUNK_SIZE", 50)
    pd.testing.assert_frame_equal(fit_default_posterior().class_intervals(), expected)


@pytest.mark.parametrize("mode", ["map", "bayes"])
def test_the_share_of_distinct_classes_has_the_binomial_interval(mode):
    fit = fit_configuration("constant", mode)
    count, total = fit.classes.value_counts()[1], len(fit.classes)
    share = fit.share_intervals().set_index(["kind", "class"]).loc["gate", 1]
    np.testing.assert_allclose(share, stats.beta(count, total - count).ppf([0.5, 0.025, 0.975]), atol=0.02)


def test_checks_pass_on_the_true_model_with_delayed_entry_and_competing_causes():
    checks = fit_configuration("logistic-competing-entry", "bayes").ppc()
    assert len(checks.pvalues) == 12 and checks.pvalues.pvalue.min() > 0.05
    for table in checks.survival, checks.markers:
        assert table.observed.between(table.lower, table.upper).mean() > 0.95


def test_the_observed_statistics_are_kaplan_meier_and_plain_quantiles():
    checks, cohort = fit_default_posterior().ppc(draws=10), build_small_data().cohort
    curve = checks.survival[checks.survival["class"] == "overall"]
    follow_up = stats.CensoredData.right_censored(cohort.events.time.numpy(), cohort.events.cause.numpy() == 0)
    np.testing.assert_allclose(curve.observed, stats.ecdf(follow_up).sf.evaluate(curve.time))
    time, value = cohort.markers[0].time.numpy(), cohort.markers[0].value.numpy()
    first = value[time <= np.quantile(time, 1 / checks.markers.time.nunique())]
    np.testing.assert_allclose(checks.markers.observed[:3], np.quantile(first, [0.1, 0.5, 0.9]))


@pytest.mark.parametrize("misspecified", ["marker", "survival"])
def test_checks_fail_on_the_misspecified_submodel(misspecified):
    visits = simulate_two_classes(400, shape=(6.0, 6.0) if misspecified == "survival" else (1.0, 1.0))
    if misspecified == "marker":
        visits["y"] += 0.6 * (visits.time - 2) ** 2
    data = pj.JointData(visits, longitudinal="y ~ time + trt", survival="Surv(event_time, event) ~ trt")
    checks = pj.fit(data, G=2, hazard="piecewise", hazard_knots=1).ppc()
    pvalues = checks.pvalues[checks.pvalues["class"] == "overall"].set_index("check").pvalue
    assert pvalues[misspecified] < 0.01 and pvalues.drop(misspecified).item() > 0.05


def test_criteria_follow_their_definitions_and_agree(exported):
    fit, terms = fit_default_posterior(), exported["log_likelihood"]["joint"].values.reshape(-1, 120)
    predictive = np.log(np.exp(terms).mean(0))
    np.testing.assert_allclose(fit.waic().pointwise, predictive - terms.var(0, ddof=1))
    assert fit.dic().deviance == pytest.approx(-4 * terms.mean(0).sum() + 2 * predictive.sum())
    loo = fit.loo()
    np.testing.assert_allclose(loo.pointwise, -np.log(np.exp(-terms).mean(0)), atol=0.1)
    assert loo.p == pytest.approx(fit.n_parameters, rel=0.35)
    assert list(loo.pointwise.index) == list(fit.classes.index)
    assert fit.reorder([2, 1]).dic().deviance == pytest.approx(fit.dic().deviance)


@pytest.mark.parametrize("name", ["loo", "waic", "dic"])
def test_criteria_reject_a_point_fit(name):
    with pytest.raises(pj.DataError, match="mode='bayes'"):
        getattr(fit_configuration("constant"), name)()


def test_arviz_summarises_and_compares(exported):
    fit = fit_default_posterior()
    assert all(len(exported[group].data_vars) for group in GROUPS)
    summary = az.summary(exported, round_to=6)
    assert summary.r_hat.max() <= 1.01
    slope = fit.estimates.set_index(["submodel", "term", "class"]).estimate["longitudinal", "time", 2]
    assert summary["mean"]["y_class_coefficients[2, time]"] == pytest.approx(slope, rel=1e-4)
    assert az.loo(exported).elpd == pytest.approx(fit.loo().elpd, abs=0.05)
    one_class = pj.fit(build_small_data(), G=1).to_arviz()
    assert list(az.compare({"one": one_class, "two": exported}).index) == ["two", "one"]


def test_netcdf_keeps_names_with_special_characters_and_a_point_fit_is_labelled(tmp_path):
    pytest.importorskip("h5py", reason="NetCDF needs h5py, which has no build for Python 3.15")
    visits = (
        simulate_two_classes(60).rename(columns={"y": "mg/dl"}).assign(id=lambda table: "p/" + table.id.astype(str))
    )
    fit = pj.fit(pj.JointData(visits, longitudinal="`mg/dl` ~ I(time / 2)", random="~ 1"), G=2)
    fit.to_arviz().to_netcdf(str(tmp_path / "fit.nc"))
    loaded = az.from_netcdf(str(tmp_path / "fit.nc"))
    assert loaded["posterior"].attrs["approximation"] == "Laplace, at the MAP estimate"
    assert list(loaded["log_likelihood"]["subject"].values) == list(fit.classes.index)
    assert "I(time / 2)" in loaded["posterior"]["mg_dl_class_coefficients_term"].values


def test_a_network_is_exported_by_its_outputs():
    exported = fit_configuration("neural", "bayes").to_arviz()
    assert not [name for name in exported["posterior"].data_vars if name.startswith("membership")]
    output = exported["posterior"]["gate_output"]
    x = np.array([float(label.removeprefix("x=")) for label in output["gate_input"].values])
    truth = 1 / (1 + np.exp(-2.5 + 2.5 * x**2))
    assert np.abs(output.sel({"class": 1}).mean(("chain", "draw")) - truth).mean() < 0.1
    assert exported["gate_weights"]["weights"].std(("chain", "draw")).min() > 0


def test_fixed_parameters_flat_priors_and_missing_rows_omit_groups_and_terms():
    pinned = CONFIGURATIONS["pinned"]
    fit = pj.fit(pinned.data, mode="mle", **pinned.options)
    exported = fit.to_arviz()
    assert not hasattr(exported, "prior")
    terms = list(exported["posterior"]["y_class_coefficients_term"].values)
    assert terms == ["Intercept, class 1", "Intercept, class 2", "time, class 2"]
    assert not hasattr(type(fit)(replace(fit.record, data=None)).to_arviz(), "observed_data")


def test_prior_draws_follow_the_priors():
    model = fit_default_posterior().record.model
    points, layout = sample_prior_points(model, 2000, seed=0), model.layout
    standard, unsigned = (points - layout.center) * layout.precision.sqrt(), layout.get_site_mask(unsigned=True)
    assert stats.kstest(standard[:, ~unsigned].flatten(), "norm").pvalue > 0.01
    assert stats.kstest(standard[:, unsigned].flatten(), "halfnorm").pvalue > 0.01


@given(st.integers(1, 64), st.integers(4, 5000), st.integers(1, 10**6))
def test_thinning_bounds_memory(chains, draws, elements_per_draw):
    indices = select_draw_indices(torch.empty(chains, draws, 0), elements_per_draw, max_elements=10**6)
    assert len(indices) >= 4 and indices.max() < draws and torch.equal(indices, indices.unique())
    assert len(indices) < 8 or chains * (len(indices) - 1) * elements_per_draw <= 10**6
