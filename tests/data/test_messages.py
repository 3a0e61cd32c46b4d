"""Each error names its cause and the correction."""

import numpy as np
import pandas as pd
import pytest

from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError
from tests.data.cohorts import replace_cells, simulate_visits

TABLE = simulate_visits()
SURVIVAL_PREFIX = "Surv(event_time, event) ~ "
IS_SECOND_SUBJECT = TABLE.id == 102
ENTRY_FORMULA = {"survival": "Surv(entry, event_time, event) ~ 1"}
STATUS_FORMULA = {"survival": "Surv(event_time, status) ~ 1"}
MANY_NUMERIC_TERMS = " + ".join(f"I(x + {i})" for i in range(40))

INVALID_DATA = [
    ([1, 2], {}, "must be a pandas DataFrame or the path"),
    (TABLE[:0], {}, "no rows with a value in 'id'"),
    (TABLE.rename(columns={"id": "ID"}), {}, "no column 'id'.*subject=.*Did you mean 'ID'"),
    (TABLE.drop(columns="time"), {}, "no column 'time'.*time="),
    (TABLE.drop(columns="y"), {}, "no column 'y'.*longitudinal="),
    (TABLE.drop(columns="event"), {}, "no column 'event'.*survival="),
    (TABLE.rename(columns={"y2": "y"}), {}, "Several columns are named 'y'"),
    (TABLE.assign(time=pd.Timestamp("2020-01-01")), {}, "'time' holds dates"),
    (TABLE.assign(y=1j), {}, "complex"),
    (replace_cells(TABLE, [5], y="<5"), {}, "'y' must hold numbers, but has text in 1 row: '<5'"),
    (replace_cells(TABLE, IS_SECOND_SUBJECT, x="n.a."), {"membership": "~ x"}, r"'x' must hold numbers.*C\(x\)"),
    (TABLE.assign(x=TABLE.id.astype(str)), {"membership": "~ x"}, "'x' holds numbers as text"),
    (replace_cells(TABLE, [5], y=np.inf), {}, r"'y' is infinite for 1 subject \(102\)"),
    (replace_cells(TABLE, [5], time=-np.inf), {}, r"'time' is infinite for 1 subject \(102\)"),
    (replace_cells(TABLE, IS_SECOND_SUBJECT, event_time=np.inf), {}, r"'event_time' is infinite for 1 subject \(102\)"),
    (replace_cells(TABLE, [5], dose=0), {"longitudinal": "log(dose) ~ time"}, r"'log\(dose\)' is inf.*\(102\)"),
    (replace_cells(TABLE, [5], dose=0), {"longitudinal": "y ~ scale(log(dose))"}, r"is infinite or undefined.*\(102\)"),
    (replace_cells(TABLE, [5], event_time=20), {}, r"'event_time' differs between the rows of 1 subject \(102\)"),
    (replace_cells(TABLE, [5], event=0), {}, r"'event' differs between the rows of 1 subject \(102\)"),
    (
        replace_cells(TABLE, [5], sex="f"),
        {"survival": SURVIVAL_PREFIX + "sex"},
        r"'sex' differs.*\(102\).*varying\(sex\)",
    ),
    (TABLE, {"profile": "~ dose"}, "'dose' differs.*profile describes baseline"),
    (TABLE, {"longitudinal": None, "membership": "~ dose"}, "'dose' differs.*Without visit times"),
    (TABLE.assign(event=0), {}, "No subject has an event"),
    (TABLE.assign(event=TABLE.event + 1), {}, r"two readings.*event == 2.*causes="),
    (TABLE.assign(status=np.where(TABLE.event, "dead", "alive")), STATUS_FORMULA, 'is text.*status == "dead"'),
    (replace_cells(TABLE, IS_SECOND_SUBJECT, event=-1), {}, r"negative or a fraction for 1 subject \(102\)"),
    (TABLE.assign(event=TABLE.id), {}, "Too many causes in 'event'"),
    (TABLE, STATUS_FORMULA | {"causes": {2: "death"}}, "only one can mean censored"),
    (TABLE, {"causes": {3: "death"}}, "No subject has the event 'death'"),
    (replace_cells(TABLE, IS_SECOND_SUBJECT, event_time=0), {}, r"zero or negative for 1 subject \(102\)"),
    (TABLE.assign(entry=-1.0 * IS_SECOND_SUBJECT), ENTRY_FORMULA, r"'entry' is negative for 1 subject \(102\)"),
    (
        TABLE.assign(entry=TABLE.event_time * IS_SECOND_SUBJECT),
        ENTRY_FORMULA,
        r"not after the entry time 'entry' for 1 subject \(102\)",
    ),
    (
        TABLE.assign(known=1.5 * IS_SECOND_SUBJECT),
        {"known_class": "known"},
        r"not a whole number from 1 to 20 .*\(102\)",
    ),
    (TABLE.assign(x=np.nan), {"membership": "~ x"}, "No subject is left.*missing 'x'"),
    (TABLE.assign(x=np.nan), {"profile": "~ x"}, "'x' has no values"),
    (TABLE.assign(y=np.nan), {}, "'y' has no usable values"),
    (
        TABLE[::4].assign(time=np.nan),
        {"longitudinal": None, "survival": SURVIVAL_PREFIX + "varying(x)"},
        "'time' has no values",
    ),
    (TABLE.assign(y=3), {}, "marker 'y' is constant"),
    (TABLE.assign(x=0.1), {"longitudinal": "y ~ time + x"}, "Constant in the longitudinal formula of 'y': 'x'"),
    (TABLE.assign(x=0.1), {"survival": SURVIVAL_PREFIX + "x"}, "Constant in the survival formula: 'x'"),
    (TABLE.assign(x=0.1), {"profile": "~ x"}, "Constant in the profile: 'x'"),
    (TABLE.assign(sex="f"), {"membership": "~ sex"}, "'sex' is constant"),
    (TABLE, {"longitudinal": "y ~ time + x + months"}, "Collinear in the long.*: 'time', 'months'. One"),
    (TABLE, {"random": "~ time + months"}, "Collinear in the random effects"),
    (TABLE, {"membership": "~ sex + I(sex == 'f')"}, "Collinear in the membership"),
    (TABLE, {"survival": SURVIVAL_PREFIX + "x + mixture(x)"}, "Collinear in the survival"),
    (TABLE.assign(z=2 * TABLE.x), {"profile": "~ x + z"}, "Collinear in the profile"),
    (TABLE, {"subjects": TABLE[["id", "x"]]}, r"repeats 30 ids \(101"),
    (TABLE, {"subjects": pd.DataFrame({"id": [1]})}, "share no 'id'"),
    (TABLE, {"subjects": pd.DataFrame({"id": [102], "x": [9]})}, r"in both tables and differs for 1 subject \(102\)"),
    (simulate_visits(60), {"membership": "~ C(dose)"}, "Too many levels"),
]

INVALID_ARGUMENTS = [
    ({"subject": 1}, "subject must be the name of a column"),
    ({"longitudinal": 3}, "must be a formula in a string"),
    ({"longitudinal": "~ time"}, "needs the marker on the left"),
    ({"longitudinal": "y ~"}, "needs one ~"),
    ({"longitudinal": "y ~ (time"}, "brackets do not match"),
    ({"longitudinal": "y ~ time x"}, "Cannot read the formula"),
    ({"longitudinal": "y ~ log(time x)"}, "Cannot read 'log"),
    ({"longitudinal": "y ~ age^2"}, r"write I\(age\^2\)"),
    ({"longitudinal": "y ~ age**2"}, r"write I\(age\^2\)"),
    ({"longitudinal": "y ~ time + (1 | id)"}, "Random effects go in random="),
    ({"longitudinal": "y ~ I(time - time.mean())"}, "not allowed in a formula: the functions are"),
    ({"longitudinal": "y ~ log(x, 2)"}, "takes one argument"),
    ({"longitudinal": "y ~ bs(x, df=time)"}, "options must be numbers"),
    ({"longitudinal": "y ~ bs(x, df=1000)"}, "limit of 30"),
    ({"longitudinal": "y ~ ns(x)"}, "either df or knots"),
    ({"longitudinal": "y ~ C(sex, ref='z')"}, "reference 'z' is not among"),
    ({"longitudinal": "y ~ log(sex)"}, "needs numbers"),
    ({"longitudinal": "y ~ I(x == 'a')"}, "compare a text column"),
    ({"longitudinal": "y ~ I(2)"}, "reads no column"),
    ({"longitudinal": "y ~ agee"}, "Did you mean 'age'"),
    ({"longitudinal": "y ~ y"}, "its own covariate"),
    ({"longitudinal": "y ~ id"}, "subject column 'id' cannot be a covariate"),
    ({"longitudinal": "scale(y) ~ time"}, "belongs on the right"),
    ({"longitudinal": "y + y2 ~ time"}, "a list of formulas"),
    ({"longitudinal": ["y ~ time", "y ~ x"]}, "same marker twice"),
    ({"longitudinal": "y ~ mixture(time)"}, "survival formula only"),
    ({"longitudinal": None, "random": "~ 1"}, "describe a marker"),
    ({"longitudinal": None, "survival": None}, "nothing to model"),
    ({"mixture": "~ x"}, "mixture has 'x', which the longitudinal formula lacks"),
    ({"random": ["~ 1", "~ 1"]}, "one per marker"),
    ({"membership": "y ~ x"}, "nothing on the left"),
    ({"membership": "~ event"}, "outcome 'event' cannot be a covariate"),
    ({"survival": "event_time ~ x"}, "must start with 'Surv"),
    ({"survival": SURVIVAL_PREFIX + "time"}, "not a baseline covariate"),
    ({"survival": SURVIVAL_PREFIX + "cause(x)"}, r"Write mixture\(x\)"),
    ({"survival": SURVIVAL_PREFIX + "cause(x, 'death')"}, "names 'death', but the causes are 'event'"),
    ({"causes": ["death"]}, "must map status values to names"),
    ({"causes": {1: "death"}, "survival": None}, "Omit it"),
    ({"profile": "~ log(x)"}, "plain columns"),
    ({"profile": "~ x", "membership": "~ x"}, "'x' cannot be in both membership and profile"),
    ({"read_options": ","}, "must be a dictionary"),
    ({"longitudinal": "y ~ x" + " + x" * 2000}, "Too many characters.*limit is 5000"),
    ({"longitudinal": "y ~ " + "(" * 30 + "x" + ")" * 30}, "Too many nested brackets"),
    ({"longitudinal": "y ~ " + "*".join(f"v{i}" for i in range(60))}, "Too many products"),
    ({"longitudinal": "y ~ " + "+".join(f"v{i}" for i in range(201))}, "Too many terms.*limit is 200"),
    ({"longitudinal": "y ~ bs(x, 20):bs(time, 20)"}, "Too many terms"),
    ({"longitudinal": "y ~ " + ":".join(f"C(x > {i / 9})" for i in range(8))}, "Too many terms in a formula: 256"),
    (
        {"longitudinal": "y ~ " + ":".join(f"C(x > {i / 9})" for i in range(7)) + f":({MANY_NUMERIC_TERMS})"},
        "Too many products of terms in a formula: 5121",
    ),
    ({"longitudinal": [f"y{i} ~ time" for i in range(21)]}, "Too many markers"),
    ({"random": "~ bs(time, 12)"}, "Too many random effects"),
]


@pytest.mark.parametrize(("table", "options", "message"), INVALID_DATA, ids=[case[-1] for case in INVALID_DATA])
def test_invalid_data_are_rejected(table, options, message):
    with pytest.raises(DataError, match=message):
        JointData(table, **options)


@pytest.mark.parametrize(("options", "message"), INVALID_ARGUMENTS, ids=[case[-1] for case in INVALID_ARGUMENTS])
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(DataError, match=message):
        JointData(TABLE, **options)
