"""Every design of a model, rebuilt from its formulas and their learned state."""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from pyrojlcm.common.limits import MAX_RANDOM_EFFECTS, require_at_most
from pyrojlcm.common.messages import format_values
from pyrojlcm.data.columns import Column, format_level
from pyrojlcm.data.design import Design, SubjectFormatter
from pyrojlcm.data.formulas import Term
from pyrojlcm.data.outcome import StatusCoding
from pyrojlcm.data.specification import Specification
from pyrojlcm.data.summaries import ColumnSummary
from pyrojlcm.data.terms import HazardTerm, MarkerTerms, Terms
from pyrojlcm.data.time_expressions import is_piecewise_constant
from pyrojlcm.errors import DataError


def add_intercept(terms: tuple[Term, ...]) -> tuple[Term, ...]:
    """Return ``terms`` after an intercept. Gates and hazards have one, so their factors omit a reference level."""
    return (Term(), *{term.key: term for term in terms}.values())


class ModelColumns:
    """The designs and column summaries of a specification, from the ``state`` that ``learn_state`` returns."""

    def __init__(self, specification: Specification, state: dict) -> None:
        self.state = state
        self.is_format1 = bool(state.get("format1"))  # a model saved in format 1 keeps that release's semantics
        self.summaries = {name: ColumnSummary(**summary) for name, summary in state["columns"].items()}
        # The time, and the columns that are linear in it.
        self.clock_slopes = {name: summary.slope for name, summary in self.summaries.items() if summary.slope}
        if not self.is_format1:
            specification.require_exogenous_covariates()
            specification = specification.bind_clocks(self.clock_slopes)
        self.specification = specification
        self.coding = StatusCoding.from_json(state["status"]) if specification.outcome else StatusCoding({}, None)
        self.markers = [
            (Design(marker.fixed, fixed), Design(marker.random, random))
            for marker, (fixed, random) in zip(specification.markers, state["markers"], strict=True)
        ]
        self._membership = Design(add_intercept(specification.membership), state["membership"])
        self.hazard_design = Design(add_intercept(specification.hazard), state["hazard"])
        # A term can occur twice, with other wrappers for another cause.
        hazard = [
            (index, term)
            for term in specification.hazard
            for index, column_term in enumerate(self.hazard_design.column_terms)
            if column_term.key == term.key
        ]
        self._hazard_indices = [index for index, _ in hazard]
        self.observed_dates = [name for name in specification.date_columns if name in state.get("observed_dates", ())]
        self.hazard_time_terms = [index for index, (_, term) in enumerate(hazard) if self._is_time_term(term)]
        self.hazard_time_factors = list(
            {factor.label: factor for index in self.hazard_time_terms for factor in hazard[index][1].factors}.values()
        )
        self.has_smooth_hazard_terms = not all(
            is_piecewise_constant(factor, self.clock_slopes.keys()) for factor in self.hazard_time_factors
        )
        levels = {name: self._get_profile_levels(name) for name in specification.profile}
        self.terms = Terms(
            markers=tuple(self._build_marker_terms(index) for index in range(len(self.markers))),
            causes=self.coding.names,
            hazard=tuple(self._build_hazard_term(self.hazard_design.names[index], term) for index, term in hazard),
            membership=self._membership.names[1:],
            profile_continuous=tuple(name for name in levels if not levels[name]),
            profile_levels=tuple((name, levels[name]) for name in levels if levels[name]),
        )

    def build_membership_design(
        self, table: Mapping[str, Column], row_count: int, format_subjects: SubjectFormatter
    ) -> np.ndarray:
        """Return the gate's (row, input) design, without the intercept."""
        return self._membership.build_matrix(table, row_count, format_subjects, range(1, len(self._membership.names)))

    def build_hazard_design(
        self,
        table: Mapping[str, Column],
        row_count: int,
        format_subjects: SubjectFormatter,
        indices: Sequence[int] | None = None,
    ) -> np.ndarray:
        """Return the hazard's (row, term) design, or only the terms at ``indices``."""
        columns = self._hazard_indices if indices is None else [self._hazard_indices[index] for index in indices]
        return self.hazard_design.build_matrix(table, row_count, format_subjects, columns)

    def get_schedule(self, name: str) -> dict | None:
        """Return the schedule that determines a marker's covariate at each time, if it has one."""
        if self.summaries[name].changes and self.summaries[name].slope is None:
            for design in (design for pair in self.markers for design in pair):
                if name in (schedule := design.state.get("schedule", {})).get("columns", ()):
                    return schedule
        return None

    def list_marker_times(self, marker: int, constant_columns: Container[str] = ()) -> list[float] | None:
        """Return the only times at which a marker's mean is defined; None if it is defined at any."""
        for design in self.markers[marker]:
            if levels := design.list_time_levels():
                return levels
        for name in self.specification.markers[marker].covariates:
            if name not in constant_columns and (schedule := self.get_schedule(name)):
                return schedule["times"]
        return None

    def _is_time_term(self, term: Term) -> bool:
        """Return whether a hazard term is evaluated at the true times, instead of carried forward from the visits."""
        categorical = {name for factor in term.factors for name in factor.categorical_columns}
        clocks = self.clock_slopes.keys() & term.columns
        return not self.is_format1 and "varying" in term.wrappers and bool(clocks) and not clocks & categorical

    def _build_marker_terms(self, index: int) -> MarkerTerms:
        marker, (fixed, random) = self.specification.markers[index], self.markers[index]
        require_at_most(len(random.names), MAX_RANDOM_EFFECTS, f"random effects for {marker.response.label!r}")
        by_class = tuple(term.key in marker.by_class for term in fixed.column_terms)
        return MarkerTerms(marker.response.label, fixed.names, by_class, random.names)

    def _build_hazard_term(self, name: str, term: Term) -> HazardTerm:
        names = self.coding.names
        requested_causes = {cause if cause in names else self.coding.causes.get(cause, cause) for cause in term.causes}
        if unknown := sorted(requested_causes - set(names)):
            raise DataError(
                f"cause() names {format_values(unknown)}, but the causes are {format_values(names, 10)}. See causes=."
            )
        causes = tuple(index for index, cause in enumerate(names) if cause in requested_causes or not requested_causes)
        return HazardTerm(
            name, "mixture" in term.wrappers, causes, "common" in term.wrappers, "varying" in term.wrappers
        )

    def _get_profile_levels(self, name: str) -> tuple[str, ...]:
        summary = self.summaries[name]
        return tuple(summary.levels or map(format_level, summary.values or ()))
