"""The definition of tied times: those that differ by floating-point rounding alone.

``is_after`` and ``is_tied`` take numbers, NumPy arrays or tensors, and broadcast. NaN is neither after nor tied.
"""

from typing import Any

import numpy as np
import pandas as pd

RELATIVE_TIME_TOLERANCE = 2.0**-22  # two units in the last place of a float32, in which Stata stores times
ABSOLUTE_TIME_TOLERANCE = 1e-11  # for a time that should be 0, such as `age - age_at_entry`
MAX_TIME_TOLERANCE = 0.01  # so that a distant origin, as of Unix timestamps, does not tie distinct times


def is_after(times: Any, bound: Any) -> Any:
    """Return ``times > bound``, except where the two are tied. Either may be infinite."""
    # Scaling the bound, instead of adding a tolerance to it, avoids inf - inf.
    shifted = times - ABSOLUTE_TIME_TOLERANCE
    is_later = (shifted > bound * (1 + RELATIVE_TIME_TOLERANCE)) & (shifted > bound * (1 - RELATIVE_TIME_TOLERANCE))
    return is_later | (times - MAX_TIME_TOLERANCE > bound)


def compute_tie_tolerance(times: Any) -> Any:
    """Return the distance within which other times are tied to ``times``, before the cap ``MAX_TIME_TOLERANCE``."""
    return ABSOLUTE_TIME_TOLERANCE + RELATIVE_TIME_TOLERANCE * abs(times)


def is_tied(times: Any, others: Any) -> Any:
    """Return where two finite times differ by rounding at most."""
    difference = abs(times - others)
    return (difference <= compute_tie_tolerance(others)) & (difference <= MAX_TIME_TOLERANCE)


def snap_to(times: np.ndarray, targets: Any) -> np.ndarray:
    """Return ``times`` with each value that is tied to one of ``targets`` replaced by the nearest such target."""
    targets = np.unique(np.asarray(targets, dtype=np.float64))
    targets = targets[np.isfinite(targets)]
    if not len(targets):
        return times
    nearest = targets[np.searchsorted((targets[1:] + targets[:-1]) / 2, times)]
    return np.where(is_tied(times, nearest), nearest, times)


def merge_ties(times: np.ndarray) -> np.ndarray:
    """Return ``times`` with each group of tied values replaced by its most frequent value.

    No value moves by more than the tolerance: a longer run of close values is a dense sample of a continuous time,
    and is left unchanged.
    """
    distinct, counts = np.unique(times[np.isfinite(times)], return_counts=True)
    tied_to_previous = is_tied(distinct[1:], distinct[:-1])
    if not tied_to_previous.any():
        return times
    starts = np.flatnonzero(np.r_[True, ~tied_to_previous])
    sizes = np.diff(starts, append=len(distinct))
    is_tie_group = (sizes > 1) & is_tied(distinct[starts + sizes - 1], distinct[starts])
    group = np.repeat(np.arange(len(starts)), sizes)
    is_mode = counts == np.maximum.reduceat(counts, starts)[group]
    modes = np.minimum.reduceat(np.where(is_mode, distinct, np.inf), starts)
    is_moved = is_tie_group[group] & (distinct != modes[group])
    index = pd.Index(distinct[is_moved]).get_indexer(times.ravel()).reshape(times.shape)
    return np.where(index < 0, times, np.append(modes[group[is_moved]], np.nan)[index])
