"""From data and options to a record."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from pyrojlcm.backends.objective import Objective
from pyrojlcm.common.arguments import validate_choice, validate_integer
from pyrojlcm.common.limits import MAX_CLASSES, MAX_DRAWS
from pyrojlcm.common.progress import create_progress_bar
from pyrojlcm.common.threads import use_thread_pool
from pyrojlcm.common.warning_relay import emit_warning
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.diagnostics.record_completion import complete_record
from pyrojlcm.errors import ConvergenceWarning, DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.inference.optimum import METHODS, Optimum, find_optimum
from pyrojlcm.inference.variational import classify_guide, get_guide_factory
from pyrojlcm.models.factory import learn_scaling
from pyrojlcm.models.joint import JointModel
from pyrojlcm.models.option_declarations import MAX_STARTS, EstimationOptions
from pyrojlcm.models.options import ModelOptions
from pyrojlcm.models.prior_summary import drop_default_priors
from pyrojlcm.posterior.imported import import_draws
from pyrojlcm.posterior.sampling import sample_posterior
from pyrojlcm.posterior.variational import MIN_DRAW_COUNT, approximate_posterior
from pyrojlcm.submodel.base import Flag

SUBJECTS_PER_CLASS = 3
SUMMARY_ONLY_FLAGS = ("variance at zero", "few events")  # on a valid fit: in the summary, without a warning
SAMPLERS = ("hmc", "nuts")


def as_data(data: Any) -> JointData:
    return data if isinstance(data, JointData) else JointData(data)


def build_model(data: JointData, G: int, options: dict[str, Any]) -> JointModel:
    """Check the options against the data, and learn the standardisation."""
    G, cohort = validate_integer("G", G, 1, MAX_CLASSES), data.cohort
    if G > 1 and len(cohort) < SUBJECTS_PER_CLASS * G:
        max_class_count = max(1, len(cohort) // SUBJECTS_PER_CLASS)
        raise DataError(f"G={G} is more classes than {len(cohort)} subjects can hold: the limit is {max_class_count}.")
    if (max_known_class := int(cohort.known_class.max())) > G:
        raise DataError(f"known_class goes up to {max_known_class}, so G must be at least {max_known_class}, not {G}.")
    parsed = ModelOptions.parse(data.encoder.terms, options)
    if not parsed.switching:
        data.require_constant_membership()
    model = _assemble_model(data, replace(parsed, priors={}), G)
    if parsed.priors:
        # One class has no contrasts, so `select` and `bootstrap_lrt` can use the same priors for every G.
        contrasts = {slot.name for slot in model.layout.slots if slot.site.size and not slot.length}
        priors = {name: prior for name, prior in parsed.priors.items() if name not in contrasts}
        parsed = replace(parsed, priors=drop_default_priors(priors, model.layout))
        # Only a prior on the random effects' covariance changes the standardisation.
        needs_scaling = any(".effects_" in str(name) for name in parsed.priors)
        model = _assemble_model(data, parsed, G) if needs_scaling else model.build_variant(priors=parsed.priors)
    if G > 1 and not model.class_specific_slots:
        raise DataError("Nothing differs between the classes: give mixture a term, or use class_hazards='specific'.")
    model.layout.check_prior_names(list(parsed.priors))
    return model


def _assemble_model(data: JointData, options: ModelOptions, G: int) -> JointModel:
    return JointModel(data.encoder, options, G, learn_scaling(data.cohort, data.encoder.model_columns, options))


@use_thread_pool()
@torch.inference_mode(False)
def fit_record(data: JointData, G: int, **options: Any) -> Record:
    """Fit a model; the arguments are ``pyrojlcm.fit``'s. Flags are recorded, but no warning is emitted."""
    estimation, options = EstimationOptions.split_options(options)
    method, init, starts = estimation.method, estimation.init, estimation.starts
    chains, draws, progress = estimation.chains, estimation.draws, estimation.progress
    guide_factory = None if estimation.guide is None else get_guide_factory(estimation.guide)
    if guide_factory:
        if options.get("mode") == "mle" or method != "auto" or chains is not None:
            raise DataError(
                "guide approximates the posterior, and cannot be combined with mode='mle', method or chains."
            )
        if classify_guide(guide_factory) != "point":
            options["mode"] = "bayes"
            draws = None if draws is None else validate_integer("draws", draws, MIN_DRAW_COUNT, MAX_DRAWS)
        elif draws is None:
            options["mode"], guide_factory = "map", None  # the ELBO of a point guide is this mode's objective
        else:
            raise DataError(f"A point guide such as AutoDelta gives a MAP fit without draws, got draws={draws!r}.")
    model = build_model(data, G, options)
    bayes = model.options.mode == "bayes"
    methods = SAMPLERS if bayes else METHODS
    method = methods[0] if validate_choice("method", method, ("auto", *methods)) == "auto" else method
    if not bayes and (chains, draws) != (None, None):
        raise DataError("chains and draws need mode='bayes'.")
    if estimation.batch_size is not None and method != "svi":
        raise DataError("batch_size needs method='svi'.")
    if starts is None and init is not None and init.model.G == model.G:
        starts = 0
    elif starts is not None and init is None:
        validate_integer("starts", starts, 1, MAX_STARTS)
    generator = torch.Generator().manual_seed(estimation.seed)
    with create_progress_bar(f"Fitting G={G}", None, progress, unit=" stages") as bar:
        optimum = find_optimum(
            Objective(model, data.cohort),
            method=METHODS[0] if bayes else method,
            starts=starts,
            initial_points=None if init is None else _build_initial_points(model.without_network(), init),
            batch_size=estimation.batch_size,
            generator=generator,
            bar=bar,
        )
    record = _build_point_record(model, data, optimum, {"method": method, "seed": estimation.seed})
    if guide_factory:
        record = approximate_posterior(
            model, record, optimum, guide_factory=guide_factory, draws=draws, generator=generator, progress=progress
        )
    elif bayes:
        record = sample_posterior(
            model, record, optimum, method=method, chains=chains, draws=draws, generator=generator, progress=progress
        )
    return complete_record(record, optimum.objective)


@use_thread_pool()
def import_record(data: JointData, samples: Any, G: int, options: dict[str, Any]) -> Record:
    """Return the record of a user's own draws; the arguments are ``pyrojlcm.import_samples``'s."""
    if options.get("mode") == "mle":
        raise DataError("import_samples takes posterior draws, and mode='mle' has no priors. Leave mode out.")
    return import_draws(build_model(data, G, options | {"mode": "bayes"}), data, samples)


def emit_flag_warnings(record: Record) -> None:
    """Emit a warning for every flag except those on a valid fit, which only the summary shows."""
    for flag in record.flags:
        if flag["kind"] not in SUMMARY_ONLY_FLAGS:
            emit_warning(flag["message"], ConvergenceWarning)


def _build_initial_points(model: JointModel, init: Record) -> Tensor:
    """Return ``init`` as a start; if it has fewer classes, one start for each class that could be split."""
    init_class_count = init.model.G
    if init_class_count > model.G:
        raise DataError(
            f"init has {init_class_count} classes, more than G={model.G}. Start from a fit with at most {model.G}."
        )
    splits = [
        [*range(init_class_count), *((first_class + k) % init_class_count for k in range(model.G - init_class_count))]
        for first_class in range(init_class_count if init_class_count < model.G else 1)
    ]
    return torch.stack([model.transfer_params(init.model, init.point, classes) for classes in splits])


def _build_point_record(
    requested_model: JointModel, data: JointData, optimum: Optimum, settings: dict[str, Any]
) -> Record:
    model, laplace = optimum.objective.model, optimum.laplace
    estimation = (
        settings
        | asdict(optimum.start_counts)
        | {
            "converged": laplace.converged,
            "remaining_gain": laplace.predicted_improvement,
            "effective_weights": optimum.effective_weight_count,
            "gate_fell_back": requested_model.membership.has_network and not model.membership.has_network,
            "flags": [asdict(flag) for flag in _build_search_flags(optimum)],
        }
    )
    parameter_count = model.parameter_count
    facts = {
        "data": data.description,
        "estimation": estimation,
        "n_parameters": parameter_count + optimum.effective_weight_count
        if model.membership.has_network
        else parameter_count,
    }
    return Record(model, laplace.point, laplace.covariance, None, {}, facts, data)


def _build_search_flags(optimum: Optimum) -> list[Flag]:
    laplace, layout, flags = optimum.laplace, optimum.objective.model.layout, []
    if len(laplace.singular_directions):
        singular_mask = laplace.singular_directions.square().amax(0) > 0.1
        names = (
            ", ".join(slot.name for slot in layout.slots if singular_mask[slot.span].any())
            or "several parameters together"
        )
        hint = "use mode='map'" if optimum.objective.model.options.mode == "mle" else "give them tighter priors"
        message = f"The data do not determine {names}: the likelihood is flat there. Simplify the model, or {hint}."
        flags.append(Flag("not converged", message))
    elif not laplace.converged:
        message = (
            f"The fit stopped while the objective could still rise by about {laplace.predicted_improvement:.2g}. "
            "Simplify the model."
        )
        flags.append(Flag("not converged", message))
    if optimum.start_counts.reached == 1 and optimum.start_counts.starts > 1 and optimum.objective.model.G > 1:
        message = (
            f"Only one of {optimum.start_counts.starts} starts reached this optimum, so a better one may exist. "
            "Raise starts, and compare the log-likelihood with that of another seed."
        )
        flags.append(Flag("reached once", message))
    if secondary := optimum.secondary:
        message = (
            f"Another optimum is only {secondary.objective_gap:.2g} lower in the objective, and puts "
            f"{secondary.reassigned_fraction:.0%} of the subjects in other classes. The estimates and intervals "
            "describe the best optimum alone, so the classes are less certain than they show. Consider another G."
        )
        flags.append(Flag("other optimum", message))
    return flags
