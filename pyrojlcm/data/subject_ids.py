"""Reject id columns that split one subject's rows."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from pyrojlcm.common.messages import format_count
from pyrojlcm.data.columns import Column, convert_to_categorical, convert_to_floats, convert_to_numbers
from pyrojlcm.data.rows import Rows
from pyrojlcm.data.specification import Specification
from pyrojlcm.data.ties import is_tied
from pyrojlcm.errors import DataError

_PADDING = re.compile(r"\s|(?<=[^\W\d])[-_](?=[0-9])|\.0(?![0-9])|(?<![0-9.])0+(?=[0-9])")
_POSSIBLE_PADDING = r"[^[:alnum:]]|(?:^|[^0-9])0[0-9]"  # a superset of _PADDING, for Arrow's faster search


def require_id_on_every_row(name: str, subject: np.ndarray, subject_count: int, unidentified_count: int) -> None:
    """Reject a table in which most ids occur once and many visits have none, as merged cells leave it.

    ``subject`` holds the subject index of each row that has an id.
    """
    if unidentified_count >= 0.2 * subject_count and np.mean(np.bincount(subject) == 1) > 0.9:
        raise DataError(
            f"Column {name!r} is blank in {format_count(unidentified_count, 'row')} with a visit time, and its ids "
            "occur once each, as if typed on each subject's first row only. Fill in every row's id, for example with "
            f"table[{name!r}] = table[{name!r}].ffill()."
        )


def require_one_id_spelling(
    rows: Rows, table: pd.DataFrame, specification: Specification, baseline_names: Sequence[str]
) -> None:
    """Reject ids that differ only in case, separators or leading zeros, unless their data show two subjects."""
    responses = [name for name in specification.responses if name in rows.columns]
    # The outcome distinguishes two subjects even in a prediction, which does not otherwise read it.
    outcome_names = specification.outcome.columns if specification.outcome else ()
    outcome_names = tuple(name for name in outcome_names if list(table.columns).count(name) == 1)
    if pd.api.types.is_numeric_dtype(rows.ids.dtype) or not (outcome_names or responses):
        return
    pairs = _find_similar_ids(rows.ids)
    if not len(pairs):
        return
    left, right = pairs.T
    is_same = np.ones(len(pairs), dtype=bool)
    outcome = [_read_comparable(table[name].take(rows.source)) for name in outcome_names]
    for column in [*outcome, *(rows.columns[name] for name in baseline_names)]:
        values = rows.get_first_known(convert_to_floats(column))
        is_same &= is_tied(values[left], values[right]) | np.isnan(values[left] + values[right])
    pairs = pairs[is_same]
    pairs = pairs[~_have_conflicting_measurements(rows, pairs, responses)]
    if len(pairs):
        examples = "; ".join(f"{first!r} and {second!r}" for first, second in map(rows.ids.take, pairs[:3]))
        raise DataError(
            f"Column {rows.ids.name!r} has {format_count(len(pairs), 'pair')} of ids that differ only in case, "
            f"separators or leading zeros, and whose data agree: {examples}. One subject would count as two. Use one "
            "spelling for each subject, or clearly different ids if they are different subjects."
        )


def _read_comparable(values: pd.Series) -> Column:
    """Return a column in a form that can be compared, without validating it."""
    return convert_to_numbers(values) if pd.api.types.is_numeric_dtype(values.dtype) else convert_to_categorical(values)


def _find_similar_ids(ids: pd.Index) -> np.ndarray:
    """Return the (pair, 2) indices of ids that are equal after normalization."""
    keys = [str(subject_id).lower() for subject_id in ids.tolist()]
    # Replacing in each id is slow, so it is skipped if all ids have one length or none is padded.
    if len(set(map(len, keys))) > 1 and pc.any(pc.match_substring_regex(keys, _POSSIBLE_PADDING)).as_py():
        keys = [_PADDING.sub("", key) for key in keys]
    if len(set(keys)) == len(keys):
        return np.zeros((0, 2), dtype=int)
    group = pd.factorize(np.array(keys, dtype=object))[0]
    order = np.argsort(group, kind="stable")
    return np.column_stack([order[:-1], order[1:]])[np.diff(group[order]) == 0]


def _have_conflicting_measurements(rows: Rows, pairs: np.ndarray, responses: Sequence[str]) -> np.ndarray:
    """Return (pair,) whether the two ids have different marker values at one time."""
    conflicts = np.zeros(len(pairs), dtype=bool)
    rows = rows.select_rows(np.isin(rows.subject, pairs))
    for name in responses:
        measurements = pd.DataFrame({"subject": rows.subject, "time": rows.time, "value": rows.columns[name]}).dropna()
        measurements = measurements.drop_duplicates(["subject", "time"])
        left, right = (
            pd.DataFrame({"pair": np.arange(len(pairs)), "subject": subject}).merge(measurements) for subject in pairs.T
        )
        matched = left.merge(right, on=["pair", "time"])
        conflicts[matched.pair[matched.value_x != matched.value_y]] = True
    return conflicts
