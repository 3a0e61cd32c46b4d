"""The failed checks that the report lists beside the fit's flags."""

import pandas as pd

from pyrojlcm.diagnostics.score_test import SIGNIFICANCE_LEVEL, describe_rejection
from pyrojlcm.evaluation.selection import CHOICE_MESSAGES
from pyrojlcm.reporting.plot_context import PlotContext


def list_failed_checks(context: PlotContext, selection: pd.DataFrame | None) -> list[dict[str, str]]:
    """Return flags for a rejecting score test, each small predictive p-value, and each caveat on the choice of G."""
    flags, G = [], context.record.model.G
    if context.score_test is not None and context.score_test.pvalue < SIGNIFICANCE_LEVEL:
        flags.append(describe_rejection(context.score_test.pvalue))
    if context.reports_predictive_checks:
        for check, outcome, group, pvalue in context.predictive_checks.pvalues.itertuples(index=False):
            if pvalue < SIGNIFICANCE_LEVEL:
                scope = "overall" if group == "overall" else f"in class {group}"
                message = f"The model does not reproduce the data {scope} ({check}: {outcome}; p = {pvalue:.3f})."
                flags.append({"kind": "predictive check fails", "message": message})
    if selection is not None and "flags" in selection:
        kinds = str(selection["flags"].get(G, "")).split(", ")
        flags += [
            {"kind": kind, "message": CHOICE_MESSAGES[kind].format(G=G)} for kind in kinds if kind in CHOICE_MESSAGES
        ]
    return flags
