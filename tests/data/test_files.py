import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError
from tests.data.cohorts import assert_equal_values
from tests.data.file_fixtures import CSV, DECIMAL_COMMA_CSV, EXPECTED_COHORT, OPTIONS, TABLE, read_cohort, write_text


@pytest.mark.parametrize(
    ("text", "read_options"),
    [
        (CSV, {}),
        (CSV, {"sep": ","}),
        (CSV.replace(",", ";"), {}),
        (CSV.replace(",", "\t"), {}),
        (CSV.replace(",", ", "), {}),
        ("\ufeff" + CSV.replace("\n", "\r\n"), {}),
        (CSV.replace("\n", "\n\n,,,,,,\n", 3), {}),
        (TABLE.to_csv(na_rep="NA"), {}),
        (TABLE.to_csv(index=False, na_rep="."), {}),
        (CSV.replace(",", " , "), {}),
        (DECIMAL_COMMA_CSV, {"decimal": ","}),
        ("Export of the trial\n\n" + CSV, {"header": 2}),
    ],
    ids=range(12),
)
def test_text_files(tmp_path, text, read_options):
    assert_equal_values(read_cohort(write_text(tmp_path, text), **read_options), EXPECTED_COHORT)


@pytest.mark.parametrize(
    ("text", "read_options", "message"),
    [
        (DECIMAL_COMMA_CSV, {"decimal": "."}, "'time'.*'decimal': ','"),
        ("Export of the trial\n\n" + CSV, {"header": 0}, "'header' in read_options"),
        (CSV, {"sep": ";"}, "give 'sep'"),
        (CSV.replace("\n", ",1\n").replace(",1\n", "\n", 1), {}, "more cells than its header"),
        (TABLE.round().convert_dtypes().assign(y=["261", "1.315"] * 24).to_csv(sep=";"), {}, "'1.315'.*thousands"),
        ("", {}, "Cannot read 'visits.csv'"),
        (TABLE.assign(event_time="1,250").to_csv(), {}, "decimal mark.*separates thousands"),
        (TABLE.assign(event_time="1.250").to_csv(sep=";", decimal=","), {"decimal": ","}, "'1.250'.*thousands"),
        (CSV, {"seps": ";"}, "Did you mean 'sep'"),
    ],
    ids=range(9),
)
def test_ambiguous_text_files_name_the_option(tmp_path, text, read_options, message):
    with pytest.raises(DataError, match=message):
        read_cohort(write_text(tmp_path, text), **read_options)


def test_none_is_a_category_and_not_a_missing_value(tmp_path):
    assert read_cohort(write_text(tmp_path, CSV.replace(",m,", ",None,"))).baseline.sex[1] == "None"


def test_encoding(tmp_path):
    path = write_text(tmp_path, CSV.replace(",m,", ",mâle,"), encoding="cp1252")
    with pytest.raises(DataError, match="'encoding'"):
        read_cohort(path)
    assert read_cohort(path, encoding="cp1252").baseline.sex[1] == "mâle"


def test_text_ids_are_preserved(tmp_path):
    ids = ["007", "7", "7.0", "1e3", *(str(10**19 + i) for i in range(8))]
    table = TABLE.assign(id=np.repeat(ids, 4))
    assert read_cohort(write_text(tmp_path, table.to_csv())).ids.tolist() == sorted(ids)


def test_text_ids_are_preserved_under_a_padded_heading(tmp_path):
    ids = [f"{number:03}" for number in range(12)]
    text = TABLE.assign(id=np.repeat(ids, 4)).to_csv(index=False).replace("id,", "id ,", 1)
    assert read_cohort(write_text(tmp_path, text)).ids.tolist() == ids


@pytest.mark.parametrize("writer", ["to_csv", "to_excel"])
def test_a_repeated_name_is_rejected_only_where_it_is_used(tmp_path, writer):
    path = tmp_path / "visits.csv"
    if writer == "to_excel":
        pytest.importorskip("openpyxl")
        path = path.with_suffix(".xlsx")
    table = TABLE.assign(a=1, b=2, **{"y.1": 3})
    getattr(table.rename(columns={"a": "b"}), writer)(path, index=False)
    assert_equal_values(read_cohort(path), EXPECTED_COHORT)
    getattr(table.rename(columns={"a": "y"}), writer)(path, index=False)
    with pytest.raises(DataError, match="Several columns are named 'y'"):
        read_cohort(path)


def test_two_files_and_new_data(tmp_path):
    by_visit = write_text(tmp_path, TABLE[["id", "time", "y"]].to_csv(index=False))
    TABLE.drop(columns=["time", "y"])[::4].to_csv(by_subject := tmp_path / "subjects.tsv.gz", sep="\t", index=False)
    data = JointData(str(by_visit), by_subject, **OPTIONS)
    assert_equal_values(data.cohort, EXPECTED_COHORT)
    assert_equal_values(data.encoder.encode((by_visit, by_subject), outcome=True), EXPECTED_COHORT)


def test_excel(tmp_path):
    pytest.importorskip("openpyxl")
    TABLE.to_excel(path := tmp_path / "visits.xlsx", sheet_name="visits", startrow=2, index=False)
    assert_equal_values(read_cohort(path, sheet="visits", header=2), EXPECTED_COHORT)
    with pytest.raises(DataError, match=r"'header' in read_options.*'sheet'"):
        read_cohort(path, header=40)


def test_parquet(tmp_path):
    TABLE.to_parquet(path := tmp_path / "visits.parquet")
    assert_equal_values(read_cohort(path), EXPECTED_COHORT)


def test_stata_keeps_labelled_numbers(tmp_path):
    TABLE.to_stata(path := tmp_path / "visits.dta", value_labels={"event": {0: "alive", 1: "dead"}})
    assert_equal_values(read_cohort(path), EXPECTED_COHORT)


def test_spss_keeps_labelled_numbers(tmp_path):
    pyreadstat = pytest.importorskip("pyreadstat")
    path = tmp_path / "visits.sav"
    pyreadstat.write_sav(TABLE, str(path), variable_value_labels={"event": {0: "alive", 1: "dead"}})
    assert_equal_values(read_cohort(path), EXPECTED_COHORT)


def test_sas(tmp_path):
    pyreadstat = pytest.importorskip("pyreadstat")
    table = TABLE.rename(columns={"event_time": "end"})
    pyreadstat.write_xport(table, str(path := tmp_path / "visits.xpt"), file_format_version=5)
    assert_equal_values(JointData(path, survival="Surv(end, event) ~ x + sex").cohort, EXPECTED_COHORT)


def test_a_missing_reader_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(DataError, match=r"pyrojlcm\[spss\]"):
        read_cohort(write_text(tmp_path, "", "visits.sav"))


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "dta", "sav", "sas7bdat", "rds"])
def test_corrupt_files_and_unknown_formats_are_rejected(tmp_path, suffix):
    with pytest.raises(DataError, match=f"'visits.{suffix}'"):
        read_cohort(write_text(tmp_path, CSV, f"visits.{suffix}"))


def test_a_nonexistent_path_is_rejected(tmp_path):
    with pytest.raises(DataError, match="There is no file"):
        read_cohort(tmp_path / "absent.csv")


@pytest.mark.parametrize("notes", [('"felt dizzy', "height 5'7\" today"), ('"', '"')])
def test_stray_quotes_that_enclose_rows_are_rejected(tmp_path, notes):
    lines = [f"{line},ok" for line in CSV.splitlines()]
    for row, note in zip((5, 20), notes, strict=True):
        lines[row] = lines[row].removesuffix("ok") + note
    with pytest.raises(DataError, match=r"In row 5 of column 'ok'.*contains whole rows"):
        read_cohort(write_text(tmp_path, "\n".join(lines)))


def test_a_note_of_several_lines_is_read(tmp_path):
    assert_equal_values(
        read_cohort(write_text(tmp_path, TABLE.assign(note="dizzy,\nthen well").to_csv(index=False))), EXPECTED_COHORT
    )


def test_only_the_non_numeric_cell_among_decimal_commas_is_reported(tmp_path):
    lines = [line.split(";") for line in DECIMAL_COMMA_CSV.splitlines()]
    lines[3][2] = "<0,5"
    with pytest.raises(DataError, match="1 row: '<0,5'"):
        read_cohort(write_text(tmp_path, "\n".join(map(";".join, lines))), decimal=",")


def test_titles_above_a_header_with_old_mac_line_ends(tmp_path):
    assert_equal_values(
        read_cohort(write_text(tmp_path, f"Visits\n\n{CSV}".replace("\n", "\r")), header=2), EXPECTED_COHORT
    )


@pytest.mark.parametrize("id_type", [pa.int64(), pa.uint64()], ids=str)
def test_large_parquet_ids_beside_a_null_stay_exact(tmp_path, id_type):
    columns = TABLE.to_dict("list")
    ids = [2**60 + number for number in columns["id"]]
    columns = {name: [*values, None] for name, values in columns.items()} | {"id": pa.array([*ids, None], id_type)}
    parquet.write_table(pa.table(columns), path := tmp_path / "visits.parquet")
    assert read_cohort(path).ids.tolist() == sorted(set(ids))
    subjects = pd.DataFrame({"id": sorted(set(ids)), "weight": range(12)})
    assert JointData(path, subjects, membership="~ weight", **OPTIONS).cohort.baseline.weight.tolist() == [*range(12)]


def test_stata_floats_are_the_typed_decimals(tmp_path):
    table = TABLE.astype(dict.fromkeys(["time", "y", "x", "event_time"], "float32"))
    table.rename(columns=str.upper).to_stata(path := tmp_path / "visits.dta.gz")
    assert_equal_values(read_cohort(path), EXPECTED_COHORT)


def test_sas_files_are_decoded_as_they_declare(tmp_path):
    pyreadstat = pytest.importorskip("pyreadstat")
    pyreadstat.write_sas7bdat(TABLE.replace({"sex": {"m": "mâle"}}), str(path := tmp_path / "visits.sas7bdat"))
    assert read_cohort(path).baseline.sex[1] == "mâle"
    assert read_cohort(path, encoding="latin-1").baseline.sex[1] == "mÃ¢le"
