"""Levels and ids in several spellings, ids typed once, and duplicate rows."""

import numpy as np
import pandas as pd
import pytest

from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError
from tests.data.cohorts import replace_cells, simulate_visits

TABLE = simulate_visits()
IS_SECOND_SUBJECT = TABLE.id == 102


@pytest.mark.parametrize("typo", ["Décédé", "décédé.", "de\u0301ce\u0301de\u0301", "décédé\u200b", "dé-cédé"])
@pytest.mark.parametrize("term", ["state", "C(state)"])
def test_level_in_two_spellings_is_rejected(typo, term):
    table = TABLE.assign(state=np.where(IS_SECOND_SUBJECT, typo, np.where(TABLE.event, "décédé", "vivant")))
    with pytest.raises(DataError, match=r"'state' has the values .*1 subject \(102\). Use one spelling"):
        JointData(table, membership=f"~ {term}")


def test_one_misspelled_row_is_not_advised_to_use_varying():
    with pytest.raises(DataError, match="'M' and 'm'") as error:
        JointData(replace_cells(TABLE, [5], sex="M"), survival="Surv(event_time, event) ~ sex")
    assert "varying" not in str(error.value)


@pytest.mark.parametrize(
    ("levels", "term"), [(["AA", "Aa", "aa"], "g"), (["A", "a", "b"], "C(g)"), (["A", "A-", "A+"], "g")]
)
def test_distinct_codes_stay_distinct(levels, term):
    table = TABLE.assign(g=np.array(levels)[TABLE.id % 3])
    assert len(JointData(table, membership=f"~ {term}").encoder.terms.membership) == 2


@pytest.mark.parametrize(("first", "second"), [("P{}", "p{}"), ("{}", "0{}"), ("P{}", "P{} "), ("P{}", "P0{}")])
def test_id_in_two_spellings_is_rejected(first, second):
    table = TABLE.assign(
        id=np.where(IS_SECOND_SUBJECT & (TABLE.time > 2), TABLE.id.map(second.format), TABLE.id.map(first.format))
    )
    with pytest.raises(DataError, match=r"'id' has 1 pair of ids.*102.*102"):
        JointData(table)
    with pytest.raises(DataError, match="1 pair of ids"):
        JointData(TABLE).encoder.encode(table, outcome=False)


@pytest.mark.parametrize("difference", ["event_time", "x", "time"])
def test_similar_ids_with_different_data_are_two_subjects(difference):
    table = TABLE.assign(id=TABLE.id.map("P{}".format).replace({"P103": "p102"}))
    is_pair = table.id.isin(["P102", "p102"])
    equal = {name: value for name, value in {"event_time": 9.0, "x": 0.5}.items() if name != difference}
    table = replace_cells(table, is_pair, **equal)
    if difference == "time":  # two marker values at one time
        table = replace_cells(table, [4, 8], time=0.0)
    data = JointData(table, membership="~ x")
    assert len(data) == len(data.encoder.encode(table, outcome=False)) == 30


def test_ids_on_first_rows_only_are_rejected():
    with pytest.raises(DataError, match=r"'id' is blank in 90 rows.*ffill"):
        JointData(TABLE.assign(id=TABLE.id.mask(TABLE.id.duplicated())))


@pytest.mark.parametrize("copies", [TABLE, TABLE[IS_SECOND_SUBJECT], TABLE.loc[[5]]], ids=["table", "subject", "row"])
def test_duplicate_rows_are_rejected(copies):
    table = pd.concat([TABLE, copies])
    with pytest.raises(DataError, match=rf"has {len(copies)} repeated row.*102"):
        JointData(table)
    with pytest.raises(DataError, match="repeated row"):
        JointData(TABLE).encoder.encode(table, outcome=False)


def test_duplicates_from_a_join_are_rejected():
    with pytest.raises(DataError, match="120 repeated rows"):
        JointData(TABLE.merge(pd.DataFrame({"drug": ["a", "b"]}), how="cross"))


def test_duplicate_among_continuous_replicates_is_rejected():
    with pytest.raises(DataError, match="1 repeated row"):
        JointData(pd.concat([TABLE, TABLE.assign(y=TABLE.y2), TABLE.loc[[5]]]))


def test_replicates_that_are_equal_by_chance_are_kept():
    table = pd.concat([TABLE.assign(y=TABLE.y.round()), TABLE.assign(y=TABLE.y2.round())])
    data = JointData(table)
    assert data.description["measurements"] == {"y": 240}
    equal_pair = table[table.duplicated(keep=False)].sort_values(["id", "time"])[:2]
    assert len(data.encoder.encode(equal_pair, outcome=False).markers[0].value) == 2
    with pytest.raises(DataError, match="repeated rows"):
        JointData(pd.concat([table, table]))


def test_numbered_replicates_are_kept():
    table = pd.concat([TABLE.assign(replicate=1), TABLE.loc[[5]].assign(replicate=2)])
    assert JointData(table).description["measurements"] == {"y": 121}


def test_row_numbers_do_not_hide_copies():
    table = pd.concat([TABLE, TABLE[IS_SECOND_SUBJECT]], ignore_index=True).reset_index()
    with pytest.raises(DataError, match="4 repeated rows"):
        JointData(table)


@pytest.mark.parametrize("term", ["I(site == 'B')", "I(site == 'a' | site == 'B')", "varying(I(site != 'B'))"])
def test_misspelled_level_in_a_formula_is_rejected(term):
    with pytest.raises(DataError, match="value 'B', but column 'site' spells it 'b'"):
        JointData(TABLE, survival=f"Surv(event_time, event) ~ {term}")


def test_id_with_and_without_a_hyphen_is_rejected():
    ids = "P-" + TABLE.id.astype(str)
    with pytest.raises(DataError, match="'P-102' and 'P102'"):
        JointData(TABLE.assign(id=ids.mask(TABLE.index == 5, "P102")))


@pytest.mark.parametrize("unit", [" kg", "%"])
def test_numbers_with_a_unit_are_not_categories(unit):
    with pytest.raises(DataError, match=f"'x' holds numbers with the unit '{unit.strip()}'"):
        JointData(TABLE.assign(x=(TABLE.id % 15).astype(str) + unit), membership="~ x")
