"""Saved models: the archive, its limits, and migrations from earlier formats."""
