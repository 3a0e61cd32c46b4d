"""A profile's discrete covariates: multinomial in each class, and the correlation of binary ones (Bahadur, 1961)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot

from pyrojlcm.submodel.base import Block, Flag, Params, Prepared, Scaling, Site, gather_class

LOGIT_PRIOR_SD = 2.0
MAX_PAIRWISE_BINARIES = 10  # the exact range of rho requires all 2 ** binaries cells
MAX_MATMUL_CELLS = 32  # up to this count a matrix product maps cells to subjects faster than indexing
MIN_CELL_FACTOR = 0.02  # a cell's probability, as a fraction of its probability under independence


def learn_logits(codes: Tensor, level_count: int) -> list[float]:
    """Return the log odds of each later level against the first, from (subject,) codes with -1 for missing."""
    counts = (torch.bincount(codes[codes >= 0], minlength=level_count).double() + 0.5).log()
    return (counts[1:] - counts[0]).tolist()


def encode_one_hot(codes: Tensor, level_count: int) -> Tensor:
    """One-hot encode (...) codes as (..., level), all zero where missing."""
    return one_hot(codes + 1, level_count + 1)[..., 1:].double()


def solve_increasing(function: Callable[[Tensor], tuple[Tensor, Tensor]], start: Tensor) -> Tensor:
    """Find by Newton's method the root of an elementwise ``function``, which returns its value and derivative.

    The last two steps are recorded by autograd, which makes the root's first and second derivatives exact.
    """
    root = start.detach()
    with torch.no_grad():
        for _ in range(60):
            step = torch.div(*function(root))
            root = root - step
            if not (step.abs() > 1e-7).any():
                break
    for _ in range(2):
        root = root - torch.div(*function(root))
    return root


class Categorical:
    """One covariate with three or more levels. The first level is the reference."""

    def __init__(self, name: str, levels: Sequence[str], center: list[float]) -> None:
        self.key, self.level_count = f"logits({name})", len(levels)
        self.site = Site(self.key, self.level_count - 1, "each", center, LOGIT_PRIOR_SD, terms=tuple(levels[1:]))
        self.block = Block(self.key, tuple(f"P({name}={level})" for level in levels[1:]), True, "probability")

    def compute_log_probs(self, params: Params) -> Tensor:
        """Return the log probabilities (batch, class, level)."""
        return torch.nn.functional.pad(params[self.key], (1, 0)).log_softmax(-1)

    def sample(self, params: Params, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draw codes (batch, subject)."""
        cumulative_probs = self.compute_log_probs(params).exp().cumsum(-1)[..., :-1]
        uniform = torch.rand(len(classes), 1, classes.shape[1], dtype=torch.float64, generator=generator)
        return gather_class(
            torch.searchsorted(cumulative_probs.contiguous(), uniform.repeat(1, cumulative_probs.shape[1], 1)), classes
        )

    def to_natural(self, params: Params) -> Params:
        return {self.key: self.compute_log_probs(params)[..., 1:].exp()}

    def from_natural(self, natural: Params) -> Params:
        nonreference_probs = natural[self.key].clamp(min=1e-300)
        return {
            self.key: nonreference_probs.log() - (1 - nonreference_probs.sum(-1, keepdim=True)).clamp(min=1e-16).log()
        }


class Binaries:
    """Two-valued covariates that are independent given the class."""

    def __init__(self, terms: tuple[str, ...], scaling: Scaling) -> None:
        self.size = len(terms)
        self.sites: tuple[Site, ...] = (
            Site("logits", self.size, "each", scaling["logits"], LOGIT_PRIOR_SD, terms=terms),
        )
        self.blocks: tuple[Block, ...] = (Block("proportion", terms, True, "probability"),)

    def prepare(self, codes: Tensor) -> Prepared:
        """Reduce (subject, binary) codes to the distinct cells' indicators, and each subject's cell index."""
        cell = codes.new_zeros(len(codes))
        for column in codes.T:  # much faster than unique(dim=0)
            distinct, cell = (3 * cell + column + 1).unique(return_inverse=True)
        cells = codes.new_zeros(len(distinct), self.size).index_put((cell,), codes)
        indicator_entry = (
            {"cell_indicators": one_hot(cell).T.double().contiguous()} if 0 < len(cells) <= MAX_MATMUL_CELLS else {}
        )
        return {"cells": encode_binary_indicators(cells), "cell": cell} | indicator_entry

    def compute_cell_log_probs(self, params: Params, cells: Tensor) -> Tensor:
        """Return the log probability (batch, class, cell) of cells from ``prepare``, with missing values summed out."""
        return logsigmoid(torch.cat([-params["logits"], params["logits"]], -1)) @ cells

    def compute_log_density(self, params: Params, prepared: Prepared) -> Tensor:
        """Return the log density (batch, class, subject)."""
        cell_log_probs = self.compute_cell_log_probs(params, prepared["cells"])
        return (
            cell_log_probs @ prepared["cell_indicators"]
            if "cell_indicators" in prepared
            else cell_log_probs.index_select(2, prepared["cell"])
        )

    def sample(self, params: Params, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draw codes (batch, subject, binary)."""
        return torch.bernoulli(gather_class_rows(params["logits"], classes).sigmoid(), generator=generator)

    def to_natural(self, params: Params) -> Params:
        return {"proportion": params["logits"].sigmoid()}

    def from_natural(self, natural: Params) -> Params:
        return {"logits": natural["proportion"].logit(1e-15)}

    def collect_flags(self, params: Params, prepared: Prepared) -> list[Flag]:
        return []


class PairwiseBinaries(Binaries):
    """Every pair has the correlation rho in every class: a cell's probability is multiplied by 1 + rho B(cell).

    The site r defines rho = r / logsumexp(-r B) over all cells and classes. This increases smoothly over the range
    -1 / max B < rho < -1 / min B, whereas the maximum and minimum would make the objective non-differentiable.
    """

    def __init__(self, terms: tuple[str, ...], scaling: Scaling) -> None:
        super().__init__(terms, scaling)
        self.sites += (Site("dependence", 1, "common", prior_sd=2.0),)
        self.blocks += (Block("rho", ("rho",), False, "correlation"),)
        self.all_cells = encode_binary_indicators(torch.cartesian_prod(*[torch.arange(2)] * self.size))

    def compute_rho(self, params: Params) -> Tensor:
        """Return the correlation (batch, 1, 1)."""
        dependence = params["dependence"]
        return dependence / (-dependence * self._sum_all_pair_products(params["logits"])).logsumexp(2, keepdim=True)

    def compute_cell_log_probs(self, params: Params, cells: Tensor) -> Tensor:
        factor = 1 + self.compute_rho(params) * _sum_pair_products(params["logits"], cells)
        # At the boundary of the range, rounding error can make a cell's probability zero or negative.
        return super().compute_cell_log_probs(params, cells) + factor.clamp(min=1e-20).log()

    def sample(self, params: Params, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draw each binary given the earlier ones, whose marginal distribution has the same form."""
        rho, drawn = self.compute_rho(params)[:, 0], []
        total, factor = rho.new_zeros(()), rho.new_ones(())
        for logit in gather_class_rows(params["logits"], classes).unbind(2):
            score_if_one, score_if_zero = (logit / -2).exp(), -(logit / 2).exp()
            probability = logit.sigmoid() * (1 + rho * score_if_one * total / factor)
            drawn.append(torch.rand(probability.shape, dtype=torch.float64, generator=generator) < probability)
            score = torch.where(drawn[-1], score_if_one, score_if_zero)
            total, factor = total + score, factor + rho * score * total
        return torch.stack(drawn, 2).double()

    def to_natural(self, params: Params) -> Params:
        return super().to_natural(params) | {"rho": self.compute_rho(params)}

    def from_natural(self, natural: Params) -> Params:
        """A rho outside the range that these proportions allow gives NaN."""
        params, rho = super().from_natural(natural), natural["rho"]
        products = self._sum_all_pair_products(params["logits"])
        slack = 1 + (rho * products).amin(2, keepdim=True)
        rho = torch.where(slack > 1e-12, rho, torch.where(slack > -1e-9, rho * (1 - 2e-9), torch.nan))

        def compute_residual(dependence: Tensor) -> tuple[Tensor, Tensor]:
            exponents = -dependence * products
            slope = 1 + rho * (exponents.softmax(2) * products).sum(2, keepdim=True)
            return dependence - rho * exponents.logsumexp(2, keepdim=True), slope

        return params | {"dependence": solve_increasing(compute_residual, torch.zeros_like(rho))}

    def collect_flags(self, params: Params, prepared: Prepared) -> list[Flag]:
        rho = self.compute_rho(params)
        factors = 1 + rho * _sum_pair_products(params["logits"], self.all_cells)
        if factors.min() > MIN_CELL_FACTOR:
            return []
        message = (
            f"rho = {rho.item():.3g} is at the end of the range that the proportions of class "
            f"{int(factors[0].amin(1).argmin()) + 1} allow, so its interval is too narrow. Merge binaries that exclude "
            "or imply each other into one categorical covariate, or try profile_dependence='shared'."
        )
        return [Flag("rho at limit", message)]

    def _sum_all_pair_products(self, logits: Tensor) -> Tensor:
        """Return B for every cell of every class, (batch, 1, class x cell)."""
        return _sum_pair_products(logits, self.all_cells.to(logits)).flatten(1)[:, None]


def gather_class_rows(by_class: Tensor, classes: Tensor) -> Tensor:
    """Gather each subject's class from (batch, class, size), as (batch, subject, size)."""
    return by_class.take_along_dim(classes[..., None], 1)


def encode_binary_indicators(cells: Tensor) -> Tensor:
    """Encode (cell, binary) codes as indicators (2 x binary, cell): of the zeros, then of the ones."""
    return torch.cat([cells.T == 0, cells.T == 1]).double()


def _sum_pair_products(logits: Tensor, cells: Tensor) -> Tensor:
    """Return B (batch, class, cell): the sum over pairs of the standardized values' products. A missing value is 0."""
    sqrt_odds = (logits.clamp(-30, 30) / 2).exp()
    scores = torch.cat([-sqrt_odds, sqrt_odds.reciprocal()], -1)
    return ((scores @ cells).square() - scores.square() @ cells) / 2
