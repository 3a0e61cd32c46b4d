"""Class probabilities at a landmark condition on being event-free at it."""

import numpy as np
import pytest

import pyrojlcm as pj
from tests.configurations import CONFIGURATIONS, fit_configuration


def test_the_default_multiplies_by_each_class_survival():
    fit, visits = fit_configuration("constant"), CONFIGURATIONS["constant"].data.table
    history = visits[visits.id == 1][:1].assign(y=12.7, trt=1)
    survival = fit.class_survival(6, {"trt": 1}, draws=0).survival.to_numpy()
    markers_only = fit.predict_class(history, given="markers", landmark=6).to_numpy()[0]
    expected = markers_only * survival / (markers_only @ survival)
    assert np.abs(expected - markers_only).max() > 0.2
    np.testing.assert_allclose(fit.predict_class(history, landmark=6).to_numpy()[0], expected)
    np.testing.assert_allclose(fit.class_intervals(history, landmark=6)["mean"], expected)
    np.testing.assert_allclose(fit.predict_class(history).to_numpy()[0], markers_only)


@pytest.mark.parametrize(
    "name", ["logistic-competing-entry", "value-entry", "sticky-competing", "profile-marker-entry-missing"]
)
def test_the_default_equals_censoring_at_the_landmark_with_or_without_an_entry_time(name):
    fit, data = fit_configuration(name), CONFIGURATIONS[name].data
    landmark = data.cohort.events.time.median().item()
    rows = data.table[data.table.id.isin(data.cohort.ids[data.cohort.events.entry.numpy() < landmark][:6])]
    history = rows[rows.time <= landmark]
    expected = fit.predict_class(history.assign(event_time=landmark, event=0), given="all")
    for table in history, history.drop(columns=["entry", "event_time", "event"], errors="ignore"):
        np.testing.assert_allclose(fit.predict_class(table, landmark=landmark), expected, atol=1e-6)


def test_a_landmark_must_be_one_number():
    with pytest.raises(pj.DataError, match="landmark takes one time"):
        fit_configuration("constant").predict_class(CONFIGURATIONS["constant"].data, landmark=[1, 2])
