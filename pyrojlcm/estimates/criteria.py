"""Information criteria and entropy. The sample size is the number of subjects."""

import math

from pyrojlcm.estimates.record import Record


def compute_criteria(record: Record) -> dict[str, float]:
    """Return ``aic``, ``bic``, ``sabic``, ``icl`` and the normalised ``entropy``."""
    facts, G = record.facts, record.model.G
    deviance, parameter_count, subject_count = -2 * facts["loglik"], facts["n_parameters"], facts["data"]["subjects"]
    total_entropy, unit_count = facts["classification"]["uncertainty"], facts["classification"]["units"]
    bic = deviance + parameter_count * math.log(subject_count)
    return {
        "aic": deviance + 2 * parameter_count,
        "bic": bic,
        "sabic": deviance + parameter_count * math.log((subject_count + 2) / 24),
        "icl": bic + total_entropy,
        "entropy": 1 - total_entropy / (unit_count * math.log(G)) if G > 1 else 1.0,
    }
