"""LOO, WAIC and DIC. The pointwise unit is a subject, with its markers and event together."""

import math
from dataclasses import dataclass

import pandas as pd
from torch import Tensor

from pyrojlcm.diagnostics.arviz_bridge import compute_psis_loo, get_pareto_k_threshold
from pyrojlcm.diagnostics.draw_arrays import compute_pointwise_log_likelihood, select_draw_indices
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.inference.diagnostics import compute_rhat_and_ess

MAX_WAIC_VARIANCE = 0.4  # of a subject's log-likelihood, beyond which WAIC is biased
MIN_LOO_DRAW_COUNT = 40  # below which there are too few tail draws to fit the Pareto distribution


@dataclass(frozen=True, repr=False)
class BayesCriterion:
    """An estimate of how well the model predicts new subjects.

    Attributes
    ----------
    pointwise : Series
        Each subject's expected log predictive density. Compare two models by the differences of these.
    p : float
        The effective number of parameters.
    unreliable : Index
        The subjects so influential that the approximation fails for them.
    pareto_k : Series or None
        For LOO, each subject's diagnostic.
    """

    name: str
    pointwise: pd.Series
    p: float
    unreliable: pd.Index
    pareto_k: pd.Series | None = None

    @property
    def elpd(self) -> float:
        """The expected log predictive density; higher is better."""
        return float(self.pointwise.sum())

    @property
    def se(self) -> float:
        """The standard error of ``elpd``."""
        return math.sqrt(len(self.pointwise) * self.pointwise.var(ddof=0))

    @property
    def deviance(self) -> float:
        """``-2 * elpd``, on the scale of AIC; lower is better."""
        return -2 * self.elpd

    def __repr__(self) -> str:
        caveat = f"; unreliable for {len(self.unreliable)} of {len(self.pointwise)} subjects" * bool(
            len(self.unreliable)
        )
        estimates = f"elpd {self.elpd:.1f} (SE {self.se:.1f}), p {self.p:.1f}, deviance {self.deviance:.1f}"
        return f"{self.name}: {estimates}{caveat}"


def _compute_pointwise_terms(record: Record, name: str) -> tuple[Tensor, Tensor, pd.Index]:
    """Return the log-likelihoods (chain, draw, subject), the log of their mean likelihood (subject,), and the ids."""
    if record.draws is None:
        raise DataError(f"{name} needs posterior draws. Fit with mode='bayes', or compare point fits by aic or bic.")
    ids = record.require_data(name).cohort.ids.rename(record.model.encoder.subject)
    log_likelihood = compute_pointwise_log_likelihood(
        record, record.draws[:, select_draw_indices(record.draws, len(ids))]
    )
    return (
        log_likelihood,
        log_likelihood.logsumexp((0, 1)) - math.log(log_likelihood.shape[0] * log_likelihood.shape[1]),
        ids,
    )


def loo(record: Record) -> BayesCriterion:
    """Return leave-one-subject-out cross-validation by Pareto-smoothed importance sampling.

    The result has ``elpd``, ``se``, ``p``, ``deviance``, ``pointwise``, ``pareto_k`` and ``unreliable``.
    """
    log_likelihood, log_mean_likelihood, ids = _compute_pointwise_terms(record, "loo")
    if (draw_count := log_likelihood[..., 0].numel()) < MIN_LOO_DRAW_COUNT:
        raise DataError(
            f"loo needs at least {MIN_LOO_DRAW_COUNT} draws over all chains, got {draw_count}. Increase draws."
        )
    subsample = log_likelihood[..., :: max(1, len(ids) // 32)]
    efficiency = (compute_rhat_and_ess(subsample)[1].nanmean() / draw_count).nan_to_num(1.0).clamp(0.01, 1).item()
    pointwise, pareto_k = compute_psis_loo(log_likelihood.numpy(), efficiency)
    unreliable_ids = ids[pareto_k > get_pareto_k_threshold(draw_count)]
    p = float(log_mean_likelihood.sum()) - float(pointwise.sum())
    return BayesCriterion(
        "LOO", pd.Series(pointwise, ids, name="elpd"), p, unreliable_ids, pd.Series(pareto_k, ids, name="k")
    )


def waic(record: Record) -> BayesCriterion:
    """Return the widely applicable information criterion; the result is like ``loo``'s."""
    log_likelihood, log_mean_likelihood, ids = _compute_pointwise_terms(record, "waic")
    penalty = log_likelihood.var((0, 1))
    pointwise = pd.Series((log_mean_likelihood - penalty).numpy(), ids, name="elpd")
    return BayesCriterion("WAIC", pointwise, penalty.sum().item(), ids[penalty.numpy() > MAX_WAIC_VARIANCE])


def dic(record: Record) -> BayesCriterion:
    """Return the deviance information criterion as ``deviance``; the result is like ``loo``'s.

    It plugs in the posterior mean of each subject's likelihood, not of the parameters, so labels do not matter.
    """
    log_likelihood, log_mean_likelihood, ids = _compute_pointwise_terms(record, "dic")
    penalty = 2 * (log_mean_likelihood - log_likelihood.mean((0, 1)))
    return BayesCriterion(
        "DIC", pd.Series((log_mean_likelihood - penalty).numpy(), ids, name="elpd"), penalty.sum().item(), ids[:0]
    )
