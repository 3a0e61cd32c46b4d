"""Estimates and intervals of any function of the parameters, in bounded memory."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.common.arguments import get_tail_probabilities, validate_integer, validate_seed
from pyrojlcm.common.limits import MAX_DRAWS
from pyrojlcm.common.threads import parallel_map
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.estimates.record import Record
from pyrojlcm.submodel.params import ModelParams

# Maps a batch of parameters to a result (batch, ...).
type Quantity = Callable[[ModelParams], Tensor]

DEFAULT_DRAW_COUNT = 500
MAX_CHUNK_ELEMENTS = 4_000_000  # of the results for one chunk of subjects
MAX_CHUNK_SIZE = 5_000


def sample_interval_points(record: Record, draws: int, seed: int) -> Tensor:
    """Return the points (draw, coordinate) from which an interval is computed; none for ``draws=0``."""
    return record.sample_points(validate_integer("draws", draws, 0, MAX_DRAWS), validate_seed(seed))


@torch.no_grad()
def estimate_quantity(
    record: Record, quantity: Quantity, elements_per_point: int, points: Tensor | None = None
) -> Tensor:
    """Return ``quantity`` at the optimum or, with posterior draws, its mean. With ``points``, its mean over those."""
    if points is None and record.draws is None:
        return quantity(record.estimate)[0]
    points = record.get_central_points() if points is None else points
    return sum(
        (quantity(params).sum(0) for params in record.iterate_param_batches(points, elements_per_point)),
        points.new_zeros(()),
    ) / len(points)


@torch.no_grad()
def estimate_with_interval(
    record: Record, quantity: Quantity, elements_per_point: int, points: Tensor, level: float
) -> Tensor:
    """Return (3, ...): the estimate, and the quantile limits over ``points``, which are NaN without points."""
    tails, estimate = get_tail_probabilities(level), estimate_quantity(record, quantity, elements_per_point)
    if not len(points):
        return torch.stack([estimate, estimate * torch.nan, estimate * torch.nan])
    draws = torch.cat(
        [quantity(params).movedim(0, -1) for params in record.iterate_param_batches(points, elements_per_point)], -1
    ).numpy()
    draws.sort()  # vectorised, so several times faster than the partitioning in np.quantile
    limits = np.quantile(draws, tails, axis=-1, overwrite_input=True)
    return torch.cat([estimate[None], torch.from_numpy(limits)])


def split_subject_indices(subject_count: int, elements_per_subject: int) -> tuple[Tensor, ...]:
    """Split ``range(subject_count)`` into chunks whose results have bounded size."""
    return torch.arange(subject_count).split(
        max(1, min(MAX_CHUNK_SIZE, MAX_CHUNK_ELEMENTS // max(1, elements_per_subject)))
    )


def map_subject_chunks[Result](
    record: Record, cohort: Cohort, elements_per_subject: int, function: Callable[[Likelihood], Result]
) -> list[Result]:
    """Map ``function`` over the likelihoods of contiguous chunks of subjects, in the thread pool."""

    def evaluate_chunk(indices: Tensor) -> Result:
        return function(record.bind(cohort if len(indices) == len(cohort) else cohort.take(indices)))

    return parallel_map(evaluate_chunk, split_subject_indices(len(cohort), elements_per_subject))
