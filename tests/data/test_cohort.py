import numpy as np
import pandas as pd
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrojlcm.data.joint_data import JointData
from tests.data.cohorts import ALL_FORMULAS, assert_equal_values, replace_cells, simulate_visits

TABLE = replace_cells(simulate_visits(), [1, 4, 5, 6, 7, 30], y=np.nan).drop([8, 9, 50])
DATA = JointData(TABLE, **ALL_FORMULAS)
HYPOTHESIS_SETTINGS = settings(max_examples=15, derandomize=True, deadline=None, database=None)


@HYPOTHESIS_SETTINGS
@given(st.lists(st.integers(0, 29), min_size=1, max_size=8))
def test_take_equals_encoding_those_subjects(indices):
    rows = [TABLE[TABLE.id == 101 + index].assign(id=order) for order, index in enumerate(indices)]
    taken = DATA.cohort.take(torch.tensor(indices))
    assert taken.ids.tolist() == [101 + index for index in indices]
    assert_equal_values(taken, DATA.encoder.encode(pd.concat(rows), outcome=True), skip=["ids"])


def test_take_accepts_an_empty_index_or_a_mask():
    assert len(DATA.cohort.take(torch.arange(0)).markers[0].value) == 0
    assert_equal_values(DATA.cohort.take(torch.arange(30) < 3), DATA.cohort.take(torch.arange(3)))


@HYPOTHESIS_SETTINGS
@given(st.floats(-1, 4))
def test_truncate_at_equals_encoding_at_the_landmark_and_ignores_later_rows(landmark):
    is_later = TABLE.time > landmark
    perturbed = TABLE.assign(y=TABLE.y + is_later, dose=TABLE.dose + is_later, time=TABLE.time + is_later)
    perturbed = perturbed.assign(age=perturbed.age + is_later, months=perturbed.months + 12 * is_later)
    truncated = DATA.cohort.truncate_at(landmark)
    assert len(truncated.visits.time) == (~is_later).sum()
    assert_equal_values(truncated, DATA.encoder.encode(perturbed, outcome=True, landmark=landmark))
    assert_equal_values(truncated, DATA.encoder.encode(perturbed, outcome=True).truncate_at(landmark))


def test_truncate_at_carries_varying_terms_forward():
    hazard = DATA.cohort.truncate_at(1.6).hazard[:, 1]
    np.testing.assert_allclose(hazard[:3], np.log([TABLE.dose[1], TABLE.dose[5], TABLE.dose.mean()]))


def test_drop_markers_keeps_the_other_fields():
    cohort = DATA.cohort.drop_markers()
    assert [marker.fixed.shape for marker in cohort.markers] == [(0, 9), (0, 8)]
    assert_equal_values(cohort, DATA.cohort, skip=["markers"])
