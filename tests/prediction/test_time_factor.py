"""A marker with time, or the visit number, as a factor has a mean at the fitted times."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import pyrojlcm as pj

TIMES = [0.0, 0.3, 1.0, 2.5]


def simulate_scheduled_visits(subject_count=40):
    rng = np.random.default_rng(0)
    subject, visit = np.arange(subject_count).repeat(4), np.tile(np.arange(4), subject_count)
    table = pd.DataFrame({"id": subject, "visit": visit, "time": np.take(TIMES, visit)})
    return table.assign(
        name=np.take(["screening", "week", "year", "end"], visit),
        y=np.sin(visit) + rng.normal(size=subject_count)[subject] + rng.normal(size=len(table)),
        event_time=rng.uniform(3, 6, subject_count)[subject],
        event=subject % 2,
    )


VISITS = simulate_scheduled_visits()
MEANS = VISITS.groupby("time").y.mean().to_numpy()


@pytest.fixture(scope="module", params=["factor(time)", "C(visit)", "name"])
def fit(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("time-factor") / "model.pyrojlcm"
    data = pj.JointData(VISITS, longitudinal=f"y ~ {request.param}", random="~ 1")
    pj.fit(data, G=1, mode="mle", progress=False).save(path, include_data=True)
    return pj.load(path)


def test_default_trajectory_has_each_visit_s_mean(fit):
    curve = fit.class_trajectories(draws=0)
    assert curve["time"].tolist() == TIMES
    np.testing.assert_allclose(curve["mean"], MEANS, atol=1e-4)


def test_prediction_after_the_landmark_follows_the_means(fit):
    predicted = fit.predict_marker(VISITS.query("id == 0"), [0.1 + 0.2, 1, 2.5], landmark=0, draws=0)["mean"]
    np.testing.assert_allclose(np.diff(predicted), np.diff(MEANS[1:]), atol=1e-4)


def test_time_between_visits_is_rejected(fit):
    with pytest.raises(pj.DataError, match=r"only at the times 0.0, 0.3, 1.0, 2.5, but is needed at 0.5"):
        fit.class_trajectories([0, 0.5])


def test_plot_joins_the_fitted_times(fit):
    figure = Figure()
    fit.plot.trajectories(observed=False, extrapolate=True, ax=figure)
    assert figure.axes[0].lines[-1].get_xdata().tolist() == TIMES


def test_covariate_that_time_does_not_determine_has_no_schedule():
    visits = VISITS.assign(visit=VISITS.visit.mask(VISITS.index == 5, 3))
    fit = pj.fit(pj.JointData(visits, longitudinal="y ~ C(visit)", random="~ 1", survival=None), G=1, progress=False)
    with pytest.raises(pj.DataError, match="'visit' changes over time"):
        fit.class_trajectories()
