"""The gate and the baseline hazards: from the user's values to objects, and to and from plain data."""

from collections.abc import Sequence
from typing import Any

import torch

from pyrojlcm.errors import DataError
from pyrojlcm.events.baseline_hazard import BaselineHazard
from pyrojlcm.events.baselines import BUILTIN_HAZARDS
from pyrojlcm.membership.gates import BUILTIN_GATES, Gate, ModuleGate
from pyrojlcm.submodel.configurable import Configurable, format_constructor_call, serialize_config

_BASE_CLASSES: dict[str, type[Configurable]] = {"gate": Gate, "hazard": BaselineHazard}
_BUILTIN_CLASSES: dict[str, dict[str, type[Configurable]]] = {
    "gate": {gate.label: gate for gate in BUILTIN_GATES},
    "hazard": {family.label: family for family in BUILTIN_HAZARDS},
}
_COMMAND_LINE_NOTE = "The command line cannot load this model, since it runs no user code."


def parse_component(name: str, value: Any) -> Any:
    """Return the object for one value of the option ``name``, which is ``"gate"`` or ``"hazard"``."""
    base_class, builtin_classes = _BASE_CLASSES[name], _BUILTIN_CLASSES[name]
    if isinstance(value, str) and value in builtin_classes:
        return builtin_classes[value]()
    if isinstance(value, Gate) and not hasattr(value, "given_scale"):
        raise DataError(f"{type(value).__name__}.__init__ must call super().__init__().")
    if isinstance(value, base_class):
        if not value.is_builtin:
            serialize_config(value)  # fails before the fit, not when it is saved
        return value
    if name == "gate" and isinstance(value, torch.nn.Module):
        return ModuleGate(value)
    if isinstance(value, type) and issubclass(value, base_class):
        raise DataError(f"{name} must be an instance, such as {value.__name__}(), got the class {value.__name__}.")
    raise DataError(
        f"{name}={value!r} is not valid. Choose from {', '.join(map(repr, builtin_classes))}, or in Python a "
        f"{base_class.__name__} instance{' or a torch module' * (name == 'gate')}."
    )


def serialize_component(component: Configurable) -> str | dict[str, Any]:
    """Return a built-in component's label and config, or the name of a user's class and its config."""
    if not component.is_builtin:
        return {"class": type(component).__name__, "config": serialize_config(component)}
    config = component.get_config()
    return {"label": component.label} | config if config else component.label


def restore_component(name: str, saved: str | dict[str, Any], candidates: Sequence[Any]) -> Any:
    """Invert ``serialize_component``. A user's code comes only from ``candidates``: classes, instances or a module."""
    if isinstance(saved, str):
        return parse_component(name, saved)
    if "class" in saved:
        return _restore_custom_component(name, saved["class"], saved["config"], candidates)
    config = {key: value for key, value in saved.items() if key != "label"}
    if name == "gate" and saved["label"] == ModuleGate.label:
        return _restore_module_gate(config, candidates)
    return _BUILTIN_CLASSES[name][saved["label"]](**config)


def _restore_module_gate(config: dict[str, Any], candidates: Sequence[Any]) -> ModuleGate:
    match candidates:
        case [ModuleGate() as gate]:
            return gate
        case [torch.nn.Module() as module] if not isinstance(module, Gate):
            return ModuleGate(module, **config)
    raise DataError(
        "It was fitted with your own gate, whose code is not saved: pass the module, as in "
        f"pyrojlcm.load(path, gate=module). {_COMMAND_LINE_NOTE}"
    )


def _restore_custom_component(name: str, class_name: str, config: dict[str, Any], candidates: Sequence[Any]) -> Any:
    constructor_call = format_constructor_call(class_name, config)
    for candidate in candidates:
        if isinstance(candidate, type) and candidate.__name__ == class_name:
            try:
                return candidate(**config)
            except TypeError as error:
                raise DataError(
                    f"It was fitted with the {name} {constructor_call}, which now fails: {error}."
                ) from error
        if type(candidate).__name__ == class_name and serialize_config(parse_component(name, candidate)) == config:
            return candidate
    if candidates:
        names = [candidate.__name__ if isinstance(candidate, type) else repr(candidate) for candidate in candidates]
        raise DataError(f"It was fitted with the {name} {constructor_call}, but load got {', '.join(names)}.")
    raise DataError(
        f"It was fitted with the {name} {constructor_call}, whose code is not saved: pass the class or an instance, "
        f"as in pyrojlcm.load(path, {name}={class_name}). {_COMMAND_LINE_NOTE}"
    )
