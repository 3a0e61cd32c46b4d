"""A simulated cohort, with its true classes and parameters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyrojlcm.errors import DataError

if TYPE_CHECKING:
    from pyrojlcm.data.joint_data import JointData

type Parameter = tuple[str, str, int | None, float]


class Truth:
    """A cohort's true classes and parameters. Classes are numbered 1..G in the scenario's order, not by size.

    Attributes
    ----------
    classes : pandas.Series
        The class drawn for each subject; for each (subject, time) when classes switch.
    shares : pandas.DataFrame
        The gate's probabilities, with the same index and columns 1..G.
    censored : float
        The proportion of subjects who are censored.
    parameters : pandas.DataFrame
        Columns ``submodel``, ``term``, ``class`` (missing when common) and ``value``, named as in ``fit.estimates``.
    """

    def __init__(
        self,
        index: pd.Index,
        classes: np.ndarray,
        class_probs: np.ndarray,
        event: np.ndarray,
        parameters: Iterable[Parameter],
        compute_posterior: Callable[[], np.ndarray],
        compute_survival: Callable[[np.ndarray], np.ndarray] | None,
    ) -> None:
        self.classes = pd.Series(classes + 1, index=index, name="class")
        self.shares = _build_class_table(class_probs, index)
        self.censored = float(1 - event.mean())
        self.parameters = pd.DataFrame(list(parameters), columns=["submodel", "term", "class", "value"]).astype(
            {"class": "Int64", "value": "float64"}
        )
        self._compute_posterior = compute_posterior
        self._compute_survival = compute_survival

    @cached_property
    def class_probabilities(self) -> pd.DataFrame:
        """Posterior class probabilities given all the data and the true parameters."""
        return _build_class_table(self._compute_posterior(), self.classes.index)

    def survival(self, times: ArrayLike) -> pd.DataFrame:
        """Return each class's survival curve (index ``time``, columns 1..G).

        Where the hazard has covariates or random effects, the curve is the mean over the class's subjects.
        """
        if self._compute_survival is None:
            raise DataError("A class has no survival curve in a scenario with switching classes.")
        times = np.atleast_1d(np.asarray(times, dtype=np.float64))
        return _build_class_table(self._compute_survival(times), pd.Index(times, name="time"))


@dataclass(frozen=True, eq=False)
class Simulation:
    """A simulated cohort.

    Attributes
    ----------
    visits : pandas.DataFrame
        One row per visit; one per subject in a scenario without a marker.
    formulas : dict
        The arguments of `JointData` for the true model.
    options : dict
        The arguments of `fit` for the true model, ``G`` included.
    truth : Truth
        The classes and parameters that generated the cohort.
    """

    visits: pd.DataFrame = field(repr=False)
    formulas: dict[str, Any]
    options: dict[str, Any]
    truth: Truth = field(repr=False)

    @cached_property
    def data(self) -> JointData:
        """The visits with the true model's formulas, ready to fit."""
        from pyrojlcm.data.joint_data import JointData

        return JointData(self.visits, **self.formulas)


def build_id_index(n: int) -> pd.Index:
    return pd.RangeIndex(1, n + 1, name="id")


def build_visit_table(
    subject_index: np.ndarray, visit_columns: dict[str, np.ndarray], subject_columns: dict[str, np.ndarray]
) -> pd.DataFrame:
    """Join `visit_columns` (visits,) and `subject_columns` (subjects,) by the zero-based `subject_index` (visits,)."""
    return pd.DataFrame(
        {"id": subject_index + 1}
        | visit_columns
        | {name: column[subject_index] for name, column in subject_columns.items()}
    )


def list_class_parameters(
    submodel: str, terms: Iterable[str], values: ArrayLike, first_class: int = 1
) -> list[Parameter]:
    """Return a `Parameter` for each of `values`, (classes, terms) or (classes,), numbering from `first_class`."""
    value_matrix = np.asarray(values, dtype=np.float64)
    return [
        (submodel, term, class_number, value)
        for term, column in zip(terms, value_matrix.reshape(len(value_matrix), -1).T, strict=True)
        for class_number, value in enumerate(column, first_class)
    ]


def _build_class_table(values: np.ndarray, index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(values, index=index, columns=pd.RangeIndex(1, values.shape[1] + 1))
