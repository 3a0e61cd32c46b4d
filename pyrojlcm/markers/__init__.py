"""Repeated markers: the linear mixed model in each class, and its link."""
