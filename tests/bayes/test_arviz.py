"""ArviZ's functions accept the export, and compute the right values from it."""

from dataclasses import replace
from functools import cache, partial

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import pyrojlcm as pj
from pyrojlcm.diagnostics import arviz_outcomes
from pyrojlcm.diagnostics.draw_arrays import select_draw_indices
from tests.bayes.fits import fit_default_posterior
from tests.cohorts import simulate_two_classes
from tests.configurations import fit_configuration

COMPETING = "logistic-competing-entry"
PARAMETER = {"var_names": ["y_residual_sd"]}
OUTCOMES = {"var_names": ["y", "event_time"]}
PLOTS = {
    "plot_trace": PARAMETER,
    "plot_rank": PARAMETER,
    "plot_dist": PARAMETER,
    "plot_ess": PARAMETER,
    "plot_autocorr": PARAMETER,
    "plot_prior_posterior": PARAMETER,
    "plot_psense_dist": PARAMETER,
    "plot_psense_quantities": PARAMETER,
    "plot_pair": {"var_names": ["y_residual_sd", "class_share"]},
    "plot_forest": {"var_names": ["y_class_coefficients"]},
    "plot_energy": {},
    "plot_ppc_dist": OUTCOMES | {"num_samples": 3},
    "plot_ppc_pit": OUTCOMES,
    "plot_ppc_tstat": OUTCOMES,
    "plot_ppc_interval": {"var_names": "event_time"},
    "plot_loo_pit": {},
}


@cache
def export_fit(name=None, censored=True):
    return (fit_configuration(name) if name else fit_default_posterior()).to_arviz(censored=censored)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def estimate_survival(time, status):
    return stats.ecdf(stats.CensoredData.right_censored(time, status == 0)).sf


@pytest.mark.parametrize("function", PLOTS)
def test_plots_contain_data(function):
    figure = getattr(az, function)(export_fit(), **PLOTS[function]).get_viz("figure")
    assert any(axes.has_data() for axes in figure.axes)


def test_loo_plots_and_comparison():
    result = az.loo(export_fit(), pointwise=True)
    comparison = az.compare({"one": pj.fit(fit_default_posterior().record.data, G=1).to_arviz(), "two": result})
    assert result.n_data_points == 120 and list(comparison.index) == ["two", "one"]
    for plot in az.plot_khat(result), az.plot_compare(comparison):
        assert any(axes.has_data() for axes in plot.get_viz("figure").axes)


@pytest.mark.parametrize("name", [None, COMPETING])
def test_the_observed_curve_is_the_kaplan_meier_of_any_event(name):
    events = (fit_configuration(name) if name else fit_default_posterior()).record.data.cohort.events
    plot = az.plot_ppc_censored(export_fit(name), var_names="event_time", num_samples=2)
    time, survival = plot.viz["observed_km"]["event_time"].item().get_data()
    expected = estimate_survival(events.time.numpy(), events.cause.numpy())
    np.testing.assert_allclose(survival, expected.evaluate(time), atol=1e-12)


# The observed curve of "value-entry" is 0.043 from the replicates' expectation, which leaves little Monte Carlo error.
@pytest.mark.parametrize(
    ("name", "draw_count"), [("constant", 40), (COMPETING, 40), ("value-entry", 400), ("independent-effects", 40)]
)
def test_uncensored_replicates_follow_the_kaplan_meier_from_entry(name, draw_count):
    events = fit_configuration(name).record.data.cohort.events
    record = fit_configuration(name).record
    tree = pj.Fit(replace(record, draws=record.sample_points(draw_count)[None])).to_arviz(censored=False)
    duration = (events.time - events.entry).numpy()
    grid = np.quantile(duration, [0.25, 0.5, 0.75, 0.9])
    expected = estimate_survival(duration, events.cause.numpy()).evaluate(grid)
    plot = az.plot_ppc_censored(tree, var_names="event_time", num_samples=draw_count)

    def evaluate_line(line):
        time, survival = line.get_data()
        return survival[np.searchsorted(time, grid, side="right") - 1]

    np.testing.assert_allclose(evaluate_line(plot.viz["observed_km"]["event_time"].item()), expected)
    replicated = np.mean([evaluate_line(line) for line in plot.viz["predictive"]["event_time"].values], axis=0)
    np.testing.assert_allclose(replicated, expected, atol=0.05)


@pytest.mark.parametrize("name", [None, COMPETING])
def test_loo_pit_is_uniform_under_the_true_model(name):
    pit = az.loo_pit(export_fit(name))
    first_rows = np.unique(export_fit(name)["constant_data"]["y_subject"], return_index=True)[1]
    for values in pit["event_time"].values, pit["event"].values, pit["y"].values[first_rows]:
        assert stats.kstest(values, "uniform").pvalue > 0.01


def test_thinned_replicates_give_loo_pit_at_their_draws(monkeypatch):
    monkeypatch.setattr(arviz_outcomes, "select_draw_indices", partial(select_draw_indices, max_elements=400_000))
    tree = fit_default_posterior().to_arviz()
    draws = tree["posterior_predictive"]["draw"].values
    assert len(draws) < tree["posterior"].sizes["draw"]
    pit = az.loo_pit(tree.drop_nodes(["prior", "prior_predictive"]).sel(draw=draws), var_names="event_time")
    assert np.abs(pit["event_time"] - az.loo_pit(export_fit(), var_names="event_time")["event_time"]).mean() < 0.05


def test_psense_finds_a_strong_prior_and_no_other():
    assert az.psense_summary(export_fit())["prior"].max() < 0.1
    data = pj.JointData(simulate_two_classes(120), random="~ 1", survival="Surv(event_time, event) ~ trt")
    prior = {"survival.coefficients": {"family": "Normal", "loc": -0.5, "scale": 0.1}}
    table = az.psense_summary(pj.fit(data, G=1, priors=prior).to_arviz())
    assert table["prior"].idxmax() == "survival_coefficients[trt]" and table["prior"].max() > 0.3


def test_summaries_accept_competing_risks_and_delayed_entry():
    tree = export_fit(COMPETING)
    assert np.isfinite(az.summary(tree, round_to=4)[["mean", "sd"]].to_numpy(float)).all()
    assert np.isfinite(az.psense_summary(tree)[["prior", "likelihood"]].to_numpy(float)).all()
