"""Learn, from the data that a model is fitted to, the state with which new data are encoded."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from pyrojlcm.common.limits import MAX_TERMS, require_at_most
from pyrojlcm.data.change_dates import find_observed_dates
from pyrojlcm.data.cleaning import CleanData
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.design import learn_design_state, require_full_rank
from pyrojlcm.data.formulas import Term
from pyrojlcm.data.marker_ranges import learn_marker_quantiles
from pyrojlcm.data.model_columns import ModelColumns, add_intercept
from pyrojlcm.data.outcome import learn_coding
from pyrojlcm.data.repeated_rows import has_equal_replicates
from pyrojlcm.data.rounding import round_summaries
from pyrojlcm.data.rows import Rows
from pyrojlcm.data.specification import Specification, list_term_columns
from pyrojlcm.data.summaries import find_clock_slopes, summarize_column, summarize_visit_times
from pyrojlcm.data.terms import Terms
from pyrojlcm.data.time_terms import sample_hazard_design
from pyrojlcm.errors import DataError


def learn_state(specification: Specification, data: CleanData, parent: ModelColumns | None = None) -> dict:
    """Return the state of an ``Encoder``, as JSON. ``parent`` belongs to the data that these are a subset of."""
    specification, markers = specification.bind_clocks(find_clock_slopes(data.rows, specification)), []
    for marker, measured in zip(specification.markers, data.measured, strict=True):
        if not measured.any():
            raise DataError(f"The marker {marker.response.label!r} has no usable values. Check it, or remove it.")
        rows = data.rows.select_rows(measured)
        markers.append(
            [learn_design_state(terms, rows.columns, rows.format_subjects) for terms in (marker.fixed, marker.random)]
        )
    if specification.has_visits and not data.is_visit.any():
        raise DataError(f"The visit time {specification.time!r} has no values. Fill it in, or set time=.")
    outcome, parent_coding = specification.outcome, parent.coding if parent else None
    return {
        "columns": round_summaries(_summarize_columns(specification, data), specification),
        "marker_quantiles": learn_marker_quantiles(specification, data),
        "status": outcome and learn_coding(outcome, specification.causes, data.outcome, parent_coding).to_json(),
        "has_equal_replicates": has_equal_replicates(data.rows, data.is_measured)
        or bool(parent and parent.state.get("has_equal_replicates")),
        "observed_dates": parent.observed_dates if parent else _find_observed_dates(specification, data),
        "markers": markers,
        "membership": _learn_design(specification.membership, data),
        "hazard": _learn_design(specification.hazard, data),
    }


def require_continuous_markers(cohort: Cohort, terms: Terms) -> None:
    """Reject a marker with two values, which a mixture of Gaussians would split into spurious classes."""
    for marker, rows in zip(terms.markers, cohort.markers, strict=True):
        values = rows.value.numpy()
        low, high = values.min(), values.max()
        if low < high and ((values == low) | (values == high)).all():
            raise DataError(
                f"The marker {marker.name!r} is binary: its only values are {low:g} and {high:g}. Markers are modeled "
                "as Gaussian, which would find classes that do not exist. Use the measurement that it was derived "
                "from, or use it as a covariate: in varying(), or its baseline value in membership or profile."
            )


def require_estimable(cohort: Cohort, model: ModelColumns, changing: tuple[str, ...]) -> None:
    """Reject constant markers, and constant or collinear terms."""
    terms, specification = model.terms, model.specification
    for marker, rows in zip(terms.markers, cohort.markers, strict=True):
        if not np.ptp(rows.value.numpy()):
            raise DataError(f"The marker {marker.name!r} is constant. Remove it.")
        require_full_rank(rows.fixed.numpy(), marker.fixed, f"the longitudinal formula of {marker.name!r}")
        require_full_rank(rows.random.numpy(), marker.random, f"the random effects of {marker.name!r}")
    membership_rows = cohort.visits if set(specification.membership_columns) & set(changing) else cohort
    require_full_rank(membership_rows.membership.numpy(), terms.membership, "the membership formula", intercept=True)
    hazard = sample_hazard_design(model, cohort) if set(specification.hazard_columns) & set(changing) else cohort.hazard
    for cause in range(len(terms.causes)):
        term_indices = [index for index, term in enumerate(terms.hazard) if cause in term.causes]
        names = [terms.hazard[index].name for index in term_indices]
        require_full_rank(hazard.numpy()[:, term_indices], names, "the survival formula", intercept=True)
    profile = cohort.profile_continuous.numpy()
    complete_rows = profile[~np.isnan(profile).any(axis=1)]
    if len(complete_rows) > 10 * profile.shape[1]:  # a few complete rows can be collinear by chance
        require_full_rank(complete_rows, terms.profile_continuous, "the profile", intercept=True)


def _find_observed_dates(specification: Specification, data: CleanData) -> list[str]:
    dates = {name: form for name, form in specification.date_columns.items() if name not in data.changing}
    return find_observed_dates(dates, data.baseline.columns, data.follow_up[1] if data.follow_up else None)


def _learn_design(terms: tuple[Term, ...], data: CleanData) -> dict:
    """Learn from one row per subject, so that subjects have equal weight, unless ``terms`` change by visit."""
    rows: Rows = (
        data.rows.select_rows(data.is_visit) if set(list_term_columns(terms)) & set(data.changing) else data.baseline
    )
    return learn_design_state(add_intercept(terms), rows.columns, rows.format_subjects)


def _summarize_columns(specification: Specification, data: CleanData) -> dict[str, dict]:
    start_time, summaries = float(np.fmin.reduce(data.rows.time)), {}
    for name in data.baseline.columns:
        changes = name in data.changing
        rows = data.rows if changes else data.baseline
        column = rows.columns[name]
        if pd.isna(column).all():
            raise DataError(f"Column {name!r} has no values. Fill it in, or remove it from the formulas.")
        summary: dict
        if specification.has_visits and name == specification.time:
            summary = asdict(summarize_visit_times(column, start_time))
        else:
            # The mean of a column that is used as categories is not one of them.
            is_binary = name in specification.profile and len(pd.unique(column[~pd.isna(column)])) == 2
            summary = asdict(
                summarize_column(
                    rows, column, changes, is_binary or name in specification.categorical_columns, start_time
                )
            )
        if name in specification.profile and (levels := summary["levels"] or summary["values"]):
            _validate_profile_levels(name, len(levels))
        summaries[name] = summary
    return summaries


def _validate_profile_levels(name: str, level_count: int) -> None:
    if level_count == 1:
        raise DataError(f"Constant in the profile: {name!r}. Remove it from profile.")
    require_at_most(level_count, MAX_TERMS, f"levels in {name!r}", "Group them, or use the column as a number.")
