"""``load``: a saved model as a ``Fit``."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from pyrojlcm.api import Fit
from pyrojlcm.errors import DataError
from pyrojlcm.events.baseline_hazard import BaselineHazard
from pyrojlcm.fitting import emit_flag_warnings
from pyrojlcm.membership.gates import Gate
from pyrojlcm.models.options import validate_device
from pyrojlcm.serialization.archive import read_archive, translate_read_errors
from pyrojlcm.serialization.restoring import restore_record


def load(
    path: str | os.PathLike,
    gate: torch.nn.Module | type[Gate] | None = None,
    device: str | torch.device = "cpu",
    *,
    hazard: BaselineHazard | type[BaselineHazard] | Sequence[BaselineHazard | type[BaselineHazard] | str] | None = None,
) -> Fit:
    """Read a model written by ``Fit.save``. No code in the file is run, formulas included.

    Parameters
    ----------
    path : path
    gate : torch.nn.Module, Gate or its class, optional
        Your own gate, if the model was fitted with one. The file holds its fitted weights; a module must have the
        same layers, frozen parameters and buffers, which is checked against saved outputs.
    hazard : BaselineHazard, its class, or a list of them, optional
        Your own hazards, in any order. A class, here or as ``gate``, is called with the saved ``get_config()``.
    device : str
        Where predictions are computed, as in ``fit``. The file does not depend on where the model was fitted.

    Raises
    ------
    DataError
        If the file is truncated, altered, too large or in a newer format, or if ``gate`` or ``hazard`` is missing or
        differs from the fitted one.

    Warns
    -----
    ConvergenceWarning
        For each flag that ``fit`` warned of.
    """
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"load takes the path of a saved model, not {type(path).__name__}.")
    gates = [] if gate is None else [gate]
    if gates and not (isinstance(gate, torch.nn.Module) or _is_subclass(gate, Gate)):
        raise DataError(f"gate must be the torch module, Gate or Gate subclass of the fit, got {gate!r}.")
    hazards: list = [] if hazard is None else [hazard]
    if isinstance(hazard, list | tuple):  # as for fit, so it may also name built-in hazards
        hazards = [entry for entry in hazard if not isinstance(entry, str)]
    if not all(isinstance(entry, BaselineHazard) or _is_subclass(entry, BaselineHazard) for entry in hazards):
        raise DataError(f"hazard must be the BaselineHazard instances or subclasses of the fit, got {hazard!r}.")
    file, device = Path(path).expanduser(), validate_device(device)
    members = read_archive(file)
    with translate_read_errors(file):
        record = restore_record(members, gates, hazards, device)
    emit_flag_warnings(record)
    return Fit(record)


def _is_subclass(value: object, base_class: type) -> bool:
    return isinstance(value, type) and issubclass(value, base_class)
