"""Every option of ``fit``. A field here gives its validation, documentation, flag, setting and saved value.

The command line's help imports this module, so it must not import torch.
"""

# ruff: noqa: RUF009 (declare_option returns a dataclass field)

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pyrojlcm.common.limits import MAX_DRAWS
from pyrojlcm.common.option_types import (
    BOOLEAN,
    KNOTS,
    MAPPING,
    TIMES,
    Knots,
    OptionType,
    build_choice_type,
    build_integer_type,
    declare_option,
    get_options,
)

if TYPE_CHECKING:
    from pyrojlcm.events.baseline_hazard import BaselineHazard
    from pyrojlcm.membership.gates import Gate

MAX_STARTS, MAX_CHAINS = 10_000, 256


@dataclass(frozen=True)
class ModelOptionFields:
    """The options that define a model, with one entry per cause or per marker where they may differ."""

    mode: str = declare_option(
        build_choice_type("map", "mle", "bayes"), "Weak data-scaled priors, flat priors, or the full posterior."
    )
    gate: Gate = declare_option(
        build_choice_type("neural", "logistic", "constant", objects="Gate or torch.nn.Module"),
        "The function from the ``membership`` terms to the class probabilities.",
    )
    hazard: tuple[BaselineHazard, ...] = declare_option(
        build_choice_type("weibull", "piecewise", "splines", objects="BaselineHazard"),
        "The baseline hazard.",
        per="cause",
    )
    hazard_knots: tuple[Knots, ...] = declare_option(
        KNOTS, "The interior knots, or how many to place at quantiles of the event times.", per="cause"
    )
    class_hazards: tuple[str, ...] = declare_option(
        build_choice_type("specific", "proportional", "common"),
        "How the baseline hazard differs between the classes.",
        per="cause",
    )
    covariance: tuple[str, ...] = declare_option(
        build_choice_type("common", "proportional", "specific"),
        "How the random effects' covariance differs between the classes.",
        per="marker",
    )
    diagonal: tuple[bool, ...] = declare_option(
        BOOLEAN, "Whether the random effects are uncorrelated.", default=False, per="marker"
    )
    residual: tuple[str, ...] = declare_option(
        build_choice_type("common", "specific"),
        "How the residual variance differs between the classes.",
        per="marker",
    )
    link: tuple[str | None, ...] = declare_option(
        build_choice_type(None, "splines"), "An estimated monotone transformation of the marker.", per="marker"
    )
    link_knots: tuple[Knots, ...] = declare_option(
        KNOTS, "The link's interior knots, or how many to place at quantiles of the marker.", per="marker"
    )
    association: str | None = declare_option(
        build_choice_type(None, "value", "effects"),
        "Adds the marker's current value, or its random effects, to the log hazard.",
    )
    switching: str | None = declare_option(
        build_choice_type(None, "independent", "sticky"), "How a subject's class may change between visits."
    )
    schedule: float | tuple[float, ...] | None = declare_option(
        TIMES, "Under ``switching``, the planned visit times or their spacing."
    )
    profile_dependence: str = declare_option(
        build_choice_type("pairwise", "shared"), "The dependence between the ``profile`` covariates within a class."
    )
    profile_covariance: str = declare_option(
        build_choice_type("specific", "common", "diagonal"),
        "The covariance of the numeric ``profile`` covariates: by class, common, or by class and diagonal.",
    )
    priors: dict[str, dict[str, Any]] = declare_option(
        MAPPING, "Pyro distributions in the user's units, by the names that ``fit.priors`` prints."
    )
    fixed: dict[tuple, float] = declare_option(MAPPING, "Values in the user's units, by ``(submodel, term, class)``.")
    device: str = declare_option(
        OptionType("str"),
        "``cuda`` or ``cuda:1`` computes the likelihood and predictions on a GPU. Results are on the CPU.",
        default="cpu",
    )


@dataclass(frozen=True)
class EstimationOptions:
    """The options of estimation, which do not change the model."""

    method: str = declare_option(
        build_choice_type("auto", "quasi-newton", "em", "svi", "hmc", "nuts"),
        "The optimizer or, for ``mode='bayes'``, the sampler.",
    )
    init: Any = declare_option(
        OptionType("Fit", flag_type=Path, metavar="FILE"),
        "An earlier fit to start from; with fewer classes, each of them is split in turn.",
    )
    starts: int | None = declare_option(
        build_integer_type(0, MAX_STARTS),
        "The number of random starts. By default the search adds more until the best optimum is reached twice.",
    )
    batch_size: int | None = declare_option(
        build_integer_type(1, 10**9), "Subjects per minibatch, for ``method='svi'``."
    )
    chains: int | None = declare_option(
        build_integer_type(1, MAX_CHAINS), "The number of chains, for ``mode='bayes'``."
    )
    draws: int | None = declare_option(build_integer_type(4, MAX_DRAWS), "Draws per chain, for ``mode='bayes'``.")
    guide: Any = declare_option(
        OptionType("autoguide class or its name"),
        "A Pyro autoguide, such as ``AutoMultivariateNormal``, that approximates the posterior instead of a sampler.",
    )
    seed: int = declare_option(build_integer_type(0, 2**63 - 1), "The same seed gives the same result.", default=0)
    progress: bool | None = declare_option(
        BOOLEAN, "Whether to show a progress bar. By default one appears after two seconds."
    )

    @classmethod
    def split_options(cls, given: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Return the estimation options in ``given``, validated and with their defaults, and the remaining options."""
        options = get_options(cls)
        values = {
            name: option.validate_value(name, given.get(name, option.default)) for name, option in options.items()
        }
        return cls(**values), {name: value for name, value in given.items() if name not in options}


MODEL_OPTIONS, ESTIMATION_OPTIONS = get_options(ModelOptionFields), get_options(EstimationOptions)
FIT_OPTIONS = MODEL_OPTIONS | ESTIMATION_OPTIONS
