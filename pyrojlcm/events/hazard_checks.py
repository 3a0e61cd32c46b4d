"""Checks that a user's log hazard and cumulative hazard are differentiable and describe the same function."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyrojlcm.errors import DataError
from pyrojlcm.submodel.base import Params

type TimeFunction = Callable[[Params, Tensor], Tensor]

RELATIVE_STEP = 1e-6  # of the central difference in time
RELATIVE_TOLERANCE = 1e-3


@torch.inference_mode(False)
def check_baseline_functions(
    class_name: str, log_hazard: TimeFunction, cumulative_hazard: TimeFunction, params: Params, time_scale: float
) -> None:
    """Raise a DataError unless the functions agree at ``params``, each (batch, class, 1), around ``time_scale``."""
    params = {name: value.clone().requires_grad_() for name, value in params.items()}
    time = time_scale * torch.tensor([0.113, 0.471, 0.893, 1.307], dtype=torch.float64)
    log_name, cumulative_name = f"{class_name}.compute_log_baseline", f"{class_name}.compute_cumulative_baseline"
    hazard = _evaluate_function(log_name, log_hazard, params, time).exp()
    cumulative = _evaluate_function(cumulative_name, cumulative_hazard, params, time)
    above, below = (cumulative_hazard(params, time * (1 + sign * RELATIVE_STEP)) for sign in (1, -1))
    derivative, hazard = torch.broadcast_tensors((above - below) / (2 * RELATIVE_STEP * time), hazard)
    # The absolute term covers the rounding error of the difference.
    is_different = ~((derivative - hazard).abs() <= RELATIVE_TOLERANCE * hazard + 1e-8 * cumulative.abs() / time)
    if is_different.any():
        raise DataError(
            f"The derivative of {cumulative_name} must equal the exponential of compute_log_baseline, got "
            f"{derivative[is_different][0]:.6g} and {hazard[is_different][0]:.6g} at "
            f"time={time.expand_as(hazard)[is_different][0]:.6g}."
        )
    initial = cumulative_hazard(params, 1e-100 * time[:1])
    if not (initial.abs() <= RELATIVE_TOLERANCE * cumulative[..., -1:]).all():
        raise DataError(f"{cumulative_name} must tend to 0 at time 0, got {initial.abs().max():.6g}.")


def _evaluate_function(method_name: str, function: TimeFunction, params: Params, time: Tensor) -> Tensor:
    """Return ``function(params, time)``, after checking its shape, and that it and its gradient are finite."""
    expected_shape = torch.broadcast_shapes(time.shape, *(value.shape for value in params.values()))
    requirement = f"{method_name} must apply elementwise torch operations to the parameters {list(params)} and time"
    try:
        result = function(params, time)
        result.expand(expected_shape)
        gradients = (
            torch.autograd.grad(result.sum(), list(params.values()), materialize_grads=True)
            if result.requires_grad
            else ()
        )
    except (RuntimeError, TypeError, LookupError, AttributeError) as error:
        raise DataError(f"{requirement}, but it raised {error!r}.") from error
    if result.shape[-1:] != time.shape:
        raise DataError(f"{requirement}, but for time of shape {tuple(time.shape)} it returned {tuple(result.shape)}.")
    if not all(tensor.isfinite().all() for tensor in (result, *gradients)):
        medians = {name: float(f"{value.flatten()[0]:.6g}") for name, value in params.items()}
        raise DataError(
            f"{method_name} or its gradient is not finite near the priors' medians {medians}, at times up to "
            f"{time[-1]:.6g}. Scale the priors by time_scale, and keep their medians away from a singularity."
        )
    return result
