"""Options and compressed files cannot make reading take unbounded time or memory."""

import bz2
import gzip
import lzma
import tracemalloc
import zipfile

import openpyxl
import pytest

from pyrojlcm.data import compression, files, workbooks
from pyrojlcm.errors import DataError
from tests.data.cohorts import assert_equal_values
from tests.data.file_fixtures import CSV, EXPECTED_COHORT, TABLE, read_cohort, write_text

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lambda content: lzma.compress(content, preset=0)}


@pytest.mark.parametrize(
    ("separator", "sep"),
    [("\t", r"\t"), (" \t ", r"\s+"), ("::", "::"), ("||", "||"), ("¦", "¦"), (" ; ", r"\s*;\s*"), (", ", ", ")],
)
def test_sep_is_literal_text_or_an_alias(tmp_path, separator, sep):
    text = TABLE.to_csv(index=False, na_rep="NA").replace(",", separator)
    assert_equal_values(read_cohort(write_text(tmp_path, text), sep=sep), EXPECTED_COHORT)


@pytest.mark.parametrize(
    "read_options",
    [{"sep": "(a+)+$"}, {"sep": "a" * 9}, {"sep": 1}, {"encoding": "punycode"}, {"header": -1}, {"decimal": ";"}],
    ids=str,
)
def test_invalid_options_are_named(tmp_path, read_options):
    with pytest.raises(DataError, match=f"{next(iter(read_options))}=.* is not valid"):
        read_cohort(write_text(tmp_path, CSV), **read_options)


@pytest.mark.parametrize("suffix", [*COMPRESSORS, "zip"])
def test_compressed_files_are_read(tmp_path, suffix):
    TABLE.to_csv(path := tmp_path / f"visits.csv.{suffix}")
    assert_equal_values(read_cohort(path), EXPECTED_COHORT)


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "dta.gz", "sas7bdat.gz"])
def test_a_decompression_bomb_is_rejected_in_little_memory(tmp_path, suffix):
    path = tmp_path / f"visits.{suffix}"
    path.write_bytes(COMPRESSORS[suffix.split(".")[1]](b"0" * 10**7) * 500)  # 5 GB in concatenated streams
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"too large when decompressed.*100 MB plus 200 times"):
            read_cohort(path)
        assert tracemalloc.get_traced_memory()[1] < 2 * 10**8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", ["csv.zip", "xlsx"])
def test_archives_are_rejected_by_their_declared_size(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(compression, "RATIO_EXEMPT_BYTES", 10**5)
    with zipfile.ZipFile(path := tmp_path / f"visits.{suffix}", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("visits.csv", b"0" * 10**7)
    with pytest.raises(DataError, match="too large when decompressed"):
        read_cohort(path)


def test_the_cell_count_of_a_parquet_file_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_CELLS", TABLE.size - 1)
    TABLE.to_parquet(path := tmp_path / "visits.parquet")
    with pytest.raises(DataError, match="Too many cells"):
        read_cohort(path)


def test_a_distant_cell_does_not_expand_a_worksheet(tmp_path, monkeypatch):
    TABLE.to_excel(path := tmp_path / "visits.xlsx", index=False)
    workbook = openpyxl.load_workbook(path)
    workbook.active["XFD100000"] = "note"
    workbook.save(path)
    assert_equal_values(read_cohort(path), EXPECTED_COHORT)
    monkeypatch.setattr(workbooks, "MAX_WORKSHEET_CELLS", 1000)
    with pytest.raises(DataError, match="Too many cells"):
        read_cohort(path)
