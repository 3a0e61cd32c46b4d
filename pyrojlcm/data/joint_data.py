"""The user's data, checked once, with the role of each column."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyrojlcm.common.messages import format_count, format_values
from pyrojlcm.data.assembly import assemble_cohort
from pyrojlcm.data.cleaning import CleanData, clean_data
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.data.late_values import require_no_late_first_visits
from pyrojlcm.data.learning import learn_state, require_continuous_markers, require_estimable
from pyrojlcm.data.model_columns import ModelColumns
from pyrojlcm.data.rounded_clocks import require_exact_clocks
from pyrojlcm.data.rows import Exclusions
from pyrojlcm.data.specification import Specification, quote_column
from pyrojlcm.data.tables import RowSource, Source, load_table
from pyrojlcm.errors import DataError


class _DefaultFormula(Enum):
    LONGITUDINAL = "y ~ time"

    def __repr__(self) -> str:
        return repr(self.value)


class JointData(RowSource):
    """Repeated measurements and a time to event, with the role of each column.

    Parameters
    ----------
    visits : DataFrame or path
        One row per visit, in any order. It is not modified.
    subjects : DataFrame or path, optional
        One row per subject, joined to the visits by id.
    subject, time : str
        The columns of ids and of visit times, on the event's clock. ``time`` is not needed without a marker.
    longitudinal : str, list of str or None
        A formula for each marker. By default, ``y`` is linear in the ``time`` column.
    mixture : str or list of str, optional
        The terms whose coefficients differ by class; by default, all.
    random : str or list of str, optional
        Random effects; by default an intercept and a slope in ``time``, and ``"~ 0"`` for none.
    survival : str or None
        ``"Surv([entry,] time, status) ~ terms"``. The status is 0 (censored) or 1..K (causes), or an expression
        such as ``status == "dead"``. Effects are common to classes unless in ``mixture(x)``, and specific to each
        cause unless in ``common(x)``; ``cause(x, "death")`` acts on one cause; ``varying(x)`` changes over time.
    causes : dict, optional
        Status values and their names, such as ``{1: "transplant", 2: "death"}``. One other value may mean censored.
    membership : str
        The inputs of the gate.
    profile : str or list of str, optional
        Baseline covariates whose distribution differs by class.
    known_class : str, optional
        A column with the class (1..G) of some subjects, and empty for the rest.
    read_options : dict, optional
        For paths: ``sep``, ``decimal``, ``header``, ``encoding`` and ``sheet``.
    missing_values : dict, optional
        Codes that mean missing, by column, such as ``{"y": [999, -99]}``. They also apply to new data.
    allow_extreme : str or list of str, optional
        Columns whose extreme values are genuine, and are not to be rejected as codes or outliers.

    Attributes
    ----------
    table : DataFrame
        The rows that were kept, with all their columns, sorted by subject and time.
    excluded : DataFrame
        What was excluded: ``subject``, number of ``rows``, ``reason``, and whether that was the ``whole_subject``.
    description : dict
        Counts of subjects, visits, measurements, events and exclusions, with no ids.
    cohort : Cohort
        The data as tensors.
    encoder : Encoder
        Encodes new data in the same way.

    Raises
    ------
    DataError
        If the data or a formula cannot be used. The message says what to change.

    Warns
    -----
    DataWarning
        If subjects or rows are excluded for missing values.
    """

    def __init__(
        self,
        visits: Source,
        subjects: Source | None = None,
        *,
        subject: str = "id",
        time: str = "time",
        longitudinal: str | Sequence[str] | _DefaultFormula | None = _DefaultFormula.LONGITUDINAL,
        mixture: str | Sequence[str | None] | None = None,
        random: str | Sequence[str | None] | None = None,
        survival: str | None = "Surv(event_time, event) ~ 1",
        causes: Mapping[Any, str] | None = None,
        membership: str | None = "~ 1",
        profile: str | Sequence[str] | None = None,
        known_class: str | None = None,
        read_options: Mapping[str, Any] | None = None,
        missing_values: Mapping[str, Any] | None = None,
        allow_extreme: str | Sequence[str] | None = None,
    ) -> None:
        specification = Specification(
            subject=subject,
            time=time,
            longitudinal=f"y ~ {quote_column(time)}" if isinstance(longitudinal, _DefaultFormula) else longitudinal,
            mixture=mixture,
            random=random,
            survival=survival,
            causes=causes,
            membership=membership,
            profile=profile,
            known_class=known_class,
            read_options=read_options,
            missing_values=missing_values,
            allow_extreme=allow_extreme,
        )
        data = self._learn_and_encode(load_table(visits, subjects, specification), specification)
        data.exclusions.emit_warning("Fill in the values to keep them; `excluded` lists them all.")

    @classmethod
    def restore(cls, encoder: Encoder, rows: pd.DataFrame, excluded: pd.DataFrame, description: dict) -> JointData:
        """Rebuild fitted data from their ``all_rows``, with the encoder's levels, knots and centres."""
        restored, model = object.__new__(cls), encoder.model_columns
        merge_ties = not model.state.get("keeps_unmerged_ties")
        data = clean_data(rows, model.specification, model.summaries, validate=False, merge_ties=merge_ties)
        restored._encode_rows(data, model)
        if "missing_profile_values" not in description:  # format 1 did not count them
            del restored.description["missing_profile_values"]
        if restored.description | {"excluded": description["excluded"]} != description:
            raise DataError("The saved rows are not the ones that were fitted. Save the model again.")
        restored.excluded, restored.description = excluded, description
        return restored

    @property
    def table(self) -> pd.DataFrame:
        return self.all_rows[~self._is_excluded].reset_index(drop=True) if self._is_excluded.any() else self.all_rows

    @cached_property
    def excluded(self) -> pd.DataFrame:
        return self._exclusions.to_frame()

    def subset(self, ids: Iterable) -> JointData:
        """Return the subjects ``ids``, with the same arguments, and levels, knots and centres learned from them."""
        requested_ids = pd.Index(list(ids))
        if len(unknown_ids := requested_ids[~requested_ids.isin(self.cohort.ids)]):
            raise DataError(f"The data have no subject {format_values(unknown_ids)}. Take the ids from `cohort.ids`.")
        subset = object.__new__(type(self))
        rows = self.all_rows[self.all_rows[self.encoder.subject].isin(requested_ids)]
        subset._learn_and_encode(rows, self._specification, parent=self.encoder.model_columns)
        return subset

    def require_constant_membership(self) -> None:
        """Raise a DataError if an input of the gate changes within a subject, which only switching classes allow."""
        if self._changing_membership_message:
            raise DataError(self._changing_membership_message)

    def __len__(self) -> int:
        return len(self.cohort)

    def __repr__(self) -> str:
        description = self.description
        lines = [f"JointData: {format_count(len(self), 'subject')}, {format_count(description['visits'], 'visit')}"]
        arguments = self.encoder.arguments
        for name in ("longitudinal", "mixture", "random", "survival", "membership", "profile", "known_class"):
            if value := arguments[name]:
                lines.append(f"  {name + ':':14}{value if isinstance(value, str) else '; '.join(map(str, value))}")
        counts = {
            "measurements": description["measurements"],
            "events": description["events"] and {**description["events"], "censored": description["censored"]},
            "left out": {
                reason: f"({format_count(entry['rows'], 'row')})" for reason, entry in description["excluded"].items()
            },
        }
        for name, entries in counts.items():
            if entries:
                lines.append(f"  {name + ':':14}{', '.join(f'{key} {count}' for key, count in entries.items())}")
        return "\n".join(lines)

    def _learn_and_encode(
        self, table: pd.DataFrame, specification: Specification, parent: ModelColumns | None = None
    ) -> CleanData:
        """Learn from ``table`` and encode it. A subset of the ``parent``'s data is not validated again."""
        data = clean_data(table, specification, validate=parent is None)
        self._encode_rows(data, ModelColumns(specification, learn_state(specification, data, parent)))
        if parent is None:
            require_continuous_markers(self.cohort, self.encoder.terms)
            require_no_late_first_visits(self.cohort, self.encoder.model_columns)
            require_exact_clocks(data.rows, self.encoder.model_columns)
        require_estimable(self.cohort, self.encoder.model_columns, data.changing)
        return data

    def _encode_rows(self, data: CleanData, model: ModelColumns) -> None:
        self._specification, self.encoder = model.specification, Encoder(model)
        self.cohort = assemble_cohort(model, data, outcome=True)
        # Excluded rows are kept here, as they may contain a subject's baseline values.
        self.all_rows, self._is_excluded = data.table.take(data.rows.source).reset_index(drop=True), data.is_excluded
        self._exclusions = data.exclusions
        self.description = self._build_description(data.exclusions)
        self._changing_membership_message = ""
        for name in (name for name in data.changing if name in model.specification.membership_columns):
            if (is_changed := data.rows.mask_changes(data.rows.columns[name])).any():
                self._changing_membership_message = (
                    f"The membership input {name!r} {data.rows.describe_changes(name, is_changed)}. "
                    "Use its baseline value, or let classes change over time with switching=."
                )

    def _build_description(self, exclusions: Exclusions) -> dict[str, Any]:
        cohort, terms, events = self.cohort, self.encoder.terms, self.cohort.events
        cause_counts, late_visit_count = np.zeros(1, dtype=int), 0
        if events is not None:
            cause_counts = np.bincount(events.cause.numpy(), minlength=len(terms.causes) + 1)
            event_time = np.where(events.cause.numpy() > 0, events.time.numpy(), np.inf)
            late_visit_count = int(
                np.count_nonzero(cohort.visits.time.numpy() > event_time[cohort.visits.subject.numpy()])
            )
        return {
            "subjects": len(cohort),
            "visits": len(cohort.visits.time),
            "measurements": {
                marker.name: len(rows.value) for marker, rows in zip(terms.markers, cohort.markers, strict=True)
            },
            "events": dict(zip(terms.causes, cause_counts[1:].tolist(), strict=True)),
            "censored": int(cause_counts[0]),
            "delayed_entry": events is not None and bool((events.entry > 0).any()),
            "visits_after_event": late_visit_count,
            "known_classes": int((cohort.known_class > 0).sum()),
            "missing_profile_values": self._count_missing_profile_values(),
            "excluded": exclusions.count_by_reason(),
        }

    def _count_missing_profile_values(self) -> dict[str, int]:
        """Return the number of subjects without a value, for each profile covariate that has any."""
        counts = {name: int(self.cohort.baseline[name].isna().sum()) for name in self._specification.profile}
        return {name: count for name, count in counts.items() if count}
