"""The example on real data, which needs no files outside the repository."""

import pytest

import pyrojlcm as pj
from examples.pbc import load_pbc_data


def test_the_pbc_example_reaches_lcmms_maximum():
    assert pj.fit(load_pbc_data(), G=3, mode="mle").loglik == pytest.approx(-1864.746842, abs=0.01)
