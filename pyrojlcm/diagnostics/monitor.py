"""The identified quantities for which MCMC convergence is diagnosed."""

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.models.factory import get_gate_inputs
from pyrojlcm.models.joint import JointModel

PROBE_COUNT = 12  # inputs at which a network's outputs are monitored


def list_identified_indices(model: JointModel) -> list[int]:
    """Return the indices of the estimated labels, except a linear gate path that a network can offset."""
    return [
        index
        for index, label in enumerate(model.labels)
        if not (label.is_reference or model.fixed_parameters.is_fixed[index])
        and not (label.submodel is model.membership and model.membership.has_network)
    ]


def select_farthest_points(inputs: Tensor, count: int) -> Tensor:
    """Return the indices of up to ``count`` distinct units of ``inputs`` (input, unit), by farthest-point sampling."""
    distance = inputs.square().sum(0)
    indices: list[Tensor] = []
    for _ in range(count):
        indices.append(distance.argmax() if indices else distance.argmin())
        distance_to_last = (inputs - inputs[:, indices[-1], None]).square().sum(0)
        distance = torch.minimum(distance, distance_to_last) if len(indices) > 1 else distance_to_last
        if not distance.any():
            break
    return torch.stack(indices).sort().values


class Monitor:
    """The reported parameters and, for a gate with a network, its class shares at inputs that span the cohort's.

    Attributes
    ----------
    probes : (probe, input)
        Those inputs, in the user's units.
    """

    def __init__(self, model: JointModel, cohort: Cohort) -> None:
        self.model, self.label_indices, membership = model, list_identified_indices(model), model.membership
        self.names = [str(model.labels[index]) for index in self.label_indices]
        if membership.has_network:
            inputs = get_gate_inputs(cohort, model.options)
            self.probes = inputs[select_farthest_points(membership.prepare(inputs)["inputs"], PROBE_COUNT)]
            self.names += ["the gate's output"] * (model.G * len(self.probes))

    def compute_gate_shares(self, points: Tensor, center: Tensor | None = None) -> Tensor:
        """Return the gate's output (batch, class, probe), linearised around ``center`` if that is given."""
        membership = self.model.membership
        return membership.compute_class_log_probs(
            self.model.unpack_params(points, center)["membership"], membership.prepare(self.probes)
        ).exp()

    def __call__(self, points: Tensor) -> Tensor:
        """Return (batch, quantity), in the order of ``names``."""
        natural = self.model.to_natural(points)[:, self.label_indices]
        if not self.model.membership.has_network:
            return natural
        return torch.cat([natural, self.compute_gate_shares(points).flatten(1)], 1)
