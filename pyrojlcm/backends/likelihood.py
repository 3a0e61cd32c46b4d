"""A model conditioned on a cohort: the map over its shards, with parameters and results on the CPU."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from pyrojlcm.backends.shards import get_size_factor, split_subjects
from pyrojlcm.common.threads import parallel_map
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.time_terms import substitute_follow_up_hazard
from pyrojlcm.marginalization.closed_form import Integrator
from pyrojlcm.marginalization.shard import Shard
from pyrojlcm.marginalization.switching import get_chain
from pyrojlcm.models import forecasts
from pyrojlcm.models.joint import JointModel
from pyrojlcm.models.sampling import OutcomeSampler
from pyrojlcm.submodel.base import Flag
from pyrojlcm.submodel.params import ModelParams, take_first_element
from pyrojlcm.submodel.tensor_tree import move_tensors
from pyrojlcm.submodel.time_points import Occasions

MAX_QUADRATURE_ERROR = 0.3  # total error above which a flag is raised


class Likelihood:
    """Every result is conditional on exactly the cohort's data.

    To exclude the outcome, bind a cohort without events; to predict from a landmark, bind a cohort truncated at the
    landmark, with every subject censored there. Until ``adapt`` is called, each call adapts any quadrature nodes to
    the first element of its batch.

    Attributes
    ----------
    subject_slices, shards
        Each shard's range of subjects, and its tensors on the model's device.
    """

    def __init__(self, model: JointModel, cohort: Cohort) -> None:
        self.model, self.cohort, self.subject_slices = model, cohort, split_subjects(model, cohort)
        self._set_shards(parallel_map(model.prepare, self._split_cohort()))

    def _split_cohort(self) -> list[Cohort]:
        if len(self.subject_slices) == 1:
            return [self.cohort]
        return [self.cohort.slice_subjects(subjects.start, subjects.stop) for subjects in self.subject_slices]

    def _set_shards(self, shards: list[Shard], node_params: ModelParams | None = None) -> Self:
        self.shards, self._node_params = shards, node_params
        self._cache: dict[str, tuple[Hashable, Any]] = {}
        return self

    def __reduce__(self) -> tuple:
        return _restore_likelihood, (self.model, self.cohort, self._node_params)

    def replace_model(self, model: JointModel) -> Self:
        """Bind the cohort to a model with another gate or G. Without quadrature, the outcomes' tensors are shared."""
        if self.model.options.needs_quadrature or model.options.device != "cpu":
            return type(self)(model, self.cohort)
        other = copy.copy(self)
        other.model, pairs = model, zip(self.shards, self._split_cohort(), strict=True)
        return other._set_shards(parallel_map(lambda pair: model.integrator.prepare_classes(*pair), pairs))

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def split_by_shard(self) -> list[Self]:
        """Return each shard's likelihood, which shares its tensors."""
        likelihoods = []
        for cohort, shard in zip(self._split_cohort(), self.shards, strict=True):
            other = object.__new__(type(self))
            other.model, other.cohort, other.subject_slices = self.model, cohort, [slice(0, len(cohort))]
            likelihoods.append(other._set_shards([shard], self._node_params))
        return likelihoods

    def replace_shards(self, function: Callable[[Shard], Shard]) -> Self:
        """Return the likelihood of the shards that ``function`` returns."""
        return copy.copy(self)._set_shards(parallel_map(function, self.shards), self._node_params)

    def freeze_outcome_params(self, params: ModelParams) -> Self:
        """Return a likelihood that assumes that only the gate's parameters differ from ``params`` (batch size 1)."""
        integrator, params = self.model.on_device.integrator, self.model.move_to_device(params)
        return self.replace_shards(
            lambda shard: integrator.freeze_outcome_terms(params, integrator.ensure_nodes(params, shard))
        )

    def adapt(self, params: ModelParams, refine: bool = False) -> None:
        """Adapt any quadrature nodes to one point; with ``refine``, estimate their error and add nodes as needed."""
        if self.model.options.needs_quadrature:
            integrator, device_params = self.model.on_device.integrator, self.model.move_to_device(params)
            shards = parallel_map(lambda shard: integrator.adapt_nodes(device_params, shard, refine), self.shards)
            self._set_shards(shards, take_first_element(params))

    @property
    def elements_per_evaluation(self) -> int:
        """Approximate working-array elements per batch element, from which callers derive their batch size."""
        element_count = sum(map(self.model.integrator.estimate_element_count, self.shards))
        return max(1, element_count // get_size_factor(self.model))

    def _get_cached[Value](self, name: str, key: Hashable, build: Callable[[], Value]) -> Value:
        """Return what ``build`` prepares for successive batches of draws. It is valid while the nodes are."""
        if self._node_params is None and self.model.options.needs_quadrature:
            return build()
        if (entry := self._cache.get(name)) is None or entry[0] != key:
            entry = self._cache[name] = key, build()
        return entry[1]

    def map_shards(self, function: Callable[[Any, ModelParams, Shard], Tensor], params: ModelParams) -> Tensor:
        """Concatenate ``function(integrator, params, shard)``, each (..., unit), over the shards."""

        def evaluate(integrator: Integrator, params: ModelParams, shard: Shard) -> Tensor:
            return function(integrator, params, integrator.ensure_nodes(params, shard))

        return _concatenate(parallel_map(lambda shard: self.model.run_on_device(evaluate, params, shard), self.shards))

    def compute_log_likelihood(self, params: ModelParams) -> Tensor:
        """Return the log-likelihood (batch, subject)."""
        return self.map_shards(lambda _, *args: self.model.on_device.compute_log_likelihood(*args), params)

    def compute_class_posterior(self, params: ModelParams) -> Tensor:
        """Return the posterior class probabilities (batch, class, unit), for the units of ``get_units``."""
        return self.map_shards(forecasts.compute_unit_posterior, params)

    def compute_subject_posterior(self, params: ModelParams) -> Tensor:
        """Return one set of class probabilities per subject, (batch, class, subject): the last, if classes switch."""
        return self.select_last_units(self.compute_class_posterior(params))

    def select_last_units(self, posterior: Tensor) -> Tensor:
        """Select each subject's last unit from (..., unit)."""
        return (
            posterior[..., self.get_units()[0].bincount().cumsum(0) - 1] if self.model.options.switching else posterior
        )

    @cached_property
    def occasions(self) -> Occasions:
        """The cohort's occasions under switching."""
        chains = [move_tensors(get_chain(shard).occasions, "cpu") for shard in self.shards]
        pairs = zip(chains, self.subject_slices, strict=True)
        visit = torch.cat([chain.visit for chain in chains])
        return Occasions(
            torch.cat([chain.subject + subjects.start for chain, subjects in pairs]),
            torch.cat([chain.time for chain in chains]),
            torch.where(visit < 0, -1, (visit >= 0).cumsum(0) - 1),
            torch.cat([chain.step for chain in chains]),
        )

    def get_units(self) -> tuple[Tensor, Tensor | None]:
        """Return each unit's subject index, and its time if classes are defined by visit and not by subject."""
        if not self.model.options.switching:
            return torch.arange(len(self.cohort)), None
        is_unit = self.occasions.is_unit
        return self.occasions.subject[is_unit], self.occasions.time[is_unit]

    def _run_forecasts[Result](
        self,
        key: tuple,
        build: Callable[[Cohort, Shard, ModelParams, slice], Callable[..., Result]],
        params: ModelParams,
    ) -> list[Result]:
        """Build a forecast for each shard, unless ``key`` is that of the previous call, and evaluate them."""
        node_params = self.model.move_to_device(self._node_params or take_first_element(params))

        def build_forecast(cohort: Cohort, shard: Shard, subjects: slice) -> Callable[..., Result]:
            return build(
                cohort, self.model.on_device.integrator.ensure_nodes(node_params, shard), node_params, subjects
            )

        def build_all() -> list[Callable[..., Result]]:
            tasks = zip(self._split_cohort(), self.shards, self.subject_slices, strict=True)
            return parallel_map(lambda task: build_forecast(*task), tasks)

        return parallel_map(
            lambda forecast: self.model.run_on_device(forecast, params), self._get_cached(key[0], key, build_all)
        )

    def compute_incidence(self, params: ModelParams, landmark: float, times: Tensor) -> Tensor:
        """Return the risk of each cause in (landmark, time], as (batch, cause, time, subject), for increasing times.

        The cohort must be truncated at the landmark.
        """

        def build(cohort: Cohort, shard: Shard, node_params: ModelParams, _: slice) -> forecasts.Forecast[Tensor]:
            return forecasts.build_risk_forecast(self.model, cohort, shard, node_params, landmark, times)

        return _concatenate(self._run_forecasts(("incidence", landmark, tuple(times.tolist())), build, params))

    def compute_marker_moments(
        self, params: ModelParams, marker: int, subject: Tensor, time: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a marker's noise-free latent value at (row,) subject indices and times, as a Gaussian mixture.

        The results are the class probabilities, means and variances, each (batch, class or 1, row).
        """

        def select_rows(subjects: slice) -> Tensor:
            return ((subjects.start <= subject) & (subject < subjects.stop)).nonzero()[:, 0]

        def build(cohort: Cohort, shard: Shard, _: ModelParams, subjects: slice) -> forecasts.Forecast[list[Tensor]]:
            rows = select_rows(subjects)
            return forecasts.build_marker_forecast(
                self.model, cohort, shard, marker, subject[rows] - subjects.start, time[rows]
            )

        key = "marker", marker, subject.numpy().tobytes(), time.numpy().tobytes()
        moments = [_concatenate(moment) for moment in zip(*self._run_forecasts(key, build, params), strict=True)]
        if len(self.shards) > 1:
            order = torch.cat([select_rows(subjects) for subjects in self.subject_slices]).argsort()
            moments = [moment[..., order] for moment in moments]
        return moments[0], moments[1], moments[2]

    def compute_effects_moments(self, params: ModelParams, marker: int) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and variance of a marker's random effects, each (batch, subject, effect)."""
        name = self.model.markers[marker].name
        mean, variance = self.map_shards(partial(forecasts.compute_effects_moments, marker_name=name), params).mT
        return mean, variance

    def _get_sampler(self, params: ModelParams) -> OutcomeSampler:
        """Return the sampler. It runs on the CPU and on the whole cohort, so that a seed gives the same draws."""
        node_params = self._node_params or take_first_element(params)
        return self._get_cached(
            "sampler", None, lambda: OutcomeSampler(self.model.integrator, self.cohort, node_params)
        )

    def replicate(self, params: ModelParams, generator: torch.Generator) -> dict[str, Tensor]:
        """Draw outcomes for predictive checks, as ``OutcomeSampler.replicate`` describes."""
        return self._get_sampler(params).replicate(params, generator)

    def simulate(self, params: ModelParams, generator: torch.Generator) -> Cohort:
        """Draw one new cohort (batch size 1) with these subjects' covariates, entry times and visits."""
        return self._get_sampler(params).simulate(params, generator)

    def detect_collapse(self, params: ModelParams) -> Tensor:
        """Return a mask (batch,) of the parameters at a singularity, where the likelihood is unbounded."""
        posterior = self.compute_subject_posterior(params)
        masks = [item.detect_collapse(params[item.name], self.cohort, posterior) for item in self.model.submodels]
        return torch.stack(masks).any(0)

    def collect_flags(self, params: ModelParams) -> list[Flag]:
        """Return flags for boundary or unidentified estimates in one fit (batch size 1)."""
        posterior = self.compute_subject_posterior(params)
        cohort = substitute_follow_up_hazard(self.model.encoder.model_columns, self.cohort)
        flags = [
            flag for item in self.model.submodels for flag in item.collect_flags(params[item.name], cohort, posterior)
        ]
        errors = torch.cat([shard.get_quadrature_errors() for shard in self.shards])
        if errors.norm() > MAX_QUADRATURE_ERROR:
            message = (
                "The random effects could not be integrated accurately "
                f"(by up to {errors.max():.2g} for one subject), so the log-likelihood is approximate. "
                "Use fewer random effects or classes."
            )
            flags.append(Flag("quadrature", message))
        return flags


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), -1)


def _restore_likelihood(model: JointModel, cohort: Cohort, node_params: ModelParams | None) -> Likelihood:
    likelihood = Likelihood(model, cohort)
    if node_params is not None:
        likelihood.adapt(node_params, refine=True)
    return likelihood
