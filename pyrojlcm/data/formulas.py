"""Parse a formula into its terms. formulaic does the algebra, on placeholders, so it never sees the user's code."""

import ast
import math
import re
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import accumulate, product

from formulaic import Formula
from formulaic.errors import FormulaicError

from pyrojlcm.common.limits import MAX_FORMULA_LENGTH, MAX_NESTING, MAX_TERM_PRODUCTS, MAX_TERMS, require_at_most
from pyrojlcm.data.expressions import TOKEN, Expression
from pyrojlcm.errors import DataError

WRAPPERS = ("mixture", "common", "cause", "varying")
_DEPTH_CHANGE = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


@dataclass(frozen=True)
class Term:
    """A product of factors; the intercept has none."""

    factors: tuple[Expression, ...] = ()
    wrappers: frozenset[str] = frozenset()
    causes: tuple[str, ...] = ()  # as named in cause()

    @property
    def key(self) -> frozenset[str]:
        return frozenset(factor.label for factor in self.factors)

    @property
    def label(self) -> str:
        return ":".join(factor.label for factor in self.factors) or "Intercept"

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column for factor in self.factors for column in factor.columns)

    def multiply(self, other: Term) -> Term:
        factors = {factor.label: factor for factor in self.factors + other.factors}
        return Term(tuple(factors.values()), self.wrappers | other.wrappers, self.causes + other.causes)


def split_sides(formula: object, argument: str) -> tuple[str, str]:
    """Return the text on each side of the ``~``; without one, the left side is empty."""
    if not isinstance(formula, str):
        raise DataError(f"{argument} must be a formula in a string, not {type(formula).__name__}.")
    require_at_most(len(formula), MAX_FORMULA_LENGTH, f"characters in the {argument} formula")
    depths = [0, *accumulate(_DEPTH_CHANGE.get(token[0], 0) for token in TOKEN.finditer(formula))]
    if min(depths) < 0 or depths[-1]:
        raise DataError(f"The brackets do not match in {argument}={formula!r}.")
    require_at_most(max(depths), MAX_NESTING, f"nested brackets in the {argument} formula")
    *left, right = split_top_level(formula, "~")
    if len(left) > 1 or not right:
        raise DataError(f"{argument}={formula!r} needs one ~ with terms on its right, such as '~ 1' or '~ age + sex'.")
    return "".join(left), right


def split_top_level(text: str, separator: str) -> list[str]:
    """Split at the separators that are outside brackets and quotes."""
    segments, start, depth = [], 0, 0
    for token in TOKEN.finditer(text):
        depth += _DEPTH_CHANGE.get(token[0], 0)
        if token[0] == separator and depth == 0:
            segments.append(text[start : token.start()].strip())
            start = token.end()
    return [*segments, text[start:].strip()]


@lru_cache(maxsize=256)
def parse_terms(text: str) -> tuple[Term, ...]:
    """Return the terms of a formula's right side, lowest order first."""
    terms, has_intercept = expand_terms(text)
    return (Term(),) * has_intercept + tuple(term for term in terms if term.factors)


def expand_terms(text: str) -> tuple[tuple[Term, ...], bool]:
    """Return formulaic's terms, and whether R would include the intercept: the two differ inside parentheses."""
    algebra, atoms = _substitute_placeholders(text)
    try:
        tree = ast.parse(algebra.replace(":", "@"), mode="eval").body
        require_at_most(_estimate_product_count(tree), MAX_TERM_PRODUCTS, "products of terms in a formula")
        has_intercept = [True, *_list_intercept_settings(tree, True)][-1]
        parsed = [[factor.expr for factor in term.factors if factor.expr != "1"] for term in Formula(algebra)]
        atoms_by_term = [[atoms[name] for name in names] for names in parsed]
    except DataError:
        raise
    except (SyntaxError, FormulaicError, RecursionError, MemoryError, LookupError, TypeError, ValueError) as error:
        raise DataError(
            f"Cannot read the formula {text!r}. Join terms with +, : or *, put arithmetic inside I(), "
            "and put names that contain spaces in `backticks`."
        ) from error
    require_at_most(
        sum(math.prod(map(len, term_atoms)) for term_atoms in atoms_by_term), MAX_TERMS, "terms in a formula"
    )
    terms = [
        reduce(Term.multiply, combination, Term())
        for term_atoms in atoms_by_term
        for combination in product(*term_atoms)
    ]
    return tuple(sorted(terms, key=lambda term: len(term.factors))), has_intercept


def _list_intercept_settings(node: ast.expr, is_added: bool) -> list[bool]:
    """Return, for each 0 and 1 from left to right, whether it includes the intercept."""
    match node:
        case ast.Constant(value=value):
            return [bool(value) == is_added]
        case ast.UnaryOp():
            return _list_intercept_settings(node.operand, is_added != isinstance(node.op, ast.USub))
        case ast.BinOp(op=ast.Pow()):
            return _list_intercept_settings(node.left, is_added)
        case ast.BinOp():
            right = _list_intercept_settings(node.right, is_added != isinstance(node.op, ast.Sub))
            return _list_intercept_settings(node.left, is_added) + right
    return []


def _substitute_placeholders(text: str) -> tuple[str, dict[str, tuple[Term, ...]]]:
    """Replace each column and call by a placeholder, and also return the terms of each placeholder."""
    tokens, output_tokens, index = list(TOKEN.finditer(text)), [], 0
    names: dict[object, str] = {}
    atoms: dict[str, tuple[Term, ...]] = {}
    while index < len(tokens):
        token, end = tokens[index], index
        if token.lastgroup in ("name", "quoted") or token[0] == "{":
            end = _find_atom_end(tokens, index)
            terms = _parse_atom(text[token.start() : tokens[end].end()])
            name = names.setdefault(tuple((term.key, term.wrappers, term.causes) for term in terms), f"x{len(names)}")
            atoms[name] = terms
            output_tokens.append(name)
        elif token[0] in ("^", "**"):
            if output_tokens and output_tokens[-1] in atoms:
                base = atoms[output_tokens[-1]][0].label
                power = "".join(next_token[0] for next_token in tokens[index + 1 :][:1])
                raise DataError(f"In a formula {base}^{power} is just {base}. For the power, write I({base}^{power}).")
            output_tokens.append("**")
        elif token[0] in ("+", "-", "*", ":", "/", "(", ")") or re.fullmatch("[0-9]", token[0]):
            output_tokens.append(token[0])
        else:
            hint = " Random effects go in random=, such as random='~ time'." if "|" in token[0] else ""
            raise DataError(f"{token[0]!r} is not allowed there in the formula {text!r}.{hint}")
        index = end + 1
    return " ".join(output_tokens), atoms


def _find_atom_end(tokens: list[re.Match], start: int) -> int:
    opening = start if tokens[start][0] == "{" else start + 1
    if opening == len(tokens) or tokens[opening][0] not in ("(", "{"):
        return start
    depths = accumulate(_DEPTH_CHANGE.get(tokens[index][0], 0) for index in range(opening, len(tokens)))
    return next((opening + offset for offset, depth in enumerate(depths) if depth == 0), len(tokens) - 1)


def _parse_atom(text: str) -> tuple[Term, ...]:
    function, _, arguments = (segment.strip() for segment in text.partition("("))
    if function not in WRAPPERS or not arguments:
        expression = Expression(text[1:-1] if text.startswith("{") else text)
        if not expression.columns:
            raise DataError(f"The term {text!r} reads no column. Remove it.")
        return (Term((expression,)),)
    wrapped, *causes = split_top_level(arguments[:-1], ",")
    terms = [term for term in parse_terms(wrapped) if term.factors] if wrapped else []
    if not terms or bool(causes) != (function == "cause"):
        raise DataError(f"Cannot read {text!r}. Write mixture(x), common(x), varying(x) or cause(x, 'death').")
    wrapper = Term((), frozenset([function]), tuple(cause.strip("\"'") for cause in causes))
    return tuple(term.multiply(wrapper) for term in terms)


def _estimate_product_count(node: ast.expr) -> float:
    """Return the approximate number of products in the expansion of ``node``, without expanding it."""
    match node:
        case ast.Name() | ast.Constant(value=0 | 1):
            return 1.0
        case ast.UnaryOp():
            return _estimate_product_count(node.operand)
        case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int() as power)):
            return min(_estimate_product_count(node.left) ** power, 1e12)
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            return _estimate_product_count(node.left) + _estimate_product_count(node.right)
        case ast.BinOp(op=ast.Mult() | ast.MatMult() | ast.Div()):
            left, right = _estimate_product_count(node.left), _estimate_product_count(node.right)
            return min(left * right + (0 if isinstance(node.op, ast.MatMult) else left + right), 1e12)
    raise SyntaxError("unsupported operator between terms")
