from contextlib import suppress

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

from pyrojlcm.data.encoder import Encoder
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError
from tests.data.cohorts import simulate_visits

TABLE = simulate_visits(24)


def build_design(right_side, table=TABLE):
    data = JointData(table, longitudinal=f"y ~ {right_side}", survival=None)
    return pd.DataFrame(data.cohort.markers[0].fixed.numpy(), columns=data.encoder.terms.markers[0].fixed)


@pytest.mark.parametrize(
    "right_side",
    [
        "time + I(time**2) + np.log(dose) + {x+1}",
        "0 + site + sex",
        "site * sex * time",
        "site:sex",
        "site + x:sex + site:sex:x",
        "0 + x:site:sex + C(treated):poly(time, 2)",
        "time:site - 1",
        "sex / time",
        "(time + x + sex)**2 - time:x",
        "C(treated) + center(x) + scale(dose)",
        "C(site, levels=['c', 'a', 'b'])",
        "poly(time, 3) * sex",
        "poly(time, 2, raw=True)",
        "bs(time, df=5) + bs(x, knots=[0], degree=1)",
    ],
)
def test_designs_equal_those_of_formulaic(right_side):
    expected = pd.DataFrame(formulaic.model_matrix(right_side, TABLE.astype({"sex": object, "site": object})))
    pd.testing.assert_frame_equal(build_design(right_side), expected.astype(float), check_column_type=False)


@pytest.mark.parametrize(
    ("term", "name", "expected"),
    [
        ("I(time^2)", "I(time ** 2)", TABLE.time**2),
        ("I(1 + 2*time^2)", "I(1 + 2 * time ** 2)", 1 + 2 * TABLE.time**2),
        ("I(small^2)", "I(small ** 2)", (TABLE.id - 1.0) ** 2),
        ("sqrt(dose)", "sqrt(dose)", np.sqrt(TABLE.dose)),
        ("pmax(time - 2, 0)", "pmax(time - 2, 0)", np.maximum(TABLE.time - 2, 0)),
        ("I(x > 0 & sex != 'f')", "I(x > 0 and sex != 'f')", (TABLE.x > 0) & (TABLE.sex == "m")),
        ("factor(treated)", "factor(treated)[T.1]", TABLE.treated),
        ("C(sex, ref='m')", "C(sex, ref='m')[T.f]", TABLE.sex == "f"),
        ("typed", "typed[T.m]", TABLE.sex == "m"),
        ("numerals", "numerals", TABLE.x),
        ("ordered", "ordered[T.f]", TABLE.sex == "f"),
        ("`body mass`", "body mass", TABLE.x),
        ("exp(`body mass`)", "exp(`body mass`)", np.exp(TABLE.x)),
        ("I(âge.début / 10)", "I(âge.début / 10)", TABLE.age0 / 10),
        ("class", "class", TABLE.x),
        ("scale", "scale", TABLE.x),
    ],
)
def test_r_syntax_unusual_names_and_dtypes(term, name, expected):
    table = TABLE.assign(
        small=(TABLE.id - 1).astype("int8"),
        numerals=TABLE.x.astype(str),
        typed=TABLE.sex.astype("string"),
        ordered=pd.Categorical(TABLE.sex, ["unused", "m", "f"]),
        **{"body mass": TABLE.x, "âge.début": TABLE.age0, "class": TABLE.x, "scale": TABLE.x},
    )
    matrix = build_design(term, table)
    assert matrix.columns.tolist() == ["Intercept", name]
    np.testing.assert_allclose(matrix[name], expected.astype(float), rtol=1e-14)


def test_levels_are_not_parsed_as_format_strings_or_formulas():
    matrix = build_design("site", TABLE.assign(site=TABLE.site.map({"a": "a", "b": "x0:x1", "c": "{name}"})))
    assert matrix.columns.tolist() == ["Intercept", "site[T.x0:x1]", "site[T.{name}]"]
    np.testing.assert_array_equal(matrix.iloc[:, 1:], pd.get_dummies(TABLE.site)[["b", "c"]])


@pytest.mark.parametrize("df", [1, 2, 4])
def test_ns_spans_the_natural_splines_with_knots_at_quantiles(df):
    knots = np.quantile(TABLE.time, np.linspace(0, 1, df + 1))
    curve = CubicSpline(knots, np.cos(3 * knots), bc_type="natural")(TABLE.time)
    basis = build_design(f"ns(time, df={df})").to_numpy()
    assert basis.shape[1] == df + 1
    np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, curve, rcond=None)[0], curve, atol=1e-10)


@pytest.mark.parametrize(
    "term",
    [
        "I(open('{path}', 'w'))",
        "I(x.tofile('{path}'))",
        "np.save('{path}', x)",
        "I((x).tofile('{path}'))",
        "bs(x, df=open('{path}', 'w'))",
        "I([open('{path}', 'w') for _ in x])",
        'I(f\'{{open("{path}", "w")}}\')',
        "I((lambda: open('{path}', 'w'))())",
    ],
)
def test_no_code_runs_from_a_formula_typed_or_saved(term, tmp_path):
    formula = "y ~ " + term.format(path=(tmp_path / "written").as_posix())
    saved = JointData(TABLE).encoder.to_json()
    saved["arguments"]["longitudinal"] = formula
    with pytest.raises(DataError):
        JointData(TABLE, longitudinal=formula)
    with pytest.raises(DataError):
        Encoder.from_json(saved)
    assert not list(tmp_path.iterdir())


LEAVES = st.sampled_from(["x", "time", "sex", "dose", "treated", "0", "1", "2", "'m'", "1e999", "TRUE", "[1, 2]"])
CALLS = ["I", "log", "bs", "ns", "poly", "C", "scale", "center", "pmax", "mixture", "varying", "cause", "c", ""]
OPERATORS = ["+", "-", "*", ":", "/", "^", ",", "==", "<", "&", "%", ", df=", ", knots=", ", levels=", ", ref=", " "]
GRAMMAR = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds("{}({})".format, st.sampled_from(CALLS), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(CALLS), inner, LEAVES)
        | st.builds("{}{}{}".format, inner, st.sampled_from(OPERATORS), inner)
    ),
    max_leaves=5,
)
TEMPLATES = [
    ("longitudinal", "y ~ {}"),
    ("longitudinal", "y ~ I({})"),
    ("longitudinal", "{} ~ 1"),
    ("survival", "Surv(event_time, event) ~ {}"),
    ("survival", "Surv(event_time, {}) ~ 1"),
    ("survival", "Surv({}, event_time, event) ~ 1"),
    ("membership", "{}"),
    ("profile", "{}"),
]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(TEMPLATES), GRAMMAR | st.text(max_size=12) | st.text("x1 ()[]{}`'\"~+-*:^,.=!\\\n", max_size=10))
def test_any_formula_gives_finite_designs_or_a_data_error(template, text):
    with suppress(DataError):
        cohort = JointData(TABLE, **{template[0]: template[1].format(text)}).cohort
        for values in (cohort.markers[0].fixed, cohort.markers[0].value, cohort.hazard, cohort.membership):
            assert values.isfinite().all()
