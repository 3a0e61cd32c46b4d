"""Read variables with one value per fitted subject, cleaned as the fitted covariates are."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from pyrojlcm.common.messages import format_values
from pyrojlcm.common.warning_relay import emit_warning
from pyrojlcm.data.columns import convert_to_covariate, is_categorical
from pyrojlcm.data.declared_values import mask_missing_values, parse_allow_extreme, parse_missing_values
from pyrojlcm.data.formulas import Term
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.data.rows import Rows, format_subjects
from pyrojlcm.data.specification import Specification, list_term_columns
from pyrojlcm.data.tables import load_table, require_columns
from pyrojlcm.data.value_checks import require_plausible_columns
from pyrojlcm.errors import DataError, DataWarning

MAX_LEVELS = 20


class SubjectVariables:
    """The fitted table's columns, joined to those of ``subjects``. Results are in the order of the cohort."""

    def __init__(self, data: JointData, subjects: Any, missing_values: Any, allow_extreme: Any) -> None:
        self.ids, self.specification = data.cohort.ids, data.encoder.model_columns.specification
        table = load_table(data.all_rows, subjects, self.specification, data.encoder.model_columns.state)
        codes, allowed_columns = parse_missing_values(missing_values), parse_allow_extreme(allow_extreme)
        require_columns(table, [*codes, *allowed_columns], "named in missing_values or allow_extreme")
        for declared_codes in self.specification.missing_values, codes:
            table = mask_missing_values(table, declared_codes, self.specification.categorical_columns)
        self._accepted_columns = {*self.specification.measured_columns, *allowed_columns}
        # The join keeps the fitted rows first and in order, but may change the type of the ids.
        subject_indices = self.ids.get_indexer(data.all_rows[self.specification.subject])
        self._table = table.iloc[np.flatnonzero(subject_indices >= 0)]
        self._subject_indices = subject_indices[subject_indices >= 0]

    def read_column(self, name: str) -> pd.Series:
        """Return one column as floats or as at most ``MAX_LEVELS`` categories."""
        return self._require_plausible_values(self._read_unchecked_column(name))

    def _read_unchecked_column(self, name: str) -> pd.Series:
        values = self._reduce_column(name, name in self.specification.categorical_columns)
        if not is_categorical(values.array):
            return values
        values = values.cat.remove_unused_categories()
        if len(levels := values.cat.categories) > MAX_LEVELS:
            raise DataError(f"Column {name!r} has over {MAX_LEVELS} categories ({format_values(levels)}). Group them.")
        return values

    def read_usable_columns(self) -> list[pd.Series]:
        """Return every numeric or categorical column with one value per subject, and warn of implausible values."""
        columns = []
        for name in self._table.columns.unique().drop(self.specification.subject):
            with suppress(DataError):
                columns.append(self._read_unchecked_column(name))
        for column in columns:
            try:
                self._require_plausible_values(column)
            except DataError as error:
                emit_warning(str(error), DataWarning)
        if not columns:
            raise DataError("There is no column to use, other than the ids. Name one with one value per subject.")
        return columns

    def parse_formula(self, formula: str) -> tuple[Term, ...]:
        """Return the terms of a one-sided formula, without the intercept."""
        return Specification(**self.specification.arguments | self._get_formula_roles(formula)).membership

    def read_term_columns(self, terms: Sequence[Term]) -> list[pd.Series]:
        """Return the columns that ``terms`` read."""
        declared = {name for term in terms for factor in term.factors for name in factor.categorical_columns}
        declared |= self.specification.categorical_columns
        return [
            self._require_plausible_values(self._reduce_column(name, name in declared))
            for name in list_term_columns(terms)
        ]

    def build_design(self, terms: Sequence[Term]) -> pd.DataFrame:
        """Return the design matrix without an intercept, indexed by the cohort indices of the complete subjects."""
        if not terms:
            return pd.DataFrame(index=range(len(self.ids)))
        table = pd.concat(self.read_term_columns(terms), axis=1)
        # JointData requires an outcome. This one is never read.
        table = table.assign(**{self.specification.subject: self.ids, "_exit": table.index + 1.0, "_status": 1})
        roles = self._get_formula_roles("~ " + " + ".join(term.label for term in terms))
        roles["allow_extreme"] = list(table)  # read_term_columns has checked them
        data = JointData(table, subject=self.specification.subject, **roles)
        indices = self.ids.get_indexer(data.cohort.ids)
        return pd.DataFrame(data.cohort.membership.numpy(), indices, list(data.encoder.terms.membership)).sort_index()

    @staticmethod
    def _get_formula_roles(formula: str) -> dict[str, Any]:
        unused = dict.fromkeys(["longitudinal", "mixture", "random", "causes", "profile", "known_class"])
        return unused | {"survival": "Surv(_exit, _status) ~ 1", "membership": formula}

    def _require_plausible_values(self, column: pd.Series) -> pd.Series:
        """Reject missing-value codes, gross outliers and misspelt levels, unless the fit or the user accepted them."""
        if column.name not in self._accepted_columns:
            indices = np.arange(len(column))
            values = column.array if is_categorical(column.array) else column.to_numpy()
            rows = Rows(self.ids, indices, np.full(len(column), np.nan), indices, {str(column.name): values})
            require_plausible_columns(rows, self._table, self.specification)
        return column

    def _reduce_column(self, name: str, declared_categorical: bool) -> pd.Series:
        require_columns(self._table, [name], "a variable to relate to the classes")
        groups = pd.Series(convert_to_covariate(self._table[name], declared_categorical)).groupby(self._subject_indices)
        if (is_varying := groups.nunique() > 1).any():
            varying_ids = self.ids[is_varying.index[is_varying]]
            raise DataError(
                f"Column {name!r} differs between the rows of {format_subjects(varying_ids)}. "
                "Pass one value per subject, in subjects=."
            )
        values = groups.first().reindex(range(len(self.ids))).rename(name)
        if values.isna().all() or values.isin([np.inf, -np.inf]).any():
            raise DataError(f"Column {name!r} is empty or infinite. Pass finite values, or omit it.")
        return values


def encode_levels(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return a complete column as (subject, level): itself if it is numeric, else an indicator of each category."""
    if not is_categorical(column.array):
        return column.to_numpy(np.float64)[:, None], pd.Index([None], dtype=object)
    indicators = pd.get_dummies(column.astype(str))
    return indicators.to_numpy(np.float64), indicators.columns.astype(object)
