"""Intervals for class probabilities and class shares, from posterior draws or those of the Laplace approximation."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.common.arguments import get_tail_probabilities
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.uncertainty import map_subject_chunks
from pyrojlcm.models.factory import get_gate_inputs
from pyrojlcm.prediction.classification import build_unit_index, encode_given_data, estimate_class_posterior

DRAW_COUNT = 1000


def class_intervals(
    record: Record,
    newdata: Any = None,
    given: str | None = None,
    landmark: float | None = None,
    level: float = 0.95,
    *,
    allow_implausible: bool = False,
) -> pd.DataFrame:
    """Return each class probability, with an interval for the uncertainty of the parameters.

    Parameters
    ----------
    newdata : DataFrame, path or (visits, subjects), optional
        By default the fitted subjects, given all their data.
    given : {"markers", "covariates", "all"}, optional
        The data in ``newdata`` to condition on, as in ``predict_class``.
    landmark : float, optional
        Later visits in ``newdata`` are ignored, and by default its subjects are event-free then.
    allow_implausible : bool
        As in ``predict_risk``.

    Returns
    -------
    DataFrame
        Columns ``subject``, ``class``, ``mean``, ``lower`` and ``upper``, and ``time`` if classes switch. ``mean`` is
        the posterior mean or, outside Bayesian mode, the probability at the estimate.
    """
    tails = get_tail_probabilities(level)
    if newdata is not None:
        cohort = encode_given_data(record, newdata, given, landmark, allow_implausible)
    elif given in (None, "all") and landmark is None:
        cohort = record.require_data("class_intervals without newdata").cohort
    else:
        raise DataError("given and landmark apply to newdata. Pass the fitted table as newdata to use them on it.")
    chunk_results = map_subject_chunks(
        record,
        cohort,
        2 * DRAW_COUNT,
        lambda likelihood: (likelihood, _compute_unit_intervals(record, likelihood, tails)),
    )
    likelihoods, chunk_columns = zip(*chunk_results, strict=True)
    units = pd.concat(
        [build_unit_index(likelihood).to_frame(index=False) for likelihood in likelihoods], ignore_index=True
    )
    G = record.model.G
    table = units.set_axis(["subject", "time"][: units.shape[1]], axis=1).loc[units.index.repeat(G)]
    columns = {name: np.concatenate([chunk[name] for chunk in chunk_columns]) for name in chunk_columns[0]}
    return table.assign(**{"class": np.tile(np.arange(1, G + 1), len(units))}, **columns).reset_index(drop=True)


@torch.no_grad()
def _compute_unit_intervals(
    record: Record, likelihood: Likelihood, tails: tuple[float, float]
) -> dict[str, np.ndarray]:
    batches = record.iterate_param_batches(record.sample_points(DRAW_COUNT), likelihood.elements_per_evaluation)
    draws = torch.cat([likelihood.compute_class_posterior(params).float() for params in batches])
    return _summarize_draws(estimate_class_posterior(record, likelihood).T.flatten(), draws.mT.flatten(1), tails)


def _summarize_draws(mean: Tensor, draws: Tensor, tails: tuple[float, float]) -> dict[str, np.ndarray]:
    """Return central intervals of ``draws`` (draw, row), extended to include ``mean``, as needed near 0 and 1."""
    lower, upper = np.quantile(draws.numpy(), tails, axis=0)
    return {"mean": mean.numpy(), "lower": np.minimum(lower, mean.numpy()), "upper": np.maximum(upper, mean.numpy())}


@torch.no_grad()
def compute_mean_gate_shares(record: Record, points: Tensor) -> Tensor:
    """Return the gate's shares averaged over the fitted cohort, (point, class); constant shares need no rows."""
    model, membership = record.model, record.model.membership
    if membership.terms or membership.has_network:
        cohort = record.require_data("Averaging the gate over its inputs").cohort
        inputs = get_gate_inputs(cohort, model.options)
    else:
        inputs = membership.input_sd[None]
    prepared, batches = membership.prepare(inputs), record.iterate_param_batches(points, 10 * len(inputs))
    return torch.cat(
        [membership.compute_class_log_probs(params["membership"], prepared).exp().mean(2) for params in batches]
    )


@torch.no_grad()
def share_intervals(record: Record, level: float = 0.95) -> pd.DataFrame:
    """Return each class's share with an interval: columns ``kind``, ``class``, ``mean``, ``lower`` and ``upper``.

    The kind ``"gate"`` is the gate's share, averaged over the cohort's covariates: the population's share, before any
    delayed entry. ``"posterior"`` is the mean class probability of the fitted subjects themselves, and needs the rows.
    """
    tails, classes = get_tail_probabilities(level), np.arange(1, record.model.G + 1)

    def compute_posterior_shares(record: Record, points: Tensor) -> Tensor:
        batches = record.iterate_param_batches(points, record.fitted.elements_per_evaluation)
        return torch.cat([record.fitted.compute_class_posterior(params).mean(2) for params in batches])

    functions_by_kind = {"gate": compute_mean_gate_shares} | (
        {} if record.data is None else {"posterior": compute_posterior_shares}
    )
    tables = [
        {"kind": kind, "class": classes}
        | _summarize_draws(
            compute_shares(record, record.get_central_points()).mean(0),
            compute_shares(record, record.sample_points(DRAW_COUNT)),
            tails,
        )
        for kind, compute_shares in functions_by_kind.items()
    ]
    return pd.concat(map(pd.DataFrame, tables), ignore_index=True)
