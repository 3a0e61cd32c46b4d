"""The covariance of a marker's random effects: common, proportional or specific to the classes; full or diagonal."""

from typing import Literal

import torch
from torch import Tensor

from pyrojlcm.common.messages import format_count
from pyrojlcm.data.cohort import MarkerRows
from pyrojlcm.random_effects.identifiability import find_unidentified_variances
from pyrojlcm.submodel.base import Block, Flag, Params, Scaling, Site, concatenate_params, subtract_first_class
from pyrojlcm.submodel.numerics import cholesky_or_nan
from pyrojlcm.submodel.standardization import compute_orthonormal_transform, restore_matrix

ZERO_SD_THRESHOLD = 1e-2  # as a fraction of the marker's SD


class EffectsCovariance:
    """A Cholesky factor with a sign-unconstrained diagonal, on standardized random-effects columns."""

    @staticmethod
    def learn(random: Tensor, rotate: bool) -> list:
        """Scale the columns (row, effect), and orthogonalize them if ``rotate``."""
        return (compute_orthonormal_transform(random) if rotate else random.square().mean(0).rsqrt().diag()).tolist()

    def __init__(self, marker: str, terms: tuple[str, ...], structure: str, diagonal: bool, scaling: Scaling) -> None:
        self.marker, self.terms = marker, terms
        size = self.size = len(terms)
        self.transform = restore_matrix(scaling["random"], size, size)
        self.proportional = structure == "proportional" and size > 0
        self.rows, self.columns = torch.tril_indices(size, size, -1)[:, : 0 if diagonal else None]
        flat_indices = torch.cat([torch.arange(size) * (size + 1), self.rows * size + self.columns])
        self.scatter_matrix = torch.eye(size * size, dtype=torch.float64)[flat_indices]
        is_specific = structure == "specific"
        classes: Literal["each", "common"] = "each" if is_specific else "common"
        entries = tuple(f"{terms[row]}, {terms[column]}" for row, column in zip(self.rows, self.columns, strict=True))
        self.sites = (
            Site("effects_diagonal", size, classes, prior_sd=2.5, start=0.5, unsigned=True, terms=terms),
            Site("effects_lower", len(self.rows), classes, prior_sd=2.5, terms=entries),
            Site("log_sd_ratio", int(self.proportional), "contrast"),
        )
        pairs = tuple(map(self._format_entry_name, self.rows.tolist(), self.columns.tolist(), strict=True))
        self.blocks = (
            Block("sd", tuple(f"sd({term})" for term in terms), is_specific, "log", marker=marker),
            Block("correlation", pairs, is_specific, "correlation", marker=marker),
            Block("sd_ratio", ("sd_ratio",) * self.proportional, True, "log", relative=True, marker=marker),
        )

    def compute_factor(self, params: Params) -> Tensor:
        """Return the standardized factor, (batch, class or 1, effect, effect)."""
        entries = concatenate_params(params["effects_diagonal"], params["effects_lower"])
        if self.proportional:
            entries = entries * params["log_sd_ratio"].exp()
        return (entries @ self.scatter_matrix.to(entries)).unflatten(-1, (self.size, self.size))

    def to_natural(self, params: Params, unit_scale: Tensor) -> Params:
        covariance_factor = self.transform @ self.compute_factor(params) * unit_scale[..., None]
        covariance_factor = covariance_factor[:, :1] if self.proportional else covariance_factor
        covariance = covariance_factor @ covariance_factor.mT
        sd = (covariance.diagonal(dim1=-2, dim2=-1) + 1e-200).sqrt()
        correlation = covariance[..., self.rows, self.columns] / (sd[..., self.rows] * sd[..., self.columns])
        ratio = (params["log_sd_ratio"] - params["log_sd_ratio"][:, :1]).exp()
        return {"sd": sd, "correlation": correlation, "sd_ratio": ratio}

    def to_user_scale(self, params: Params, unit_scale: Tensor) -> Params:
        """Return the Cholesky factor of the covariance, which is affine in the sites only for unrotated columns."""
        scale_tril = self.transform @ self.compute_factor(params) * unit_scale[..., None]
        scale_tril = scale_tril[:, :1] if self.proportional else scale_tril
        if self.transform.triu(1).any():
            scale_tril = cholesky_or_nan(scale_tril @ scale_tril.mT)
        return {
            "log_sd_ratio": subtract_first_class(params["log_sd_ratio"]),
            "effects_diagonal": scale_tril.diagonal(dim1=-2, dim2=-1),
            "effects_lower": scale_tril[..., self.rows, self.columns],
        }

    def from_natural(self, natural: Params, unit_scale: Tensor) -> Params:
        sd, log_ratio = natural["sd"] / unit_scale, natural["sd_ratio"].log()
        if self.proportional:
            sd = sd * log_ratio.mean(1, keepdim=True).exp()
        params = {"effects_lower": natural["correlation"], "log_sd_ratio": log_ratio - log_ratio.mean(1, keepdim=True)}
        if not len(self.rows):
            return params | {"effects_diagonal": sd / self.transform.diagonal()}
        lower_triangle = (natural["correlation"] @ self.scatter_matrix[self.size :]).unflatten(
            -1, (self.size, self.size)
        )
        identity = torch.eye(self.size, dtype=sd.dtype, device=sd.device)
        loading = torch.linalg.inv(self.transform) * sd[..., None, :]
        covariance = loading @ (lower_triangle + lower_triangle.mT + identity) @ loading.mT
        scale_tril = cholesky_or_nan(covariance + 1e-13 * identity)
        return params | {
            "effects_diagonal": scale_tril.diagonal(dim1=-2, dim2=-1),
            "effects_lower": scale_tril[..., self.rows, self.columns],
        }

    def canonicalize(self, params: Params) -> Params:
        """Negate the off-diagonal entries of each column whose diagonal is negative."""
        signs = torch.where(params["effects_diagonal"] < 0, -1, 1)
        return params | {"effects_lower": params["effects_lower"] * signs[..., self.columns]}

    def flag_unidentified(self, rows: MarkerRows) -> list[Flag]:
        """Flag the variance parameters that the visit design does not identify."""
        entries = find_unidentified_variances(rows.random, rows.subject, diagonal=not len(self.rows))
        if not entries:
            return []
        names = [self._format_entry_name(*entry) if entry else "residual_sd" for entry in entries]
        message = (
            f"The visits do not identify {', '.join(names)} of {self.marker!r}: with at most "
            f"{format_count(int(rows.subject.bincount().max()), 'measurement')} per subject at these times, "
            "other values fit equally well, so these estimates are arbitrary. Use fewer random effects, such as "
            f"random='~ {int(self.size > 1)}'."
        )
        return [Flag("unidentified variances", message)]

    def _format_entry_name(self, row: int, column: int) -> str:
        return f"sd({self.terms[row]})" if row == column else f"cor({self.terms[column]}, {self.terms[row]})"

    def collect_flags(self, params: Params) -> list[Flag]:
        diagonal = self.compute_factor(params)[0].diagonal(dim1=-2, dim2=-1).abs()
        flags = []
        for row, term in (
            (diagonal < ZERO_SD_THRESHOLD * params["log_residual_sd"].exp().min().clamp(max=1)).nonzero().tolist()
        ):
            class_suffix = f" in class {row + 1}" if len(diagonal) > 1 else ""
            condition_suffix = " once the earlier random effects are known (a correlation at its limit)" * (
                len(self.rows) * term > 0
            )
            message = (
                f"The variance behind sd({self.terms[term]}) of {self.marker!r}{class_suffix} is zero"
                f"{condition_suffix}. The fit is valid, but a simpler random formula fits as well."
            )
            flags.append(Flag("variance at zero", message))
        return flags
