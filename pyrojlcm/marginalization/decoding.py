"""Posterior inference on complete class paths."""

from dataclasses import replace

import torch
from torch import Tensor

from pyrojlcm.marginalization import hmm
from pyrojlcm.marginalization.integrand import ChunkTerms
from pyrojlcm.marginalization.quadrature import get_nodes
from pyrojlcm.marginalization.shard import Shard
from pyrojlcm.marginalization.switching import SwitchingIntegrator, get_chain
from pyrojlcm.membership.process import Transitions
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_ops import LOG_ZERO, scatter_add_last_dim

MAX_CANDIDATE_PATHS = 16


def decode_class_paths(integrator: SwitchingIntegrator, params: ModelParams, shard: Shard) -> Tensor:
    """Return the most probable paths as zero-based classes (unit,), at one point (a batch of one).

    No recursion is exact once the random effects are integrated out. So the Viterbi path is computed at each node, and
    the paths with the highest joint density are compared by their integrated probability.
    """
    partition = get_nodes(shard).partition
    chunks = integrator.iterate_chunks(params, shard, integrator.build_integrand(params, shard), partition)
    return partition.merge_rows([_decode_chunk(*chunk) for chunk in chunks], "occasion")[
        get_chain(shard).occasions.is_unit
    ]


def _decode_chunk(terms: ChunkTerms, transitions: Transitions) -> Tensor:
    log_density = terms.log_density.expand(-1, transitions.class_probs.shape[1], -1, -1)
    log_prior = terms.log_node_prior[0, 0]
    occasion_subject, step_sizes = terms.chunk.occasion_subject, terms.chunk.step_sizes
    paths = hmm.find_viterbi_path(terms, transitions)[0]
    log_transitions = transitions.build_matrices()[0, :, :, 0].log()
    occasion = torch.arange(len(occasion_subject), device=paths.device)
    node = torch.arange(len(paths), device=paths.device)[:, None]
    previous_step_size = torch.tensor([0, *step_sizes[:-1]]).repeat_interleave(torch.tensor(step_sizes))
    previous_occasion = occasion - previous_step_size.to(paths.device)

    def score_path(path: Tensor) -> Tensor:
        """Return the log joint density (node, subject), for a single path or one path per node."""
        summands = log_density[0, path, node, occasion] + log_transitions[path[..., previous_occasion], path, occasion]
        return scatter_add_last_dim(log_prior, occasion_subject, summands)

    candidates = paths.gather(
        0, score_path(paths).topk(min(MAX_CANDIDATE_PATHS, len(paths)), 0).indices[:, occasion_subject]
    )
    best_index = torch.stack([score_path(path).logsumexp(0) for path in candidates]).argmax(0)
    return candidates[best_index[occasion_subject], occasion]


def compute_switch_probability(integrator: SwitchingIntegrator, params: ModelParams, shard: Shard) -> Tensor:
    """Return the probability (batch, subject) that a subject was not in the same class at all its visits."""
    integrand, partition = integrator.build_integrand(params, shard), get_nodes(shard).partition
    is_unit = get_chain(shard).occasions.is_unit
    exclusion_masks = ~torch.eye(integrator.G, dtype=torch.bool, device=is_unit.device)[..., None, None] & is_unit
    integrands = [
        replace(integrand, constant=integrand.constant + LOG_ZERO * mask.double()) for mask in exclusion_masks
    ]
    log_marginal, *log_joints = (
        integrator.integrate(params, shard, item, partition) for item in (integrand, *integrands)
    )
    return (1 - (torch.cat(log_joints, 1) - log_marginal).exp().sum(1)).clamp(0, 1)
