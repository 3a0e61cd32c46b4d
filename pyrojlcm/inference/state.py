"""The state of an optimiser or a sampler as plain arrays, which can be saved and moved between devices."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

# A NumPy array on the CPU, where NumPy has less overhead than torch, and a tensor on any other device.
type Array = Any


def get_namespace(array: Array) -> Any:
    """Return the module, NumPy or torch, whose functions take ``array``."""
    return torch if isinstance(array, Tensor) else np


def to_array(tensor: Tensor) -> Array:
    """Return ``tensor`` as an ``Array`` on the same device, sharing its memory."""
    return tensor.numpy() if tensor.is_cpu else tensor


def to_numpy(array: Array) -> np.ndarray:
    """Return ``array`` on the CPU. Reading from a device synchronises with it."""
    return array.cpu().numpy() if isinstance(array, Tensor) else np.asarray(array)


def send_to_device(array: Array, device: torch.device) -> Tensor:
    """Return a CPU array or tensor as a tensor on ``device``, without synchronising."""
    return torch.as_tensor(array).to(device, non_blocking=True)


@dataclass
class SerializableState:
    """A dataclass whose fields are each an ``Array``, a tensor, a NumPy array, a number or a CPU generator."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return a copy of the fields that ``numpy.savez`` stores without pickle."""
        return {
            name: to_numpy(value.get_state() if isinstance(value, torch.Generator) else value).copy()
            for name, value in vars(self).items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], device: torch.device) -> Self:
        """Invert ``to_arrays``, with the ``Array`` and tensor fields on ``device``."""

        def restore_field(field_type: Any, array: np.ndarray) -> Any:
            if field_type is torch.Generator:
                return torch.Generator().set_state(torch.from_numpy(array))
            if field_type is Tensor or field_type is Array:
                tensor = send_to_device(array, device)
                return tensor if field_type is Tensor else to_array(tensor)
            return array if field_type is np.ndarray else field_type(array)

        return cls(**{field.name: restore_field(field.type, np.array(arrays[field.name])) for field in fields(cls)})
