"""A second optimum that fits nearly as well as the best one, and assigns the subjects differently."""

from dataclasses import dataclass

from pyrojlcm.backends.objective import Objective
from pyrojlcm.inference.quasi_newton import OptimizerState
from pyrojlcm.inference.relabelling import Relabeller

MAX_OBJECTIVE_GAP = (
    3.0  # at equal covariances such an optimum holds 5% of the posterior, as in the Bayesian mode's flag
)
MIN_REASSIGNED_FRACTION = 0.05


@dataclass(frozen=True)
class SecondaryOptimum:
    """An optimum's objective gap to the best, and the expected fraction of subjects that it reassigns."""

    objective_gap: float
    reassigned_fraction: float


def find_secondary_optimum(objective: Objective, optima: OptimizerState) -> SecondaryOptimum | None:
    """Return the best secondary optimum among ``optima``, which are sorted with the best first."""
    candidates = optima[optima.objective_values > optima.objective_values[0] - MAX_OBJECTIVE_GAP]
    if len(candidates) == 1:
        return None
    points = candidates.tensor
    posterior = objective.compute_class_posterior(Relabeller(objective, points[0], pinned=False)(points))
    reassigned_fractions = (posterior - posterior[0]).abs().sum(1).mean(1) / 2
    for value, fraction in zip(candidates.objective_values.tolist(), reassigned_fractions.tolist(), strict=True):
        if fraction > MIN_REASSIGNED_FRACTION:
            return SecondaryOptimum(float(candidates.objective_values[0]) - value, fraction)
    return None
