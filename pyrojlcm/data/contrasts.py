"""Treatment contrasts, from formulaic.

formulaic evaluates formulas as code, so it receives placeholder names and level indices, never the user's text. Its
results depend only on a formula's structure, and are cached.
"""

from collections.abc import Container, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
from formulaic import model_matrix
from formulaic.transforms.contrasts import TreatmentContrasts

from pyrojlcm.common.limits import MAX_TERM_PRODUCTS, MAX_TERMS, require_at_most

type Coding = dict[str, bool]  # for each factor of a product, whether it omits its reference level
_CONTRASTS = TreatmentContrasts()


def choose_codings(terms: Sequence[Sequence[str]], categorical: Container[str]) -> list[list[Coding]]:
    """Return for each term, given as factor names, the products that span what the earlier terms do not."""
    subset_counts = [2 ** min(sum(name in categorical for name in term), 40) for term in terms]
    if max(subset_counts, default=1) == 1:  # no categorical factor
        return [[dict.fromkeys(term, False)] for term in terms]
    require_at_most(max(subset_counts), MAX_TERMS, "terms in a formula")
    require_at_most(sum(subset_counts), MAX_TERM_PRODUCTS, "products of terms in a formula")
    names = list(dict.fromkeys(name for term in terms for name in term))
    formula = " + ".join(":".join(f"x{names.index(name)}" for name in term) or "1" for term in terms)
    structure = _compute_structure(f"0 + {formula}", tuple(name in categorical for name in names))
    return [
        [{names[int(factor.factor.expr[1:])]: factor.reduced for factor in product.factors} for product in products]
        for products in structure
    ]


def build_contrast_columns(name: str, levels: Sequence[str], is_reduced: bool) -> dict[str, np.ndarray]:
    """Return the (level,) values of each design column of factor ``name``, by column name."""
    name_format = _CONTRASTS.get_factor_format(levels, is_reduced)
    fields = _CONTRASTS.get_coding_column_names(levels, is_reduced)
    columns = _get_coding_matrix(len(levels), is_reduced).T
    return {name_format.format(name=name, field=field): column for field, column in zip(fields, columns, strict=True)}


@lru_cache(maxsize=256)
def _compute_structure(formula: str, is_categorical: tuple[bool, ...]) -> list[list]:
    """Return each term's scoped terms, in formulaic's sense, for a formula in the placeholders x0, x1, ..."""
    table = {
        f"x{index}": pd.Categorical([0, 1]) if is_factor else [0.0, 1.0]
        for index, is_factor in enumerate(is_categorical)
    }
    model_spec = model_matrix(formula, pd.DataFrame(table), context={}, output="numpy").model_spec
    return [term.scoped_terms for term in model_spec.structure]


@lru_cache(maxsize=64)
def _get_coding_matrix(level_count: int, is_reduced: bool) -> np.ndarray:
    return np.asarray(_CONTRASTS.get_coding_matrix(list(range(level_count)), is_reduced))
