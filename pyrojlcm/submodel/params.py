"""Batches of parameter values, by submodel."""

from collections.abc import Iterator

from torch import Tensor

type Params = dict[str, Tensor]  # one submodel's, by site name
type ModelParams = dict[str, Params]  # each submodel's, by its name
MAX_WORKING_ELEMENTS = 1_000_000  # in one array


def get_batch_size(params: ModelParams) -> int:
    return len(params["membership"]["coefficients"])


def select_batch(params: ModelParams, indices: slice | Tensor) -> ModelParams:
    """Return the batch elements at ``indices``, detached from autograd."""
    return {
        submodel: {name: value.detach()[indices] for name, value in submodel_params.items()}
        for submodel, submodel_params in params.items()
    }


def take_first_element(params: ModelParams) -> ModelParams:
    return select_batch(params, slice(1))


def split_batch(params: ModelParams, elements_per_evaluation: int) -> Iterator[ModelParams]:
    """Split a batch into sub-batches, for work that uses ``elements_per_evaluation`` per batch element."""
    batch_size = max(1, MAX_WORKING_ELEMENTS // max(1, elements_per_evaluation))
    for start in range(0, get_batch_size(params), batch_size):
        yield select_batch(params, slice(start, start + batch_size))
