"""A longitudinal marker: a linear mixed model in each class, with an optional spline link."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrojlcm.common.messages import format_values
from pyrojlcm.data.cohort import Cohort, MarkerRows
from pyrojlcm.data.terms import MarkerTerms
from pyrojlcm.errors import DataError
from pyrojlcm.markers.link import SplineLink
from pyrojlcm.random_effects.covariance import EffectsCovariance
from pyrojlcm.random_effects.marginal import (
    compute_gaussian_factor,
    compute_marginal_log_density,
    reduce_rows,
    sum_by_subject,
)
from pyrojlcm.submodel.base import (
    Block,
    Flag,
    LatentDraws,
    Outcome,
    Params,
    Prepared,
    Scaling,
    Site,
    concatenate_params,
    gather_class,
    subtract_first_class,
)
from pyrojlcm.submodel.factors import EffectsTransforms, Factor, GaussianFactor
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.splines import select_knots
from pyrojlcm.submodel.standardization import compute_orthonormal_transform, restore_matrix
from pyrojlcm.submodel.tensor_ops import gather_last_dim, pad_constant
from pyrojlcm.submodel.time_points import Occasions

COLLAPSED_SD_RATIO = 1e-3  # a residual SD, as a fraction of the one-class value, that only tied values produce
MIN_WITHIN_SD = 1e-5  # as a fraction of the marker's SD; rounding error at six digits is smaller
# Names of other sites and plates, which a marker's column must not shadow.
RESERVED_NAMES = {"membership", "survival", "profile", "association", "persistence", "class", "subject", "start"}


@dataclass(frozen=True)
class MarkerParameters:
    """A marker's parameters in the user's units (on the latent scale when there is a link)."""

    coefficients: Tensor  # (batch, class or 1, fixed term)
    effects_transform: Tensor  # (batch, 1, random term, random term), from the standardized random effects
    residual_sd: Tensor  # (batch, class or 1, 1)
    link_weights: Tensor  # (batch, 1, weight); a single 1 without a link


class Marker(Outcome):
    """One Gaussian marker.

    Internally the response is the standardized least-squares residual. The design is orthonormalized with the
    class-specific columns first, so that common columns are combined only with columns that can absorb them.
    """

    kind = "longitudinal"

    @staticmethod
    def learn(
        rows: MarkerRows, terms: MarkerTerms, rotate_effects: bool, link_knots: int | Sequence[float] | None
    ) -> Scaling:
        order = torch.eye(len(terms.fixed), dtype=torch.float64)[:, _order_specific_first(terms)]
        transform = order @ compute_orthonormal_transform(rows.fixed @ order)
        response, knots = rows.value[None], None
        if link_knots is not None:
            if "Intercept" not in terms.fixed:
                raise DataError(f"link='splines' needs an intercept in the formula of {terms.name!r}.")
            knots = select_knots("link_knots", link_knots, rows.value, rows.value.min().item(), rows.value.max().item())
            link = SplineLink(knots)
            response = link.evaluate_basis(rows.value) * link.linear_weights[:, None]
        design = rows.fixed @ transform
        projection = response @ design / len(design)
        residual = response.sum(0) - design @ projection.sum(0)
        sd = residual.square().mean().sqrt().item()
        if not sd > 1e-12 * response.sum(0).abs().max().item():
            raise DataError(f"The marker {terms.name!r} has no variation left once its formula is fitted.")
        random_transform = EffectsCovariance.learn(rows.random, rotate_effects)
        size = len(terms.random)
        within_sd = _estimate_within_sd(
            rows.random @ restore_matrix(random_transform, size, size), design, residual / sd, rows.subject
        )
        if within_sd < MIN_WITHIN_SD:
            raise DataError(
                f"The marker {terms.name!r} has no measurement noise: each subject's values lie exactly on a curve in "
                f"the random effects {format_values(terms.random)}, so the residual SD would be 0. Give the measured "
                "values, not fitted, interpolated or repeated baseline values, or use fewer random effects."
            )
        least_squares = (projection @ transform.T).tolist()
        return {
            "fixed": transform.tolist(),
            "least_squares": least_squares,
            "sd": sd,
            "within": within_sd,
            "random": random_transform,
            "knots": knots,
        }

    def __init__(
        self, index: int, terms: MarkerTerms, covariance: str, diagonal: bool, residual: str, scaling: Scaling
    ) -> None:
        self.index, self.terms = index, terms
        self.name = get_site_prefix(terms)
        self.link = SplineLink(scaling["knots"]) if scaling["knots"] else None
        self.linear_weights = self.link.linear_weights if self.link else torch.ones(1, dtype=torch.float64)
        size, specific_count = len(terms.fixed), sum(terms.by_class)
        self.transform = restore_matrix(scaling["fixed"], size, size)
        self.least_squares = restore_matrix(scaling["least_squares"], len(self.linear_weights), size)
        self.sd, self.log_within = scaling["sd"], math.log(scaling["within"])
        self.covariance = EffectsCovariance(terms.name, terms.random, covariance, diagonal, scaling)
        self.order = _order_specific_first(terms)
        names = tuple(terms.fixed[column] for column in self.order)
        by_class = residual == "specific"
        # A link sets the latent scale, so the residual SD is then 1 in class 1.
        residual_site = (
            Site(
                "log_residual_sd", 1, "contrast" if by_class else "common", role="parameter" if by_class else "constant"
            )
            if self.link
            else Site("log_residual_sd", 1, "each" if by_class else "common", self.log_within, 1.5)
        )
        link_weight_count = len(self.linear_weights) if self.link else 0
        self.sites = (
            Site("class_coefficients", specific_count, "each", prior_sd=5.0, terms=names[:specific_count]),
            Site("coefficients", size - specific_count, "common", prior_sd=5.0, terms=names[specific_count:]),
            *self.covariance.sites,
            residual_site,
            Site("link_roots", link_weight_count, "common", prior_sd=3.0, start=1.0, unsigned=True),
        )
        residual_terms = ("residual_sd",) if by_class or not self.link else ()
        self.blocks = (
            Block("class_coefficients", names[:specific_count], True, marker=terms.name),
            Block("coefficients", names[specific_count:], False, marker=terms.name),
            *self.covariance.blocks,
            Block("residual_sd", residual_terms, by_class, "log", relative=bool(self.link), marker=terms.name),
            Block("link", tuple(f"link[{k + 1}]" for k in range(link_weight_count)), False, "root", marker=terms.name),
        )

    def prepare(self, cohort: Cohort, occasions: Occasions | None = None) -> Prepared:
        """Reduce the rows to statistics by subject or, if the class can change, place each row at its occasion."""
        rows = cohort.markers[self.index]
        response = (
            self.link.evaluate_basis(rows.value) * self.linear_weights[:, None] if self.link else rows.value[None]
        )
        response = (response - self.least_squares @ rows.fixed.T) / self.sd
        columns = torch.cat([-self.transform.T @ rows.fixed.T, response])
        random, row_occasion = self.covariance.transform.T @ rows.random.T, _get_row_occasions(rows, occasions)
        if occasions is None:
            prepared = reduce_rows(random, columns, rows.subject, len(cohort))
        else:
            by_row = {"random": random, "columns": columns, "visits": torch.ones_like(rows.value)}
            prepared = {name: sum_by_subject(value, row_occasion, len(occasions)) for name, value in by_row.items()}
            prepared |= {"constant": -0.5 * math.log(2 * math.pi) * prepared["visits"], "subject": occasions.subject}
        prepared["constant"] = prepared["constant"] - math.log(self.sd) * prepared["visits"]
        if self.link:
            distinct, value_index = rows.value.unique(return_inverse=True)
            slopes = self.link.evaluate_derivative_basis(distinct) * self.linear_weights[:, None]
            prepared |= {"slopes": slopes, "value_index": value_index, "row_occasion": row_occasion}
        return prepared

    def compute_log_density(self, params: Params, prepared: Prepared) -> Tensor:
        scale_tril = self.covariance.compute_factor(params)
        log_density = compute_marginal_log_density(
            self._build_column_weights(params),
            (scale_tril @ scale_tril.mT).flatten(2),
            self._compute_log_sd(params),
            prepared,
        )
        return self._add_log_jacobian(log_density, params, prepared)

    def compute_factors(
        self, params: ModelParams, prepared: Prepared, effects: EffectsTransforms
    ) -> tuple[Tensor, list[Factor]]:
        marker_params = params[self.name]
        log_sd = self._compute_log_sd(marker_params)
        residual = self._build_column_weights(marker_params) @ prepared["columns"]
        random_terms = gather_last_dim(effects[self.name], prepared["subject"]) * prepared["random"][:, None]
        residual = pad_constant(residual, random_terms.shape[3]) - random_terms.sum(2)
        constant = self._add_log_jacobian(prepared["constant"] - log_sd * prepared["visits"], marker_params, prepared)
        return constant, [Factor("occasion", residual * (-log_sd[..., None]).exp(), _add_normal_log_prob)]

    def compute_gaussian_factor(
        self, params: Params, prepared: Prepared, class_weights: Tensor | None, subject_count: int
    ) -> GaussianFactor:
        """Return the density as a function of the random effects.

        It is by class or, for rows prepared by occasion, averaged over ``class_weights`` (batch or 1, class, occasion).
        """
        weights, log_sd = self._build_column_weights(params), self._compute_log_sd(params)
        if class_weights is None:
            return compute_gaussian_factor(weights, log_sd, prepared)
        precision, random = class_weights * (-2 * log_sd).exp(), prepared["random"]
        gram = precision.sum(1)[:, None, None, None] * (random[:, None] * random)
        score = (precision * (weights @ prepared["columns"])).sum(1)[:, None, None] * random
        return GaussianFactor(*(sum_by_subject(rows, prepared["subject"], subject_count) for rows in (gram, score)))

    def _add_log_jacobian(self, log_density: Tensor, params: Params, prepared: Prepared) -> Tensor:
        """Add the standardized link's log slope at each row to its occasion's log density."""
        if not self.link:
            return log_density
        log_slopes = (self._compute_link_weights(params) @ prepared["slopes"] + 1e-30).log()
        return log_density + sum_by_subject(
            log_slopes.index_select(-1, prepared["value_index"]), prepared["row_occasion"], len(prepared["visits"])
        )

    def compute_natural_params(self, params: Params) -> MarkerParameters:
        """Return the parameters in the user's units."""
        unit_scale, link_weights = self._compute_unit_scale(params), self._compute_link_weights(params)
        standardized = concatenate_params(params["class_coefficients"], params["coefficients"])
        return MarkerParameters(
            (standardized @ self.transform.T + link_weights @ self.least_squares / self.sd) * unit_scale,
            self.covariance.transform * unit_scale[..., None],
            self._compute_log_sd(params).exp() * unit_scale,
            link_weights * self.linear_weights * unit_scale / self.sd,
        )

    def compute_effects_factor(self, params: Params) -> Tensor:
        """Return F (batch, class or 1, effect, effect), where F F' is the effects' covariance in the user's units."""
        return self.compute_natural_params(params).effects_transform @ self.covariance.compute_factor(params)

    def to_latent(self, params: Params, marker: Tensor) -> Tensor:
        """Map marker values (row,) to the latent scale of ``MarkerParameters``, (batch, 1, row)."""
        return self.compute_natural_params(params).link_weights @ (
            self.link.evaluate_basis(marker) if self.link else marker[None]
        )

    def to_marker(self, params: Params, latent: Tensor) -> Tensor:
        """Map latent values (batch, ...) to the marker's observed scale."""
        return self.link.invert(self.compute_natural_params(params).link_weights, latent) if self.link else latent

    def get_observed(self, cohort: Cohort) -> Tensor:
        return cohort.markers[self.index].value

    def with_observed(self, cohort: Cohort, observed: Tensor) -> Cohort:
        markers = list(cohort.markers)
        markers[self.index] = replace(markers[self.index], value=observed)
        return replace(cohort, markers=tuple(markers))

    def prepare_sampling(self, cohort: Cohort, occasions: Occasions | None = None) -> tuple[MarkerRows, Tensor]:
        return cohort.markers[self.index], _get_row_occasions(cohort.markers[self.index], occasions)

    def sample(
        self,
        params: ModelParams,
        design: tuple[MarkerRows, Tensor],
        latent: LatentDraws,
        generator: torch.Generator | None,
    ) -> Tensor:
        """Draw values (batch, row) at the cohort's visits."""
        (rows, row_occasion), parameters = design, self.compute_natural_params(params[self.name])
        noise = torch.randn(len(latent.classes), 1, len(rows.value), dtype=torch.float64, generator=generator)
        by_class = parameters.coefficients @ rows.fixed.T + parameters.residual_sd * noise
        effects = parameters.effects_transform[:, 0] @ latent.effects[self.name]
        random_predictor = (gather_last_dim(effects, rows.subject) * rows.random.T).sum(1)
        classes = gather_last_dim(latent.classes, row_occasion)
        return self.to_marker(params[self.name], gather_class(by_class, classes) + random_predictor)

    def to_natural(self, params: Params) -> Params:
        parameters, specific_count = self.compute_natural_params(params), sum(self.terms.by_class)
        coefficients = parameters.coefficients[..., self.order]
        natural = self.covariance.to_natural(params, self._compute_unit_scale(params)) | {
            "class_coefficients": coefficients[..., :specific_count],
            "coefficients": coefficients[:, :1, specific_count:],
            "residual_sd": parameters.residual_sd,
            "link": parameters.link_weights,
        }
        return {block.name: natural[block.name][..., : len(block.terms)] for block in self.blocks}

    def to_user_scale(self, params: Params) -> Params:
        natural = self.to_natural(params)
        unit_scale = self._compute_unit_scale(params)
        log_sd = params["log_residual_sd"]
        return {
            "log_residual_sd": subtract_first_class(log_sd) if self.link else log_sd + math.log(self.sd),
            "link_roots": params["link_roots"] * (self.linear_weights * unit_scale / self.sd).sqrt(),
            **self.covariance.to_user_scale(params, unit_scale),
            "coefficients": natural["coefficients"],
            "class_coefficients": natural["class_coefficients"],
        }

    def from_natural(self, natural: Params) -> Params:
        log_sd, specific_count = natural["residual_sd"].log(), sum(self.terms.by_class)
        if self.link:
            log_sd = log_sd if log_sd.shape[-1] else log_sd.new_zeros(len(log_sd), 1, 1)
            mean_log_sd = log_sd.mean(1, keepdim=True)
            unit_scale, log_sd = (mean_log_sd - self.log_within).exp(), log_sd - mean_log_sd
            roots = (natural["link"] * self.sd / (unit_scale * self.linear_weights)).sqrt()
        else:
            unit_scale, log_sd, roots = log_sd.new_full((1, 1, 1), self.sd), log_sd - math.log(self.sd), natural["link"]
        coefficients = concatenate_params(natural["class_coefficients"], natural["coefficients"]) / unit_scale
        offset = self._compute_link_weights({"link_roots": roots}) @ self.least_squares[:, self.order] / self.sd
        standardized = (coefficients - offset) @ torch.linalg.inv(self.transform[self.order]).T
        return self.covariance.from_natural(natural, unit_scale) | {
            "class_coefficients": standardized[..., :specific_count],
            "coefficients": standardized[:, :1, specific_count:],
            "log_residual_sd": log_sd,
            "link_roots": roots,
        }

    def canonicalize(self, params: Params) -> Params:
        return super().canonicalize(self.covariance.canonicalize(params))

    def detect_collapse(self, params: Params, cohort: Cohort, posterior: Tensor) -> Tensor:
        # A link with a diverging slope at one value is the same singularity as a residual SD that tends to 0 there.
        max_link_weight = self._compute_link_weights(params).amax((1, 2))
        return (
            self._compute_log_sd(params).amin((1, 2)) - self.log_within
        ).exp() < COLLAPSED_SD_RATIO * max_link_weight

    def collect_flags(self, params: Params, cohort: Cohort, posterior: Tensor) -> list[Flag]:
        return self.covariance.flag_unidentified(cohort.markers[self.index]) or self.covariance.collect_flags(params)

    def explain_collapse(self, cohort: Cohort) -> str:
        is_specific = any(site.name == "log_residual_sd" and site.classes != "common" for site in self.sites)
        if not (is_specific or self.link):
            return ""
        counts = cohort.markers[self.index].value.unique(return_counts=True)[1]
        hints = ["residual='common'"] * is_specific + ["link=None"] * bool(self.link)
        return (
            f"{counts.max() / counts.sum():.0%} of the values of {self.terms.name!r} equal its commonest one, and a "
            f"residual SD can shrink onto tied values: set {' or '.join(hints)}."
        )

    def _build_column_weights(self, params: Params) -> Tensor:
        return concatenate_params(
            params["class_coefficients"], params["coefficients"], self._compute_link_weights(params)
        )

    def _compute_link_weights(self, params: Params) -> Tensor:
        roots = params["link_roots"]
        return roots.square() if self.link else roots.new_ones(len(roots), 1, 1)

    def _compute_log_sd(self, params: Params) -> Tensor:
        return params["log_residual_sd"] + self.log_within if self.link else params["log_residual_sd"]

    def _compute_unit_scale(self, params: Params) -> Tensor:
        """Return the user's units per standardized unit, (batch, 1, 1)."""
        first_class_log_sd = self._compute_log_sd(params)[:, :1]
        return (-first_class_log_sd).exp() if self.link else torch.full_like(first_class_log_sd, self.sd)


def get_site_prefix(terms: MarkerTerms) -> str:
    return f"marker {terms.name}" if terms.name in RESERVED_NAMES else terms.name


def _get_row_occasions(rows: MarkerRows, occasions: Occasions | None) -> Tensor:
    return rows.subject if occasions is None else occasions.visit_occasion[rows.visit]


def _add_normal_log_prob(log_density: Tensor, residual: Tensor, occasion: Tensor | None) -> Tensor:
    return torch.addcmul(log_density, residual, residual, value=-0.5)


def _order_specific_first(terms: MarkerTerms) -> list[int]:
    return sorted(range(len(terms.fixed)), key=lambda column: not terms.by_class[column])


def _estimate_within_sd(
    random: Tensor, design: Tensor, residual: Tensor, subject: Tensor, max_row_count: int = 20_000
) -> float:
    """Estimate the residual SD approximately, from the residuals of per-subject least-squares fits."""
    subject = subject[:max_row_count]
    columns = torch.cat([design[:max_row_count].T, residual[None, :max_row_count]])
    prepared = reduce_rows(random[:max_row_count].T, columns, subject, int(subject[-1]) + 1)
    degrees_of_freedom = (prepared["visits"] - random.shape[1]).clamp(min=0).sum().item()
    size = prepared["remainder_selector"].shape[1]
    if degrees_of_freedom < 10 + size:
        return 0.7
    if not prepared["remainder_selector"][-1].any():
        return 0.0
    gram = -2 * prepared["remainder"][:-1].sum(1).reshape(size, size)
    residual_sum_of_squares = (
        gram[-1, -1] - gram[-1, :-1] @ torch.linalg.pinv(gram[:-1, :-1], hermitian=True) @ gram[-1, :-1]
    )
    return max(residual_sum_of_squares.item() / degrees_of_freedom, 1e-16) ** 0.5
