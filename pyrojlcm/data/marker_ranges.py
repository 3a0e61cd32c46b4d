"""The rounded quantiles of the markers' columns, with which new values are compared."""

from pyrojlcm.data.cleaning import CleanData
from pyrojlcm.data.columns import is_categorical
from pyrojlcm.data.rounding import COLUMN_RESOLUTION, round_quantiles
from pyrojlcm.data.specification import Specification
from pyrojlcm.data.summaries import compute_quantiles


def learn_marker_quantiles(specification: Specification, data: CleanData) -> dict[str, list[float]]:
    """Return the values at ``summaries.QUANTILES`` by column, with the extremes rounded outwards."""
    quantiles = {}
    for marker, measured in zip(specification.markers, data.measured, strict=True):
        for name in marker.response.columns:
            if not is_categorical(column := data.rows.columns[name]):
                exact = compute_quantiles(column[measured])
                quantiles[name] = round_quantiles(exact, COLUMN_RESOLUTION, inwards=False)
    return quantiles
