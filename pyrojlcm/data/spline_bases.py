"""``bs()`` and ``ns()``, with the bases of R's splines package.

The ``state`` of either is a vector-valued B-spline: ``knots``, ``degree`` and (B-spline, column) ``coefficients``.
"""

from typing import Any

import numpy as np
from scipy.interpolate import BSpline

from pyrojlcm.common.limits import MAX_BASIS_SIZE, require_at_most
from pyrojlcm.common.messages import format_values

type Basis = dict[str, np.ndarray]  # the columns of a spline or polynomial, by name


def bs(
    state: dict,
    x: np.ndarray,
    /,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    intercept: Any = False,
    boundary_knots: Any = None,
) -> Basis:
    """B-splines, which continue as polynomials beyond the boundary knots."""
    if not state:
        degree, dropped_count = parse_size(degree, "degree"), int(not parse_flag(intercept, "intercept"))
        vector = _build_knot_vector(x, df, knots, boundary_knots, degree, degree + 1 - dropped_count)
        _store_spline(state, x, vector, degree, np.eye(len(vector) - degree - 1)[:, dropped_count:], dropped_count)
    return _name_columns(_build_spline(state)(x))


def ns(
    state: dict, x: np.ndarray, /, df: Any = None, knots: Any = None, intercept: Any = False, boundary_knots: Any = None
) -> Basis:
    """Natural cubic splines, which are linear beyond the boundary knots."""
    if not state:
        if df is None and knots is None:
            raise ValueError("pass either df or knots")
        dropped_count = int(not parse_flag(intercept, "intercept"))
        vector = _build_knot_vector(x, df, knots, boundary_knots, 3, 2 - dropped_count)
        retained = np.eye(len(vector) - 4)[:, dropped_count:]
        # The columns span the null space of the second derivative at both boundary knots.
        curvature = BSpline(vector, retained, 3)(vector[[0, -1]], nu=2)
        null_space = np.linalg.qr(curvature.T, mode="complete").Q[:, 2:]
        _store_spline(state, x, vector, 3, retained @ null_space, dropped_count, natural=True)
    return _name_columns(_evaluate_natural(state, x))


def parse_size(value: Any, name: str) -> int:
    if not isinstance(value, float | int) or not 1 <= value <= MAX_BASIS_SIZE or value != int(value):
        raise ValueError(f"{name} must be a whole number from 1 to the limit of {MAX_BASIS_SIZE}")
    return int(value)


def parse_flag(value: Any, name: str) -> bool:
    if not isinstance(value, float | int) or value not in (0, 1):
        raise ValueError(f"{name} must be TRUE or FALSE, without quotes")
    return bool(value)


def _parse_knots(knots: Any, name: str) -> np.ndarray:
    values = knots if isinstance(knots, list) else [knots]
    require_at_most(len(values), MAX_BASIS_SIZE, "knots")
    if not all(isinstance(value, float) and np.isfinite(value) for value in values):
        raise ValueError(f"{name} must be finite numbers, such as c(1, 4)")
    return np.sort(np.array(values, dtype=np.float64))


def _build_knot_vector(x: np.ndarray, df: Any, knots: Any, boundary_knots: Any, degree: int, min_df: int) -> np.ndarray:
    """Return the interior knots between repeated boundary knots. ``min_df`` is the column count without any."""
    if not np.ptp(x):
        raise ValueError("the column is constant, so the term must be removed")
    boundary = (
        np.array([x.min(), x.max()]) if boundary_knots is None else _parse_knots(boundary_knots, "Boundary.knots")
    )
    if len(boundary) != 2 or boundary[0] == boundary[1]:
        raise ValueError("Boundary.knots must be two different numbers")
    lower, upper = boundary
    interior_count = 0 if df is None else parse_size(df, "df") - min_df
    if knots is not None:
        interior = _parse_knots(knots, "knots")
        if df is not None and interior_count != len(interior):
            raise ValueError(f"these knots give df={min_df + len(interior)}, not {df:g}. Pass either df or knots")
        if len(outside := interior[(interior <= lower) | (interior >= upper)]):
            raise ValueError(
                f"knots must lie strictly between the boundary knots {lower:g} and {upper:g}, but include "
                f"{_format_knots(outside)}. Remove those knots"
            )
    elif interior_count < 0:
        raise ValueError(f"df must be at least {min_df} for a spline of degree {degree}")
    else:
        interior = _compute_quantile_knots(x[(x >= lower) & (x <= upper)], interior_count, lower, upper)
    return np.r_[[lower] * (degree + 1), interior, [upper] * (degree + 1)]


def _compute_quantile_knots(x: np.ndarray, count: int, lower: float, upper: float) -> np.ndarray:
    if not len(x):
        raise ValueError(f"no value lies between Boundary.knots {lower:g} and {upper:g}")
    knots = np.quantile(x, np.linspace(0, 1, count + 2)[1:-1])
    # As in R, a quantile that equals a boundary knot moves an eighth of the distance to the next knot.
    for bound in (lower, upper):
        if (is_tied := knots == bound).any():
            if is_tied.all():
                raise ValueError(
                    f"{np.mean(x == bound):.0%} of the values are tied at {bound:g}, so every quantile knot equals "
                    "that boundary knot. Pass knots= between the other values"
                )
            others = knots[~is_tied]
            knots[is_tied] += (others[np.abs(others - bound).argmin()] - bound) / 8
    return knots


def _store_spline(
    state: dict,
    x: np.ndarray,
    knots: np.ndarray,
    degree: int,
    coefficients: np.ndarray,
    dropped_count: int,
    natural: bool = False,
) -> None:
    """Fill ``state``, unless the distinct values of ``x`` cannot identify every column."""
    spline = {"knots": knots.tolist(), "degree": degree, "coefficients": coefficients.tolist()}
    distinct = np.unique(x)
    basis = _evaluate_natural(spline, distinct) if natural else _build_spline(spline)(distinct)
    if np.linalg.matrix_rank(basis - dropped_count * basis.mean(0)) < basis.shape[1]:
        raise ValueError(
            f"{len(distinct)} distinct values cannot identify {basis.shape[1]} spline columns with knots at "
            f"{_format_knots(knots[degree : len(knots) - degree])}: knots are tied, or too few values lie between "
            "them. Reduce df, or pass knots= that have values between them"
        )
    state.update(spline)


def _build_spline(state: dict) -> BSpline:
    return BSpline(state["knots"], state["coefficients"], parse_size(state["degree"], "degree"))


def _evaluate_natural(state: dict, x: np.ndarray) -> np.ndarray:
    spline, clipped = _build_spline(state), x.clip(state["knots"][0], state["knots"][-1])
    values, is_outside = spline(clipped), clipped != x
    values[is_outside] += spline(clipped[is_outside], nu=1) * (x - clipped)[is_outside, None]
    return values


def _name_columns(values: np.ndarray) -> Basis:
    return {str(index): column for index, column in enumerate(values.T, 1)}


def _format_knots(knots: np.ndarray) -> str:
    return format_values([float(f"{knot:.4g}") for knot in knots], 10)
