"""A record from the members of a saved file, each of which is validated."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyrojlcm import __version__
from pyrojlcm.common.arguments import validate_integer
from pyrojlcm.common.limits import MAX_CAUSES, MAX_CLASSES, require_at_most
from pyrojlcm.common.option_types import is_finite_number
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.summary import summary
from pyrojlcm.membership.gates import Gate, ModuleGate
from pyrojlcm.membership.submodel import Membership
from pyrojlcm.models.factory import build_outcomes
from pyrojlcm.models.joint import JointModel
from pyrojlcm.models.options import ModelOptions
from pyrojlcm.prediction.gate_curves import compute_gate_shares
from pyrojlcm.profiles.submodel import MAX_CONTINUOUS
from pyrojlcm.serialization.archive import Members
from pyrojlcm.serialization.stored_tables import restore_table
from pyrojlcm.serialization.storing import GATE_PROBE_COUNT, describe_layout, probe_custom_hazards

_LAYOUT_MISMATCH = "Its parameters have other names or shapes than were saved"


def restore_record(members: Members, gates: Sequence[Any], hazards: Sequence[Any], device: str) -> Record:
    """Invert ``save``, and check that the model reproduces its saved outputs.

    ``gates`` and ``hazards`` are the classes, instances or module that the user passed to ``load``.
    """
    saved = members["model.json"]
    if not isinstance(saved["facts"]["data"]["delayed_entry"], bool):  # the summary multiplies a string by it
        raise ValueError("delayed_entry is not a boolean")
    point = _read_tensor(members, "point", (None,))
    size = len(point)
    covariance = _read_tensor(members, "covariance", (size, size))
    model = _restore_model(saved, gates, hazards, device, size)
    if describe_layout(model) != saved["layout"] or model.layout.size != size:
        raise _build_mismatch_error(saved, _LAYOUT_MISMATCH, gates, hazards)
    _check_time_spans(saved["facts"]["classification"], model)
    draws = _read_tensor(members, "draws", (None, None, size)) if model.options.mode == "bayes" else None
    sample_stats = {
        name.removeprefix("sample_stats/").removesuffix(".npy"): torch.from_numpy(array)
        for name, array in members.items()
        if name.startswith("sample_stats/")
    }
    if any(draws is None or statistic.shape != draws.shape[:2] for statistic in sample_stats.values()):
        raise ValueError("the shape of sample_stats does not match the draws")
    record = Record(
        model, point, covariance, draws, sample_stats, saved["facts"], _restore_data(members, model.encoder)
    )
    if not _is_close(model.to_natural(point[None])[0], members["check/parameters.npy"]):
        raise _build_mismatch_error(saved, "Its estimates differ from the saved ones", hazards=hazards)
    inputs = _read_tensor(members, "check/gate_inputs", (GATE_PROBE_COUNT, len(model.encoder.terms.membership)))
    if not _is_close(compute_gate_shares(record, inputs), members["check/gate_shares.npy"]):
        raise _build_mismatch_error(saved, "Its gate's class probabilities differ from the saved ones", gates)
    if not all(_is_close(probe, members[f"{name}.npy"]) for name, probe in probe_custom_hazards(record).items()):
        raise _build_mismatch_error(saved, "Its baseline hazard differs from the saved one", hazards=hazards)
    str(summary(record))  # reads every fact, so that a corrupt one fails now
    return record


def _restore_model(
    saved: dict, gates: Sequence[Any], hazards: Sequence[Any], device: str, parameter_count: int
) -> JointModel:
    encoder = Encoder.from_json(saved["encoder"])
    require_at_most(len(encoder.terms.causes), MAX_CAUSES, "causes")
    require_at_most(len(encoder.terms.profile_continuous), MAX_CONTINUOUS, "continuous covariates in the profile")
    options = ModelOptions.from_json(encoder.terms, saved["options"], gates, hazards, device)
    # A fit that removed the user's network is saved with a built-in gate, and still accepts the user's.
    is_user_gate = isinstance(options.gate, ModuleGate) or not options.gate.is_builtin
    if gates and not (is_user_gate or saved["facts"]["estimation"]["gate_fell_back"]):
        raise DataError(f"It was fitted with the built-in {options.gate.label} gate. Leave gate= out.")
    if hazards and all(family.is_builtin for family in options.hazard):
        raise DataError("It was fitted without a custom hazard. Leave hazard= out.")
    G = validate_integer("G", saved["G"], 1, MAX_CLASSES)
    # A model allocates by parameter, so first compare a lower bound on their number with the saved arrays.
    membership = Membership(encoder.terms.membership, options.gate, G, saved["scaling"]["membership"])
    submodels = [membership, *build_outcomes(encoder, options, saved["scaling"])]
    sites = [site for submodel in submodels for site in submodel.sites]
    if sum(site.size * (1 if site.classes == "common" else G - 1) for site in sites) > parameter_count:
        raise _build_mismatch_error(saved, _LAYOUT_MISMATCH, gates, hazards)
    return JointModel(encoder, options, G, saved["scaling"])


def _check_time_spans(classification: dict, model: JointModel) -> None:
    """Validate the facts that only predictions read."""
    spans, first_interval = classification["spans"], classification.get("first_interval")
    if len(spans) != model.G or any(len(span["markers"]) != len(model.markers) for span in spans):
        raise ValueError("spans does not have one entry per class and marker")
    intervals = [interval for span in spans for interval in span["markers"]]
    follow_ups = [owner["follow_up"] for owner in (classification, *spans)]
    intervals += [interval for interval in follow_ups if model.survival or interval is not None]
    if not all(len(interval) == 2 and all(map(is_finite_number, interval)) for interval in intervals):
        raise ValueError("a time span is not two finite numbers")
    if not (first_interval is None or is_finite_number(first_interval)):
        raise ValueError("first_interval is not a finite number")


def _restore_data(members: Members, encoder: Encoder) -> JointData | None:
    if "rows.json" not in members:
        return None
    description = members["model.json"]["facts"]["data"]
    return JointData.restore(encoder, restore_table("rows", members), restore_table("excluded", members), description)


def _read_tensor(members: Members, name: str, shape: tuple[int | None, ...]) -> Tensor:
    """Return the member ``name`` if it is finite, float64 and of ``shape``, in which None is any positive length."""
    tensor = torch.from_numpy(members[f"{name}.npy"])
    pairs = zip(tensor.shape, shape, strict=False)
    expected = tuple(max(actual, 1) if length is None else length for actual, length in pairs)
    if not (tensor.ndim == len(shape) and tensor.shape == expected and tensor.dtype == torch.float64):
        raise ValueError(f"{name} has the wrong shape or type")
    if not tensor.isfinite().all():
        raise ValueError(f"{name} is not finite")
    return tensor


def _is_close(actual: Tensor, saved: object) -> bool:
    expected = torch.from_numpy(saved)
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-6, atol=1e-9, equal_nan=True)


def _build_mismatch_error(
    saved: dict, problem: str, gates: Sequence[Any] = (), hazards: Sequence[Any] = ()
) -> DataError:
    """Attribute ``problem`` to the user's objects that it depends on, or else to the version or the file."""
    hints = [
        "Pass as gate= the class that was fitted, with the same code."
        if isinstance(gate, type | Gate) and not isinstance(gate, ModuleGate)
        else "Pass as gate= the module that was fitted: the same layers, frozen parameters and buffers."
        for gate in gates
    ]
    if hazards:
        hints.append("Pass as hazard= the class that was fitted, with the same code.")
    if hints:
        return DataError(" ".join([f"{problem}.", *hints]))
    if saved["written_by"] != __version__:
        return DataError(f"{problem}. Load it with pyrojlcm {saved['written_by']}, which wrote it, or fit it again.")
    return DataError(f"{problem}, so it was altered. Save the model again.")
