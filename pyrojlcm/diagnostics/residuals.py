"""Subjects' random effects, fitted values and residuals, given all their data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.common.threads import parallel_map
from pyrojlcm.estimates.formatting import build_long_table
from pyrojlcm.estimates.parameters import compute_critical_value
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.uncertainty import estimate_quantity, map_subject_chunks
from pyrojlcm.markers.submodel import Marker
from pyrojlcm.prediction.marker_scale import (
    compute_class_means,
    compute_marker_mean,
    count_mean_elements,
    require_markers,
)
from pyrojlcm.prediction.new_data import NewData
from pyrojlcm.submodel.params import ModelParams


def random_effects(
    record: Record, newdata: Any = None, *, level: float = 0.95, allow_implausible: bool = False
) -> pd.DataFrame:
    """Return each subject's random effects, averaged over the classes; with a link, on the latent scale.

    Parameters
    ----------
    newdata : DataFrame, path or (visits, subjects), optional
        Other subjects, whose outcome is not read. By default the fitted ones, given all their data.
    allow_implausible : bool
        As in ``predict_risk``.

    Returns
    -------
    DataFrame
        Columns ``subject``, ``marker``, ``term``, ``estimate`` and ``sd`` (the posterior mean and SD, which in Bayesian
        mode include the parameters' uncertainty), and the normal limits ``lower`` and ``upper``.
    """
    z = compute_critical_value(level)

    def build_table(likelihood: Likelihood, marker: Marker) -> pd.DataFrame:
        mean, sd = _estimate_effect_moments(record, likelihood, marker)
        axes = {"subject": likelihood.cohort.ids, "marker": [marker.terms.name], "term": marker.terms.random}
        return build_long_table(axes, estimate=mean, sd=sd, lower=mean - z * sd, upper=mean + z * sd)

    return _tabulate_by_marker(record, newdata, allow_implausible, "random_effects", build_table)


def _estimate_effect_moments(record: Record, likelihood: Likelihood, marker: Marker) -> tuple[Tensor, Tensor]:
    """Return the mean and SD, each (subject, 1, effect)."""

    def compute_moments(params: ModelParams) -> Tensor:
        mean, variance = likelihood.compute_effects_moments(params, marker.index)
        return torch.stack([mean, variance + mean.square()], 1)

    mean, second_moment = estimate_quantity(
        record, compute_moments, likelihood.elements_per_evaluation * len(marker.terms.random) ** 2
    )[:, :, None]
    return mean, (second_moment - mean.square()).clamp(min=0).sqrt()


def residuals(record: Record, newdata: Any = None, *, allow_implausible: bool = False) -> pd.DataFrame:
    """Return each measurement's fitted values and residuals, on the marker's observed scale.

    Both kinds weight the classes by the subject's posterior probabilities. The marginal one averages over the random
    effects of the class, and the subject-specific one uses the subject's posterior random effects.

    Parameters
    ----------
    newdata : DataFrame, path or (visits, subjects), optional
        Other subjects, whose outcome is not read. By default the fitted ones, given all their data.
    allow_implausible : bool
        As in ``predict_risk``.

    Returns
    -------
    DataFrame
        Columns ``subject``, ``time``, ``marker``, ``observed``, ``fitted_marginal``, ``fitted_subject``,
        ``residual_marginal`` and ``residual_subject``.
    """
    return _tabulate_by_marker(record, newdata, allow_implausible, "residuals", partial(_build_residual_table, record))


def _build_residual_table(record: Record, likelihood: Likelihood, marker: Marker) -> pd.DataFrame:
    rows = likelihood.cohort.markers[marker.index]

    def compute_fitted_values(params: ModelParams) -> Tensor:
        probabilities, mean, variance = likelihood.compute_marker_moments(params, marker.index, rows.subject, rows.time)
        marker_params = params[marker.name]
        class_means = (
            compute_class_means(marker, marker_params, rows.fixed, rows.random),
            compute_marker_mean(marker, marker_params, mean, variance),
        )
        return torch.stack([(probabilities * means).sum(1) for means in class_means], 1)

    marginal, subject_specific = estimate_quantity(
        record,
        compute_fitted_values,
        likelihood.elements_per_evaluation + count_mean_elements(record, marker, len(rows.time)),
    ).numpy()
    observed = rows.value.numpy()
    return pd.DataFrame(
        {
            "subject": likelihood.cohort.ids[rows.subject.numpy()],
            "time": rows.time.numpy(),
            "marker": marker.terms.name,
            "observed": observed,
            "fitted_marginal": marginal,
            "fitted_subject": subject_specific,
            "residual_marginal": observed - marginal,
            "residual_subject": observed - subject_specific,
        }
    )


def _tabulate_by_marker(
    record: Record,
    newdata: Any,
    allow_implausible: bool,
    purpose: str,
    build_table: Callable[[Likelihood, Marker], pd.DataFrame],
) -> pd.DataFrame:
    markers = require_markers(record, purpose)

    def build_tables(likelihood: Likelihood) -> list[pd.DataFrame]:
        return [build_table(likelihood, marker) for marker in markers]

    if newdata is None:
        record.require_data(purpose)
        chunk_tables = parallel_map(build_tables, record.fitted.split_by_shard())
    else:
        cohort = NewData(record, newdata, allow_implausible).encode(outcome=False)
        chunk_tables = map_subject_chunks(record, cohort, 1, build_tables)
    return pd.concat(
        [chunk_table for marker_tables in zip(*chunk_tables, strict=True) for chunk_table in marker_tables],
        ignore_index=True,
    )
