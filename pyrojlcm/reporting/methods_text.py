"""The report's prose: a description of the model, and a methods paragraph."""

from collections.abc import Iterable

import pandas as pd

import pyrojlcm
from pyrojlcm.common.messages import format_count
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.summary import CLASS_STRUCTURE_DESCRIPTIONS

PROFILE_COVARIANCES = {
    "common": "The covariance of the numeric covariates was the same in every class.",
    "diagonal": "The numeric covariates had no residual correlation within a class.",
}
ASSOCIATION_DESCRIPTIONS = {"value": "the marker's current noise-free value", "effects": "the subject's random effects"}
SWITCHING_DESCRIPTIONS = {
    "independent": "A subject's class could change at each visit, independently of its earlier class.",
    "sticky": "A subject's class could change between visits, and the more readily the longer the gap.",
}
METHOD_NAMES = {
    "quasi-newton": "a quasi-Newton method",
    "em": "the EM algorithm",
    "svi": "gradient ascent with Pyro's SVI",
    "hmc": "Hamiltonian Monte Carlo",
    "nuts": "the No-U-Turn sampler",
}


def join_names(names: Iterable[object]) -> str:
    *leading, last = map(str, names)
    return f"{', '.join(leading)} and {last}" if leading else last


def describe_model(record: Record) -> str:
    """Describe every submodel, in sentences suitable for a paper."""
    model = record.model
    sentences = [_describe_membership(record)]
    sentences += [_describe_marker(record, k) for k in range(len(model.markers))]
    sentences += [_describe_hazard(record, k) for k in range(len(model.encoder.terms.causes))]
    terms = model.encoder.terms
    if covariates := [*terms.profile_continuous, *(name for name, _ in terms.profile_levels)]:
        sentences.append(f"Each class had its own joint distribution of {join_names(covariates)}.")
        if terms.profile_continuous and (text := PROFILE_COVARIANCES.get(record.model.options.profile_covariance)):
            sentences.append(text)
    if model.options.association:
        sentences.append(f"The hazard also depended on {ASSOCIATION_DESCRIPTIONS[model.options.association]}.")
    elif model.markers and model.survival:
        sentences.append("Measurements and events were taken to be independent given the class and the covariates.")
    if record.facts["data"]["delayed_entry"]:
        sentences.append("The likelihood was conditional on being event-free at entry.")
    if fixed := model.options.fixed:
        sentences.append(
            f"Values were fixed in advance for {join_names(dict.fromkeys(_format_term(key[1]) for key in fixed))}."
        )
    return " ".join(filter(None, sentences))


def describe_methods(record: Record, selection: pd.DataFrame | None) -> str:
    """Write the methods paragraph: the data, the model, the estimation and the choice of G."""
    G, data = record.model.G, record.facts["data"]
    introduction = (
        f"We fitted a joint latent class model with {G} class{'es' * (G > 1)} to {data['subjects']:,} subjects, "
        f"using pyrojlcm {pyrojlcm.__version__}."
    )
    sentences = [introduction, describe_model(record), _describe_estimation(record), _describe_selection(G, selection)]
    if G > 1:
        sentences.append("Classification was assessed by the entropy and the mean posterior class probabilities.")
    return " ".join(filter(None, sentences))


def _describe_membership(record: Record) -> str:
    model = record.model
    if model.G == 1:
        return ""
    gate, inputs = model.membership.gate.label, model.encoder.membership_columns
    if gate == "constant":
        text = "The class shares did not depend on covariates."
    else:
        gate_description = "a multinomial logistic regression"
        if not model.options.gate.is_builtin:
            gate_description = f"a {'penalised ' * model.membership.has_network}custom function ({gate})"
        elif model.membership.has_network:
            gate_description = "a penalised neural network"
        text = f"Class membership depended on {join_names(inputs)} through {gate_description}."
    if known_count := record.facts["data"]["known_classes"]:
        text += f" The class of {known_count:,} subjects was known."
    return f"{text} {SWITCHING_DESCRIPTIONS[model.options.switching]}" if model.options.switching else text


def _describe_marker(record: Record, marker_index: int) -> str:
    marker = record.model.encoder.terms.markers[marker_index]
    options = record.model.options
    has_several_classes = record.model.G > 1
    name = marker.name + ", transformed by monotone I-splines," * bool(options.link[marker_index])
    text = f"The marker {name} followed a linear {'mixed ' * bool(marker.random)}model"
    text += _describe_coefficients(zip(marker.fixed, marker.by_class, strict=True), has_several_classes) + "."
    if len(marker.random) == 1:
        text += f" It had a random effect on {_format_term(marker.random[0])}"
        text += (
            f", whose variance was {CLASS_STRUCTURE_DESCRIPTIONS[options.covariance[marker_index]]}."
            if has_several_classes
            else "."
        )
    elif marker.random:
        covariance_structure = "diagonal" if options.diagonal[marker_index] else "unstructured"
        text += f" It had random effects on {join_names(map(_format_term, marker.random))}"
        text += f", whose covariance was {covariance_structure}"
        text += (
            f" and {CLASS_STRUCTURE_DESCRIPTIONS[options.covariance[marker_index]]}." if has_several_classes else "."
        )
    return (
        text
        + f" Its residual variance was {CLASS_STRUCTURE_DESCRIPTIONS[options.residual[marker_index]]}."
        * has_several_classes
    )


def _describe_hazard(record: Record, cause_index: int) -> str:
    terms, options, has_several_classes = record.model.encoder.terms, record.model.options, record.model.G > 1
    hazard_name = (
        f"The cause-specific hazard of {terms.causes[cause_index]}" if len(terms.causes) > 1 else "The event's hazard"
    )
    hazard_terms = [
        (term.name + " (time-varying)" * term.varying, term.by_class)
        for term in terms.hazard
        if cause_index in term.causes
    ]
    hazard = options.hazard[cause_index]
    family = hazard.description.removesuffix("s") if hazard.is_builtin else hazard.description
    baseline = (
        f"a {family} baseline"
        + f" {CLASS_STRUCTURE_DESCRIPTIONS[options.class_hazards[cause_index]]}" * has_several_classes
    )
    return (
        f"{hazard_name} had {baseline}"
        + f", in a proportional hazards model{_describe_coefficients(hazard_terms, has_several_classes)}"
        * bool(hazard_terms)
        + "."
    )


def _describe_coefficients(terms: Iterable[tuple[str, bool]], has_several_classes: bool) -> str:
    groups: dict[str, list[str]] = {}
    for name, by_class in terms:
        role = ("class-specific " if by_class else "common ") * has_several_classes
        groups.setdefault(role, []).append(_format_term(name))
    phrases = [f"{role}coefficients for {join_names(names)}" for role, names in groups.items()]
    return f" with {', and '.join(phrases)}" * bool(phrases)


def _format_term(name: str) -> str:
    return "the intercept" if name == "Intercept" else name


def _describe_estimation(record: Record) -> str:
    options, estimation = record.model.options, record.facts["estimation"]
    method = METHOD_NAMES.get(estimation["method"], estimation["method"])
    priors = "weakly informative priors scaled to the data"
    if options.priors:
        priors = f"our own priors on {join_names(options.priors)}, and otherwise {priors}"
    if record.draws is not None:
        chain_count, draw_count = record.draws.shape[:2]
        sample_size = f"{chain_count} chain{'s' * (chain_count > 1)} of {draw_count:,} draws"
        method_description = {
            "variational": f"approximated by variational inference ({estimation.get('guide')}, {draw_count:,} draws)",
            "imported": f"sampled outside pyrojlcm ({sample_size})",
        }.get(estimation["method"], f"sampled by {method} ({sample_size} after warm-up)")
        text = (
            f"The posterior under {priors} was {method_description}. We report posterior medians for positive "
            "parameters and ratios, otherwise means, and 95% central credible intervals."
        )
    else:
        target = "maximum likelihood" if options.mode == "mle" else f"their posterior mode under {priors}"
        starts_text = format_count(max(estimation["starts"], 1), "starting point")
        text = (
            f"Parameters were estimated by {target}, using {method} from {starts_text}. "
            "Standard errors and 95% intervals come from the curvature at the optimum."
        )
    return text + " The estimation did not meet its convergence criteria." * (not estimation["converged"])


def _describe_selection(G: int, selection: pd.DataFrame | None) -> str:
    if selection is None or len(selection) < 2:
        return ""
    text = f"Models with {join_names(sorted(selection.index))} classes were compared"
    if "bic" not in selection or selection["bic"].isna().all():
        return text + "."
    best_class_count = selection["bic"].idxmin()
    text += (
        f"; BIC was lowest with {best_class_count}"
        + f", and we report the model with {G}" * int(best_class_count != G)
        + "."
    )
    if "converged" in selection and not selection["converged"][best_class_count]:
        text += f" The fit with {best_class_count} classes did not converge."
    return text + " No larger number of classes was tried." * int(selection.index.max() == G)
