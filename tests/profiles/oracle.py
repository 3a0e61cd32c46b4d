"""A profile's density written from the reported parameters alone, by enumeration and dense integration."""

import itertools

import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import multivariate_normal, norm

import pyrojlcm as pj
from tests.binding import bind_likelihood

EFFECTS = np.linspace(-9, 9, 601)
WEIGHTS = norm.pdf(EFFECTS) * (EFFECTS[1] - EFFECTS[0])


def build_likelihood(table, profile, G=2, survival=None, membership="~ 1", **options):
    data = pj.JointData(table, longitudinal=None, survival=survival, membership=membership, profile=profile)
    return bind_likelihood(data, G, **options)


def draw_random_point(model, seed, scale=0.4):
    noise = torch.randn(1, model.layout.size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return model.layout.start + scale * noise


def get_class_parameters(model, point, class_number):
    """Return the parameters of class ``class_number`` by term."""
    pairs = zip(model.labels, model.to_natural(point)[0].tolist(), strict=True)
    return {label.term: value for label, value in pairs if label.class_number in (None, class_number)}


def get_moments(names, params):
    sd = np.array([params[f"sd({name})"] for name in names])
    correlation = np.array(
        [[params.get(f"cor({a}, {b})", params.get(f"cor({b}, {a})", float(a == b))) for a in names] for b in names]
    )
    return np.array([params[f"mean({name})"] for name in names]), correlation * np.outer(sd, sd)


def compute_bahadur_probability(cell, proportions, rho):
    scores = (np.array(cell) - proportions) / np.sqrt(proportions * (1 - proportions))
    independent = np.where(cell, proportions, 1 - proportions).prod()
    return independent * (1 + rho * sum(a * b for a, b in itertools.combinations(scores, 2)))


def compute_density(terms, params, row):
    """Return one subject's density in one class."""
    names = [name for name in terms.profile_continuous if pd.notna(row[name])]
    binaries = [(name, levels) for name, levels in terms.profile_levels if len(levels) == 2]
    proportions = np.array([params[f"P({name}={levels[1]})"] for name, levels in binaries])
    candidate_values = [
        (0, 1) if pd.isna(row[name]) else (int(row[name] in (1, levels[1])),) for name, levels in binaries
    ]
    cells, y = list(itertools.product(*candidate_values)), row[names].to_numpy(float)
    if any(term == "gamma" or term.startswith("loading") for term in params):
        result = _integrate_shared_effect(params, names, y, proportions, cells)
    else:
        result = sum(compute_bahadur_probability(cell, proportions, params.get("rho", 0)) for cell in cells)
        result *= multivariate_normal.pdf(y, *get_moments(names, params)) if names else 1
    for name, levels in terms.profile_levels:
        if len(levels) > 2 and pd.notna(row[name]):
            level_probs = {level: params[f"P({name}={level})"] for level in levels[1:]}
            result *= level_probs.get(row[name], 1 - sum(level_probs.values()))
    return result


def _integrate_shared_effect(params, names, y, proportions, cells):
    """Integrate the continuous and binary covariates' conditional density over the shared effect's prior."""
    shifts = params.get("gamma", 2.0) * EFFECTS
    logits = [brentq(lambda logit, p=p: WEIGHTS @ expit(logit + shifts) - p, -30, 30) for p in proportions]
    probabilities = expit(shifts[:, None] + logits)
    conditional_density = sum(np.where(cell, probabilities, 1 - probabilities).prod(1) for cell in cells)
    if names:
        (mean, covariance) = get_moments(names, params)
        loading = np.array([params[f"loading({name})"] for name in names])
        residuals, covariance = y - mean - np.outer(EFFECTS, loading), covariance - np.outer(loading, loading)
        if not any(term.startswith("cor(") for term in params):
            covariance = np.diag(covariance.diagonal())
        conditional_density *= multivariate_normal.pdf(residuals, cov=covariance)
    return WEIGHTS @ conditional_density


def compute_densities(model, point, table):
    """Return the densities (class, subject) of the rows of ``table``."""
    classes = [get_class_parameters(model, point, g + 1) for g in range(model.G)]
    return np.array(
        [[compute_density(model.encoder.terms, params, row) for _, row in table.iterrows()] for params in classes]
    )
