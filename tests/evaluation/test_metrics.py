import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrojlcm.errors import DataError, DataWarning
from pyrojlcm.evaluation import metrics
from tests.shared import read_shared_json, read_shared_table

seeds = st.integers(0, 10_000)
causes = st.sampled_from([1, 2])
landmarks = st.sampled_from([0, 1, 2.5])
horizons = st.sampled_from([2, 3.5, 5])


def simulate_tied_cohort(seed, subject_count=40):
    """Return integer times and few distinct risks. The last rows ensure a case of each cause and a survivor."""
    rng = np.random.default_rng(seed)
    time = np.r_[rng.integers(1, 10, subject_count), 2, 2, 3, 3, 11]
    status = np.r_[rng.integers(0, 3, subject_count), 1, 2, 1, 2, 0]
    entry = np.r_[np.minimum(rng.integers(0, 4, subject_count), time[:subject_count] - 1), np.zeros(5)]
    return time, status, rng.integers(0, 6, subject_count + 5) / 5, entry


def compute_reference_weights(time, status, entry, landmark, horizon):
    at_risk = (entry <= landmark) & (landmark < time)
    end = landmark + horizon

    def compute_censoring_survival(times):
        product = 1.0
        for step_time in times:
            censored = np.sum(at_risk & (time == step_time) & (status == 0))
            product *= 1 - censored / (censored + np.sum(at_risk & (time > step_time)))
        return product

    censoring_times = np.unique(time[at_risk & (status == 0)])
    weights = np.zeros(len(time))
    for i in np.flatnonzero(at_risk):
        if time[i] > end or (time[i] == end and status[i] == 0):
            weights[i] = 1 / compute_censoring_survival(censoring_times[censoring_times < end])
        elif status[i] > 0:
            weights[i] = 1 / compute_censoring_survival(censoring_times[censoring_times < time[i]])
    return weights, at_risk.sum()


def compute_reference_incidence(time, status, end, cause):
    survival, incidence = 1.0, 0.0
    for step_time in np.unique(time[time <= end]):
        incidence += survival * np.sum((time == step_time) & (status == cause)) / np.sum(time >= step_time)
        survival *= 1 - np.sum((time == step_time) & (status > 0)) / np.sum(time >= step_time)
    return incidence


def test_agrees_with_timeroc_and_pec():
    table, expected = read_shared_table("reference/accuracy-input.csv"), read_shared_json("reference/accuracy.json")
    columns = table["years"], table["dead"], table["risk"]
    for horizon, auc, brier in zip(expected["times"], expected["auc"], expected["brier"], strict=True):
        assert metrics.auc(*columns, horizon=horizon) == pytest.approx(auc, abs=1e-6)
        assert metrics.brier_score(*columns, horizon=horizon) == pytest.approx(brier, abs=1e-6)


@given(seeds, landmarks, horizons, causes)
def test_agrees_with_double_loops(seed, landmark, horizon, cause):
    time, status, risk, entry = simulate_tied_cohort(seed)
    window = {"landmark": landmark, "horizon": horizon, "entry": entry}
    weights, at_risk = compute_reference_weights(time, status, entry, landmark, horizon)
    np.testing.assert_allclose(metrics.censoring_weights(time, status, **window), weights)
    assert weights.sum() == pytest.approx(at_risk)

    case = (status == cause) & (time <= landmark + horizon)
    pairs = [(i, j) for i in np.flatnonzero(case) for j in np.flatnonzero(~case)]
    concordance = [(1 + np.sign(risk[i] - risk[j])) / 2 for i, j in pairs]
    expected = np.average(concordance, weights=[weights[i] * weights[j] for i, j in pairs])
    assert metrics.auc(time, status, risk, cause=cause, **window) == pytest.approx(expected)
    expected = weights @ (case - risk) ** 2 / at_risk
    assert metrics.brier_score(time, status, risk, cause=cause, **window) == pytest.approx(expected)


@given(seeds, landmarks, causes)
def test_integrated_score_averages_the_brier_scores(seed, landmark, cause):
    time, status, risk, entry = simulate_tied_cohort(seed)
    window = {"landmark": landmark, "entry": entry, "cause": cause}
    early = metrics.brier_score(time, status, risk / 2, horizon=1, **window)
    late = metrics.brier_score(time, status, risk, horizon=4, **window)
    score = metrics.integrated_brier_score(time, status, np.c_[risk / 2, risk], horizon=[1, 4], **window)
    assert score == pytest.approx((early / 2 + 3 * (early + late) / 2) / 4)


@given(seeds, landmarks, horizons, causes)
def test_calibration_matches_each_groups_aalen_johansen_estimate(seed, landmark, horizon, cause):
    time, status, risk, entry = simulate_tied_cohort(seed)
    risk = np.where(risk > 0.7, 0.8, 0.1)
    at_risk = (entry <= landmark) & (landmark < time)
    window = {"landmark": landmark, "horizon": horizon, "entry": entry, "cause": cause}
    table = metrics.calibration_table(time, status, risk, groups=50, replicates=5, **window)
    for row, level in zip(table.itertuples(), np.unique(risk[at_risk]), strict=True):
        is_member = at_risk & (risk == level)
        is_followed = is_member & ((time > landmark + horizon) | ((time == landmark + horizon) & (status == 0)))
        assert (row.subjects, row.followed) == (is_member.sum(), is_followed.sum())
        assert row.events == np.sum(is_member & ~is_followed & (status == cause))
        assert row.predicted == pytest.approx(level)
        assert row.observed == pytest.approx(
            compute_reference_incidence(time[is_member], status[is_member], landmark + horizon, cause)
        )


def test_subjects_not_at_risk_need_no_prediction():
    time, status, risk, entry = simulate_tied_cohort(0)
    at_risk = (entry <= 1) & (time > 1)
    for metric in metrics.auc, metrics.brier_score:
        expected = metric(time[at_risk], status[at_risk], risk[at_risk], landmark=1, horizon=3)
        assert metric(time, status, np.where(at_risk, risk, np.nan), landmark=1, horizon=3, entry=entry) == expected


def simulate_exponential_cohort(seed, subject_count):
    """Return censored outcomes with a competing cause, and the true risk and case indicator at time 1."""
    rng = np.random.default_rng(seed)
    rate = np.exp(rng.normal(-0.5, 1, subject_count))
    times = rng.exponential([np.full(subject_count, 1.5), 1 / rate, np.full(subject_count, 3.0)])
    risk = rate / (rate + 1 / 3) * -np.expm1(-rate - 1 / 3)
    return times.min(axis=0), times.argmin(axis=0), risk, times[1] < np.minimum(times[2], 1)


def test_weights_correct_for_censoring():
    time, status, risk, case = simulate_exponential_cohort(0, 100_000)
    ranks = risk.argsort().argsort() + 1
    mann_whitney = (ranks[case].mean() - (case.sum() + 1) / 2) / (~case).sum()
    assert metrics.auc(time, status, risk, horizon=1) == pytest.approx(mann_whitney, abs=0.004)
    assert metrics.brier_score(time, status, risk, horizon=1) == pytest.approx(np.mean((case - risk) ** 2), abs=0.002)
    table = metrics.calibration_table(time, status, risk, horizon=1, replicates=50)
    assert list(table["subjects"]) == [10_000] * 10
    assert ((table["observed"] - table["predicted"]).abs() < table["upper"] - table["lower"]).all()


@pytest.mark.parametrize(
    ("name", "metric"),
    [("auc", metrics.auc), ("brier", metrics.brier_score), ("integrated_brier", metrics.integrated_brier_score)],
)
def test_bootstrap_equals_scoring_resampled_rows(name, metric):
    time, status, risk, _ = simulate_tied_cohort(1)
    order = np.lexsort((status == 0, time))
    rng = np.random.default_rng(5)
    resamples = [order[rng.integers(len(time), size=len(time))] for _ in range(30)]
    scores = [metric(time[rows], status[rows], risk[rows], horizon=5) for rows in resamples]
    interval = metrics.bootstrap_interval(name, time, status, risk, horizon=5, replicates=30, level=0.8, seed=5)
    assert interval == pytest.approx((metric(time, status, risk, horizon=5), *np.quantile(scores, [0.1, 0.9])))


def test_bootstrap_intervals_cover_the_truth():
    *_, risk, case = simulate_exponential_cohort(0, 200_000)
    truth = np.mean((case - risk) ** 2)
    cohorts = [simulate_exponential_cohort(seed, 300)[:3] for seed in range(1, 101)]
    intervals = [metrics.bootstrap_interval("brier", *cohort, horizon=1, replicates=100) for cohort in cohorts]
    assert 88 <= sum(lower <= truth <= upper for _, lower, upper in intervals) <= 99


def test_undefined_scores_warn():
    time, status, risk = [1, 2, 3], [0, 1, 0], [0.1, 0.5, 0.2]
    with pytest.warns(DataWarning, match="needs a case"):
        assert np.isnan(metrics.auc(time, status, risk, horizon=1.5))
    for name in "auc", "brier", "integrated_brier":
        with pytest.warns(DataWarning, match="followed to the window's end"):
            assert np.isnan(metrics.bootstrap_interval(name, time, status, risk, horizon=3.5)).all()
    assert metrics.brier_score([1, 2], [1, 1], [0.5, 0.5], horizon=3) == 0.25


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metric": "c-index"}, "Choose one of: auc"),
        ({"time": [1, np.nan, 3]}, "`time` is missing or infinite for 1"),
        ({"status": [1, 0]}, "`status` needs one value for each of 3"),
        ({"status": [1, -1, 0]}, "0 for censoring"),
        ({"risk": [0.1, 0.2]}, "a row for each of 3"),
        ({"risk": [0.1, np.nan, 0.2]}, "`risk` is missing for 1"),
        ({"risk": [10, 20, 30]}, "must be a probability"),
        ({"horizon": 0}, "must be positive"),
        ({"horizon": [1, 2]}, "one horizon at a time"),
        ({"entry": [0.5, 0.5, 0.5]}, "No subject is at risk at landmark=0"),
        ({"cause": "death"}, "a value of `status`"),
        ({"level": 95}, "between 0 and 1"),
    ],
)
def test_invalid_input_is_named(change, message):
    arguments = {"metric": "brier", "time": [1, 2, 3], "status": [1, 0, 0], "risk": [0.1, 0.2, 0.3], "horizon": 2}
    with pytest.raises(DataError, match=message):
        metrics.bootstrap_interval(**arguments | change)


def test_risks_that_differ_by_rounding_alone_are_ties():
    time, status, risk = np.array([0.5, 0.6, 3, 4]), np.array([1, 1, 0, 0]), np.full(4, 3e-20)
    assert metrics.auc(time, status, risk * [1 + 1e-15, 1 + 1e-15, 1, 1], landmark=0, horizon=1) == 0.5
