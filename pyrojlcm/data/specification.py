"""``JointData``'s arguments, parsed and checked before any data are read."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyrojlcm.common.limits import MAX_CAUSES, MAX_MARKERS, MAX_TERMS, require_at_most
from pyrojlcm.common.messages import format_values
from pyrojlcm.data.change_dates import bind_time, find_date_columns
from pyrojlcm.data.columns import format_level
from pyrojlcm.data.declared_values import parse_allow_extreme, parse_missing_values
from pyrojlcm.data.expressions import Expression
from pyrojlcm.data.formulas import Term, parse_terms, split_sides, split_top_level
from pyrojlcm.data.time_expressions import find_dates
from pyrojlcm.errors import DataError


@dataclass(frozen=True)
class MarkerFormulas:
    """One marker's formulas."""

    response: Expression
    fixed: tuple[Term, ...]
    by_class: frozenset[frozenset[str]]  # keys of the fixed terms that differ by class
    random: tuple[Term, ...]

    @property
    def covariates(self) -> tuple[str, ...]:
        return list_term_columns(self.fixed + self.random)


@dataclass(frozen=True)
class SurvCall:
    """The arguments of ``Surv()``."""

    entry: Expression | None
    time: Expression
    status: Expression

    @property
    def columns(self) -> tuple[str, ...]:
        return _deduplicate_names(
            column for expression in (self.entry, self.time, self.status) if expression for column in expression.columns
        )


class Specification:
    """The role of each column. The parameters are ``JointData``'s; ``arguments`` holds them as JSON."""

    def __init__(
        self,
        *,
        subject: str,
        time: str,
        longitudinal: str | Sequence[str] | None,
        mixture: str | Sequence[str | None] | None,
        random: str | Sequence[str | None] | None,
        survival: str | None,
        causes: Mapping[Any, str] | None,
        membership: str | None,
        profile: str | Sequence[str] | None,
        known_class: str | None,
        read_options: Mapping[str, Any] | None,
        missing_values: Mapping[str, Any] | None = None,
        allow_extreme: str | Sequence[str] | None = None,
    ) -> None:
        self.subject, self.time = _validate_column_name(subject, "subject"), _validate_column_name(time, "time")
        self.known_class = None if known_class is None else _validate_column_name(known_class, "known_class")
        self.markers = _parse_markers(longitudinal, mixture, random, time)
        self.outcome, self.hazard = _parse_survival(survival)
        self.causes = None if causes is None else _parse_causes(causes, self.outcome)
        self.membership = _parse_covariate_terms("~ 1" if membership is None else membership, "membership")
        self.membership = tuple(term for term in self.membership if term.factors)
        self.profile = _parse_profile(profile)
        if read_options is not None and not isinstance(read_options, Mapping):
            raise DataError("read_options must be a dictionary, such as {'decimal': ','}.")
        self.read_options = dict(read_options or {})
        self.missing_values = parse_missing_values(missing_values)
        self.allow_extreme = parse_allow_extreme(allow_extreme)
        self.arguments: dict[str, Any] = {
            "subject": subject,
            "time": time,
            "longitudinal": _to_json(longitudinal),
            "mixture": _to_json(mixture),
            "random": _to_json(random),
            "survival": survival,
            "causes": self.causes,
            "membership": membership,
            "profile": _to_json(profile),
            "known_class": known_class,
            "read_options": self.read_options or None,
            "missing_values": self.missing_values or None,
            "allow_extreme": self.allow_extreme or None,
        }
        self.membership_columns = list_term_columns(self.membership)
        self.hazard_columns = list_term_columns(self.hazard)
        self.marker_covariates = _deduplicate_names(column for marker in self.markers for column in marker.covariates)
        self.responses = _deduplicate_names(column for marker in self.markers for column in marker.response.columns)
        self.fixed_hazard_columns = list_term_columns(term for term in self.hazard if "varying" not in term.wrappers)
        self.has_visits = bool(self.markers) or any("varying" in term.wrappers for term in self.hazard)
        self._validate_roles()
        self._bind_time({})

    def list_covariates(self, markers: bool = True) -> tuple[str, ...]:
        """Return the columns on the right of the formulas, without the visit time."""
        names = self.membership_columns + self.hazard_columns + self.profile + (self.marker_covariates * markers)
        return _deduplicate_names(name for name in names if not (self.has_visits and name == self.time))

    @property
    def measured_columns(self) -> tuple[str, ...]:
        """The columns that the formulas read."""
        return _deduplicate_names(
            (self.time, *self.list_covariates(), *self.responses, *(self.outcome.columns if self.outcome else ()))
        )

    @property
    def terms(self) -> tuple[Term, ...]:
        """The terms on the right of every formula."""
        marker_terms = tuple(term for marker in self.markers for term in marker.fixed + marker.random)
        return self.hazard + self.membership + marker_terms

    @property
    def state_columns(self) -> tuple[str, ...]:
        """The covariates of the gate and the hazard, which have one value at each time."""
        return self.membership_columns + self.hazard_columns

    @property
    def categorical_columns(self) -> set[str]:
        """The columns that some formula declares categorical."""
        return {name for term in self.terms for factor in term.factors for name in factor.categorical_columns}

    def require_exogenous_covariates(self) -> None:
        """Reject a marker that its covariates determine. ``I(y - y0) ~ y0`` is valid: ``y`` is not a covariate."""
        for marker in self.markers:
            if set(marker.response.columns) <= {*marker.covariates, self.time}:
                raise DataError(
                    f"The marker {marker.response.label!r} cannot be its own covariate. Remove "
                    f"{format_values(marker.response.columns)} from the right side of longitudinal and from random."
                )

    def bind_clocks(self, clock_slopes: Mapping[str, float]) -> Specification:
        """Return the specification with the dates on columns that are linear in time, as in ``I(age >= onset_age)``."""
        if {**clock_slopes, self.time: 1.0} == self._clock_slopes:
            return self
        bound = copy.copy(self)
        bound._bind_time(clock_slopes)
        return bound

    def _bind_time(self, clock_slopes: Mapping[str, float]) -> None:
        """Find the ``date_columns``, and bind each factor to them."""
        self._clock_slopes = clock_slopes = {**clock_slopes, self.time: 1.0}
        excluded = self.profile + self.responses + (self.outcome.columns if self.outcome else ())
        self.date_columns = find_date_columns(self.terms if self.has_visits else (), self.time, clock_slopes, excluded)
        if self.has_visits:
            bind = partial(bind_time, time=self.time, clocks=clock_slopes, dates=self.date_columns)
            self.hazard, self.membership = bind(self.hazard), bind(self.membership)
            self.markers = tuple(
                replace(marker, fixed=bind(marker.fixed), random=bind(marker.random)) for marker in self.markers
            )

    def _validate_roles(self) -> None:
        if not (self.markers or self.outcome or self.profile):
            raise DataError("There is nothing to model. Pass at least one of longitudinal, survival and profile.")
        if self.subject in self.list_covariates():
            raise DataError(f"The subject column {self.subject!r} cannot be a covariate. Remove it from the formulas.")
        for term in self.hazard:
            if "varying" not in term.wrappers and any(
                find_dates(factor, self.time, {self.time: 1.0}) for factor in term.factors
            ):
                raise DataError(
                    f"The term {term.label!r} changes over time. Write varying({term.label}) in the survival formula."
                )
        if self.has_visits and self.time in self.fixed_hazard_columns + self.profile:
            hint = "" if self.time in self.profile else ", or put the term inside varying() to evaluate it over time"
            raise DataError(
                f"The visit time {self.time!r} is not a baseline covariate. Use its baseline value instead{hint}."
            )
        if shared_columns := [name for name in self.profile if name in self.membership_columns]:
            raise DataError(
                f"{format_values(shared_columns)} cannot be in both membership and profile: the profile already makes "
                "class membership depend on it. Keep it in one of them."
            )
        if self.outcome:
            outcome_columns = {*self.outcome.time.columns, *self.outcome.status.columns}
            outcome_columns -= set(self.outcome.entry.columns if self.outcome.entry else ())
            # An exit such as `age0 + years` may be built from a baseline covariate.
            outcome_columns -= set(() if self.outcome.time.is_column else self.outcome.time.columns)
            if leaked := sorted(outcome_columns.intersection(self.list_covariates())):
                raise DataError(
                    f"The outcome {format_values(leaked)} cannot be a covariate too: it would leak into predictions."
                )


def list_term_columns(terms: Iterable[Term]) -> tuple[str, ...]:
    """Return the distinct columns that ``terms`` read."""
    return _deduplicate_names(column for term in terms for column in term.columns)


def quote_column(column: str) -> str:
    """Return a column's name as a formula requires it, in backticks unless it is an identifier."""
    return column if str(column).isidentifier() else f"`{column}`"


def _deduplicate_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _to_json(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else value


def _validate_column_name(name: object, argument: str) -> str:
    if not isinstance(name, str):
        raise DataError(f"{argument} must be the name of a column, not {type(name).__name__}.")
    return name


def _parse_unwrapped_terms(text: str, argument: str) -> tuple[Term, ...]:
    terms = parse_terms(text)
    if wrappers := sorted({wrapper for term in terms for wrapper in term.wrappers}):
        raise DataError(f"{wrappers[0]}() belongs in the survival formula only. Remove it from {argument}.")
    return terms


def _parse_covariate_terms(formula: object, argument: str) -> tuple[Term, ...]:
    left, right = split_sides(formula, argument)
    if left:
        raise DataError(f"{argument} takes nothing on the left of the ~. Write '~ {right}'.")
    return _parse_unwrapped_terms(right, argument)


def _parse_random_terms(formula: object) -> tuple[Term, ...]:
    right = split_sides(formula, "random")[1]
    if right.startswith("(") and right.endswith(")"):
        right = right[1:-1]
    effects, *groups = split_top_level(right.replace("||", "|"), "|")
    if groups:
        raise DataError(
            f"random={formula!r} has a grouping factor, but random effects are always grouped by subject=. "
            f"Remove '| {groups[0]}' and write random='~ {effects}'."
        )
    return _parse_covariate_terms(formula, "random")


def _broadcast_to_markers(value: object, marker_count: int, argument: str) -> list:
    if not isinstance(value, list | tuple):
        return [value] * marker_count
    if len(value) != marker_count:
        raise DataError(
            f"{argument} lists {len(value)} formulas and longitudinal {marker_count}. Pass one, or one per marker."
        )
    return list(value)


def _parse_markers(longitudinal: object, mixture: object, random: object, time: str) -> tuple[MarkerFormulas, ...]:
    formulas = list(longitudinal) if isinstance(longitudinal, list | tuple) else [longitudinal]
    if longitudinal is None or not formulas:
        if mixture is not None or random is not None:
            raise DataError("mixture and random describe a marker. Omit them when longitudinal is None.")
        return ()
    require_at_most(len(formulas), MAX_MARKERS, "markers")
    mixtures = _broadcast_to_markers(mixture, len(formulas), "mixture")
    randoms = _broadcast_to_markers(random, len(formulas), "random")
    markers = tuple(_parse_marker(*arguments, time) for arguments in zip(formulas, mixtures, randoms, strict=True))
    if len({marker.response.label for marker in markers}) < len(markers):
        raise DataError("longitudinal lists the same marker twice. Pass one formula per marker.")
    for marker, marker_mixture in zip(markers, mixtures, strict=True):
        # One mixture formula for several markers may name terms that only some of them have.
        present_keys = {
            term.key
            for candidate in ([marker] if isinstance(mixture, list | tuple) else markers)
            for term in candidate.fixed
        }
        terms = () if marker_mixture is None else _parse_covariate_terms(marker_mixture, "mixture")
        if absent_labels := [term.label for term in terms if term.factors and term.key not in present_keys]:
            raise DataError(
                f"mixture has {format_values(absent_labels)}, which the longitudinal formula lacks. Add it there too."
            )
    return markers


def _parse_marker(formula: object, mixture: object, random: object, time: str) -> MarkerFormulas:
    left, right = split_sides(formula, "longitudinal")
    if not left or not (response := Expression(left)).columns:
        raise DataError(
            f"longitudinal={formula!r} needs the marker on the left of the ~, as in 'y ~ {quote_column(time)}'."
        )
    if len(split_top_level(left, "+")) > 1:
        raise DataError(f"For several markers set longitudinal to a list of formulas; for their sum write I({left}).")
    fixed = _parse_unwrapped_terms(right, "longitudinal")
    by_class = fixed if mixture is None else _parse_covariate_terms(mixture, "mixture")
    effects = _parse_random_terms(f"~ {quote_column(time)}" if random is None else random)
    return MarkerFormulas(response, fixed, frozenset(term.key for term in by_class), effects)


def _parse_survival(formula: object) -> tuple[SurvCall | None, tuple[Term, ...]]:
    if formula is None:
        return None, ()
    left, right = split_sides(formula, "survival")
    call = re.fullmatch(r"Surv\s*\((.*)\)", left, flags=re.DOTALL)
    arguments = [Expression(text) for text in split_top_level(call[1], ",")] if call else []
    if len(arguments) not in (2, 3) or not all(expression.columns for expression in arguments[-2:]):
        raise DataError(
            f"survival={formula!r} must start with 'Surv(time, status) ~' or 'Surv(entry, time, status) ~'."
        )
    outcome = SurvCall(arguments[0] if len(arguments) == 3 else None, arguments[-2], arguments[-1])
    return outcome, tuple(term for term in parse_terms(right) if term.factors)


def _parse_causes(causes: object, outcome: SurvCall | None) -> dict[str, str]:
    if outcome is None:
        raise DataError("causes describes the event. Omit it when survival is None.")
    if not isinstance(causes, Mapping) or not causes or not all(isinstance(name, str) for name in causes.values()):
        raise DataError("causes must map status values to names, such as {1: 'transplant', 2: 'death'}.")
    require_at_most(len(set(causes.values())), MAX_CAUSES, "causes", "Merge the rare causes.")
    return {format_level(value): name for value, name in causes.items()}


def _parse_profile(profile: object) -> tuple[str, ...]:
    if profile is None:
        return ()
    if isinstance(profile, list | tuple):
        require_at_most(len(profile), MAX_TERMS, "profile covariates")
        return _deduplicate_names(_validate_column_name(name, "Each entry of profile") for name in profile)
    terms = [term for term in _parse_covariate_terms(profile, "profile") if term.factors]
    if derived := [term.label for term in terms if len(term.factors) > 1 or not term.factors[0].is_column]:
        raise DataError(
            f"profile takes plain columns, not {format_values(derived)}. Add that to the table as a column."
        )
    return list_term_columns(terms)
