"""Cross-validation by subject."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from pyrojlcm.common.arguments import validate_integer
from pyrojlcm.common.messages import format_values
from pyrojlcm.common.warning_relay import emit_warning
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import ConvergenceWarning, DataError
from pyrojlcm.evaluation.accuracy import build_score_table, validate_bootstrap_options, validate_windows
from pyrojlcm.evaluation.forecasts import Forecast, compute_forecasts, pool_forecasts
from pyrojlcm.evaluation.parallel import run_jobs
from pyrojlcm.events.parameters import get_events
from pyrojlcm.fitting import SUMMARY_ONLY_FLAGS, fit_record
from pyrojlcm.models.options import validate_device
from pyrojlcm.prediction.landmarks import get_follow_up_range
from pyrojlcm.prediction.new_data import NewData, count_excluded
from pyrojlcm.prediction.time_scale import require_plausible_windows, warn_if_outside_follow_up


@dataclass(frozen=True)
class FoldResult:
    """The predictions of one fold's fit for its held-out subjects."""

    by_landmark: list[tuple[list[Forecast], int]]  # as from ``compute_forecasts``
    flags: dict[str, str]  # a message for each kind of flag that ``fit`` warns of
    follow_up: list[float]


def assign_folds(data: JointData, folds: int, seed: int) -> np.ndarray:
    """Return each subject's fold index (subject,), stratified by cause.

    Subjects are ranked by their data, so that the folds depend neither on their ids nor on the order of the rows.
    """
    events = get_events(data.cohort)
    cause, time, entry = events.cause.numpy(), events.time.numpy(), events.entry.numpy()
    rank = np.argsort(np.lexsort((_hash_subjects(data.cohort), entry, time, cause)))
    order = np.lexsort((np.random.default_rng(seed).random(len(data))[rank], cause))
    return np.argsort(order) % validate_integer("folds", folds, 2, len(data))


def _hash_subjects(cohort: Cohort) -> np.ndarray:
    """Return a (subject,) hash of the covariates and measurements, summed over rows so that their order is ignored."""
    tables = [(np.arange(len(cohort)), cohort.baseline), (cohort.visits.subject.numpy(), cohort.visits.table)]
    for index, rows in enumerate(cohort.markers):
        measurements = pd.DataFrame({"marker": index, "time": rows.time.numpy(), "value": rows.value.numpy()})
        tables.append((rows.subject.numpy(), measurements))
    hashes = np.zeros(len(cohort), dtype=np.uint64)
    for subject, table in tables:
        if not table.empty:
            np.add.at(hashes, subject, pd.util.hash_pandas_object(table, index=False).to_numpy())
    return hashes


def run_cross_validation(
    data: JointData,
    G: int,
    landmark: ArrayLike,
    horizon: ArrayLike,
    *,
    folds: int,
    replicates: int,
    level: float,
    seed: int,
    n_jobs: int | None,
    progress: bool | None,
    allow_implausible: bool,
    options: dict[str, Any],
) -> pd.DataFrame:
    """Implement ``pyrojlcm.cross_validate``."""
    if not data.encoder.terms.causes:
        raise DataError("cross_validate needs a model of the event. Pass a survival formula to JointData.")
    if "init" in options:
        raise DataError("cross_validate takes no init: an earlier fit has used the subjects that are held out.")
    validate_device(options.get("device", "cpu"))
    (landmarks, horizons) = validate_windows(landmark, horizon)
    bootstrap_options = validate_bootstrap_options(replicates, level, seed)
    fold_indices, options = assign_folds(data, folds, seed), options | {"seed": seed, "progress": False}
    job = partial(_run_fold, data, G, landmarks, horizons, allow_implausible, options)
    results = run_jobs(job, [fold_indices == fold_index for fold_index in range(folds)], n_jobs, "Folds", progress)
    for kind in dict.fromkeys(kind for result in results for kind in result.flags):
        messages = [result.flags[kind] for result in results if kind in result.flags]
        message = f"The fits of {len(messages)} of {folds} folds are flagged {kind!r}. The first: {messages[0]}"
        emit_warning(message, ConvergenceWarning)

    def pool_folds(index: int) -> Forecast:
        forecasts, excluded_counts = zip(*(result.by_landmark[index] for result in results), strict=True)
        excluded_count = count_excluded(data) + sum(excluded_counts)
        return pool_forecasts(list(chain.from_iterable(forecasts)), landmarks[index], excluded_count)

    by_landmark = ((landmark, pool_folds(index)) for index, landmark in enumerate(landmarks))
    table = build_score_table(by_landmark, horizons, data.encoder.terms, bootstrap_options)
    first_entries, last_exits = zip(*(result.follow_up for result in results), strict=True)
    warn_if_outside_follow_up([max(first_entries), min(last_exits)], landmarks[0], landmarks[-1] + horizons[-1].item())
    return table


def _run_fold(
    data: JointData,
    G: int,
    landmarks: list[float],
    horizons: Tensor,
    allow_implausible: bool,
    options: dict[str, Any],
    is_held_out: np.ndarray,
) -> FoldResult:
    """Encode and fit without the subjects in ``is_held_out`` (subject,), and predict for them."""
    ids, rows = data.cohort.ids, data.all_rows
    training = data.subset(ids[~is_held_out])
    if training.encoder.terms.causes != data.encoder.terms.causes:
        raise DataError(
            f"Of the causes {format_values(data.encoder.terms.causes)}, one has too few events to be in every training "
            "fold. Merge it with another, or censor it."
        )
    _require_all_levels(data, training)
    record = fit_record(training, G, **options)
    require_plausible_windows(record, landmarks, horizons.tolist(), allow_implausible)
    # The held-out values were checked with the whole cohort, and have the same units as the training values.
    source = NewData(record, rows[rows[data.encoder.subject].isin(ids[is_held_out])], allow_implausible=True)
    flags = {flag["kind"]: flag["message"] for flag in record.flags if flag["kind"] not in SUMMARY_ONLY_FLAGS}
    return FoldResult(list(compute_forecasts(record, source, landmarks, horizons)), flags, get_follow_up_range(record))


def _require_all_levels(data: JointData, training: JointData) -> None:
    """Reject a level that only held-out subjects have, since the fold's model could not predict for them."""
    for name, summary in data.encoder.model_columns.summaries.items():
        training_levels = set(training.encoder.model_columns.summaries[name].levels or ())
        if missing_levels := [level for level in summary.levels or () if level not in training_levels]:
            raise DataError(
                f"Column {name!r} has too few subjects with {format_values(missing_levels)} for every training fold "
                "to hold one. Merge that level with another, or leave those subjects out."
            )
