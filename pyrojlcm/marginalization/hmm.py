"""Hidden Markov model recursions over one chunk's occasions, which are ordered by step, then by subject.

Arrays are (batch, class or 1, node or 1, occasion).
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.marginalization.integrand import ChunkTerms
from pyrojlcm.marginalization.partition import Chunk, QuadraturePartition
from pyrojlcm.membership.process import Transitions
from pyrojlcm.submodel.tensor_ops import draw_classes, scatter_add_last_dim
from pyrojlcm.submodel.tensor_tree import map_tensors


@dataclass(frozen=True)
class Emissions:
    """A chunk's densities divided by their maximum over the classes, and the log of that maximum."""

    chunk: Chunk
    log_node_prior: Tensor
    density: Tensor
    log_scale: Tensor

    @classmethod
    def from_terms(cls, terms: ChunkTerms) -> Emissions:
        log_scale = terms.log_density.detach().amax(1, keepdim=True)
        # Exponentials that would underflow are slow to compute, and negligible.
        density = torch.nn.functional.threshold(terms.log_density - log_scale, -100.0, -100.0).exp()
        return cls(terms.chunk, terms.log_node_prior, density, log_scale)


def split_transitions(transitions: Transitions, partition: QuadraturePartition) -> list[Transitions]:
    """Return each chunk's transitions."""
    class_probs = partition.split_rows(transitions.class_probs, "occasion")
    if transitions.resample_probability is None:
        return [Transitions(chunk_probs, None) for chunk_probs in class_probs]
    resample_probabilities = partition.split_rows(transitions.resample_probability, "occasion")
    return [Transitions(*pair) for pair in zip(class_probs, resample_probabilities, strict=True)]


def run_forward(emissions: Emissions, transitions: Transitions) -> tuple[Tensor, list[Tensor]]:
    """Return each occasion's density given the earlier occasions, and per step its joint density with the class."""
    (class_probs, resample_probability), step_sizes = transitions, emissions.chunk.step_sizes
    if resample_probability is None:
        joint_density = emissions.density * class_probs
        return joint_density.sum(1, keepdim=True), list(joint_density.split(step_sizes, -1))
    joint_densities: list[Tensor] = []
    normalizers: list[Tensor] = []
    columns = [
        tensor.split(step_sizes, -1)
        for tensor in (emissions.density, resample_probability * class_probs, 1 - resample_probability)
    ]
    for size, step_density, predicted_probs, retain_probability in zip(step_sizes, *columns, strict=True):
        if joint_densities:
            predicted_probs = torch.addcmul(
                predicted_probs, joint_densities[-1][..., :size], retain_probability / normalizers[-1][..., :size]
            )
        joint_densities.append(predicted_probs * step_density)
        normalizers.append(joint_densities[-1].sum(1, keepdim=True))
    return torch.cat(normalizers, -1), joint_densities


def sum_paths(emissions: Emissions, transitions: Transitions) -> Tensor:
    """Return each node's log term of the integral (batch, 1, node, subject), summed over the class paths."""
    log_densities = run_forward(emissions, transitions)[0].log() + emissions.log_scale
    return scatter_add_last_dim(emissions.log_node_prior, emissions.chunk.occasion_subject, log_densities)


@torch.inference_mode(False)
@torch.enable_grad()
def compute_joint_posterior(terms: ChunkTerms, transitions: Transitions) -> Tensor:
    """Return the posterior of class and node (batch, class, node, occasion), as the log integral's gradient."""
    terms, transitions = map_tensors((terms, transitions), lambda item: item.clone() if item.is_inference() else item)
    shape = torch.broadcast_shapes(terms.log_density.shape, transitions.class_probs.shape)
    shape = (*shape[:2], len(terms.chunk.rule.basis), shape[3])
    log_density = terms.log_density.detach().expand(shape).requires_grad_()
    emissions = Emissions.from_terms(ChunkTerms(terms.chunk, terms.log_node_prior, log_density))
    return torch.autograd.grad(sum_paths(emissions, transitions).logsumexp(2).sum(), log_density)[0]


def _backtrack_path(scores: list[Tensor], log_transitions: Tensor, select_class: Callable[[Tensor], Tensor]) -> Tensor:
    """Select each step's class from its ``scores`` and the transition to the next step's class."""
    path: list[Tensor] = []
    log_transitions_by_step = log_transitions.split([score.shape[-1] for score in scores], -1)
    for step in reversed(range(len(scores))):
        score = scores[step].clone()
        if path:
            to_next_class = log_transitions_by_step[step + 1].take_along_dim(path[-1][:, None, None], 2)[:, :, 0]
            score[..., : path[-1].shape[-1]] += to_next_class
        path.append(select_class(score))
    return torch.cat(path[::-1], -1)


def draw_path(terms: ChunkTerms, transitions: Transitions, generator: torch.Generator | None) -> Tensor:
    """Draw a path (batch, node, occasion) given each node."""
    return _backtrack_path(
        [joint_density.log() for joint_density in run_forward(Emissions.from_terms(terms), transitions)[1]],
        transitions.build_matrices().log(),
        lambda score: draw_classes(score.softmax(1).flatten(2), generator).unflatten(1, score.shape[2:]),
    )


def find_viterbi_path(terms: ChunkTerms, transitions: Transitions) -> Tensor:
    """Return the Viterbi path (batch, node, occasion) given each node."""
    log_transitions, step_sizes = transitions.build_matrices().log(), terms.chunk.step_sizes
    scores: list[Tensor] = []
    for size, step_log_density, log_transition in zip(
        step_sizes, terms.log_density.split(step_sizes, -1), log_transitions.split(step_sizes, -1), strict=True
    ):
        scores.append(
            step_log_density
            + ((scores[-1][:, :, None, :, :size] + log_transition).amax(1) if scores else log_transition[:, 0])
        )
    return _backtrack_path(scores, log_transitions, lambda score: score.argmax(1))
