"""The functions that a formula may call.

The stateful ones learn from the data: they read their options at the first call, and store the result in
``state``, as JSON. Their names and parameters are those of the formula language.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from formulaic import transforms as formulaic_transforms

from pyrojlcm.common.limits import MAX_TERMS, require_at_most
from pyrojlcm.common.messages import format_values
from pyrojlcm.data.columns import (
    Column,
    convert_to_categorical,
    format_level,
    is_categorical,
    list_used_levels,
    recode_levels,
)
from pyrojlcm.data.spline_bases import Basis, bs, ns, parse_flag, parse_size

ELEMENTWISE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    name: getattr(np, name)
    for name in ("abs", "ceil", "cos", "exp", "floor", "log", "log10", "log1p", "log2", "sin", "sqrt", "tanh")
}
PAIRWISE: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "maximum": np.maximum,
    "minimum": np.minimum,
    "pmax": np.maximum,
    "pmin": np.minimum,
}


def center(state: dict, x: np.ndarray, /) -> np.ndarray:
    if not state:
        state["mean"] = float(x.mean())
    return x - state["mean"]


def scale(state: dict, x: np.ndarray, /) -> np.ndarray:
    if not state:
        state.update(mean=float(x.mean()), sd=float(x.std(ddof=1)) if np.ptp(x) else 1.0)
    return (x - state["mean"]) / state["sd"]


def poly(state: dict, x: np.ndarray, /, degree: Any = 1, raw: Any = False) -> Basis:
    if not state:
        state.update(degree=parse_size(degree, "degree"), raw=parse_flag(raw, "raw"))
        if not state["raw"] and (distinct_count := len(pd.unique(x))) <= degree:
            raise ValueError(f"degree must be less than the number of distinct values, {distinct_count}")
    column_count = parse_size(state["degree"], "degree")
    if state["raw"]:
        return {str(power - 1): x**power for power in range(1, column_count + 1)}
    coefficients = {name: dict(enumerate(values)) for name, values in state.items() if isinstance(values, list)}
    values = np.asarray(formulaic_transforms.poly(x, column_count, _state=coefficients))
    state.update(
        {name: [float(by_degree[index]) for index in sorted(by_degree)] for name, by_degree in coefficients.items()}
    )
    return {str(power + 1): values[:, power] for power in range(column_count)}


def to_factor(state: dict, x: Column, /, levels: Any = None, ref: Any = None) -> Column:
    """Treat ``x`` as categories, optionally in the order of ``levels`` or with ``ref`` as the reference."""
    x = x if is_categorical(x) else convert_to_categorical(x)
    if not state:
        state["levels"] = _order_levels(list_used_levels(x), levels, ref)
    # Unseen levels go last, so that the design can reject them by the term's name.
    return recode_levels(x, list(dict.fromkeys(state["levels"] + list_used_levels(x))), "")


def _order_levels(observed: list[str], levels: Any, ref: Any) -> list[str]:
    """Return the levels with the reference first. A single value of ``levels`` is the reference."""
    require_at_most(len(observed), MAX_TERMS, "levels", "Group them, or use the column as a number.")
    if levels is not None and not isinstance(levels, list):
        if ref is not None:
            raise ValueError("two reference levels are given. Keep only ref=")
        levels, ref = None, levels
    order = observed if levels is None else [format_level(level) for level in levels]
    if not order or len(set(order)) < len(order):
        raise ValueError(f"levels must list each of {format_values(observed, 10)} once")
    # A subset of the subjects may lack a listed level, but then has no unlisted one.
    if (absent := [level for level in order if level not in observed]) and not set(observed) <= set(order):
        raise ValueError(
            f"levels lists {format_values(absent)}, but the column's levels are {format_values(observed, 10)}"
        )
    reference = order[0] if ref is None else format_level(ref)
    if reference not in observed:
        raise ValueError(f"the reference {reference!r} is not among the levels {format_values(observed, 10)}")
    return list(dict.fromkeys([reference, *order]))


def bind_options(function: str, positional: list, keywords: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the options of a call by parameter name, rejecting any that ``function`` would not use."""
    parameters = list(inspect.signature(STATEFUL[function]).parameters)[2:]
    by_spelling = {_R_SPELLINGS.get(name, name): name for name in parameters}
    if len(positional) > len(parameters) or any(name not in by_spelling for name, _ in keywords):
        accepted = f"the options {format_values(by_spelling, 10)}" if parameters else "no options"
        raise ValueError(f"{function}() takes a column and {accepted}")
    options = dict(zip(parameters, positional, strict=False))
    for name, value in keywords:
        if by_spelling[name] in options:
            raise ValueError(f"the option {name} is given twice")
        options[by_spelling[name]] = value
    return options


_R_SPELLINGS = {"boundary_knots": "Boundary.knots"}
STATEFUL: dict[str, Callable[..., Any]] = {
    "center": center,
    "scale": scale,
    "poly": poly,
    "bs": bs,
    "ns": ns,
    "cr": ns,
    "C": to_factor,
    "factor": to_factor,
    "as.factor": to_factor,
}
FUNCTIONS = ("I", *ELEMENTWISE, *PAIRWISE, *STATEFUL)
