"""A profile's continuous covariates: multivariate normal in each class, with missing ones integrated out."""

import math
from typing import Literal

import torch
from torch import Tensor

from pyrojlcm.submodel.base import Block, Flag, Params, Prepared, Scaling, Site, to_float64
from pyrojlcm.submodel.numerics import cholesky_or_nan
from pyrojlcm.submodel.standardization import restore_matrix

# Bounds of the floor on a class's SD given the earlier covariates, as fractions of the cohort's.
MIN_SD_FLOOR, MAX_SD_FLOOR = 0.01, 0.5
FLOOR_TOLERANCE = 0.25  # an SD is at its floor if it exceeds it by less than this fraction
# A class at the floor with at least this fraction and number of subjects is a true point mass, not a spurious optimum.
MIN_TIED_CLASS_FRACTION, MIN_TIED_CLASS_SIZE = 0.1, 20


class NormalCovariates:
    """Means, and a triangular factor of the precision, relative to those of the full cohort.

    The factor's diagonal determines each covariate's SD given the earlier ones, which has a floor. That bounds the
    density, and a complete row needs no matrix factorization. ``structure`` is the option ``profile_covariance``.
    """

    @staticmethod
    def learn(covariates: Tensor, structure: str) -> Scaling:
        size, center = covariates.shape[1], covariates.nanmean(0)
        sd = (covariates - center).square().nanmean(0).sqrt()
        imputed = ((covariates - center) / sd).nan_to_num()
        correlation = (imputed.T @ imputed / len(imputed)).fill_diagonal_(1 + 1e-9) if size else imputed[:0]
        correlation_tril = torch.linalg.cholesky(correlation.diag().diag() if structure == "diagonal" else correlation)
        # Values rounded to a step cannot have a density above 1 / step.
        steps = to_float64([column[~column.isnan()].unique().diff().median().item() for column in covariates.T])
        floor = (steps / (sd * correlation_tril.diagonal() * math.sqrt(2 * math.pi))).clamp(MIN_SD_FLOOR, MAX_SD_FLOOR)
        return {
            "centre": center.tolist(),
            "sd": sd.tolist(),
            "root": correlation_tril.tolist(),
            "floor": floor.tolist(),
        }

    def __init__(self, names: tuple[str, ...], structure: str, scaling: Scaling) -> None:
        self.names, size = names, len(names)
        self.center, self.sd, self.floor = (to_float64(scaling[name]) for name in ("centre", "sd", "floor"))
        self.correlation_tril = restore_matrix(scaling["root"], size, size)
        self.identity = torch.eye(size, dtype=torch.float64)
        self.inverse_correlation_tril = _invert_lower(self.correlation_tril)
        self.is_diagonal, self.by_class = structure == "diagonal", structure != "common"
        classes: Literal["each", "common"] = "each" if self.by_class else "common"
        self.rows, self.columns = torch.tril_indices(size, size, -1)[:, : 0 if self.is_diagonal else None]
        self.scatter_matrix = torch.eye(size * size, dtype=torch.float64)[self.rows * size + self.columns]
        slopes = tuple(f"{names[row]} on {names[column]}" for row, column in zip(self.rows, self.columns, strict=True))
        self.sites = (
            Site("means", size, "each", prior_sd=2.5, terms=names),
            Site("log_sds", size, classes, prior_sd=1.0, terms=names),
            Site("regressions", len(self.rows), classes, prior_sd=2.5, terms=slopes),
        )
        pairs = tuple(
            f"cor({names[column]}, {names[row]})" for row, column in zip(self.rows, self.columns, strict=True)
        )
        self.blocks = (
            Block("mean", tuple(f"mean({name})" for name in names), True),
            Block("sd", tuple(f"sd({name})" for name in names), self.by_class, "log"),
            Block("correlation", pairs, self.by_class, "correlation"),
        )

    def prepare(self, covariates: Tensor) -> Prepared:
        """Return the products of (1, standardized covariates), in which the log density is linear, and NaN patterns."""
        is_observed, size = ~covariates.isnan(), len(self.names) + 1
        linear = torch.cat(
            [covariates.new_ones(1, len(is_observed)), ((covariates - self.center) / self.sd).nan_to_num().T]
        )
        first, second = torch.triu_indices(size, size)
        incomplete = (~is_observed.all(1)).nonzero()[:, 0]
        prepared = {
            "linear": linear,
            "quadratic": linear[first] * linear[second] * torch.where(first == second, -0.5, -1)[:, None],
            "upper": first * size + second,
        }
        if len(incomplete):
            patterns, pattern = is_observed[incomplete].unique(dim=0, return_inverse=True)
            prepared |= {"incomplete": incomplete, "patterns": patterns.double(), "pattern": pattern}
        return prepared

    def compute_whitener(self, params: Params, prepared: Prepared) -> tuple[Tensor, Tensor]:
        """Return the matrix that maps the observed standardized covariates to independent standard normals.

        Returns
        -------
        whitener : (batch, class, pattern, covariate, covariate), where pattern 0 has no missing values
        log_constant : (batch, class, pattern), the log density at the mean, in the user's units
        """
        complete_whitener = self._compute_precision_factor(params)[:, :, None]
        log_units = (self.sd.log() + 0.5 * math.log(2 * math.pi)).to(complete_whitener)
        log_constant = (complete_whitener.diagonal(dim1=-2, dim2=-1).log() - log_units).sum(-1)
        if "patterns" not in prepared:
            return complete_whitener, log_constant
        is_observed = prepared["patterns"]
        covariance_factor = _invert_lower(complete_whitener) * is_observed[..., None]
        covariance_factor = cholesky_or_nan(
            covariance_factor @ covariance_factor.mT + torch.diag_embed(1 - is_observed)
        )
        partial_constant = -covariance_factor.diagonal(dim1=-2, dim2=-1).log().sum(-1) - is_observed @ log_units
        return (
            torch.cat([complete_whitener, _invert_lower(covariance_factor) * is_observed[..., None]], 2),
            torch.cat([log_constant, partial_constant], 2),
        )

    def compute_residual_map(self, params: Params, whitener: Tensor) -> Tensor:
        """Return the map (batch, class, pattern, covariate, 1 + covariate) from ``linear`` to whitened residuals."""
        mean = params["means"] @ self.correlation_tril.T.to(whitener)
        return torch.cat([-(whitener * mean[:, :, None, None]).sum(-1, keepdim=True), whitener], -1)

    def compute_log_density(self, residual_map: Tensor, log_constant: Tensor, prepared: Prepared) -> Tensor:
        """Return the log density (batch, class, subject)."""
        quadratic_form = (residual_map.mT @ residual_map).flatten(-2).index_select(-1, prepared["upper"])
        quadratic_form = torch.cat([quadratic_form[..., :1] - 2 * log_constant[..., None], quadratic_form[..., 1:]], -1)
        return apply_by_pattern(quadratic_form, prepared["quadratic"], prepared)

    def sample(self, params: Params, classes: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draw (batch, subject, covariate) in the user's units."""
        noise = torch.randn(
            len(classes), 1, classes.shape[1], len(self.names), dtype=torch.float64, generator=generator
        )
        drawn = self._compute_mean(params)[:, :, None] + noise @ self._compute_scale_tril(params).mT
        return drawn.take_along_dim(classes[:, None, :, None], 1)[:, 0]

    def compute_standardized_moments(self, params: Params) -> tuple[Tensor, Tensor]:
        """Return the mean (batch, class, covariate) and covariance of (covariates - center) / sd."""
        scale_tril = _invert_lower(self._compute_precision_factor(params))
        return params["means"] @ self.correlation_tril.T.to(scale_tril), scale_tril @ scale_tril.mT

    def to_natural(self, params: Params, loading: Tensor | None) -> Params:
        """``loading`` (batch, 1, covariate), in the user's units, adds a shared effect's term to the covariance."""
        scale_tril = self._compute_scale_tril(params)
        covariance = scale_tril @ scale_tril.mT + _compute_outer_product(loading)
        sd = covariance.diagonal(dim1=-2, dim2=-1).sqrt()
        correlation = covariance[..., self.rows, self.columns] / (sd[..., self.rows] * sd[..., self.columns])
        classes = slice(None if self.by_class else 1)
        return {"mean": self._compute_mean(params), "sd": sd[:, classes], "correlation": correlation[:, classes]}

    def to_user_scale(self, params: Params) -> Params:
        conditional_sd = self.sd * self.correlation_tril.diagonal()
        residual_map = (
            self._build_lower_triangle(params["regressions"]) + self.identity
        ) @ self.inverse_correlation_tril
        return {
            "means": self._compute_mean(params),
            "log_sds": params["log_sds"] + conditional_sd.log(),
            "regressions": -(conditional_sd[:, None] * residual_map / self.sd)[..., self.rows, self.columns],
        }

    def from_natural(self, natural: Params, loading: Tensor | None) -> Params:
        lower_triangle = self._build_lower_triangle(natural["correlation"])
        covariance = (lower_triangle + lower_triangle.mT + self.identity) * _compute_outer_product(
            natural["sd"]
        ) - _compute_outer_product(loading)
        covariance = covariance * self.identity if self.is_diagonal else covariance
        to_relative = self.inverse_correlation_tril / self.sd
        scale_tril = cholesky_or_nan(to_relative @ covariance @ to_relative.T)
        sds = scale_tril.diagonal(dim1=-2, dim2=-1)
        return {
            "means": (natural["mean"] - self.center) @ to_relative.T,
            # An SD from a fit to other data may lie below this floor.
            "log_sds": (sds - self.floor).clamp(min=1e-14).log(),
            "regressions": (_invert_lower(scale_tril) * sds[..., None])[..., self.rows, self.columns],
        }

    def detect_collapse(self, params: Params, posterior: Tensor) -> Tensor:
        is_small = posterior.sum(2) < max(MIN_TIED_CLASS_SIZE, MIN_TIED_CLASS_FRACTION * posterior.shape[2])
        return (self._is_at_floor(params).any(2) & is_small).any(1) & self.by_class

    def collect_flags(self, params: Params) -> list[Flag]:
        return [
            Flag(
                "profile at floor",
                f"In {f'class {g + 1}' if self.by_class else 'every class'}, the conditional SD of {self.names[k]!r} "
                "is at its floor. Tied values inflate the likelihood: make the covariate categorical.",
            )
            for g, k in self._is_at_floor(params)[0].nonzero().tolist()
        ]

    def _is_at_floor(self, params: Params) -> Tensor:
        return params["log_sds"].exp() < FLOOR_TOLERANCE * self.floor

    def _build_lower_triangle(self, entries: Tensor) -> Tensor:
        return (entries @ self.scatter_matrix.to(entries)).reshape(*entries.shape[:-1], *self.identity.shape)

    def _compute_precision_factor(self, params: Params) -> Tensor:
        """Return the standardized covariates' lower-triangular factor (batch, class, covariate, covariate)."""
        sds = (params["log_sds"].exp() + self.floor.to(params["log_sds"])).expand_as(params["means"])
        return (
            (self._build_lower_triangle(params["regressions"]) + self.identity.to(sds))
            @ self.inverse_correlation_tril.to(sds)
            / sds[..., None]
        )

    def _compute_scale_tril(self, params: Params) -> Tensor:
        return self.sd[:, None] * _invert_lower(self._compute_precision_factor(params))

    def _compute_mean(self, params: Params) -> Tensor:
        return self.center + params["means"] @ self.correlation_tril.T * self.sd


def apply_by_pattern(coefficients: Tensor, features: Tensor, prepared: Prepared) -> Tensor:
    """Apply (batch, class, pattern, feature) to (feature, subject), by each subject's pattern of missing values."""
    result = coefficients[:, :, 0] @ features
    if "patterns" not in prepared:
        return result
    incomplete_terms = coefficients[:, :, 1:].index_select(2, prepared["pattern"]) * features.T[prepared["incomplete"]]
    return result.index_copy(2, prepared["incomplete"], incomplete_terms.sum(-1))


def _compute_outer_product(vector: Tensor | None) -> Tensor | float:
    return 0.0 if vector is None else vector[..., None] * vector[..., None, :]


def _invert_lower(lower_triangle: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(
        lower_triangle,
        torch.eye(lower_triangle.shape[-1], dtype=lower_triangle.dtype, device=lower_triangle.device),
        upper=False,
    )
