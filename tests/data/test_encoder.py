import copy
import json
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrojlcm.data.encoder import Encoder
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.data.summaries import QUANTILES, compute_quantiles
from pyrojlcm.errors import DataError, DataWarning
from tests.data.cohorts import ALL_FORMULAS, assert_equal_values, replace_cells, simulate_visits

TABLE = simulate_visits()
DATA = JointData(TABLE, **ALL_FORMULAS)
ENCODER = DATA.encoder
SAVED = ENCODER.to_json()


def build_query(*times, subject=0):
    """Return the (row,) subject indices and times that a design is requested for."""
    return torch.full((len(times),), subject), torch.tensor(times, dtype=torch.float64)


def test_one_subject_is_encoded_as_inside_the_full_data():
    assert_equal_values(ENCODER.encode(TABLE[TABLE.id == 106], outcome=True), DATA.cohort.take(torch.tensor([5])))


def test_the_outcome_is_read_only_on_request():
    cohort = ENCODER.encode(TABLE.drop(columns=["event_time", "status"]), outcome=False)
    assert cohort.events is None
    assert_equal_values(cohort, DATA.cohort, skip=["events"])
    assert_equal_values(cohort, ENCODER.encode(TABLE.assign(event_time=-TABLE.time, status="?"), outcome=False))


def test_markers_may_be_empty():
    assert_equal_values(ENCODER.encode(TABLE.assign(y=None, y2=""), outcome=True), DATA.cohort.drop_markers())


@pytest.mark.parametrize("names", [["y"], ["y2"], ["y", "y2"]])
def test_absent_marker_columns_are_rejected(names):
    with pytest.raises(DataError, match=f"no column '{names[0]}'.*add it as an empty column"):
        ENCODER.encode(TABLE.drop(columns=names), outcome=False)


def test_without_markers_only_the_other_covariates_are_needed():
    table = TABLE[["id", "x", "dose", "treated", "age0", "site", "stage"]][::4]
    cohort = ENCODER.encode(table, outcome=False, markers=False)
    assert_equal_values(cohort.membership, DATA.cohort.membership)
    with pytest.raises(DataError, match="no column 'sex', which the marker's formula needs"):
        ENCODER.build_marker_design(cohort, 0, *build_query(1.0))


def test_checks_for_fitting_do_not_apply_to_new_data():
    encoder = JointData(TABLE, survival="Surv(event_time, status) ~ x").encoder
    assert not encoder.encode(TABLE.assign(status=0, x=1, y=2), outcome=True).events.cause.any()
    assert encoder.encode(TABLE[TABLE.status > 0], outcome=True).events.cause[:2].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"site": "z"}, "'site' has 1 level that the model was not fitted to: 'z'"),
        ({"sex": 1}, "'sex' has 1 level .*'1'"),
        ({"treated": 2}, r"'factor\(treated\)' has 1 level .*'2'"),
        ({"status": 7}, "'status' has 1 level .*'7'"),
        ({"x": "high"}, "'x' must hold numbers"),
        ({"age0": TABLE.age}, "'age0' differs.*when the model was fitted"),
    ],
)
def test_invalid_new_data_are_rejected(values, message):
    with pytest.raises(DataError, match=message):
        ENCODER.encode(TABLE.assign(**values), outcome=True)


def test_new_subjects_with_missing_covariates_are_excluded_with_a_warning():
    with pytest.warns(DataWarning, match=r"1 subject \(101\): missing 'x'"):
        assert len(ENCODER.encode(replace_cells(TABLE, TABLE.id == 101, x=np.nan), outcome=False)) == 29


def test_rows_after_the_landmark_are_neither_checked_nor_used_to_fill():
    corrupted = replace_cells(TABLE, TABLE.time > 2, y="<5", site="z", x=np.inf, dose=0)
    assert_equal_values(ENCODER.encode(corrupted, outcome=True, landmark=2), DATA.cohort.truncate_at(2))
    with pytest.warns(DataWarning, match="missing 'x'"):
        assert len(ENCODER.encode(replace_cells(TABLE, [0, 1], x=np.nan), outcome=False, landmark=2)) == 29
    with pytest.raises(DataError, match="landmark is missing"):
        ENCODER.encode(TABLE, outcome=False, landmark=np.nan)


def test_a_landmark_before_every_visit_keeps_the_baseline_covariates():
    cohort = ENCODER.encode(TABLE.assign(y="?", dose=-1), outcome=False, landmark=-1)
    assert (len(cohort), len(cohort.visits.time)) == (30, 0)
    np.testing.assert_array_equal(cohort.hazard[:, 0], TABLE.x[::4])


@pytest.mark.parametrize("marker", [0, 1])
def test_marker_design_at_the_visits_is_the_fitted_design(marker):
    rows = DATA.cohort.markers[marker]
    assert_equal_values(
        ENCODER.build_marker_design(DATA.cohort, marker, rows.subject, rows.time), (rows.fixed, rows.random)
    )


@pytest.mark.parametrize("landmark", [-1, 1, 9])
def test_columns_linear_in_time_are_derived(landmark):
    data = JointData(TABLE, longitudinal="y ~ months + age")
    absent = data.encoder.encode(TABLE.drop(columns="months"), outcome=False, landmark=landmark)
    for cohort in (data.cohort.truncate_at(landmark), absent):
        fixed, random = data.encoder.build_marker_design(cohort, 0, *build_query(10.0, subject=1))
        np.testing.assert_allclose(fixed, [[1, 117, TABLE.age0[4] + 10]])
        np.testing.assert_allclose(random, [[1, 10]])


def test_other_changing_columns_are_never_held_constant_silently():
    with pytest.raises(DataError, match=r"'dose' changes over time.*\(101\).*function of 'time'"):
        ENCODER.build_marker_design(DATA.cohort, 1, *build_query(10.0))
    with pytest.raises(DataError, match="'dose' changes over time"):
        ENCODER.build_marker_design(ENCODER.build_covariate_cohort(ENCODER.build_reference_row()), 1, *build_query(1.0))
    assert (
        ENCODER.build_marker_design(
            ENCODER.build_covariate_cohort(ENCODER.build_reference_row(dose=1.5)), 1, *build_query(1.0)
        )[0][0, -1]
        == 1.5
    )
    cohort = ENCODER.encode(replace_cells(TABLE, [2], sex="m"), outcome=False)
    with pytest.raises(DataError, match="'sex' changes over time"):
        ENCODER.build_marker_design(cohort, 0, *build_query(10.0))


def test_splines_extrapolate_beyond_the_fitted_range():
    data = JointData(TABLE, longitudinal="y ~ ns(time, 3)", random="~ bs(time, 3)")
    natural, cubic = data.encoder.build_marker_design(data.cohort, 0, *build_query(5.0, 6.0, 7.0, 8.0, 9.0))
    np.testing.assert_allclose(natural.diff(n=2, dim=0), 0, atol=1e-10)
    np.testing.assert_allclose(cubic.diff(n=4, dim=0), 0, atol=1e-10)


def test_the_gate_carries_values_forward():
    data = JointData(TABLE, membership="~ dose + time + x")
    times = (-1.0, TABLE.time[5], 1.9, 20.0)
    design = data.encoder.build_membership_design(data.cohort, *build_query(*times, subject=1))
    np.testing.assert_allclose(design, np.c_[TABLE.dose[[4, 5, 5, 7]], times, TABLE.x[4:8]])
    assert (
        data.encoder.build_membership_design(data.cohort.truncate_at(1.9), *build_query(20.0, subject=1))[0, 0]
        == TABLE.dose[5]
    )
    assert data.encoder.membership_columns == ("dose", "time", "x")


def test_reference_row_and_covariate_cohort():
    row = ENCODER.build_reference_row(sex="m")
    assert row.loc[0, ["sex", "site", "treated"]].tolist() == ["m", "a", 0]
    assert row.x[0] == pytest.approx(TABLE.x.mean())
    cohort = ENCODER.build_covariate_cohort(pd.DataFrame({"site": ["c", "b"]}))
    np.testing.assert_allclose(
        cohort.membership, [[0, 0, 1, TABLE.dose.mean()], [0, 1, 0, TABLE.dose.mean()]], atol=1e-9
    )
    assert ENCODER.build_marker_design(cohort, 0, *build_query(2.0))[0][0, 7] == pytest.approx(TABLE.age0.mean() + 2)
    with pytest.raises(DataError, match=r"'sites' is not a covariate.*Did you mean 'site'"):
        ENCODER.build_reference_row(sites="a")
    with pytest.raises(DataError, match="lack 'age0'"):
        ENCODER.build_covariate_cohort(pd.DataFrame({"age0": [np.nan]}))


def test_summaries():
    assert ENCODER.get_column_summary("site")["levels"] == ["a", "b", "c"]
    summary = ENCODER.get_column_summary("x")
    assert (round(TABLE.x.min(), 2), round(TABLE.x.max(), 2)) == (-1.71, 1.93)
    assert (summary["min"], summary["max"]) == (-1.6, 1.8)
    assert (round(TABLE.time.min(), 4), TABLE.time.max() // 0.05) == (0.0074, 69)
    assert ENCODER.time_range == (0.008, 3.45)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=50))
def test_quantiles_equal_those_of_numpy(values):
    np.testing.assert_allclose(compute_quantiles(np.array(values)), np.quantile(values, QUANTILES), atol=1e-7)


def test_json_round_trip_holds_no_ids():
    text_id_table = TABLE.assign(id="patient" + TABLE.id.astype(str))
    data = JointData(text_id_table, **ALL_FORMULAS)
    text = json.dumps(data.encoder.to_json(), allow_nan=False, sort_keys=True)
    assert "patient" not in text
    restored = Encoder.from_json(json.loads(text))
    assert restored.terms == data.encoder.terms
    assert_equal_values(restored.encode(text_id_table[8:12], outcome=True), data.cohort.take(torch.tensor([2])))
    assert_equal_values(JointData(text_id_table, **restored.arguments).cohort, data.cohort)


def test_sorted_json_preserves_the_order_of_causes():
    data = JointData(TABLE, survival="Surv(event_time, status) ~ 1", causes={2: "death", 1: "transplant"})
    restored = Encoder.from_json(json.loads(json.dumps(data.encoder.to_json(), sort_keys=True)))
    assert restored.terms.causes == ("death", "transplant")
    assert_equal_values(restored.encode(TABLE, outcome=True), data.cohort)
    assert JointData(TABLE, **restored.arguments).encoder.terms.causes == ("death", "transplant")


def iterate_paths(node, path=()):
    yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(min(len(node), 2)):
            yield from iterate_paths(node[key], (*path, key))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(iterate_paths(SAVED))),
    st.sampled_from(["delete", None, "a", -1, 1e300, np.nan, [], {}, [[1]], True]),
)
def test_corrupt_json_gives_an_encoder_or_a_data_error(path, value):
    parent = root = {"saved": copy.deepcopy(SAVED)}
    *parent_keys, last_key = ("saved", *path)
    for key in parent_keys:
        parent = parent[key]
    if value == "delete":
        del parent[last_key]
    else:
        parent[last_key] = value
    with suppress(DataError):
        encoder = Encoder.from_json(root.get("saved"))
        cohort = encoder.encode(TABLE[:8], outcome=True, landmark=0.2)
        assert cohort.hazard.shape == (2, len(encoder.terms.hazard))
