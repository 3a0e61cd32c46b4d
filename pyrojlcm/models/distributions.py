"""The Pyro distributions of one run of the model, in the plate of subjects, which is the last batch axis."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.ops.indexing import Vindex
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.errors import DataError
from pyrojlcm.events.submodel import Survival
from pyrojlcm.marginalization.closed_form import Integrator
from pyrojlcm.marginalization.shard import Shard
from pyrojlcm.marginalization.switching import SwitchingIntegrator, get_chain
from pyrojlcm.models.sampling import OutcomeSampler
from pyrojlcm.submodel.base import LatentDraws
from pyrojlcm.submodel.params import ModelParams, select_batch
from pyrojlcm.submodel.tensor_ops import LOG_ZERO


class ClassTables(NamedTuple):
    """The likelihood's terms given survival to entry, each (batch, class or 1, subject or 1)."""

    class_logits: Tensor
    log_densities: dict[str, Tensor]
    class_log_mask: Tensor | None


class PathTables(NamedTuple):
    """The likelihood's terms under switching, with every subject padded to the same number of nodes."""

    log_node_prior: Tensor  # (batch, subject, node)
    log_transitions: Tensor  # (batch, previous class, occasion, class)
    log_density: Tensor  # (batch, class, node, occasion)
    occasion_counts: Tensor  # (subject,)


type Tables = ClassTables | PathTables


def tabulate_terms(integrator: Integrator, params: ModelParams, shard: Shard) -> Tables:
    """Evaluate the terms of the likelihood at every value of the discrete sites."""
    shard = integrator.ensure_nodes(params, shard)
    if not isinstance(integrator, SwitchingIntegrator):
        log_densities = integrator.compute_log_densities(params, shard)
        # Delayed entry conditions both the class and the follow-up on survival to entry.
        class_logits, log_entry_survival = integrator.condition_on_entry(params, shard)
        if log_entry_survival is not None:
            log_densities[Survival.name] = log_densities[Survival.name] - log_entry_survival
        return ClassTables(class_logits, log_densities, shard.class_log_mask)
    assert shard.nodes is not None
    partition = shard.nodes.partition
    terms = list(integrator.build_integrand(params, shard).evaluate(partition))
    node_count = max(len(chunk.rule.basis) for chunk in partition.chunks)

    def merge_padded(tensors: list[Tensor], rows: str, fill_value: float) -> Tensor:
        pad = torch.nn.functional.pad
        padded = [pad(tensor, (0, 0, 0, node_count - tensor.shape[2]), value=fill_value) for tensor in tensors]
        return partition.merge_rows(padded, rows)

    transitions = integrator.compute_transitions(params, shard).build_matrices()[:, :, :, 0]
    log_node_prior = merge_padded([chunk_terms.log_node_prior for chunk_terms in terms], "subject", LOG_ZERO)
    log_density = merge_padded([chunk_terms.log_density for chunk_terms in terms], "occasion", 0.0)
    return PathTables(
        log_node_prior[:, 0].mT.expand(len(transitions), -1, -1),
        transitions.mT.clamp(min=1e-300).log(),
        log_density.expand(-1, integrator.G, -1, -1),
        get_chain(shard).occasions.subject.bincount(),
    )


def reshape_by_subject(by_class: Tensor, outer_shape: torch.Size) -> Tensor:
    """Reshape (batch, class, subject) to (..., subject, class), under the caller's outer plates."""
    by_class = by_class.expand(outer_shape.numel(), -1, -1)
    return by_class.mT.reshape(*outer_shape[:-1], by_class.shape[2], by_class.shape[1])


def select_class(by_class: Tensor, outer_shape: torch.Size, classes: Tensor) -> Tensor:
    """Return the entries of (batch, class or 1, subject) at ``classes`` (..., subject), which may be enumerated."""
    table = reshape_by_subject(by_class, outer_shape)
    return Vindex(table)[..., classes if table.shape[-1] > 1 else classes * 0]


def sample_class_path(tables: PathTables, outer_shape: torch.Size) -> list[Tensor]:
    """Sample the quadrature node, and then a class at each step. A factor holds each step's outcomes."""
    counts = tables.occasion_counts
    batch, subject = torch.arange(outer_shape.numel()).reshape(outer_shape), torch.arange(len(counts))
    node = pyro.sample(
        "node", dist.Categorical(logits=tables.log_node_prior[batch, subject]), infer={"enumerate": "parallel"}
    )
    pyro.factor("quadrature", tables.log_node_prior.logsumexp(2)[batch, subject])
    path = [torch.tensor(0)]
    for step in pyro.markov(range(int(counts.max()))):
        # After a subject's last occasion the chain continues without observations, and sums to 1.
        occasion = counts.cumsum(0) - counts + (counts - 1).clamp(max=step)
        transition = dist.Categorical(logits=tables.log_transitions[batch, path[-1], occasion])
        path.append(pyro.sample(f"class_{step}", transition, infer={"enumerate": "parallel"}))
        pyro.factor(f"outcomes_{step}", tables.log_density[batch, path[-1], node, occasion] * (step < counts))
    return path[1:]


@dataclass
class OutcomeSites:
    """What the outcomes' sites share: they have the same random effects, which have no site.

    Attributes
    ----------
    tabulate
        Returns the tables of some outcomes of another cohort.
    path
        The value of each class site.
    values
        The value of each outcome's site so far.
    """

    integrator: Integrator
    params: ModelParams
    outer_shape: torch.Size
    cohort: Cohort
    tables: Tables
    tabulate: Callable[[Cohort, list[str]], Tables]
    path: list[Tensor]
    values: dict[str, Tensor] = field(default_factory=dict)
    _latent: dict[torch.Size, tuple[ModelParams, LatentDraws]] = field(default_factory=dict)
    _drawn: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def observed(self) -> dict[str, Tensor]:
        """Each outcome of the cohort, by site name."""
        names = self.integrator.list_observed_outcomes(self.cohort)
        return {name: self.integrator.outcomes[name].get_observed(self.cohort) for name in names}

    @cached_property
    def _sampler(self) -> OutcomeSampler:
        return OutcomeSampler(self.integrator, self.cohort, self.params)

    def compute_log_prob(self, name: str, value: Tensor) -> Tensor:
        """Return each subject's log density of one data set, given the class and the markers."""
        values = {marker: self.values[marker] for marker in self.integrator.markers if marker in self.values}
        values[name] = value
        changed = {key: item for key, item in values.items() if not _is_same(item, self.observed[key])}
        if isinstance(self.tables, PathTables):
            if name in changed and not _is_same(value, self._drawn.get(name)):
                raise DataError(
                    f"Under switching the site {name!r} cannot be conditioned on other values. Pass them to pj.model."
                )
            return self.tables.log_density.new_zeros(len(self.cohort))
        cohort = self.cohort
        for key, item in changed.items():
            cohort = self.integrator.outcomes[key].with_observed(cohort, item)
        tables = self.tabulate(cohort, list(values)) if changed else self.tables
        assert isinstance(tables, ClassTables)
        return select_class(tables.log_densities[name], self.outer_shape, self.path[0])

    def draw(self, name: str, leading_shape: torch.Size) -> Tensor:
        """Draw an outcome (*leading_shape, ...), given the classes and survival to entry."""
        sampler, markers = self._sampler, self.integrator.markers
        if self.integrator.outcomes[name].needs_quadrature and any(
            not _is_same(self.values[marker], self._drawn.get(marker)) for marker in markers
        ):
            raise DataError(f"With an association {name!r} is drawn jointly with the marker: uncondition both sites.")
        if leading_shape not in self._latent:
            batch = torch.arange(self.outer_shape.numel()).reshape(self.outer_shape[:-1]).expand(leading_shape)
            params, subject_count = select_batch(self.params, batch.flatten()), len(self.cohort)
            path = torch.stack(
                [step.expand(*leading_shape, subject_count).reshape(-1, subject_count) for step in self.path], 1
            )
            classes = path[:, 0]
            if isinstance(self.tables, PathTables):
                occasions = get_chain(sampler.entry_shard).occasions
                classes = path[:, occasions.step.clamp(max=len(self.path) - 1), occasions.subject]
                classes = classes.where(occasions.step < self.tables.occasion_counts[occasions.subject], -1)
            self._latent[leading_shape] = (
                params,
                self.integrator.draw_latent(params, sampler.entry_shard, None, classes),
            )
        drawn = sampler.draw_outcome(name, *self._latent[leading_shape], sampler.entry_shard, None)
        self._drawn[name] = drawn.reshape(leading_shape + self.observed[name].shape)
        return self._drawn[name]


def _is_same(value: Tensor, other: Tensor | None) -> bool:
    """Return whether a site's value is ``other``, or a constant copy of it, as Pyro's handlers make."""
    if value is other or other is None or value.requires_grad or value.shape != other.shape:
        return value is other
    return torch.allclose(value.double(), other, rtol=0, atol=0, equal_nan=True)


class OutcomeDistribution(dist.TorchDistribution):
    """One outcome given the classes, with the random effects integrated out.

    Subjects differ in their visits and are never padded: a marker's value is one vector of all rows, and ``log_prob``
    sums the rows by subject.
    """

    arg_constraints: ClassVar[dict] = {}
    support = dist.constraints.real

    def __init__(self, sites: OutcomeSites, name: str) -> None:
        self.sites, self.name = sites, name
        class_shape = sites.path[0].shape if isinstance(sites.tables, ClassTables) else ()
        batch_shape = torch.broadcast_shapes(sites.outer_shape, class_shape, (len(sites.cohort),))
        super().__init__(batch_shape, sites.observed[name].shape[1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def log_prob(self, value: Tensor) -> Tensor:
        return self.sites.compute_log_prob(self.name, value).expand(self.batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.sites.draw(self.name, torch.Size(sample_shape) + self.batch_shape[:-1])
