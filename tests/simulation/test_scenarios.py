import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrojlcm.errors import DataError
from pyrojlcm.simulation import SCENARIOS, simulate


def get_subject_rows(cohort):
    return cohort.visits.drop_duplicates("id").set_index("id")


@given(st.sampled_from(SCENARIOS), st.integers(1, 6), st.integers(0, 1000))
def test_small_cohort_is_well_formed(scenario, n, seed):
    cohort = simulate(scenario, n, seed)
    truth = cohort.truth
    assert list(get_subject_rows(cohort).index) == list(range(1, n + 1))
    assert np.isfinite(cohort.visits).all(axis=None)
    assert (cohort.visits["event_time"] > 0).all()
    assert truth.censored == pytest.approx(1 - get_subject_rows(cohort)["event"].mean())
    assert not truth.parameters.duplicated(["submodel", "term", "class"]).any()
    for table in truth.shares, truth.class_probabilities:
        assert list(table.columns) == list(range(1, cohort.options["G"] + 1))
        assert table.index.equals(truth.classes.index)
        assert (table >= 0).all(axis=None)
        np.testing.assert_allclose(table.sum(axis=1), 1)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_cohort_is_determined_by_the_seed(scenario):
    pd.testing.assert_frame_equal(simulate(scenario, 20, 3).visits, simulate(scenario, 20, 3).visits)
    assert not simulate(scenario, 20, 3).visits.equals(simulate(scenario, 20, 4).visits)


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "shared-effects"])
def test_shares_and_posterior_are_calibrated(scenario):
    truth = simulate(scenario, 100 if scenario == "switching" else 20_000).truth
    for table in truth.shares.to_numpy(), truth.class_probabilities.to_numpy():
        is_correct = table.argmax(axis=1) + 1 == truth.classes.to_numpy()
        confidence = table.max(axis=1)
        assert abs((is_correct - confidence).sum()) <= 4 * np.sqrt((confidence * (1 - confidence)).sum()) + 1e-6


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "switching"])
def test_class_survival_matches_kaplan_meier(scenario):
    cohort = simulate(scenario, 20_000)
    for class_number, class_rows in get_subject_rows(cohort).groupby(cohort.truth.classes):
        class_rows = class_rows.sort_values("event_time")
        estimate = np.cumprod(1 - class_rows["event"].to_numpy() / np.arange(len(class_rows), 0, -1))
        row_indices = (np.array([0.1, 0.25, 0.4]) * len(class_rows)).astype(int)
        curve = cohort.truth.survival(class_rows["event_time"].iloc[row_indices])[class_number]
        np.testing.assert_allclose(estimate[row_indices], curve, atol=2 / np.sqrt(len(class_rows)))


@pytest.mark.parametrize("scenario", ["three-class", "four-class", "linear-gate", "profiles"])
@pytest.mark.parametrize("censoring", [0.05, 0.25, 0.5])
def test_censored_proportion_is_near_nominal(scenario, censoring):
    assert simulate(scenario, 20_000, censoring=censoring).truth.censored == pytest.approx(censoring, abs=0.03)


def test_overlap_has_the_published_misclassification():
    truth = simulate("overlap", 20_000).truth
    assert (truth.class_probabilities.idxmax(axis=1) != truth.classes).mean() == pytest.approx(0.19, abs=0.01)


def test_profiles_allow_a_rand_index_near_95_percent():
    truth = simulate("profiles", 2000).truth
    assigned, true_classes = truth.class_probabilities.idxmax(axis=1).to_numpy(), truth.classes.to_numpy()
    assert ((assigned[:, None] == assigned) == (true_classes[:, None] == true_classes)).mean() == pytest.approx(
        0.95, abs=0.015
    )


@pytest.mark.parametrize("scenario", ["two-class", "three-class", "four-class"])
def test_visits_sets_the_mean_visit_count(scenario):
    visits = simulate(scenario, 500, visits=20).visits
    assert len(visits) / 500 == pytest.approx(20, abs=0.8)
    assert (visits.groupby("id")["time"].diff().dropna() > 0).all()


@pytest.mark.parametrize(("scenario", "follow_up"), [("shared-effects", 15), ("switching", 0.9)])
def test_visits_stop_at_the_event(scenario, follow_up):
    visits = simulate(scenario, 300, visits=6).visits
    assert (visits["time"] < visits["event_time"]).all()
    assert visits["event_time"].max() == follow_up
    assert visits.groupby("id").size().max() == 6


def test_four_class_time_is_age():
    visits = simulate("four-class", 50).visits
    np.testing.assert_allclose(visits["time"], 65 + 10 * visits["t"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scenario": "five-class"}, "Choose one of: two-class"),
        ({"scenario": "two-class", "n": 0}, "positive integer"),
        ({"scenario": "two-class", "censoring": 0.3}, "one of 0.05, 0.25, 0.5"),
        ({"scenario": "two-class", "visits": 0.5}, "at least 1"),
        ({"scenario": "overlap", "censoring": 0.25}, "`censoring` must be None"),
        ({"scenario": "switching", "censoring": 0.25}, "`censoring` must be None"),
        ({"scenario": "profiles", "visits": 5}, "no marker"),
    ],
)
def test_invalid_arguments_raise_data_error(arguments, message):
    with pytest.raises(DataError, match=message):
        simulate(**arguments)


def test_switching_classes_have_no_survival_curve():
    with pytest.raises(DataError, match="no survival curve"):
        simulate("switching", 5).truth.survival([0.5])


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_formulas_exclude_no_subject(scenario):
    cohort = simulate(scenario, 60)
    assert len(cohort.data) == 60
    assert cohort.data.excluded.empty


@pytest.mark.parametrize(("n", "visits"), [(10**7 + 1, None), (10**400, None), (1, 1e9), (10**6, 101)])
def test_sizes_above_the_limits_are_rejected(n, visits):
    with pytest.raises(DataError, match="to simulate: the limit is"):
        simulate("two-class", n, visits=visits)
