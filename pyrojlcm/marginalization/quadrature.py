"""Adaptive quadrature over each subject's random effects, with error estimation."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pyrojlcm.marginalization.closed_form import EffectsPosterior, Integrator
from pyrojlcm.marginalization.integrand import Integrand, compute_node_moments
from pyrojlcm.marginalization.partition import IntegrandIndices, QuadraturePartition
from pyrojlcm.marginalization.quadrature_rules import NODE_COUNTS_BY_LEVEL
from pyrojlcm.marginalization.shard import Nodes, Shard
from pyrojlcm.random_effects.posterior import AffineTransform, GaussianPosterior
from pyrojlcm.submodel.params import ModelParams, get_batch_size, take_first_element
from pyrojlcm.submodel.tensor_ops import gather_last_dim, left_multiply, sum_tensors

MOMENT_MATCHING_LEVELS = (1, 2, 3)  # the levels at which posterior moments are estimated, until they converge
MOMENT_MATCHING_TOLERANCE = 0.25
PROPOSAL_COUNT = 24  # per draw of the random effects
WORKING_ELEMENT_FRACTION = 1 / 16  # nodes are evaluated in chunks, so a batch may be larger than their count suggests


class QuadratureIntegrator(Integrator):
    """Absorbs the Gaussian markers in closed form, and integrates the other outcomes over the resulting posterior.

    That posterior is Gaussian, so the quadrature only has to resolve the remaining factors, which are smooth.
    """

    tolerance = 1e-4  # of one subject's log integral

    def list_integrated_outcomes(self, shard: Shard) -> list[str]:
        """Return the names of the outcomes that are evaluated at the nodes."""
        return [name for name in shard.outcomes if self.outcomes[name].needs_quadrature]

    def initialize_nodes(self, shard: Shard) -> Nodes | None:
        names, subject_count = self.list_integrated_outcomes(shard), shard.subject_count
        if not names and shard.chain is None:
            return None
        row_occasions: dict[str, Tensor] = {}
        for name in names:
            row_occasions |= self.outcomes[name].get_factor_occasions(shard.outcomes[name])
        occasion_subject = shard.chain.occasions.subject if shard.chain else torch.arange(subject_count)
        indices = IntegrandIndices(subject_count, occasion_subject, row_occasions)
        effect_count = self.random_effects.size
        levels = torch.full((subject_count,), min(effect_count, 1))
        return Nodes(
            indices,
            AffineTransform.build_identity(effect_count, subject_count, levels.device),
            None,
            levels,
            QuadraturePartition.from_levels(indices, effect_count, levels),
            torch.zeros(subject_count, dtype=torch.float64),
        )

    def estimate_element_count(self, shard: Shard) -> int:
        node_count = sum(item.nodes.partition.element_count for item in (shard, shard.entry) if item and item.nodes)
        return self.G * max(shard.occasion_count, int(WORKING_ELEMENT_FRACTION * node_count))

    def _approximate_posterior(
        self, params: ModelParams, shard: Shard, scale_tril: Tensor, class_weights: Tensor | None
    ) -> GaussianPosterior | None:
        """Return the posterior of the random effects given the markers, or None if it is their prior."""
        factors = {
            name: marker.compute_gaussian_factor(params[name], shard.outcomes[name], class_weights, shard.subject_count)
            for name, marker in self.markers.items()
            if name in shard.outcomes and marker.covariance.size
        }
        return GaussianPosterior(scale_tril, self.random_effects.combine_factors(factors)) if factors else None

    def build_integrand(
        self, params: ModelParams, shard: Shard, nodes: Nodes | None = None, names: list[str] | None = None
    ) -> Integrand:
        """Return the integrand of the outcomes ``names`` at ``nodes``; the defaults are all, and the shard's."""
        nodes = nodes or get_nodes(shard)
        scale_tril = self.random_effects.compute_scale_tril(params)
        posterior = self._approximate_posterior(params, shard, scale_tril, nodes.class_weights)
        whitened = posterior.transform_nodes(nodes.transform) if posterior else nodes.transform
        effects = left_multiply(scale_tril, whitened.matrix)
        effects_by_marker = self.random_effects.split_by_marker(effects, 2)
        constants, factors = [], []
        for name in self.list_integrated_outcomes(shard) if names is None else names:
            constant, outcome_factors = self.outcomes[name].compute_factors(
                params, shard.outcomes[name], effects_by_marker
            )
            constants.append(constant)
            factors += outcome_factors
        constant = sum_tensors(constants) if constants else effects.new_zeros(1, 1, shard.occasion_count)
        # Once the markers are absorbed, the measure is the posterior, which is N(0, I) in its standard coordinates.
        return Integrand(effects, whitened if shard.chain else nodes.transform, constant[:, :, None], factors)

    def compute_log_node_terms(
        self, params: ModelParams, shard: Shard, integrand: Integrand, partition: QuadraturePartition
    ) -> list[Tensor]:
        """Return by chunk each node's log term of the integral, (batch, class or 1, node, subject)."""
        return [terms.log_node_prior + terms.log_density for terms in integrand.evaluate(partition)]

    def integrate(
        self, params: ModelParams, shard: Shard, integrand: Integrand, partition: QuadraturePartition
    ) -> Tensor:
        """Return the log integral (batch, class or 1, subject)."""
        node_terms = self.compute_log_node_terms(params, shard, integrand, partition)
        return partition.merge_rows([terms.logsumexp(2) for terms in node_terms], "subject")

    def compute_log_densities(self, params: ModelParams, shard: Shard) -> dict[str, Tensor]:
        """Return the closed-form densities, and under the last integrated outcome's name the integral."""
        names = self.list_integrated_outcomes(shard)
        absorbed = {name: prepared for name, prepared in shard.outcomes.items() if name not in names}
        log_densities = super().compute_log_densities(params, replace(shard, outcomes=absorbed))
        if names:
            integrand = self.build_integrand(params, shard)
            log_densities[names[-1]] = self.integrate(params, shard, integrand, get_nodes(shard).partition)
        return log_densities

    def iterate_joint_posteriors(
        self, params: ModelParams, shard: Shard, integrand: Integrand, partition: QuadraturePartition
    ) -> Iterator[Tensor]:
        """Yield by chunk the posterior of class and node, (batch, class, node, occasion)."""
        # The lower bound keeps the nodes' posterior given an improbable class defined.
        class_probs = self.compute_class_posterior(params, shard).clamp(min=1e-150)[:, :, None]
        for terms in integrand.evaluate(partition):
            yield class_probs[..., terms.chunk.subjects] * (terms.log_node_prior + terms.log_density).softmax(2)

    def compute_effects_posterior(self, params: ModelParams, shard: Shard, marker_name: str) -> EffectsPosterior:
        if shard.nodes is None:
            return super().compute_effects_posterior(params, shard, marker_name)
        integrand, partition = self.build_integrand(params, shard), shard.nodes.partition
        weights = list(self.iterate_joint_posteriors(params, shard, integrand, partition))
        class_probs, mean, covariance = compute_node_moments(weights, partition, "occasion")
        transform = left_multiply(
            self.markers[marker_name].compute_natural_params(params[marker_name]).effects_transform,
            self.random_effects.split_by_marker(integrand.effects, 2)[marker_name],
        )
        transform = gather_last_dim(transform, shard.nodes.indices.occasion_subject)
        scale, covariance = transform[:, :, :, 1:], covariance.movedim(2, -1)
        scaled_covariance = (scale[:, :, :, :, None] * covariance[:, :, None]).sum(3)
        return EffectsPosterior(
            class_probs,
            transform[:, :, :, 0] + (scale * mean.mT[:, :, None]).sum(3),
            (scaled_covariance[:, :, :, None] * scale[:, :, None]).sum(4),
        )

    @torch.no_grad()
    def adapt_nodes(self, params: ModelParams, shard: Shard, refine: bool = False) -> Shard:
        if shard.nodes is None:
            return shard
        params, entry = take_first_element(params), shard.entry and self.adapt_nodes(params, shard.entry, refine)
        if not self.random_effects.size:
            return replace(shard, nodes=replace(shard.nodes, is_adapted=True), entry=entry)
        nodes, min_levels = self._locate_modes(params, shard)
        active_mask = min_levels == 0
        for level in MOMENT_MATCHING_LEVELS:
            if not active_mask.any():
                break
            partition = self.build_partition(nodes, torch.where(active_mask, level, -1))
            transform = self._match_moments(params, shard, nodes, partition).where(active_mask, nodes.transform)
            active_mask &= transform.compute_distance(nodes.transform) > MOMENT_MATCHING_TOLERANCE
            nodes = replace(nodes, transform=transform)
        levels, error = nodes.levels.maximum(min_levels), nodes.error
        if refine:
            levels, error = self._select_levels(params, shard, nodes, min_levels)
        nodes = replace(
            nodes, levels=levels, error=error, partition=self.build_partition(nodes, levels), is_adapted=True
        )
        return replace(shard, nodes=nodes, entry=entry)

    def build_partition(self, nodes: Nodes, levels: Tensor | None) -> QuadraturePartition:
        """Return the partition of ``levels`` (subject,), or with None that of a single node at 0."""
        return QuadraturePartition.from_levels(nodes.indices, self.random_effects.size, levels)

    def _locate_modes(self, params: ModelParams, shard: Shard) -> tuple[Nodes, Tensor]:
        """Return initial nodes and each subject's minimum level. Where that is above 0 the transform is final."""
        nodes = get_nodes(shard)
        identity = AffineTransform.build_identity(self.random_effects.size, shard.subject_count, nodes.levels.device)
        return replace(nodes, transform=identity), torch.zeros_like(nodes.levels)

    def _match_moments(
        self, params: ModelParams, shard: Shard, nodes: Nodes, partition: QuadraturePartition
    ) -> AffineTransform:
        """Return the node transform that matches the posterior mean and covariance estimated at ``nodes``."""
        node_terms = self.compute_log_node_terms(params, shard, self.build_integrand(params, shard, nodes), partition)
        _, mean, covariance = compute_node_moments([terms.softmax(2) for terms in node_terms], partition, "subject")
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance.nan_to_num(0.0, 0.0, 0.0))
        # One iteration cannot resolve a posterior much narrower than the node spacing.
        covariance_factor = eigenvectors * eigenvalues.clamp(min=0.1).sqrt()[..., None, :]
        matrix = nodes.transform.matrix.movedim(-1, 2)
        transformed_mean = matrix[..., 0] + (matrix[..., 1:] * mean.nan_to_num(0.0)[..., None, :]).sum(-1)
        covariance_factor = matrix[..., 1:] @ covariance_factor
        return AffineTransform.from_moments(transformed_mean, covariance_factor @ covariance_factor.mT)

    def _select_levels(self, params: ModelParams, shard: Shard, nodes: Nodes, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first levels from ``levels`` on that are within ``tolerance`` of the next two, and the errors."""
        integrand, error = self.build_integrand(params, shard, nodes), nodes.error

        def integrate_at(trial_levels: Tensor) -> Tensor:
            return self.integrate(params, shard, integrand, self.build_partition(nodes, trial_levels))

        estimates = [integrate_at(levels + offset) for offset in range(3)]
        active_mask = torch.ones_like(levels, dtype=torch.bool)
        while True:
            gaps = torch.maximum((estimates[0] - estimates[1]).abs(), (estimates[0] - estimates[2]).abs()).amax((0, 1))
            error = gaps.where(active_mask, error)
            active_mask &= gaps > self.tolerance
            is_max_level = active_mask & (levels == len(NODE_COUNTS_BY_LEVEL) - 3)
            error = (estimates[1] - estimates[2]).abs().amax((0, 1)).where(is_max_level, error)
            levels, active_mask = levels + active_mask.long() + is_max_level.long(), active_mask & ~is_max_level
            if not active_mask.any():
                return levels, error
            estimates = [*estimates[1:], integrate_at(torch.where(active_mask, levels + 2, -1))]

    def _draw_effects(self, params: ModelParams, shard: Shard, generator: torch.Generator | None) -> Tensor:
        if not self.list_integrated_outcomes(shard):
            return super()._draw_effects(params, shard, generator)
        return self._resample_effects(params, shard, generator).effects[:, :, :, 0]

    def _resample_effects(self, params: ModelParams, shard: Shard, generator: torch.Generator | None) -> Integrand:
        """Draw random effects by importance resampling, and return the integrand with xi = 0 mapped to the draw."""
        nodes, effect_count = get_nodes(shard), self.random_effects.size
        partition, matrix = self.build_partition(nodes, None), nodes.transform.matrix
        shape = (get_batch_size(params), matrix.shape[1], effect_count, shard.subject_count)
        best_proposal, best_score = matrix.new_zeros(shape), matrix.new_tensor(-torch.inf)

        def center_integrand(proposal: Tensor) -> Integrand:
            shift = torch.nn.functional.pad(
                (matrix[:, :, :, 1:] * proposal[:, :, None]).sum(3, True), (0, 0, 0, effect_count)
            )
            transform = replace(nodes.transform, matrix=matrix + shift)
            return self.build_integrand(params, shard, replace(nodes, transform=transform))

        for _ in range(PROPOSAL_COUNT if effect_count else 0):
            proposal = torch.randn(shape, dtype=torch.float64, generator=generator)
            score = self.integrate(params, shard, center_integrand(proposal), partition) + proposal.square().sum(2) / 2
            score = score - torch.empty_like(score).exponential_(generator=generator).log()
            best_proposal = proposal.where((score > best_score)[:, :, None], best_proposal)
            best_score = score.maximum(best_score)
        return center_integrand(best_proposal)


def get_nodes(shard: Shard) -> Nodes:
    """Return a shard's nodes, which the caller knows to be present."""
    assert shard.nodes is not None
    return shard.nodes
