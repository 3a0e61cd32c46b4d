"""The data that the plots draw, and their lack of side effects."""

import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import pyrojlcm as pj
from pyrojlcm.reporting import style
from pyrojlcm.reporting.plots import criteria
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, fit_configuration

COMPETING = "logistic-competing-entry"
SWITCHING = [name for name, row in CONFIGURATIONS.items() if row.options.get("switching")]
PROFILES = [name for name, row in CONFIGURATIONS.items() if row.formulas.get("profile")]


def get_class_lines(ax, class_number, **properties):
    """Return the points of the lines that have the class's colour and ``properties``, such as linewidth=2."""
    class_lines = [line for line in ax.lines if to_hex(line.get_color()) == style.get_class_color(class_number).lower()]
    return [
        line.get_xydata()
        for line in class_lines
        if all(getattr(line, f"get_{key}")() == properties[key] for key in properties)
    ]


def get_legend_labels(ax):
    return [text.get_text() for text in ax.figure.legends[0].get_texts()]


def test_trajectories_are_the_table_and_follow_a_reordering():
    fit = fit_configuration("constant")
    ax, swapped = fit.plot.trajectories(covariates={"trt": 1}), fit.reorder([2, 1]).plot.trajectories(observed=False)
    for class_number in 1, 2:
        [curve] = get_class_lines(ax, class_number)
        table = fit.class_trajectories(curve[:, 0], {"trt": 1})
        assert curve[:, 1] == pytest.approx(table["mean"][table["class"] == class_number])
        assert (
            np.sign(np.diff(get_class_lines(swapped, 3 - class_number)[0][:, 1])).tolist()
            == np.sign(np.diff(curve[:, 1])).tolist()
        )
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("time", "y")
    assert len(ax.collections[0].get_offsets()) == 1200


def test_curve_ends_with_the_class_data_or_is_extrapolated_dotted():
    table = simulate_two_classes().query("truth == 2 or time < 2.2")
    censoring_time = np.where(table.truth == 1, 2, 11)
    table = table.assign(
        event=table.event * (table.event_time < censoring_time), event_time=table.event_time.clip(upper=censoring_time)
    )
    fit = pj.fit(pj.JointData(table, known_class="truth"), 2)
    ax = fit.plot.trajectories(extrapolate=True)
    assert (
        get_class_lines(ax, 1, linestyle="-")[0][:, 0].max()
        < 2.2
        < get_class_lines(ax, 2, linestyle="-")[0][:, 0].max()
    )
    assert get_class_lines(ax, 1, linestyle=":")[0][:, 0].max() == fit.record.model.encoder.time_range[1] > 3.8
    ends = [
        max(line[:, 0].max() for line in get_class_lines(fit.plot.survival(), class_number)) for class_number in (1, 2)
    ]
    assert ends[0] < 2.3 and ends[1] > 10


def test_a_correct_model_follows_the_weighted_kaplan_meier_curve():
    ax = fit_configuration("constant").plot.survival()
    for class_number in 1, 2:
        model, steps = get_class_lines(ax, class_number)
        assert model[0].tolist() == steps[0].tolist() == [0, 1]
        assert np.abs(np.interp(steps[:, 0], *model.T) - steps[:, 1]).max() < 0.1


def test_with_delayed_entry_curves_are_conditional_on_a_stated_time():
    plot = fit_configuration(COMPETING).plot
    death, dropout = plot.survival(given_time=1.5)
    assert death.get_xlabel() == "time (given event-free at 1.5)" and "dropout" in dropout.get_ylabel()
    assert [line[0].tolist() for line in get_class_lines(death, 1)] == [[1.5, 0], [1.5, 0]]
    assert "given event-free at" in plot.survival("death").get_xlabel()


def test_survival_at_given_covariates_is_the_table_alone():
    fit = fit_configuration(COMPETING)
    [curve] = get_class_lines(fit.plot.survival("death", given_time=1, covariates={"trt": 1}), 2)
    table = fit.class_survival(curve[:, 0], {"trt": 1}, 1).query("`class` == 2 and cause == 'death'")
    assert curve[:, 1] == pytest.approx(table["incidence"], abs=1e-5)


def test_residual_plots_pair_each_marker_with_its_own_rows():
    fit = fit_configuration("two-markers-diagonal")
    marker_rows = fit.residuals().query("marker == 'z'")
    scatter, means = fit.plot.observed_predicted("z")
    assert np.asarray(scatter.collections[0].get_offsets()) == pytest.approx(
        marker_rows[["fitted_subject", "observed"]].to_numpy()
    )
    predicted, observed = get_class_lines(means, 1)
    assert predicted == pytest.approx(observed, abs=0.15)
    axes = fit.plot.residuals()
    assert np.asarray(axes[4].collections[0].get_offsets()) == pytest.approx(
        marker_rows[["time", "residual_subject"]].to_numpy()
    )
    assert (
        axes[5].lines[0].get_ydata()[[0, -1]].tolist() == marker_rows["residual_subject"].agg(["min", "max"]).tolist()
    )


def test_the_gate_has_curves_for_numbers_and_points_for_levels():
    fit = fit_configuration(COMPETING)
    numeric_axes, categorical_axes = fit.plot.gate()
    table = fit.partial_dependence("x").query("`class` == 2")
    assert get_class_lines(numeric_axes, 2)[0] == pytest.approx(table[["value", "share"]].to_numpy())
    assert [text.get_text() for text in categorical_axes.get_xticklabels()] == ["0", "1"]


def test_membership_shows_each_subjects_assigned_class():
    fit = fit_configuration("free-variances")
    ax, max_probability = fit.plot.membership(), fit.class_probabilities.max(axis=1)
    bars = [patch.get_data() for patch in fit.plot.classification().patches]
    for class_number, bar in enumerate(bars, 1):
        assert get_class_lines(ax, class_number)[0][:, 1] == pytest.approx(
            np.sort(max_probability[fit.classes == class_number])[::-1]
        )
        assert (bar.values - bar.baseline).mean() == pytest.approx(fit.class_probabilities[class_number].mean())
    assert np.maximum(*(bar.values for bar in bars)) == pytest.approx(1)


def test_subject_prediction_ignores_data_after_the_landmark():
    fit = fit_configuration(COMPETING)
    subject_rows = fit.record.data.table.query("id == id.iloc[0]")
    landmark = subject_rows.time.iloc[2]
    marker, death, _ = fit.plot.prediction(
        subject_rows.assign(y=subject_rows.y.where(subject_rows.time <= landmark, 99)), landmark, 1
    )
    assert marker.lines[0].get_ydata().tolist() == subject_rows.y.iloc[:3].tolist()
    assert death.lines[0].get_ydata()[-1] == pytest.approx(
        fit.predict_risk(subject_rows, landmark, 1).risk[0], abs=1e-4
    )
    with pytest.raises(pj.DataError, match="one subject"):
        fit.plot.prediction(fit.record.data.table, 2, 1)


def test_accuracy_and_calibration_draw_their_tables():
    fit = fit_configuration("constant")
    scores, groups = fit.evaluate(None, [1, 2], 3, replicates=10), fit.calibration(None, 1, 3, groups=4, replicates=0)
    auc, brier = fit.plot.accuracy(scores)
    assert auc.lines[0].get_xydata() == pytest.approx(scores[["landmark", "auc"]].to_numpy())
    assert brier.lines[0].get_ydata() == pytest.approx(scores["brier"])
    assert fit.plot.accuracy(scores[:1])[0].get_xlabel() == "Horizon"
    assert fit.plot.calibration(groups).lines[0].get_xydata() == pytest.approx(
        groups[["predicted", "observed"]].to_numpy()
    )


def test_predictive_checks_overall_and_by_class():
    fit = fit_configuration("constant")
    checks = fit.ppc(draws=20)
    _, survival = fit.plot.ppc(checks)
    assert survival.lines[1].get_ydata() == pytest.approx(checks.survival.query("`class` == 'overall'").observed)
    assert [ax.get_title("left") for ax in fit.plot.ppc(checks, by_class=True)] == ["Class 1"] * 2 + ["Class 2"] * 2


@pytest.mark.parametrize("name", SWITCHING[:1])
def test_paths_show_the_prevalence(name):
    fit = fit_configuration(name)
    path_axes, share_axes = fit.plot.paths()
    assert get_class_lines(share_axes, 1)[0][:, 1] == pytest.approx(
        fit.class_prevalence().query("`class` == 1").share, nan_ok=True
    )
    assert len(path_axes.collections) == fit.G and not path_axes.get_yticks().size


@pytest.mark.parametrize("name", PROFILES[:1])
def test_profiles_show_each_classs_mean(name):
    fit = fit_configuration(name)
    first = fit.plot.profiles()[0]
    means = fit.class_profiles().query("statistic == 'mean' and covariate == @first.get_ylabel()")
    assert [get_class_lines(first, class_number)[0][0, 1] for class_number in means["class"]] == means[
        "estimate"
    ].tolist()


def test_criteria_mark_the_minimum_among_converged_fits():
    table = pd.DataFrame({"bic": [30, 20, 10, np.nan], "converged": [True, True, False, False]}, index=[1, 2, 3, 4])
    ax = criteria(table)
    assert ax.lines[1].get_xydata().tolist() == [[2, 20]]
    assert get_legend_labels(ax) == ["BIC", "Lowest", "Not converged"]


def test_given_axes_are_used_and_their_figure_is_unchanged():
    figure = Figure(figsize=(3, 2))
    left, right = figure.subplots(1, 2)
    settings = matplotlib.rcParams.copy()
    assert fit_configuration("constant").plot.trajectories(ax=left) is left
    assert not (right.lines or figure.legends) and left.get_legend() and figure.get_size_inches().tolist() == [3, 2]
    assert matplotlib.rcParams == settings


def test_dollar_signs_are_not_parsed_as_mathtext():
    name = r"cost $\nonsense{$"
    table = simulate_two_classes(60).rename(columns={"y": name})
    ax = pj.fit(pj.JointData(table, longitudinal=f"`{name}` ~ time"), 1).plot.trajectories()
    ax.figure.canvas.draw()  # mathtext would fail to parse it
    assert ax.get_ylabel().replace(r"\$", "$") == name


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("constant", lambda plot: plot.trajectories("z"), r"no marker 'z'. Choose from \['y'\]"),
        ("constant", lambda plot: plot.residuals(ax=Figure().add_subplot()), "has 3 panels"),
        ("constant", lambda plot: plot.gate(), "no inputs"),
        ("constant", lambda plot: plot.paths(), "needs switching"),
        ("constant", lambda plot: plot.profiles(), "needs a profile"),
        ("constant", lambda plot: plot.survival(given_time=99), "end of the follow-up"),
        ("constant", lambda plot: plot.accuracy(pd.DataFrame()), "result of evaluate"),
        ("constant", lambda plot: plot.ppc(3), "result of ppc"),
        ("constant", lambda plot: criteria([1, 2]), "result of select"),
        ("survival-alone", lambda plot: plot.trajectories(), "needs a marker"),
        ("trajectories-alone", lambda plot: plot.survival(), "needs an event"),
    ],
)
def test_errors_name_the_cause_and_leave_no_empty_figure(name, call, message):
    with pytest.raises(pj.DataError, match=message):
        call(fit_configuration(name).plot)
    assert not matplotlib.pyplot.get_fignums()


def test_without_rows_the_model_is_drawn_and_the_rest_names_include_data():
    plot = pj.Fit(replace(fit_configuration("constant").record, data=None)).plot
    assert len(get_class_lines(plot.survival(), 1)) == len(get_class_lines(plot.trajectories(), 1)) == 1
    for draw_plot in plot.residuals, plot.observed_predicted, plot.classification, plot.membership, plot.ppc:
        with pytest.raises(pj.DataError, match="include_data"):
            draw_plot()


def test_matplotlib_is_imported_on_first_use_and_pyplot_only_for_a_new_figure():
    script = (
        "import sys, pyrojlcm.api; assert 'matplotlib' not in sys.modules;"
        "import pyrojlcm.reporting.plots, pyrojlcm.reporting.report; assert 'matplotlib.pyplot' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
