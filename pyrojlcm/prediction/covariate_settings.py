"""Comparison of the covariate values that a user sets for a curve with those of the fitted cohort."""

import numpy as np
import pandas as pd

from pyrojlcm.common.arguments import validate_choice
from pyrojlcm.data.columns import convert_to_numbers
from pyrojlcm.data.plausibility import MAX_COMPUTABLE_WIDTHS, OVERRIDE_HINT, iterate_fitted_ranges
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record


def require_plausible_settings(record: Record, argument: str, settings: pd.DataFrame, allow_implausible: bool) -> None:
    """Reject values in ``settings``, a column per covariate, that would be rejected for a new subject."""
    validate_choice("allow_implausible", allow_implausible, (False, True))
    for name, fitted_range in iterate_fitted_ranges(record.model.encoder.model_columns):
        if name not in settings or fitted_range.width <= 0:
            continue
        values, (lower, upper) = convert_to_numbers(settings[name]), fitted_range.compute_limits()
        is_uncomputable = np.abs(values - fitted_range.median) > MAX_COMPUTABLE_WIDTHS * fitted_range.width
        is_rejected = is_uncomputable if allow_implausible else (values < lower) | (values > upper)
        if is_rejected.any():
            value = values[is_rejected][0]
            ratio = value / fitted_range.median if fitted_range.median else 0.0
            unit_hint = f" (it is about {ratio:.3g} times the fitted median)" if ratio > 0 else ""
            hint = "No curve can be computed that far from them." if is_uncomputable.any() else OVERRIDE_HINT
            raise DataError(
                f"{argument} sets {name!r} to {value:g}, but {fitted_range}. Use the fitted unit{unit_hint}. {hint}"
            )
