"""Variational inference with any Pyro autoguide, on the posterior whitened by its Laplace approximation."""

import math
from collections.abc import Callable
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide
from pyro.infer.importance import vectorized_importance_weights
from pyro.optim import ClippedAdam
from torch import Tensor
from tqdm import tqdm

from pyrojlcm.common.messages import format_suggestion
from pyrojlcm.errors import DataError
from pyrojlcm.inference.pyro_state import GeneratorMode, isolate_pyro_state
from pyrojlcm.inference.reparameterization import WhitenedPosterior

STEP_COUNT, PARTICLE_COUNT = 600, 16
INITIAL_LEARNING_RATE, FINAL_LEARNING_RATE = 0.05, 0.002
SITE = "whitened_parameters"

type GuideFactory = Callable[[Callable[[], Any]], Any]


def get_guide_factory(guide: Any) -> GuideFactory:
    """Return ``guide`` if it builds a guide from a model, or the class in ``pyro.infer.autoguide`` that it names."""
    if isinstance(guide, str):
        names = [name for name in autoguide.__all__ if name.startswith("Auto")]
        if guide not in names:
            raise DataError(f"guide={guide!r} is not a class in pyro.infer.autoguide.{format_suggestion(guide, names)}")
        return getattr(autoguide, guide)
    if not callable(guide) or isinstance(guide, torch.nn.Module):
        raise DataError(f"guide must be an autoguide class such as AutoNormal, not a {type(guide).__name__} instance.")
    return guide


def _sample_site(size: int) -> Tensor:
    # The default dtype, since some guides build their layers in it. The masked prior only initialises the guide.
    return pyro.sample(SITE, dist.Normal(torch.zeros(size), 1.0).mask(False).to_event(1))


def classify_guide(guide_factory: GuideFactory) -> Literal["point", "laplace", "distribution"]:
    """Return what the guides of ``guide_factory`` approximate the posterior with, by building one for a toy model."""
    hint = "Use a class that needs no argument but the model, such as AutoNormal."
    with isolate_pyro_state(), GeneratorMode(torch.Generator()):
        try:
            guide = guide_factory(lambda: _sample_site(2))
            first_sites, second_sites = guide(), guide()
        except (TypeError, NotImplementedError) as error:
            raise DataError(f"guide cannot be built from the model alone ({error}). {hint}") from error
    if not first_sites:
        raise DataError(f"guide={type(guide).__name__} samples no parameter. {hint}")
    if isinstance(guide, autoguide.AutoLaplaceApproximation):
        return "laplace"
    return "point" if torch.equal(first_sites[SITE], second_sites[SITE]) else "distribution"


def sample_laplace(
    target: WhitenedPosterior, draw_count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, str]:
    """Return the results of ``sample_guide`` for the Laplace approximation by which ``target`` is whitened.

    Pyro's own method needs second derivatives by autograd, which the objective does not provide.
    """
    whitened = torch.randn(draw_count, target.posterior.size, dtype=torch.float64, generator=generator)
    log_weights = target.compute_log_density(whitened) + whitened.square().sum(1) / 2
    return target.unwhiten(whitened), log_weights.nan_to_num(-math.inf), autoguide.AutoLaplaceApproximation.__name__


def sample_guide(
    target: WhitenedPosterior, guide_factory: GuideFactory, draw_count: int, generator: torch.Generator, bar: tqdm
) -> tuple[Tensor, Tensor, str]:
    """Fit a guide to the posterior, and draw from it.

    Returns
    -------
    positions : (draw, free coordinate)
    log_weights : (draw,), the log density of the posterior minus that of the guide, up to a constant
    guide_name
    """
    size = target.posterior.size

    def model() -> None:
        whitened = _sample_site(size)
        log_densities = target.compute_log_density(whitened.reshape(-1, size).double())
        pyro.factor("posterior", log_densities.reshape(whitened.shape[:-1]), has_rsample=True)

    decay = (FINAL_LEARNING_RATE / INITIAL_LEARNING_RATE) ** (1 / STEP_COUNT)
    elbo = Trace_ELBO(num_particles=PARTICLE_COUNT, vectorize_particles=True, max_plate_nesting=0)
    with isolate_pyro_state(), GeneratorMode(generator), torch.enable_grad():
        guide = guide_factory(model)
        guide()  # creates its parameters outside the plate of particles
        svi = SVI(model, guide, ClippedAdam({"lr": INITIAL_LEARNING_RATE, "lrd": decay}), elbo)
        for _ in range(STEP_COUNT):
            svi.step()
            bar.update()
        with torch.no_grad():
            log_weights, trace, _ = vectorized_importance_weights(
                model, guide, num_samples=draw_count, max_plate_nesting=0
            )
    whitened = trace.nodes[SITE]["value"].detach().expand(draw_count, size).double()
    return target.unwhiten(whitened), log_weights.double().nan_to_num(-math.inf), type(guide).__name__
