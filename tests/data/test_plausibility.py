"""New values are rejected if they are codes or in another unit, and not if the subject is acutely ill."""

import numpy as np
import pytest

from pyrojlcm.data.joint_data import JointData
from pyrojlcm.data.plausibility import require_plausible_values
from pyrojlcm.errors import DataError
from tests.data.cohorts import simulate_visits

TABLE = simulate_visits(100).assign(
    platelets=lambda table: 250 + 60 * table.y, bili=lambda table: np.exp(1.2 * table.y2)
)
ENCODER = JointData(TABLE, longitudinal=["platelets ~ time", "bili ~ time"], membership="~ age0").encoder


def validate_subjects(subject_count, expression):
    table = TABLE[: 4 * subject_count].eval(expression)
    data = ENCODER.clean_table(table, outcome=False, markers=True, landmark=None)
    require_plausible_values(ENCODER.model_columns, data, allow_implausible=False)
    return data


@pytest.mark.parametrize(
    ("subject_count", "expression", "message"),
    [
        (1, "platelets = -99", "'platelets' is -99"),
        (1, "platelets = 9999", "'platelets' is 9999"),
        (1, "age0 = -1", "'age0' is -1"),
        (20, "age0 = (age0 - 50) / 6", "'age0'"),
        (6, "bili = bili * 17.1", "'bili'.*another unit"),
    ],
)
def test_codes_and_other_units_are_rejected(subject_count, expression, message):
    with pytest.raises(DataError, match=message):
        validate_subjects(subject_count, expression)


@pytest.mark.parametrize("value", [3, 1300])
def test_acute_illness_is_accepted(value):
    assert (validate_subjects(1, f"platelets = {value}").rows.columns["platelets"] == value).all()


def test_a_score_with_a_ceiling_may_fall_to_zero():
    table = TABLE.assign(y=(29.5 + TABLE.y).round().clip(upper=30))
    encoder = JointData(table).encoder
    data = encoder.clean_table(table[:4].assign(y=[30, 20, 5, 0]), outcome=False, markers=True, landmark=None)
    require_plausible_values(encoder.model_columns, data, allow_implausible=False)
    assert data.rows.columns["y"].tolist() == [30, 20, 5, 0]
