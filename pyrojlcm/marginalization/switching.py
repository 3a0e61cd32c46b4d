"""Classes that may change at every visit, with time-constant random effects (Miao and Charalambous, 2022)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.errors import DataError
from pyrojlcm.marginalization import hmm
from pyrojlcm.marginalization.integrand import ChunkTerms, Integrand
from pyrojlcm.marginalization.partition import QuadraturePartition
from pyrojlcm.marginalization.quadrature import QuadratureIntegrator, get_nodes
from pyrojlcm.marginalization.quadrature_rules import find_resolving_level
from pyrojlcm.marginalization.shard import Nodes, Shard
from pyrojlcm.membership.process import ClassChain, ClassProcess, Transitions
from pyrojlcm.membership.submodel import Membership
from pyrojlcm.random_effects.posterior import AffineTransform
from pyrojlcm.random_effects.submodel import RandomEffects
from pyrojlcm.submodel.base import LatentDraws, Outcome
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_ops import gather_last_dim

MIN_MODE_WEIGHT = 1e-4  # as a fraction of the integral
MODE_SEPARATION_THRESHOLD = 5.0  # in within-mode SDs; beyond it, nodes centered on one mode do not cover the other


class SwitchingIntegrator(QuadratureIntegrator):
    """L_i = integral of N(U; 0, Sigma) sum over paths of prod_j A_j(k_j-1, k_j) g_j(k_j, U) dU.

    g_j is the density of occasion j's measurements and of the follow-up from it to the next occasion. The sum lies
    inside the integral, so no outcome has a closed form.
    """

    tolerance = 2e-3

    def __init__(
        self,
        G: int,
        membership: Membership,
        random_effects: RandomEffects,
        outcomes: Sequence[Outcome],
        process: ClassProcess,
    ) -> None:
        super().__init__(G, membership, random_effects, outcomes, None)
        self.process = process

    def list_integrated_outcomes(self, shard: Shard) -> list[str]:
        return list(shard.outcomes)

    def prepare(self, cohort: Cohort, names: Sequence[str] | None = None, end_time: Tensor | None = None) -> Shard:
        reject_delayed_entry(cohort)
        chain, gate_inputs = self.process.prepare(cohort, end_time)
        names = self.list_observed_outcomes(cohort) if names is None else names
        shard = Shard(
            len(cohort),
            self.membership.prepare(gate_inputs),
            {name: self.outcomes[name].prepare(cohort, chain.occasions) for name in names},
            None if chain.known_class is None else self._build_class_log_mask(chain.known_class),
            chain,
        )
        return replace(shard, nodes=self.initialize_nodes(shard))

    def initialize_nodes(self, shard: Shard) -> Nodes:
        nodes = super().initialize_nodes(shard)
        assert nodes is not None
        return replace(nodes, class_weights=nodes.error.new_full((1, self.G, shard.occasion_count), 1 / self.G))

    def transfer_nodes(self, source: Shard, target: Shard) -> Shard:
        """Return ``target`` with the nodes of ``source``, from which it differs only in occasions without a visit."""
        nodes, target_nodes = get_nodes(source), get_nodes(target)
        assert nodes.class_weights is not None and target_nodes.class_weights is not None
        source_visits, target_visits = (get_chain(shard).occasions.visit_occasion for shard in (source, target))
        nodes = replace(
            nodes,
            indices=target_nodes.indices,
            class_weights=target_nodes.class_weights.index_copy(
                -1, target_visits, nodes.class_weights[..., source_visits]
            ),
            partition=self.build_partition(target_nodes, nodes.levels),
        )
        return replace(target, nodes=nodes)

    def build_integrand(
        self, params: ModelParams, shard: Shard, nodes: Nodes | None = None, names: list[str] | None = None
    ) -> Integrand:
        integrand = super().build_integrand(params, shard, nodes, names)
        if shard.class_log_mask is None:
            return integrand
        return replace(integrand, constant=integrand.constant + shard.class_log_mask[:, :, None])

    def compute_transitions(self, params: ModelParams, shard: Shard) -> Transitions:
        """Return the transitions at every occasion."""
        return self.process.compute_transitions(params, self.compute_class_log_probs(params, shard), get_chain(shard))

    def compute_outcome_terms(self, params: ModelParams, shard: Shard) -> Iterable[hmm.Emissions]:
        """Return each chunk's densities lazily, so that they are still in the cache when its paths are summed."""
        terms = self.build_integrand(params, shard).evaluate(get_nodes(shard).partition)
        return (hmm.Emissions.from_terms(chunk_terms) for chunk_terms in terms)

    def freeze_outcome_terms(self, params: ModelParams, shard: Shard) -> Shard:
        return replace(shard, frozen_terms=(list(self.compute_outcome_terms(params, shard)), None))

    def sum_classes(
        self, params: ModelParams, class_log_probs: Tensor, outcome_terms: Iterable[hmm.Emissions], shard: Shard
    ) -> Tensor:
        partition = get_nodes(shard).partition
        transitions = self.process.compute_transitions(params, class_log_probs, get_chain(shard))
        pairs = zip(outcome_terms, hmm.split_transitions(transitions, partition), strict=True)
        return partition.merge_rows([hmm.sum_paths(*pair).logsumexp(2) for pair in pairs], "subject")[:, 0]

    def iterate_chunks(
        self, params: ModelParams, shard: Shard, integrand: Integrand, partition: QuadraturePartition
    ) -> Iterator[tuple[ChunkTerms, Transitions]]:
        """Yield each chunk's terms and transitions."""
        transitions = hmm.split_transitions(self.compute_transitions(params, shard), partition)
        return zip(integrand.evaluate(partition), transitions, strict=True)

    def compute_log_node_terms(
        self, params: ModelParams, shard: Shard, integrand: Integrand, partition: QuadraturePartition
    ) -> list[Tensor]:
        chunks = self.iterate_chunks(params, shard, integrand, partition)
        return [hmm.sum_paths(hmm.Emissions.from_terms(terms), transitions) for terms, transitions in chunks]

    def iterate_joint_posteriors(
        self, params: ModelParams, shard: Shard, integrand: Integrand, partition: QuadraturePartition
    ) -> Iterator[Tensor]:
        for terms, transitions in self.iterate_chunks(params, shard, integrand, partition):
            yield hmm.compute_joint_posterior(terms, transitions)

    def _smooth_classes(
        self, params: ModelParams, shard: Shard, integrand: Integrand, partition: QuadraturePartition
    ) -> Tensor:
        posteriors = self.iterate_joint_posteriors(params, shard, integrand, partition)
        return partition.merge_rows([posterior.sum(2) for posterior in posteriors], "occasion")

    def compute_class_posterior(self, params: ModelParams, shard: Shard) -> Tensor:
        return self._smooth_classes(params, shard, self.build_integrand(params, shard), get_nodes(shard).partition)

    def _locate_modes(self, params: ModelParams, shard: Shard) -> tuple[Nodes, Tensor]:
        """Search for modes from several class paths, and cover those above MIN_MODE_WEIGHT."""
        nodes, min_levels = super()._locate_modes(params, shard)
        G, marker_names = self.G, [name for name in shard.outcomes if name in self.markers]
        if G == 1 or not marker_names:
            return nodes, min_levels
        partition = self.build_partition(nodes, None)
        class_weights = _build_initial_paths(G, get_chain(shard))  # its batch axis indexes the modes
        for _ in range(3):
            integrand = self.build_integrand(params, shard, replace(nodes, class_weights=class_weights), marker_names)
            class_weights = self._smooth_classes(params, shard, integrand, partition).nan_to_num(1 / G)
        integrand = self.build_integrand(params, shard, replace(nodes, class_weights=class_weights))
        log_masses = self.integrate(params, shard, integrand, partition)
        constant_weights = log_masses[: G + 1].softmax(0).nan_to_num(1 / (G + 1))
        class_weights = class_weights[: G + 1] * gather_last_dim(constant_weights, nodes.indices.occasion_subject)
        class_weights, scale_tril = class_weights.sum(0, True), self.random_effects.compute_scale_tril(params)
        approximation = self._approximate_posterior(params, shard, scale_tril, class_weights)
        assert approximation is not None
        modes = approximation.standardize_effects(integrand.whitened.matrix[:, :, :, 0])[:, 0].mT.nan_to_num(0, 0, 0)
        # A switching path counts only if it leads to a mode that the others do not.
        distances = (modes[G + 1 :, None] - modes[: G + 1]).norm(dim=-1)
        is_covered = ((distances < MODE_SEPARATION_THRESHOLD) & (constant_weights[:, 0] > MIN_MODE_WEIGHT)).any(1)
        log_masses[G + 1 :, 0].masked_fill_(
            is_covered | ~(log_masses.softmax(0)[G + 1 :, 0] > MIN_MODE_WEIGHT), -torch.inf
        )
        transform, min_levels = _cover_modes(modes, log_masses[:, 0].softmax(0).nan_to_num(1 / len(modes)))
        return replace(nodes, transform=transform, class_weights=class_weights), min_levels

    def draw_latent(
        self, params: ModelParams, shard: Shard, generator: torch.Generator | None, classes: Tensor | None = None
    ) -> LatentDraws:
        """Draw paths and random effects. Without outcomes, paths continue ``classes`` (batch, occasion) from a -1."""
        if not shard.outcomes:
            paths = self.process.sample(self.compute_transitions(params, shard), get_chain(shard), classes, generator)
            return super().draw_latent(params, shard, generator, paths)
        integrand = self._resample_effects(params, shard, generator)
        partition = self.build_partition(get_nodes(shard), None)
        chunks = self.iterate_chunks(params, shard, integrand, partition)
        paths = partition.merge_rows([hmm.draw_path(*chunk, generator) for chunk in chunks], "occasion")[:, 0]
        return LatentDraws(paths, self.random_effects.split_by_marker(integrand.effects[:, 0, :, 0], 1))


def get_chain(shard: Shard) -> ClassChain:
    """Return the chain of a switching model's shard."""
    assert shard.chain is not None
    return shard.chain


def reject_delayed_entry(cohort: Cohort) -> None:
    """Raise a DataError if any subject's entry is after time 0."""
    if cohort.has_delayed_entry:
        raise DataError(
            "Delayed entry cannot be combined with switching, since it needs the classes before entry. Count time "
            "from entry and use Surv(time, status), or drop switching."
        )


def _build_initial_paths(G: int, chain: ClassChain) -> Tensor:
    """Return class weights (path, class, occasion): each constant path, their average, and paths that switch midway.

    A random slope can imitate a switch, so a switching path can have a mode that no constant path leads to.
    """
    subject, step = chain.occasions.subject, chain.occasions.step
    is_late = 2 * step >= subject.bincount()[subject]
    identity = torch.eye(G, dtype=torch.float64, device=step.device)[..., None]
    constant, *switching = (torch.where(is_late, identity.roll(shift, 0), identity) for shift in sorted({0, 1, G - 1}))
    return torch.cat([constant, constant.mean(0, keepdim=True), *switching])


def _cover_modes(modes: Tensor, mode_weights: Tensor) -> tuple[AffineTransform, Tensor]:
    """Return the node transform and minimum level that cover unit Gaussians at ``modes`` (mode, subject, effect)."""
    mode_mask = (mode_weights > MIN_MODE_WEIGHT).double()
    distances = (modes[:, None] - modes).norm(dim=-1) * mode_mask[:, None] * mode_mask
    is_separated = distances.amax((0, 1)) > MODE_SEPARATION_THRESHOLD
    mode_weights = torch.where(is_separated, mode_mask / mode_mask.sum(0), mode_weights)[..., None]
    mean = (mode_weights * modes).sum(0)
    between_covariance = ((mode_weights * (modes - mean))[..., None] * (modes - mean)[..., None, :]).sum(0)
    # A uniform axis extends to 6 SDs, so it spans distant modes without being scaled to their full variance.
    between_covariance = torch.where(is_separated[:, None, None], between_covariance / 8, between_covariance)
    covariance = between_covariance + torch.eye(modes.shape[-1], dtype=torch.float64, device=modes.device)
    axis_scale = (1 + between_covariance.diagonal(dim1=-2, dim2=-1).sum(-1)).sqrt()
    node_transform = AffineTransform.from_moments(mean[None, None], covariance[None, None])
    return node_transform, find_resolving_level(axis_scale) * is_separated
