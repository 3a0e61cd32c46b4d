"""Cohorts whose hazard depends on time, and their Weibull likelihood by adaptive quadrature."""

from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.integrate import quad

import pyrojlcm as pj


def simulate_dated_cohort(subject_count, seed=0, visit_times=(0.0, 2.0, 4.0)):
    """Return visits with a hazard of 0.1 before ``date`` and 0.4 after it; follow-up ends at 6."""
    rng = np.random.default_rng(seed)
    date, baseline_event_time = rng.uniform(0, 6, subject_count), rng.exponential(10, subject_count)
    end = np.where(baseline_event_time < date, baseline_event_time, date + (baseline_event_time - date) / 4)
    subjects = pd.DataFrame({"id": range(subject_count), "date": date, "event_time": end.clip(max=6), "event": end < 6})
    subjects = subjects.assign(trt=subjects.id % 2, age0=rng.uniform(60, 68, subject_count))
    visits = subjects.merge(pd.DataFrame({"time": visit_times}), how="cross").query("time < event_time")
    marker_mean = rng.normal(size=subject_count)[visits.id] + (visits.time >= visits.date)
    return visits.assign(
        age=visits.age0 + visits.time,
        dose=rng.uniform(size=len(visits)),
        y=marker_mean + rng.normal(0, 0.5, len(visits)),
    ).reset_index(drop=True)


def fit_hazard(visits, terms, longitudinal=None, random=None, G=1, **options):
    data = pj.JointData(visits, longitudinal=longitudinal, random=random, survival=f"Surv(event_time, event) ~ {terms}")
    return pj.fit(data, G=G, mode="mle", progress=False, **options)


def get_estimates(fit, submodel="survival"):
    table = fit.estimates
    return table[table.submodel == submodel].set_index("term").estimate


def build_hazard(fit, covariate, subject):
    """Return a subject's hazard function, for a Weibull model with one term whose value is ``covariate``."""
    estimates = get_estimates(fit)
    scale, shape, coefficient = estimates["scale"], estimates["shape"], estimates.drop(["scale", "shape"]).item()
    return lambda time: shape / scale * (time / scale) ** (shape - 1) * np.exp(coefficient * covariate(subject, time))


def integrate_hazard(hazard, subject, low, high):
    jumps = [1, 2, 3, 4, 5, subject.date, subject.date - 0.05, subject.date + 0.05, 65 - subject.age0]
    edges = [low, *sorted(jump for jump in jumps if low < jump < high), high]
    return sum(quad(hazard, start, end)[0] for start, end in pairwise(edges))


def compute_survival_loglik(fit, covariate, visits):
    total = 0.0
    for subject in visits.drop_duplicates("id").itertuples():
        hazard = build_hazard(fit, covariate, subject)
        total += subject.event * np.log(hazard(subject.event_time))
        total -= integrate_hazard(hazard, subject, 0, subject.event_time)
    return total


def compute_risks(fit, covariate, visits, landmark, end):
    return [
        -np.expm1(-integrate_hazard(build_hazard(fit, covariate, subject), subject, landmark, end))
        for subject in visits.drop_duplicates("id").itertuples()
    ]
