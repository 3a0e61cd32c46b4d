"""The standardization of a gate's inputs."""

import torch
from torch import Tensor

from pyrojlcm.submodel.base import Prepared
from pyrojlcm.submodel.standardization import Standardizer


class GateInputEncoder(torch.nn.Module):
    """Orthonormal columns for the gate's linear path, if ``is_linear``, and z-scores for its network."""

    mean: Tensor
    transform: Tensor
    sd: Tensor

    def __init__(self, standardizer: Standardizer, sd: Tensor, is_linear: bool) -> None:
        super().__init__()
        self.is_linear = is_linear
        for name, tensor in {"mean": standardizer.mean, "transform": standardizer.transform, "sd": sd}.items():
            self.register_buffer(name, tensor)

    def forward(self, inputs: Tensor) -> Prepared:
        """Return ``design`` (1 + term, unit or 1) and ``inputs`` (input, unit), for inputs (unit, input)."""
        design = inputs.new_ones(1, len(inputs) if self.is_linear else 1)
        if self.is_linear:
            design = torch.cat([design, Standardizer(self.mean, self.transform).apply(inputs)])
        return {"design": design, "inputs": ((inputs - self.mean) / self.sd).T.contiguous()}
