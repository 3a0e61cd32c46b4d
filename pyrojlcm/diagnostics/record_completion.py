"""Completion of a record with its class order, aggregate statistics and flags."""

from dataclasses import asdict, replace

import torch
from torch import Tensor

from pyrojlcm.backends.objective import Objective
from pyrojlcm.diagnostics.duplicate_classes import flag_duplicate_classes
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.renumbering import permute_classes
from pyrojlcm.estimates.spans import describe_spans
from pyrojlcm.models.factory import get_gate_inputs
from pyrojlcm.prediction.classification import describe_classification, estimate_class_posterior
from pyrojlcm.prediction.gate_curves import compute_gate_shares
from pyrojlcm.submodel.base import Flag

EMPTY_CLASS_SIZE = 1.5  # expected size below which a class is flagged as empty
SMALL_CLASS_SIZE = 10  # expected size below which a class is flagged as small, if it is also under 2%


def complete_record(record: Record, objective: Objective) -> Record:
    """Order the classes by decreasing share, and add the statistics and flags of the objective's cohort."""
    likelihood = (
        objective if objective.model is record.model else objective.build_variant(record.model)
    ).full_likelihood
    likelihood.adapt(record.estimate, refine=True)
    posterior = estimate_class_posterior(record, likelihood)
    if not record.labels_pinned:
        order = posterior.mean(1).argsort(descending=True, stable=True)
        if not torch.equal(order, order.sort().values):
            record, posterior = permute_classes(record, order.tolist()), posterior[order]
            likelihood.adapt(record.estimate)
    with torch.no_grad():
        loglik = likelihood.compute_log_likelihood(record.estimate).sum().item()
        record = replace(record, facts=record.facts | {"loglik": loglik})
        shares = compute_gate_shares(record, get_gate_inputs(likelihood.cohort, record.model.options))
        nonempty_classes = (posterior.sum(1) >= EMPTY_CLASS_SIZE).nonzero()[:, 0].tolist()
        flags = _flag_class_sizes(posterior)
        flags += flag_duplicate_classes(record, likelihood, posterior, shares, nonempty_classes)
        facts = {
            "classification": describe_classification(posterior, shares) | describe_spans(likelihood, record.estimate),
            "flags": [asdict(flag) for flag in flags + likelihood.collect_flags(record.estimate)],
        }
    completed_record = replace(record, facts=record.facts | facts)
    completed_record.__dict__["fitted"] = likelihood  # fills the cached property, so the cohort is not prepared again
    return completed_record


def _flag_class_sizes(posterior: Tensor) -> list[Flag]:
    """Flag empty and small classes, from their probabilities (class, unit)."""
    sizes, flags = posterior.sum(1).tolist(), []
    for class_index, size in enumerate(sizes):
        if size < EMPTY_CLASS_SIZE and len(sizes) > 1:
            flags.append(
                Flag(
                    "empty class", f"Class {class_index + 1} is empty ({size:.1f} expected members). Use fewer classes."
                )
            )
        elif size < min(SMALL_CLASS_SIZE, 0.02 * sum(sizes)):
            message = f"Class {class_index + 1} has only {size:.1f} expected members. Consider fewer classes."
            flags.append(Flag("small class", message))
    return flags
