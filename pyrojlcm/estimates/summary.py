"""The summary of a fit, as text for a terminal or HTML for a notebook."""

import html
import textwrap
from dataclasses import dataclass

import pandas as pd

from pyrojlcm.common.messages import format_count
from pyrojlcm.estimates.criteria import compute_criteria
from pyrojlcm.estimates.formatting import LINE_WIDTH, SectionBody, format_html, format_proportion, format_text
from pyrojlcm.estimates.parameters import build_estimate_table, build_ratio_table
from pyrojlcm.estimates.record import Record

MODE_DESCRIPTIONS = {
    "map": "posterior mode under weak priors",
    "mle": "maximum likelihood",
    "bayes": "Bayesian posterior",
}
METHOD_DESCRIPTIONS = {"variational": "by variational inference", "imported": "from imported draws"}
CLASS_STRUCTURE_DESCRIPTIONS = {
    "specific": "specific to each class",
    "proportional": "proportional across classes",
    "common": "common to the classes",
}
SUBMODEL_TITLES = {
    "membership": "Membership",
    "longitudinal": "Longitudinal",
    "survival": "Survival",
    "profile": "Covariate profiles",
}


@dataclass(frozen=True)
class Summary:
    """Sections by title, each a table or (heading, text) pairs, with explanatory notes by title."""

    title: str
    sections: dict[str, SectionBody]
    notes: dict[str, str]

    def __str__(self) -> str:
        blocks = [f"{self.title}\n{'=' * len(self.title)}"]
        for title, body in self.sections.items():
            note = textwrap.wrap(self.notes.get(title, ""), LINE_WIDTH)
            blocks.append("\n".join([title, "-" * len(title), format_text(body), *note]))
        return "\n\n".join(blocks)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        blocks = [f"<h3>{html.escape(self.title)}</h3>"]
        for title, body in self.sections.items():
            blocks.append(f"<h4>{html.escape(title)}</h4>{format_html(body)}")
            if title in self.notes:
                blocks.append(f"<p><small>{html.escape(self.notes[title])}</small></p>")
        # These CSS classes stop MathJax from parsing dollar signs in the user's names.
        return '<div class="tex2jax_ignore mathjax_ignore">{}</div>'.format("\n".join(blocks))


def summary(record: Record) -> Summary:
    """Describe the data, model, estimation, classes and estimates; print it, or show it in a notebook."""
    G = record.model.G
    sections: dict[str, SectionBody] = {
        "Data": describe_data(record),
        "Model": describe_model(record),
        "Estimation": describe_estimation(record),
    }
    if flags := record.flags:
        sections["Warnings"] = describe_flags(flags)
    if G > 1:
        sections |= {"Classes": build_class_size_table(record), "Classification": build_classification_table(record)}
    title = f"Joint latent class model with {G} class{'es' * (G > 1)}"
    return Summary(title, sections | build_estimate_sections(record), build_section_notes(record))


def describe_flags(flags: list[dict[str, str]]) -> list[tuple[str, str]]:
    return [(flag["kind"][:1].upper() + flag["kind"][1:], flag["message"]) for flag in flags]


def build_estimate_sections(record: Record) -> dict[str, pd.DataFrame]:
    """Return a table for each submodel, then those of the hazard and odds ratios."""
    estimates, sections = build_estimate_table(record), {}
    for kind, submodel_estimates in estimates.groupby("submodel", sort=False):
        sections[SUBMODEL_TITLES.get(kind, kind.capitalize())] = submodel_estimates.drop(columns="submodel")
    for ratio in ("hazard ratio", "odds ratio"):
        if len(ratios := build_ratio_table(record, estimates, ratio)):
            sections[f"{ratio.capitalize()}s"] = ratios
    return {title: _format_columns(table) for title, table in sections.items()}


def _format_columns(table: pd.DataFrame) -> pd.DataFrame:
    empty_columns = [name for name in ("marker", "cause") if name in table and table[name].isna().all()]
    return table.drop(columns=empty_columns).rename(columns={"lower": "95% lower", "upper": "95% upper"})


def build_section_notes(record: Record) -> dict[str, str]:
    """Return the explanatory notes, by section title."""
    unit_name = "visits" if record.model.options.switching else "subjects"
    membership_note = "Log-odds against class 1."
    if record.model.membership.has_network:
        membership_note += (
            " This is the gate's linear path alone: read the whole gate from its curves (partial_dependence)."
        )
    return {
        "Classes": "Posterior share: the mean probability given all the data. Gate share: the same given the gate's "
        f"inputs alone. Assigned: the {unit_name} for which the class is the most probable.",
        "Classification": f"The mean probability of each class, among the {unit_name} assigned to a class.",
        "Membership": membership_note,
        "Odds ratios": "Against class 1.",
    }


def describe_data(record: Record) -> list[tuple[str, str]]:
    data = record.facts["data"]
    lines = [("Subjects", f"{data['subjects']:,}" + f", with {data['visits']:,} visits" * bool(data["measurements"]))]
    lines += [("Marker", f"{name}: {count:,} values") for name, count in data["measurements"].items()]
    if data["events"]:
        events = ", ".join(
            f"{count:,} {name}" if len(data["events"]) > 1 else f"{count:,}" for name, count in data["events"].items()
        )
        lines.append(("Events", f"{events}; {data['censored']:,} censored" + "; delayed entry" * data["delayed_entry"]))
    if data["visits_after_event"]:
        lines.append(("Late visits", f"{data['visits_after_event']:,} after the event, kept"))
    if data["known_classes"]:
        lines.append(("Known class", f"{data['known_classes']:,} subjects"))
    for name, count in data.get("missing_profile_values", {}).items():
        if count:
            lines.append(("Profile", f"{name}: missing for {format_count(count, 'subject')}, kept"))
    for reason, counts in data["excluded"].items():
        lines.append(
            (
                "Left out",
                f"{format_count(counts['rows'], 'row')}, {format_count(counts['subjects'], 'whole subject')}: {reason}",
            )
        )
    return lines


def describe_model(record: Record) -> list[tuple[str, str]]:
    model, options, estimation = record.model, record.model.options, record.facts["estimation"]
    terms, gate = model.encoder.terms, model.membership.gate.label
    gate_text = "constant shares" if gate == "constant" else f"{gate}, on {', '.join(terms.membership)}"
    if model.membership.has_network:
        scale = record.estimate["membership"]["scale"].abs().item()
        gate_text += f"; weight scale {scale:.3g}, {estimation['effective_weights']:.1f} effective weights"
    elif estimation["gate_fell_back"]:
        gate_text += " (the data did not call for a network)"
    lines = [("Gate", gate_text)]
    for index, marker in enumerate(terms.markers):
        covariance_text = f"{options.covariance[index]}{' diagonal' * options.diagonal[index]} covariance"
        random_text = f"random {', '.join(marker.random)} ({covariance_text})" if marker.random else "no random effects"
        link_text = "; I-spline link" * bool(options.link[index])
        lines.append(
            (
                "Marker",
                f"{marker.name} on {', '.join(marker.fixed)}; {random_text}; "
                f"{options.residual[index]} residual SD{link_text}",
            )
        )
    for index, cause in enumerate(terms.causes):
        knots = model.survival.baselines[index].knots if model.survival else ()
        knot_text = f" with knots at {', '.join(f'{knot:.4g}' for knot in knots)}" * bool(knots)
        family = options.hazard[index].description
        lines.append(
            ("Hazard", f"{cause}: {family}{knot_text}, {CLASS_STRUCTURE_DESCRIPTIONS[options.class_hazards[index]]}")
        )
    if covariates := [*terms.profile_continuous, *(name for name, _ in terms.profile_levels)]:
        covariance_text = f"; {options.profile_covariance} covariance" * bool(terms.profile_continuous)
        lines.append(("Profile", f"{', '.join(covariates)}; {options.profile_dependence} dependence{covariance_text}"))
    lines += [(name.capitalize(), value) for name in ("association", "switching") if (value := getattr(options, name))]
    return lines + [("Fixed", f"{key} = {value:g}") for key, value in options.fixed.items()]


def describe_estimation(record: Record) -> list[tuple[str, str]]:
    facts, criteria = record.facts, compute_criteria(record)
    estimation = facts["estimation"]
    discarded = "".join(
        f", {estimation[outcome]} {outcome}" for outcome in ("failed", "collapsed") if estimation[outcome]
    )
    starts = f"{estimation['starts']}{discarded}; of those run to the end, {estimation['reached']} reached the best"
    method = estimation["method"]
    lines = [
        ("Mode", f"{MODE_DESCRIPTIONS[record.model.options.mode]}, {METHOD_DESCRIPTIONS.get(method, f'by {method}')}"),
        ("Converged", "yes" if estimation["converged"] else "NO"),
        *([] if method == "imported" else [("Starts", starts)]),
        *(tuple(line) for line in estimation.get("lines", [])),
        ("Log-likelihood", f"{facts['loglik']:.3f}, with {round(facts['n_parameters'], 1):g} parameters"),
        ("Criteria", ", ".join(f"{name.upper()} {criteria[name]:.2f}" for name in ("aic", "bic", "sabic", "icl"))),
    ]
    return lines + [("Entropy", f"{criteria['entropy']:.3f}")] * (record.model.G > 1)


def build_class_size_table(record: Record) -> pd.DataFrame:
    """Return each class's mean posterior probability, mean prior probability and number of assigned units."""
    classification = record.facts["classification"]
    sizes = {
        "posterior share": classification["shares"],
        "gate share": classification["gate_shares"],
        "assigned": classification["counts"],
    }
    return pd.DataFrame({"class": range(1, record.model.G + 1)} | sizes).map(format_proportion)


def build_classification_table(record: Record) -> pd.DataFrame:
    classes = range(1, record.model.G + 1)
    table = pd.DataFrame(record.facts["classification"]["table"], columns=[f"class {g}" for g in classes])
    return pd.DataFrame({"assigned": classes}).join(table.map(format_proportion))
