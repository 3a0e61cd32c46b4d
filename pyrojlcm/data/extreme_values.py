"""Detect missing-value codes and gross outliers in numeric columns.

Both rules look for an empty gap between a few values and all the others, not for a distance in standard deviations,
so that skewed and heavy-tailed columns pass.
"""

import numpy as np

from pyrojlcm.common.messages import format_values
from pyrojlcm.data.columns import format_level
from pyrojlcm.data.declared_values import format_declaration_hint
from pyrojlcm.data.rows import Rows, mask_run_starts
from pyrojlcm.errors import DataError

_ALL_NINES_CODES = [10.0**digits - 1 for digits in range(3, 10)]
_FRACTIONAL_CODES = [99.9, 99.99, 999.9, 999.99, 9999.9]
_POSITIVE_CODES = [9, 77, 88, 97, 98, 99, 777, 888, 997, 998, 7777, 8888, 9998, *_ALL_NINES_CODES, *_FRACTIONAL_CODES]
_POSITIVE_CODES += np.array(_FRACTIONAL_CODES, dtype=np.float32).tolist()
CONVENTIONAL_CODES = np.sort([*_POSITIVE_CODES, *np.negative(_POSITIVE_CODES), -8, -7, -1])

MIN_OUTLIER_RATIO = 6.0  # of an outlier's distance from the median to the largest distance among the other values
MAX_OUTLIER_FRACTION = 0.1
_MIN_SENTINEL_RATIO = 100.0  # for one value that many subjects share, beyond a continuous column
_MIN_CEILING_FRACTION = 0.2
_TAIL_SIZE = 20  # fewer values do not show the shape of the tail
_MIN_RATIO_WITHOUT_TAIL = 100.0


def require_no_extreme_values(rows: Rows, name: str, is_time: bool = False, allow_high: bool = False) -> None:
    """Reject column ``name`` of ``rows`` if it holds missing-value codes or gross outliers."""
    column = rows.columns[name]
    # A value that repeats over a subject's rows counts once.
    is_counted = ~np.isnan(column) & (mask_run_starts(column) | rows.is_first)
    extreme = find_extreme_values(column[is_counted], is_time)
    if allow_high and len(extreme):
        extreme = extreme[extreme < np.nanmin(column[~np.isin(column, extreme)])]
    _reject_values(rows, name, extreme)


def require_no_transformed_outliers(rows: Rows, name: str, transformed: np.ndarray) -> None:
    """Reject values of column ``name`` whose (row,) ``transformed`` values are gross outliers, such as log(1e-30)."""
    distinct, counts = np.unique(transformed[np.isfinite(transformed)], return_counts=True)
    if len(distinct) > 2:
        is_outlier = np.isin(transformed, distinct[_find_outliers(distinct, counts, is_time=False)])
        _reject_values(rows, name, np.unique(rows.columns[name][is_outlier]))


def _reject_values(rows: Rows, name: str, extreme: np.ndarray) -> None:
    if not len(extreme):
        return
    column = rows.columns[name]
    is_extreme = np.isin(column, extreme)
    others = column[~is_extreme]
    examples = format_values([float(value) if value % 1 else int(value) for value in extreme])
    raise DataError(
        f"Column {name!r} has the values {examples} for {rows.format_subjects(is_extreme)}, while its other values "
        f"range from {np.nanmin(others):g} to {np.nanmax(others):g}. They look like missing-value codes or entry "
        f"errors. Correct them. {format_declaration_hint(name, list(map(format_level, extreme[:5])))}; if they are "
        f"genuine, pass allow_extreme=[{name!r}]."
    )


def find_extreme_values(values: np.ndarray, is_time: bool = False) -> np.ndarray:
    """Return the distinct finite ``values`` that are missing-value codes or gross outliers."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3:  # any two values are a valid coding of a binary variable
        return distinct[:0]
    is_extreme = _find_codes(distinct, counts, is_time)
    is_other = ~is_extreme if is_extreme.any() else slice(None)
    if len(distinct[is_other]) > 2:
        is_extreme[is_other] = _find_outliers(distinct[is_other], counts[is_other], is_time)
    return distinct[is_extreme]


def _find_codes(distinct: np.ndarray, counts: np.ndarray, is_time: bool) -> np.ndarray:
    """Return a mask of the sorted ``distinct`` values that are conventional codes and do not fit the others."""
    indices = np.searchsorted(distinct, CONVENTIONAL_CODES).clip(max=len(distinct) - 1)
    candidates = indices[distinct[indices] == CONVENTIONAL_CODES]
    is_code = np.zeros(len(distinct), dtype=bool)
    if not len(candidates) or len(distinct) - len(candidates) < 2:
        return is_code
    others = np.delete(distinct, candidates)
    low, high = others[0], others[-1]
    for index, code in zip(candidates, distinct[candidates], strict=True):
        count, gap = counts[index], max(code - high, low - code)
        is_single_digit = abs(code) < 10  # also a plausible count, change score or screening time
        if is_single_digit and code < 0 and is_time:
            continue
        is_distant = gap > (2 if is_single_digit and code > 0 else 1) * (high - low) and code != -1
        if code < 0 <= low:
            is_point_mass = count >= 3 and count > 3 * counts[(distinct >= 0) & (distinct <= 1)].sum() and high >= 10
            is_code[index] = is_distant or is_point_mass or not (is_single_digit or is_time)
        elif abs(code) in _ALL_NINES_CODES:
            is_near = np.abs(distinct - code) < abs(code) / 4
            is_near[index] = False
            is_code[index] = is_distant or count >= 5 * counts[is_near].max(initial=1)
        elif code == 9 and not is_time:  # also a point mass beyond a short scale, such as stages 1 to 4
            is_scale = high <= 5 and high - low == len(others) - 1 and not (others % 1).any()
            is_code[index] = is_distant or (is_scale and count >= 3)
        else:
            is_code[index] = is_distant
    return is_code


def _find_outliers(distinct: np.ndarray, counts: np.ndarray, is_time: bool) -> np.ndarray:
    """Return a mask of the ``distinct`` values that lie beyond a wide gap in the distances from the median."""
    median = _compute_median(distinct, counts)
    distance = np.abs(distinct - median)
    if is_time:  # early events are genuine even when most subjects are censored at nearly one time
        distance = np.where((distinct >= 0) & (distinct < median), median, distance)
    if _is_tail_contiguous(distance, counts):  # the usual case, which needs no sorting
        return np.zeros(len(distinct), dtype=bool)
    order = np.argsort(distance, kind="stable")  # merges two sorted runs in linear time
    order = order[distance[order] > 0]
    sorted_distance, sorted_counts = distance[order], counts[order]
    median_distance = _compute_median(sorted_distance, sorted_counts)
    for index in np.flatnonzero(sorted_distance[1:] > MIN_OUTLIER_RATIO * sorted_distance[:-1]):
        inner, outer = sorted_distance[index : index + 2]
        is_rare = sorted_counts[index + 1 :].sum() <= MAX_OUTLIER_FRACTION * counts.sum()
        is_sentinel = index == len(order) - 2 and index >= _TAIL_SIZE and outer > _MIN_SENTINEL_RATIO * inner
        if inner < median_distance or not (is_rare or is_sentinel):
            continue
        if outer / inner > _compute_chance_ratio(
            sorted_distance[: index + 1], sorted_counts[: index + 1], median_distance
        ):
            # Any positive value of a score with a ceiling is possible, such as 3 of 30 among 28 to 30.
            has_ceiling = counts[-1] >= _MIN_CEILING_FRACTION * counts.sum() and not (distinct % 1).any()
            return (distance >= outer) & ~(has_ceiling & (distinct > 0) & (distinct < median))
    return np.zeros(len(distinct), dtype=bool)


def _is_tail_contiguous(distance: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether steps of at most ``MIN_OUTLIER_RATIO`` lead from the largest distance to the median one."""
    reached, half_count = distance.max(), counts.sum(where=distance > 0) / 2
    while True:
        is_reached = distance >= reached / MIN_OUTLIER_RATIO
        if counts @ is_reached > half_count:
            return True
        previous, reached = reached, distance.min(where=is_reached, initial=reached)
        if reached == previous:
            return False


def _compute_chance_ratio(sorted_distance: np.ndarray, counts: np.ndarray, median_distance: float) -> float:
    """Return the factor by which a further value may exceed the largest distance by chance, given the tail's length."""
    ratio = 3 * sorted_distance[-1] / median_distance
    if counts.sum() < _TAIL_SIZE:
        return max(_MIN_RATIO_WITHOUT_TAIL, ratio)
    if len(sorted_distance) < 2 * _TAIL_SIZE:
        return max(10.0, ratio)
    # Under a Pareto tail the log of the last ratio is exponential, with Hill's estimator as its mean.
    log_tail = np.log(sorted_distance[-_TAIL_SIZE - 1 :])
    return min(ratio, np.exp(10 * np.mean(log_tail[1:] - log_tail[0])))


def _compute_median(sorted_values: np.ndarray, counts: np.ndarray) -> float:
    """Return the weighted median in linear time; ``np.quantile(weights=...)`` would sort the values again."""
    cumulative = np.cumsum(counts)
    return sorted_values[np.searchsorted(cumulative, cumulative[-1] / 2)]
