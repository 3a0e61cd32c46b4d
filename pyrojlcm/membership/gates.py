"""Gates: Pyro modules that map a subject's covariates to prior class probabilities."""

import copy
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from pyro.nn import PyroModule, PyroSample, pyro_method
from torch import Tensor

from pyrojlcm.errors import DataError
from pyrojlcm.membership.gate_checks import check_gate_logits, check_gate_module, check_weight_sites
from pyrojlcm.membership.gate_inputs import GateInputEncoder
from pyrojlcm.membership.module_copy import copy_without_pyro_effects
from pyrojlcm.submodel.base import Params, Prepared, Site
from pyrojlcm.submodel.configurable import Configurable

MAX_WEIGHTS = 2000  # the exact Hessian is dense
CENTER_SUFFIX = "@center"  # key suffix of the parameters at which a network is linearized
_MODULE_LOCK = threading.Lock()  # functional_call swaps a module's weights while it runs


class Gate(Configurable, PyroModule):
    """Log-odds of the classes: an intercept, a linear term if ``linear``, and ``scale`` times a network's output.

    A subclass defines the network by ``declare_weights`` and ``compute_logits``. ``fit`` takes an instance as ``gate``.

    Parameters
    ----------
    scale
        The factor of the network's output. By default it is estimated, and may be zero, which removes the network.
    """

    linear = True
    _attribute_by_argument: ClassVar[dict[str, str]] = {"scale": "given_scale"}  # `scale` is the fitted parameter

    def __init__(self, scale: float | None = None) -> None:
        super().__init__(name="membership")
        if scale is not None and not (isinstance(scale, int | float) and 0 < scale < float("inf")):
            raise DataError(f"The gate's scale must be a positive number, or None to estimate it, got scale={scale!r}.")
        self.given_scale = scale

    def declare_weights(self, input_count: int, G: int) -> Sequence[Site]:
        """Return the network's parameters, which keep their normal priors in every mode."""
        return ()

    def compute_logits(self, params: Params, inputs: Tensor) -> Tensor:
        """Return the network's log-odds (batch, class, unit) for standardized ``inputs`` (input, unit).

        Each of ``params`` is (batch, class, size), with a class axis of length 1 for a ``"common"`` site.
        """
        raise DataError(f"{type(self).__name__} declares weights, so it must define compute_logits(params, inputs).")

    def declare_network_sites(self, input_count: int, G: int) -> tuple[Site, ...]:
        """Return the sites of the scale and the weights; none for a gate without a network."""
        sites = self.declare_weights(input_count, G)
        if not self.is_builtin:
            check_weight_sites(self, sites)
        sites = [replace(site, role="weight") if site.role == "parameter" else site for site in sites]
        if not sites:
            return ()
        copy_counts = {"common": 1, "each": G, "contrast": G - 1}
        weight_count = sum(site.size * copy_counts[site.classes] for site in sites if site.role == "weight")
        if weight_count > MAX_WEIGHTS:
            raise DataError(
                f"The gate has {weight_count} weights, and the limit is {MAX_WEIGHTS}: use a smaller network."
            )
        if not self.is_builtin:
            check_gate_logits(type(self).__name__, self.compute_logits, sites, input_count, G)
        if self.given_scale is None:
            return Site("scale", 1, "common", prior_sd=2.0, start=1.0, unsigned=True, role="penalty"), *sites
        return Site("scale", 1, "common", start=self.given_scale, role="constant"), *sites

    def compute_network_logits(self, params: Params, inputs: Tensor) -> Tensor:
        """Return ``compute_logits`` times the scale."""
        return params["scale"] * self.compute_logits(params, inputs)

    def without_network(self) -> Gate:
        return LogisticGate() if self.linear else ConstantGate()

    def compute_class_log_probs(self, params: Params, prepared: Prepared) -> Tensor:
        """Return the log class probabilities, (batch, class, unit), or (batch, class, 1) without inputs."""
        logits = params["coefficients"] @ prepared["design"]
        if "scale" + CENTER_SUFFIX in params:
            logits = logits + self._compute_linearized_logits(params, prepared["inputs"])
        elif "scale" in params:
            logits = logits + self.compute_network_logits(params, prepared["inputs"])
        return logits.log_softmax(1)

    def _compute_linearized_logits(self, params: Params, inputs: Tensor, step: float = 1e-5) -> Tensor:
        # The Laplace approximation is accurate for a linearized network's outputs, but not for the nonlinear network's.
        center = {
            name.removesuffix(CENTER_SUFFIX): value for name, value in params.items() if name.endswith(CENTER_SUFFIX)
        }
        perturbed = {name: value + step * (params[name] - value) for name, value in center.items()}
        center_logits = self.compute_network_logits(center, inputs)
        return center_logits + (self.compute_network_logits(perturbed, inputs) - center_logits) / step

    def with_priors(self, priors: dict[str, TorchDistribution]) -> Gate:
        """Copy the gate, with its parameters as ``PyroSample`` attributes."""
        gate = copy.deepcopy(self)
        gate.sampled = tuple(priors)
        for name, prior in priors.items():
            setattr(gate, name, PyroSample(prior))
        return gate

    @pyro_method
    def sample_params(self) -> Params:
        """Sample the parameters of a gate from ``with_priors``."""
        return {name: getattr(self, name) for name in self.sampled}

    def with_params(self, params: Params, encoder: GateInputEncoder, input_names: tuple[str, ...]) -> Gate:
        """Copy the gate, with ``params`` (draw, class or 1, size) as its parameters, so that it can be called."""
        gate = copy.deepcopy(self)
        gate.encoder, gate.input_names = copy.deepcopy(encoder), input_names
        for name, value in params.items():
            gate.register_parameter(name, torch.nn.Parameter(value.detach().clone()))
        return gate

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the class probabilities (..., class) at inputs (..., input) in the user's units."""
        # Not as attributes, which would register the parameters in Pyro's global store.
        params: Params = dict(self.named_parameters(recurse=False))
        if not params:
            raise DataError("This gate has no parameters yet. Pass it to fit, and call the result's gate_module.")
        inputs = torch.as_tensor(inputs).to(params["coefficients"])
        if inputs.shape[-1:] != (len(self.input_names),):
            raise DataError(
                f"The gate takes inputs (..., {len(self.input_names)}) for {list(self.input_names)}, "
                f"got {tuple(inputs.shape)}."
            )
        rows = inputs.reshape(inputs.shape[:-1].numel(), inputs.shape[-1])
        probabilities = self.compute_class_log_probs(params, self.encoder(rows)).exp().mean(0).T
        return probabilities.expand(len(rows), -1).reshape(*inputs.shape[:-1], probabilities.shape[1])


class ConstantGate(Gate):
    """Class probabilities that are the same for all subjects."""

    label = "constant"
    linear = False


class LogisticGate(Gate):
    """Multinomial logistic regression, as in lcmm."""

    label = "logistic"


class NeuralGate(Gate):
    """The logistic gate plus a penalized tanh network.

    Parameters
    ----------
    hidden
        Units in each hidden layer.
    scale
        Prior standard deviation of the output weights. By default it is chosen from the data, and may be zero,
        which leaves the logistic gate.
    """

    label = "neural"
    FIRST_LAYER_PRIOR_SD = 3.0  # a unit's transition then spans about a third of an input's SD

    def __init__(self, hidden: Sequence[int] = (10,), scale: float | None = None) -> None:
        super().__init__(scale)
        layer_sizes = (hidden,) if isinstance(hidden, int) else tuple(hidden)
        if not layer_sizes or not all(isinstance(layer_size, int) and layer_size > 0 for layer_size in layer_sizes):
            raise DataError(f"hidden must be the positive size of each layer, such as (10,), got hidden={hidden!r}.")
        self.hidden = layer_sizes

    def declare_weights(self, input_count: int, G: int) -> Sequence[Site]:
        sizes = [(fan_in + 1) * fan_out for fan_in, fan_out in pairwise((input_count, *self.hidden))]
        layers = [Site(f"layer{depth}", size, "common") for depth, size in enumerate(sizes, 1)]
        return *layers, Site("output", self.hidden[-1], "contrast")

    def compute_network_logits(self, params: Params, inputs: Tensor) -> Tensor:
        # Scaling the output weights costs less than scaling the output.
        return self.compute_logits(params | {"output": params["scale"] * params["output"]}, inputs)

    def compute_logits(self, params: Params, inputs: Tensor) -> Tensor:
        activations = inputs
        for depth, layer_size in enumerate(self.hidden, 1):
            fan_in = activations.shape[-2]
            layer = params[f"layer{depth}"].reshape(-1, layer_size, fan_in + 1)
            layer = layer * ((self.FIRST_LAYER_PRIOR_SD if depth == 1 else 1.0) / fan_in**0.5)
            weights, bias = layer.split([fan_in, 1], -1)
            activations = torch.baddbmm(bias, weights, activations.expand(len(layer), -1, -1)).tanh()
        return params["output"] @ activations


class ModuleGate(Gate):
    """A user's torch module, from standardized inputs (subject, input) to log-odds (subject, class).

    Its trainable parameters are re-estimated on a copy; frozen parameters and buffers are kept.
    """

    label = "custom"
    linear = False

    def __init__(self, module: torch.nn.Module, scale: float | None = None) -> None:
        super().__init__(scale)
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise DataError("The gate module has a lazy layer without weights. Specify the layer's input size.")
        # In a tuple, so that Pyro does not register the module's parameters in the global store.
        self.wrapped = (copy_without_pyro_effects(module).double().eval(),)
        parameters = self.wrapped[0].named_parameters()
        self.shapes = {name: weight.shape for name, weight in parameters if weight.requires_grad}

    def get_config(self) -> dict[str, Any]:
        """Return the arguments other than the module, which is not saved."""
        return {"scale": self.given_scale}

    def declare_weights(self, input_count: int, G: int) -> Sequence[Site]:
        with _MODULE_LOCK:
            check_gate_module(self.wrapped[0], input_count, G)
        size = sum(shape.numel() for shape in self.shapes.values())
        # Classes are permuted by this matrix, since the module's output layer is unknown.
        order = Site("order", G, "each", start=torch.eye(G).tolist(), role="constant")
        return Site("weights", size, "common"), order

    def compute_network_logits(self, params: Params, inputs: Tensor) -> Tensor:
        def call_module(flat_weights: Tensor) -> Tensor:
            chunks = flat_weights.split([shape.numel() for shape in self.shapes.values()])
            weights = {name: chunk.reshape(self.shapes[name]) for name, chunk in zip(self.shapes, chunks, strict=True)}
            return torch.func.functional_call(module, constants | weights, (inputs.T,))

        module = self.wrapped[0]
        # A compiled graph takes the weights as inputs and does not modify the module.
        with nullcontext() if torch.compiler.is_dynamo_compiling() else _MODULE_LOCK:
            # Frozen parameters and buffers take the precision and device of the evaluation.
            constants = {
                name: tensor.to(inputs) if tensor.is_floating_point() else tensor.to(inputs.device)
                for name, tensor in (*module.named_parameters(), *module.named_buffers())
                if name not in self.shapes
            }
            return params["order"] @ torch.vmap(call_module)((params["scale"] * params["weights"])[:, 0]).mT

    def __repr__(self) -> str:
        return f"ModuleGate({type(self.wrapped[0]).__name__})"


BUILTIN_GATES = (NeuralGate, LogisticGate, ConstantGate)
