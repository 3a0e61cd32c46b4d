"""A copy of a user's gate module that does not use Pyro's parameter store or handlers."""

import copy

import torch
from pyro.nn import PyroModule


class _InactiveContext:
    """Replaces a PyroModule's private context, which registers its parameters while it is called.

    No public API does this. ``module_local_params`` and ``ParamStoreDict.scope`` swap the process-wide store, which is
    not thread-safe, and ``poutine.block`` does not stop a ``PyroParam`` from being read from that store.
    """

    active, used = 0, False

    def __init__(self) -> None:
        self.param_state: dict = {"params": {}, "constraints": {}}

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def copy_without_pyro_effects(module: torch.nn.Module) -> torch.nn.Module:
    """Return a copy of ``module`` whose PyroModule layers read their own parameters."""
    module = copy.deepcopy(module)
    for layer in module.modules():
        if isinstance(layer, PyroModule):
            vars(layer)["_pyro_context"] = _InactiveContext()
    return module
