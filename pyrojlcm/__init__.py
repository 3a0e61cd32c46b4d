"""Joint latent class models for repeated measurements and a time to event, on Pyro."""

from importlib import import_module
from typing import Any

from pyrojlcm.errors import ConvergenceWarning, DataError, DataWarning

__version__ = "0.2.0"

# Imported on first use, so that the command's help needs no torch.
_MODULE_BY_NAME = {
    "Fit": "api",
    "fit": "api",
    "model": "api",
    "import_samples": "api",
    "load": "loading",
    "select": "workflows",
    "Selection": "workflows",
    "cross_validate": "workflows",
    "bootstrap_lrt": "workflows",
    "crosstab": "workflows",
    "JointData": "data.joint_data",
    "BaselineHazard": "events.baseline_hazard",
    "Site": "submodel.base",
    "Block": "submodel.base",
    "Gate": "membership.gates",
    "NeuralGate": "membership.gates",
    "simulate": "simulation",
}
__all__ = ["ConvergenceWarning", "DataError", "DataWarning"]
__all__ += list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'pyrojlcm' has no attribute {name!r}")
    return getattr(import_module(f"pyrojlcm.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
