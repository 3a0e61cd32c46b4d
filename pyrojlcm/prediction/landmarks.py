"""Validation of landmarks and times, and risks conditional on being event-free at a landmark."""

import reprlib
from collections.abc import Sized
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.common.limits import require_at_most
from pyrojlcm.data.cohort import Cohort, Events
from pyrojlcm.data.ties import is_after
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.submodel.params import ModelParams, get_batch_size

MAX_TIMES = 10_000  # in one argument
MAX_LANDMARKS = 1_000
MAX_RESULT_ROWS = 50_000_000
MAX_DRAWN_PER_SUBJECT = 20_000_000  # held in memory together
MAX_DRAWN_VALUES = 10**11


def validate_times(name: str, value: ArrayLike, minimum: float = -np.inf) -> Tensor:
    """Return the distinct times in ``value``, a number or a sequence, in increasing order."""
    if pd.api.types.is_list_like(value) and isinstance(value, Sized):  # before a range is expanded
        limit = MAX_LANDMARKS if name == "landmark" else MAX_TIMES
        require_at_most(len(value), limit, f"values in {name}", "Use a coarser grid.")
    bound_text = f" of at least {minimum:g}" if np.isfinite(minimum) else ""
    error = DataError(
        f"{name}={reprlib.repr(value)} is not valid. Pass a finite number{bound_text}, or a list of them."
    )
    try:
        times = np.atleast_1d(np.asarray(value, dtype=np.float64))
    except TypeError, ValueError, OverflowError:
        raise error from None
    if times.ndim != 1 or not times.size or not np.isfinite(times).all() or is_after(minimum, times.min()):
        raise error
    return torch.from_numpy(np.unique(times.clip(min=minimum)))


def require_grid_size(subject_count: int, rows_per_subject: int, draw_count: int = 0) -> None:
    """Reject a prediction grid that is too large, before it is allocated.

    ``rows_per_subject`` is the product of the numbers of landmarks, times, and causes, markers or classes.
    """
    hint = "Use fewer subjects, landmarks, times or draws in one call."
    row_count = subject_count * rows_per_subject
    require_at_most(row_count, MAX_RESULT_ROWS, "predictions (subjects x landmarks x times)", hint)
    require_at_most(rows_per_subject * draw_count, MAX_DRAWN_PER_SUBJECT, "values per subject (times x draws)", hint)
    require_at_most(row_count * draw_count, MAX_DRAWN_VALUES, "drawn values (predictions x draws)", hint)


def validate_time(name: str, value: ArrayLike, minimum: float = -np.inf) -> float:
    times = validate_times(name, value, minimum)
    if len(times) > 1:
        raise DataError(f"{name} takes one time here, got {len(times)}. Make one call for each.")
    return times.item()


def require_causes(record: Record, purpose: str) -> tuple[str, ...]:
    """Return the names of the causes, or raise a ``DataError`` that names ``purpose``."""
    if record.model.survival is None:
        raise DataError(f"{purpose} needs a model of the event. Pass a survival formula to JointData.")
    return record.model.survival.causes


def censor_at_landmark(cohort: Cohort, landmark: float) -> Cohort:
    """Return ``cohort`` with every subject entering at 0 and censored at ``landmark``."""
    zeros = torch.zeros(len(cohort), dtype=torch.float64)
    return replace(cohort, events=Events(zeros, zeros + landmark, zeros.long()))


def compute_risks(likelihood: Likelihood, params: ModelParams, landmark: float, times: Tensor) -> Tensor:
    """Return the risk in (landmark, time] as (batch, cause, time, subject), for increasing ``times`` >= landmark."""
    later_times = times[times > landmark]
    if len(later_times) == len(times):
        return likelihood.compute_incidence(params, landmark, times)
    cause_count, batch_size = len(likelihood.model.encoder.terms.causes), get_batch_size(params)
    zeros = times.new_zeros(batch_size, cause_count, len(times) - len(later_times), len(likelihood.cohort))
    return (
        torch.cat([zeros, likelihood.compute_incidence(params, landmark, later_times)], 2)
        if len(later_times)
        else zeros
    )


def get_follow_up_range(record: Record) -> list[float]:
    """Return the first entry and the last exit of the fitted data, rounded outwards."""
    return record.facts["classification"]["follow_up"]
