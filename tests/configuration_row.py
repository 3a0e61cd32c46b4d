"""One row of the table of configurations."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import pyrojlcm as pj


@dataclass
class Configuration:
    """A simulated cohort and the model to fit to it.

    ``simulate()`` returns the visits, with the true class in the column ``truth``. ``formulas`` are JointData's
    arguments and ``options`` are fit's, G included. ``truth`` maps (submodel, term, class[, marker or cause]) to true
    values, and ``misclassified`` bounds the fraction of subjects assigned to the wrong class.
    """

    simulate: Callable
    formulas: dict
    options: dict
    truth: dict = field(default_factory=dict)
    misclassified: float = 0.05

    @cached_property
    def visits(self):
        return self.simulate()

    @cached_property
    def data(self):
        return pj.JointData(self.visits, **self.formulas)
