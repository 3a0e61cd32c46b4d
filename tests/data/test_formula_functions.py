"""Formulas mean what they mean in R, and no argument of a formula function is ignored."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from formulaic import transforms as formulaic_transforms

import pyrojlcm as pj
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.data.expressions import Expression
from pyrojlcm.data.formulas import parse_terms
from pyrojlcm.serialization.migration.formulas import migrate_formulas
from tests.data.cohorts import simulate_visits
from tests.shared import read_shared_table

TABLE = simulate_visits(24).assign(zero_inflated=lambda table: np.where(table.id % 10 < 7, 0, table.id - 100))
FITTED_X, NEW_X = np.array([0, 0, 0, 0, 0.5, 1, 1.7, 2.2, 3, 4.5, 6, 9]), np.array([-1, 2.5, 11])
# predict(basis, NEW_X) in R 4.6.1, for the basis of FITTED_X.
R_BASES = {
    "ns(x, df=3)": [
        [0.3721618, -0.86584581, 0.49368401],
        [0.17984869, 0.57012947, -0.28888122],
        [-0.57282642, 0.41433085, 1.1584956],
    ],
    "ns(x, 1)": [[-0.089087081], [0.2227177], [0.97995789]],
    "ns(x, df=4)": [
        [0, 0.67660489, -1.5967875, 0.92018265],
        [0.67374419, 0.2423796, 0.10834368, -0.055039757],
        [0, -0.63283922, 0.4268339, 1.2060053],
    ],
    "ns(x, knots=c(2, 5), Boundary.knots=c(0.5, 8))": [
        [0.19446112, -0.58338335, 0.38892223],
        [-0.027881718, 0.54151552, -0.36023874],
        [-1.2142857, 0.64285714, 1.5714286],
    ],
    "ns(x, df=3, intercept=T)": [
        [-0.71416706, 0.65598411, -0.354586],
        [0.30819799, 0.43149291, -0.1648464],
        [-0.5233802, 0.36145845, 1.1649774],
    ],
    "ns(x, df=2, Boundary.knots=c(1, 7))": [
        [-0.62988656, 0.36339609],
        [0.41822972, -0.20748229],
        [-0.30300727, 2.328658],
    ],
    "bs(x, df=4)": [
        [-4.5917797, 0.32616979, -0.0091449474, 0],
        [0.44319374, 0.43316673, 0.12024242, 0.0033971069],
        [-0.012910514, 0.21530181, -1.2096236, 2.0072323],
    ],
    "bs(x, 3, degree=2, Boundary.knots=c(-2, 10))": [
        [0.4830326, 0.024875622, 0],
        [0.54190751, 0.44041732, 0.017675165],
        [0.0096339114, -0.25421275, 1.2445788],
    ],
    "bs(x, df=3, degree=1, intercept=TRUE)": [
        [1.7407407, -0.74074074, 0],
        [0, 0.8496732, 0.1503268],
        [0, -0.26143791, 1.2614379],
    ],
    "poly(x, 3)": [
        [-0.34978206, 0.56788811, -1.0707457],
        [0.018409582, -0.31600482, 0.3053255],
        [0.91258928, 1.5275115, 3.253295],
    ],
    "poly(x, degree=2, raw=T)": [[-1, 1], [2.5, 6.25], [11, 121]],
}


def build_data(right_side, **arguments):
    return pj.JointData(TABLE, **{"longitudinal": f"y ~ {right_side}", "survival": None} | arguments)


@pytest.mark.parametrize("call", R_BASES)
def test_bases_equal_those_of_r(call):
    expression, state = Expression(call), {}
    expression.evaluate({"x": FITTED_X}, state)
    basis = expression.evaluate({"x": NEW_X}, json.loads(json.dumps(state)))
    np.testing.assert_allclose(np.column_stack(list(basis.values())), R_BASES[call], atol=1e-7)


@pytest.mark.parametrize(
    ("right_side", "expected"),
    [
        ("ns(year, knots=c(2, 5)) + ns(year, knots=c(2, 5)):trt", -1518.5707),
        ("ns(year, knots=c(2, 5), Boundary.knots=c(0, 10))", -1519.6670),
    ],
)
def test_spline_models_have_the_log_likelihood_of_r(right_side, expected):
    data = pj.JointData(
        read_shared_table("data/pbc.csv"), time="year", longitudinal=f"logbili ~ {right_side}", survival=None
    )
    assert pj.fit(data, G=1, mode="mle", progress=False).loglik == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("text", ["(0+x)", "(x-1)", "(x-1)*z", "x-(1)", "z+(x+0)", "(x+z-1)^2"])
def test_intercept_is_removed_inside_parentheses(text):
    assert "Intercept" not in [term.label for term in parse_terms(text)]


@pytest.mark.parametrize("text", ["0+(1+x)", "x-(0)", "x-1+1", "x-(z-1)", "(x+z)^1"])
def test_last_intercept_setting_applies(text):
    assert [term.label for term in parse_terms(text)][:2] == ["Intercept", "x"]


@pytest.mark.parametrize("options", ["'c'", "levels='c'", "ref='c'", "['c']", "c('a', 'b', 'c', 'd'), 'c'"])
def test_reference_level_is_set(options):
    np.testing.assert_array_equal(
        build_data(f"C(site, {options})").cohort.markers[0].fixed[:, 1:], pd.get_dummies(TABLE.site)[["a", "b"]]
    )


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("C(site, 'ab')", "reference 'ab' is not among"),
        ("C(site, 'a', ref='b')", "two reference levels"),
        ("C(site, levels=['C', 'a', 'b'])", "levels lists 'C'"),
        ("C(site, levels=['d', 'a', 'b', 'c'])", "reference 'd' is not among"),
        ("C(site, levels=['b', 'b'])", "once"),
        ("factor(site, labels=['x', 'y', 'z'])", "options 'levels', 'ref'"),
        ("scale(x, FALSE)", "no options"),
        ("poly(x, 2, raw='FALSE')", "raw must be TRUE or FALSE"),
        ("poly(x, 2, 3)", "raw must be TRUE or FALSE"),
        ("poly(treated, 2)", "distinct values, 2"),
        ("ns(x, df=2, df=3)", "df is given twice"),
        ("ns(x, 2, df=3)", "df is given twice"),
        ("bs(x, df=5, knots=0)", "give df=4, not 5"),
        ("bs(x, df=2)", "at least 3"),
        ("ns(x, knots='0')", "knots must be finite numbers"),
        ("ns(time, knots=c(1, 9))", "strictly between the boundary knots"),
        ("ns(x, 2, Boundary.knots=1)", "two different numbers"),
        ("bs(zero_inflated, df=4)", "tied at 0.*knots="),
        ("bs(zero_inflated, df=5)", "tied at 0.*knots="),
        ("bs(treated, df=3)", "2 distinct values cannot identify 3 spline columns with knots"),
    ],
)
def test_invalid_options_are_rejected_by_name(term, message):
    with pytest.raises(pj.DataError, match=message):
        build_data(term)


def test_t_and_f_are_columns_outside_options():
    data = pj.JointData(TABLE.assign(T=TABLE.x), longitudinal="y ~ poly(T, 2, raw=T)", survival=None)
    np.testing.assert_allclose(data.cohort.markers[0].fixed[:, 2], TABLE.x**2)


@pytest.mark.parametrize("random", ["~ time | id", "~ (time | id)", "~ time || id", "~ time | site/id"])
def test_grouping_factor_in_random_is_explained(random):
    with pytest.raises(pj.DataError, match=r"subject=.*write random='~ time'"):
        build_data("time", random=random)


@pytest.mark.parametrize(
    "arguments",
    [
        {"longitudinal": "log(dose) ~ time + dose"},
        {"longitudinal": "dose ~ sqrt(dose)"},
        {"longitudinal": "I(dose / age0) ~ age0 + dose"},
        {"longitudinal": "log(dose) ~ time", "random": "~ dose"},
    ],
)
def test_transformed_marker_is_not_its_own_covariate(arguments):
    with pytest.raises(pj.DataError, match=r"own covariate.*'dose'"):
        build_data("time", **arguments)


def test_change_from_baseline_may_adjust_for_baseline():
    assert build_data("1", longitudinal="I(y - x) ~ time + x").encoder.terms.markers[0].fixed[-1] == "x"


@pytest.mark.parametrize(
    "call", ["ns(time, df=1)", "cr(time, df=3)", "bs(time, 4, degree=2)", "poly(time, 2, raw=True)"]
)
def test_format1_bases_are_preserved(call):
    data, time, new_time = build_data(call), TABLE.time.to_numpy(), np.array([-1.0, 0.7, 2.1, 6.0])
    state: dict = {}
    if call.startswith("ns"):
        state, expected = {"mean": 2.0, "sd": 1.5}, [(new_time - 2) / 1.5]
    elif call.startswith("poly"):
        expected = [new_time, new_time**2]
    else:
        function, options = (
            (formulaic_transforms.natural_cubic_spline, {"knots": [1.0, 2.0], "constraints": "center"})
            if call.startswith("cr")
            else (formulaic_transforms.basis_spline, {"df": 4, "degree": 2, "extrapolation": "extend"})
        )
        function(time, **options, _state=state)
        expected = list(function(new_time, **options, _state=state).values())
    saved = data.encoder.to_json()
    saved["state"]["markers"][0][0]["transforms"][call] = {key: np.asarray(state[key]).tolist() for key in state}
    migrate_formulas({"model.json": {"encoder": saved}})
    design, _ = Encoder.from_json(saved).build_marker_design(
        data.cohort, 0, torch.zeros(4).long(), torch.tensor(new_time)
    )
    np.testing.assert_allclose(design[:, 1:].T, expected, atol=1e-10)
