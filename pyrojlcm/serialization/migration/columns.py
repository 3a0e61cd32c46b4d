"""Format 1 to 2: rounded column summaries and time ranges, and the quantiles of the markers."""

from typing import Any

import numpy as np

from pyrojlcm.data.expressions import Expression
from pyrojlcm.data.model_columns import ModelColumns
from pyrojlcm.data.rounding import COLUMN_RESOLUTION, round_quantiles, round_summaries
from pyrojlcm.data.specification import Specification
from pyrojlcm.estimates.spans import round_spans

Z_SCORES = np.array([-3, -1.645, -0.674, 0, 0.674, 1.645, 3])  # a Gaussian sample at summaries.QUANTILES


def migrate_columns(members: dict[str, Any]) -> None:
    """Convert the members of a format 1 file in place."""
    saved = members["model.json"]
    specification, state = Specification(**saved["encoder"]["arguments"]), saved["encoder"]["state"]
    state["columns"], state["marker_quantiles"] = round_summaries(state["columns"], specification), {}
    saved["facts"]["classification"] |= round_spans(saved["facts"]["classification"])
    terms = ModelColumns(specification, state).terms.markers
    for marker, marker_terms, scaling in zip(specification.markers, terms, saved["scaling"]["markers"], strict=True):
        if len(marker.response.columns) == 1 and "Intercept" in marker_terms.fixed:
            quantiles = _estimate_quantiles(marker.response, scaling, marker_terms.fixed.index("Intercept"))
            if quantiles is not None:
                rounded = round_quantiles(quantiles.tolist(), COLUMN_RESOLUTION, inwards=False)
                state["marker_quantiles"][marker.response.columns[0]] = rounded


def _estimate_quantiles(response: Expression, scaling: dict, intercept_index: int) -> np.ndarray | None:
    """Approximate the quantiles of a marker's column from its standardization, since format 1 does not hold them."""
    if scaling["knots"]:  # the extremes, and by default quantiles between them
        knots = scaling["knots"]
        probabilities = [0, 0.05, 0.25, 0.5, 0.75, 0.95, 1]
        return _invert_response(response, np.interp(probabilities, np.linspace(0, 1, len(knots)), knots))
    # `fixed` orthonormalizes the design, so its inverse gives the design's second moments.
    inverse, coefficients = np.linalg.inv(scaling["fixed"]), np.array(scaling["least_squares"][0])
    fitted_values = inverse @ coefficients
    mean = inverse[:, intercept_index] @ fitted_values
    sd = np.sqrt(np.square(fitted_values - mean * inverse[:, intercept_index]).sum() + scaling["sd"] ** 2)
    quantiles = mean + sd * Z_SCORES
    if response.is_column and 0 < mean < 2 * sd:  # possibly positive and skewed, with a long upper tail
        quantiles[-1] = mean + 10 * sd
    return _invert_response(response, quantiles)


def _invert_response(response: Expression, values: np.ndarray) -> np.ndarray | None:
    """Return the column's values, in increasing order, at which a monotonic response takes ``values``."""
    if response.is_column:
        return values
    magnitudes = np.logspace(-12, 12, 4801)
    for grid in (np.r_[-magnitudes[::-1], magnitudes], magnitudes):
        transformed = np.asarray(response.evaluate({response.columns[0]: grid}), dtype=np.float64)
        is_finite = np.isfinite(transformed)
        for sign in (1, -1):
            if is_finite.sum() > 1 and (np.diff(sign * transformed[is_finite]) >= 0).all():
                return np.sort(np.interp(sign * values, sign * transformed[is_finite], grid[is_finite]))
    return None
