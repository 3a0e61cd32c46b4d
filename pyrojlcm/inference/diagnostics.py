"""Rank-normalised split R-hat and bulk effective sample size (Vehtari et al., 2021), for all quantities at once.

arviz-stats gives the same numbers, and the tests compare with it. Even its array interface imports xarray and
scipy.stats, which takes 0.75 s of CPU time: 8% of a default Bayesian fit of the PBC trial.
"""

from dataclasses import dataclass

import torch
from pyro.ops.stats import autocorrelation, gelman_rubin
from torch import Tensor

MAX_RHAT, MIN_ESS = 1.01, 400


@dataclass(frozen=True)
class Diagnosis:
    """The worst R-hat and bulk ESS, with the indices of the quantities that have them."""

    rhat: float
    ess: float
    max_rhat_index: int
    min_ess_index: int

    def format_summary(self) -> str:
        return f"R-hat at most {self.rhat:.3f}, bulk ESS at least {self.ess:.0f}"

    @property
    def passed(self) -> bool:
        return self.rhat <= MAX_RHAT and self.ess >= MIN_ESS

    @property
    def required_length_ratio(self) -> float:
        """The approximate factor by which the chain length must grow to pass."""
        return max(MIN_ESS / self.ess, (self.rhat - 1) / (MAX_RHAT - 1))


def diagnose_draws(draws: Tensor) -> Diagnosis:
    """Return the worst diagnostics of ``draws`` (chain, draw, quantity)."""
    chunk_results = [compute_rhat_and_ess(chunk) for chunk in draws.split(32, 2)]
    rhat, ess = (torch.cat(statistics) for statistics in zip(*chunk_results, strict=True))
    # Constant chains have zero variance, and so undefined diagnostics.
    rhat, ess = rhat.nan_to_num(99.0, 99.0).clamp(max=99), ess.nan_to_num(1.0)
    return Diagnosis(rhat.max().item(), ess.min().item(), int(rhat.argmax()), int(ess.argmin()))


def compute_rhat_and_ess(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return R-hat and bulk ESS, each (quantity,), of draws (chain, draw, quantity)."""
    half = draws.shape[1] // 2
    split = torch.cat([draws[:, :half], draws[:, -half:]]).permute(2, 0, 1).contiguous()
    median = split.flatten(1).quantile(0.5, 1)[:, None, None]
    bulk, folded = _compute_normal_scores(split), _compute_normal_scores((split - median).abs())
    return torch.maximum(gelman_rubin(bulk, 1, 2), gelman_rubin(folded, 1, 2)), _compute_ess(bulk)


def _compute_normal_scores(split: Tensor) -> Tensor:
    """Replace (quantity, chain, draw) by the normal quantiles of their ranks; ties share the mean rank."""
    ordered, order = split.flatten(1).sort()
    ranks = (torch.searchsorted(ordered, ordered) + torch.searchsorted(ordered, ordered, right=True) + 1).double() / 2
    scores = torch.special.ndtri((ranks - 3 / 8) / (ordered.shape[1] + 1 / 4))
    return torch.empty_like(scores).scatter_(1, order, scores).view_as(split)


def _compute_ess(split: Tensor) -> Tensor:
    """Sum the autocorrelations of (quantity, chain, draw) by Geyer's initial monotone sequence."""
    _, chain_count, length = split.shape
    variance = split.var(2, correction=0, keepdim=True)
    taper = 1 - torch.arange(length, dtype=torch.float64) / length
    covariance = (autocorrelation(split, 2).nan_to_num(0.0) * taper * variance).mean(1)
    within = variance.mean(1)
    correlation = 1 - (within * length / (length - 1) - covariance) / (within + split.mean(2).var(1, keepdim=True))
    correlation[:, 0] = 1
    pairs = correlation[:, : length // 2 * 2].unflatten(1, (-1, 2)).sum(2).clamp(min=0).cummin(1).values
    total_draw_count = split.new_tensor(chain_count * length)
    return total_draw_count / (2 * pairs.sum(1) - 1).clamp(min=1 / total_draw_count.log10())
