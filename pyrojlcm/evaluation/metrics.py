"""The accuracy of risk predictions under censoring, as functions of arrays, so that any model can be scored.

Every metric uses the subjects with ``entry <= landmark < time`` over the window (landmark, landmark + horizon].
Cases have `cause` in the window, and weight 1 / G(T-). Controls are event-free at its end, with weight
1 / G((landmark + horizon)-), or have a competing event in it, and are then weighted like a case. G is the Kaplan-Meier
curve of censoring among the same subjects, in which an event precedes censoring at the same time. Censoring is
assumed to be independent of the event and of the predictions. Times that differ by rounding alone are tied.
"""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from pyrojlcm.common.arguments import get_tail_probabilities
from pyrojlcm.common.warning_relay import emit_warning
from pyrojlcm.errors import DataError, DataWarning
from pyrojlcm.evaluation.follow_up import FollowUp
from pyrojlcm.evaluation.scorers import (
    Scorer,
    build_auc_scorer,
    build_brier_scorer,
    build_incidence_scorer,
    build_integrated_brier_scorer,
    compute_bootstrap_limits,
)

type Metric = Literal["auc", "brier", "integrated_brier"]


class Interval(NamedTuple):
    """An estimate with its bootstrap interval."""

    estimate: float
    lower: float
    upper: float


def censoring_weights(
    time: ArrayLike, status: ArrayLike, *, horizon: float, landmark: float = 0.0, entry: ArrayLike | None = None
) -> np.ndarray:
    """Return each subject's weight, (subjects,): 0 if censored in the window or not at risk. Arguments as in `auc`.

    The weights sum to the number at risk, unless censoring ends all follow-up within the window.
    """
    follow_up = FollowUp.from_outcomes(time, status, horizon, landmark, entry)
    weights = np.zeros(follow_up.subject_count)
    weights[follow_up.indices] = follow_up.compute_window_weights(np.ones(len(follow_up.indices)))
    return weights


def auc(
    time: ArrayLike,
    status: ArrayLike,
    risk: ArrayLike,
    *,
    horizon: float,
    landmark: float = 0.0,
    entry: ArrayLike | None = None,
    cause: int = 1,
) -> float:
    """Return the time-dependent AUC: the probability that a case has a higher risk than a control; ties count half.

    Parameters
    ----------
    time : array_like, (subjects,)
        The time of the event or of censoring.
    status : array_like, (subjects,)
        0 for censoring, and 1, 2, ... for the causes.
    risk : array_like, (subjects,)
        The predicted risk of `cause` in the window, from the history up to the landmark. It may be missing for subjects
        who are not at risk. The AUC also takes any score that rises with the risk.
    horizon : float
        The length of the window.
    landmark : float
        The start of the window.
    entry : array_like, (subjects,), optional
        The times of delayed entry. Subjects who enter after the landmark are not scored.
    cause : int
        The cause that was predicted.

    Returns
    -------
    float
        NaN, with a `DataWarning`, if the window has no case or no control, or outlasts the follow-up.
    """
    return _compute_score("auc", *_build_scorer("auc", time, status, risk, horizon, landmark, entry, cause))


def brier_score(
    time: ArrayLike,
    status: ArrayLike,
    risk: ArrayLike,
    *,
    horizon: float,
    landmark: float = 0.0,
    entry: ArrayLike | None = None,
    cause: int = 1,
) -> float:
    """Return the weighted mean squared error of the risk. Arguments as in `auc`.

    It is NaN, with a `DataWarning`, if censoring ends all follow-up within the window.
    """
    return _compute_score("brier", *_build_scorer("brier", time, status, risk, horizon, landmark, entry, cause))


def integrated_brier_score(
    time: ArrayLike,
    status: ArrayLike,
    risk: ArrayLike,
    *,
    horizon: ArrayLike,
    landmark: float = 0.0,
    entry: ArrayLike | None = None,
    cause: int = 1,
) -> float:
    """Return the Brier score averaged from the landmark to the last horizon, by the trapezoid rule.

    `horizon` is an increasing grid, (horizons,), and `risk` is (subjects, horizons). The score at horizon 0 is 0 and
    is not passed. The other arguments are as in `auc`.
    """
    scorer, subject_count = _build_scorer("integrated_brier", time, status, risk, horizon, landmark, entry, cause)
    return _compute_score("integrated_brier", scorer, subject_count)


def bootstrap_interval(
    metric: Metric,
    time: ArrayLike,
    status: ArrayLike,
    risk: ArrayLike,
    *,
    horizon: ArrayLike,
    landmark: float = 0.0,
    entry: ArrayLike | None = None,
    cause: int = 1,
    replicates: int = 200,
    level: float = 0.95,
    seed: int = 0,
) -> Interval:
    """Return ``"auc"``, ``"brier"`` or ``"integrated_brier"`` with its percentile interval at `level`.

    Each of the `replicates` resamples the subjects at risk and estimates the censoring weights again. The predictions
    stay fixed, so the interval leaves out the uncertainty of fitting. The other arguments are the metric's own.
    """
    scorer, subject_count = _build_scorer(metric, time, status, risk, horizon, landmark, entry, cause)
    estimate = _compute_score(metric, scorer, subject_count)
    if np.isnan(estimate):
        return Interval(np.nan, np.nan, np.nan)
    [limits] = compute_bootstrap_limits([scorer], subject_count, replicates=replicates, level=level, seed=seed)
    return Interval(estimate, *limits)


def calibration_table(
    time: ArrayLike,
    status: ArrayLike,
    risk: ArrayLike,
    *,
    horizon: float,
    landmark: float = 0.0,
    entry: ArrayLike | None = None,
    cause: int = 1,
    groups: int = 10,
    replicates: int = 200,
    level: float = 0.95,
    seed: int = 0,
) -> pd.DataFrame:
    """Compare predicted with observed risk in up to `groups` quantile groups. Arguments as in `bootstrap_interval`.

    Returns
    -------
    pandas.DataFrame
        Columns ``group`` (from 1, by rising risk; equal risks stay together), ``subjects``, ``events``, ``followed``
        (to the window's end), ``predicted`` (the mean), and ``observed`` (the group's Aalen-Johansen estimate) with its
        ``lower`` and ``upper`` limits. Where censoring leaves none followed, ``observed`` is a lower bound, and
        ``upper`` includes the share that was still event-free. Where every resample gives the same estimate, as without
        events, the limits are Clopper-Pearson's.
    """
    if groups < 1:
        raise DataError(f"`groups` must be at least 1, got {groups!r}.")
    follow_up = FollowUp.from_outcomes(time, status, horizon, landmark, entry)
    follow_up.require_single_horizon()
    risks = follow_up.select_risks(risk)[:, 0]
    bin_indices = np.searchsorted(np.quantile(risks, np.arange(1, groups) / groups), risks)
    rows = []
    for group_number, bin_index in enumerate(np.unique(bin_indices), 1):
        ranks = np.flatnonzero(bin_indices == bin_index)
        group, subject_count = follow_up.take(ranks), len(ranks)
        scorer, [exit_count] = build_incidence_scorer(group, cause), group.exit_counts
        event_count, followed_count = group.find_cases(cause).sum(), subject_count - exit_count
        [[lower, upper]] = compute_bootstrap_limits(
            [scorer], subject_count, replicates=replicates, level=level, seed=seed
        )
        observed = float(np.clip(scorer(np.ones(subject_count)), 0, 1))
        if upper - lower < 1e-9:
            complete_count = followed_count + np.count_nonzero(group.status[:exit_count])
            lower, upper = _compute_binomial_interval(observed, complete_count, level)
        if followed_count == 0:  # those still event-free at the last censoring may all have the event within the window
            event_weights = group.compute_censoring_weights(np.ones(subject_count))[0]
            upper = min(1.0, upper + max(0.0, 1 - event_weights.sum() / subject_count))
        counts = subject_count, event_count, followed_count
        rows.append((group_number, *counts, risks[ranks].mean(), observed, lower, upper))
    columns = ["group", "subjects", "events", "followed", "predicted", "observed", "lower", "upper"]
    return pd.DataFrame(rows, columns=columns)


def _compute_binomial_interval(proportion: float, count: int, level: float) -> tuple[float, float]:
    """Return the Clopper-Pearson interval for a proportion among ``count`` subjects whose outcome is known."""
    successes, (low_tail, high_tail) = round(proportion * count, 9), get_tail_probabilities(level)
    failures = count - successes
    lower = scipy.special.betaincinv(successes, failures + 1, low_tail) if successes > 0 else 0.0
    upper = scipy.special.betaincinv(successes + 1, failures, high_tail) if failures > 0 else 1.0
    return float(lower), float(upper)


def _build_scorer(
    metric: Metric,
    time: ArrayLike,
    status: ArrayLike,
    risk: ArrayLike,
    horizon: ArrayLike,
    landmark: float,
    entry: ArrayLike | None,
    cause: int,
) -> tuple[Scorer, int]:
    """Return the metric's scorer, and the number of subjects at risk."""
    follow_up = FollowUp.from_outcomes(time, status, horizon, landmark, entry)
    match metric:
        case "auc":
            scorer = build_auc_scorer(follow_up, risk, cause)
        case "brier":
            scorer = build_brier_scorer(follow_up, risk, cause)
        case "integrated_brier":
            scorer = build_integrated_brier_scorer(follow_up, risk, cause, horizon)
        case _:
            raise DataError(f"metric={metric!r} is not valid. Choose one of: auc, brier, integrated_brier.")
    return scorer, len(follow_up.indices)


def _compute_score(metric: Metric, scorer: Scorer, subject_count: int) -> float:
    estimate = scorer(np.ones(subject_count))
    if np.isnan(estimate):
        requirement = "a case, and a subject" if metric == "auc" else "a subject"
        message = (
            f"{metric} is undefined: it needs {requirement} followed to the window's end. Choose another horizon or "
            "landmark."
        )
        emit_warning(message, DataWarning)
    return estimate
