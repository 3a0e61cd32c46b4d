"""The persistence of classes under sticky switching."""

import math

from torch import Tensor

from pyrojlcm.submodel.base import Block, Params, Site, Submodel


class Persistence(Submodel):
    """The rate kappa at which the class is resampled from the gate. ``span`` is the duration of the study."""

    name = "persistence"
    kind = "membership"

    def __init__(self, span: float) -> None:
        self.log_span = math.log(span)
        self.sites = (Site("log_rate", 1, "common", prior_sd=3.0),)
        self.blocks = (Block("rate", ("switching_rate",), False, "log"),)

    def compute_resample_probability(self, params: Params, gap: Tensor) -> Tensor:
        """Return the probability (batch, 1, unit) of resampling within intervals of length ``gap`` (unit,)."""
        return -(-self.to_natural(params)["rate"] * gap).expm1()

    def to_natural(self, params: Params) -> Params:
        return {"rate": (params["log_rate"].clamp(max=100) - self.log_span).exp()}

    def to_user_scale(self, params: Params) -> Params:
        return {"log_rate": params["log_rate"] - self.log_span}

    def from_natural(self, natural: Params) -> Params:
        return {"log_rate": natural["rate"].log() + self.log_span}
