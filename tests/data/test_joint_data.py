import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from pyrojlcm.data.joint_data import JointData
from pyrojlcm.data.terms import HazardTerm, MarkerTerms
from pyrojlcm.errors import DataError, DataWarning
from tests.data.cohorts import ALL_FORMULAS, assert_equal_values, replace_cells, simulate_visits
from tests.shared import read_shared_json, read_shared_table

TABLE = simulate_visits()
SURVIVAL_PREFIX = "Surv(event_time, event) ~ "


def test_defaults_follow_the_time_column():
    data = JointData(TABLE.rename(columns={"time": "visit day"}), time="visit day")
    terms = ("Intercept", "visit day")
    assert data.encoder.terms.markers == (MarkerTerms("y", terms, (True, True), terms),)
    assert data.encoder.terms.causes == ("event",)
    np.testing.assert_array_equal(data.cohort.markers[0].fixed, np.c_[np.ones(120), TABLE.time])
    np.testing.assert_array_equal(data.cohort.markers[0].value, TABLE.y)
    np.testing.assert_array_equal(data.cohort.events.time, TABLE.event_time[::4])
    np.testing.assert_array_equal(data.cohort.events.cause, TABLE.event[::4])


def test_reference_cohorts_have_the_subjects_that_lcmm_counts():
    cases = {json.dumps(case["data"]): case for case in read_shared_json("reference/lcmm.json").values()}
    for case in cases.values():
        assert len(JointData(read_shared_table(case["file"]), **case["data"])) == case["expected"]["n_subjects"]


def test_row_order_and_index_have_no_effect_and_the_table_is_not_modified():
    shuffled = TABLE.sample(frac=1, random_state=0).set_axis([7] * len(TABLE))
    original = shuffled.copy()
    data = JointData(shuffled, **ALL_FORMULAS)
    assert_equal_values(data.cohort, JointData(TABLE, **ALL_FORMULAS).cohort)
    pd.testing.assert_frame_equal(data.table, TABLE)
    data.cohort.markers[0].value.zero_()
    data.cohort.visits.time.zero_()
    pd.testing.assert_frame_equal(shuffled, original)


@pytest.mark.parametrize(
    "ids",
    [
        TABLE.id / 2,
        "P" + TABLE.id.astype(str),
        TABLE.id.astype("string"),
        TABLE.id.astype("Int16"),
        pd.Categorical(TABLE.id, categories=range(200, 0, -1)),
    ],
)
def test_ids_of_any_type_are_kept(ids):
    table = TABLE.assign(id=ids)
    cohort = JointData(table[::-1]).cohort
    assert cohort.ids.tolist() == table.id[::4].tolist()
    assert_equal_values(cohort, JointData(TABLE).cohort, skip=["ids"])


def test_ids_may_be_mixed_or_in_the_index():
    mixed = replace_cells(TABLE, TABLE.id == 101, id="first")
    assert JointData(mixed).cohort.ids.tolist() == JointData(mixed[::-1]).cohort.ids.tolist()
    assert_equal_values(JointData(TABLE.set_index(["id", "time"])).cohort, JointData(TABLE).cohort)


def test_missing_marker_values_are_skipped_without_a_warning():
    table = replace_cells(replace_cells(TABLE, TABLE.id == 101, y=np.nan), [5], y2=np.nan)
    data = JointData(table, longitudinal=["y ~ time", "y2 ~ time"])
    assert (len(data), data.description["measurements"]) == (30, {"y": 116, "y2": 119})
    np.testing.assert_array_equal(data.cohort.markers[1].visit, np.delete(np.arange(120), 5))


@pytest.mark.parametrize("name", ["x", "sex", "event_time", "event", "age0"])
def test_a_subject_that_lacks_a_baseline_value_is_excluded(name):
    options = {"longitudinal": "y ~ time + age0", "survival": SURVIVAL_PREFIX + "x", "membership": "~ sex"}
    with pytest.warns(DataWarning, match=rf"1 subject \(103\): missing '{name}'"):
        data = JointData(replace_cells(TABLE, TABLE.id == 103, **{name: np.nan}), **options)
    assert data.excluded.to_numpy().tolist() == [[103, 4, f"missing '{name}'", True]]
    assert data.description["excluded"] == {f"missing '{name}'": {"subjects": 1, "rows": 4}}
    assert_equal_values(data.cohort, JointData(TABLE[TABLE.id != 103], **options).cohort)
    assert f"missing '{name}'" in repr(data)


@pytest.mark.parametrize("name", ["dose", "time", "id"])
def test_a_row_that_lacks_a_value_is_excluded(name):
    with pytest.warns(DataWarning, match=rf"1 row.*missing '{name}'"):
        data = JointData(replace_cells(TABLE, [5], **{name: np.nan}), longitudinal="y ~ time + dose")
    np.testing.assert_array_equal(data.cohort.markers[0].value, TABLE.y.drop(5))
    np.testing.assert_array_equal(data.table.y, TABLE.y.drop(5))


def test_a_missing_covariate_excludes_only_the_marker_that_reads_it():
    with pytest.warns(DataWarning, match="missing 'dose'"):
        data = JointData(replace_cells(TABLE, [5], dose=np.nan), longitudinal=["y ~ dose", "y2 ~ time"])
    assert (data.description["measurements"], len(data.table)) == ({"y": 119, "y2": 120}, 120)


def test_baseline_values_on_one_row_apply_to_all_rows():
    missing_values = dict.fromkeys(["x", "sex", "site", "age0", "treated", "event_time", "status"], np.nan)
    table = replace_cells(TABLE, TABLE.id.duplicated(), **missing_values)
    assert_equal_values(JointData(table, **ALL_FORMULAS).cohort, JointData(TABLE, **ALL_FORMULAS).cohort)


def test_varying_values_are_carried_forward_and_never_back():
    with pytest.raises(DataError, match=r"'dose' is blank at the first visit .* 1 subject \(102\)"):
        JointData(replace_cells(TABLE, [2, 4], dose=np.nan), survival=SURVIVAL_PREFIX + "varying(dose)")
    cohort = JointData(replace_cells(TABLE, [2], dose=np.nan), survival=SURVIVAL_PREFIX + "varying(dose)").cohort
    np.testing.assert_array_equal(cohort.visits.hazard[:5, 0], TABLE.dose[[0, 1, 1, 3, 4]])
    np.testing.assert_array_equal(cohort.hazard[:, 0], TABLE.dose[3::4])


def test_a_marker_in_the_hazard_gains_no_measurements():
    data = JointData(replace_cells(TABLE, [2], y=np.nan), survival=SURVIVAL_PREFIX + "varying(y)")
    assert data.description["measurements"] == {"y": 119}


def test_changing_gate_inputs_are_kept_by_visit_and_rejected_on_request():
    data = JointData(TABLE, membership="~ dose + time")
    np.testing.assert_array_equal(data.cohort.visits.membership, TABLE[["dose", "time"]])
    with pytest.raises(DataError, match=r"differs between the rows of 30 subjects \(101, .*switching"):
        data.require_constant_membership()
    JointData(TABLE, membership="~ x").require_constant_membership()


@pytest.mark.parametrize(
    ("status", "expression", "causes", "names", "expected"),
    [
        (TABLE.event > 0, "s", None, ("event",), TABLE.event),
        ((TABLE.event > 0).astype("boolean"), "s", {True: "death"}, ("death",), TABLE.event),
        (1, "s", None, ("event",), TABLE.event * 0 + 1),
        (TABLE.event + 1, "s == 2", None, ("event",), TABLE.event),
        (TABLE.event + 1, "s", {1: "a", 2: "b"}, ("a", "b"), TABLE.event + 1),
        (TABLE.event + 1.0, "s", {"2": "death"}, ("death",), TABLE.event),
        (TABLE.status, "s", None, ("1", "2"), TABLE.status),
        (TABLE.status, "s == 1 | s == 2", None, ("event",), TABLE.event),
        (TABLE.status, "s", {1: "any", 2: "any"}, ("any",), TABLE.event),
        (TABLE.event.map({0: "alive", 1: "dead"}), 's == "dead"', None, ("event",), TABLE.event),
        (TABLE.status.map({0: "c", 1: "t", 2: "d"}), "s", {"t": "T", "d": "D"}, ("T", "D"), TABLE.status),
    ],
)
def test_status_codings(status, expression, causes, names, expected):
    data = JointData(TABLE.assign(s=status), survival=f"Surv(event_time, {expression}) ~ 1", causes=causes)
    assert data.encoder.terms.causes == names
    np.testing.assert_array_equal(data.cohort.events.cause, expected[::4])


def test_entry_at_zero_negative_visit_times_and_visits_after_the_event_are_valid():
    table = TABLE.assign(time=TABLE.time - 1, entry=TABLE.treated / 2, event_time=1.75)
    description = JointData(table, survival="Surv(entry, event_time, event) ~ 1").description
    assert (description["visits_after_event"], description["delayed_entry"], description["visits"]) == (20, True, 120)
    assert (description["events"], description["censored"]) == ({"event": 20}, 10)
    assert json.loads(json.dumps(description)) == description


def test_hazard_wrappers_nest():
    survival = (
        "Surv(event_time, status) ~ mixture(common(x + sex)) + cause(age0, 'death') + mixture(cause(age0, 1))"
        " + varying(dose):mixture(treated)"
    )
    data = JointData(TABLE, survival=survival, causes={1: "transplant", 2: "death"})
    assert data.encoder.terms.hazard == (
        HazardTerm("x", True, (0, 1), True, False),
        HazardTerm("sex[T.m]", True, (0, 1), True, False),
        HazardTerm("age0", False, (1,), False, False),
        HazardTerm("age0", True, (0,), False, False),
        HazardTerm("dose:treated", True, (0, 1), False, True),
    )
    expected = np.c_[TABLE.x, TABLE.sex == "m", TABLE.age0, TABLE.age0, TABLE.dose * TABLE.treated]
    np.testing.assert_array_equal(data.cohort.visits.hazard, expected)


def test_mixture_and_random_by_marker():
    longitudinal = ["y ~ time * sex", "y2 ~ x"]
    first, second = JointData(
        TABLE, longitudinal=longitudinal, mixture="~ sex:time", random=["~ 0", "~ 1"]
    ).encoder.terms.markers
    assert (first.by_class, first.random) == ((True, False, False, True), ())
    assert (second.by_class, second.random) == ((True, False), ("Intercept",))


def test_profiles_without_a_marker_or_a_time():
    table = replace_cells(
        TABLE[::4].drop(columns="time").rename(columns={"event_time": "time"}), [4], x=None, site=None
    )
    data = JointData(table, longitudinal=None, survival="Surv(time, event) ~ age0", profile=["x", "treated", "site"])
    terms, cohort = data.encoder.terms, data.cohort
    assert terms.profile_continuous == ("x",)
    assert terms.profile_levels == (("treated", ("0", "1")), ("site", ("a", "b", "c")))
    assert cohort.profile_continuous[:, 0].isnan().nonzero().tolist() == [[1]]
    assert cohort.profile_discrete[:5].tolist() == [[0, 0], [0, -1], [1, 0], [1, 0], [0, 1]]
    assert (len(cohort.visits.time), data.encoder.time_range) == (0, None)
    assert_equal_values(data.encoder.encode(table, outcome=True, landmark=0.0), cohort.truncate_at(0.0))


def test_no_survival_and_known_classes():
    table = replace_cells(TABLE.assign(known=np.nan), [1, 8], known=2)
    data = JointData(table, survival=None, known_class="known")
    assert (data.cohort.events, data.encoder.terms.causes) == (None, ())
    assert data.cohort.known_class[:4].tolist() == [2, 0, 2, 0]
    assert not data.encoder.encode(table, outcome=False).known_class.any()


def test_a_subjects_table_is_joined_and_may_have_subjects_without_visits():
    by_visit = ["id", "time", "y", "y2", "dose", "months", "age"]
    subjects = TABLE.drop(columns=by_visit[1:])[::4][::-1]
    data = JointData(TABLE[[*by_visit, "sex"]], subjects, **ALL_FORMULAS)
    assert_equal_values(data.cohort, JointData(TABLE, **ALL_FORMULAS).cohort)
    assert set(data.table.columns) == set(TABLE.columns)
    sparse = JointData(TABLE[by_visit][4:], subjects.astype({"id": str}), survival=SURVIVAL_PREFIX + "x")
    assert (len(sparse), sparse.description["visits"], sparse.cohort.visits.subject.min()) == (30, 116, 1)
    assert sparse.cohort.hazard[0, 0] == TABLE.x[0]


def test_subset_relearns_the_state_and_does_not_warn_again():
    with pytest.warns(DataWarning):
        data = JointData(replace_cells(TABLE, [0], time=np.nan), **ALL_FORMULAS)
    assert data.subset(range(101, 121)).description["visits"] == 79
    assert_equal_values(
        data.subset(range(130, 105, -1)).cohort, JointData(TABLE[TABLE.id > 105], **ALL_FORMULAS).cohort
    )
    with pytest.raises(DataError, match="no subject 5"):
        data.subset([5, 101])


def test_pickle_and_repr():
    data = JointData(TABLE, **ALL_FORMULAS)
    restored = pickle.loads(pickle.dumps(data))
    assert_equal_values(restored.encoder.encode(restored, outcome=True), data.cohort)
    assert "30 subjects, 120 visits" in repr(restored)
    assert "transplant 10, death 10, censored 10" in repr(restored)


def test_uneven_visits_are_not_padded():
    long_history = TABLE.loc[[0] * 500].assign(time=np.arange(500.0), y=np.sin(np.arange(500.0)))
    cohort = JointData(pd.concat([long_history, TABLE[4::4]])).cohort
    assert cohort.markers[0].fixed.shape == (529, 2)


def test_a_large_offset_is_not_reported_as_collinearity():
    table = TABLE.assign(
        time=TABLE.time + 2000, event_time=TABLE.event_time + 2000, x=TABLE.x * 1e-9, age0=TABLE.age0 + 1e9
    )
    data = JointData(table, longitudinal="y ~ time + I(time^2) + x + age0")
    assert data.cohort.markers[0].fixed.dtype == torch.float64


def test_missing_profile_values_are_counted():
    table = replace_cells(replace_cells(TABLE, TABLE.id < 103, x=np.nan), TABLE.id == 105, site=None)
    description = JointData(table, profile=["x", "site", "age0"]).description
    assert description["missing_profile_values"] == {"x": 2, "site": 1}
