"""Codes, ids and numbers keep their meaning, in files and DataFrames, when fitting and in new data."""

import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrojlcm.data.columns import convert_to_covariate, convert_to_numbers
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError, DataWarning
from tests.data.cohorts import assert_equal_values
from tests.data.file_fixtures import EXPECTED_COHORT, OPTIONS, TABLE, get_rows, read_cohort, write_text, write_workbook

DIAGNOSES = ["250.1", "250.10", "571.6"]


def assign_sites(levels):
    return TABLE.assign(site=np.array(levels, dtype=object)[TABLE.index // 8 % len(levels)])


def write_table(directory, table, file_format):
    if file_format == "workbook":
        return write_workbook(directory, data=get_rows(table))
    quoting = {"csv": csv.QUOTE_MINIMAL, "quoted text": csv.QUOTE_NONNUMERIC, "all quoted": csv.QUOTE_ALL}[file_format]
    return write_text(directory, table.to_csv(index=False, quoting=quoting))


@pytest.mark.parametrize(
    ("levels", "term", "file_format"),
    [
        *((DIAGNOSES, "C(site)", file_format) for file_format in ("quoted text", "all quoted", "workbook")),
        *((["01", "02", "10"], "site", file_format) for file_format in ("quoted text", "workbook")),
        *((["EU", "NA", "SA"], "site", file_format) for file_format in ("quoted text", "all quoted")),
    ],
)
def test_codes_marked_as_text_are_levels(tmp_path, levels, term, file_format):
    data = JointData(write_table(tmp_path, assign_sites(levels), file_format), membership=f"~ {term}", **OPTIONS)
    assert data.cohort.baseline.site.tolist() == assign_sites(levels).site[::4].tolist()


@pytest.mark.parametrize(("term", "file_format"), [("C(site)", "csv"), ("site", "quoted text"), ("site", None)])
def test_codes_are_never_merged_as_numbers(tmp_path, term, file_format):
    table = assign_sites(DIAGNOSES)
    with pytest.raises(DataError, match=r"'250\.1', '250\.10'"):
        JointData(
            write_table(tmp_path, table, file_format) if file_format else table, membership=f"~ {term}", **OPTIONS
        )


def test_a_quoted_na_is_an_id(tmp_path):
    table = TABLE.assign(id=TABLE.id.map(lambda number: "NA" if number == 102 else f"P{number}"))
    assert read_cohort(write_table(tmp_path, table, "quoted text")).ids.tolist() == sorted(set(table.id))


@pytest.mark.parametrize(
    ("file_format", "token"), [("quoted text", "NA"), ("quoted text", '"NA"'), ("all quoted", '"NA"')]
)
def test_na_is_missing_where_the_file_writes_missing_values_that_way(tmp_path, file_format, token):
    text = write_table(tmp_path, assign_sites(["EU", "SA", None]), file_format).read_text()
    text = text.replace('""', token)
    with pytest.warns(DataWarning, match="missing 'site'"):
        assert len(JointData(write_text(tmp_path, text), membership="~ site", **OPTIONS)) == 8


@pytest.mark.parametrize("file_format", ["csv", "all quoted", "workbook"])
@pytest.mark.parametrize(
    ("levels", "cell", "expected"),
    [
        (["01", "02", "A3"], "01", "01"),
        (["01", "1", "A3"], "01", "01"),
        (["01", "1", "A3"], "1", "1"),
        (["1", "2", "A3"], "2.0", "2"),
        (["250.1", "250.10", "V58"], "250.10", "250.10"),
        (["TRUE", "FALSE", "unknown"], "TRUE", "TRUE"),
        (["EU", "NA", "SA"], "NA", "NA"),
    ],
)
def test_new_data_take_the_fitted_levels(tmp_path, levels, cell, expected, file_format):
    encoder = JointData(assign_sites(levels), membership="~ C(site)", **OPTIONS).encoder
    path = write_table(tmp_path, TABLE[:4].assign(site=cell), file_format)
    assert encoder.encode(path, outcome=False).baseline.site.tolist() == [expected]


def test_a_number_matches_the_only_level_of_its_value(tmp_path):
    encoder = JointData(assign_sites(["01", "02", "A3"]), membership="~ site", **OPTIONS).encoder
    table = TABLE[:4].assign(site=2)
    for source in (table, write_table(tmp_path, table, "workbook")):
        assert encoder.encode(source, outcome=False).baseline.site.tolist() == ["02"]
    with pytest.raises(DataError, match="not fitted to: '3'"):
        encoder.encode(table.assign(site=3), outcome=False)


def test_a_column_fitted_as_numbers_stays_numeric(tmp_path):
    encoder = JointData(assign_sites([1, 2, 3]), membership="~ site", **OPTIONS).encoder
    path = write_table(tmp_path, TABLE[:4].assign(site="02"), "quoted text")
    assert encoder.encode(path, outcome=False).baseline.site.tolist() == [2]


@pytest.mark.parametrize(
    "roles",
    [
        {"survival": "Surv(event_time, event) ~ x", "causes": {"01": "death"}},
        {"survival": 'Surv(event_time, event == "01") ~ x'},
    ],
)
def test_new_data_take_the_fitted_status_codes(tmp_path, roles):
    table = TABLE.assign(event=TABLE.event.map({0: "A", 1: "01"}))
    path = write_table(tmp_path, table[4:8], "csv")
    assert JointData(table, **roles).encoder.encode(path, outcome=True).events.cause.tolist() == [1]


@pytest.mark.parametrize("file_format", ["csv", "workbook", None])
def test_rounded_ids_are_rejected(tmp_path, file_format):
    table = TABLE.assign(id="1.23457E+17" if file_format == "csv" else TABLE.id + 1.2e17)
    with pytest.raises(DataError, match=r"'id'.*round.*different subjects may share one"):
        read_cohort(write_table(tmp_path, table, file_format) if file_format else table)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(mantissa=st.integers(-999_999, 999_999), decimal_count=st.integers(0, 12))
def test_float32_values_become_the_shortest_decimal(mantissa, decimal_count):
    decimal = float(f"{mantissa}e-{decimal_count}")
    assert convert_to_numbers(pd.Series([decimal], dtype="float32")).item() == decimal


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]"])
def test_float32_columns(dtype):
    table = TABLE.astype(dict.fromkeys(["time", "y", "x", "event_time"], dtype))
    assert_equal_values(read_cohort(table), EXPECTED_COHORT)
    assert_equal_values(JointData(table, TABLE[["id", "x"]][::4], **OPTIONS).cohort, EXPECTED_COHORT)
    assert table.time.dtype == dtype


@pytest.mark.parametrize("backend", ["pyarrow", "numpy_nullable"])
def test_nullable_tables(backend):
    table = TABLE.astype({"event": bool}).convert_dtypes(dtype_backend=backend)
    assert_equal_values(read_cohort(table), EXPECTED_COHORT)
    assert_equal_values(
        JointData(table[["id", "time", "y"]], table.drop(columns=["time", "y"])[::4], **OPTIONS).cohort, EXPECTED_COHORT
    )


@pytest.mark.parametrize("arrow_type", [pa.string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())], ids=str)
def test_blank_arrow_text_is_missing(arrow_type):
    values = pd.Series(pd.arrays.ArrowExtensionArray(pa.array(["b", " ", None, "a"]).cast(arrow_type)))
    assert pd.Series(convert_to_covariate(values)).fillna(np.nan).isna().tolist() == [False, True, True, False]


@pytest.mark.parametrize("arrow_type", [pa.int8(), pa.bool_(), pa.float16(), pa.decimal128(22, 2)], ids=str)
def test_arrow_numbers_with_nulls(arrow_type):
    values = pd.Series(pd.arrays.ArrowExtensionArray(pa.array([1, None, 0]).cast(arrow_type)))
    np.testing.assert_array_equal(convert_to_covariate(values), [1, np.nan, 0])


def test_blank_text_is_missing_when_tables_are_joined():
    subjects = pd.concat([TABLE[["id", "sex"]][::4], pd.DataFrame({"id": ["", ""], "sex": " "})])
    visits = TABLE.assign(sex=TABLE.sex.mask(TABLE.index % 4 > 0, " "))
    assert JointData(visits, subjects, **OPTIONS).cohort.baseline.sex.tolist() == TABLE.sex[::4].tolist()


def test_a_unicode_minus_in_a_dataframe():
    assert convert_to_numbers(pd.Series(["\N{MINUS SIGN}1.5", "2"])).tolist() == [-1.5, 2]
