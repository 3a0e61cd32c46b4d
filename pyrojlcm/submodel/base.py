"""Base classes and parameter declarations of the submodels.

Parameters are unconstrained reals on a standardized scale. Each is a tensor (batch, class, size), whose class axis
has length 1 if the parameter is common to the classes. The batch axis indexes starts, chains or draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.submodel.factors import EffectsTransforms, Factor
from pyrojlcm.submodel.params import ModelParams, Params
from pyrojlcm.submodel.time_points import Occasions

# Tensors derived from a cohort, subject axis last. They are a density's only data, so it can be cast or moved.
type Prepared = dict[str, Tensor]
# A submodel's constants estimated from the training data, as JSON-serialisable numbers.
type Scaling = dict[str, Any]
type Interval = Literal["identity", "log", "root", "correlation", "probability"]


@dataclass(frozen=True)
class Site:
    """A block of parameters on the standardized scale, with its default Normal(center, prior_sd) prior.

    Attributes
    ----------
    classes
        ``"contrast"`` values sum to zero over the classes, so G - 1 are free and there is no reference class.
    start
        The one-class starting value; the center by default.
    unsigned
        The model is invariant to the sign, as for a square root. Zero is then an interior point, not a boundary.
    role
        A ``"weight"`` keeps its prior in every mode. A ``"penalty"`` scales the weights: point estimation selects it
        by marginal likelihood, not by joint optimization. A ``"constant"`` is never estimated.
    terms
        The name of each element, where the site has one per term of a formula.
    """

    name: str
    size: int
    classes: Literal["common", "each", "contrast"]
    center: float | Sequence[float] = 0.0
    prior_sd: float = 1.0
    start: float | Sequence[float] | Sequence[Sequence[float]] | None = None
    unsigned: bool = False
    role: Literal["parameter", "weight", "penalty", "constant"] = "parameter"
    terms: tuple[str, ...] = ()

    def build_start(self, G: int) -> Tensor:
        """Return the starting values, in the shape (free class, size) of the sample site."""
        class_count = {"common": 1, "each": G, "contrast": G - 1}[self.classes]
        return to_float64(self.center if self.start is None else self.start).expand(class_count, self.size)


@dataclass(frozen=True)
class Block:
    """A block of parameters as they are reported, in the user's units.

    Attributes
    ----------
    interval
        The scale on which a Wald interval is symmetric.
    relative
        Relative to class 1, whose value is therefore not a parameter.
    ratio
        The name of the exponentiated estimate, if it is interpretable.
    """

    name: str
    terms: tuple[str, ...]
    by_class: bool
    interval: Interval = "identity"
    relative: bool = False
    marker: str | None = None
    cause: str | None = None
    ratio: Literal["hazard ratio", "odds ratio"] | None = None


@dataclass(frozen=True)
class Flag:
    """A diagnostic about a fit, reported to the user."""

    kind: str
    message: str


class Submodel(ABC):
    """One factor of the likelihood.

    Attributes
    ----------
    name
        Prefix of its sample sites.
    kind
        The ``submodel`` column of the estimates.
    """

    name: str
    kind: str
    sites: tuple[Site, ...]
    blocks: tuple[Block, ...]

    @abstractmethod
    def to_natural(self, params: Params) -> Params:
        """Map sites to blocks, each (batch, class or 1, term)."""

    @abstractmethod
    def from_natural(self, natural: Params) -> Params:
        """Invert ``to_natural``, also when relative blocks are not neutral in class 1."""

    def to_user_scale(self, params: Params) -> Params:
        """Return the sites that have units in the user's units, which is the scale of ``priors=``.

        Each result has the site's shape, a contrast being taken against class 1. It must be affine in its own site, and
        may also depend on the sites before it in the result and on those that the result omits.
        """
        return {}

    def canonicalize(self, params: Params) -> Params:
        """Return the equivalent parameters with every unsigned site positive."""
        return params | {site.name: params[site.name].abs() for site in self.sites if site.unsigned}

    def detect_collapse(self, params: Params, cohort: Cohort, posterior: Tensor) -> Tensor:
        """Return a mask (batch,) of likelihood singularities; ``posterior`` is (batch, class, subject)."""
        return torch.zeros(len(posterior), dtype=torch.bool, device=posterior.device)

    def explain_collapse(self, cohort: Cohort) -> str:
        """Describe the ties that can make this submodel degenerate and how to avoid it; "" if there are none."""
        return ""

    def collect_flags(self, params: Params, cohort: Cohort, posterior: Tensor) -> list[Flag]:
        """Return flags for boundary or unidentified estimates in one fit (batch size 1)."""
        return []


class LatentDraws(NamedTuple):
    """Draws of the latent variables, on which the outcomes' draws are conditional."""

    classes: Tensor  # (batch, occasion), from 0
    effects: dict[str, Tensor]  # by marker name, standardized: (batch, effect, subject)


class Outcome(Submodel):
    """A submodel of an observed outcome, conditional on the class.

    A class holds for one occasion. Methods that take ``occasions`` get None if each subject is one occasion.

    Attributes
    ----------
    needs_quadrature
        Whether the density depends on random effects that it cannot integrate in closed form.
    """

    needs_quadrature = False

    @abstractmethod
    def prepare(self, cohort: Cohort, occasions: Occasions | None = None) -> Any:
        """Reduce a cohort to the tensors that the density reads."""

    @abstractmethod
    def compute_log_density(self, params: Params, prepared: Any) -> Tensor:
        """Return the log density in the user's units, (batch, class or 1, occasion), without the random effects."""

    def compute_factors(
        self, params: ModelParams, prepared: Any, effects: EffectsTransforms
    ) -> tuple[Tensor, list[Factor]]:
        """Return the log density given the random effects: a constant (batch, class or 1, occasion) plus factors."""
        return self.compute_log_density(params[self.name], prepared), []

    def get_factor_occasions(self, prepared: Any) -> dict[str, Tensor]:
        """Return each row's occasion (row,), by ``Factor.rows``, for factors whose rows are not the occasions."""
        return {}

    @abstractmethod
    def get_observed(self, cohort: Cohort) -> Tensor:
        """Return the outcome as one tensor, in the form that ``sample`` returns without its batch axis."""

    @abstractmethod
    def with_observed(self, cohort: Cohort, observed: Tensor) -> Cohort:
        """Return the cohort with this submodel's outcome replaced by ``observed``."""

    def prepare_sampling(self, cohort: Cohort, occasions: Occasions | None = None) -> Any:
        """Return the ``design`` argument of ``sample``."""
        return cohort

    @abstractmethod
    def sample(
        self, params: ModelParams, design: Any, latent: LatentDraws, generator: torch.Generator | None
    ) -> Tensor:
        """Draw outcomes (batch, ...) given the classes and the random effects."""


def to_float64(numbers: Any) -> Tensor:
    """Convert to a float64 tensor, regardless of the default dtype."""
    return torch.as_tensor(numbers, dtype=torch.float64)


def gather_class(by_class: Tensor, classes: Tensor) -> Tensor:
    """Gather each unit's class from (batch, class or 1, unit or 1), for ``classes`` (batch, unit)."""
    by_class = by_class.expand(len(classes), -1, classes.shape[1])
    return by_class[:, 0] if by_class.shape[1] == 1 else by_class.gather(1, classes[:, None])[:, 0]


def subtract_first_class(value: Tensor) -> Tensor:
    """Return (batch, class - 1, size): classes 2..G of (batch, class, size), minus class 1."""
    return value[:, 1:] - value[:, :1]


def concatenate_params(*tensors: Tensor) -> Tensor:
    """Concatenate (batch, class or 1, size) tensors along the last axis."""
    tensors = tuple(tensor for tensor in tensors if tensor.shape[-1]) or tensors[:1]
    if len(tensors) == 1:
        return tensors[0]
    class_count = max(tensor.shape[1] for tensor in tensors)
    return torch.cat(
        [tensor if tensor.shape[1] == class_count else tensor.expand(-1, class_count, -1) for tensor in tensors], -1
    )
