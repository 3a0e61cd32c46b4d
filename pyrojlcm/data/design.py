"""Design matrices: the products of a formula's evaluated factors, with formulaic's contrasts and column names."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from pyrojlcm.common.limits import MAX_TERMS, require_at_most
from pyrojlcm.common.messages import format_values
from pyrojlcm.data.columns import Column, is_categorical, list_used_levels, recode_levels
from pyrojlcm.data.contrasts import build_contrast_columns, choose_codings
from pyrojlcm.data.expressions import INFINITE_DATE
from pyrojlcm.data.formulas import Term
from pyrojlcm.data.visit_schedule import learn_schedule, validate_schedule
from pyrojlcm.errors import DataError

type SubjectFormatter = Callable[[np.ndarray], str]  # from a (row,) mask to the count and ids of its subjects


class _FactorColumn(NamedTuple):
    name: str
    factor: str
    basis_index: int = 0
    contrast: np.ndarray | None = None  # (level,) for a categorical factor


class Design:
    """A formula's terms, with the levels, knots and centres learned for them.

    Attributes
    ----------
    state : dict
        The result of ``learn_design_state``, as JSON: ``transforms`` by call, ``levels`` or ``bases`` (column names)
        by factor, and a ``schedule`` of the columns that time determines.
    names : tuple of str
        One per column.
    column_terms : tuple of Term
        The term that each column belongs to.
    """

    def __init__(self, terms: Sequence[Term], state: dict) -> None:
        self.state = state
        if "schedule" in state:
            validate_schedule(state["schedule"])
        self.factors = {factor.label: factor for term in terms for factor in term.factors}
        self._products: list[tuple[_FactorColumn, ...]] = []  # one per column
        self.column_terms: tuple[Term, ...] = ()
        codings = choose_codings([[factor.label for factor in term.factors] for term in terms], state["levels"])
        for term, term_codings in zip(terms, codings, strict=True):
            for coding in term_codings:
                # Reversed, so that the first factor varies fastest.
                factor_columns = [self._list_factor_columns(*item) for item in reversed(coding.items())]
                column_count = math.prod(map(len, factor_columns))
                require_at_most(len(self._products) + column_count, MAX_TERMS, "terms in a formula")
                self._products += product(*factor_columns)
                self.column_terms += (term,) * column_count
        self.names = tuple(
            ":".join(column.name for column in reversed(columns)) or "Intercept" for columns in self._products
        )

    def build_matrix(
        self,
        table: Mapping[str, Column],
        row_count: int,
        format_subjects: SubjectFormatter,
        indices: Sequence[int] | None = None,
    ) -> np.ndarray:
        """Return the (row, column) float64 matrix, or only its columns at ``indices``."""
        indices = range(len(self.names)) if indices is None else indices
        matrix = np.empty((row_count, len(indices)))
        if not row_count:
            return matrix
        used_factors = dict.fromkeys(column.factor for index in indices for column in self._products[index])
        evaluated = {name: self._evaluate_factor(name, table, format_subjects) for name in used_factors}
        for output, index in zip(matrix.T, indices, strict=True):
            columns = self._products[index]
            operands = [_get_column_values(column, evaluated[column.factor]) for column in columns]
            with np.errstate(all="ignore"):
                output[:] = reduce(np.multiply, operands) if operands else 1.0
            if has_dates := any(self.factors[column.factor].date_columns for column in columns):
                output[np.abs(output) > math.sqrt(INFINITE_DATE)] = np.inf
            if has_dates or len(columns) > 1:
                require_finite(output, self.names[index], format_subjects)
        return matrix

    def list_time_levels(self) -> list[float] | None:
        """Return the levels of the time column, if a factor is ``C(time)``."""
        for name, levels in self.state["levels"].items():
            if self.factors[name].time in self.factors[name].categorical_columns:
                return sorted(map(float, levels))
        return None

    def _evaluate_factor(
        self, name: str, table: Mapping[str, Column], format_subjects: SubjectFormatter
    ) -> list[np.ndarray]:
        """Return the (row,) columns of a numeric factor, or a categorical factor's codes as its only column."""
        value = self.factors[name].evaluate(table, self.state["transforms"])
        if is_categorical(value):
            return [recode_levels(value, self.state["levels"][name], name).codes]
        columns = list(value.values()) if isinstance(value, dict) else [value]
        for column in columns:
            require_finite(column, name, format_subjects)
        return columns

    def _list_factor_columns(self, factor: str, is_reduced: bool) -> list[_FactorColumn]:
        if factor in self.state["levels"]:
            levels = self.state["levels"][factor]
            require_at_most(len(levels), MAX_TERMS, f"levels in {factor!r}")
            contrasts = build_contrast_columns(factor, levels, is_reduced)
            return [_FactorColumn(name, factor, contrast=contrast) for name, contrast in contrasts.items()]
        if factor in self.state["bases"]:
            fields = self.state["bases"][factor]
            return [_FactorColumn(f"{factor}[{field}]", factor, index) for index, field in enumerate(fields)]
        return [_FactorColumn(factor, factor)]


def _get_column_values(column: _FactorColumn, factor_values: list[np.ndarray]) -> np.ndarray:
    values = factor_values[column.basis_index]
    return values if column.contrast is None else np.append(column.contrast, 0.0).take(values)  # code -1 is missing


def learn_design_state(terms: Sequence[Term], table: Mapping[str, Column], format_subjects: SubjectFormatter) -> dict:
    """Return the ``state`` of a ``Design``: the levels, knots and centres of the rows of ``table``."""
    state: dict = {"transforms": {}, "levels": {}, "bases": {}}
    for name, factor in {factor.label: factor for term in terms for factor in term.factors}.items():
        value = factor.evaluate(table, state["transforms"])
        if isinstance(value, dict):
            state["bases"][name] = list(value)
        elif is_categorical(value):
            levels = state["levels"][name] = list_used_levels(value)
            require_at_most(len(levels), MAX_TERMS, f"levels in {name!r}", "Group them, or use the column as a number.")
            if len(levels) < 2:
                raise DataError(f"The term {name!r} is constant: its only level is {format_values(levels)}. Remove it.")
        else:
            require_finite(value, name, format_subjects)
    time = next((factor.time for term in terms for factor in term.factors), None)
    names = dict.fromkeys(name for term in terms for name in term.columns)
    if time is not None and (schedule := learn_schedule(table, time, names)):
        state["schedule"] = schedule
    return state


def require_finite(values: np.ndarray, name: str, format_subjects: SubjectFormatter) -> None:
    """Reject infinite and NaN ``values``, and name their subjects."""
    if not np.isfinite(values).all():
        raise DataError(
            f"{name!r} is infinite or undefined for {format_subjects(~np.isfinite(values))}, as the log of 0 or of a "
            "negative number is. Correct those values, or change the term."
        )


def require_full_rank(matrix: np.ndarray, names: Sequence[str], location: str, intercept: bool = False) -> None:
    """Reject constant or collinear columns by name. ``intercept`` means that the model adds an intercept."""
    indices = [index for index, name in enumerate(names) if name != "Intercept"]
    if not indices:
        return
    intercept |= len(indices) < len(names)
    columns, names = matrix.T[indices], [names[index] for index in indices]
    max_magnitude = np.abs(columns).max(axis=1, keepdims=True)
    columns /= np.where(max_magnitude > 0, max_magnitude, 1)
    if intercept:
        columns -= columns.mean(axis=1, keepdims=True)
    gram = columns @ columns.T
    norms = np.sqrt(gram.diagonal())
    if (is_constant := norms <= 1e-13 * math.sqrt(len(matrix))).any():
        raise DataError(
            f"Constant in {location}: {format_values(np.array(names)[is_constant])}. Remove from the formula."
        )
    # A Gram matrix squares the condition number, so it can only accept well-conditioned designs.
    if np.linalg.eigvalsh(gram / np.outer(norms, norms))[0] > 1e-8:
        return
    _, singular_values, right_singular_vectors = np.linalg.svd(np.linalg.qr(columns.T / norms, mode="r"))
    if len(singular_values) < len(names) or singular_values[-1] < 1e-8:
        collinear_names = np.array(names)[np.abs(right_singular_vectors[-1]) > 1e-4]
        raise DataError(
            f"Collinear in {location}: {format_values(collinear_names, 10)}. One is a linear combination of the "
            "others: remove it."
        )
