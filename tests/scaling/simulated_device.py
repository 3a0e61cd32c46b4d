"""A second torch device, "simulated", that computes on the CPU and refuses what CUDA refuses.

It cannot be removed again, and must precede the process's first gradient, so install it in a process of its own.
"""

from collections import Counter

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

NAME = "simulated"
SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
PRODUCTS = (aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm)
# Their result, or its shape, depends on the values of a tensor, so CUDA copies those to the host.
READS = (
    *(aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose, aten.nonzero, aten.masked_select),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount, aten.repeat_interleave),
    aten._linalg_check_errors,
)

# Counts of "operations" on the device and numbers "received" by it; and of the two kinds of synchronisation,
# "reads" from it and "blocking_uploads" to it.
traffic = Counter()
_libraries = []


class Remote(torch.Tensor):
    """A tensor on the device. Its numbers are in ``held``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=torch.device(NAME, 0)
        )
        tensor.held = held
        return tensor

    def tolist(self):
        traffic["reads"] += 1
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, args, kwargs or {})


def count_synchronizations(operation, args, kwargs):
    packet = operation.overloadpacket
    if packet is aten.copy_:
        traffic["reads"] += args[0].is_cpu
        traffic["blocking_uploads"] += args[1].is_cpu and not (args[2:] and args[2]) and not kwargs.get("non_blocking")
    elif packet in INDEXING:
        indices = [index for index in args[1] if index is not None]
        traffic["reads"] += any(index.dtype == torch.bool and not index.is_cpu for index in indices)
        traffic["blocking_uploads"] += any(index.is_cpu for index in indices)
    else:
        is_read = packet in READS and kwargs.get("output_size") is None
        traffic["reads"] += is_read or kwargs.get("device") == torch.device("cpu")


def compute(operation, args, kwargs):
    traffic["operations"] += 1
    count_synchronizations(operation, args, kwargs)
    if operation.overloadpacket is aten.copy_:
        traffic["received"] += args[1].numel() * args[1].is_cpu
    else:
        # CUDA takes a single number from the CPU, and indices too.
        operands = (args[0], args[2:]) if operation.overloadpacket in INDEXING else (args, kwargs)
        for leaf in tree_leaves(operands):
            if isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.ndim:
                raise RuntimeError(f"Expected all tensors of {operation} to be on the same device")
    if operation.overloadpacket in PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{operation} is not implemented for {args[0].dtype}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a {NAME!r} generator for {operation}")
    leaving = kwargs.get("device") == torch.device("cpu")
    held_args, held_kwargs = tree_map(_on_cpu, (args, kwargs))
    result = operation(*held_args, **held_kwargs)
    if operation._schema.is_mutable:
        return kwargs.get("out", args[0])
    return result if leaving else tree_map_only(torch.Tensor, Remote, result)


def _on_cpu(leaf):
    if isinstance(leaf, torch.device):
        return torch.device("cpu")
    return leaf.held if isinstance(leaf, Remote) else leaf


def _copy_from(source, target, non_blocking=False):
    return compute(aten.copy_.default, (target, source, non_blocking), {})


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    torch.autograd.set_multithreading_enabled(False)  # the device's own thread would abort the process at exit
    library = torch.library.Library("aten", "IMPL")
    for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.eye.m):
        library.impl(
            factory, lambda *args, operation=factory, **kwargs: compute(operation, args, kwargs), "PrivateUse1"
        )
    library.impl("_efficientzerotensor", lambda size, **kwargs: torch.zeros(size, **kwargs), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    _libraries.append(library)
