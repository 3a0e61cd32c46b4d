"""Estimators for variables that the class probabilities already condition on, such as the model's own event.

The three-step correction assumes that a variable is independent of the assignment given the class. These are not, and
need no correction: E[Z | class g] = E[Z P(g | data)] / E[P(g | data)] for any function Z of the data.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.estimates.parameters import compute_jacobian
from pyrojlcm.estimates.record import Record
from pyrojlcm.evaluation.subject_variables import MAX_LEVELS
from pyrojlcm.evaluation.three_step import solve_class_means
from pyrojlcm.submodel.params import ModelParams

DIFFERENCE_STEP = 1e-5


def is_modeled(record: Record, column: pd.Series) -> bool:
    """Return whether the model describes a subject-level column, under its name or as a function of the event."""
    specification = record.model.encoder.model_columns.specification
    names = {*specification.responses, *specification.profile, specification.known_class}
    if record.model.options.switching:  # the assignment cannot leave out the gate's inputs
        names.update(specification.membership_columns)
    if specification.outcome:
        names.update(set(specification.outcome.columns) - set(specification.list_covariates()))
    if column.name in names or (events := record.fitted.cohort.events) is None:
        return column.name in names
    table = pd.DataFrame({"value": column, "cause": events.cause.numpy(), "time": events.time.numpy()}).dropna()
    if (level_count := table["value"].nunique()) > MAX_LEVELS:
        return table["value"].dtype.kind == "f" and table["value"].rank().equals(table["time"].rank())
    # One of the two is a function of the other if the distinct pairs are no more than its levels.
    level_counts = level_count, table["cause"].nunique()
    pair_count = len(table[["value", "cause"]].drop_duplicates())
    if min(level_counts) > 1 and pair_count == max(level_counts):
        return True
    return level_count > 1 and _is_step_function(table, pair_count)


def _is_step_function(table: pd.DataFrame, pair_count: int) -> bool:
    """Return whether each (value, cause) pair covers one interval of exit times, as for "died within 5 years"."""
    rows = table.drop_duplicates().sort_values(["cause", "time"])
    run_count = np.count_nonzero(np.diff(rows.groupby(["value", "cause"], observed=True).ngroup())) + 1
    return run_count == pair_count and not rows.duplicated(["cause", "time"]).any()


def is_conditioned_on(record: Record, column: pd.Series) -> bool:
    """Return whether the class probabilities use a column, as an outcome or as a covariate."""
    return column.name in record.model.encoder.model_columns.specification.list_covariates() or is_modeled(
        record, column
    )


@torch.no_grad()
def compute_weighted_means(
    record: Record, posterior: np.ndarray, indices: np.ndarray, outcome: np.ndarray, covariates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return posterior-weighted class means of the subjects ``indices``, and their covariance.

    The shapes are those of ``compute_corrected_means``. The influence function includes each subject's effect on the
    parameters, and through them on the weights.
    """
    likelihood = record.fitted

    def evaluate_points(function: Callable[..., Tensor], points: Tensor) -> Tensor:
        return torch.cat(
            [function(params) for params in record.iterate_param_batches(points, likelihood.elements_per_evaluation)]
        )

    def compute_means(params: ModelParams) -> Tensor:
        weights = likelihood.compute_subject_posterior(params).numpy()[..., indices]
        return torch.tensor(np.stack([solve_class_means(row.T, outcome, covariates)[0].ravel() for row in weights]))

    means, direct_influence = solve_class_means(posterior[indices], outcome, covariates)
    directions = compute_jacobian(record, lambda points: evaluate_points(compute_means, points))[1] @ record.covariance
    norms = directions.norm(dim=1, keepdim=True).clamp(min=1e-300)
    # A subject's score along each direction is its log-likelihood's directional derivative.
    forward, backward = (
        evaluate_points(likelihood.compute_log_likelihood, record.point + step * directions / norms)
        for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
    )
    influence = ((forward - backward) * norms / (2 * DIFFERENCE_STEP)).T.numpy()
    influence[indices] += direct_influence
    return means, influence.T @ influence
