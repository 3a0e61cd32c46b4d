"""Read, normalise and join the user's tables into one with a row per visit."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from pyrojlcm.common.messages import format_count, format_suggestion, format_values
from pyrojlcm.data.columns import format_level, mask_blank_text, match_numbers_to_levels, normalize_dtype
from pyrojlcm.data.files import get_layout_hint, read_file
from pyrojlcm.data.schema import Schema, build_schema
from pyrojlcm.data.specification import Specification
from pyrojlcm.errors import DataError

type Source = pd.DataFrame | str | PathLike


class RowSource:
    """Validated data that can be passed in place of a table."""

    all_rows: pd.DataFrame


def load_table(
    visits: object, subjects: object, specification: Specification, fitted_state: dict | None = None
) -> pd.DataFrame:
    """Read and join the tables. A subject without visits gets one row, with no time.

    With ``fitted_state``, an encoder's state, columns are parsed with the types that they were fitted with.
    """
    schema = build_schema(specification, fitted_state)
    sources = {"visits": visits} | ({} if subjects is None else {"subjects": subjects})
    tables = [_read_source(source, role, schema, specification.read_options) for role, source in sources.items()]
    exact_names = {name for table in tables for name in table.columns} - {schema.subject}
    tables = [
        _normalize_table(table, source, schema, specification, exact_names)
        for table, source in zip(tables, sources.values(), strict=True)
    ]
    return tables[0] if subjects is None else _join_tables(tables[0], tables[1], schema.subject)


def require_columns(table: pd.DataFrame, names: Iterable[str], role: str, hint: str = "") -> None:
    """Reject columns that are absent, or present twice."""
    for name in names:
        if name not in table.columns:
            raise DataError(
                f"There is no column {name!r} ({role}).{format_suggestion(name, table.columns)} "
                f"The columns are {format_values(table.columns, 20)}.{hint}"
            )
        if not table.columns.is_unique and list(table.columns).count(name) > 1:
            raise DataError(f"Several columns are named {name!r}. Rename or drop all but one.")


def index_subjects(ids: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return each row's index among the sorted ids (-1 without an id), and those ids."""
    codes, distinct = pd.factorize(ids)
    index = pd.Index(
        distinct.tolist() if isinstance(ids.dtype, pd.api.extensions.ExtensionDtype) else distinct, name=ids.name
    )
    order = (index.map(repr) if index.inferred_type in ("mixed", "mixed-integer") else index).argsort()
    if index.inferred_type == "string":
        order = order[np.asarray(index[order].str.strip() != "")]
    rank = np.full(len(index) + 1, -1)
    rank[order] = np.arange(len(order))
    return rank[codes], index[order]


def _read_source(source: object, role: str, schema: Schema, read_options: Mapping[str, Any]) -> pd.DataFrame:
    table = read_file(source, schema, read_options) if isinstance(source, str | PathLike) else source
    if not isinstance(table, pd.DataFrame):
        raise DataError(f"The {role} must be a pandas DataFrame or the path of a file, not {type(source).__name__}.")
    return table


def _normalize_table(
    table: pd.DataFrame, source: object, schema: Schema, specification: Specification, exact_names: set[str]
) -> pd.DataFrame:
    """Return ``table`` with the model's column names and types. ``exact_names`` need no match by case."""
    names = (specification.subject, specification.time)
    indexed = [name for name in table.index.names if name in names and name not in table.columns]
    table, hint = table.reset_index(indexed) if indexed else table.copy(deep=False), ""
    if isinstance(source, str | PathLike):
        hint = get_layout_hint(source)
        matched_names = schema.match_headings(list(table.columns))
        table.columns = [
            heading if name in exact_names else name for heading, name in zip(table.columns, matched_names, strict=True)
        ]
    require_columns(table, [schema.subject], "the subject ids; set it with subject=", hint)
    _require_exact_ids(table[schema.subject])
    for index, (name, original) in enumerate(list(table.items())):
        if name in schema.names:
            values = normalize_dtype(original)
            if name in schema.fitted_levels:
                values = match_numbers_to_levels(values, schema.fitted_levels[name])
            if values is not original:
                table.isetitem(index, values)
    return table


def _require_exact_ids(ids: pd.Series) -> None:
    """Reject floating-point ids too large for consecutive integers to differ."""
    if ids.dtype.kind != "f":
        return
    numbers = ids.dropna().to_numpy()
    precision_bits = np.finfo(numbers.dtype).nmant + 1
    if len(rounded := numbers[np.isfinite(numbers) & (np.abs(numbers) > 2.0**precision_bits)]):
        raise DataError(
            f"Column {ids.name!r} stores ids above 2^{precision_bits} as {numbers.dtype} "
            f"({format_values(map(int, pd.unique(rounded)), 3)}), which rounds them, so different subjects may "
            "share one. Read the ids from their source as text or as 64-bit integers."
        )


def _join_tables(visits: pd.DataFrame, subjects: pd.DataFrame, subject: str) -> pd.DataFrame:
    visits, subjects = (table.assign(**{subject: mask_blank_text(table[subject])}) for table in (visits, subjects))
    visits, subjects = visits.reset_index(drop=True), subjects[subjects[subject].notna()].reset_index(drop=True)
    require_columns(subjects, subjects.columns, "subjects")
    if pd.api.types.is_numeric_dtype(visits[subject]) != pd.api.types.is_numeric_dtype(subjects[subject]):
        # A file's ids become text as soon as one of them is, so the two tables can differ in type.
        visits, subjects = (
            table.assign(**{subject: table[subject].astype(object).map(format_level, na_action="ignore")})
            for table in (visits, subjects)
        )
    ids = pd.Index(subjects[subject].astype(object))
    if ids.has_duplicates:
        repeated = ids[ids.duplicated()].unique()
        raise DataError(
            f"The subjects table repeats {format_count(len(repeated), 'id')} ({format_values(repeated)}). "
            "Keep one row for each."
        )
    if len(visits) and not visits[subject].isin(ids).any():
        raise DataError(
            f"The two tables share no {subject!r}: visits have {format_values(visits[subject].unique(), 3)} and "
            f"subjects {format_values(ids, 3)}. Use the same spelling in both."
        )
    unvisited = subjects.loc[~subjects[subject].isin(visits[subject]), [subject]]
    if len(unvisited):
        all_ids = pd.concat([visits[subject].astype(object), unvisited[subject].astype(object)], ignore_index=True)
        visits = visits.reindex(all_ids.index).assign(**{subject: all_ids.infer_objects()})
    subject_columns = subjects.drop(columns=subject).reindex(ids.get_indexer(visits[subject])).reset_index(drop=True)
    shared_names = [name for name in subject_columns.columns if name in visits.columns]
    require_columns(visits, shared_names, "visits")
    for name in shared_names:
        subject_columns[name] = _merge_column_copies(visits[name], subject_columns[name], visits[subject])
    return pd.concat([visits.drop(columns=shared_names), subject_columns], axis=1)


def _merge_column_copies(by_visit: pd.Series, by_subject: pd.Series, ids: pd.Series) -> pd.Series:
    """Return one column from the two tables' copies, which must agree."""
    by_visit, by_subject = (mask_blank_text(normalize_dtype(values)) for values in (by_visit, by_subject))
    is_in_both = by_visit.notna() & by_subject.notna()
    differs = by_visit[is_in_both].astype(object) != by_subject[is_in_both].astype(object)
    if differs.any():
        conflicting_ids = ids[is_in_both][differs].unique()
        raise DataError(
            f"Column {by_visit.name!r} is in both tables and differs for "
            f"{format_count(len(conflicting_ids), 'subject')} ({format_values(conflicting_ids)}). Drop or rename it in "
            "one of them."
        )
    if not (by_visit.notna() & ~is_in_both).any():
        return by_subject
    return by_subject.astype(object).where(by_subject.notna(), by_visit.astype(object)).infer_objects()
