"""The base class of baseline hazards."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, LogNormal, Normal

from pyrojlcm.data.cohort import Events
from pyrojlcm.errors import DataError
from pyrojlcm.events.hazard_checks import check_baseline_functions
from pyrojlcm.submodel.base import Block, Interval, Params, Scaling, Site, to_float64
from pyrojlcm.submodel.configurable import Configurable

MAX_LOG_HAZARD = 50.0  # cap on a log cumulative hazard: survival is already 0, and overflow would corrupt gradients
LOG_TIME_RANGE = 40.0  # `invert` searches this far on each side of the log time scale
BISECTION_STEPS = 56  # resolves that range to the precision of float64
RESERVED_NAMES = ("rate", "log_rate", "class", "class_effect", "coefficients", "class_coefficients", "association")


@dataclass(frozen=True)
class _ParameterPrior:
    """A normal prior on a parameter, or on its logarithm. The parameter's site is its standard score."""

    name: str
    loc: float
    scale: float
    is_positive: bool

    @property
    def site_name(self) -> str:
        return f"log_{self.name}" if self.is_positive else self.name

    def transform_score(self, score: Tensor) -> Tensor:
        value = self.loc + self.scale * score
        return value.exp() if self.is_positive else value


class BaselineHazard(Configurable):
    """A family of baseline hazards, ``rate * h(t)``. Pass an instance of a subclass to ``fit`` as ``hazard``.

    A subclass defines ``declare_priors``, ``compute_log_baseline`` and ``compute_cumulative_baseline``. The other
    methods are derived from these and add ``rate``; the built-in families override them instead.

    Attributes
    ----------
    knots
        Times at which the hazard may be non-smooth or discontinuous, between a first and a last boundary knot.
    default_knots
        The default of ``hazard_knots``, or None if the family takes no knots.
    has_shape_parameter
        The family has a Weibull shape, which tied or near-zero event times can make degenerate.
    """

    sites: tuple[Site, ...]
    blocks: tuple[Block, ...]
    knots: tuple[float, ...] = ()
    default_knots: ClassVar[int | None] = None
    has_shape_parameter: ClassVar[bool] = False

    @property
    def description(self) -> str:
        """The family's name in the summary and the report."""
        return repr(self) if self.get_config() else self.label

    def declare_priors(self, time_scale: float) -> Mapping[str, Distribution]:
        """Return the default prior of each scalar parameter of h, in the data's units.

        A prior is ``Normal``, or ``LogNormal`` for a positive parameter. Estimation starts from its median.
        ``time_scale`` is the mean event time.
        """
        return {}

    def compute_log_baseline(self, params: Params, time: Tensor) -> Tensor:
        """Return log h(time) by elementwise operations on ``params``, each (batch, class, 1), and positive ``time``."""
        raise DataError(f"{type(self).__name__} must define compute_log_baseline(params, time).")

    def compute_cumulative_baseline(self, params: Params, time: Tensor) -> Tensor:
        """Return the integral of h from 0 to ``time``; the arguments are those of ``compute_log_baseline``."""
        raise DataError(f"{type(self).__name__} must define compute_cumulative_baseline(params, time).")

    def learn_scaling(self, events: Events, event_indicator: Tensor, knots: int | Sequence[float] | None) -> Scaling:
        """Estimate the standardization; ``event_indicator`` (subject,) marks the events of this cause."""
        time_scale = events.time[event_indicator].mean().item()
        crude_rate = (event_indicator.sum() / (events.time - events.entry).sum()).item()
        scores = to_float64([0.0, 0.3, -0.2, 0.1, -0.4, 0.2]).reshape(2, 3, 1)
        params = {prior.name: prior.transform_score(scores) for prior in self._parse_priors(time_scale)}
        functions = self.compute_log_baseline, self.compute_cumulative_baseline
        check_baseline_functions(type(self).__name__, *functions, params, time_scale)
        return {"time_scale": time_scale, "log_rate": math.log(crude_rate * time_scale)}

    def bind_cause(self, prefix: str, cause: str | None, by_class: bool, scaling: Scaling) -> Self:
        """Return a copy that is the baseline of one cause; ``prefix`` distinguishes its site names from the others'."""
        baseline = copy.copy(self)
        baseline.initialize_sites(prefix, cause, by_class, scaling)
        return baseline

    def initialize_sites(self, prefix: str, cause: str | None, by_class: bool, scaling: Scaling) -> None:
        """Set ``sites``, ``blocks`` and the constants that the methods below use."""
        self._time_scale, self._prefix = scaling["time_scale"], prefix
        self._priors = self._parse_priors(self._time_scale)
        classes: Literal["each", "common"] = "each" if by_class else "common"
        # The rate's site is the log cumulative hazard at the time scale, which depends little on the other parameters.
        self.sites = (Site(prefix + "log_rate", 1, classes, scaling["log_rate"], 6.0),)
        self.blocks = (Block(prefix + "rate", ("rate",), by_class, "log", cause=cause),)
        for prior in self._priors:
            interval: Interval = "log" if prior.is_positive else "identity"
            self.sites += (Site(prefix + prior.site_name, 1, classes),)
            self.blocks += (Block(prefix + prior.name, (prior.name,), by_class, interval, cause=cause),)

    def _parse_priors(self, time_scale: float) -> list[_ParameterPrior]:
        declared = self.declare_priors(time_scale)
        if not isinstance(declared, Mapping):
            raise DataError(f"{type(self).__name__}.declare_priors must return a dict, got {declared!r}.")
        priors = []
        for name, prior in declared.items():
            is_valid_name = isinstance(name, str) and name.isidentifier() and name not in RESERVED_NAMES
            if not (is_valid_name and isinstance(prior, Normal | LogNormal)) or prior.batch_shape:
                raise DataError(
                    f"{type(self).__name__}.declare_priors must map identifiers to scalar Normal or LogNormal "
                    f"distributions, got {name!r}: {prior!r}. The names {RESERVED_NAMES} are reserved."
                )
            priors.append(_ParameterPrior(name, prior.loc.item(), prior.scale.item(), isinstance(prior, LogNormal)))
        return priors

    def build_hazard_basis(self, time: Tensor) -> Tensor:
        """Return the basis (basis, unit) of ``compute_log_hazard`` at positive times (unit,)."""
        return time.clamp(min=1e-30)[None]

    def build_cumulative_basis(self, time: Tensor) -> Tensor:
        """Return the basis (basis, unit) of ``compute_cumulative_hazard`` at times (unit,)."""
        # Time 0 is masked, since a power or a logarithm has no finite gradient there.
        return torch.stack([torch.where(time > 0, time, self._time_scale), (time > 0).to(time)])

    def compute_coefficients(self, params: Params) -> Tensor:
        """Return the coefficients (batch, class or 1, coefficient) that the next three methods take."""
        natural = {prior.name: prior.transform_score(params[self._prefix + prior.site_name]) for prior in self._priors}
        log_rate = params[self._prefix + "log_rate"]
        return torch.cat([log_rate - self._compute_log_normalizer(natural, log_rate), *natural.values()], -1)

    def _compute_log_normalizer(self, natural: Params, template: Tensor) -> Tensor:
        return self.compute_cumulative_baseline(natural, template.new_full((1,), self._time_scale)).log()

    def _unpack_coefficients(self, coefficients: Tensor) -> tuple[Tensor, Params]:
        log_rate, *values = coefficients.split(1, -1)
        return log_rate, {prior.name: value for prior, value in zip(self._priors, values, strict=True)}

    def compute_log_hazard(self, coefficients: Tensor, basis: Tensor, log_relative_hazard: Tensor | None) -> Tensor:
        """Return the log hazard; it and ``log_relative_hazard`` are (batch, class or 1, unit)."""
        log_rate, natural = self._unpack_coefficients(coefficients)
        return add_log_relative_hazard(log_rate + self.compute_log_baseline(natural, basis[0]), log_relative_hazard)

    def compute_cumulative_hazard(
        self, coefficients: Tensor, basis: Tensor, log_relative_hazard: Tensor | None
    ) -> Tensor:
        """Return the cumulative hazard from time 0, (batch, class or 1, unit)."""
        log_rate, natural = self._unpack_coefficients(coefficients)
        max_log_rate = math.log(torch.finfo(basis.dtype).max) - 1  # h may be arbitrarily small in the data's units
        rate = add_log_relative_hazard(log_rate, log_relative_hazard).clamp(max=max_log_rate).exp()
        cumulative = rate * (self.compute_cumulative_baseline(natural, basis[0]) * basis[1])
        return cumulative.clamp(max=math.exp(MAX_LOG_HAZARD))

    def invert(self, coefficients: Tensor, cumulative: Tensor) -> Tensor:
        """Return the times at which the cumulative baseline hazard equals ``cumulative`` (batch, class or 1, unit)."""
        log_rate, natural = self._unpack_coefficients(coefficients)
        target = cumulative / log_rate.exp()
        log_time = torch.full_like(target, math.log(self._time_scale))
        for step in range(1, BISECTION_STEPS + 1):
            is_below = self.compute_cumulative_baseline(natural, log_time.exp()) < target
            log_time = torch.where(is_below, log_time + LOG_TIME_RANGE / 2**step, log_time - LOG_TIME_RANGE / 2**step)
        return log_time.exp()

    def to_natural(self, params: Params, offset: Tensor) -> Params:
        """Return the blocks of the baseline times exp(offset), for an offset (batch, class or 1, 1)."""
        log_rate, natural = self._unpack_coefficients(self.compute_coefficients(params))
        return {self._prefix + name: value for name, value in ({"rate": (log_rate + offset).exp()} | natural).items()}

    def from_natural(self, natural: Params, offset: Tensor) -> Params:
        """Invert ``to_natural``."""
        params, unprefixed = {}, {}
        for prior in self._priors:
            value = unprefixed[prior.name] = natural[self._prefix + prior.name]
            params[prior.site_name] = ((value.log() if prior.is_positive else value) - prior.loc) / prior.scale
        log_rate = natural[self._prefix + "rate"].log() - offset
        params["log_rate"] = log_rate + self._compute_log_normalizer(unprefixed, log_rate)
        return {self._prefix + name: value for name, value in params.items()}

    def to_user_scale(self, params: Params, offset: Tensor) -> Params:
        """Return ``Submodel.to_user_scale`` for the baseline times exp(offset)."""
        priors = {self._prefix + prior.site_name: prior for prior in self._priors}
        converted = {name: prior.loc + prior.scale * params[name] for name, prior in priors.items()}
        return converted | {self._prefix + "log_rate": self.compute_coefficients(params)[..., :1] + offset}

    def detect_steep_classes(self, params: Params) -> Tensor | None:
        """Return a mask (batch, class or 1) of near-degenerate densities, or None if the family has none."""
        return None


def add_log_relative_hazard(log_baseline: Tensor, log_relative_hazard: Tensor | None) -> Tensor:
    return log_baseline if log_relative_hazard is None else log_baseline + log_relative_hazard
