"""Detection of pairs of classes whose outcome distributions are indistinguishable."""

from itertools import combinations

import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.wald import ChiSquareTest
from pyrojlcm.submodel.base import Flag

MAX_DUPLICATE_DENSITY_DIFFERENCE = 0.04  # mean relative difference between two classes' outcome densities
MIN_GATE_EXPLAINED_VARIANCE = 0.5  # of the class indicator within a pair, above which the gate separates the pair
MERGE_SIGNIFICANCE_LEVEL = 0.001  # strict, since the optimiser maximises the difference that is tested


def flag_duplicate_classes(
    record: Record, likelihood: Likelihood, posterior: Tensor, shares: Tensor, nonempty_classes: list[int]
) -> list[Flag]:
    """Flag duplicates among ``nonempty_classes``, from ``posterior`` and the gate's ``shares`` (class, unit).

    The merge test is skipped for classes whose order the user determined: they may be meaningful with similar outcomes.
    """
    uniform_gate_params = {name: torch.zeros_like(value) for name, value in record.estimate["membership"].items()}
    outcome_posterior = likelihood.compute_class_posterior(record.estimate | {"membership": uniform_gate_params})[0]
    flags = []
    for g, h in combinations(nonempty_classes, 2):
        pair_posterior = posterior[g] + posterior[h]
        relative_difference = (outcome_posterior[g] - outcome_posterior[h]).abs() / (
            outcome_posterior[g] + outcome_posterior[h]
        ).clamp(min=1e-300)
        is_gate_separated = (
            not record.labels_pinned and _compute_explained_variance(shares[g], shares[h]) > MIN_GATE_EXPLAINED_VARIANCE
        )
        if pair_posterior @ relative_difference < MAX_DUPLICATE_DENSITY_DIFFERENCE * pair_posterior.sum():
            description = "are duplicates: no outcome tells them apart. Use fewer classes."
        elif (
            is_gate_separated
            and (pvalue := _test_class_merge(record, likelihood, posterior, [g, h]).pvalue) > MERGE_SIGNIFICANCE_LEVEL
        ):
            # Duplicate classes let a linear gate approximate a nonlinear one, so every criterion can prefer them.
            description = (
                f"may be duplicates: the gate tells them apart, but their outcomes differ little (p = {pvalue:.2g}). "
                "Try fewer classes, and let a neural gate follow any curve in their shares."
            )
        else:
            continue
        flags.append(Flag("duplicate classes", f"Classes {g + 1} and {h + 1} {description}"))
    return flags


def _compute_explained_variance(first_shares: Tensor, second_shares: Tensor) -> float:
    """Return the proportion of the variance of the class indicator within a pair that the gate explains."""
    residual_variance = (first_shares * second_shares / (first_shares + second_shares).clamp(min=1e-300)).sum()
    return (
        1
        - (residual_variance * (first_shares + second_shares).sum() / (first_shares.sum() * second_shares.sum())).item()
    )


def _test_class_merge(record: Record, likelihood: Likelihood, posterior: Tensor, pair: list[int]) -> ChiSquareTest:
    """Set both classes' outcome parameters to their weighted mean, and test the decrease in log-likelihood.

    Nothing is refitted, so the statistic is an upper bound on the likelihood ratio, and favours distinct classes.
    """
    model, class_sizes = record.model, posterior[pair].sum(1)
    site_values = model.layout.unpack(model.canonicalize(record.point[None]))
    for slot in model.class_specific_slots:
        class_values = site_values[slot.submodel][slot.site.name]
        class_values[:, pair] = (class_sizes / class_sizes.sum() @ class_values[:, pair])[:, None]
    merged_params = model.unpack_params(model.layout.pack(site_values, 1))
    loss = record.facts["loglik"] - likelihood.compute_log_likelihood(merged_params).sum()
    return ChiSquareTest(2 * loss.clamp(min=0).item(), sum(slot.site.size for slot in model.class_specific_slots))
