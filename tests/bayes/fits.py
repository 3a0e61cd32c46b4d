"""Fits that several test files share."""

from functools import cache

import pyrojlcm as pj
from tests.cohorts import simulate_two_classes


@cache
def build_small_data():
    return pj.JointData(simulate_two_classes(120), random="~ 1", membership="~ x")


@cache
def fit_default_posterior():
    return pj.fit(build_small_data(), G=2, mode="bayes", gate="logistic")
