"""Visit times: rounding, tied rows, covariates recorded late, and other clocks."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyrojlcm as pj
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError, DataWarning
from pyrojlcm.simulation.scenarios import SCENARIOS
from tests.data.cohorts import assert_equal_values, replace_cells, simulate_visits
from tests.shared import read_shared_table

TABLE = simulate_visits()
SURVIVAL_PREFIX = "Surv(event_time, event) ~ "
SCHEDULED_TABLE = TABLE.assign(
    time=np.floor(TABLE.time) * 1.1, event_time=(3 + TABLE.id % 3) * 1.1, entry=TABLE.treated * 1.1
)
DELAYED_ENTRY_FORMULA = {"survival": "Surv(entry, event_time, event) ~ varying(dose)"}


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.integers(0, 1000), st.booleans())
def test_rounding_errors_leave_the_order_of_all_times_unchanged(seed, use_float32):
    rng, perturbed = np.random.default_rng(seed), SCHEDULED_TABLE.copy()
    for name in ("time", "entry", "event_time"):
        rounded = perturbed[name].astype(np.float32) if use_float32 else perturbed[name] + rng.normal(0, 1e-14, 120)
        perturbed[name] = np.where(rng.random(120) < 0.5, rounded, perturbed[name])

    def rank_times(table):
        cohort = JointData(table, **DELAYED_ENTRY_FORMULA).cohort
        return torch.cat([cohort.visits.time, cohort.events.entry, cohort.events.time]).unique(return_inverse=True)[1]

    assert_equal_values(rank_times(perturbed), rank_times(SCHEDULED_TABLE))


def test_irregular_visit_is_tied_to_its_own_event():
    table = replace_cells(TABLE, TABLE.id == 102, event_time=TABLE.time[7] - 1e-14)
    data = JointData(table)
    assert data.description["visits_after_event"] == 0
    assert data.cohort.visits.time[7] == data.cohort.events.time[1]


def test_exit_tied_to_entry_is_rejected():
    with pytest.raises(DataError, match=r"not after the entry time 'entry' for 1 subject \(103\)"):
        JointData(
            replace_cells(SCHEDULED_TABLE, SCHEDULED_TABLE.id == 103, event_time=1.1 + 1e-14), **DELAYED_ENTRY_FORMULA
        )


def test_distant_origin_does_not_tie_distinct_visits():
    table = TABLE.assign(time=TABLE.time + 1.7e9)
    np.testing.assert_array_equal(JointData(table, survival=None).cohort.visits.time, table.time)


def test_float32_visit_counts_at_the_landmark():
    data = JointData(SCHEDULED_TABLE.astype({"time": "float32"}).astype({"time": "float64"}))
    for cohort in (data.cohort.truncate_at(1.1), data.encoder.encode(data, outcome=False, landmark=1.1)):
        assert cohort.visits.time.tolist() == cohort.markers[0].time.tolist() == [0.0, 1.1] * 30


@pytest.mark.parametrize("roles", [{"survival": SURVIVAL_PREFIX + "varying(dose)"}, {"membership": "~ dose"}])
@pytest.mark.parametrize("error", [0, 1e-14])
def test_conflicting_covariates_at_one_time_are_rejected(roles, error):
    with pytest.raises(DataError, match=r"'dose' has different values .* same visit time for 1 subject \(102\)"):
        JointData(replace_cells(TABLE, [6], time=TABLE.time[5] + error), **roles)


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.integers(0, 1000))
def test_order_of_tied_rows_has_no_effect(seed):
    table = pd.concat([TABLE, TABLE.assign(y=TABLE.y2, dose=np.nan, x=np.nan)])
    roles = {"survival": SURVIVAL_PREFIX + "x + varying(dose)", "membership": "~ dose"}
    data, shuffled = JointData(table, **roles), table.sample(frac=1, random_state=seed)
    assert_equal_values(JointData(shuffled, **roles).cohort, data.cohort)
    np.testing.assert_array_equal(data.cohort.visits.hazard[:, 1], TABLE.dose.repeat(2))
    assert_equal_values(
        data.encoder.encode(shuffled, outcome=False, landmark=-1).hazard[:, 0], data.cohort.hazard[:, 0]
    )


@pytest.mark.parametrize(
    "roles",
    [
        {"survival": SURVIVAL_PREFIX + "varying(treated)"},
        {"survival": SURVIVAL_PREFIX + "treated"},
        {"survival": SURVIVAL_PREFIX + "treated", "longitudinal": None},
        {"membership": "~ treated"},
        {"longitudinal": "y ~ time + treated"},
        {"profile": "~ treated"},
    ],
)
def test_covariate_recorded_late_is_rejected(roles):
    table = replace_cells(TABLE, [8, 9], treated=np.nan)
    message = r"'treated' is blank at the first visit and recorded later for 1 subject \(103\)"
    with pytest.raises(DataError, match=message):
        JointData(table[::-1], **roles)
    with pytest.raises(DataError, match=message):
        JointData(TABLE, **roles).encoder.encode(table, outcome=False)


def test_covariate_recorded_by_entry_is_not_late():
    table = replace_cells(SCHEDULED_TABLE, [8], x=np.nan)
    roles = {"survival": "Surv(entry, event_time, event) ~ x"}
    data = JointData(table, **roles)
    assert_equal_values(data.cohort, JointData(SCHEDULED_TABLE, **roles).cohort)
    assert_equal_values(data.encoder.encode(table, outcome=False).hazard, data.cohort.hazard)


def test_covariate_on_a_row_without_a_time_is_baseline():
    table = pd.concat([replace_cells(TABLE, [8, 9], x=np.nan), pd.DataFrame({"id": [103], "x": [TABLE.x[8]]})])
    assert_equal_values(
        JointData(table, survival=SURVIVAL_PREFIX + "x").cohort.hazard,
        JointData(TABLE, survival=SURVIVAL_PREFIX + "x").cohort.hazard,
    )


def test_changing_marker_covariate_is_not_copied_back():
    with pytest.warns(DataWarning, match="missing 'dose'"):
        data = JointData(replace_cells(TABLE, [8], dose=np.nan), longitudinal="y ~ dose")
    np.testing.assert_array_equal(data.cohort.markers[0].value, TABLE.y.drop(8))


def simulate_follow_up(subject_count=300):
    """Return annual visits until exit, with time counted from entry."""
    rng = np.random.default_rng(0)
    event_time, censoring = rng.exponential(8, subject_count), rng.uniform(4, 12, subject_count)
    subjects = pd.DataFrame({"id": range(subject_count), "event_time": np.minimum(event_time, censoring)})
    subjects = subjects.assign(event=event_time < censoring, age0=rng.uniform(50, 80, subject_count))
    table = subjects.merge(pd.DataFrame({"time": np.arange(12.0)}), how="cross").query("time < event_time")
    return table.assign(y=rng.normal(size=len(table)), delay=(table.age0 - 50) / 10)


FOLLOW_UP = simulate_follow_up()


@pytest.mark.parametrize("levels", [[0, 1], ["no", "yes"]])
def test_absent_rows_before_a_sham_treatment_are_rejected(levels):
    is_treated = (FOLLOW_UP.id % 2 == 0) & (FOLLOW_UP.time >= 3)
    table = FOLLOW_UP.assign(treated=np.array(levels)[is_treated.astype(int)])
    table = table[is_treated | ~is_treated.groupby(table.id).transform("any")]
    with pytest.raises(DataError, match=r"first value of 'treated' depends on the time of the first visit"):
        JointData(table, survival=SURVIVAL_PREFIX + "varying(treated)")
    assert len(JointData(table, survival=SURVIVAL_PREFIX + "varying(y)")) == 300
    table = table.assign(entry=table.groupby("id").time.transform("min"))
    assert len(JointData(table, survival="Surv(entry, event_time, event) ~ varying(treated)")) == 300


@pytest.mark.parametrize(
    ("time", "outcome"),
    [
        ("time * 365.25", "event_time"),
        ("time * 12", "event_time"),
        ("time * 2", "event_time"),
        ("time / 12", "event_time"),
        ("time + age0", "event_time"),
        ("time", "event_time * 365.25"),
        ("time", "age0 + event_time"),
        ("time", "age0, age0 + event_time"),
        ("time", "delay, delay + event_time"),
    ],
)
def test_other_clock_is_rejected(time, outcome):
    table, survival = FOLLOW_UP.assign(time=FOLLOW_UP.eval(time)), f"Surv({outcome}, event) ~ 1"
    with pytest.raises(DataError, match=r"not on the event's clock.*'time' range from .* to .* range from"):
        JointData(table, survival=survival)
    assert len(JointData(table, survival=survival, allow_extreme="time")) == 300


def test_other_clock_is_rejected_in_new_data_with_an_outcome():
    encoder = JointData(FOLLOW_UP).encoder
    with pytest.raises(DataError, match="not on the event's clock"):
        encoder.encode(FOLLOW_UP.assign(time=FOLLOW_UP.time / 12), outcome=True)


@pytest.mark.parametrize(
    ("table", "outcome"),
    [
        (FOLLOW_UP.query("time < 2"), "event_time"),
        (FOLLOW_UP.query("time == 0").assign(time=lambda table: table.id % 2 * 0.1), "event_time"),
        (FOLLOW_UP.query("time < 3 < event_time"), "3, event_time"),
        (FOLLOW_UP.query("delay < event_time"), "delay, event_time"),
        (FOLLOW_UP.eval("event = event and event_time < 2").assign(end=FOLLOW_UP.event_time.clip(upper=2)), "end"),
    ],
    ids=["short-phase", "one-visit", "history-before-entry", "delayed-entry", "administrative-censoring"],
)
def test_valid_designs_share_a_clock(table, outcome):
    assert len(JointData(table, survival=f"Surv({outcome}, event) ~ 1")) == table.id.nunique()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_simulated_scenarios_pass(scenario):
    assert [len(pj.simulate(scenario, n, seed=n).data) for n in (20, 50, 400)] == [20, 50, 400]


def test_paquid_on_the_centered_age_is_rejected():
    roles = {"subject": "ID", "longitudinal": "normMMSE ~ age65", "survival": "Surv(age_init, agedem, dem) ~ CEP"}
    with pytest.raises(DataError, match=r"clock.*'age65' range from 0.12.*'agedem' range from 66"):
        JointData(read_shared_table("data/paquid.csv"), time="age65", **roles)


def test_marker_covariate_belongs_to_its_row_but_has_no_value_at_a_tied_time():
    table = simulate_visits()
    data = JointData(pd.concat([table, table.loc[[5]].assign(y=0.5, dose=1.5)]), longitudinal="y ~ time + dose")
    assert data.cohort.markers[0].fixed[:, 2].sum() == pytest.approx(table.dose.sum() + 1.5)

    def compute_dose(row_index):
        time = torch.tensor([table.time[row_index]], dtype=torch.float64)
        return data.encoder.build_marker_design(data.cohort, 0, torch.tensor([1]), time)[0][0, 2]

    assert compute_dose(6) == table.dose[6]
    with pytest.raises(DataError, match=r"'dose' has different values.*1 subject \(102\)"):
        compute_dose(5)
