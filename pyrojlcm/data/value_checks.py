"""Apply the checks of values to the columns of a table that is to be fitted, according to their roles."""

from functools import partial

import numpy as np
import pandas as pd

from pyrojlcm.data.columns import is_categorical, list_used_levels
from pyrojlcm.data.extreme_values import require_no_extreme_values, require_no_transformed_outliers
from pyrojlcm.data.rows import Rows
from pyrojlcm.data.specification import Specification, SurvCall
from pyrojlcm.data.spelling import (
    are_case_sensitive_codes,
    is_genotype,
    require_matching_literals,
    require_one_spelling,
)
from pyrojlcm.data.status_codes import require_valid_status_values


def require_plausible_columns(rows: Rows, table: pd.DataFrame, specification: Specification) -> None:
    """Reject misspelled levels, missing-value codes and gross outliers in the covariates, markers and visit times."""
    categorical_columns = specification.categorical_columns
    for name, column in rows.columns.items():
        is_time = name == specification.time
        if is_categorical(column):
            is_declared = name in categorical_columns or isinstance(table[name].dtype, pd.CategoricalDtype)
            require_one_spelling(rows, name, partial(are_case_sensitive_codes, is_declared=is_declared))
        elif name not in specification.allow_extreme and (is_time or name not in categorical_columns):
            # A very late date, such as 999, is a valid way to say that the change never happens.
            require_no_extreme_values(rows, name, is_time, allow_high=name in specification.date_columns)
    for factor in (factor for term in specification.terms for factor in term.factors):
        for name, literal in factor.list_compared_strings():
            if is_categorical(column := rows.columns[name]) and not is_genotype(literal):
                require_matching_literals(name, list_used_levels(column), {literal}, factor.label)
    for response in (marker.response for marker in specification.markers):
        name = response.columns[0]
        is_transformed = len(response.columns) == 1 and not response.is_column
        if is_transformed and name not in specification.allow_extreme and not is_categorical(rows.columns[name]):
            require_no_transformed_outliers(rows, name, np.asarray(response.evaluate(rows.columns)))


def require_plausible_outcome(rows: Rows, outcome: SurvCall, specification: Specification) -> None:
    """Reject misspelled status values, and missing-value codes and gross outliers in the columns of ``Surv()``."""
    require_valid_status_values(rows, outcome, specification)
    for name in dict.fromkeys(outcome.time.columns + (outcome.entry.columns if outcome.entry else ())):
        if name not in specification.allow_extreme and not is_categorical(rows.columns[name]):
            require_no_extreme_values(rows, name, is_time=True)
