"""Casting and moving every tensor of a nested structure."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def map_tensors[Tree](tree: Tree, function: Callable[[Tensor], Tensor], shared: Iterable[object] = ()) -> Tree:
    """Copy containers and objects recursively, applying ``function`` once to each tensor in them.

    Callables, which include torch modules, and the objects in ``shared`` are not copied.
    """
    copies: dict[int, Any] = {id(instance): instance for instance in shared}

    def visit(node: Any) -> Any:
        if id(node) in copies:
            return copies[id(node)]
        if isinstance(node, Tensor):
            copies[id(node)] = function(node)
        elif isinstance(node, dict):
            copies[id(node)] = {key: visit(value) for key, value in node.items()}
        elif isinstance(node, list | tuple):
            copies[id(node)] = getattr(node, "_make", type(node))(map(visit, node))
        elif hasattr(node, "__dict__") and not callable(node):
            copies[id(node)] = copy.copy(node)
            vars(copies[id(node)]).update({name: visit(value) for name, value in vars(node).items()})
        return copies.get(id(node), node)

    return visit(tree)


def move_tensors[Tree](tree: Tree, device: torch.device | str, shared: Iterable[object] = ()) -> Tree:
    """Copy ``tree`` with its tensors on ``device``. Only a copy to the CPU waits for the device."""
    is_asynchronous = torch.device(device).type != "cpu"
    return map_tensors(tree, lambda tensor: tensor.to(device, non_blocking=is_asynchronous), shared)
