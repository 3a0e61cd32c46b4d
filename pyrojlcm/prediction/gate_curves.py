"""Partial dependence of the class shares on each of the gate's inputs."""

from collections.abc import Iterator
from itertools import batched, islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyrojlcm.common.arguments import get_tail_probabilities
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.parameters import compute_critical_value
from pyrojlcm.estimates.record import Record
from pyrojlcm.prediction.covariate_settings import require_plausible_settings
from pyrojlcm.prediction.subsampling import draw_subsample
from pyrojlcm.submodel.base import Prepared
from pyrojlcm.submodel.params import ModelParams

DEFAULT_GRID_SIZE = 25
MAX_GRID_SIZE = 10_000
CHUNK_ROW_COUNT = 100_000  # rows that are encoded in one call
POSTERIOR_DRAW_COUNT = 1000
CALIBRATION_DRAW_COUNT = 8  # posterior draws at which a large cohort is evaluated in full


def partial_dependence(
    record: Record,
    column: str | None = None,
    values: ArrayLike | None = None,
    level: float = 0.95,
    *,
    allow_implausible: bool = False,
) -> pd.DataFrame:
    """Return each class's mean share over all fitted subjects with ``column`` set to each of ``values``.

    By default, every input of the gate in turn, over its levels or its range. Columns: ``column``, ``value``,
    ``class``, ``share``, ``lower``, ``upper``. ``allow_implausible`` is as in ``predict_risk``.
    """
    columns = list(record.model.encoder.membership_columns)
    if not columns:
        raise DataError("The gate has no inputs, so the shares are constant. Pass a membership formula to JointData.")
    if column is None and values is None:
        return pd.concat([partial_dependence(record, name, None, level) for name in columns], ignore_index=True)
    if column not in columns:
        raise DataError(f"column={column!r} is not an input of the gate. Choose from {columns}.")
    grid = _build_default_grid(record, column) if values is None else _list_values(values)
    if not grid:
        raise DataError(f"values is empty. Pass at least one value of {column!r}, or omit values.")
    settings = pd.DataFrame({column: grid})
    require_plausible_settings(record, "values", settings, allow_implausible)
    background, weights = _count_backgrounds(record, [name for name in columns if name != column])
    summarize = _summarize_optimum if record.draws is None else _summarize_posterior
    share, lower, upper = summarize(record, settings, background, weights, level).flatten(1)
    classes = np.repeat(np.arange(1, record.model.G + 1), len(grid))
    labels = {"column": column, "value": grid * record.model.G, "class": classes}
    return pd.DataFrame(labels | {"share": share.numpy(), "lower": lower.numpy(), "upper": upper.numpy()})


def _list_values(values: Any) -> list:
    grid = list(islice(values, MAX_GRID_SIZE + 1)) if pd.api.types.is_list_like(values) else [values]
    if len(grid) > MAX_GRID_SIZE or not all(map(pd.api.types.is_scalar, grid)):
        raise DataError(f"values must be one value or a flat list of at most {MAX_GRID_SIZE:,}. Use a coarser grid.")
    return grid


def _count_backgrounds(record: Record, columns: list[str]) -> tuple[pd.DataFrame, Tensor]:
    """Return the distinct baseline values of ``columns``, and the proportion of subjects with each."""
    if not columns:
        return pd.DataFrame(index=[0]), torch.ones(1, dtype=torch.float64)
    # Saved aggregates lack the inputs' joint distribution, and an average over their marginals is another quantity.
    baseline = record.require_data(f"Averaging over the gate's other inputs {columns}").cohort.baseline
    counts = baseline.groupby(columns, observed=True, dropna=False, sort=False).size()
    return counts.index.to_frame(index=False), torch.tensor(counts.to_numpy() / counts.sum())


def _iterate_chunks(
    record: Record, grid: pd.DataFrame, background: pd.DataFrame, weights: Tensor
) -> Iterator[tuple[int, Prepared, Tensor]]:
    """Yield a grid index, the gate's inputs for a chunk of ``background`` at that grid value, and the rows' weights."""
    for start in range(0, len(background), CHUNK_ROW_COUNT):
        rows, row_weights = background[start : start + CHUNK_ROW_COUNT], weights[start : start + CHUNK_ROW_COUNT]
        # Encoding has a fixed cost per call, so one call covers as many grid values as fit in a chunk.
        for grid_indices in batched(range(len(grid)), CHUNK_ROW_COUNT // len(rows), strict=False):
            settings = grid.take(np.repeat(grid_indices, len(rows))).reset_index(drop=True)
            tiled_rows = rows.take(np.tile(np.arange(len(rows)), len(grid_indices))).reset_index(drop=True)
            inputs = record.model.encoder.build_covariate_cohort(settings.join(tiled_rows)).membership
            for grid_index, value_inputs in zip(grid_indices, inputs.split(len(rows)), strict=True):
                yield grid_index, record.model.membership.prepare(value_inputs), row_weights


def _sum_shares(record: Record, params: ModelParams, inputs: Prepared, weights: Tensor) -> Tensor:
    """Return one chunk's weighted sum of class probabilities, (batch, class)."""
    return (record.model.membership.compute_class_log_probs(params["membership"], inputs).exp() * weights).sum(2)


@torch.inference_mode(False)
@torch.enable_grad()
def _summarize_optimum(
    record: Record, grid: pd.DataFrame, background: pd.DataFrame, weights: Tensor, level: float
) -> Tensor:
    """Return the share and its delta-method limits on the logit scale, (3, class, grid)."""
    point = record.point.clone().requires_grad_()
    params = record.model.unpack_params(point[None])
    share = point.new_zeros(record.model.G, len(grid))
    jacobian = point.new_zeros(*share.shape, len(point))
    for grid_index, inputs, chunk_weights in _iterate_chunks(record, grid, background, weights.clone()):
        for class_index, total in enumerate(_sum_shares(record, params, inputs, chunk_weights)[0]):
            share[class_index, grid_index] += total.detach()
            if total.requires_grad:  # it does not if G is 1
                jacobian[class_index, grid_index] += torch.autograd.grad(total, point, retain_graph=True)[0]
    share = share.clamp(1e-15, 1 - 1e-15)
    se = ((jacobian @ record.covariance) * jacobian).sum(2).clamp(min=0).sqrt() / (share * (1 - share))
    limits = [(share.logit() + sign * compute_critical_value(level) * se).sigmoid() for sign in (-1, 1)]
    return torch.stack([share, *limits])


@torch.no_grad()
def _summarize_posterior(
    record: Record, grid: pd.DataFrame, background: pd.DataFrame, weights: Tensor, level: float
) -> Tensor:
    """Return the posterior mean share and its quantiles, (3, class, grid)."""

    def average_shares(points: Tensor, rows: pd.DataFrame, row_weights: Tensor) -> Tensor:
        total = points.new_zeros(len(points), record.model.G, len(grid))
        for grid_index, inputs, chunk_weights in _iterate_chunks(record, grid, rows, row_weights):
            batches = record.iterate_param_batches(points, 10 * len(chunk_weights))
            total[..., grid_index] += torch.cat(
                [_sum_shares(record, params, inputs, chunk_weights) for params in batches]
            )
        return total

    indices, expansion = draw_subsample(weights)
    subsample = background.take(indices.numpy()), weights[indices] * expansion
    draws = average_shares(record.sample_points(POSTERIOR_DRAW_COUNT), *subsample)
    if len(indices) < len(background):
        # A ratio estimator. The subsample's error is nearly the same at every draw, so a few full passes remove it.
        points = record.sample_points(CALIBRATION_DRAW_COUNT)
        exact, approximate = (average_shares(points, *rows).mean(0) for rows in ((background, weights), subsample))
        draws = draws * exact / approximate.clamp(min=1e-300)
        draws = draws / draws.sum(1, keepdim=True)
    return torch.cat([draws.mean(0)[None], draws.quantile(draws.new_tensor(get_tail_probabilities(level)), 0)])


def _build_default_grid(record: Record, column: str) -> list:
    summary = record.model.encoder.get_column_summary(column)
    return list(summary["levels"] or np.linspace(summary["min"], summary["max"], DEFAULT_GRID_SIZE).tolist())


def compute_gate_shares(record: Record, inputs: Tensor) -> Tensor:
    """Return the gate's class probabilities (class, unit or 1) at ``inputs`` (unit, input) in the user's units."""
    membership = record.model.membership
    with torch.no_grad():
        return membership.compute_class_log_probs(record.estimate["membership"], membership.prepare(inputs))[0].exp()
