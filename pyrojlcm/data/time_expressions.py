"""How a formula's factor depends on time: its dates, and the points at which it is not smooth."""

import ast
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass

import numpy as np

from pyrojlcm.data.columns import Column
from pyrojlcm.data.expressions import Expression

type AffineForm = dict[str, float]  # coefficients by column; the key "" holds the constant
_MAXIMA, _MINIMA = ("pmax", "maximum"), ("pmin", "minimum")


@dataclass(frozen=True)
class Branch:
    """A piecewise constant function of time that changes wherever one node of a factor may be non-smooth."""

    evaluate: Callable[[Mapping[str, Column]], np.ndarray]
    is_monotone: bool


def find_dates(factor: Expression, time: str, clock_slopes: Mapping[str, float]) -> dict[str, AffineForm]:
    """Return the columns at which ``factor`` changes, as ``date`` in ``I(time >= date)`` or ``pmax(time - date, 0)``.

    Each maps to the time of the change, as a function of the columns. ``clock_slopes`` holds the slope of each
    column that is linear in time, including ``time`` itself.
    """
    dates = {}
    for node in ast.walk(factor.tree):
        function = factor.get_function(node) if isinstance(node, ast.Call) else ""
        if not (isinstance(node, ast.Compare) or function in _MAXIMA + _MINIMA):
            continue
        left, right = factor.list_operands(node)
        form = _get_affine_form(factor, ast.BinOp(left, ast.Sub(), right))
        if not form or not (slope := sum(form.get(name, 0.0) * clock_slopes[name] for name in clock_slopes)):
            continue
        change_time = {name: -coefficient / slope for name, coefficient in form.items()}
        change_time[time] = change_time.get(time, 0.0) + 1
        names = [name for name, coefficient in change_time.items() if coefficient > 0 and name]
        names = [name for name in names if name not in clock_slopes]
        # An infinitely late date must leave a maximum or minimum finite.
        is_finite = not function or ((slope > 0) == (function in _MAXIMA)) == (set(names) <= factor.list_columns(left))
        if len(names) == 1 and is_finite:
            dates[names[0]] = {name: coefficient for name, coefficient in change_time.items() if coefficient}
    return dates


def is_piecewise_constant(factor: Expression, clocks: Set[str], node: ast.expr | None = None) -> bool:
    """Return whether a factor is constant between its breakpoints while the ``clocks`` columns advance."""
    node = node or factor.tree
    if _is_step(factor, node) or not clocks & factor.list_columns(node):
        return True
    operands = factor.list_operands(node)
    return bool(operands) and all(is_piecewise_constant(factor, clocks, operand) for operand in operands)


def list_branches(
    factor: Expression, clocks: Set[str], state: dict, node: ast.expr | None = None, in_step: bool = False
) -> Iterator[Branch]:
    """Yield the branches of a factor, inner nodes first, so that each is continuous between earlier breakpoints."""
    node = node or factor.tree
    if not clocks & factor.list_columns(node):
        return
    operands = factor.list_operands(node)
    for operand in operands:
        yield from list_branches(factor, clocks, state, operand, in_step or _is_step(factor, node))
    if (select := _get_branch_selector(factor, node, state, in_step)) is None:
        return

    def evaluate(table: Mapping[str, Column]) -> np.ndarray:
        values = [factor.evaluate(table, state, operand) for operand in operands]
        if not all(isinstance(value, np.ndarray | np.floating) for value in values):  # a comparison of categories
            return np.asarray(factor.evaluate(table, state, node))
        with np.errstate(all="ignore"):
            return np.nan_to_num(select(*values))

    yield Branch(evaluate, all(_get_affine_form(factor, operand) is not None for operand in operands))


def _get_branch_selector(factor: Expression, node: ast.expr, state: dict, in_step: bool) -> Callable | None:
    """Return the function of a node's operands that identifies its smooth, monotone branch."""
    function = factor.get_function(node) if isinstance(node, ast.Call) else ""
    operator = node.op if isinstance(node, ast.BinOp) else None
    if isinstance(node, ast.Compare) or function in _MAXIMA + _MINIMA:
        return np.greater
    if function in ("floor", "ceil"):
        return np.floor
    if isinstance(operator, ast.Mod):
        return np.floor_divide
    if function in ("sin", "cos"):
        return lambda angle: angle // (np.pi / 2)
    if function == "abs" or (in_step and isinstance(operator, ast.Pow)):
        return lambda value, *_: value > 0
    if function == "bs" and (spline := state[factor.unparse(node)])["degree"] < 3:
        return lambda value: np.searchsorted(spline["knots"][1 + spline["degree"] : -1 - spline["degree"]], value)
    return None


def _is_step(factor: Expression, node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) or (
        isinstance(node, ast.Call) and factor.get_function(node) in ("floor", "ceil")
    )


def _get_affine_form(factor: Expression, node: ast.expr) -> AffineForm | None:
    """Return a node's coefficients, or None unless it is affine in the columns."""
    match node:
        case ast.Name():
            return {factor.get_name(node): 1.0}
        case ast.Constant(value=int() | float() as number):
            return {"": float(number)}
        case ast.Call(args=[operand]) if factor.get_function(node) == "I":
            return _get_affine_form(factor, operand)
        case ast.UnaryOp(op=ast.USub()):
            return _get_affine_form(factor, ast.BinOp(ast.Constant(0), ast.Sub(), node.operand))
        case ast.BinOp():
            left, right = _get_affine_form(factor, node.left), _get_affine_form(factor, node.right)
            return None if left is None or right is None else _combine_forms(left, node.op, right)
    return None


def _combine_forms(left: AffineForm, operator: ast.operator, right: AffineForm) -> AffineForm | None:
    if isinstance(operator, ast.Add | ast.Sub):
        sign = 1 if isinstance(operator, ast.Add) else -1
        return {name: left.get(name, 0.0) + sign * right.get(name, 0.0) for name in left | right}
    if isinstance(operator, ast.Mult) and left.keys() == {""}:
        left, right = right, left
    if isinstance(operator, ast.Mult | ast.Div) and right.keys() == {""} and right[""]:
        multiplier = right[""] if isinstance(operator, ast.Mult) else 1 / right[""]
        return {name: coefficient * multiplier for name, coefficient in left.items()}
    return None
