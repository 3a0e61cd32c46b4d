"""Results of one fit that several plots share, each computed once."""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from pyrojlcm.data.specification import Specification
from pyrojlcm.diagnostics.predictive_checks import PredictiveChecks, ppc
from pyrojlcm.diagnostics.residuals import residuals
from pyrojlcm.diagnostics.score_test import find_untestable_reason, score_test
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.wald import ChiSquareTest
from pyrojlcm.prediction.classification import estimate_class_posterior, find_row_units
from pyrojlcm.reporting import style

MAX_SCATTER_SUBJECTS = 5000  # whose measurements appear in a scatter plot


class PlotContext:
    """A record, with the names and class probabilities that the plots use."""

    def __init__(self, record: Record) -> None:
        self.record, self.encoder = record, record.model.encoder
        self.classes = range(1, record.model.G + 1)
        self.markers = [marker.name for marker in self.encoder.terms.markers]
        self.causes = list(self.encoder.terms.causes)
        self.has_data = record.data is not None
        self.reports_predictive_checks = (
            self.has_data and record.draws is not None and bool(self.markers or self.causes)
        )
        self.has_switching = bool(record.model.options.switching)
        self.unit_label = "Visits" if self.has_switching else "Subjects"

    @property
    def event_time_label(self) -> str:
        """The user's name for the time scale of the events: the visit time column, or else the exit time column."""
        specification = Specification(**self.encoder.arguments)
        outcome = specification.outcome
        return outcome.time.label if outcome and not specification.has_visits else self.encoder.time

    def format_event_axis_label(self, start: float) -> str:
        """Return the time axis label of a curve that is conditional on being event-free at ``start``."""
        return self.event_time_label + f" (given event-free at {start:g})" * (start > 0)

    @property
    def class_legend(self) -> list[style.LegendEntry]:
        return style.build_class_legend(self.record.facts["classification"]["shares"])

    @cached_property
    def posterior(self) -> np.ndarray:
        """The fitted class probabilities (class, unit)."""
        self.record.require_data("This plot")
        return estimate_class_posterior(self.record, self.record.fitted).numpy()

    @cached_property
    def scatter_subsample(self) -> PlotContext:
        return self.subsample_subjects(MAX_SCATTER_SUBJECTS)

    def subsample_subjects(self, max_count: int) -> PlotContext:
        """Return the context of the same fit with a random subsample of at most ``max_count`` subjects."""
        data = self.record.require_data("This plot")
        if len(data) <= max_count:
            return self
        subsample = copy.copy(data)
        subsample.cohort = data.cohort.take(torch.from_numpy(style.subsample_indices(len(data), max_count)))
        return PlotContext(replace(self.record, data=subsample))

    @cached_property
    def residuals(self) -> pd.DataFrame:
        """The table of ``Fit.residuals``, in which each marker's rows are in the order of ``get_row_posterior``."""
        return residuals(self.record)

    def get_marker_residuals(self, name: str) -> tuple[pd.DataFrame, np.ndarray]:
        """Return a marker's rows of ``residuals``, and the mask (row,) of those in ``scatter_subsample``."""
        table = self.residuals[self.residuals["marker"] == name]
        return table, table["subject"].isin(
            self.scatter_subsample.record.require_data("This plot").cohort.ids
        ).to_numpy()

    @cached_property
    def predictive_checks(self) -> PredictiveChecks:
        return ppc(self.record)

    @cached_property
    def score_test(self) -> ChiSquareTest | None:
        """The score test, where it applies and the rows are present."""
        return score_test(self.record) if self.has_data and not find_untestable_reason(self.record) else None

    def get_row_posterior(self, marker_index: int) -> np.ndarray:
        """Return the class probabilities (class, row) at each of a marker's measurements."""
        return self.posterior[:, find_row_units(self.record.fitted, marker_index).numpy()]
