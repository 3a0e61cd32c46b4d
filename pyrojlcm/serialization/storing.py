"""A record as the members of a saved file."""

import os

import torch
from torch import Tensor

from pyrojlcm import __version__
from pyrojlcm.estimates.record import Record
from pyrojlcm.models.joint import JointModel
from pyrojlcm.prediction.gate_curves import compute_gate_shares
from pyrojlcm.serialization.archive import Members, write_archive
from pyrojlcm.serialization.stored_tables import store_table
from pyrojlcm.submodel.base import to_float64

GATE_PROBE_COUNT = 32


def save(record: Record, path: str | os.PathLike, include_data: bool = False) -> None:
    """Write the model to one file of JSON and plain arrays, which ``pyrojlcm.load`` reads.

    Parameters
    ----------
    path : path
        A file already there is replaced, once the new one is complete.
    include_data : bool
        By default the file holds no rows, ids or per-subject results, so it can be shared, and it predicts for new
        subjects. With True it also holds the fitted table, with all its columns, and every method works after loading.
    """
    model = record.model
    members: Members = {
        "model.json": {
            "written_by": __version__,
            "G": model.G,
            "encoder": model.encoder.to_json(),
            "options": model.options.to_json(),
            "scaling": model.scaling,
            "layout": describe_layout(model),
            "facts": record.facts,
        }
    }
    probes = _draw_gate_inputs(model)
    tensors = {
        "point": record.point,
        "covariance": record.covariance,
        "draws": record.draws,
        **{f"sample_stats/{name}": statistic for name, statistic in record.sample_stats.items()},
        "check/parameters": model.to_natural(record.point[None])[0],
        "check/gate_inputs": probes,
        "check/gate_shares": compute_gate_shares(record, probes),
        **probe_custom_hazards(record),
    }
    members |= {f"{name}.npy": tensor.numpy(force=True) for name, tensor in tensors.items() if tensor is not None}
    if include_data:
        data = record.require_data("include_data=True")
        members |= store_table("rows", data.all_rows) | store_table("excluded", data.excluded)
    write_archive(path, members)


def describe_layout(model: JointModel) -> list[list]:
    """Return the name and the shape (class, size) of each site that has coordinates in a point, in order."""
    return [[slot.name, list(slot.shape)] for slot in model.layout.slots if slot.length]


def probe_custom_hazards(record: Record) -> dict[str, Tensor]:
    """Return each user-defined cumulative hazard (1, class or 1, time), by the name of its member.

    The times cover any unit, and ``load`` checks at them that the user's code is unchanged.
    """
    probes, time = {}, torch.logspace(-4, 6, 41, dtype=torch.float64)
    for cause, baseline in enumerate(record.model.survival.baselines if record.model.survival else ()):
        if not baseline.is_builtin:
            coefficients = baseline.compute_coefficients(record.model.unpack_params(record.point[None])["survival"])
            cumulative = baseline.compute_cumulative_hazard(coefficients, baseline.build_cumulative_basis(time), None)
            probes[f"check/cumulative_hazard{cause}"] = cumulative
    return probes


def _draw_gate_inputs(model: JointModel) -> Tensor:
    """Draw synthetic inputs (probe, input), at which ``load`` checks that the gate is unchanged."""
    mean, sd = (to_float64(model.scaling["membership"][name]) for name in ("mean", "sd"))
    generator = torch.Generator().manual_seed(0)
    return mean + sd * torch.randn(GATE_PROBE_COUNT, len(sd), dtype=torch.float64, generator=generator)
