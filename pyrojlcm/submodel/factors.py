"""How a submodel's log density depends on the random effects."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

# By marker name, the affine map (batch, class or 1, effect, 1 + node dimension, subject) from a quadrature node
# (1, xi) to the marker's standardized random effects.
type EffectsTransforms = dict[str, Tensor]


class Factor(NamedTuple):
    """Terms of a log density, each a function of one predictor that is linear in the random effects.

    Attributes
    ----------
    rows
        What the last axis indexes: "occasion", or a key of ``Outcome.get_factor_occasions``.
    predictor : (batch, class or 1, 1 + node dimension, row)
        Coefficients of a node (1, xi).
    add_log_prob
        Takes log densities (..., occasion), the predictor's values (..., row) and each row's occasion (None if rows
        are occasions), and returns the log densities with these terms added.
    """

    rows: str
    predictor: Tensor
    add_log_prob: Callable[[Tensor, Tensor, Tensor | None], Tensor]


class GaussianFactor(NamedTuple):
    """A log density score'u - u'gram u / 2 in the standardized random effects u, up to a constant."""

    gram: Tensor  # (batch, class or 1, effect, effect, subject)
    score: Tensor  # (batch, class or 1, effect, subject)
