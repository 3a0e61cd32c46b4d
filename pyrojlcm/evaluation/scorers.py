"""Accuracy metrics as functions of each subject's count in a resample, so that the bootstrap needs no further sort."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from pyrojlcm.errors import DataError
from pyrojlcm.evaluation.follow_up import FollowUp

type Scorer = Callable[[np.ndarray], float]


def build_auc_scorer(follow_up: FollowUp, risk: ArrayLike, cause: int) -> Scorer:
    mantissa, exponent = np.frexp(follow_up.select_risks(risk, require_probabilities=False)[:, 0])
    # Equal histories must be tied, although their risks may differ by rounding error.
    distinct_risks, rank = np.unique(np.ldexp(mantissa.round(12), exponent), return_inverse=True)
    bin_index = len(distinct_risks) * follow_up.find_cases(cause)[:, 0] + rank

    def compute_auc(counts: np.ndarray) -> float:
        weights = follow_up.compute_window_weights(counts)
        controls, cases = np.bincount(bin_index, weights, 2 * len(distinct_risks)).reshape(2, -1)
        pair_weight = cases.sum() * controls.sum()
        return float(cases @ (controls.cumsum() - controls / 2) / pair_weight) if pair_weight > 0 else np.nan

    return compute_auc


def build_brier_scorer(follow_up: FollowUp, risk: ArrayLike, cause: int) -> Scorer:
    follow_up.require_single_horizon()
    return _build_weighted_brier_scorer(follow_up, risk, cause, np.ones(1))


def build_integrated_brier_scorer(follow_up: FollowUp, risk: ArrayLike, cause: int, horizons: ArrayLike) -> Scorer:
    grid = np.append(0.0, horizons)
    trapezoid_weights = (np.append(grid[2:], grid[-1]) - grid[:-1]) / 2  # the score at horizon 0 is 0
    return _build_weighted_brier_scorer(follow_up, risk, cause, trapezoid_weights / grid[-1])


def _build_weighted_brier_scorer(
    follow_up: FollowUp, risk: ArrayLike, cause: int, horizon_weights: np.ndarray
) -> Scorer:
    """Build the scorer of the Brier scores' sum over the horizons, weighted by ``horizon_weights`` (horizons,)."""
    squared_errors = (follow_up.find_cases(cause) - follow_up.select_risks(risk)) ** 2 * horizon_weights
    has_exited = follow_up.has_exited
    exit_errors, survivor_errors = (squared_errors * has_exited).sum(1), squared_errors * ~has_exited

    def compute_brier_score(counts: np.ndarray) -> float:
        event_weights, survivor_weights = follow_up.compute_censoring_weights(counts)
        return float((event_weights @ exit_errors + counts @ survivor_errors @ survivor_weights) / counts.sum())

    return compute_brier_score


def build_incidence_scorer(follow_up: FollowUp, cause: int) -> Scorer:
    """Build the scorer of the weighted proportion of cases, which equals the Aalen-Johansen estimate."""
    is_case = follow_up.find_cases(cause)[:, 0]
    return lambda counts: float(follow_up.compute_censoring_weights(counts)[0] @ is_case / counts.sum())


def compute_bootstrap_limits(
    scorers: Sequence[Scorer], subject_count: int, *, replicates: int = 200, level: float = 0.95, seed: int = 0
) -> list[list[float]]:
    """Return each scorer's percentile bootstrap limits, (scorer, 2), from the same resamples.

    Parameters
    ----------
    scorers
        Each maps the subjects' counts in a resample, (subject_count,), to a number. NaN scores are omitted.
    replicates, level, seed
        The number of resamples (0 gives NaN), the coverage of the interval, and the random seed.
    """
    if replicates < 0 or not 0 < level < 1:
        raise DataError(
            f"`replicates` must be at least 0 and `level` between 0 and 1, got replicates={replicates!r} and "
            f"level={level!r}."
        )
    rng, scores = np.random.default_rng(seed), np.empty((len(scorers), replicates))
    for replicate in range(replicates):
        counts = np.bincount(rng.integers(subject_count, size=subject_count), minlength=subject_count).astype(float)
        scores[:, replicate] = [scorer(counts) for scorer in scorers]
    tails = [(1 - level) / 2, (1 + level) / 2]
    return [[np.nan] * 2 if np.isnan(row).all() else np.nanquantile(row, tails).tolist() for row in scores]
