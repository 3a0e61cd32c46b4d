"""A variational lower bound on the log-likelihood of a switching model without association."""

from dataclasses import replace

from torch import Tensor

from pyrojlcm.marginalization.integrand import Integrand
from pyrojlcm.marginalization.quadrature import get_nodes
from pyrojlcm.marginalization.shard import Nodes, Shard
from pyrojlcm.marginalization.switching import SwitchingIntegrator
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_ops import sum_tensors

UPDATE_COUNT = 2  # of the Gaussian approximation's class weights


class VariationalIntegrator(SwitchingIntegrator):
    """Replaces the quadrature by one node that needs no adaptation, so it can be evaluated for a batch of starts."""

    def initialize_nodes(self, shard: Shard) -> Nodes:
        nodes = super().initialize_nodes(shard)
        return replace(nodes, partition=self.build_partition(nodes, None), is_adapted=True)

    def adapt_nodes(self, params: ModelParams, shard: Shard, refine: bool = False) -> Shard:
        return shard

    def build_integrand(
        self, params: ModelParams, shard: Shard, nodes: Nodes | None = None, names: list[str] | None = None
    ) -> Integrand:
        """Return the expected log integrand under a Gaussian that is fitted by UPDATE_COUNT updates."""
        marker_names, nodes = [name for name in shard.outcomes if name in self.markers], get_nodes(shard)
        class_log_probs = self.compute_transitions(params, shard).class_probs.clamp(min=1e-100).log()
        class_weights = class_log_probs[:, :, 0].exp()
        for _ in range(UPDATE_COUNT + 1):
            integrand = super().build_integrand(
                params, shard, replace(nodes, class_weights=class_weights), marker_names
            )
            log_density = _compute_expected_log_density(integrand)
            class_weights = (log_density + class_log_probs)[:, :, 0].softmax(1)
        for name in shard.outcomes.keys() - marker_names:
            log_density = (
                log_density + self.outcomes[name].compute_log_density(params[name], shard.outcomes[name])[:, :, None]
            )
        whitened = integrand.whitened
        covariance_trace = whitened.matrix[:, :, :, 1:].square().sum((2, 3))
        entropy_terms = whitened.log_abs_det_jacobian + (self.random_effects.size - covariance_trace) / 2
        return Integrand(integrand.effects, replace(whitened, log_abs_det_jacobian=entropy_terms), log_density, [])


def _compute_expected_log_density(integrand: Integrand) -> Tensor:
    """Average the markers' log densities, which are quadratic in their predictors, over a standard normal node."""
    squares = sum_tensors([factor.predictor.square().sum(2, keepdim=True) for factor in integrand.factors])
    return integrand.constant - squares / 2
