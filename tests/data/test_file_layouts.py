"""Text files and workbooks as people save them give the clean table, or an error that names the cause."""

import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError
from tests.data.cohorts import assert_equal_values
from tests.data.file_fixtures import (
    CSV,
    DECIMAL_COMMA_CSV,
    EXPECTED_COHORT,
    OPTIONS,
    TABLE,
    get_rows,
    read_cohort,
    read_table,
    write_text,
    write_workbook,
)

HEADER, *LINES = CSV.splitlines()
ROWS = get_rows(TABLE)
NUMBERED_TABLE = TABLE.set_axis((TABLE.index + 1).astype(str))
LAYOUTS = {
    "decimal commas": DECIMAL_COMMA_CSV,
    "quoted decimal commas": TABLE.to_csv(decimal=","),
    "title": "Export of the trial\n\n" + CSV,
    "padded title": "Export,,,,,,\n,,,,,,\n" + CSV,
    "title with names": 'y and time by id, 2024: "final\n' + DECIMAL_COMMA_CSV,
    "metadata with the subject column": "id,patient number\nexported,2024\n" + CSV,
    "sep line": "sep=;\n" + DECIMAL_COMMA_CSV,
    "offset": "\n" + "".join(f",{line}\n" for line in CSV.splitlines()),
    "upper case": "\n".join([HEADER.upper(), *LINES]),
    "unicode minus": CSV.replace("-", "\N{MINUS SIGN}"),
    "unicode minus and decimal commas": DECIMAL_COMMA_CSV.replace("-", "\N{MINUS SIGN}"),
    "comma in a heading": TABLE.assign(**{"arm, as randomised, coded": 1}).to_csv(sep=";"),
    "line break in a heading": TABLE.rename_axis("row\nnumber").to_csv(sep="\t"),
    "trailing separators on rows": "\n".join([HEADER, *(f"{line}," for line in LINES)]),
    "trailing separator on the header": "\n".join([f"{HEADER},", *LINES]),
    "row numbers and trailing separators": "\n".join(
        [f"row,{HEADER}", *(f"{n},{line}," for n, line in enumerate(LINES))]
    ),
    "R row names": NUMBERED_TABLE.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "unquoted R row names": NUMBERED_TABLE.to_csv(sep="\t", index_label=False, na_rep="NA"),
    "aligned": TABLE.to_string(index=False),
    "all quoted": TABLE.to_csv(quoting=csv.QUOTE_ALL, na_rep="NA"),
    "spaces before quotes": TABLE.assign(note="a;b")
    .to_csv(quoting=csv.QUOTE_NONNUMERIC)
    .replace(",", ", ")
    .replace(";", ","),
    "padded missing token": TABLE.to_csv(na_rep="NA").replace(",", " , "),
    "spreadsheet error": TABLE.to_csv(na_rep="#DIV/0!"),
    "float ids": TABLE.astype({"id": float}).to_csv(),
    "units row": "\n".join([HEADER, ",years,mg/dl,,,years,", *LINES]),
    "labels row": "\n".join([HEADER, "Patient,Visit,Marker,Score,Sex,Exit,Died", *LINES]),
    "totals row": CSV + "Total,84.1,3.2,1.1,,300.5,32\n",
    "footnotes": CSV + "\nSource: the registry,,,,,,\n(48 rows)\n",
    "code fence": f"```csv\n{CSV}```\n",
    "repeated header": "\n".join([HEADER, *LINES[:8], HEADER, *LINES[8:]]),
    "whitespace line": "\n".join([HEADER, "  ", ",,", *LINES]),
}
WORKBOOK_LAYOUTS = {
    "title": {"data": [["Trial"], [], *ROWS]},
    "offset": {"data": [[], *([None, *row] for row in ROWS)]},
    "upper case": {"data": get_rows(TABLE.rename(columns=str.upper))},
    "notes sheet": {"notes": [["id", "patient number"]], "data": ROWS},
    "units and totals": {"data": [ROWS[0], [None, "years"], *ROWS[1:], ["Total", 84.1, 3.2]]},
    "numbers as text": {"data": [line.split(",") for line in CSV.splitlines()]},
    "decimal commas among numbers": {
        "data": [*ROWS[:20], *(line.split(";") for line in DECIMAL_COMMA_CSV.splitlines()[20:])]
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_text_layouts(tmp_path, layout):
    assert_equal_values(read_cohort(write_text(tmp_path, LAYOUTS[layout])), EXPECTED_COHORT)


@pytest.mark.parametrize("layout", WORKBOOK_LAYOUTS)
def test_workbook_layouts(tmp_path, layout):
    assert_equal_values(read_cohort(write_workbook(tmp_path, **WORKBOOK_LAYOUTS[layout])), EXPECTED_COHORT)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    numbers=st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5),
    note=st.text(st.sampled_from('ab ,;\t|"'), max_size=6),
    sep=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_dialect_round_trips_exactly(tmp_path_factory, numbers, note, sep, decimal, line_end, quoting):
    numbers = [0.5, *numbers]
    table = pd.DataFrame({f"note{note}": f"n{note}", "id": range(len(numbers)), "y": numbers})
    table["y"] = [repr(number).replace(".", decimal) for number in numbers]
    text = table.to_csv(sep=sep, lineterminator=line_end, quoting=quoting, index=False)
    result = read_table(write_text(tmp_path_factory.mktemp("dialect"), text))
    assert result.y.tolist() == numbers
    assert result.id.tolist() == table.id.tolist()


@pytest.mark.parametrize("row_index", [0, 4, 47])
@pytest.mark.parametrize("cell_count", [6, 8])
def test_a_row_of_another_length_is_rejected_with_its_line_number(tmp_path, row_index, cell_count):
    lines = LINES.copy()
    lines[row_index] = ",".join(["1", *lines[row_index].split(",")][-cell_count:])
    with pytest.raises(DataError, match=f"Line {row_index + 4} of 'visits.csv' has {cell_count} cells.*must have 7"):
        read_cohort(write_text(tmp_path, "\r\n".join(["Title", "", HEADER, *lines])))


def test_an_extra_cell_that_may_be_a_row_name_or_a_trailing_separator_is_rejected(tmp_path):
    with pytest.raises(DataError, match="more cells than its header"):
        read_table(write_text(tmp_path, "id,y,note\n1,7,0.5,\n2,7,0.6,\n"))


def test_a_later_fuller_header_does_not_discard_rows(tmp_path):
    table = read_table(write_text(tmp_path, "id,y,z\n1,2,3\nid,y,x\n4,5,6\n"), names=("y", "x"))
    assert table.columns.tolist() == ["id", "y", "z"]


def test_data_rows_that_resemble_footers_or_units_are_kept(tmp_path):
    table = read_table(write_text(tmp_path, "resection,id,y\npartial,P1,<5\npartial,P2,6\nTotal,P3,7\n"))
    assert table.id.tolist() == ["P1", "P2", "P3"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.315,5", "2,5", "1 200"], [1315.5, 2.5, 1200]),
        (["1,315.5", "2.5", "1'200"], [1315.5, 2.5, 1200]),
        (["1,250", "2,5"], [1.25, 2.5]),
        (["1.250", "2"], [1.25, 2]),
        (["1,250,000", "2"], [1250000, 2]),
        (["1,250", "261.5", "980", "95"], [1250, 261.5, 980, 95]),
        (["1.250", "7.394,8", "2,5"], [1250, 7394.8, 2.5]),
        (["\uff15\uff18\uff0e\uff17", "\uff0d\uff12", "3"], [58.7, -2, 3]),
    ],
)
def test_unambiguous_numbers_are_parsed(tmp_path, cells, expected):
    assert read_table(write_text(tmp_path, "id;y\n" + "".join(f"1;{cell}\n" for cell in cells))).y.tolist() == expected


@pytest.mark.parametrize("cells", [["1,250", "2"], ["1,250", "2.5"], ["1.250", "2,5"], ["1.250", "261"]])
def test_ambiguous_numbers_are_rejected(tmp_path, cells):
    with pytest.raises(DataError, match=f"'y' has '{cells[0]}'.*two readings"):
        read_table(write_text(tmp_path, "id;y\n" + "".join(f"1;{cell}\n" for cell in cells)))


@pytest.mark.parametrize("notation", ["({})", "{}-"])
@pytest.mark.parametrize("name", ["y", "x"])
def test_other_notations_of_a_sign_are_named(tmp_path, name, notation):
    cells = [notation.format(-value) if value < 0 else value for value in TABLE[name]]
    with pytest.raises(DataError, match=f"'{name}' must hold numbers.*leading minus sign"):
        read_cohort(write_text(tmp_path, TABLE.assign(**{name: cells}).to_csv()))


def test_case_is_ignored_only_where_that_is_unambiguous(tmp_path):
    assert_equal_values(read_cohort(write_text(tmp_path, TABLE.assign(Y=0).to_csv())), EXPECTED_COHORT)
    with pytest.raises(DataError, match="'Sex', 'SEX'"):
        read_cohort(write_text(tmp_path, TABLE.rename(columns={"sex": "Sex"}).assign(SEX=0).to_csv()))
    visits_path = write_text(tmp_path, TABLE.drop(columns="x").assign(X=np.arange(48)).to_csv())
    assert_equal_values(JointData(visits_path, TABLE[["id", "x"]][::4], **OPTIONS).cohort, EXPECTED_COHORT)


def test_several_candidate_sheets_are_rejected(tmp_path):
    path = write_workbook(tmp_path, notes=[["Trial"]], first=ROWS[:9], second=ROWS)
    with pytest.raises(DataError, match=r"'first', 'second'.*'sheet'"):
        read_cohort(path)
    with pytest.raises(DataError, match=r"no sheet 'third'.*'notes', 'first', 'second'"):
        read_cohort(path, sheet="third")
    assert_equal_values(read_cohort(path, sheet=2), EXPECTED_COHORT)


def test_dates_in_a_workbook_are_named_as_dates(tmp_path):
    table = TABLE.assign(time=pd.date_range("2020-01-01", periods=len(TABLE)))
    with pytest.raises(DataError, match="'time' holds dates"):
        read_cohort(write_workbook(tmp_path, data=get_rows(table)))
