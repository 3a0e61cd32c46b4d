"""Delayed entry with a profile: each class's survival to entry, averaged over its distribution of covariates."""

from dataclasses import replace

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.errors import DataError
from pyrojlcm.events.baselines import MAX_LOG_HAZARD
from pyrojlcm.events.follow_up import FollowUp
from pyrojlcm.events.parameters import get_events
from pyrojlcm.events.submodel import Survival, censor_at_entry
from pyrojlcm.marginalization.entry_design import ProfileHazardDesign
from pyrojlcm.profiles.submodel import Profile
from pyrojlcm.submodel.base import LatentDraws, Prepared, gather_class
from pyrojlcm.submodel.numerics import cholesky_or_nan, get_normal_quadrature
from pyrojlcm.submodel.params import ModelParams, select_batch

NODE_COUNTS = (1, 20, 14, 9, 6)  # Gauss-Hermite nodes per dimension, by number of dimensions
MAX_POINTS = 2000  # cells times nodes
CANDIDATE_COUNT = 64  # of importance resampling, whose bias is of order 1 / CANDIDATE_COUNT
JITTER = 1e-6  # variance that keeps a Cholesky factor differentiable where the log hazard ratios are 0


class EntryExpectation:
    """E_g[S_g(entry | covariates)], over the profile covariates that are in the hazard.

    Discrete covariates are summed over. Continuous ones are integrated over the causes' linear predictors, or over the
    covariates themselves if they are fewer.

    Attributes
    ----------
    point_count
        Cells times nodes; 1 if no profile covariate is in the hazard.
    """

    def __init__(self, encoder: Encoder, profile: Profile, survival: Survival) -> None:
        self.profile, self.survival = profile, survival
        self.design = ProfileHazardDesign(encoder, profile.normal)
        self.dimension = min(len(self.design.continuous), len(survival.causes))
        self.node_count = NODE_COUNTS[min(self.dimension, len(NODE_COUNTS) - 1)]
        self.point_count = self.design.cell_count * self.node_count**self.dimension

    def prepare(self, cohort: Cohort) -> Prepared:
        """Return the hazard's standardized covariates at the offsets and, after a column of zeros, at the slopes."""
        if self.point_count > MAX_POINTS:
            raise DataError(
                f"With delayed entry, the survival to entry is averaged over the profile covariates of the survival "
                f"formula. That needs {self.point_count} points ({self.design.cell_count} combinations of levels), "
                f"and the limit is {MAX_POINTS}. Keep fewer covariates in both profile and survival."
            )
        offsets, slopes = self.design.linearize(cohort)
        rows = {"offset": offsets.flatten(0, 1), "slope": torch.cat([0 * offsets[0, :1], slopes.flatten(0, 2)])}
        prepared = {
            f"{kind}/{name}": covariates
            for kind, design in rows.items()
            for name, covariates in self.survival.design.prepare_covariates(design).items()
        }
        nodes, weights = get_normal_quadrature(self.node_count)
        indices = torch.cartesian_prod(*[torch.arange(self.node_count)] * max(self.dimension, 1))
        indices = indices.reshape(len(indices), -1)[:, : self.dimension]
        return prepared | {
            "offsets": offsets,
            "slopes": slopes,
            "cells": self.design.enumerate_cells(),
            "nodes": nodes[indices].T,  # (dimension, node)
            "log_weights": weights.log()[indices].sum(1),
        }

    def compute_log_survival(self, params: ModelParams, prepared: Prepared, follow_up: FollowUp) -> Tensor:
        """Return log E_g[S_g(entry)], (batch, class, subject), by summing over (batch, class, cell, subject, node)."""
        assert follow_up.exit_bases is not None
        survival_params = params[self.survival.name]
        log_weights, log_ratios = self._compute_nodes(params, prepared)
        for cause, baseline in enumerate(self.survival.baselines):
            coefficients = baseline.compute_coefficients(survival_params)
            entry_cumulative_hazard = baseline.compute_cumulative_hazard(
                coefficients, follow_up.exit_bases[cause], None
            )[:, :, None]
            log_relative_hazard = self._compute_predictor(params, prepared, "offset", cause)
            entry_cumulative_hazard = (
                entry_cumulative_hazard
                * log_relative_hazard.unflatten(2, prepared["offsets"].shape[:2]).clamp(max=MAX_LOG_HAZARD / 2).exp()
            )
            log_weights = (
                log_weights
                - entry_cumulative_hazard[..., None] * log_ratios[..., cause, :].clamp(max=MAX_LOG_HAZARD / 2).exp()
            )
        return log_weights.logsumexp((2, 4))

    def sample_entrants(
        self, params: ModelParams, cohort: Cohort, classes: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """Draw profiles (batch, subject, covariate) given ``classes`` (batch, subject) and survival to entry."""
        offsets, slopes = self.design.linearize(cohort)
        entry, entry_cohort, selected = get_events(cohort).entry, censor_at_entry(cohort), []
        for index in range(len(classes)):
            element_params = select_batch(params, slice(index, index + 1))
            best_key, best = entry.new_full((len(cohort),), -torch.inf), self.profile.get_observed(cohort)
            for _ in range(CANDIDATE_COUNT):
                candidate = self.profile.sample(
                    element_params, cohort, LatentDraws(classes[index, None], {}), generator
                )[0]
                design = self.design.evaluate(cohort, offsets, slopes, candidate)
                follow_up = self.survival.prepare(replace(entry_cohort, hazard=design))
                log_survival = self.survival.compute_log_density(element_params[self.survival.name], follow_up)
                # The Gumbel-max trick selects each candidate in proportion to its survival.
                noise = torch.empty_like(entry).exponential_(generator=generator).log()
                key = gather_class(log_survival, classes[index, None])[0] - noise
                best, best_key = torch.where((key > best_key)[:, None], candidate, best), key.maximum(best_key)
            selected.append(best)
        return torch.stack(selected)

    def _compute_predictor(self, params: ModelParams, prepared: Prepared, kind: str, cause: int) -> Tensor:
        """Return the log relative hazard (batch, class or 1, unit) at the prepared offsets or slopes."""
        covariates = {effect.name: prepared[f"{kind}/{effect.name}"] for effect in self.survival.effects}
        log_relative_hazard = self.survival.compute_log_relative_hazard(params[self.survival.name], covariates, cause)
        zeros = torch.zeros_like(next(iter(covariates.values()))[None, :1])
        return zeros if log_relative_hazard is None else log_relative_hazard + zeros

    def _compute_nodes(self, params: ModelParams, prepared: Prepared) -> tuple[Tensor, Tensor]:
        """Return log weights (batch, class, cell, subject or 1, node) and log hazard ratios (..., cause, node)."""
        profile_params, nodes = params[self.profile.name], prepared["nodes"]
        if not self.dimension:
            log_weights = self.profile.compute_cell_log_probs(profile_params, prepared["cells"])[..., None, None]
            return log_weights, nodes.new_zeros(len(self.survival.causes), 1)
        by_cause = [self._compute_predictor(params, prepared, "slope", k) for k in range(len(self.survival.causes))]
        predictors = torch.stack(torch.broadcast_tensors(*by_cause), -1)
        slopes = (predictors[:, :, 1:] - predictors[:, :, :1]).unflatten(2, prepared["slopes"].shape[:3]).movedim(2, -1)
        mean, covariance, loading = self.profile.compute_standardized_moments(profile_params, self.design.continuous)
        mean, covariance, loading = (moment[:, :, None, None] for moment in (mean, covariance, loading))
        if len(self.design.continuous) > self.dimension:
            jitter = JITTER * torch.eye(self.dimension, dtype=nodes.dtype, device=nodes.device)
            mean, covariance, loading = slopes @ mean, slopes @ covariance @ slopes.mT + jitter, slopes @ loading
            slopes = torch.eye(self.dimension, dtype=nodes.dtype, device=nodes.device)
        scale_tril = cholesky_or_nan(covariance)
        effect = None
        if self.profile.shared and set(self.design.discrete) & set(self.profile.binary_columns):
            correlation = torch.linalg.solve_triangular(scale_tril, loading, upper=False)
            effect = (correlation * nodes).sum(-2), (1 - correlation.square().sum(-2)).clamp(min=JITTER).sqrt()
        log_cells = self.profile.compute_cell_log_probs(profile_params, prepared["cells"], effect)
        log_weights = (log_cells if effect else log_cells[..., None, None]) + prepared["log_weights"]
        return log_weights, slopes @ (mean + scale_tril @ nodes)
