"""One factor of a formula, such as ``log(x + 1)``.

A formula may come from a saved file, so it never reaches ``eval``: its syntax tree is checked against an allowlist and
then interpreted here.
"""

import ast
import copy
import re
from collections.abc import Mapping
from functools import reduce
from itertools import permutations
from typing import Any

import numpy as np

from pyrojlcm.common.messages import format_values
from pyrojlcm.data import transforms
from pyrojlcm.data.columns import Column, format_level, is_categorical
from pyrojlcm.data.spline_bases import Basis
from pyrojlcm.data.ties import is_tied
from pyrojlcm.errors import DataError

TOKEN = re.compile(
    r"""(?P<text>"[^"\\\n]*"|'[^'\\\n]*')|(?P<quoted>`[^`]+`)"""
    r"|(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<name>[^\W\d][\w.\u0300-\u036f]*)|(?P<symbol>\*\*|[=!<>]=|&&|\|\||\S)"
)
INFINITE_DATE = 1e100  # an empty date; finite, so that I(time >= date):I(time - date) is 0
_SPELLINGS = {"^": "**", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "TRUE": "True", "FALSE": "False"}
_KEYWORDS = ("and", "or", "not", "True", "False")
_SYMBOLS = ("+", "-", "*", "/", "**", "%", "(", ")", "[", "]", ",", "=", "==", "!=", "<", "<=", ">", ">=")
_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


class Expression:
    """A validated expression.

    Attributes
    ----------
    label : str
        Its name in results, spaced as formulaic spaces it.
    columns : tuple of str
        The columns that it reads.
    categorical_columns : set of str
        Those that it wraps in ``C()`` or ``factor()``.
    """

    def __init__(self, text: str) -> None:
        self._text = text.strip()
        self._names: dict[str, str] = {}  # placeholder -> the name as written, which Python might not accept
        self.columns: tuple[str, ...] = ()
        self.categorical_columns: set[str] = set()
        self.time: str | None = None
        self.clocks: frozenset[str] = frozenset()
        self.date_columns: frozenset[str] = frozenset()
        try:
            self.tree = ast.parse(" ".join(map(self._translate_token, TOKEN.finditer(text))), mode="eval").body
            self._validate_node(self.tree)
            self.label = self.get_name(self.tree) if self.is_column else self.unparse(self.tree)
        except (SyntaxError, RecursionError, MemoryError, OverflowError, UnicodeError) as error:
            raise DataError(f"Cannot read {self._text!r} in a formula. Put unusual names in `backticks`.") from error
        except ValueError as error:
            raise DataError(f"{self._text!r} is not allowed in a formula: {error}.") from error

    @property
    def is_column(self) -> bool:
        return isinstance(self.tree, ast.Name)

    def bind_time(self, time: str, clocks: frozenset[str], date_columns: frozenset[str]) -> Expression:
        """Return a copy in which comparisons with ``clocks`` ignore rounding, and an empty date is never reached."""
        bound = copy.copy(self)
        bound.time, bound.clocks, bound.date_columns = time, clocks, date_columns.intersection(self.columns)
        return bound

    def list_compared_strings(self) -> list[tuple[str, str]]:
        """Return each column that is compared with a string, and that string."""
        return [
            (self.get_name(column), format_level(literal.value))
            for node in ast.walk(self.tree)
            if isinstance(node, ast.Compare)
            for column, literal in permutations(self.list_operands(node))
            if isinstance(column, ast.Name) and isinstance(literal, ast.Constant) and isinstance(literal.value, str)
        ]

    def list_columns(self, node: ast.AST) -> set[str]:
        """Return the columns that one node of ``tree`` reads."""
        if isinstance(node, ast.Name):
            return {self.get_name(node)}
        return {name for operand in self.list_operands(node) for name in self.list_columns(operand)}

    def list_operands(self, node: ast.AST) -> list[ast.expr]:
        """Return the children of a node of ``tree``, without a function's name and options."""
        if isinstance(node, ast.Call):
            return node.args[:1] if self.get_function(node) in transforms.STATEFUL else node.args
        return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]

    def evaluate(
        self, table: Mapping[str, Column], state: dict | None = None, node: ast.expr | None = None
    ) -> Column | Basis:
        """Return the value in each row, or that of one ``node``. ``state`` is filled at the first call, then reused."""
        try:
            with np.errstate(all="ignore"):
                return self._evaluate_node(node or self.tree, table, state)
        except (ValueError, TypeError, ArithmeticError, LookupError, RecursionError) as error:
            raise DataError(f"Cannot compute {self.label!r}: {str(error).rstrip('.')}.") from error

    def _translate_token(self, token: re.Match) -> str:
        text = _SPELLINGS.get(token[0], token[0])
        if token.lastgroup in ("text", "number") or text in _KEYWORDS or text in _SYMBOLS:
            return text
        if token.lastgroup == "symbol":
            raise ValueError(f"{text!r} has no meaning here")
        placeholder = f"_{len(self._names)}"
        self._names[placeholder] = text
        return placeholder

    def get_name(self, node: Any) -> str:
        return self._names[node.id].strip("`")

    def get_function(self, node: ast.Call) -> str:
        return self.get_name(node.func).removeprefix("np.") if isinstance(node.func, ast.Name) else ""

    def unparse(self, node: ast.expr) -> str:
        return TOKEN.sub(lambda token: self._names.get(token[0], token[0]), ast.unparse(node))

    def _validate_node(self, node: ast.expr) -> None:
        """Reject every node type that is not listed here, and collect the columns."""
        children: list[ast.expr] = []
        match node:
            case ast.Name():
                self.columns = tuple(dict.fromkeys([*self.columns, self.get_name(node)]))
            case ast.Constant():
                self._parse_constant(node)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                children = [node.left, node.right]
            case ast.UnaryOp():
                children = [node.operand]
            case ast.BoolOp():
                children = node.values
            case ast.Compare(ops=[_]):
                children = [node.left, *node.comparators]
            case ast.Call():
                children = self._validate_call(node)
            case _:
                raise ValueError("use only arithmetic, comparisons and the supported functions")
        for child in children:
            self._validate_node(child)

    def _validate_call(self, node: ast.Call) -> list[ast.expr]:
        function = self.get_function(node)
        if function not in transforms.FUNCTIONS:
            raise ValueError(f"the functions are {format_values(transforms.FUNCTIONS, 50)}")
        if function not in transforms.STATEFUL:
            argument_count = 2 if function in transforms.PAIRWISE else 1
            if node.keywords or len(node.args) != argument_count:
                raise ValueError(f"{function}() takes {'one argument' if argument_count == 1 else 'two arguments'}")
            return node.args
        if not node.args or any(keyword.arg not in self._names for keyword in node.keywords):
            raise ValueError(f"{function}() takes a column, then its options")
        for option in [*node.args[1:], *(keyword.value for keyword in node.keywords)]:
            self._parse_constant(option)
        if transforms.STATEFUL[function] is transforms.to_factor and isinstance(node.args[0], ast.Name):
            self.categorical_columns.add(self.get_name(node.args[0]))
        return node.args[:1]

    def _parse_constant(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=str() as text):
                return text
            case ast.Constant(value=int() | float() as number):
                return np.float64(number)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return -np.float64(number)
            case ast.Name() if self._names[node.id] in ("T", "F"):  # elsewhere than in options, these are columns
                return np.float64(self._names[node.id] == "T")
            case ast.List() | ast.Tuple():
                return [self._parse_constant(element) for element in node.elts]
            case ast.Call(keywords=[]) if self.get_function(node) == "c":
                return [self._parse_constant(element) for element in node.args]
        raise ValueError("options must be numbers, text or lists of them")

    def _evaluate_node(self, node: Any, table: Mapping[str, Column], state: dict | None) -> Any:
        if isinstance(node, ast.Name):
            column = table[self.get_name(node)]
            is_date = self.get_name(node) in self.date_columns
            return np.where(np.isnan(_require_numeric(column)), INFINITE_DATE, column) if is_date else column
        if isinstance(node, ast.Constant):
            return self._parse_constant(node)
        if isinstance(node, ast.Call):
            return self._evaluate_call(node, table, state)
        values = [self._evaluate_node(child, table, state) for child in self.list_operands(node)]
        operator = _OPERATORS[type(node.ops[0] if isinstance(node, ast.Compare) else node.op)]
        if operator in (np.equal, np.not_equal) and any(
            isinstance(value, str) or is_categorical(value) for value in values
        ):
            return _compare_text(operator, *values)
        numbers = [_require_numeric(value) for value in values]
        if isinstance(node, ast.Compare) and self.clocks & self.list_columns(node):
            numbers[0] = np.where(is_tied(*numbers) & np.isfinite(numbers[1]), numbers[1], numbers[0])
        result = reduce(operator, numbers) if len(numbers) > 1 else operator(numbers[0])
        if result.dtype == bool:  # a comparison with a missing value is missing
            return np.where(reduce(np.logical_or, map(np.isnan, numbers)), np.nan, result)
        return result

    def _evaluate_call(self, node: ast.Call, table: Mapping[str, Column], state: dict | None) -> Any:
        function, operand = self.get_function(node), self._evaluate_node(node.args[0], table, state)
        if function == "I":
            return operand
        if function in transforms.ELEMENTWISE:
            return transforms.ELEMENTWISE[function](_require_numeric(operand))
        if function in transforms.PAIRWISE:
            return transforms.PAIRWISE[function](
                _require_numeric(operand), _require_numeric(self._evaluate_node(node.args[1], table, state))
            )
        if state is None:
            raise ValueError(f"{function}() belongs on the right of the ~")
        transform = transforms.STATEFUL[function]
        if not (transform is transforms.to_factor and is_categorical(operand)):
            if np.ndim(_require_numeric(operand)) != 1:
                raise ValueError(f"{function}() needs a column")
            if not np.isfinite(operand).all():
                return np.where(np.isfinite(operand), 0.0, np.nan)  # so that the caller reports the affected subjects
        transform_state = state.setdefault(self.unparse(node), {})
        if transform_state:
            return transform(transform_state, operand)
        keywords = [(self._names[str(keyword.arg)], self._parse_constant(keyword.value)) for keyword in node.keywords]
        positional = [self._parse_constant(option) for option in node.args[1:]]
        return transform(transform_state, operand, **transforms.bind_options(function, positional, keywords))


def _require_numeric(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.floating):
        raise ValueError("it needs numbers, and was given text, categories or a spline")
    return value


def _compare_text(operator: Any, left: Any, right: Any) -> np.ndarray:
    column, level = (left, right) if is_categorical(left) else (right, left)
    if not is_categorical(column) or not isinstance(level, str | np.floating):
        raise ValueError("compare a text column with quoted text, and a numeric column with a number")
    matches = np.asarray(column.categories == format_level(level))
    return np.append(operator(matches, True), np.nan)[column.codes]
