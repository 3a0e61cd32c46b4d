"""The joint latent class model: one Pyro model, and the same density as a pure function."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.events.submodel import Survival
from pyrojlcm.marginalization.closed_form import Integrator
from pyrojlcm.marginalization.profile_entry import EntryExpectation
from pyrojlcm.marginalization.quadrature import QuadratureIntegrator
from pyrojlcm.marginalization.shard import Shard
from pyrojlcm.marginalization.switching import SwitchingIntegrator
from pyrojlcm.markers.submodel import Marker
from pyrojlcm.membership.persistence import Persistence
from pyrojlcm.membership.process import ClassProcess
from pyrojlcm.membership.submodel import Membership
from pyrojlcm.models import distributions
from pyrojlcm.models.factory import build_outcomes
from pyrojlcm.models.options import ModelOptions
from pyrojlcm.models.parameters import ParameterModel
from pyrojlcm.profiles.submodel import Profile
from pyrojlcm.random_effects.submodel import RandomEffects
from pyrojlcm.submodel.base import Scaling
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_ops import logsumexp_classes
from pyrojlcm.submodel.tensor_tree import move_tensors

# Below this the log-likelihood suffers catastrophic cancellation, and rounding error could appear to be an optimum.
MIN_LOG_ENTRY_PROBABILITY = -1e4


class JointModel(ParameterModel):
    """L_i = sum_g pi_g(v_i) f_g(y_i) p_g(x_i) h_g(T_i)^d_i S_g(T_i) / sum_g pi_g(v_i) S_g(entry_i).

    ``forward`` states it in Pyro's terms, and ``compute_log_likelihood`` evaluates it without Pyro's handlers. Both get
    every term from the submodels, through the integrator. The first four arguments, all plain data, define the model.

    Parameters
    ----------
    cohort
        The subjects that ``forward`` observes.
    """

    switching_integrator: type[SwitchingIntegrator] = SwitchingIntegrator

    def __init__(
        self, encoder: Encoder, options: ModelOptions, G: int, scaling: Scaling, cohort: Cohort | None = None
    ) -> None:
        self.encoder, self.scaling, self.cohort = encoder, scaling, cohort
        self.outcomes = build_outcomes(encoder, options, scaling)
        self.markers = tuple(outcome for outcome in self.outcomes if isinstance(outcome, Marker))
        self.survival = next((outcome for outcome in self.outcomes if isinstance(outcome, Survival)), None)
        self.profile = next((outcome for outcome in self.outcomes if isinstance(outcome, Profile)), None)
        self.membership = Membership(encoder.terms.membership, options.gate, G, scaling["membership"])
        self.persistence = Persistence(scaling["clock"]["span"]) if options.switching == "sticky" and G > 1 else None
        self.random_effects = RandomEffects({marker.name: marker.covariance for marker in self.markers})
        super().__init__([self.membership, *self.outcomes, *filter(None, [self.persistence])], options, G)
        self.integrator = self._build_integrator()

    def _build_integrator(self) -> Integrator:
        submodels = self.G, self.membership, self.random_effects, self.outcomes
        if self.options.switching:
            process = ClassProcess(self.encoder, self.persistence, self.options.schedule, self.scaling["clock"])
            return self.switching_integrator(*submodels, process)
        if any(outcome.needs_quadrature for outcome in self.outcomes):
            return QuadratureIntegrator(*submodels, None)
        expectation = self.profile and self.survival and EntryExpectation(self.encoder, self.profile, self.survival)
        return Integrator(*submodels, expectation if expectation and expectation.point_count > 1 else None)

    def forward(self, subsample: Tensor | None = None) -> None:
        """Run the Pyro model, on the subjects at indices ``subsample`` if given."""
        assert self.cohort is not None, "bind a cohort first"
        params, outer_shape = self.sample_params()
        cohort = self.cohort if subsample is None else self.cohort.take(subsample)

        def tabulate(cohort: Cohort, names: list[str] | None = None) -> distributions.Tables:
            shard = self.shard if cohort is self.cohort else self.move_to_device(self.integrator.prepare(cohort, names))
            return self.run_on_device(distributions.tabulate_terms, params, shard)

        tables = tabulate(cohort)
        with pyro.plate("subject", len(self.cohort), subsample=subsample, dim=-1):
            if isinstance(tables, distributions.PathTables):
                path = distributions.sample_class_path(tables, outer_shape)
            else:
                gate = dist.Categorical(logits=distributions.reshape_by_subject(tables.class_logits, outer_shape))
                path = [pyro.sample("class", gate, infer={"enumerate": "parallel"})]
                if tables.class_log_mask is not None:
                    pyro.factor("known_class", distributions.select_class(tables.class_log_mask, outer_shape, path[0]))
            sites = distributions.OutcomeSites(self.integrator, params, outer_shape, cohort, tables, tabulate, path)
            for name, observed in sites.observed.items():
                sites.values[name] = pyro.sample(name, distributions.OutcomeDistribution(sites, name), obs=observed)

    def compute_log_likelihood(
        self, params: ModelParams, shard: Shard, responsibilities: Tensor | None = None
    ) -> Tensor:
        """Return the log-likelihood (batch, subject), with the classes and the random effects marginalized.

        It is a pure function of tensors, which ``torch.compile`` accepts. With ``responsibilities`` (batch, class,
        subject), it returns EM's expectation over the classes instead of their sum.
        """
        integrator = self.integrator
        class_log_probs = integrator.compute_class_log_probs(params, shard)
        outcome_terms, log_entry_survival = shard.frozen_terms or (
            integrator.compute_outcome_terms(params, shard),
            integrator.compute_log_entry_survival(params, shard),
        )
        if responsibilities is None:
            log_likelihood = integrator.sum_classes(params, class_log_probs, outcome_terms, shard)
        else:
            log_likelihood = (responsibilities * (class_log_probs + outcome_terms)).sum(1)
        if log_entry_survival is None:
            return log_likelihood
        log_entry_probability = logsumexp_classes(class_log_probs + log_entry_survival)
        bound = MIN_LOG_ENTRY_PROBABILITY
        return log_likelihood - torch.nn.functional.threshold(log_entry_probability, bound, bound)

    def bind(self, cohort: Cohort) -> JointModel:
        """Return the model that observes ``cohort`` when it is called."""
        return type(self)(self.encoder, self.options, self.G, self.scaling, cohort)

    def __reduce__(self) -> tuple:
        return type(self), (self.encoder, self.options, self.G, self.scaling, self.cohort)

    @cached_property
    @torch.inference_mode(False)
    def shard(self) -> Shard:
        """The tensors of ``cohort``."""
        assert self.cohort is not None
        return self.prepare(self.cohort)

    def prepare(self, cohort: Cohort, end_time: Tensor | None = None) -> Shard:
        """Return a cohort's tensors on the model's device; classes may switch until ``end_time`` (subject,)."""
        return self.move_to_device(self.integrator.prepare(cohort, None, end_time))

    def move_to_device[Tree](self, tree: Tree) -> Tree:
        """Return a structure of tensors that were built on the CPU, on the model's device."""
        return tree if self.options.device == "cpu" else move_tensors(tree, self.options.device)

    @cached_property
    @torch.inference_mode(False)
    def _device_copy(self) -> JointModel:
        model = object.__new__(type(self))
        shared = (self.encoder, self.encoder.model_columns, self.options, self.cohort)
        vars(model).update(move_tensors(vars(self), self.options.device, shared))
        return model

    @property
    def on_device(self) -> JointModel:
        """The model with its constants on ``options.device``. It evaluates shards, but cannot prepare them."""
        return self if self.options.device == "cpu" else self._device_copy

    def run_on_device[Result](self, function: Callable[..., Result], params: ModelParams, *args: Any) -> Result:
        """Return ``function(integrator, params, *args)`` on the CPU, for ``args`` that are on the model's device."""
        result = function(self.on_device.integrator, self.move_to_device(params), *args)
        return result if self.options.device == "cpu" else move_tensors(result, "cpu")

    def build_variant(self, G: int | None = None, **options: Any) -> JointModel:
        """Return the model with other options; a different ``G`` drops ``fixed`` and ``priors``."""
        if G not in (None, self.G):
            options = {"fixed": {}, "priors": {}} | options
        return JointModel(self.encoder, replace(self.options, **options), G or self.G, self.scaling)

    def without_network(self) -> JointModel:
        if not self.membership.has_network:
            return self
        return self.build_variant(gate=self.membership.gate.without_network())
