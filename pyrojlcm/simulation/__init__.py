"""Cohorts simulated from known models, in NumPy. Shares no code with the likelihood, so tests use it as an oracle."""

from pyrojlcm.simulation.cohort import Simulation, Truth
from pyrojlcm.simulation.matching import match_classes
from pyrojlcm.simulation.scenarios import SCENARIOS, simulate

__all__ = ["SCENARIOS", "Simulation", "Truth", "match_classes", "simulate"]
