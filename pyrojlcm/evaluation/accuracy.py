"""Predictive accuracy and calibration of a fit, conditional on the history up to each landmark."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from pyrojlcm.common.arguments import get_tail_probabilities, validate_integer, validate_seed
from pyrojlcm.common.limits import require_at_most
from pyrojlcm.common.warning_relay import emit_warning
from pyrojlcm.data.terms import Terms
from pyrojlcm.errors import DataError, DataWarning
from pyrojlcm.estimates.record import Record
from pyrojlcm.evaluation.follow_up import FollowUp
from pyrojlcm.evaluation.forecasts import (
    BRIER_STEP_COUNT,
    Forecast,
    build_horizon_grid,
    compute_forecasts,
    pool_forecasts,
)
from pyrojlcm.evaluation.metrics import calibration_table
from pyrojlcm.evaluation.scorers import (
    Scorer,
    build_auc_scorer,
    build_brier_scorer,
    build_integrated_brier_scorer,
    compute_bootstrap_limits,
)
from pyrojlcm.prediction.landmarks import get_follow_up_range, require_causes, validate_times
from pyrojlcm.prediction.new_data import NewData
from pyrojlcm.prediction.time_scale import require_plausible_windows, warn_if_outside_follow_up

MAX_REPLICATES = 100_000
MAX_WINDOWS = 10_000


def evaluate(
    record: Record,
    newdata: Any,
    landmark: ArrayLike,
    horizon: ArrayLike,
    *,
    replicates: int = 200,
    level: float = 0.95,
    seed: int = 0,
    allow_implausible: bool = False,
) -> pd.DataFrame:
    """Score the predictions over (landmark, landmark + horizon], among the subjects with entry <= landmark < time.

    Parameters
    ----------
    newdata : DataFrame, path, (visits, subjects) or None
        Subjects with their outcome. None means the fitted ones, whose scores are optimistic: see ``cross_validate``.
    landmark, horizon : float or list
        As in ``predict_risk``.
    replicates, level, seed
        The bootstrap of the subjects that gives each score's ``_lower`` and ``_upper``; ``replicates=0`` leaves them
        empty.
    allow_implausible : bool
        As in ``predict_risk``.

    Returns
    -------
    DataFrame
        Columns ``landmark``, ``horizon``, ``cause``, ``at_risk``, ``events``, ``excluded`` (subjects left out for
        missing values), ``auc``, ``brier``,
        ``integrated_brier``, ``log_score`` (the mean log density of the follow-up in the window, of any cause; higher
        is better), and ``marker_rmse`` (over the measurements in the window; ``marker_rmse_<name>`` with several
        markers; empty if the formula needs a covariate's future values).

    Warns
    -----
    DataWarning
        If a window has no case or no control, or outlasts the follow-up. Those scores are NaN. Also as
        ``predict_risk`` does.
    """
    require_causes(record, "evaluate")
    landmarks, horizons = validate_windows(landmark, horizon)
    bootstrap_options = validate_bootstrap_options(replicates, level, seed)
    forecasts = _iterate_forecasts(record, newdata, landmarks, horizons, BRIER_STEP_COUNT, allow_implausible)
    table = build_score_table(forecasts, horizons, record.model.encoder.terms, bootstrap_options)
    warn_if_outside_follow_up(get_follow_up_range(record), landmarks[0], landmarks[-1] + horizons[-1].item())
    return table


def calibration(
    record: Record,
    newdata: Any,
    landmark: ArrayLike,
    horizon: ArrayLike,
    *,
    groups: int = 10,
    replicates: int = 200,
    level: float = 0.95,
    seed: int = 0,
    allow_implausible: bool = False,
) -> pd.DataFrame:
    """Compare predicted with observed risk, in up to ``groups`` quantile groups. Arguments as in ``evaluate``.

    Returns
    -------
    DataFrame
        Columns ``landmark``, ``horizon``, ``cause``, ``group``, ``subjects``, ``events``, ``followed`` (to the
        window's end), ``predicted``, ``observed`` (the Aalen-Johansen estimate) with its ``lower`` and ``upper``, and
        ``excluded`` (subjects left out at that landmark for missing values).
    """
    causes, (landmarks, horizons) = require_causes(record, "calibration"), validate_windows(landmark, horizon)
    options = validate_bootstrap_options(replicates, level, seed) | {
        "groups": validate_integer("groups", groups, 1, 1000)
    }
    tables = {
        (start, duration, name): calibration_table(
            forecast.time,
            forecast.status,
            forecast.risk[:, cause, horizon_index, -1],
            horizon=duration,
            landmark=start,
            cause=cause + 1,
            **options,
        ).assign(excluded=forecast.excluded_count)
        for start, forecast in _iterate_forecasts(record, newdata, landmarks, horizons, 1, allow_implausible)
        for horizon_index, duration in enumerate(horizons.tolist())
        for cause, name in enumerate(causes)
    }
    warn_if_outside_follow_up(get_follow_up_range(record), landmarks[0], landmarks[-1] + horizons[-1].item())
    return pd.concat(tables, names=["landmark", "horizon", "cause", "row"]).droplevel("row").reset_index()


def validate_windows(landmark: ArrayLike, horizon: ArrayLike) -> tuple[list[float], Tensor]:
    """Return the distinct landmarks and the distinct horizons, both increasing."""
    horizons = validate_times("horizon", horizon, 0)
    if horizons[0] == 0:
        raise DataError("horizon=0 is a window of length 0, which cannot be scored. Use a positive horizon.")
    landmarks = validate_times("landmark", landmark, 0).tolist()
    require_at_most(
        len(landmarks) * len(horizons),
        MAX_WINDOWS,
        "windows (landmarks x horizons)",
        "Use fewer landmarks or horizons.",
    )
    return landmarks, horizons


def validate_bootstrap_options(replicates: int, level: float, seed: int) -> dict[str, Any]:
    get_tail_probabilities(level)
    return {
        "replicates": validate_integer("replicates", replicates, 0, MAX_REPLICATES),
        "level": level,
        "seed": validate_seed(seed),
    }


def _iterate_forecasts(
    record: Record, newdata: Any, landmarks: Sequence[float], horizons: Tensor, step_count: int, allow_implausible: bool
) -> Iterator[tuple[float, Forecast]]:
    newdata = record.require_data("Scoring without newdata") if newdata is None else newdata
    require_plausible_windows(record, list(landmarks), horizons.tolist(), allow_implausible)
    results = compute_forecasts(record, NewData(record, newdata, allow_implausible), landmarks, horizons, step_count)
    for landmark, (forecasts, excluded_count) in zip(landmarks, results, strict=True):
        yield landmark, pool_forecasts(forecasts, landmark, excluded_count)


def build_score_table(
    forecasts: Iterator[tuple[float, Forecast]], horizons: Tensor, terms: Terms, bootstrap_options: dict[str, Any]
) -> pd.DataFrame:
    """Return the table of ``evaluate``, from each landmark and its forecast."""
    rows = [
        row
        for landmark, forecast in forecasts
        for horizon_index, grid in enumerate(build_horizon_grid(horizons).numpy())
        for row in _score_window(forecast, landmark, horizon_index, grid, terms, bootstrap_options)
    ]
    table = pd.DataFrame(rows)
    if len(undefined := table[table["auc"].isna()]):
        first = undefined.iloc[0]
        message = (
            f"Scores are undefined in {len(undefined)} of {len(table)} rows, first at landmark {first['landmark']:g} "
            f"and horizon {first['horizon']:g}: they need a case, and a subject followed to the window's end."
        )
        emit_warning(message, DataWarning)
    return table


def _score_window(
    forecast: Forecast,
    landmark: float,
    horizon_index: int,
    grid: np.ndarray,
    terms: Terms,
    bootstrap_options: dict[str, Any],
) -> Iterator[dict[str, Any]]:
    """Yield a row for each cause. ``grid`` (step,) holds the durations up to the horizon."""
    window_follow_up, grid_follow_up = (
        FollowUp.from_outcomes(forecast.time, forecast.status, horizons, landmark, None)
        for horizons in (grid[-1], grid)
    )
    scorer_groups = [_build_common_scorers(forecast, horizon_index, terms)]
    for cause in range(1, len(terms.causes) + 1):
        risk = forecast.risk[:, cause - 1, horizon_index]
        scorer_groups.append(
            {
                "auc": build_auc_scorer(window_follow_up, risk[:, -1], cause),
                "brier": build_brier_scorer(window_follow_up, risk[:, -1], cause),
                "integrated_brier": build_integrated_brier_scorer(grid_follow_up, risk, cause, grid),
            }
        )
    common_scores, *cause_scores = _compute_scores(scorer_groups, len(forecast.time), bootstrap_options)
    for cause, (name, scores) in enumerate(zip(terms.causes, cause_scores, strict=True), 1):
        yield {
            "landmark": landmark,
            "horizon": grid[-1],
            "cause": name,
            "at_risk": len(forecast.time),
            "events": int(window_follow_up.find_cases(cause).sum()),
            "excluded": forecast.excluded_count,
            **scores,
            **common_scores,
        }


def _build_common_scorers(forecast: Forecast, horizon_index: int, terms: Terms) -> dict[str, Scorer]:
    """Return the scorers that are not specific to a cause."""

    def build_rmse_scorer(errors: np.ndarray) -> Scorer:
        def compute_rmse(counts: np.ndarray) -> float:
            sum_of_squares, measurement_count = counts @ errors
            return float(np.sqrt(sum_of_squares / measurement_count)) if measurement_count > 0 else np.nan

        return compute_rmse

    scorers: dict[str, Scorer] = {
        "log_score": lambda counts: float(counts @ forecast.log_score[:, horizon_index] / counts.sum())
    }
    for index, marker in enumerate(terms.markers):
        name = "marker_rmse" if len(terms.markers) == 1 else f"marker_rmse_{marker.name}"
        scorers[name] = build_rmse_scorer(np.ascontiguousarray(forecast.marker_errors[:, index, horizon_index]))
    return scorers


def _compute_scores(
    scorer_groups: list[dict[str, Scorer]], subject_count: int, bootstrap_options: dict[str, Any]
) -> list[dict[str, float]]:
    """Return each group's estimates and bootstrap limits by column name. All scorers share the resamples."""
    estimates = {scorer: scorer(np.ones(subject_count)) for group in scorer_groups for scorer in group.values()}
    defined = [scorer for scorer, estimate in estimates.items() if not np.isnan(estimate)]
    limits = dict(zip(defined, compute_bootstrap_limits(defined, subject_count, **bootstrap_options), strict=True))
    return [
        {
            name + suffix: score
            for name, scorer in group.items()
            for suffix, score in zip(
                ("", "_lower", "_upper"), (estimates[scorer], *limits.get(scorer, [np.nan] * 2)), strict=True
            )
        }
        for group in scorer_groups
    ]
