"""Use of Pyro's and torch's process-wide state without disturbing the user's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrojlcm.common.pyro_lock import PYRO_LOCK

# The random functions that the priors' families, Pyro's NUTS and its autoguides call.
_RANDOM_FUNCTIONS = frozenset(
    {torch.bernoulli, torch.normal, torch.rand, torch.randn, torch.randperm, torch._standard_gamma}
    | {Tensor.cauchy_, Tensor.exponential_, Tensor.normal_, Tensor.uniform_}
    | {torch.nn.init.kaiming_uniform_, torch.nn.init.uniform_}
)


@contextmanager
def isolate_pyro_state() -> Iterator[None]:
    """Run with an empty parameter store, one thread at a time: the store and the handler stack are both global.

    Every ``pyro.sample``, ``pyro.param`` and ``pyro.plate`` belongs inside, or another thread's handlers will see it.
    """
    # With module_local_params each call of the gate would swap the store, which detaches SVI's parameters from it.
    with PYRO_LOCK, pyro.get_param_store().scope(), pyro.settings.context(module_local_params=False):
        yield


class GeneratorMode(TorchFunctionMode):
    """Makes distributions, which take no generator, draw from ``generator``, in the calling thread alone.

    Seeding the global generator and restoring it would repeat the numbers that other threads draw meanwhile.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        generator_kwargs = {"generator": self.generator} if function in _RANDOM_FUNCTIONS else {}
        return function(*args, **(kwargs or {}) | generator_kwargs)
