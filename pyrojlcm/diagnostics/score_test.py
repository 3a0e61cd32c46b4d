"""The score test of conditional independence (Jacqmin-Gadda, Proust-Lima, Taylor and Commenges, 2010)."""

import torch
from torch import Tensor

from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.wald import ChiSquareTest, compute_chi_square_test
from pyrojlcm.events.submodel import Survival
from pyrojlcm.marginalization.closed_form import Integrator
from pyrojlcm.marginalization.shard import Shard
from pyrojlcm.submodel.params import ModelParams

SIGNIFICANCE_LEVEL = 0.05


def describe_rejection(pvalue: float) -> dict[str, str]:
    """Return the flag of a score test that rejects."""
    message = (
        f"The score test rejects conditional independence (p = {pvalue:.2g}): the random effects still predict the "
        "event. Consider more classes, or association=."
    )
    return {"kind": "score test rejects", "message": message}


def find_untestable_reason(record: Record) -> str | None:
    """Return the reason why the score test does not apply to the model, or None if it applies."""
    model = record.model
    if model.survival is None or not any(marker.terms.random for marker in model.markers):
        return "The score test needs an event, and a marker with random effects."
    if model.options.association:
        return "With association= the dependence is in the model: test its 'association' terms with wald_test."
    if model.options.switching:
        return "The score test needs one class per subject. With switching=, fit association= and use wald_test."
    return None


@torch.no_grad()
def score_test(record: Record) -> ChiSquareTest:
    """Test whether the markers' random effects still predict the event, given the class.

    A small p-value indicates that the classes do not explain all the dependence: try more classes, or ``association=``.

    Returns
    -------
    ChiSquareTest
        With ``statistic``, ``df`` (random effects times causes) and ``pvalue``.
    """
    if reason := find_untestable_reason(record):
        raise DataError(reason)
    record.require_data("score_test")
    scores = record.fitted.map_shards(_compute_scores, record.estimate).T
    scores = scores / scores.norm(dim=0).clamp(min=1e-150)
    total, centered = scores.sum(0), scores - scores.mean(0)
    # A variance of 0 makes the effects collinear, which reduces the degrees of freedom.
    return compute_chi_square_test(total, centered.T @ centered)


def _compute_scores(integrator: Integrator, params: ModelParams, shard: Shard) -> Tensor:
    """Return the posterior mean of martingale residual times random effect, (cause * effect, subject)."""
    posteriors = [integrator.compute_effects_posterior(params, shard, name) for name in integrator.markers]
    weighted_effects = torch.cat([class_probs[0, :, None] * mean[0] for class_probs, mean, _ in posteriors], 1)
    residuals = _compute_martingale_residuals(integrator, params, shard)
    return (residuals[:, :, None] * weighted_effects).sum(1).flatten(0, 1)


def _compute_martingale_residuals(integrator: Integrator, params: ModelParams, shard: Shard) -> Tensor:
    """Return each event indicator minus its cumulative hazard, (cause, class or 1, subject)."""
    survival, follow_up = integrator.outcomes[Survival.name], shard.outcomes[Survival.name]
    assert isinstance(survival, Survival)
    indicators = [0] * len(survival.causes) if follow_up.event_indicator is None else follow_up.event_indicator
    residuals = [
        indicator - survival.compute_cause_terms(params[survival.name], follow_up, cause)[0][0]
        for cause, indicator in enumerate(indicators)
    ]
    return torch.stack(torch.broadcast_tensors(*residuals))
