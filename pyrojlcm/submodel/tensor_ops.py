"""Operations on tensors whose axes are (batch, class, ..., unit)."""

from collections.abc import Sequence

import torch
from torch import Tensor

LOG_ZERO = -1e20  # a finite log(0), so that its product with a weight of 0 is 0 and not NaN


def logsumexp_classes(log_probs: Tensor) -> Tensor:
    """Sum out the class axis of log probabilities. Unlike logsumexp, its gradient reuses the exponentials."""
    if log_probs.shape[1] == 1:
        return log_probs[:, 0]
    maximum = log_probs.detach().amax(1)
    # Exponentials that would underflow are slow to compute, and negligible.
    return torch.nn.functional.threshold(log_probs - maximum[:, None], -60.0, -60.0).exp().sum(1).log() + maximum


def draw_classes(probabilities: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw (batch, unit) from (batch, class, unit)."""
    uniform = torch.rand(len(probabilities), 1, probabilities.shape[2], dtype=torch.float64, generator=generator)
    return (uniform > probabilities.cumsum(1)[:, :-1]).sum(1)


def gather_last_dim(tensor: Tensor, index: Tensor) -> Tensor:
    """Index the last axis; with many axes this is faster than ``index_select``, forward and backward."""
    return tensor.gather(-1, index.expand(*tensor.shape[:-1], -1))


def scatter_add_last_dim(tensor: Tensor, index: Tensor, source: Tensor) -> Tensor:
    """Add ``source`` to the last axis of ``tensor`` at ``index``, broadcasting over the other axes."""
    leading_shape = torch.broadcast_shapes(tensor.shape[:-1], source.shape[:-1])
    return tensor.expand(*leading_shape, -1).scatter_add(
        -1, index.expand(*leading_shape, -1), source.expand(*leading_shape, -1)
    )


def add_by_occasion(log_density: Tensor, terms: Tensor, occasion: Tensor | None) -> Tensor:
    """Add ``terms`` (..., row) to (..., occasion); ``occasion`` (row,) is None if the rows are the occasions."""
    return log_density + terms if occasion is None else scatter_add_last_dim(log_density, occasion, terms)


def sum_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Sum without an initial 0, which would cost one more operation."""
    return sum(tensors[1:], tensors[0])


def left_multiply(left: Tensor, right: Tensor) -> Tensor:
    """Multiply (batch, class or 1, effect, effect) by (batch or 1, class or 1, effect, column, subject)."""
    return (left @ right.flatten(3)).unflatten(3, right.shape[3:])


def pad_constant(constant: Tensor, coefficient_count: int) -> Tensor:
    """Express (batch, class, row) as coefficients (batch, class, coefficient, row) of a node (1, xi)."""
    return torch.nn.functional.pad(constant[:, :, None], (0, 0, 0, coefficient_count - 1))
