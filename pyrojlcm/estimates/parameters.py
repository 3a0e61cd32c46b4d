"""The parameters in the user's units, with standard errors and intervals."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.common.arguments import get_tail_probabilities
from pyrojlcm.estimates.record import Record
from pyrojlcm.models.labels import Label


def compute_critical_value(level: float) -> float:
    """Return the half-width, in standard deviations, of a normal distribution's central interval at ``level``."""
    return NormalDist().inv_cdf(get_tail_probabilities(level)[1])


def compute_jacobian(record: Record, function: Callable[[Tensor], Tensor], step: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return a batched function's value (output,) at the estimate, and its Jacobian (output, coordinate).

    The Jacobian is by central differences.
    """
    offsets = step * torch.eye(len(record.point), dtype=torch.float64)
    with torch.no_grad():
        center, forward, backward = function(record.point + torch.cat([offsets[:1] * 0, offsets, -offsets])).split(
            [1, len(offsets), len(offsets)]
        )
    return center[0], (forward - backward).T / (2 * step)


def compute_natural_moments(record: Record) -> tuple[Tensor, Tensor]:
    """Return the estimate (label,) and covariance (label, label) of the reported parameters."""
    model = record.model
    if record.draws is not None:
        mean, covariance = _summarize_draws(model.to_natural(record.draws.flatten(0, 1)), model.labels)
    else:
        mean, jacobian = compute_jacobian(record, model.to_natural)
        covariance = jacobian @ record.covariance @ jacobian.T
    is_free = ~model.fixed_parameters.is_fixed
    return torch.where(is_free, mean, model.fixed_parameters.targets), covariance * is_free * is_free[:, None]


def _summarize_draws(draws: Tensor, labels: Sequence[Label]) -> tuple[Tensor, Tensor]:
    """Return the centre and covariance of draws (draw, label).

    A positive parameter's posterior may have no finite moments. It gets its median, the scaled median absolute
    deviation and the correlations of its normal scores. A log ratio gets its median, so the ratio does too.
    """
    is_positive = torch.tensor([label.block.interval in ("log", "root") for label in labels])
    is_log_ratio = torch.tensor([label.block.ratio is not None for label in labels])
    median = torch.from_numpy(np.median(draws.numpy(), axis=0))
    scale = torch.from_numpy(np.median((draws - median).abs().numpy(), axis=0)) / NormalDist().inv_cdf(0.75)
    ranks = draws.argsort(dim=0, stable=True).argsort(dim=0).double()
    scores = torch.special.ndtri((ranks + 0.5) / len(draws))
    covariance = torch.where(is_positive, scale * scores / scores.std(0), draws).T.cov().reshape(len(labels), -1)
    return torch.where(is_positive | is_log_ratio, median, draws.mean(0)), covariance


def list_reported_indices(record: Record) -> list[int]:
    """Return the indices of the labels that are not reference values, in the order of ``estimates``."""
    return [index for index, label in enumerate(record.model.labels) if not label.is_reference]


def build_label_table(labels: Sequence[Label]) -> pd.DataFrame:
    """Return the label columns of ``estimates``. ``marker`` and ``cause`` are omitted unless there are several."""
    table = pd.DataFrame(
        {
            "submodel": [label.submodel.kind for label in labels],
            "marker": [label.block.marker for label in labels],
            "cause": [label.block.cause for label in labels],
            "term": [label.term for label in labels],
            "class": pd.array([label.class_number for label in labels], dtype="Int64"),
        }
    )
    return table.drop(
        columns=[
            name
            for name, min_distinct_count in (("marker", 2), ("cause", 1))
            if table[name].nunique() < min_distinct_count
        ]
    )


def build_estimate_table(record: Record, level: float = 0.95) -> pd.DataFrame:
    """Return a row per parameter, with Wald limits on a transformed scale or with posterior quantiles."""
    label_indices = list_reported_indices(record)
    labels = [record.model.labels[index] for index in label_indices]
    mean, covariance = compute_natural_moments(record)
    estimate, se = mean[label_indices].numpy(), covariance.diagonal()[label_indices].clamp(min=0).sqrt().numpy()
    if record.draws is not None:
        limits = np.quantile(
            record.model.to_natural(record.draws.flatten(0, 1))[:, label_indices].numpy(),
            get_tail_probabilities(level),
            axis=0,
        )
    else:
        z = compute_critical_value(level) * np.array([-1, 1])
        limits = np.stack(
            [_compute_wald_limits(label.block.interval, estimate[k], se[k], z) for k, label in enumerate(labels)], 1
        )
    limits = np.where(se > 0, limits, estimate)
    return build_label_table(labels).assign(estimate=estimate, se=se, lower=limits[0], upper=limits[1])


def _compute_wald_limits(interval_type: str, estimate: float, se: float, z: np.ndarray) -> np.ndarray:
    if interval_type == "log" and se < estimate:
        return estimate * np.exp(z * se / estimate)
    if interval_type == "root" and estimate > 0:
        return (estimate**0.5 + z * se / (2 * estimate**0.5)).clip(min=0) ** 2
    if interval_type in ("log", "root"):  # se >= estimate, where the upper limit on the log scale would diverge
        return (estimate + z * se).clip(min=0)
    if interval_type == "probability":
        return (_compute_wald_limits("correlation", 2 * estimate - 1, 2 * se, z) + 1) / 2
    if interval_type == "correlation":
        clipped = np.clip(estimate, -1 + 1e-12, 1 - 1e-12)
        return np.tanh(np.arctanh(clipped) + z * se / (1 - clipped**2))
    return estimate + z * se


def exponentiate_log_ratios(log_ratios: Any) -> Any:
    """Return the exponential, which is infinite where it overflows."""
    with np.errstate(over="ignore"):
        return np.exp(log_ratios)


def build_ratio_table(record: Record, estimates: pd.DataFrame, ratio_name: str) -> pd.DataFrame:
    """Exponentiate the rows of ``estimates`` that are log hazard ratios or log odds ratios."""
    log_ratios = estimates[
        [record.model.labels[index].block.ratio == ratio_name for index in list_reported_indices(record)]
    ]
    ratios = exponentiate_log_ratios(log_ratios[["estimate", "lower", "upper"]]).rename(
        columns={"estimate": ratio_name.replace(" ", "_")}
    )
    label_columns = log_ratios.drop(columns=["submodel", "marker", "estimate", "se", "lower", "upper"], errors="ignore")
    return label_columns.join(ratios).reset_index(drop=True)
