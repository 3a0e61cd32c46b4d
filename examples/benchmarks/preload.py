"""Imported by the fork server, so that timed processes start with the package and torch loaded."""

from pyrojlcm import load, select  # noqa: F401
