"""Convert cleaned columns to a cohort's tensors."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.data.cleaning import CleanData, impute_before_visits
from pyrojlcm.data.clocks import require_same_clock
from pyrojlcm.data.cohort import BeforeVisits, Cohort, MarkerRows, Visits
from pyrojlcm.data.columns import recode_levels
from pyrojlcm.data.model_columns import ModelColumns
from pyrojlcm.data.outcome import read_events, read_known_classes, read_numbers
from pyrojlcm.data.repeated_rows import require_no_repeated_rows
from pyrojlcm.data.rows import Rows


def assemble_cohort(model: ModelColumns, data: CleanData, outcome: bool) -> Cohort:
    """Return the cohort of ``data``, with its events if ``outcome`` is true."""
    specification, baseline, visits = model.specification, data.baseline, data.rows.select_rows(data.is_visit)
    columns_before_visits = impute_before_visits(
        baseline.columns, data.changing, model.summaries, specification.time, len(baseline)
    )
    visit_counts = np.bincount(visits.subject, minlength=len(baseline))
    last_visit = np.cumsum(visit_counts) - 1

    def evaluate_design(
        build_design: Callable, columns: tuple[str, ...], visit_index: np.ndarray
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a design for each subject at its ``visit_index``, for every visit, and before the first visit."""
        by_subject = build_design(baseline.columns, len(baseline), baseline.format_subjects)
        if not set(columns) & set(data.changing):
            return _to_tensor(by_subject), _to_tensor(by_subject.take(visits.subject, axis=0)), _to_tensor(by_subject)
        by_visit = build_design(visits.columns, len(visits), visits.format_subjects)
        by_subject[visit_counts > 0] = by_visit[visit_index[visit_counts > 0]]
        return (
            _to_tensor(by_subject),
            _to_tensor(by_visit),
            _to_tensor(build_design(columns_before_visits, len(baseline), baseline.format_subjects)),
        )

    membership = evaluate_design(
        model.build_membership_design, specification.membership_columns, last_visit - visit_counts + 1
    )
    hazard = evaluate_design(model.build_hazard_design, specification.hazard_columns, last_visit)
    visit_table = pd.DataFrame(
        {name: visits.columns[name] for name in baseline.columns}, index=pd.RangeIndex(len(visits))
    )
    subject_index = pd.RangeIndex(len(baseline))
    continuous, discrete = _build_profile(model, baseline)
    cohort = Cohort(
        ids=baseline.ids,
        baseline=pd.DataFrame(baseline.columns, index=subject_index),
        visits=Visits(_to_tensor(visits.subject), _to_tensor(visits.time), membership[1], hazard[1], visit_table),
        markers=tuple(_build_marker_rows(model, marker_index, data) for marker_index in range(len(model.markers))),
        events=read_events(specification.outcome, model.coding, data.outcome, *data.follow_up)
        if outcome and specification.outcome and data.follow_up
        else None,
        membership=membership[0],
        hazard=hazard[0],
        profile_continuous=continuous,
        profile_discrete=discrete,
        known_class=read_known_classes(specification.known_class, data.outcome),
        before_visits=BeforeVisits(pd.DataFrame(columns_before_visits, index=subject_index), membership[2], hazard[2]),
    )
    if data.validate:
        # The same data must pass as new data and in any subset, so what the fitted data allowed stays allowed.
        allow_equal = data.is_new and bool(model.state.get("has_equal_replicates"))
        require_no_repeated_rows(data.rows, data.is_measured, data.table, specification.responses, allow_equal)
        require_same_clock(cohort, specification)
    return cohort


def _to_tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def _build_marker_rows(model: ModelColumns, marker_index: int, data: CleanData) -> MarkerRows:
    is_measured = data.measured[marker_index]
    rows = data.rows.select_rows(is_measured)
    fixed, random = (
        design.build_matrix(rows.columns, len(rows), rows.format_subjects) for design in model.markers[marker_index]
    )
    value = read_numbers(model.specification.markers[marker_index].response, rows)
    return MarkerRows(
        *map(_to_tensor, (rows.subject, np.flatnonzero(is_measured[data.is_visit]), rows.time, value, fixed, random))
    )


def _build_profile(model: ModelColumns, baseline: Rows) -> tuple[Tensor, Tensor]:
    continuous = [baseline.columns[name] for name in model.terms.profile_continuous]
    discrete = [
        recode_levels(baseline.columns[name], levels, name).codes for name, levels in model.terms.profile_levels
    ]
    return (
        _to_tensor(np.array(continuous, dtype=np.float64).reshape(len(continuous), len(baseline)).T),
        _to_tensor(np.array(discrete, dtype=np.int64).reshape(len(discrete), len(baseline)).T),
    )
