"""The outcomes of the subjects at risk at a landmark, and their inverse-probability-of-censoring weights."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pyrojlcm.data.ties import is_after, merge_ties, snap_to
from pyrojlcm.errors import DataError
from pyrojlcm.events.product_limit import estimate_kaplan_meier


@dataclass(frozen=True)
class FollowUp:
    """The subjects at risk, sorted once so that scoring a resample takes linear time.

    They are sorted by time, and events precede censoring at a tied time.

    Attributes
    ----------
    indices : ndarray, (at risk,)
        Each subject's index in the caller's arrays.
    status : ndarray, (at risk,)
        0 if censored, otherwise the cause.
    exit_counts : ndarray, (horizons,)
        The number of subjects who exit by the end of each window. It excludes those censored exactly at the end, who
        are known to be event-free throughout the window.
    subject_count : int
        The length of the caller's arrays.
    """

    indices: np.ndarray
    status: np.ndarray
    exit_counts: np.ndarray
    subject_count: int

    @classmethod
    def from_outcomes(
        cls, time: ArrayLike, status: ArrayLike, horizons: ArrayLike, landmark: float, entry: ArrayLike | None
    ) -> FollowUp:
        """Validate the outcomes, and keep the subjects with entry <= landmark < time."""
        time = _validate_column("time", time, np.size(time))
        status = _validate_column("status", status, len(time))
        if (is_invalid := (status < 0) | (status != np.round(status))).any():
            raise DataError(
                f"`status` must be 0 for censoring and 1, 2, ... for the causes, got {status[is_invalid][0]:g}."
            )
        horizons = np.atleast_1d(np.asarray(horizons, dtype=np.float64))
        if horizons.ndim != 1 or horizons.size == 0 or not np.all(np.diff(horizons, prepend=0) > 0):
            raise DataError(
                f"`horizon` is a duration after the landmark, and must be positive and increasing, got {horizons}."
            )
        at_risk, end_times = is_after(time, landmark), landmark + horizons
        time = snap_to(merge_ties(time), end_times)
        if entry is not None:
            at_risk &= ~is_after(_validate_column("entry", entry, len(time)), landmark)
        if not at_risk.any():
            raise build_empty_risk_set_error(landmark)
        indices = np.flatnonzero(at_risk)
        indices = indices[np.lexsort((status[indices] == 0, time[indices]))]
        sorted_time, status = time[indices], status[indices]
        event_counts = np.searchsorted(sorted_time[status > 0], end_times, side="right")
        censored_counts = np.searchsorted(sorted_time[status == 0], end_times, side="left")
        return cls(indices, status, event_counts + censored_counts, len(time))

    @property
    def has_exited(self) -> np.ndarray:
        """Whether each subject exits by the end of each window, (at risk, horizons)."""
        return np.arange(len(self.indices))[:, None] < self.exit_counts

    def take(self, ranks: np.ndarray) -> FollowUp:
        """Keep the subjects at these increasing ``ranks`` in the sort order."""
        exit_counts = np.searchsorted(ranks, self.exit_counts)
        return FollowUp(self.indices[ranks], self.status[ranks], exit_counts, self.subject_count)

    def find_cases(self, cause: int) -> np.ndarray:
        """Return whether each subject has had `cause` by the end of each window, (at risk, horizons)."""
        if not isinstance(cause, int | np.integer) or cause < 1:
            raise DataError(f"`cause` must be a value of `status` other than 0, such as 1, got {cause!r}.")
        return self.has_exited & (self.status == cause)[:, None]

    def select_risks(self, risk: ArrayLike, *, require_probabilities: bool = True) -> np.ndarray:
        """Validate the predictions, and return those of the subjects at risk, (at risk, horizons)."""
        risks = np.asarray(risk, dtype=np.float64)
        risks = risks[:, None] if risks.ndim == 1 else risks
        if risks.shape != (self.subject_count, len(self.exit_counts)):
            raise DataError(
                f"`risk` needs a row for each of {self.subject_count} subjects and a column for each of "
                f"{len(self.exit_counts)} horizons, but has shape {np.shape(risk)}."
            )
        risks = risks[self.indices]
        if missing_count := np.isnan(risks).any(axis=1).sum():
            raise DataError(f"`risk` is missing for {missing_count} subjects at risk. Predict it, or exclude them.")
        # A sum of probabilities may exceed 1 by rounding error.
        if require_probabilities and np.any(np.abs(risks - 0.5) > 0.5 + 1e-9):
            raise DataError(
                f"`risk` must be a probability, between 0 and 1, got values from {risks.min():g} to {risks.max():g}. "
                "Only the AUC accepts any score."
            )
        return risks

    def compute_censoring_weights(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights in a resample that contains each subject `counts` (at risk,) times.

        Returns
        -------
        event_weights : ndarray, (at risk,)
            count / G(T-) for a subject with an event of any cause, else 0. G is the Kaplan-Meier curve of censoring.
        survivor_weights : ndarray, (horizons,)
            1 / G just before the end of each window; NaN where G is 0.
        """
        censored_counts = counts * (self.status == 0)
        # Each subject is a step, so an event leaves the risk set before a censoring at the same time.
        censoring_survival = estimate_kaplan_meier(censored_counts, counts)[0]
        event_weights = (counts - censored_counts) / np.maximum(censoring_survival[:-1], np.finfo(float).tiny)
        end_survival = censoring_survival[self.exit_counts]
        return event_weights, 1 / np.where(end_survival > 0, end_survival, np.nan)

    def compute_window_weights(self, counts: np.ndarray) -> np.ndarray:
        """Return each subject's weight in the only window, (at risk,)."""
        self.require_single_horizon()
        event_weights, survivor_weights = self.compute_censoring_weights(counts)
        [exit_count] = self.exit_counts
        return np.concatenate([event_weights[:exit_count], counts[exit_count:] * survivor_weights])

    def require_single_horizon(self) -> None:
        if (horizon_count := len(self.exit_counts)) != 1:
            raise DataError(f"This metric takes one horizon at a time, got {horizon_count}. Call it once for each.")


def build_empty_risk_set_error(landmark: float) -> DataError:
    return DataError(f"No subject is at risk at landmark={landmark:g}. Choose a landmark between entry and exit.")


def _validate_column(name: str, values: ArrayLike, subject_count: int) -> np.ndarray:
    column = np.asarray(values, dtype=np.float64)
    if column.shape != (subject_count,):
        raise DataError(f"`{name}` needs one value for each of {subject_count} subjects, but has shape {column.shape}.")
    if missing_count := np.sum(~np.isfinite(column)):
        raise DataError(f"`{name}` is missing or infinite for {missing_count} subjects. Exclude them.")
    return column
