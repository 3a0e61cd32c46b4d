"""Encode new data exactly as the data that a model was fitted to."""

import copy
import json
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.common.messages import format_suggestion, format_values
from pyrojlcm.data.assembly import assemble_cohort
from pyrojlcm.data.change_dates import hide_future_dates
from pyrojlcm.data.cleaning import CleanData, build_covariate_data, clean_data, read_covariate
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.covariate_lookup import build_rows_at
from pyrojlcm.data.model_columns import ModelColumns
from pyrojlcm.data.specification import Specification
from pyrojlcm.data.summaries import QUANTILES, ColumnSummary
from pyrojlcm.data.tables import RowSource, load_table, require_columns
from pyrojlcm.data.terms import Terms
from pyrojlcm.errors import DataError


class Encoder:
    """The state learned from the fitted data: levels, knots, centres and aggregates, with no rows and no ids.

    Attributes
    ----------
    terms : Terms
    subject, time : str
        Column names.
    membership_columns : tuple of str
        The columns that the gate reads.
    """

    def __init__(self, model: ModelColumns) -> None:
        self._model, self._specification = model, model.specification
        self.terms: Terms = model.terms
        self.subject, self.time = model.specification.subject, model.specification.time
        self.membership_columns = model.specification.membership_columns

    @property
    def model_columns(self) -> ModelColumns:
        """The formulas' designs, for the rest of the data layer."""
        return self._model

    @property
    def arguments(self) -> dict[str, Any]:
        """``JointData``'s keyword arguments, as JSON."""
        arguments = copy.deepcopy(self._specification.arguments)
        if arguments["causes"]:  # in the order that was fitted, which a saved JSON object may have lost
            arguments["causes"] = dict(self._model.coding.causes)
        return arguments

    @property
    def time_range(self) -> tuple[float, float] | None:
        """The first and last visit times that were fitted, rounded inwards; None without visits."""
        quantiles = self._model.summaries[self.time].quantiles if self._specification.has_visits else None
        return (quantiles[0], quantiles[-1]) if quantiles else None

    def to_json(self) -> dict[str, Any]:
        """Return the arguments and the state as plain dictionaries, lists, text and finite numbers."""
        return {"arguments": self.arguments, "state": copy.deepcopy(self._model.state)}

    @classmethod
    def from_json(cls, saved: Any) -> Encoder:
        """Rebuild an encoder from the result of ``to_json``. The formulas are validated, and never run as code."""
        try:
            saved = json.loads(json.dumps(saved, allow_nan=False))
            encoder = cls(ModelColumns(Specification(**saved["arguments"]), copy.deepcopy(saved["state"])))
            encoder._validate_state()
            if encoder._model.state != saved["state"]:
                raise ValueError("a learned transform is missing")
        except DataError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            raise DataError(
                f"The saved description of the data is damaged ({error!r}). Save the model again."
            ) from error
        return encoder

    def encode(self, newdata: Any, *, outcome: bool, markers: bool = True, landmark: float | None = None) -> Cohort:
        """Encode new subjects.

        Parameters
        ----------
        newdata : DataFrame, path, (visits, subjects) pair or JointData
        outcome : bool
            Whether to read the event and the known class. If not, their columns need not exist.
        markers : bool
            Whether to read the markers and the covariates of their formulas. An empty column means not measured.
        landmark : float, optional
            Later rows are dropped before anything is checked or filled. A subject with no earlier row keeps its
            baseline covariates.
        """
        table = self.read_table(newdata)
        return self.build_cohort(self.clean_table(table, outcome=outcome, markers=markers, landmark=landmark), outcome)

    def read_table(self, newdata: Any) -> pd.DataFrame:
        """Return new data, in any form that ``encode`` takes, as one table."""
        if isinstance(newdata, RowSource):
            newdata = newdata.all_rows
        visits, subjects = newdata if isinstance(newdata, tuple | list) and len(newdata) == 2 else (newdata, None)
        return load_table(visits, subjects, self._specification, self._model.state)

    def clean_table(self, table: pd.DataFrame, *, outcome: bool, markers: bool, landmark: float | None) -> CleanData:
        """Clean the result of ``read_table``. The arguments are those of ``encode``."""
        if landmark is not None and np.isnan(landmark):
            raise DataError("The landmark is missing. Pass a time, or None to use every visit.")
        if markers:
            responses = list(self._specification.responses)
            hint = " If the marker was not measured, add it as an empty column."
            require_columns(table, responses, "a marker, on the left of longitudinal=", hint)
            if self.time not in table.columns and table[responses].isna().all(axis=None):
                table = table.drop(columns=responses)  # visit times are needed only beside a measurement
        summaries = self._model.summaries
        data = clean_data(table, self._specification, summaries, outcome=outcome, markers=markers, landmark=landmark)
        if landmark is not None:
            dates, observed = self._specification.date_columns, self._model.observed_dates
            hide_future_dates(dates, observed, data.rows, data.baseline, landmark)
        return data

    def build_cohort(self, data: CleanData, outcome: bool) -> Cohort:
        """Return the cohort for the result of ``clean_table``, and warn of any exclusions."""
        cohort = assemble_cohort(self._model, data, outcome)
        data.exclusions.emit_warning("Fill in the values to keep them.")
        return cohort

    def build_marker_design(self, cohort: Cohort, marker: int, subject: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """Return a marker's (row, fixed term) and (row, random term) designs at (row,) subject indices and times.

        A covariate that changes is derived if it is exactly linear in time. Any other must have been recorded at
        that time, or a DataError is raised.
        """
        names = self._specification.markers[marker].covariates
        rows = build_rows_at(cohort, names, subject, time, self._model, carry_forward=False)
        fixed, random = (
            design.build_matrix(rows.columns, len(rows), rows.format_subjects) for design in self._model.markers[marker]
        )
        return torch.from_numpy(fixed).to(time.device), torch.from_numpy(random).to(time.device)

    def build_membership_design(self, cohort: Cohort, subject: Tensor, time: Tensor) -> Tensor:
        """Return the gate's (row, input) design at (row,) subject indices and times, carrying covariates forward."""
        rows = build_rows_at(cohort, self.membership_columns, subject, time, self._model, carry_forward=True)
        return torch.from_numpy(self._model.build_membership_design(rows.columns, len(rows), rows.format_subjects)).to(
            time.device
        )

    def build_reference_row(self, **overrides: Any) -> pd.DataFrame:
        """Return one typical subject: each covariate's mean or most frequent level, unless it is in ``overrides``.

        The visit time is omitted, with the columns that it determines. So is a marker's covariate that changes
        nonlinearly in time: only an override may fix it at one value.
        """
        for name in overrides:
            self._get_summary(name)
        typical = {
            name: summary.typical
            for name, summary in self._model.summaries.items()
            if summary.intercept is None
            and not (self._changes_nonlinearly(name) and name in self._specification.marker_covariates)
        }
        return pd.DataFrame([typical | overrides])

    def build_covariate_cohort(self, covariates: pd.DataFrame) -> Cohort:
        """Return one subject, without visits or outcome, for each row of ``covariates``; other columns are typical.

        A changing covariate that is given here keeps that value at all times, unless it is linear in time.
        """
        for name in covariates.columns.drop(self.subject, errors="ignore"):
            self._get_summary(name)
        subject_count, table = len(covariates), {}
        for name, summary in self._model.summaries.items():
            table[name] = (
                read_covariate(covariates[name], summary)
                if name in covariates
                else summary.repeat_typical(subject_count)
            )
            may_be_empty = name in self._specification.profile or name in self._specification.date_columns
            if pd.isna(table[name]).any() and not may_be_empty:
                raise DataError(f"The covariate values lack {name!r} in some rows. Fill it in, or omit the column.")
        cohort = assemble_cohort(
            self._model, build_covariate_data(table, subject_count, self._specification), outcome=False
        )
        return replace(
            cohort,
            constant_columns=tuple(name for name in table if name in covariates and self._changes_nonlinearly(name)),
        )

    def get_column_summary(self, name: str) -> dict[str, Any]:
        """Return the aggregates of covariate ``name``.

        Returns
        -------
        dict
            ``typical``; ``changes`` (within a subject); ``levels`` (text for a categorical column, numbers for a
            two-valued one or one inside ``C()``, else None); and for a numeric column ``min`` and ``max``,
            rounded inwards.
        """
        summary = self._get_summary(name)
        levels = summary.levels or summary.values
        result = {"typical": summary.typical, "changes": summary.changes, "levels": levels and list(levels)}
        if summary.quantiles:
            result |= {"min": summary.quantiles[0], "max": summary.quantiles[-1]}
        return result

    def _get_summary(self, name: str) -> ColumnSummary:
        summaries = self._model.summaries
        if name not in summaries:
            hint = format_suggestion(str(name), summaries)
            raise DataError(
                f"{name!r} is not a covariate of the model.{hint} They are: {format_values(summaries, 20)}."
            )
        return summaries[name]

    def _changes_nonlinearly(self, name: str) -> bool:
        return self._model.summaries[name].changes and self._model.summaries[name].slope is None

    def _validate_state(self) -> None:
        """Use every entry of the saved state once, so that a corrupt one fails at loading."""
        for quantiles in self._model.state["marker_quantiles"].values():
            if len(quantiles) != len(QUANTILES) or not all(isinstance(value, float | int) for value in quantiles):
                raise ValueError("a marker's quantiles are not valid")
        typical = {name: self._get_summary(name).typical for name in self._specification.list_covariates()}
        cohort = self.build_covariate_cohort(pd.DataFrame([typical]))
        for marker in range(len(self.terms.markers)):
            start_time = torch.tensor(self._model.list_marker_times(marker) or self.time_range, dtype=torch.float64)[:1]
            self.build_marker_design(cohort, marker, torch.zeros(1, dtype=torch.int64), start_time)
