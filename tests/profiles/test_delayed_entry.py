"""A profile with delayed entry, against dense integration and simulated truth."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO
from scipy.special import softmax

import pyrojlcm as pj
from pyrojlcm.inference.svi import point_guide
from pyrojlcm.models.sampling import OutcomeSampler
from tests.profiles import oracle
from tests.profiles.cohorts import simulate_profile_cohort

CONTINUOUS = ("age", "size")
LEVELS = {"smoker": (0.0, 1.0), "node": (0.0, 1.0), "grade": ("I", "II", "III")}
TERMS = {
    "trt": lambda row: row["trt"],
    "age": lambda row: row["age"],
    "size": lambda row: row["size"],
    "smoker": lambda row: row["smoker"],
    "age:trt": lambda row: row["age"] * row["trt"],
    "age:smoker": lambda row: row["age"] * row["smoker"],
    "grade[T.II]": lambda row: row["grade"] == "II",
    "grade[T.III]": lambda row: row["grade"] == "III",
}
# Right side of the survival formula, profile, whether causes compete, and profile_dependence.
CASES = [
    ("trt", "age + smoker + node", False, "pairwise"),
    ("mixture(age) + trt", "age + size", False, "pairwise"),
    ("age + mixture(size) + smoker", "age + size + smoker + node", False, "pairwise"),
    ("smoker + grade", "age + smoker + node + grade", False, "shared"),
    ("age * trt + size", "age + size", True, "pairwise"),
    ("age * smoker + size", "age + size + smoker", False, "shared"),
    ("age + smoker", "age + smoker + node", True, "shared"),
]


def bind_case(right_side, profile, competing, dependence):
    table = simulate_profile_cohort(60, entry=True, competing=competing)
    table[["entry", "event_time"]] += 2
    survival = f"Surv(entry, event_time, event) ~ {right_side}"
    likelihood = oracle.build_likelihood(
        table, f"~ {profile}", 2, survival, "~ x", gate="logistic", profile_dependence=dependence
    )
    return table, likelihood, oracle.draw_random_point(likelihood.model, 4, 0.3)


def compute_cumulative_hazards(model, point, class_number, row, time):
    """Return each cause's cumulative hazard and its Weibull shape; ``row`` may hold arrays."""
    results = []
    for cause in model.encoder.terms.causes:
        pairs = zip(model.labels, model.to_natural(point)[0].tolist(), strict=True)
        params = {
            label.term: value
            for label, value in pairs
            if label.key[0] == "survival"
            and label.class_number in (None, class_number)
            and label.outcome_name in (None, cause)
        }
        predictor = sum(params[term] * compute(row) for term, compute in TERMS.items() if term in params)
        results.append(((time / params["scale"]) ** params["shape"] * np.exp(predictor), params["shape"]))
    return results


def build_grid(model, point, class_number, hazard_columns):
    """Return a dense grid over the profile covariates in the hazard, with its probabilities in ``weight``."""
    params, axes = oracle.get_class_parameters(model, point, class_number), {}
    terms = model.encoder.terms
    for name in [*terms.profile_continuous, *(name for name, _ in terms.profile_levels)]:
        if name not in hazard_columns:
            axes[name] = [np.nan]
        elif name in CONTINUOUS:
            axes[name] = params[f"mean({name})"] + params[f"sd({name})"] * np.linspace(-6, 6, 25)
        else:
            axes[name] = LEVELS[name]
    grid = pd.DataFrame(product(*axes.values()), columns=list(axes))
    weights = np.array([oracle.compute_density(terms, params, row) for _, row in grid.iterrows()])
    return grid.assign(weight=weights / weights.sum())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_the_denominator_averages_survival_over_each_class_profile(case):
    table, likelihood, point = bind_case(*case)
    model, table = likelihood.model, table[:5]
    classes = [oracle.get_class_parameters(model, point, class_number) for class_number in (1, 2)]
    class_probs = softmax([params["Intercept"] + params["x"] * table["x"] for params in classes], axis=0)
    numerator, denominator = class_probs * oracle.compute_densities(model, point, table), class_probs.copy()
    for index, class_number in enumerate((1, 2)):
        for cause, (cumulative, shape) in enumerate(
            compute_cumulative_hazards(model, point, class_number, table, table.event_time), 1
        ):
            numerator[index] *= np.exp(-cumulative) * (shape * cumulative / table.event_time) ** (table.event == cause)
        grid = build_grid(model, point, class_number, case[0])
        for subject, row in table.iterrows():
            hazards = compute_cumulative_hazards(model, point, class_number, grid.assign(trt=row.trt), row.entry)
            denominator[index, subject] *= (grid.weight * np.exp(-sum(hazard for hazard, _ in hazards))).sum()
    expected, model_params = np.log(numerator.sum(0) / denominator.sum(0)), model.unpack_params(point)
    np.testing.assert_allclose(likelihood.compute_log_likelihood(model_params)[0, :5], expected, atol=1e-4)
    torch.testing.assert_close(
        likelihood.freeze_outcome_params(model_params).compute_log_likelihood(model_params),
        likelihood.compute_log_likelihood(model_params),
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_the_pyro_model_has_the_same_density(case):
    _, likelihood, point = bind_case(*case)
    model = likelihood.model
    expected = likelihood.compute_log_likelihood(model.unpack_params(point)).sum() + model.compute_log_prior(point)
    loss = TraceEnum_ELBO(max_plate_nesting=1).loss(
        model.bind(likelihood.cohort), partial(point_guide, model.layout, point[0])
    )
    assert -loss == pytest.approx(expected.item(), abs=1e-8)


def test_the_profile_site_scores_other_values():
    _, likelihood, point = bind_case(*CASES[1])
    model, cohort = likelihood.model.bind(likelihood.cohort), likelihood.cohort
    guide_trace = poutine.trace(point_guide).get_trace(model.layout, point[0])
    other = model.profile.get_observed(cohort) + 0.5
    values = {"profile": other, "class": torch.ones(len(cohort), dtype=torch.long)}
    site = poutine.trace(poutine.condition(poutine.replay(model, guide_trace), values)).get_trace().nodes["profile"]
    prepared = model.profile.prepare(model.profile.with_observed(cohort, other))
    expected = model.profile.compute_log_density(model.unpack_params(point)["profile"], prepared)[0, 1]
    torch.testing.assert_close(site["fn"].log_prob(other), expected)


def simulate_entrants(subject_count, log_hazard_ratio):
    """Return the subjects who survive to entry, from a population in which x has class means 0 and 1.5."""
    rng = np.random.default_rng(0)
    is_high_risk = rng.random(subject_count) < 0.4
    x, smoker = rng.normal(1.5 * is_high_risk, 1), rng.random(subject_count) < np.where(is_high_risk, 0.7, 0.3)
    hazard_ratio = np.exp(log_hazard_ratio * (x + smoker))
    event_time = np.where(is_high_risk, 76, 94) * (rng.exponential(size=subject_count) / hazard_ratio) ** (1 / 8)
    entry = rng.uniform(50, 85, subject_count)
    table = pd.DataFrame({"id": range(subject_count), "x": x, "smoker": smoker * 1, "entry": entry})
    table = table.assign(exit=np.minimum(event_time, entry + 12), dead=event_time < entry + 12)
    return table[event_time > entry]


@pytest.mark.parametrize(("right_side", "log_hazard_ratio"), [("1", 0.0), ("x + smoker", 0.5)])
def test_profiles_describe_the_population_before_entry(right_side, log_hazard_ratio):
    entrants = simulate_entrants(20_000, log_hazard_ratio)
    survival = f"Surv(entry, exit, dead) ~ {right_side}"
    fit = pj.fit(pj.JointData(entrants, longitudinal=None, survival=survival, profile="~ x + smoker"), 2)
    truth = {"mean(x)": [0, 1.5], "sd(x)": [1, 1], "P(smoker=1)": [0.3, 0.7], "Intercept": [np.log(0.4 / 0.6)]}
    for term, expected in (truth | {"x": [0.5], "smoker": [0.5]} if log_hazard_ratio else truth).items():
        rows = fit.estimates.query("term == @term")
        assert (np.abs(rows.estimate - expected) < 3 * rows.se).all(), term
    replicates = fit.record.fitted.replicate(fit.record.estimate, torch.Generator().manual_seed(0))["profile"][0]
    np.testing.assert_allclose(replicates.mean(0), entrants[["x", "smoker"]].mean(), atol=0.025)


def test_simulated_cohorts_keep_the_covariates():
    _, likelihood, point = bind_case(*CASES[2])
    cohort = likelihood.simulate(likelihood.model.unpack_params(point), torch.Generator().manual_seed(0))
    assert torch.equal(cohort.profile_discrete, likelihood.cohort.profile_discrete)
    assert (cohort.events.time > cohort.events.entry).all()
    assert not torch.equal(cohort.events.time, likelihood.cohort.events.time)


def test_replicates_draw_classes_given_the_profile_and_entry():
    table, likelihood, point = bind_case(*CASES[1])
    model = likelihood.model
    classes = [oracle.get_class_parameters(model, point, class_number) for class_number in (1, 2)]
    weights = softmax([params["Intercept"] + params["x"] * table["x"] for params in classes], axis=0)
    weights *= oracle.compute_densities(model, point, table)
    weights *= [
        np.exp(-compute_cumulative_hazards(model, point, class_number, table, table.entry)[0][0])
        for class_number in (1, 2)
    ]
    params = model.unpack_params(point.expand(3000, -1))
    shard = OutcomeSampler(model.integrator, likelihood.cohort, params).entry_shard
    drawn = model.integrator.draw_latent(params, shard, torch.Generator().manual_seed(0)).classes
    np.testing.assert_allclose(drawn.double().mean(0), weights[1] / weights.sum(0), atol=0.04)


@pytest.mark.parametrize("term", ["log(age)", "I(age^2)", "age:size", "I(age > 60)"])
def test_a_nonlinear_term_is_refused(term):
    data = pj.JointData(
        simulate_profile_cohort(entry=True),
        longitudinal=None,
        survival=f"Surv(entry, event_time, event) ~ {term}",
        profile="~ age + size",
    )
    with pytest.raises(pj.DataError, match=r"not linear in the profile covariates 'age'"):
        pj.fit(data, 2)


def test_the_entry_time_is_refused_as_a_profile_covariate():
    table = simulate_entrants(300, 0.0).assign(age65=lambda rows: (rows.entry.round() - 65) / 10)
    data = pj.JointData(table, longitudinal=None, survival="Surv(entry, exit, dead) ~ 1", profile="~ x + age65")
    with pytest.raises(pj.DataError, match="'age65' is the entry time"):
        pj.fit(data, 2)
