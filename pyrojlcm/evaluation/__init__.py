"""Choosing between models, and measuring how well they predict."""
