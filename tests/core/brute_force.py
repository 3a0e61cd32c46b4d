"""The likelihood written subject by subject from the reported parameters, with dense matrices and SciPy."""

import re
from itertools import pairwise

import numpy as np
from scipy import integrate, interpolate, special, stats


class ReportedParameters:
    """A model's parameters at a point, looked up by their public names."""

    def __init__(self, model, point):
        natural = model.to_natural(point[None])[0].tolist()
        self.values = {label.key: value for label, value in zip(model.labels, natural, strict=True)}

    def __call__(self, submodel, term, g, owner=None, default=None):
        keys = [(submodel, term, group, key_owner) for group in (g, None) for key_owner in (owner, None)]
        return next((self.values[key] for key in keys if key in self.values), default)

    def list_matching_values(self, submodel, pattern, g, owner):
        terms = dict.fromkeys(key[1] for key in self.values if key[0] == submodel and re.match(pattern, key[1]))
        return [value for term in terms if (value := self(submodel, term, g, owner)) is not None]


def build_m_spline(knots, weights, degree):
    padded = np.pad(knots, degree, mode="edge")
    return interpolate.BSpline(padded, weights * (degree + 1) / (padded[degree + 1 :] - padded[: -degree - 1]), degree)


def compute_marker_log_density(parameters, model, k, rows, g):
    terms = model.encoder.terms.markers[k]
    rows = rows.dropna(subset=terms.name).assign(Intercept=1.0)
    if rows.empty:
        return 0.0

    def get_value(term, default=None):
        return parameters("longitudinal", term, g, terms.name, default)

    y, jacobian = rows[terms.name].to_numpy(), 0.0
    if model.options.link[k]:
        weights = np.array(parameters.list_matching_values("longitudinal", "link", g, terms.name))
        slope = build_m_spline(model.scaling["markers"][k]["knots"], weights, 2)
        y, jacobian = slope.antiderivative()(y), np.log(slope(y)).sum()
    sd = np.array([get_value(f"sd({term})") * get_value("sd_ratio", 1.0) for term in terms.random])
    correlation = np.eye(len(sd))
    for i, j in zip(*np.tril_indices(len(sd), -1), strict=True):
        correlation[i, j] = correlation[j, i] = get_value(f"cor({terms.random[j]}, {terms.random[i]})", 0.0)
    Z = rows[list(terms.random)].to_numpy(float) * sd
    covariance = Z @ correlation @ Z.T + get_value("residual_sd", 1.0) ** 2 * np.eye(len(y))
    mean = sum(get_value(term) * rows[term] for term in terms.fixed)
    return stats.multivariate_normal(mean, covariance).logpdf(y) + jacobian


def build_hazard(parameters, model, k, subject, g):
    """Return one cause's hazard as a function, and its knots."""
    cause, knots = model.encoder.terms.causes[k], np.array(model.survival.baselines[k].knots)
    linear = sum(
        parameters("survival", term.name, g, cause, 0.0) * subject[term.name] for term in model.encoder.terms.hazard
    )
    risk = np.exp(linear + parameters("survival", "class", g, cause, 0.0))
    if model.options.hazard[k].label == "Gompertz":
        rate, slope = parameters("survival", "rate", g, cause), parameters("survival", "slope", g, cause)
        return lambda t: risk * rate * np.exp(slope * t), knots
    if model.options.hazard[k].label == "weibull":
        scale, shape = parameters("survival", "scale", g, cause), parameters("survival", "shape", g, cause)
        return lambda t: risk * shape / scale * (t / scale) ** (shape - 1), knots
    weights = np.array(parameters.list_matching_values("survival", r"hazard\(|spline", g, cause))
    if model.options.hazard[k].label == "piecewise":
        return lambda t: risk * weights[np.searchsorted(knots[1:-1], t)], knots
    spline = build_m_spline(knots, weights, 3)
    return lambda t: risk * spline(np.clip(t, knots[0], knots[-1])), knots


def integrate_hazard(function, knots, time):
    edges = [0, *knots[(knots > 0) & (knots < time)], time]
    return sum(integrate.quad(function, a, b, epsabs=1e-12, epsrel=1e-12)[0] for a, b in pairwise(edges) if b > a)


def compute_network_logits(model, point, inputs):
    gate_params, scaling = model.unpack_params(point[None])["membership"], model.scaling["membership"]
    if "power_weights" in gate_params:
        squares = ((inputs - scaling["mean"]) / scaling["sd"]) ** 2
        return gate_params["scale"].item() * gate_params["power_weights"][0].numpy() @ squares
    if "layer1" not in gate_params:
        return 0.0
    layer = 3.0 * gate_params["layer1"].numpy().reshape(-1, len(inputs) + 1) / len(inputs) ** 0.5
    units = np.tanh(layer[:, :-1] @ ((inputs - scaling["mean"]) / scaling["sd"]) + layer[:, -1])
    return gate_params["scale"].item() * gate_params["output"][0].numpy() @ units


def compute_log_likelihoods(model, point, visits):
    """Return one value per subject, for data with the columns of ``tests.cohorts``."""
    parameters, terms, classes, results = (
        ReportedParameters(model, point),
        model.encoder.terms,
        range(1, model.G + 1),
        [],
    )
    for _, rows in visits.groupby("id"):
        subject = rows.assign(Intercept=1.0).iloc[0]
        inputs = ("Intercept", *terms.membership)
        logits = np.array(
            [sum(parameters("membership", term, g, None, 0.0) * subject[term] for term in inputs) for g in classes]
        )
        log_joint = special.log_softmax(
            logits + compute_network_logits(model, point, subject[list(inputs[1:])].to_numpy(float))
        )
        log_entry_terms = log_joint.copy()
        for g in classes:
            log_joint[g - 1] += sum(
                compute_marker_log_density(parameters, model, k, rows, g) for k in range(len(terms.markers))
            )
            for k in range(len(terms.causes)):
                function, knots = build_hazard(parameters, model, k, subject, g)
                log_joint[g - 1] += (subject.event == k + 1) * np.log(function(subject.event_time))
                log_joint[g - 1] -= integrate_hazard(function, knots, subject.event_time)
                log_entry_terms[g - 1] -= integrate_hazard(function, knots, subject.entry)
        results.append(special.logsumexp(log_joint) - special.logsumexp(log_entry_terms))
    return np.array(results)
