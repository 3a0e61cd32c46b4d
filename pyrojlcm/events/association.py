"""Hazards that depend on the marker's current value, or on its random effects."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyrojlcm.data.cohort import MarkerRows
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.events.baseline_hazard import BaselineHazard
from pyrojlcm.events.follow_up import FollowUp, HazardPoints
from pyrojlcm.events.parameters import Effect
from pyrojlcm.events.submodel import Survival, clamp_log_increments
from pyrojlcm.markers.submodel import Marker
from pyrojlcm.submodel.base import Block, Scaling, Site, to_float64
from pyrojlcm.submodel.factors import EffectsTransforms, Factor
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.standardization import Standardizer
from pyrojlcm.submodel.tensor_ops import add_by_occasion, gather_last_dim, left_multiply, pad_constant, sum_tensors


class AssociatedSurvival(Survival):
    """Adds alpha_k (x(t)'beta_k + z(t)'U), or sum_r delta_kr z_r(t) U_r, to each cause's log hazard.

    The current value is centered like any other covariate and the baseline absorbs the shift, so the association is
    implemented in this submodel. The inherited methods describe a subject whose association term is zero.
    """

    needs_quadrature = True

    @staticmethod
    def learn_association(rows: MarkerRows) -> Scaling:
        return {"mean": rows.value.mean().item(), "sd": rows.value.std(correction=0).item()}

    def __init__(
        self,
        encoder: Encoder,
        hazard: Sequence[BaselineHazard],
        class_hazards: Sequence[str],
        scaling: Scaling,
        clock: Scaling,
        marker: Marker,
        form: str,
    ) -> None:
        super().__init__(encoder, hazard, class_hazards, scaling, clock)
        terms, self.marker = encoder.terms, marker
        self.on_value, self.marker_sd = form == "value", scaling["association"]["sd"]
        names = ("association",) if self.on_value else tuple(f"association({z})" for z in terms.markers[0].random)
        self.associations = [f"{cause}." * (len(terms.causes) > 1) + "association" for cause in terms.causes]
        # A baseline common to the classes cannot absorb the centering of a class-specific effect.
        self.centers = [
            scaling["association"]["mean"] * (self.on_value and structure != "common") for structure in class_hazards
        ]
        # For conversion between the two scales, the association is equivalent to an additional covariate.
        transform = torch.eye(len(names), dtype=torch.float64) / self.marker_sd
        for cause, name in enumerate(self.associations):
            self.sites += (Site(name, len(names), "each", prior_sd=4.0, terms=names),)
            self.blocks += (Block(name, names, True, cause=self._get_cause_label([cause]), ratio="hazard ratio"),)
            center = to_float64([self.centers[cause]] * len(names))
            self.scaled_effects.append(
                (Effect(name, (), (cause,), True), Standardizer(center, transform, bool(center.any())))
            )

    def _compute_associations(
        self, params: ModelParams, points: HazardPoints, effects: EffectsTransforms
    ) -> list[Tensor]:
        """Return each cause's association term as coefficients (batch, class, 1 + effect, point) of a node."""
        assert points.marker_design is not None
        fixed_design, random_design = points.marker_design
        marker_params = self.marker.compute_natural_params(params[self.marker.name])
        transform = left_multiply(marker_params.effects_transform, effects[self.marker.name])
        transform = transform if points.subject is None else gather_last_dim(transform, points.subject)
        random_terms = transform * random_design[:, None]  # z_r(t) U_r: (batch, class or 1, effect, 1 + effect, point)
        coefficients = [params[self.name][name] / self.marker_sd for name in self.associations]
        if not self.on_value:
            return [left_multiply(row[:, :, None], random_terms)[:, :, 0] for row in coefficients]
        fixed_predictor, random_predictor = marker_params.coefficients @ fixed_design, random_terms.sum(2)
        return [
            coefficient[..., None] * (random_predictor + pad_constant(fixed_predictor - center, transform.shape[3]))
            for coefficient, center in zip(coefficients, self.centers, strict=True)
        ]

    def add_associations(
        self, params: ModelParams, log_hazards: list[Tensor], points: HazardPoints, effects: EffectsTransforms
    ) -> list[Tensor]:
        pairs = zip(self._compute_associations(params, points, effects), log_hazards, strict=True)
        return [association + pad_constant(log_hazard, association.shape[2]) for association, log_hazard in pairs]

    def compute_factors(
        self, params: ModelParams, prepared: FollowUp, effects: EffectsTransforms
    ) -> tuple[Tensor, list[Factor]]:
        factors = []
        if prepared.quadrature is not None:
            for log_increments in self.compute_log_increments_by_cause(params, prepared.quadrature, effects):
                factors.append(Factor("point", clamp_log_increments(log_increments), _add_log_survival))
        if prepared.event_indicator is not None:
            pairs = zip(
                self._compute_associations(params, prepared.exit, effects), prepared.event_indicator, strict=True
            )
            association = sum_tensors([association * indicator for association, indicator in pairs])
            factors.append(
                Factor("occasion" if prepared.exit_occasion is None else "exit", association, add_by_occasion)
            )
        return self.compute_log_density(params[self.name], replace(prepared, quadrature=None)), factors

    def get_factor_occasions(self, prepared: FollowUp) -> dict[str, Tensor]:
        occasions = {"point": prepared.point_occasion, "exit": prepared.exit_occasion}
        return {rows: occasion for rows, occasion in occasions.items() if occasion is not None}


def _add_log_survival(log_density: Tensor, log_increments: Tensor, occasion: Tensor | None) -> Tensor:
    return add_by_occasion(log_density, log_increments.exp().neg(), occasion)
