"""Format 1 to 2: formulas and their fitted transforms."""

from typing import Any

import numpy as np
from formulaic.transforms import natural_cubic_spline
from scipy.interpolate import make_interp_spline

from pyrojlcm.common.limits import MAX_BASIS_SIZE, require_at_most
from pyrojlcm.data.formulas import expand_terms, split_sides


def migrate_formulas(members: dict[str, Any]) -> None:
    """Convert the members of a format 1 file in place."""
    encoder = members["model.json"]["encoder"]
    arguments, state = encoder["arguments"], encoder["state"]
    state["format1"] = True
    for name in ("longitudinal", "mixture", "random"):
        value = arguments[name]
        if isinstance(value, list):
            arguments[name] = [_preserve_intercept(formula, name) for formula in value]
        else:
            arguments[name] = _preserve_intercept(value, name)
    for design in (*(design for pair in state["markers"] for design in pair), state["membership"], state["hazard"]):
        for call, transform_state in design["transforms"].items():
            design["transforms"][call] = _convert_transform(call, transform_state, design["bases"])


def _preserve_intercept(formula: str | None, argument: str) -> str | None:
    """Format 1 ignored a 0 or -1 inside parentheses."""
    if formula is None:
        return None
    terms, has_intercept = expand_terms(split_sides(formula, argument)[1])
    had_intercept = any(not term.factors for term in terms)
    return formula if had_intercept == has_intercept else f"{formula} {'+' if had_intercept else '-'} 1"


def _convert_transform(call: str, transform_state: dict, bases: dict[str, list[str]]) -> dict:
    function = call.partition("(")[0].strip("`").removeprefix("np.")
    if function not in ("poly", "bs", "ns", "cr"):
        return transform_state
    column_count = len(next(names for factor, names in bases.items() if call in factor))
    require_at_most(max(column_count, len(transform_state.get("knots", ()))), 4 * MAX_BASIS_SIZE, "knots")
    if function == "poly":
        return transform_state | {"degree": column_count, "raw": not transform_state}
    if function == "bs":
        coefficients = np.eye(column_count + 1)[:, 1:].tolist()
        degree = len(transform_state["knots"]) - column_count - 2
        return {"knots": transform_state["knots"], "degree": degree, "coefficients": coefficients}
    # The centered natural splines of format 1 are determined by their values at the knots.
    if "sd" in transform_state:  # df=1
        knots, values = transform_state["mean"] + np.array([0.0, transform_state["sd"]]), np.array([[0.0], [1.0]])
    else:
        knots = np.array(transform_state["knots"])
        state = transform_state | {"constraints": np.array(transform_state["constraints"])}
        basis = natural_cubic_spline(knots, knots=knots[1:-1], constraints="center", _state=state)
        values = np.column_stack(list(basis.values()))
    spline = make_interp_spline(knots, values, bc_type="natural")
    return {"knots": spline.t.tolist(), "degree": 3, "coefficients": spline.c.tolist()}
