"""Flags, residuals, the score test, predictive checks, Bayesian criteria and the ArviZ export."""
