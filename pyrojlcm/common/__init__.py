"""Argument checks, limits, messages, warnings, threads and atomic files, which every package uses."""
