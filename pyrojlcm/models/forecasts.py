"""Posterior quantities of one shard. A forecast is prepared once from the cohort, and evaluated for many draws."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.ties import compute_tie_tolerance
from pyrojlcm.events.incidence import CommonGrid
from pyrojlcm.events.submodel import Survival
from pyrojlcm.marginalization.closed_form import Integrator
from pyrojlcm.marginalization.shard import Shard
from pyrojlcm.marginalization.switching import SwitchingIntegrator
from pyrojlcm.models.incidence import SubjectGrid
from pyrojlcm.models.joint import JointModel
from pyrojlcm.submodel.params import ModelParams, get_batch_size
from pyrojlcm.submodel.tensor_ops import gather_last_dim
from pyrojlcm.submodel.tensor_tree import move_tensors

type Forecast[Result] = Callable[[Integrator, ModelParams], Result]  # both on the model's device


def compute_unit_posterior(integrator: Integrator, params: ModelParams, shard: Shard) -> Tensor:
    """Return the class probabilities (batch, class, unit): by subject, or under switching by visit."""
    posterior = integrator.compute_class_posterior(params, shard)
    return posterior[..., shard.chain.occasions.is_unit] if shard.chain else posterior


def compute_effects_moments(integrator: Integrator, params: ModelParams, shard: Shard, marker_name: str) -> Tensor:
    """Return the posterior mean and variance of a marker's random effects, stacked as (2, batch, effect, subject)."""
    class_probs, means, covariance = integrator.compute_effects_posterior(params, shard, marker_name)
    weights, variances = class_probs[:, :, None], covariance.diagonal(dim1=2, dim2=3).mT
    mean = (weights * means).sum(1)
    moments = torch.stack([mean, (weights * (variances + (means - mean[:, None]).square())).sum(1)])
    return moments[..., shard.chain.is_first] if shard.chain else moments


def _extend_chain(model: JointModel, cohort: Cohort, shard: Shard, end_time: Tensor) -> Shard:
    """Return the shard with its classes also drawn at the planned visits before ``end_time`` (subject,)."""
    integrator = model.on_device.integrator
    if not isinstance(integrator, SwitchingIntegrator) or (cohort.events and (end_time <= cohort.events.time).all()):
        return shard
    return integrator.transfer_nodes(shard, model.prepare(cohort, end_time))


def build_risk_forecast(
    model: JointModel, cohort: Cohort, shard: Shard, node_params: ModelParams, landmark: float, times: Tensor
) -> Forecast[Tensor]:
    """Return the forecast of the risks (batch, cause, time, subject) of a cohort that is truncated at ``landmark``."""
    assert model.survival is not None
    if model.survival.design.clock is None:
        common_grid = model.move_to_device(CommonGrid.build(model.survival, landmark, times))
        covariates = shard.outcomes[Survival.name].exit.covariates

        def compute_common_risks(integrator: Integrator, params: ModelParams) -> Tensor:
            survival, class_probs = model.on_device.survival, integrator.compute_class_posterior(params, shard)
            assert survival is not None
            return common_grid.compute_risks(survival, params[Survival.name], covariates, class_probs)

        return compute_common_risks
    history = _extend_chain(model, cohort, shard, times.new_tensor(landmark))
    grid = model.move_to_device(SubjectGrid.build(model, cohort, history, landmark, times))
    if grid is None:
        shape = len(model.survival.causes), len(times), len(cohort)
        return lambda _, params: times.new_zeros(get_batch_size(params), *shape)
    partition = grid.build_partition(model.on_device.integrator, node_params, history)
    return lambda integrator, params: grid.compute_risks(integrator, params, history, partition)


def build_marker_forecast(
    model: JointModel, cohort: Cohort, shard: Shard, marker_index: int, subject: Tensor, time: Tensor
) -> Forecast[list[Tensor]]:
    """Return the forecast of a marker's class probabilities, means and variances, each (batch, class or 1, row)."""
    name, occasion = model.markers[marker_index].name, subject
    if shard.chain is not None:
        # Include the class draw of a planned visit at exactly ``time``.
        time_after = time + 1e-5 * model.scaling["clock"]["span"] + 3 * compute_tie_tolerance(time)
        end_time = time.new_full((len(cohort),), -torch.inf).scatter_reduce(0, subject, time_after, "amax")
        shard = _extend_chain(model, cohort, shard, end_time)
        assert shard.chain is not None
        occasion = move_tensors(shard.chain.occasions, "cpu").find_latest(subject, time, inclusive=True)
    designs = model.encoder.build_marker_design(cohort, marker_index, subject, time)
    occasion, fixed, random = model.move_to_device([occasion, *(design.T.contiguous() for design in designs)])
    random_products = (random[:, None] * random).flatten(0, 1)

    def compute_moments(integrator: Integrator, params: ModelParams) -> list[Tensor]:
        class_probs, effects, covariance = integrator.compute_effects_posterior(params, shard, name)
        fixed_predictor = integrator.markers[name].compute_natural_params(params[name]).coefficients @ fixed
        mean = fixed_predictor + (gather_last_dim(effects, occasion) * random).sum(2)
        variance = (gather_last_dim(covariance.flatten(2, 3), occasion) * random_products).sum(2)
        return [gather_last_dim(class_probs, occasion), mean, variance.clamp(min=0)]

    return compute_moments
