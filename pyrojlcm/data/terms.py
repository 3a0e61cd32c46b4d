"""The names and roles of the columns of a cohort's design matrices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MarkerTerms:
    """One marker's columns, named as formulaic names them (``"Intercept"``, ``"I(age ** 2)"``)."""

    name: str
    fixed: tuple[str, ...]
    by_class: tuple[bool, ...]  # one per fixed column
    random: tuple[str, ...]


@dataclass(frozen=True)
class HazardTerm:
    """One column of the hazard's covariates, named without its wrappers."""

    name: str
    by_class: bool
    causes: tuple[int, ...]  # indices in ``Terms.causes`` that it acts on
    shared: bool  # one coefficient for all those causes
    varying: bool


@dataclass(frozen=True)
class Terms:
    """The names and roles of every design column."""

    markers: tuple[MarkerTerms, ...]
    causes: tuple[str, ...]  # empty without a survival submodel
    hazard: tuple[HazardTerm, ...]
    membership: tuple[str, ...]  # without the intercept, which every gate has
    profile_continuous: tuple[str, ...]
    profile_levels: tuple[tuple[str, tuple[str, ...]], ...]  # (column, its levels) of each discrete covariate

    @property
    def has_varying_hazard_terms(self) -> bool:
        return any(term.varying for term in self.hazard)
