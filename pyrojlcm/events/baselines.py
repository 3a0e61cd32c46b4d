"""The built-in families of baseline hazards."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Events
from pyrojlcm.data.rounding import round_interval
from pyrojlcm.errors import DataError
from pyrojlcm.events.baseline_hazard import MAX_LOG_HAZARD, BaselineHazard, add_log_relative_hazard
from pyrojlcm.submodel.base import Block, Params, Scaling, Site, to_float64
from pyrojlcm.submodel.splines import SplineBasis, invert_increasing, select_knots


class Weibull(BaselineHazard):
    """log H(t) = log_rate + shape (log t - center), with the center at the mean log event time."""

    label, description = "weibull", "Weibull"
    has_shape_parameter = True
    STEEP_SHAPE_RATIO = 8.0  # times the one-class shape

    def learn_scaling(self, events: Events, event_indicator: Tensor, knots: int | Sequence[float] | None) -> Scaling:
        if (last_time := events.time.max()) <= events.time[event_indicator].min():
            raise DataError(
                f"All {int(event_indicator.sum())} events of a cause are at one time, {last_time:g}, and no subject is "
                "followed beyond it, so a Weibull hazard has no finite shape. Use each subject's event time, "
                "not the length of the study."
            )
        center = events.time[event_indicator].log().mean()
        log_exit, log_entry = events.time.log() - center, events.entry.log() - center
        stride = 1 + len(log_exit) // 20_000

        def compute_log_exposure(log_shape: Tensor, rows: slice) -> Tensor:
            shape = log_shape.exp()[..., None]
            return (shape * log_exit[rows] + (-(shape * (log_entry - log_exit)[rows]).expm1()).log()).logsumexp(-1)

        # The one-class shape without covariates. It only centers a prior and the starts, so a grid is precise enough.
        grid = torch.linspace(-2.0, 5.0, 57, dtype=torch.float64)
        log_shape = grid[(grid - compute_log_exposure(grid, slice(None, None, stride))).argmax()]
        log_rate = math.log(event_indicator.sum().item()) - compute_log_exposure(log_shape, slice(None))
        return {"centre": center.item(), "log_shape": log_shape.item(), "log_rate": log_rate.item()}

    def initialize_sites(self, prefix: str, cause: str | None, by_class: bool, scaling: Scaling) -> None:
        self.center, self.one_class_log_shape = scaling["centre"], scaling["log_shape"]
        self.log_rate, self.log_shape = prefix + "log_rate", prefix + "log_shape"
        self.scale, self.shape = prefix + "scale", prefix + "shape"
        self.sites = (
            Site(self.log_rate, 1, "each" if by_class else "common", scaling["log_rate"], 6.0),
            Site(self.log_shape, 1, "each" if by_class else "common", scaling["log_shape"], 1.0),
        )
        self.blocks = (
            Block(self.scale, ("scale",), by_class, "log", cause=cause),
            Block(self.shape, ("shape",), by_class, "log", cause=cause),
        )

    def build_hazard_basis(self, time: Tensor) -> Tensor:
        ones, log_time = torch.ones_like(time), time.clamp(min=1e-300).log()
        return torch.stack([ones, log_time - self.center, ones, -log_time])

    def build_cumulative_basis(self, time: Tensor) -> Tensor:
        # At time 0 the last row sets the logarithm to a finite substitute for minus infinity, with zero gradient.
        positive, zero = time > 0, torch.zeros_like(time)
        centered = torch.where(positive, time.log() - self.center, 0.0)
        return torch.stack([positive.to(time), centered, zero, torch.where(positive, zero, -1e4)])

    def compute_coefficients(self, params: Params) -> Tensor:
        log_shape = params[self.log_shape]
        return torch.cat([params[self.log_rate], log_shape.exp(), log_shape, torch.ones_like(log_shape)], -1)

    def compute_log_hazard(self, coefficients: Tensor, basis: Tensor, log_relative_hazard: Tensor | None) -> Tensor:
        return add_log_relative_hazard(coefficients @ basis, log_relative_hazard)

    def compute_cumulative_hazard(
        self, coefficients: Tensor, basis: Tensor, log_relative_hazard: Tensor | None
    ) -> Tensor:
        return torch.nn.functional.hardtanh(
            add_log_relative_hazard(coefficients @ basis, log_relative_hazard), -80.0, MAX_LOG_HAZARD
        ).exp()

    def invert(self, coefficients: Tensor, cumulative: Tensor) -> Tensor:
        return (self.center + (cumulative.log() - coefficients[..., :1]) / coefficients[..., 1:2]).exp()

    def to_natural(self, params: Params, offset: Tensor) -> Params:
        shape = params[self.log_shape].exp()
        log_scale = self.center - (params[self.log_rate] + offset) / shape
        return {self.scale: log_scale.clamp(-300, 300).exp(), self.shape: shape}

    def from_natural(self, natural: Params, offset: Tensor) -> Params:
        log_rate = (self.center - natural[self.scale].log()) * natural[self.shape] - offset
        return {self.log_rate: log_rate, self.log_shape: natural[self.shape].log()}

    def to_user_scale(self, params: Params, offset: Tensor) -> Params:
        return {self.log_rate: params[self.log_rate] + offset - params[self.log_shape].exp() * self.center}

    def detect_steep_classes(self, params: Params) -> Tensor:
        return params[self.log_shape][..., 0] > self.one_class_log_shape + math.log(self.STEEP_SHAPE_RATIO)


class Splines(BaselineHazard):
    """Cubic M-splines with squared weights. Before the first knot and past the last the hazard is constant."""

    label, description = "splines", "cubic M-splines"
    degree = 3
    default_knots = 3

    def learn_scaling(self, events: Events, event_indicator: Tensor, knots: int | Sequence[float] | None) -> Scaling:
        low, high = events.entry.min().item(), events.time.max().item()
        all_knots = select_knots("hazard_knots", knots or 0, events.time[event_indicator], low, high)
        if self.degree == 0:  # each end is one subject's time, and a piecewise hazard does not depend on it
            all_knots[0], all_knots[-1] = round_interval([low, high], high - low)
        splines = SplineBasis(all_knots, self.degree)
        exposure = (splines.integrate(events.time) - splines.integrate(events.entry)).sum(1)
        if exposure.min() <= 0:
            raise DataError(f"hazard_knots={knots!r} leaves an interval with no subject at risk: remove a knot.")
        counts = splines(events.time[event_indicator]).sum(1)
        # Crude rates, each shrunk towards the overall rate by one pseudo-event.
        return {"knots": all_knots, "rates": ((counts + 1) / (exposure + exposure.sum() / counts.sum())).tolist()}

    def initialize_sites(self, prefix: str, cause: str | None, by_class: bool, scaling: Scaling) -> None:
        self.splines, self.rates = SplineBasis(scaling["knots"], self.degree), to_float64(scaling["rates"])
        self.knots = self.splines.knots
        self.roots, self.weights = prefix + "hazard_roots", prefix + "weights"
        size = self.splines.size
        terms, self.unit = self.describe_weights()
        classes: Literal["each", "common"] = "each" if by_class else "common"
        self.sites = (Site(self.roots, size, classes, prior_sd=4.0, start=1.0, unsigned=True, terms=terms),)
        self.blocks = (Block(self.weights, terms, by_class, "root", cause=cause),)

    def describe_weights(self) -> tuple[tuple[str, ...], Tensor]:
        """Return the weights' names, and the reported value of a standardized weight of 1."""
        return tuple(f"spline[{k + 1}]" for k in range(self.splines.size)), self.rates * self.splines.areas

    def build_hazard_basis(self, time: Tensor) -> Tensor:
        return self.splines(time) * self.rates[:, None]

    def build_cumulative_basis(self, time: Tensor) -> Tensor:
        extrapolation = self.splines(time) * (time - self.splines.clamp(time))
        before_first_knot = self.splines(time.new_zeros(1)) * self.knots[0]
        return (self.splines.integrate(time) + extrapolation + before_first_knot) * self.rates[:, None]

    def compute_coefficients(self, params: Params) -> Tensor:
        return params[self.roots].square()

    def compute_log_hazard(self, coefficients: Tensor, basis: Tensor, log_relative_hazard: Tensor | None) -> Tensor:
        return add_log_relative_hazard((coefficients @ basis + 1e-30).log(), log_relative_hazard)

    def compute_cumulative_hazard(
        self, coefficients: Tensor, basis: Tensor, log_relative_hazard: Tensor | None
    ) -> Tensor:
        baseline = coefficients @ basis
        return (
            baseline if log_relative_hazard is None else baseline * log_relative_hazard.clamp(max=MAX_LOG_HAZARD).exp()
        )

    def invert(self, coefficients: Tensor, cumulative: Tensor) -> Tensor:
        grid = self.splines.build_grid()
        curves = (coefficients @ self.build_cumulative_basis(grid)).expand(*cumulative.shape[:-1], -1)
        return invert_increasing(grid, curves, cumulative)

    def to_natural(self, params: Params, offset: Tensor) -> Params:
        return {self.weights: self.compute_coefficients(params) * self.unit * offset.exp()}

    def from_natural(self, natural: Params, offset: Tensor) -> Params:
        return {self.roots: (natural[self.weights] / (self.unit * offset.exp()) + 1e-200).sqrt()}

    def to_user_scale(self, params: Params, offset: Tensor) -> Params:
        return {self.roots: params[self.roots] * self.unit.sqrt() * (offset / 2).exp()}


class Piecewise(Splines):
    """A constant hazard between knots."""

    label, description = "piecewise", "piecewise constant"
    degree = 0

    def describe_weights(self) -> tuple[tuple[str, ...], Tensor]:
        digits = next(d for d in range(4, 18) if len({f"{knot:.{d}g}" for knot in self.knots}) == len(self.knots))
        return tuple(f"hazard({low:.{digits}g}, {high:.{digits}g}]" for low, high in pairwise(self.knots)), self.rates


BUILTIN_HAZARDS = (Weibull, Piecewise, Splines)
