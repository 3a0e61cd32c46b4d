"""The model's options, validated against the data, and their JSON-serializable form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pyrojlcm.common.option_types import KNOTS, Knots, is_finite_number, is_list
from pyrojlcm.data.terms import Terms
from pyrojlcm.errors import DataError
from pyrojlcm.models.components import parse_component, restore_component, serialize_component
from pyrojlcm.models.option_declarations import MODEL_OPTIONS, ModelOptionFields
from pyrojlcm.models.priors import describe_prior

DEFAULT_LINK_KNOTS = 3


class BroadcastValues(tuple):
    """One value per cause or marker. The type distinguishes parsed knot counts from a user's knot locations."""


@dataclass(frozen=True)
class ModelOptions(ModelOptionFields):
    """``fit``'s model options, validated and with their defaults."""

    @property
    def needs_quadrature(self) -> bool:
        return bool(self.switching or self.association)

    @classmethod
    def parse(cls, terms: Terms, given: Mapping[str, Any]) -> ModelOptions:
        """Validate the user's options, and fill in the defaults. Parsing the resulting values changes nothing."""
        if unknown := [name for name in given if name not in MODEL_OPTIONS]:
            raise DataError(f"{unknown[0]!r} is not an option. The model's options are {', '.join(MODEL_OPTIONS)}.")
        parsed: dict[str, Any] = {}
        for name, option in MODEL_OPTIONS.items():
            value = given.get(name, option.default)
            validate = parse_component if name in ("gate", "hazard") else option.validate_value
            if option.per:
                parsed[name] = BroadcastValues(validate(name, entry) for entry in _broadcast_option(name, value, terms))
            else:
                parsed[name] = validate(name, value)
        if (structure := parsed["profile_covariance"]) != "specific" and not terms.profile_continuous:
            raise DataError(f"profile_covariance={structure!r} needs a numeric covariate in the profile formula.")
        if parsed["schedule"] is not None and parsed["switching"] is None:
            raise DataError("schedule needs switching='independent' or 'sticky'.")
        for name, requirement, defaults in [
            ("hazard_knots", "hazard='splines' or 'piecewise'", [family.default_knots for family in parsed["hazard"]]),
            ("link_knots", "link='splines'", [DEFAULT_LINK_KNOTS if link else None for link in parsed["link"]]),
        ]:
            parsed[name] = _fill_default_knots(name, requirement, parsed[name], defaults)
        parsed["priors"] = {name: describe_prior(name, prior) for name, prior in (parsed["priors"] or {}).items()}
        parsed["fixed"], parsed["device"] = _parse_fixed(parsed["fixed"] or {}), validate_device(parsed["device"])
        return cls(**parsed)

    def to_json(self) -> dict[str, Any]:
        """Return the options as plain data. A user's class or module is named, not stored; the device is omitted."""
        return {name: getattr(self, name) for name in MODEL_OPTIONS if name != "device"} | {
            "gate": serialize_component(self.gate),
            "hazard": [serialize_component(family) for family in self.hazard],
            "fixed": [[list(key), value] for key, value in self.fixed.items()],
        }

    @classmethod
    def from_json(
        cls,
        terms: Terms,
        serialized: Mapping[str, Any],
        gates: Sequence[Any] = (),
        hazards: Sequence[Any] = (),
        device: str = "cpu",
    ) -> ModelOptions:
        """Validate and restore the result of ``to_json``, with the user's classes, instances or gate module."""
        restored = {
            **serialized,
            "gate": restore_component("gate", serialized["gate"], gates),
            "hazard": [restore_component("hazard", saved, hazards) for saved in serialized["hazard"]],
            "fixed": {tuple(key): value for key, value in serialized["fixed"]},
            "device": device,
        }
        per_owner_names = [name for name, option in MODEL_OPTIONS.items() if option.per and name in restored]
        return cls.parse(terms, restored | {name: BroadcastValues(restored[name]) for name in per_owner_names})


def validate_device(value: Any) -> str:
    """Return a device's name, if this process can compute on it in double precision."""
    try:
        device = torch.device(value if isinstance(value, str | torch.device) else "")
        backend = torch.get_device_module(device)
    except RuntimeError:
        raise DataError(f"device={value!r} is not valid. Use 'cpu', 'cuda' or one GPU, such as 'cuda:1'.") from None
    if device.type == "cpu":
        return "cpu"
    count = backend.device_count() if backend.is_available() else 0
    if (device.index or 0) >= count:
        availability = f"only {count}, numbered from 0" if count else "none"
        if device.type == "cuda" and not torch.backends.cuda.is_built():
            availability = "none, since it was built without CUDA"
        raise DataError(
            f"device={value!r} needs a GPU, and torch {torch.__version__} finds {availability}. Use device='cpu'."
        )
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (RuntimeError, TypeError) as error:
        raise DataError(f"device={value!r} cannot hold a float64 tensor. Use device='cpu'. {error}") from error
    return str(device)


def _broadcast_option(name: str, value: Any, terms: Terms) -> list:
    """Return the entries of ``value``, or copies of it, with one for each cause or marker."""
    option = MODEL_OPTIONS[name]
    owners = list(terms.causes) if option.per == "cause" else [marker.name for marker in terms.markers]
    is_per_owner = is_list(value)
    if is_per_owner and option.type is KNOTS and owners and not isinstance(value, BroadcastValues):
        is_per_owner = any(entry is None or is_list(entry) for entry in value)  # otherwise, the knots' locations
    if not is_per_owner:
        if not owners and value != option.default:
            raise DataError(f"{name}={value!r} has no effect: these data have no {option.per}.")
        return [value] * len(owners)
    if len(value) != len(owners):
        raise DataError(f"{name} has {len(value)} entries. Pass one value, or one for each {option.per}: {owners}.")
    return list(value)


def _fill_default_knots(
    name: str, requirement: str, requested: Sequence[Knots], defaults: Sequence[int | None]
) -> BroadcastValues:
    """Return the knots of each cause or marker; one whose default is None takes no knots."""
    if any(knots is not None for knots in requested) and all(default is None for default in defaults):
        raise DataError(f"{name} needs {requirement}.")
    pairs = zip(requested, defaults, strict=True)
    return BroadcastValues(default if default is None or knots is None else knots for knots, default in pairs)


def _parse_fixed(given: Mapping) -> dict[tuple, float]:
    for key, value in given.items():
        if not (isinstance(key, tuple) and 2 <= len(key) <= 4 and is_finite_number(value)):
            raise DataError(f"fixed must map (submodel, term, class) to a number, got {key!r}: {value!r}.")
    return {key: float(value) for key, value in given.items()}
