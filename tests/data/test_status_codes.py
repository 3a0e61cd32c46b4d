"""Status values that are misspelled, mean missing, or were not seen in fitting."""

import numpy as np
import pytest

from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError, DataWarning
from tests.data.cohorts import replace_cells, simulate_visits

TABLE = simulate_visits().assign(state=lambda table: np.where(table.event, "dead", "alive"))
IS_SECOND_SUBJECT = TABLE.id == 102


def build_data(table, status, **options):
    return JointData(table, survival=f"Surv(event_time, {status}) ~ 1", **options)


@pytest.mark.parametrize("status", ["event", "event == 1", "event > 0"])
@pytest.mark.parametrize("code", [9, 99, -9])
def test_missing_code_is_neither_a_cause_nor_censoring(status, code):
    table = replace_cells(TABLE, IS_SECOND_SUBJECT, event=code)
    with pytest.raises(DataError, match=rf"1 subject \(102\).*missing_values=\{{'event': \[{code}\]"):
        build_data(table, status)
    with pytest.warns(DataWarning, match="missing 'event'"):
        assert build_data(table, status, missing_values={"event": code}).description["events"] == {"event": 19}


def test_named_codes_are_genuine():
    table = replace_cells(TABLE, IS_SECOND_SUBJECT, event=99)
    assert build_data(table, "event", causes={1: "a", 99: "b"}).description["events"] == {"a": 19, "b": 1}
    assert build_data(table, "event == 1 | event == 99").description["events"] == {"event": 20}
    assert build_data(table, "event == 1", allow_extreme="event").description["events"] == {"event": 19}


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize("rows", [IS_SECOND_SUBJECT, [5]])
def test_status_in_two_spellings_is_rejected(dtype, rows):
    table = replace_cells(TABLE, rows, state="Dead").astype({"state": dtype})
    with pytest.raises(DataError, match=r"'state' has the values 'Dead' and 'dead'.*1 subject \(102\)"):
        build_data(table, 'state == "dead"')


def test_spellings_that_the_expression_names_are_counted():
    table = replace_cells(TABLE, IS_SECOND_SUBJECT, state="Dead")
    assert build_data(table, 'state == "dead" | state == "Dead"').description["events"] == {"event": 20}


def test_misspelled_literal_is_rejected():
    table = replace_cells(TABLE, IS_SECOND_SUBJECT, state="Transplant")
    with pytest.raises(DataError, match=r"names the value 'transplant'.*spells it 'Transplant'"):
        build_data(table, 'state == "dead" | state == "transplant"')


@pytest.mark.parametrize(
    ("status", "values"),
    [("event == 1", {"event": 2}), ("event > 0", {"event": 99}), ('state == "dead"', {"state": "Dead"})],
)
def test_unseen_status_is_rejected_in_new_data(status, values):
    encoder = build_data(TABLE, status).encoder
    with pytest.raises(DataError, match=r"for 1 subject \(102\), but had only"):
        encoder.encode(replace_cells(TABLE, IS_SECOND_SUBJECT, **values), outcome=True)


def test_only_zero_is_censoring_if_nobody_was_censored():
    encoder = build_data(TABLE[TABLE.status > 0], "status", causes={1: "a", 2: "b"}).encoder
    assert encoder.encode(TABLE, outcome=True).events.cause[:3].tolist() == [0, 1, 2]
    with pytest.raises(DataError, match="'99'"):
        encoder.encode(replace_cells(TABLE, TABLE.status == 0, status=99), outcome=True)


@pytest.mark.parametrize(
    ("status", "causes", "expected"),
    [("status == 2", None, [0, 0, 1]), ("status", None, [0, 1, 2]), ("state", {"dead": "death"}, [0, 1, 1])],
)
def test_subset_reads_the_codes_of_the_other_subjects(status, causes, expected):
    subset = build_data(TABLE, status, causes=causes).subset(TABLE.id[TABLE.status > 0].unique())
    assert subset.encoder.encode(TABLE, outcome=True).events.cause[:3].tolist() == expected
