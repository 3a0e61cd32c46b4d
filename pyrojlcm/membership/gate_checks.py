"""Checks that a user's module or ``Gate`` subclass can serve as a gate."""

from collections.abc import Callable, Sequence

import torch
from pyro.nn import PyroModule
from torch import Tensor

from pyrojlcm.errors import DataError
from pyrojlcm.submodel.base import Params, Site

RESERVED_NAMES = ("coefficients", "scale")
_WEIGHTS_HINT = "Its weights get the gate's prior: declare them as torch.nn.Parameter or PyroParam, not as PyroSample."


@torch.no_grad()
def check_gate_module(module: torch.nn.Module, input_count: int, G: int) -> None:
    """Reject a float64 ``module`` that fails, is random, mixes subjects, or is undefined at weights of 0."""
    requirement = f"The gate module must map a tensor (subjects, {input_count}) to log-odds (subjects, {G})"
    inputs = torch.linspace(-1, 1, 3 * input_count, dtype=torch.float64).reshape(3, input_count)
    try:
        output = module(inputs)
        shape = tuple(output.shape)
    except (RuntimeError, TypeError, IndexError, AttributeError) as error:
        hint = ". It is run in float64: cast its tensors to the input's dtype." if "dtype" in str(error) else ""
        if hint and any(isinstance(layer, PyroModule) for layer in module.modules()):
            hint += f" {_WEIGHTS_HINT}"  # whose draws keep the dtype of their prior
        raise DataError(f"{requirement}, but it failed: {error}{hint}") from error
    if shape != (3, G):
        raise DataError(f"{requirement}, but for 3 subjects it returned {shape}.")
    if not torch.allclose(module(inputs)[0], output[0], equal_nan=True):
        raise DataError(f"The gate module's output is random. {_WEIGHTS_HINT}")
    if not torch.allclose(module(inputs[[0, 0, 1]])[0], output[0], equal_nan=True):
        raise DataError(
            "The gate module's output for one subject depends on the other subjects. Remove its batch statistics, "
            "such as BatchNorm with track_running_stats=False."
        )
    zeros = {name: torch.zeros_like(weight) for name, weight in module.named_parameters() if weight.requires_grad}
    if not torch.func.functional_call(module, zeros, (inputs,)).isfinite().all():
        raise DataError(
            "The gate module's output is not finite when its weights are 0, the center of their prior. Remove any "
            "division by the weights, such as weight_norm."
        )


def check_weight_sites(gate: torch.nn.Module, sites: Sequence[Site]) -> None:
    """Reject the result of ``gate.declare_weights`` unless each site can become a parameter of ``gate``."""
    class_name = type(gate).__name__
    if not isinstance(sites, Sequence) or not all(isinstance(site, Site) for site in sites):
        raise DataError(f"{class_name}.declare_weights must return a list of Site, got {sites!r}.")
    names, parameter_names = [site.name for site in sites], dict(gate.named_parameters())
    for site in sites:
        if site.classes not in ("common", "each", "contrast") or not (isinstance(site.size, int) and site.size > 0):
            raise DataError(
                f"{class_name}'s site {site.name!r} needs a positive size and classes of 'common', 'each' or "
                f"'contrast', got size={site.size!r} and classes={site.classes!r}."
            )
        is_attribute = site.name not in parameter_names and hasattr(gate, site.name)
        if is_attribute or not site.name.isidentifier() or [*names, *RESERVED_NAMES].count(site.name) > 1:
            raise DataError(
                f"{class_name}'s site name {site.name!r} must be an identifier that differs from the other sites, the "
                f"gate's attributes and {RESERVED_NAMES}."
            )
    if undeclared := [name for name in parameter_names if name not in (*names, *RESERVED_NAMES)]:
        raise DataError(
            f"{class_name} has the torch parameters {undeclared}, which would not be estimated. Declare them in "
            "declare_weights, or pass a torch module as the gate."
        )


@torch.no_grad()
def check_gate_logits(
    class_name: str, compute_logits: Callable[[Params, Tensor], Tensor], sites: Sequence[Site], input_count: int, G: int
) -> None:
    """Reject a ``compute_logits`` that fails, mixes subjects or batch elements, or treats the classes differently."""
    generator, batch_size, subject_count = torch.Generator().manual_seed(0), G + 1, G + 2

    def draw_normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    def evaluate_logits(transform: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        expected_shape = (len(transform(params[sites[0].name])), G, inputs.shape[1])
        requirement = (
            f"{class_name}.compute_logits must return {inputs.dtype} (batch, class, subject) = {expected_shape}"
        )
        try:
            logits = compute_logits({name: transform(value) for name, value in params.items()}, inputs)
            dtype, shape = logits.dtype, tuple(logits.shape)
        except (RuntimeError, TypeError, LookupError, AttributeError) as error:
            raise DataError(f"{requirement}, but it raised {error!r}.") from error
        if (dtype, shape) != (inputs.dtype, expected_shape):
            raise DataError(f"{requirement}, got {dtype} {shape}.")
        if not logits.isfinite().all():
            raise DataError(f"{class_name}.compute_logits must be finite for all weights, including 0, and all inputs.")
        return logits

    params = {site.name: draw_normal(batch_size, 1 if site.classes == "common" else G, site.size) for site in sites}
    inputs = draw_normal(input_count, subject_count)
    logits = evaluate_logits(torch.clone, inputs)
    evaluate_logits(Tensor.float, inputs.float())
    evaluate_logits(torch.zeros_like, inputs)
    if not evaluate_logits(lambda value: value[1:], inputs[:, 1:]).allclose(logits[1:, :, 1:]):
        raise DataError(f"{class_name}.compute_logits must be deterministic, and not mix subjects or batch elements.")
    if not evaluate_logits(lambda value: value.roll(1, 1), inputs).allclose(logits.roll(1, 1)):
        raise DataError(
            f"{class_name}.compute_logits must permute its classes when the class axis of its weights is permuted, "
            "since the classes are renumbered. Declare class-specific weights with classes='contrast' or 'each'."
        )
