"""A small table, and helpers that write it to files and read it back."""

import numpy as np
import openpyxl
import pandas as pd

from pyrojlcm.data.files import read_file
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.data.schema import Schema
from tests.data.cohorts import replace_cells, simulate_visits

TABLE = replace_cells(simulate_visits(12).round(3), [5], y=np.nan)[
    ["id", "time", "y", "x", "sex", "event_time", "event"]
]
OPTIONS = {"survival": "Surv(event_time, event) ~ x + sex"}
EXPECTED_COHORT = JointData(TABLE, **OPTIONS).cohort
CSV = TABLE.to_csv(index=False, lineterminator="\n")
DECIMAL_COMMA_CSV = TABLE.to_csv(index=False, sep=";", decimal=",", lineterminator="\n")


def read_cohort(source, **read_options):
    return JointData(source, read_options=read_options, **OPTIONS).cohort


def read_table(path, names=("y",), **read_options):
    """Read a file without the checks of ``JointData``."""
    return read_file(path, Schema("id", frozenset({"id", *names})), read_options)


def write_text(directory, text, name="visits.csv", encoding="utf-8"):
    (directory / name).write_bytes(text.encode(encoding))
    return directory / name


def write_workbook(directory, **rows_by_sheet):
    workbook = openpyxl.Workbook(write_only=True)
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append([None if pd.isna(cell) else cell for cell in row])
    workbook.save(path := directory / "visits.xlsx")
    return path


def get_rows(table):
    return [list(table.columns), *table.astype(object).to_numpy().tolist()]
