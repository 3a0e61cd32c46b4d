"""One standard normal effect per subject, which a profile's binary and continuous covariates share."""

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.profiles.discrete import Binaries, gather_class_rows, solve_increasing
from pyrojlcm.profiles.normal import NormalCovariates, apply_by_pattern
from pyrojlcm.submodel.base import Block, Flag, Params, Prepared, Scaling, Site
from pyrojlcm.submodel.numerics import get_normal_quadrature

NODE_COUNT, CHECK_NODE_COUNT = 20, 80
MAX_QUADRATURE_ERROR = 0.5  # in the cohort's log-likelihood
# With one binary only the product of gamma and the loadings is identified, so gamma is fixed at this value.
SINGLE_BINARY_GAMMA = 2.0


class SharedBinaries(Binaries):
    """Given the effect a, binaries have logits eta + gamma a, and continuous covariates means mu + loading a."""

    def __init__(self, terms: tuple[str, ...], scaling: Scaling, normal: NormalCovariates) -> None:
        super().__init__(terms, scaling)
        self.normal, gamma_count = normal, int(self.size > 1)
        self.sites += (
            Site("gamma", gamma_count, "common", prior_sd=1.5, start=1.0, unsigned=True),
            Site("loadings", len(normal.names), "common", prior_sd=1.0, terms=normal.names),
        )
        self.blocks += (
            Block("gamma", ("gamma",) * gamma_count, False, "log"),
            Block("loading", tuple(f"loading({name})" for name in normal.names), False),
        )

    def get_gamma(self, params: Params) -> Tensor:
        """Return gamma (batch, 1, 1), from sites or from blocks."""
        gamma = params["gamma"]
        return gamma if self.size > 1 else gamma.new_full((len(gamma), 1, 1), SINGLE_BINARY_GAMMA)

    def compute_loading(self, params: Params) -> Tensor:
        """Return the loadings (batch, 1, covariate) in the user's units."""
        return params["loadings"] @ self.normal.correlation_tril.T * self.normal.sd

    def prepare(self, codes: Tensor) -> Prepared:
        prepared = super().prepare(codes)
        return (
            prepared | {"subject_indicators": prepared["cells"][:, prepared["cell"]]} if self.normal.names else prepared
        )

    def compute_cell_log_probs(self, params: Params, cells: Tensor, node_count: int = NODE_COUNT) -> Tensor:
        return self._integrate_effect(params, cells, cells.new_zeros(1, 1, 1), cells.new_ones(1, 1, 1), node_count)

    def compute_log_joint(self, params: Params, prepared: Prepared, node_count: int = NODE_COUNT) -> Tensor:
        """Return the log density of the continuous and the binary covariates together, (batch, class, subject)."""
        whitener, log_constant = self.normal.compute_whitener(params, prepared)
        residual_map = self.normal.compute_residual_map(params, whitener)
        loading = (whitener * (params["loadings"] @ self.normal.correlation_tril.T.to(whitener))[:, :, None, None]).sum(
            -1
        )
        # The effect given the continuous covariates is normal, with mean `score * sd`.
        sd = (1 + loading.square().sum(-1, keepdim=True)).rsqrt()
        score = apply_by_pattern(((loading * sd)[..., None] * residual_map).sum(-2), prepared["linear"], prepared)
        density = (
            self.normal.compute_log_density(residual_map, log_constant + sd[..., 0].log(), prepared)
            + score.square() / 2
        )
        sd = apply_by_pattern(sd, prepared["linear"][:1], prepared) if "patterns" in prepared else sd[:, :, 0]
        return density + self._integrate_effect(params, prepared["subject_indicators"], score * sd, sd, node_count)

    def compute_conditional_cell_log_probs(self, params: Params, cells: Tensor, mean: Tensor, sd: Tensor) -> Tensor:
        """Return (batch, class, cell, ...) for a normal effect with mean and sd (batch, class, cell or 1, ...)."""
        shape = torch.Size([len(mean), params["logits"].shape[1], cells.shape[1], *mean.shape[3:]])
        indicators = cells.repeat_interleave(shape[3:].numel(), 1)
        mean, sd = (moment.expand(shape).flatten(2) for moment in (mean, sd))
        return self._integrate_effect(params, indicators, mean, sd, NODE_COUNT).reshape(shape)

    def _integrate_effect(
        self, params: Params, indicators: Tensor, mean: Tensor, sd: Tensor, node_count: int
    ) -> Tensor:
        """Return the binaries' log probability (batch, class, unit) for an effect with this mean and SD."""
        nodes, weights = (tensor.to(indicators) for tensor in get_normal_quadrature(node_count))
        gamma, (zeros, ones) = self.get_gamma(params), indicators.split(self.size)
        effect = (gamma * mean)[:, :, None] + (gamma * sd)[:, :, None] * nodes[:, None]
        # A missing binary has sign 0 and thus probability 1/2 at every node, which is corrected below.
        probability = effect.new_ones(())
        for logit, sign in zip(params["logits"].unbind(2), ones - zeros, strict=True):
            probability = probability * ((effect + logit[..., None, None]) * sign).sigmoid()
        missing_correction = (1 - ones - zeros).sum(0) * np.log(2)
        return (weights @ probability + torch.finfo(indicators.dtype).tiny).log() + missing_correction

    def sample_with_shift(
        self, params: Params, classes: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Draw the effect's shift of the continuous covariates, and the codes; each (batch, subject, covariate)."""
        effect = torch.randn(*classes.shape, 1, dtype=torch.float64, generator=generator)
        logits = gather_class_rows(params["logits"], classes) + self.get_gamma(params) * effect
        return self.compute_loading(params) * effect, torch.bernoulli(logits.sigmoid(), generator=generator)

    def to_natural(self, params: Params) -> Params:
        params = self.canonicalize(params)
        proportion = self._average_over_effect(params["logits"], self.get_gamma(params))[0]
        return {"proportion": proportion, "gamma": params["gamma"], "loading": self.compute_loading(params)}

    def from_natural(self, natural: Params) -> Params:
        target, gamma = super().from_natural(natural)["logits"], self.get_gamma(natural)

        def compute_residual(logits: Tensor) -> tuple[Tensor, Tensor]:
            probability, slope = self._average_over_effect(logits, gamma)
            complement = self._average_over_effect(-logits, gamma)[0]
            return (probability / complement).log() - target, slope / (probability * complement)

        return {
            "logits": solve_increasing(compute_residual, target),
            "gamma": natural["gamma"],
            "loadings": natural["loading"] / self.normal.sd @ self.normal.inverse_correlation_tril.T,
        }

    def canonicalize(self, params: Params) -> Params:
        """Negate the effect where gamma is negative."""
        sign = torch.where(self.get_gamma(params) < 0, -1, 1)
        return params | {"gamma": params["gamma"] * sign, "loadings": params["loadings"] * sign}

    def collect_flags(self, params: Params, prepared: Prepared) -> list[Flag]:
        def compute_log_density(node_count: int) -> Tensor:
            if self.normal.names:
                return self.compute_log_joint(params, prepared, node_count).logsumexp(1)
            return self.compute_cell_log_probs(params, prepared["cells"], node_count).logsumexp(1)[:, prepared["cell"]]

        error = (compute_log_density(NODE_COUNT) - compute_log_density(CHECK_NODE_COUNT)).sum().abs().item()
        message = (
            f"With gamma = {self.get_gamma(params).item():.3g} the shared effect's integral errs by about "
            f"{error:.2g} in the log-likelihood. Some binaries nearly repeat each other: drop one, or merge them into "
            "a categorical."
        )
        return [Flag("profile integral", message)] if error > MAX_QUADRATURE_ERROR else []

    @staticmethod
    def _average_over_effect(logits: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
        """Return a class's proportions, averaged over the effect, and their derivatives in the logits."""
        nodes, weights = get_normal_quadrature(NODE_COUNT)
        shifted = logits[..., None] + gamma[..., None] * nodes
        return shifted.sigmoid() @ weights, (shifted.sigmoid() * (-shifted).sigmoid()) @ weights
