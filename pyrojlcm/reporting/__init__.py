"""Plots and the HTML report. matplotlib is imported with these modules, which load on first use."""
