"""Simulation-based calibration of the sampler, and calibration of the class probabilities, on a small two-class model.

Parameters are drawn from the prior and a cohort from the model. If the sampler is right, the true value's rank among
the posterior draws is uniform, and subjects given a probability p of a class belong to it with frequency p.

The priors and the standardisation must not follow the simulated data, as they do in ``pj.fit``. So the model is built
once, and the two halves of a fit, the search and the sampler, are called on it directly.
"""

import argparse

import numpy as np
import pandas as pd
import torch
from scipy.stats import chisquare

import pyrojlcm as pj
from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.backends.objective import Objective
from pyrojlcm.common.progress import create_progress_bar
from pyrojlcm.diagnostics.draw_arrays import sample_prior_points
from pyrojlcm.estimates.record import Record
from pyrojlcm.inference.optimum import find_optimum
from pyrojlcm.posterior.sampling import sample_posterior

SUBJECTS, VISITS = 80, 4
KEPT = 39  # thinned draws, so that ranks take 40 values
BINS, LEVELS = 8, 5  # of the ranks, and of the class probabilities
# (loc, scale) of Normal priors on the standardised scale, where they treat the classes alike.
PRIOR_PARAMETERS = {
    "membership.coefficients": (0.0, 0.6),
    "y.class_coefficients": (0.0, 0.6),
    "y.effects_diagonal": (0.0, 0.5),
    "y.log_residual_sd": (-0.5, 0.2),
    "survival.log_rate": (0.0, 0.6),
    "survival.log_shape": (0.3, 0.3),
}
PRIORS = {
    name: {"family": "Normal", "loc": loc, "scale": scale, "standardized": True}
    for name, (loc, scale) in PRIOR_PARAMETERS.items()
}


def template():
    """Give the model bound to a cohort that fixes the covariates, the visits and the censoring."""
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame(
        {
            "id": range(SUBJECTS),
            "x": rng.normal(size=SUBJECTS),
            "event_time": 3 + 4 * rng.random(SUBJECTS),
            "event": rng.random(SUBJECTS) < 0.7,
        }
    )
    visits = subjects.merge(pd.DataFrame({"time": range(VISITS)}), how="cross")
    data = pj.JointData(visits.assign(y=rng.normal(size=len(visits))), random="~ 1", membership="~ x")
    return pj.model(data, G=2, mode="bayes", gate="logistic", priors=PRIORS)


def by_level(model, points):
    """Name the classes by a rule that needs no labels: class 1 has the lower intercept."""
    intercepts = [row for row, label in enumerate(model.labels) if label.key[:2] == ("longitudinal", "Intercept")]
    return model.layout.permute(points, model.to_natural(points)[:, intercepts].argsort(1))


def simulate(model, truth, generator):
    """Return a cohort and its true classes (subject,), from 0."""
    params, cohort = model.unpack_params(truth), model.cohort
    latent = model.integrator.draw_latent(params, model.integrator.prepare(cohort, []), generator)
    for outcome in model.outcomes:
        drawn = outcome.sample(params, outcome.prepare_sampling(model.cohort), latent, generator)
        cohort = outcome.with_observed(cohort, drawn[0])
    return cohort, latent.classes[0]


def posterior(model, cohort, generator, draws):
    """Give pooled draws (draw, coordinate)."""
    quiet = create_progress_bar("", None, False)
    optimum = find_optimum(
        Objective(model, cohort),
        method="quasi-newton",
        starts=4,
        initial_points=None,
        batch_size=None,
        generator=generator,
        bar=quiet,
    )
    facts = {"data": {"known_classes": 0}, "estimation": {"flags": []}, "n_parameters": model.layout.size}
    start = Record(model, optimum.laplace.point, optimum.laplace.covariance, None, {}, facts, None)
    options = {"method": "hmc", "chains": 13, "draws": draws, "generator": generator, "progress": False}
    return sample_posterior(model, start, optimum, **options).draws.flatten(0, 1)


def study(replications, draws=40):
    """Give the ranks (replication by quantity), and the calibration of the probabilities of class 2."""
    model, ranks, tallies = template(), [], []
    rows = [row for row, label in enumerate(model.labels) if not label.is_reference]
    for seed, truth in enumerate(by_level(model, sample_prior_points(model, replications, seed=0)).split(1)):
        generator = torch.Generator().manual_seed(seed)
        cohort, classes = simulate(model, truth, generator)
        drawn, bound = by_level(model, posterior(model, cohort, generator, draws)), Likelihood(model, cohort)
        points = torch.cat([truth, drawn[np.linspace(0, len(drawn) - 1, KEPT).astype(int)]])
        total = bound.compute_log_likelihood(model.unpack_params(points)).sum(1, keepdim=True)
        quantities = torch.cat([model.to_natural(points)[:, rows], total], 1)
        ranks.append((quantities[1:] < quantities[0]).sum(0).numpy())
        tallies.append(tally(bound.compute_class_posterior(model.unpack_params(drawn))[:, 1], classes))
    names = [*(str(model.labels[row]) for row in rows), "log-likelihood"]
    return pd.DataFrame(ranks, columns=names), reliability(sum(tallies))


def uniformity(ranks):
    """Give the p-value of a chi-square test that ranks are uniform."""
    return chisquare(np.bincount(np.ravel(ranks) * BINS // (KEPT + 1), minlength=BINS)).pvalue


def tally(probabilities, classes):
    """Sum one cohort by bins of the mean of ``probabilities`` (draw, subject).

    The rows are the subjects, the expected members of class 2, the true members, and the posterior variance of their
    number. That variance is large: when the intercepts are close, one doubt decides the label of the whole cohort.
    """
    mean = probabilities.mean(0)
    bins = torch.nn.functional.one_hot((mean * LEVELS).long().clamp(max=LEVELS - 1), LEVELS).double()
    variance = (probabilities @ bins).var(0) + (probabilities * (1 - probabilities)).mean(0) @ bins
    return torch.stack([bins.sum(0), mean @ bins, classes.double() @ bins, variance]).numpy()


def reliability(totals):
    """Set each bin's mean probability beside the true frequency and its standard error."""
    count, expected, true, variance = totals
    return pd.DataFrame(
        {"subjects": count.astype(int), "mean": expected / count, "true": true / count, "se": variance**0.5 / count}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replications", type=int, default=80)
    ranks, table = study(parser.parse_args().replications)
    print("P-values of the ranks' uniformity", ranks.apply(uniformity).round(3).to_string(), sep="\n")
    print("\nProbability of class 2 against its true frequency", table.round(3).to_string(), sep="\n")


if __name__ == "__main__":
    main()
