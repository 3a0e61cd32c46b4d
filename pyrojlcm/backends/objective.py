"""The objective: the enumerated ELBO under a point guide, which is the log-likelihood plus the log prior."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

import pyro
import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.backends.shards import get_size_factor
from pyrojlcm.common.threads import parallel_map
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.marginalization.shard import Shard
from pyrojlcm.models.dynamic_options import is_dynamic
from pyrojlcm.models.forecasts import compute_unit_posterior
from pyrojlcm.models.joint import JointModel
from pyrojlcm.models.surrogates import build_initialization_models
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_ops import sum_tensors

WORKING_BYTES = 400_000  # per working array: large enough to amortize call overhead, small enough to fit in cache
SURROGATE_VISIT_COUNT = 1000  # subsample for the initial search of a switching model
DIFFERENCE_STEP = 1e-7  # of a dynamic model's Hessian


class _SubBatch(NamedTuple):
    """Elements of a batch that are evaluated together. All shards share their ``params``."""

    batch_indices: slice
    points: Tensor
    params: ModelParams


class Objective:
    """The log joint density of points (batch, coordinate), split into tasks so that memory depends only on data size.

    A task is one sub-batch on one shard of subjects. Tasks run in a thread pool.

    Attributes
    ----------
    weights : (subject,) or None
        Inverse inclusion probabilities, in a weighted subsample.
    free : (coordinate,)
        The coordinates that are optimized; gradients are zero elsewhere.
    size
        The number of subjects, or the sum of their ``weights``.
    device
        Where the densities are evaluated. ``compute_value``, ``compute_value_and_gradient`` and
        ``compute_class_posterior`` take points on it or on the CPU, and return results on the points' device.
    is_dynamic
        Whether the model has switching, association or a time-varying hazard term.
    """

    def __init__(
        self, model: JointModel, cohort: Cohort, weights: Tensor | None = None, likelihood: Likelihood | None = None
    ) -> None:
        self.model, self.cohort, self.weights, self.dtype = model, cohort, weights, torch.float64
        self.free = model.layout.get_site_mask(role="parameter") | model.layout.get_site_mask(role="weight")
        self.size = len(cohort) if weights is None else weights.sum().item()
        self.subject_count, self.visit_count = len(cohort), len(cohort.visits.time)
        self.device = torch.device(model.options.device)
        self.is_dynamic = is_dynamic(model.encoder.terms, model.options)
        self.full_likelihood = likelihood or Likelihood(model, cohort)
        self._evaluated = self.full_likelihood  # or its copy in float32, or with frozen outcomes
        self._device_weights = model.move_to_device(weights)

    @property
    def elements_per_evaluation(self) -> int:
        """The approximate number of working-array elements for one point."""
        return self.full_likelihood.elements_per_evaluation

    @property
    def labels_pinned(self) -> bool:
        """Whether the options or known classes distinguish the classes, so that they cannot be renumbered."""
        return self.model.labels_pinned or bool(self.cohort.known_class.any())

    def pyro_model(self, subsample: Tensor | None) -> None:
        """Run the Pyro model, on the subjects at indices ``subsample`` if given.

        The classes are marginalized in a dynamic or sharded model, which is much faster, and with ``weights``, since
        Pyro cannot weight enumerated sites by subject.
        """
        if self.weights is None and not self.is_dynamic and len(self.full_likelihood.shards) == 1:
            self._bound_model(subsample)
            return
        params, outer_shape = self.model.sample_params()
        likelihood = self.full_likelihood if subsample is None else Likelihood(self.model, self.cohort.take(subsample))
        with pyro.plate("subject", len(self.cohort), subsample=subsample, dim=-1) as subject:
            terms = likelihood.compute_log_likelihood(params).reshape(*outer_shape[:-1], -1)
            pyro.factor("outcomes", terms if self.weights is None else terms * self.weights[subject])

    @cached_property
    def _bound_model(self) -> JointModel:
        return self.model.bind(self.cohort)

    def build_variant(self, model: JointModel) -> Self:
        """Return the objective of a model with another gate or G, sharing the cohort's precomputed tensors."""
        return type(self)(model, self.cohort, self.weights, self.full_likelihood.replace_model(model))

    def to_float32(self) -> Self:
        """Return the objective in float32, which is enough to rank starts and nearly twice as fast."""
        if self.model.options.fixed or self.is_dynamic:
            return self
        other = copy.copy(self)
        other.dtype = torch.float32
        other._evaluated = self._evaluated.replace_shards(lambda shard: shard.to(dtype=torch.float32))
        return other

    def subsample_subjects(self, max_subject_count: int, generator: torch.Generator) -> Self:
        """Return the objective of a random subsample of at most ``max_subject_count`` subjects."""
        if len(self.cohort) <= max_subject_count:
            return self
        return type(self)(self.model, self.cohort.subsample_subjects(max_subject_count, generator))

    def subsample_by_visit_count(self, visit_count: int, generator: torch.Generator) -> Self:
        """Return the objective of a random subsample with about ``visit_count`` visits; itself if not much larger."""
        cohort = _subsample_by_visit_count(self.cohort, visit_count, generator)
        return self if cohort is self.cohort else type(self)(self.model, cohort)

    def take_subjects(self, subject_indices: Tensor, weights: Tensor | None = None) -> Self:
        """Return the objective of the subjects at ``subject_indices`` (subject,), with ``weights`` (subject,)."""
        return type(self)(self.model, self.cohort.take(subject_indices), weights)

    def build_initialization_objectives(self, generator: torch.Generator) -> Iterator[Self]:
        """Yield the objectives without quadrature whose optima initialize this one."""
        for model in build_initialization_models(self.model):
            cohort = self.cohort
            if model.options.switching:
                cohort = _subsample_by_visit_count(cohort, SURROGATE_VISIT_COUNT, generator)
            yield type(self)(model, cohort)

    def replace_free_mask(self, free: Tensor) -> Self:
        """Return the objective of the coordinates ``free`` (coordinate,). It shares the quadrature nodes."""
        other = copy.copy(self)
        other.free = free
        return other

    def freeze_outcome_params(self, point: Tensor, free: Tensor) -> Self:
        """Return the objective of the gate's coordinates ``free``, with all others fixed at ``point``."""
        frozen = self.replace_free_mask(free)
        frozen._evaluated = self._evaluated.freeze_outcome_params(self._unpack_points(point[None]))
        return frozen

    def adapt(self, point: Tensor, refine: bool = False) -> None:
        """Adapt any quadrature to ``point``."""
        self.full_likelihood.adapt(self.model.unpack_params(point[None]), refine)

    def _unpack_points(self, points: Tensor) -> ModelParams:
        """Return the parameters on the device, in the objective's precision."""
        params = self.model.on_device.unpack_params(self.model.move_to_device(points).to(self.dtype))
        if points.requires_grad and self.model.membership.has_network:
            # Hidden layers that are frozen need no backward pass, which is most of a network's cost.
            for slot in self.model.layout.slots:
                if slot.site.role == "weight" and not self.free[slot.span].any():
                    params[slot.submodel][slot.site.name] = params[slot.submodel][slot.site.name].detach()
        return params

    def _split_batch(self, point_count: int) -> list[slice]:
        element_count = self.model.integrator.estimate_element_count(self._evaluated.shards[0])
        max_batch_size = max(1, WORKING_BYTES * get_size_factor(self.model) // (self.dtype.itemsize * element_count))
        batch_size = -(-point_count // max(1, round(point_count / max_batch_size)))
        return [slice(start, start + batch_size) for start in range(0, point_count, batch_size)]

    def map_tasks[Task, Result](self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
        """Map ``function``, which evaluates this objective, over ``tasks``: in threads if it is on the CPU."""
        return parallel_map(function, tasks) if self.device.type == "cpu" else list(map(function, tasks))

    def _build_sub_batches(self, points: Tensor, differentiate: bool = False) -> list[_SubBatch]:
        points = self.model.move_to_device(points.detach())
        batches = [
            (indices, points[indices].requires_grad_(differentiate)) for indices in self._split_batch(len(points))
        ]
        return [_SubBatch(indices, batch, self._unpack_points(batch)) for indices, batch in batches]

    def _map_sub_batches[Task, Result](
        self, function: Callable[[Task, int], Result], groups: list[Task]
    ) -> list[list[Result]]:
        """Call ``function(group, shard_index)`` for every pair, and return a list over the shards for each group."""
        shard_count = len(self._evaluated.shards)
        results = self.map_tasks(lambda task: function(*task), product(groups, range(shard_count)))
        return [results[start : start + shard_count] for start in range(0, len(results), shard_count)]

    def _get_shard(self, params: ModelParams, shard_index: int) -> Shard:
        return self.model.on_device.integrator.ensure_nodes(params, self._evaluated.shards[shard_index])

    def _compute_shard_term(self, group: _SubBatch, shard_index: int, responsibilities: Tensor | None = None) -> Tensor:
        """Return one shard's term (batch,) of the objective. Shard 0 includes the log prior."""
        model, subjects = self.model.on_device, self._evaluated.subject_slices[shard_index]
        if responsibilities is not None:
            responsibilities = self.model.move_to_device(responsibilities[group.batch_indices, :, subjects])
        terms = model.compute_log_likelihood(group.params, self._get_shard(group.params, shard_index), responsibilities)
        terms = terms if self._device_weights is None else terms * self._device_weights[subjects].to(self.dtype)
        total = terms.sum(1, dtype=torch.float64)
        return total if shard_index else total + model.compute_log_prior(group.points)

    @torch.no_grad()
    def compute_class_posterior(self, points: Tensor) -> Tensor:
        """Return (batch, class, unit)."""

        def run_task(group: _SubBatch, shard_index: int) -> Tensor:
            shard = self._get_shard(group.params, shard_index)
            return compute_unit_posterior(self.model.on_device.integrator, group.params, shard)

        results = self._map_sub_batches(run_task, self._build_sub_batches(points))
        return torch.cat([torch.cat(shard_results, -1) for shard_results in results]).to(points.device)

    def compute_subject_posterior(self, points: Tensor) -> Tensor:
        """Return (batch, class, subject): the class probabilities at the last visit, if classes switch."""
        return self.full_likelihood.select_last_units(self.compute_class_posterior(points))

    def explain_collapse(self) -> list[str]:
        """Return each submodel's hint for avoiding degenerate optima; empty strings where there is none."""
        return [submodel.explain_collapse(self.cohort) for submodel in self.model.submodels]

    @torch.no_grad()
    def is_degenerate(self, points: Tensor) -> Tensor:
        """Return a mask (batch,) of the points at a singularity of the likelihood."""
        batches = [self.model.unpack_params(points[indices].cpu()) for indices in self._split_batch(len(points))]
        return torch.cat([self.full_likelihood.detect_collapse(params) for params in batches])

    @torch.no_grad()
    def compute_value(self, points: Tensor) -> Tensor:
        """Return the objective (batch,)."""
        terms = self._map_sub_batches(self._compute_shard_term, self._build_sub_batches(points))
        return torch.cat([sum_tensors(shard_terms) for shard_terms in terms]).to(points.device)

    @torch.enable_grad()
    def compute_value_and_gradient(
        self, points: Tensor, responsibilities: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the objective (batch,) and its gradient (batch, coordinate).

        With ``responsibilities`` (batch, class, subject), EM's expected log joint replaces the log-likelihood.
        """

        def run_task(group: _SubBatch, shard_index: int) -> Tensor:
            term = self._compute_shard_term(group, shard_index, responsibilities)
            (gradient,) = torch.autograd.grad(term.sum(), group.points, retain_graph=len(self._evaluated.shards) > 1)
            return torch.cat([term.detach()[:, None], gradient], 1)

        stacked = torch.cat(
            [sum_tensors(terms) for terms in self._map_sub_batches(run_task, self._build_sub_batches(points, True))]
        )
        stacked = stacked.to(points.device)
        return stacked[:, 0], stacked[:, 1:] * self.free.to(points.device, non_blocking=True)

    def compute_information(self, point: Tensor) -> Tensor:
        """Return the exact negative Hessian over the free coordinates, (free, free)."""
        gate = self.free & self.model.layout.get_submodel_mask("membership") & self.model.membership.has_network
        rows = point.new_zeros(len(point), len(point))
        rows[self.free & ~gate] = self._compute_information_rows(point, self.free & ~gate)
        if gate.any():
            # A network has most of the coordinates, and its rows need no re-evaluation of the outcomes.
            rows[gate] = torch.where(
                gate, self.freeze_outcome_params(point, gate)._compute_information_rows(point, gate), rows.T[gate]
            )
        rows = rows[self.free][:, self.free]
        return (rows + rows.T) / 2

    @torch.enable_grad()
    def _compute_information_rows(self, point: Tensor, row_mask: Tensor) -> Tensor:
        """Return rows of the negative Hessian: each copy of ``point`` differentiates one coordinate of its gradient."""
        directions = torch.eye(len(point), dtype=torch.float64)[row_mask]
        if not len(directions):
            return directions
        if self.is_dynamic:
            # Finite differences of the exact gradient take a third of the time of autograd over all nodes.
            points = torch.cat([point[None], point + DIFFERENCE_STEP * directions])
            gradients = self.compute_value_and_gradient(points)[1]
            return (gradients[0] - gradients[1:]) / DIFFERENCE_STEP
        batch_indices = self._split_batch(len(directions))[0]
        padded = torch.nn.functional.pad(directions, (0, 0, 0, -len(directions) % batch_indices.stop))
        passes = self.model.move_to_device(padded).split(batch_indices.stop)

        def run_task(pass_slice: slice, shard_index: int) -> Tensor:
            copies = self.model.move_to_device(point).expand_as(passes[0]).clone().requires_grad_()
            term = self._compute_shard_term(_SubBatch(batch_indices, copies, self._unpack_points(copies)), shard_index)
            (gradient,) = torch.autograd.grad(term.sum(), copies, create_graph=True)
            # Not as grad_outputs, whose shape check imports SymPy and takes half a second.
            directional_derivatives = [(gradient * pass_directions).sum() for pass_directions in passes[pass_slice]]
            return torch.cat(
                [torch.autograd.grad(slope, copies, retain_graph=True)[0] for slope in directional_derivatives]
            )

        groups = (
            [slice(0, len(passes))]
            if len(self._evaluated.shards) > 1 or len(passes) < 8
            else _split_in_half(len(passes))
        )
        return -torch.cat([sum_tensors(group) for group in self._map_sub_batches(run_task, groups)])[
            : len(directions)
        ].cpu()

    @torch.no_grad()
    def map_scores(self, point: Tensor, function: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Apply a function on the CPU to each shard's scores (free, subject), which are the subjects' gradients."""
        return self._map_device_scores(point, lambda scores: function(scores.cpu()))

    @torch.no_grad()
    def _map_device_scores(
        self, point: Tensor, function: Callable[[Tensor], Tensor], step: float = 1e-6
    ) -> list[Tensor]:
        """Compute the scores by forward differences."""
        points = torch.cat([point[None], point + step * torch.eye(len(point), dtype=torch.float64)[self.free]])
        batches = [group.params for group in self._build_sub_batches(points)]

        def process_shard(shard_index: int) -> Tensor:
            model, shard = self.model.on_device, self._get_shard(batches[0], shard_index)
            terms = torch.cat(self.map_tasks(lambda params: model.compute_log_likelihood(params, shard), batches))
            return function((terms[1:] - terms[0]).div_(step))

        return self.map_tasks(process_shard, range(len(self._evaluated.shards)))

    def compute_empirical_fisher(self, point: Tensor) -> Tensor:
        """Return the sum of the scores' outer products (free, free), which is positive semidefinite."""
        return sum_tensors(self._map_device_scores(point, lambda scores: scores @ scores.T)).cpu()


def _subsample_by_visit_count(cohort: Cohort, visit_count: int, generator: torch.Generator) -> Cohort:
    subject_count = max(visit_count // 15, visit_count * len(cohort) // len(cohort.visits.time))
    return cohort if len(cohort) <= 1.5 * subject_count else cohort.subsample_subjects(subject_count, generator)


def _split_in_half(count: int) -> list[slice]:
    return [slice(0, count // 2), slice(count // 2, count)]
