"""Comparison of the values in new data with those of the fitted cohort."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pyrojlcm.common.messages import format_values
from pyrojlcm.data.cleaning import CleanData
from pyrojlcm.data.expressions import Expression
from pyrojlcm.data.extreme_values import CONVENTIONAL_CODES
from pyrojlcm.data.model_columns import ModelColumns
from pyrojlcm.data.rounding import COLUMN_RESOLUTION, widen_range
from pyrojlcm.data.rows import Rows
from pyrojlcm.data.summaries import QUANTILES
from pyrojlcm.errors import DataError

OVERRIDE_HINT = "If this is intended, pass allow_implausible=True."
MAX_TAIL_LENGTHS = 3  # past an extreme, in distances from the median to it: about 13 SDs from a Gaussian's mean
MAX_EXTREME_RATIO = 10  # of a value to the fitted extreme, in a skewed positive column
MAX_ACUTE_RATIO = 3.5  # of a marker's value to the fitted maximum, whatever the fitted tail
MIN_RATIO_SCALE_RANGE = 1.5  # of the maximum to the minimum; a narrower column, such as a temperature, has an offset
MAX_COMPUTABLE_WIDTHS = 1e6  # past it, squared residuals leave no precision for differences between classes
MIN_UNIT_FACTOR = 1.8  # Fahrenheit to Celsius
MIN_SPREAD_FACTOR = 5  # where only the spread can show a change of unit, since the values have both signs
MAX_SPREAD_MISMATCH = 2.5  # between the factors that the median and the spread suggest
MIN_FAR_RATIO = 2  # of a value to the fitted extreme, which a sick subgroup seldom reaches
MIN_SHRINKAGE = 50  # of a cohort's spread, where smaller values stay within the fitted range
MIN_OUTSIDE_FRACTION = 0.1  # of the subjects
MIN_OUTSIDE_COUNT = 5
MIN_COHORT_SIZE = 10
LARGE_COHORT_SIZE = 30  # fewer subjects with the fitted spread around another median may be a sick subgroup


@dataclass(frozen=True)
class FittedRange:
    """The fitted distribution of one column. ``low`` and ``high`` contain every fitted value."""

    low: float
    high: float
    quantiles: Sequence[float]  # at summaries.QUANTILES
    is_marker: bool = False
    is_logarithmic: bool = False  # the model reads its logarithm
    is_two_valued: bool = False

    @property
    def median(self) -> float:
        return self.quantiles[3]

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def acute_limit(self) -> float:
        """The highest value of a positive, unbounded marker in acute illness, which a small cohort may lack."""
        is_unbounded = self.high > self.quantiles[-2] and self.high > MIN_RATIO_SCALE_RANGE * self.low > 0
        return MAX_ACUTE_RATIO * self.high if self.is_marker and is_unbounded else self.high

    def compute_limits(self) -> tuple[float, float]:
        """Return the lowest and highest value that the fitted tails make plausible."""
        if self.is_two_valued and (self.low, self.high) == (0, 1):  # an indicator: 2 is another coding
            return self.low, self.high
        if self.is_two_valued:
            return self.low - self.width, self.high + self.width
        lower = self.low - MAX_TAIL_LENGTHS * max(self.median - self.low, self.width / 20)
        upper = self.high + MAX_TAIL_LENGTHS * max(self.high - self.median, self.width / 20)
        if self.low >= 0:  # the more skewed the column, the further a new extreme may exceed the fitted one
            skewness_ratio = (self.high / self.median) ** 0.75 if self.median > 0 else np.inf
            upper = max(upper, self.high * min(skewness_ratio, MAX_EXTREME_RATIO))
        if not self.is_marker and self.low > self.median / 4 > 0:  # a positive quantity, such as an age
            lower = max(lower, 0.0)
        if self.is_marker and self.high == self.quantiles[-2]:  # a score with a ceiling may fall to 0
            lower = min(lower, 0.0)
        if self.is_logarithmic and self.low > 0:
            lower = self.low / max(MAX_EXTREME_RATIO, self.median / self.low)
        return lower, upper

    def __str__(self) -> str:
        return f"the fitted values lie within {self.low:.3g} to {self.high:.3g}, with median {self.median:.3g}"


def require_plausible_values(model: ModelColumns, data: CleanData, allow_implausible: bool) -> None:
    """Reject markers and covariates that are in other units, or far outside the fitted range."""
    for name, fitted in iterate_fitted_ranges(model):
        column = data.rows.columns.get(name)
        if not isinstance(column, np.ndarray) or fitted.width <= 0:
            continue
        is_known = ~np.isnan(column)
        rows = Rows(data.rows.ids, data.rows.subject, data.rows.time, data.rows.source).select_rows(is_known)
        values = column[is_known]
        if not allow_implausible:
            _require_same_unit(name, values, rows, fitted)
            _require_within_limits(name, values, rows, fitted)
        if (is_incomputable := np.abs(values - fitted.median) > MAX_COMPUTABLE_WIDTHS * fitted.width).any():
            raise DataError(
                f"Column {name!r} is {_format_values(values[is_incomputable])} for "
                f"{rows.format_subjects(is_incomputable)}, and {fitted}. No prediction can be computed that far from "
                "them. Correct those values, or leave them empty."
            )


def iterate_fitted_ranges(model: ModelColumns) -> Iterator[tuple[str, FittedRange]]:
    """Yield the name and fitted range of each marker column and numeric covariate."""
    for marker in model.specification.markers:
        for name in marker.response.columns:
            if quantiles := model.state["marker_quantiles"].get(name):
                is_logarithmic = _is_logarithmic(marker.response)
                yield name, FittedRange(quantiles[0], quantiles[-1], quantiles, True, is_logarithmic)
    for name, summary in model.summaries.items():
        if summary.quantiles and summary.intercept is None:  # a function of time alone is checked as a time
            low, high = widen_range(summary.quantiles, COLUMN_RESOLUTION)
            if summary.values:
                low, high = summary.values[0], summary.values[-1]
            yield name, FittedRange(low, high, summary.quantiles, is_two_valued=len(summary.values or ()) == 2)


def _is_logarithmic(response: Expression) -> bool:
    at_zero = response.evaluate({name: np.zeros(1) for name in response.columns})
    return len(response.columns) == 1 and bool(np.isinf(np.asarray(at_zero, dtype=np.float64)).all())


def _require_same_unit(name: str, values: np.ndarray, rows: Rows, fitted: FittedRange) -> None:
    """Reject a cohort whose values are a rescaled or shifted copy of the fitted distribution.

    A sick subgroup is neither: it lies mostly within the fitted range, and its spread is small for its median.
    """
    row_counts = np.bincount(rows.subject)
    subject_count = int(np.count_nonzero(row_counts))
    if subject_count < MIN_OUTSIDE_COUNT:
        return
    is_outside = (values < fitted.low) | (values > fitted.high)
    outside_count = (1 / row_counts[rows.subject[is_outside]]).sum()  # each subject has weight 1
    is_out_of_range = outside_count >= max(MIN_OUTSIDE_COUNT, MIN_OUTSIDE_FRACTION * subject_count) - 1e-9
    quantiles = np.quantile(values, QUANTILES)
    if fitted.is_two_valued:
        diagnosis = "The column appears to be coded differently" if is_out_of_range else None
    elif factor := _estimate_unit_factor(quantiles, fitted, subject_count, is_out_of_range) or _estimate_large_factor(
        quantiles, values, rows, fitted
    ):
        diagnosis = f"The column appears to be in another unit, about {factor:.3g} times the fitted values"
    elif is_out_of_range and _is_shifted(quantiles, fitted, subject_count):
        shift = quantiles[3] - fitted.median
        diagnosis = f"The column appears to be shifted by about {shift:.3g}"
        if fitted.is_marker and abs(shift) < 20:
            diagnosis += f" (a factor of {np.exp(shift):.3g}, if it holds natural logarithms)"
    elif subject_count >= MIN_COHORT_SIZE and _is_near_zero(quantiles, fitted):
        diagnosis = "The column appears to be centred, standardised or transformed"
    else:
        diagnosis = None
    if diagnosis:
        outside = f" and is outside the fitted range for {rows.format_subjects(is_outside)}" if is_out_of_range else ""
        raise DataError(
            f"Column {name!r} has median {quantiles[3]:.3g}{outside}, but {fitted}. {diagnosis}. Convert it to the "
            f"fitted scale. {OVERRIDE_HINT}"
        )


def _compute_spread_ratios(quantiles: np.ndarray, fitted: FittedRange) -> list[float]:
    """Return the new over the fitted width of the central 50% and 90%, where both widths are positive."""
    widths = [
        (quantiles[-1 - index] - quantiles[index], fitted.quantiles[-1 - index] - fitted.quantiles[index])
        for index in (2, 1)
    ]
    return [float(width) / fitted_width for width, fitted_width in widths if 0 < width < 1e200 and fitted_width > 0]


def _estimate_unit_factor(
    quantiles: np.ndarray, fitted: FittedRange, subject_count: int, is_out_of_range: bool
) -> float | None:
    """Return the factor that maps the fitted distribution onto the new one, if there is one far from 1."""
    if not (ratios := _compute_spread_ratios(quantiles, fitted)):
        return None
    median, factor = float(quantiles[3]), ratios[0]
    is_shrunk = subject_count >= MIN_COHORT_SIZE and max(ratios) <= 1 / MIN_SHRINKAGE
    if not ((is_out_of_range or is_shrunk) and fitted.quantiles[1] <= median / factor <= fitted.quantiles[-2]):
        return None
    min_factor = MIN_UNIT_FACTOR if fitted.is_marker and subject_count >= LARGE_COHORT_SIZE else MIN_SPREAD_FACTOR
    if fitted.quantiles[2] > 0 and median > 0:  # the ratio of medians is the more precise estimate
        if median / fitted.median > MAX_SPREAD_MISMATCH * max(ratios):
            return None
        is_positive = fitted.quantiles[1] > 0
        factor, min_factor = median / fitted.median, MIN_UNIT_FACTOR if is_positive else min_factor
    return factor if max(factor, 1 / factor) >= min_factor else None


def _estimate_large_factor(quantiles: np.ndarray, values: np.ndarray, rows: Rows, fitted: FittedRange) -> float | None:
    """Return the ratio of medians of a positive column, if it is large and several subjects are far out of range.

    It finds units that a skewed column's range hides, and those of a few subjects, whose spread is imprecise.
    """
    ratios = _compute_spread_ratios(quantiles, fitted)
    if not ratios or min(fitted.quantiles[1], quantiles[3]) <= 0:
        return None
    factor = float(quantiles[3]) / fitted.median
    is_far = values > MIN_FAR_RATIO * fitted.high if factor > 1 else values < fitted.low / MIN_FAR_RATIO
    far_count, subject_count = len(np.unique(rows.subject[is_far])), len(np.unique(rows.subject))
    is_rescaled = min(ratios) / MAX_SPREAD_MISMATCH < factor < max(ratios) * MAX_SPREAD_MISMATCH
    is_large = max(factor, 1 / factor) >= MIN_SPREAD_FACTOR
    return factor if is_large and is_rescaled and far_count >= max(2, MIN_OUTSIDE_FRACTION * subject_count) else None


def _is_shifted(quantiles: np.ndarray, fitted: FittedRange, subject_count: int) -> bool:
    """Return whether a cohort has a distant median, and for a marker the fitted spread around it."""
    ratios, median = _compute_spread_ratios(quantiles, fitted), quantiles[3]
    has_fitted_spread = bool(ratios) and 1 / MIN_UNIT_FACTOR < ratios[0] < MIN_UNIT_FACTOR
    if subject_count < MIN_COHORT_SIZE or (fitted.is_marker and not has_fitted_spread):
        return False
    if subject_count < LARGE_COHORT_SIZE or not has_fitted_spread:
        return not fitted.low - fitted.width / 4 <= median <= fitted.high + fitted.width / 4
    if fitted.is_marker:  # its column may hold logarithms, which a change of unit shifts
        return not fitted.quantiles[1] <= median <= fitted.quantiles[-2]
    return not fitted.low <= median <= fitted.high


def _is_near_zero(quantiles: np.ndarray, fitted: FittedRange) -> bool:
    """Return whether most of a cohort is below a positive column's fitted minimum, and far below its median."""
    return fitted.low > 0 and quantiles[4] < fitted.low and quantiles[3] < fitted.median / MIN_SPREAD_FACTOR


def _require_within_limits(name: str, values: np.ndarray, rows: Rows, fitted: FittedRange) -> None:
    lower, upper = fitted.compute_limits()
    is_extreme = (values < lower) | (values > max(upper, fitted.acute_limit))
    may_be_code = (values > upper) | ((values < -1) & (fitted.low >= 0))
    is_extreme[may_be_code] |= np.isin(values[may_be_code], CONVENTIONAL_CODES)
    if not is_extreme.any():
        return
    ratio = float(np.median(values[is_extreme])) / fitted.median if fitted.median else 0.0
    unit_hint = f" (about {ratio:.3g} times the fitted values)" if ratio > 0 else ""
    raise DataError(
        f"Column {name!r} is {_format_values(values[is_extreme])} for {rows.format_subjects(is_extreme)}, but "
        f"{fitted}. Replace a missing-value code with an empty cell, and convert another unit{unit_hint}. "
        f"{OVERRIDE_HINT}"
    )


def _format_values(values: np.ndarray) -> str:
    return format_values([float(f"{value:.6g}") for value in np.unique(values)[:4]], 3)
