"""Rounding of stored ranges and quantiles, which would otherwise equal single subjects' values."""

import math
from collections.abc import Callable, Sequence

from pyrojlcm.data.specification import Specification
from pyrojlcm.data.summaries import QUANTILES

# A rounding step is at most the range divided by the resolution.
COLUMN_RESOLUTION = 10
TIME_RESOLUTION = 50
# For quantiles it is also at most the value divided by this, to keep the sign and a skewed column's short tail.
RELATIVE_RESOLUTION = 4


def round_summaries(summaries: dict[str, dict], specification: Specification) -> dict[str, dict]:
    """Return column summaries, as JSON, with rounded quantiles and a rounded earliest visit time.

    The minimum and maximum move inwards, so that every formula can be evaluated between them.
    """
    rounded, time = {name: dict(summary) for name, summary in summaries.items()}, specification.time
    for name, summary in rounded.items():
        if summary["quantiles"] and not summary["values"] and name not in specification.categorical_columns:
            resolution = TIME_RESOLUTION if summary["intercept"] is not None else COLUMN_RESOLUTION
            summary["quantiles"] = round_quantiles(summary["quantiles"], resolution, inwards=True)
    if specification.has_visits:
        start, exact_start = rounded[time]["quantiles"][0], summaries[time]["typical"]
        for summary in rounded.values():
            if summary["slope"] is not None:  # its typical value is taken at the earliest visit time
                summary["typical"] += summary["slope"] * (start - exact_start)
        rounded[time]["typical"] = start
    return rounded


def round_quantiles(quantiles: Sequence[float], resolution: int, *, inwards: bool) -> list[float]:
    """Round values at ``QUANTILES``. An extreme that at least 5% of the values share identifies nobody, and is kept."""
    assert len(quantiles) == len(QUANTILES)
    low, *interior, high = quantiles
    width = high - low

    def round_value(value: float, direction: Callable[[float], int]) -> float:
        return _round_to_step(value, min(width / resolution, abs(value) / RELATIVE_RESOLUTION), direction)

    if low != interior[0]:
        low = round_value(low, math.ceil if inwards else math.floor)
    if high != interior[-1]:
        high = round_value(high, math.floor if inwards else math.ceil)
    return [low, *(min(max(round_value(value, round), low), high) for value in interior), high]


def widen_range(quantiles: Sequence[float], resolution: int) -> tuple[float, float]:
    """Return limits that contain the range from which ``quantiles`` were rounded inwards."""
    low, high = quantiles[0], quantiles[-1]
    low_step, high_step = (
        min((high - low) / (resolution - 2), abs(value) / (RELATIVE_RESOLUTION - 1)) for value in (low, high)
    )
    return low - low_step, high + high_step


def round_interval(interval: Sequence[float], width: float) -> list[float]:
    """Round a time interval outwards, to the step for a range of ``width``."""
    largest_step = (width or abs(interval[1])) / TIME_RESOLUTION
    return [_round_to_step(interval[0], largest_step, math.floor), _round_to_step(interval[1], largest_step, math.ceil)]


def _round_to_step(value: float, largest_step: float, direction: Callable[[float], int]) -> float:
    """Round to a multiple of the largest step that is 1, 2 or 5 times a power of ten, up to ``largest_step``."""
    if not 1e-290 < largest_step < math.inf:
        return float(value)
    # The tolerance keeps floating-point error from changing the step, or moving a value that is already a multiple.
    exponent = math.floor(math.log10(largest_step * (1 + 1e-9)))
    mantissa = next((digit for digit in (5, 2) if digit * 10.0**exponent <= largest_step * (1 + 1e-9)), 1)
    multiple = direction(round(value / (mantissa * 10.0**exponent), 6))
    return float(f"{multiple * mantissa}e{exponent}")
