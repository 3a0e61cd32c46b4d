"""New subjects' data, read once, compared with the fitted cohort, and encoded at any landmark."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.common.arguments import validate_choice
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.columns import convert_to_numbers
from pyrojlcm.data.declared_values import mask_missing_values
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.data.plausibility import require_plausible_values
from pyrojlcm.data.rows import format_subjects
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.prediction.landmarks import censor_at_landmark
from pyrojlcm.prediction.time_scale import (
    TimeScale,
    require_plausible_exit_times,
    require_plausible_used_visits,
    require_plausible_visit_times,
)


class NewData:
    """A table of new subjects, validated against one fit.

    Attributes
    ----------
    excluded_count : int
        The number of subjects that the last ``encode`` left out for missing values.
    """

    def __init__(self, record: Record, newdata: Any, allow_implausible: bool = False) -> None:
        self._record, self._encoder, self._scale = record, record.model.encoder, TimeScale.from_record(record)
        is_fitted = newdata is not None and newdata is record.data
        self._allow_implausible = validate_choice("allow_implausible", allow_implausible, (False, True)) or is_fitted
        self._table = self._encoder.read_table(newdata)
        self.excluded_count = self._excluded_before = count_excluded(newdata) if isinstance(newdata, JointData) else 0
        time = self._encoder.time
        has_times = self._encoder.time_range and list(self._table.columns).count(time) == 1
        if self._scale and has_times and not self._allow_implausible:
            codes = self._encoder.model_columns.specification.missing_values
            times = convert_to_numbers(mask_missing_values(self._table[time].to_frame(), codes, ())[time])
            require_plausible_visit_times(self._scale, self._table[self._encoder.subject], times)

    def encode(self, *, outcome: bool, markers: bool = True, landmark: float | None = None) -> Cohort:
        """Return ``Encoder.encode``'s cohort, after checking the values that it holds."""
        model = self._encoder.model_columns
        data = self._encoder.clean_table(self._table, outcome=outcome, markers=markers, landmark=landmark)
        if self._scale:
            rows = data.rows
            require_plausible_used_visits(self._scale, rows.ids, rows.subject, rows.time, self._allow_implausible)
        require_plausible_values(model, data, self._allow_implausible)
        if self._scale and data.follow_up and model.specification.outcome and not self._allow_implausible:
            label = model.specification.outcome.time.label
            require_plausible_exit_times(self._scale, label, data.follow_up[1], data.rows.time)
        self.excluded_count = self._excluded_before + _sum_subjects(data.exclusions.count_by_reason())
        return self._encoder.build_cohort(data, outcome)

    def encode_history(self, landmark: float | None) -> Cohort:
        """Encode the visits up to a landmark, with every subject event-free at it. The outcome is never read."""
        cohort = self.encode(outcome=False, landmark=landmark)
        if landmark is None or self._record.model.survival is None:
            return cohort
        return censor_at_landmark(cohort, max(landmark, 0.0))


def count_excluded(data: JointData) -> int:
    """Return the number of subjects that ``data`` left out for missing values."""
    return _sum_subjects(data.description["excluded"])


def _sum_subjects(counts_by_reason: dict[str, dict[str, int]]) -> int:
    return sum(counts["subjects"] for counts in counts_by_reason.values())


def require_finite_predictions(predictions: Tensor, cohort: Cohort) -> None:
    """Reject (..., subject) predictions that overflowed."""
    is_finite = torch.isfinite(predictions).reshape(-1, len(cohort)).all(0).numpy()
    if not is_finite.all():
        raise DataError(
            f"The prediction overflows for {format_subjects(cohort.ids[np.flatnonzero(~is_finite)])}. Check their "
            "markers, covariates and visit times for values far outside the fitted range."
        )
