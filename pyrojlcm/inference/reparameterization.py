"""The posterior density in the samplers' unconstrained coordinates."""

import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from pyrojlcm.backends.objective import Objective
from pyrojlcm.inference.curvature import invert_regularized
from pyrojlcm.inference.quasi_newton import OptimizerState, run_bfgs

MIN_INFORMATION = 0.05  # minimum eigenvalue of the information in the Laplace approximation


class UnconstrainedPosterior:
    """Maps positions (batch, free coordinate) to points (batch, coordinate), with the Jacobian-adjusted log density.

    An unsigned coordinate is ``softplus_scale * softplus(position)``: logarithmic near zero, which excludes the
    sign-flipped mode, and linear far from zero, so that the upper tail does not become steeper.

    A network's sensitivity to its weights grows with their scale, so positions are the weights times a factor that
    grows with the scale. One step size then suits every scale.

    Attributes
    ----------
    network_mask : (free coordinate,)
        The coordinates of a gate with a network. Its weights are not identified, so no single Hessian describes them.
    device
        That of the positions and the results: the CPU, except in ``on_device``.
    """

    def __init__(self, objective: Objective, point: Tensor, sd: Tensor) -> None:
        """Take the constants from ``point``, and ``softplus_scale`` from it and its standard errors ``sd``."""
        layout = objective.model.layout
        self.free = ~layout.get_site_mask(role="constant")
        self.objective, self.base_point = objective.replace_free_mask(self.free), point
        self.unsigned = layout.get_site_mask(unsigned=True)[self.free]
        self.network_mask = (
            layout.get_submodel_mask("membership")[self.free] & layout.get_site_mask(role="weight").any()
        )
        self.softplus_scale = torch.maximum(point.abs(), sd.clamp(1e-6, 1.0))[self.free]
        self.size, self.device = int(self.free.sum()), point.device
        self.weight_mask, self.scale_mask = (
            layout.get_site_mask(role=role)[self.free] for role in ("weight", "penalty")
        )
        # Boolean indexing, and reading a mask, would synchronise with a device.
        self._free_indices, self._has_scale = self.free.nonzero()[:, 0], bool(self.scale_mask.any())
        self._weight_count = int(self.weight_mask.sum())
        self._log_softplus_scale = self.softplus_scale[self.unsigned].log().sum().item()

    @cached_property
    def on_device(self) -> UnconstrainedPosterior:
        """A copy for positions on the objective's device, whose densities do not synchronise with it."""
        other, device = copy.copy(self), self.objective.device
        vars(other).update({name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)})
        other.device = device
        return other

    def _compute_weight_factor(self, scaled_values: Tensor) -> Tensor:
        """Return the weights' factor (batch, 1), from unsigned coordinates divided by ``softplus_scale``."""
        return (1 + (scaled_values * self.scale_mask).square().sum(1, keepdim=True)).sqrt()

    def _forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points and the log Jacobian, which is not finite where a position is not."""
        scaled_values = softplus(positions)
        free_values = torch.where(self.unsigned, self.softplus_scale * scaled_values, positions)
        log_jacobian = (logsigmoid(positions) * self.unsigned).sum(1) + self._log_softplus_scale
        if self._has_scale:
            weight_factor = self._compute_weight_factor(scaled_values)
            free_values = torch.where(self.weight_mask, free_values / weight_factor, free_values)
            log_jacobian = log_jacobian - self._weight_count * weight_factor[:, 0].log()
        points = self.base_point.expand(len(positions), -1)
        return points.index_copy(1, self._free_indices, free_values.nan_to_num(0.0, 0.0, 0.0)), log_jacobian

    def to_points(self, positions: Tensor) -> Tensor:
        return self._forward(positions)[0]

    def to_positions(self, points: Tensor, min_scaled_value: float = 1e-12) -> Tensor:
        """Map ``points`` to positions, with scaled unsigned coordinates of at least ``min_scaled_value``."""
        free_values = self.objective.model.canonicalize(points)[:, self.free]
        scaled_values = (free_values / self.softplus_scale).clamp(min=min_scaled_value)
        free_values = torch.where(
            self.weight_mask, free_values * self._compute_weight_factor(scaled_values), free_values
        )
        return torch.where(self.unsigned, scaled_values + (-(-scaled_values).expm1()).log(), free_values)

    def compute_value(self, positions: Tensor) -> Tensor:
        """Return the log density (batch,)."""
        points, log_jacobian = self._forward(positions)
        return self.objective.compute_value(points) + log_jacobian

    def compute_value_and_gradient(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log density (batch,) and its gradient (batch, free coordinate)."""
        points, log_jacobian = self._forward(positions)
        value, gradient = self.objective.compute_value_and_gradient(points)
        gradient, slope = gradient.index_select(1, self._free_indices), positions.sigmoid()
        # Manual chain rule: a second autograd pass would add 10% to every step.
        scaled_gradient = gradient * self.softplus_scale
        if self._has_scale:
            scaled_values = softplus(positions)
            weight_factor = self._compute_weight_factor(scaled_values)
            free_values = points.index_select(1, self._free_indices)
            log_factor_gradient = ((gradient * free_values + 1) * self.weight_mask).sum(1, keepdim=True)
            scaled_gradient = scaled_gradient - self.scale_mask * log_factor_gradient * scaled_values / weight_factor**2
            gradient = torch.where(self.weight_mask, gradient / weight_factor, gradient)
        return value + log_jacobian, torch.where(self.unsigned, scaled_gradient * slope + 1 - slope, gradient)

    def compute_information(self, position: Tensor, coordinate_mask: Tensor, step: float = 1e-5) -> Tensor:
        """Return the negative Hessian over ``coordinate_mask``, by central differences of the gradient."""
        offsets = step * torch.eye(self.size, dtype=torch.float64)[coordinate_mask]
        upper, lower = self.compute_value_and_gradient(position + torch.cat([offsets, -offsets]))[1][
            :, coordinate_mask
        ].chunk(2)
        rows = (lower - upper) / (2 * step)
        return (rows + rows.T) / 2

    def fit_laplace(self, point: Tensor, fix_network: bool = True) -> tuple[Tensor, Tensor]:
        """Return the mode near ``point`` and its covariance. With ``fix_network``, a network gate has variance 0."""
        position = self.to_positions(point[None], min_scaled_value=0.5)
        coordinate_mask = ~(self.network_mask & fix_network)
        selection_matrix = torch.eye(self.size, dtype=torch.float64)[coordinate_mask]

        def compute_covariance(position: Tensor) -> Tensor:
            return (
                selection_matrix.T
                @ invert_regularized(self.compute_information(position, coordinate_mask), MIN_INFORMATION)
                @ selection_matrix
            )

        state = OptimizerState.from_points(position, compute_covariance(position[0]))
        run_bfgs(self.on_device, state, 100, 1e-3)
        return state.tensor[0], compute_covariance(state.tensor[0])


@dataclass(frozen=True)
class WhitenedPosterior:
    """The posterior of whitened positions, for which ``positions = center + whitened @ scale_tril.T``."""

    posterior: UnconstrainedPosterior
    center: Tensor  # (free coordinate,)
    scale_tril: Tensor  # (free coordinate, free coordinate)

    def unwhiten(self, whitened: Tensor) -> Tensor:
        return torch.addmm(self.center, whitened, self.scale_tril.T)

    def whiten(self, positions: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.scale_tril, (positions - self.center).T, upper=False).T

    def compute_value_and_gradient(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log density (batch,) and its gradient (batch, free coordinate)."""
        log_densities, gradient = self.posterior.compute_value_and_gradient(self.unwhiten(whitened))
        return log_densities, gradient @ self.scale_tril

    def compute_log_density(self, whitened: Tensor) -> Tensor:
        """Return the log density (batch,), once differentiable by autograd, as Pyro's inference requires."""
        if not whitened.requires_grad:
            return self.posterior.compute_value(self.unwhiten(whitened))
        log_densities, gradient = self.compute_value_and_gradient(whitened.detach())
        # The objective is differentiated shard by shard, so its gradient enters through a linear term of value 0.
        return log_densities + ((whitened - whitened.detach()) * gradient.nan_to_num(0.0, 0.0, 0.0)).sum(1)
