"""Baseline covariates whose distribution differs by class."""
