"""The class-membership submodel: a gate, and the standardization of its inputs."""

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.membership.gate_inputs import GateInputEncoder
from pyrojlcm.membership.gates import ConstantGate, Gate
from pyrojlcm.submodel.base import (
    Block,
    Flag,
    Params,
    Prepared,
    Scaling,
    Site,
    Submodel,
    concatenate_params,
    to_float64,
)
from pyrojlcm.submodel.standardization import Standardizer

SEPARATION_LOG_ODDS = 12.0  # between two classes; exceeded only if the likelihood has no finite maximum


class Membership(Submodel):
    """Class probabilities given the gate's inputs. Without inputs, or with one class, every gate is constant."""

    name = kind = "membership"

    @staticmethod
    def learn(inputs: Tensor) -> Scaling:
        return Standardizer.learn(inputs, center=True) | {
            "sd": (inputs - inputs.mean(0)).square().mean(0).sqrt().tolist()
        }

    def __init__(self, terms: tuple[str, ...], gate: Gate, G: int, scaling: Scaling) -> None:
        self.gate = gate if terms and G > 1 else ConstantGate()
        self.terms = terms if self.gate.linear else ()
        self.standardizer = Standardizer.restore(scaling)
        self.input_sd = to_float64(scaling["sd"])
        self.input_names, self.encoder = terms, GateInputEncoder(self.standardizer, self.input_sd, bool(self.terms))
        network_site_list = self.gate.declare_network_sites(len(terms), G)
        self.has_network = bool(network_site_list)
        names = ("Intercept", *self.terms)
        self.sites = (Site("coefficients", len(names), "contrast", prior_sd=2.5, terms=names), *network_site_list)
        self.blocks = (
            Block("intercept", ("Intercept",), True, relative=True),
            Block("slopes", self.terms, True, relative=True, ratio=None if network_site_list else "odds ratio"),
        )

    def prepare(self, inputs: Tensor) -> Prepared:
        """Standardize inputs (unit, input), where a unit is a subject or a visit."""
        return self.encoder(inputs)

    def build_gate_module(self, params: Params) -> Gate:
        """Return the gate with ``params`` as its parameters."""
        return self.gate.with_params(params, self.encoder, self.input_names)

    def compute_class_log_probs(self, params: Params, prepared: Prepared) -> Tensor:
        """Return the log class probabilities, (batch, class, unit or 1)."""
        return self.gate.compute_class_log_probs(params, prepared)

    def to_natural(self, params: Params) -> Params:
        contrasts = params["coefficients"] - params["coefficients"][:, :1]
        intercept, slopes = contrasts[..., :1], contrasts[..., 1:]
        if self.terms:
            slopes = self.standardizer.to_natural(slopes)
            intercept = intercept - self.standardizer.compute_centering_shift(slopes)
        return {"intercept": intercept, "slopes": slopes}

    def to_user_scale(self, params: Params) -> Params:
        return {"coefficients": concatenate_params(*self.to_natural(params).values())[:, 1:]}

    def from_natural(self, natural: Params) -> Params:
        intercept, slopes = natural["intercept"], natural["slopes"]
        if self.terms:
            intercept = intercept + self.standardizer.compute_centering_shift(slopes)
            slopes = self.standardizer.from_natural(slopes)
        coefficients = concatenate_params(intercept, slopes)
        return {"coefficients": coefficients - coefficients.mean(1, keepdim=True)}

    def collect_flags(self, params: Params, cohort: Cohort, posterior: Tensor) -> list[Flag]:
        if self.has_network or not self.terms:
            return []
        slopes = self.to_natural(params)["slopes"][0]
        # Per SD for a continuous input; for a binary input, two SDs are at most the difference between its levels.
        step = torch.minimum(2 * self.input_sd, 4 / self.standardizer.transform.norm(dim=1))
        log_odds_ranges = (slopes.amax(0) - slopes.amin(0)) * step
        return [
            Flag(
                "separated gate",
                f"The gate is separated on {term!r}: it rules a class in or out, so the data give its "
                "coefficient no finite value. Do not report its odds ratio, or drop the term from membership.",
            )
            for term, log_odds_range in zip(self.terms, log_odds_ranges.tolist(), strict=True)
            if log_odds_range > SEPARATION_LOG_ODDS
        ]
