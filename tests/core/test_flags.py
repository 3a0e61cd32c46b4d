"""What the data cannot determine is flagged or rejected by name, with no false positives."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import pyrojlcm as pj
from pyrojlcm.random_effects.identifiability import find_unidentified_variances
from tests.cohorts import simulate_two_classes
from tests.configurations import FORMULAS, fit_configuration
from tests.shared import read_shared_table


def fit_with_flags(visits, G=1, formulas=None, **options):
    with warnings.catch_warnings(action="ignore", category=pj.ConvergenceWarning):
        fit = pj.fit(pj.JointData(visits, **FORMULAS | (formulas or {})), G, **options)
    return fit, dict(fit.flags.values)


def build_survival(right_side):
    return {"survival": f"Surv(event_time, event) ~ {right_side}"}


@pytest.mark.parametrize(
    ("right_side", "level", "expected"),
    [
        ("trt + site", "a", ["'site' = 'a'", "site[T.b]", "site[T.c]"]),
        ("trt + site", "c", ["'site' = 'c'", "site[T.c]"]),
        ("x + I(site == 'b')", "b", ["'site' = 'b'"]),
    ],
)
def test_a_level_without_events_is_flagged(right_side, level, expected):
    visits = simulate_two_classes().assign(site=lambda table: np.array(["a", "b", "c"])[table.id % 3])
    assert not fit_with_flags(visits, formulas=build_survival(right_side))[1]
    _, flags = fit_with_flags(visits.assign(event=visits.event * (visits.site != level)), 1, build_survival(right_side))
    assert all(text in flags["level without events"] for text in expected)
    assert "trt" not in flags["level without events"]


def test_an_interaction_cell_without_events_is_flagged():
    visits = simulate_two_classes().eval("odd = id % 2").eval("event = event * (1 - odd * trt)")
    assert "'trt:odd'" in fit_with_flags(visits, 1, build_survival("trt * odd"))[1]["level without events"]


def test_a_level_without_events_of_one_cause_is_flagged_unless_the_effect_is_common():
    visits = simulate_two_classes(competing=True)
    visits["event"] = visits.event.mask((visits.event == 2) & (visits.trt == 1), 0)
    assert "of cause '2'" in fit_with_flags(visits)[1]["level without events"]
    assert not fit_with_flags(visits, 1, build_survival("common(trt)"))[1]


def test_a_level_without_events_in_one_class_is_flagged():
    visits = simulate_two_classes().eval("event = event * (1 - (truth == 2) * trt)")
    _, flags = fit_with_flags(visits, 2, build_survival("mixture(trt)"))
    assert "Class 2 has 0.0 expected events with 'trt' = 1" in flags["level without events"]


@pytest.mark.parametrize(
    ("visit_count", "random", "expected"),
    [
        (1, "~ 1", "sd(Intercept), residual_sd of"),
        (2, "~ time", "sd(Intercept), cor(Intercept, time), sd(time), residual_sd of"),
        (2, "~ 1", None),
        (3, "~ time", None),
    ],
)
def test_variances_that_the_visits_cannot_identify_are_flagged(visit_count, random, expected):
    visits = simulate_two_classes(visits=visit_count)
    visits["time"] = visits.groupby("id").cumcount()
    _, flags = fit_with_flags(visits, 1, {"longitudinal": "y ~ 1", "mixture": None, "random": random, "survival": None})
    assert (expected in flags["unidentified variances"]) if expected else "unidentified variances" not in flags
    assert not expected or "variance at zero" not in flags


@given(
    patterns=st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4), min_size=1, max_size=3),
    size=st.integers(1, 3),
    diagonal=st.booleans(),
)
def test_identifiability_equals_the_rank_of_the_dense_jacobian(patterns, size, diagonal):
    designs = [np.vander(times, size, increasing=True).astype(float) for times in patterns]
    assume(np.linalg.matrix_rank(np.vstack(designs)) == size)
    entries = [(row, column) for row in range(size) for column in range(row + 1) if row == column or not diagonal]
    derivatives = [[np.outer(z[:, row], z[:, column]) for z in designs] for row, column in entries]
    derivatives.append([np.eye(len(z)) for z in designs])
    jacobian = np.array([np.concatenate([(block + block.T).ravel() for block in blocks]) for blocks in derivatives])
    designs *= 200
    subject = torch.from_numpy(np.repeat(np.arange(len(designs)), [len(z) for z in designs]))
    actual = find_unidentified_variances(torch.from_numpy(np.vstack(designs)), subject, diagonal)
    assert bool(actual) == (np.linalg.matrix_rank(jacobian) < len(jacobian))


def test_a_class_of_event_times_recoded_from_zero_is_discarded_and_the_times_are_flagged():
    visits = read_shared_table("data/pbc.csv")
    earliest_ids = visits.query("dead == 1").groupby("id").years.first().nsmallest(10).index
    visits = visits[~visits.id.isin(earliest_ids) | (visits.year == 0)]
    visits = visits.assign(years=visits.years.mask(visits.id.isin(earliest_ids), 1e-7))
    formulas = {
        "time": "year",
        "longitudinal": "logbili ~ year",
        "mixture": None,
        "survival": "Surv(years, dead) ~ age10",
    }
    fit, flags = fit_with_flags(visits, 3, formulas)
    assert fit.estimates.query("submodel == 'survival' and term == 'scale'").estimate.min() > 1
    assert "10 events at time 1e-07" in flags["near-zero event times"]


def test_near_zero_event_times_are_flagged_only_under_a_weibull():
    visits = simulate_two_classes().query("id > 3 or time < 0.5")
    visits.loc[visits.id <= 3, ["time", "event_time", "event"]] = 0.0, 1e-5, 1
    assert "3 events at time 1e-05" in fit_with_flags(visits)[1]["near-zero event times"]
    assert not fit_with_flags(visits, hazard="piecewise")[1]


def test_a_noise_free_marker_is_rejected():
    visits = simulate_two_classes().assign(y=lambda table: (np.sin(table.id) + np.cos(table.id) * table.time).round(7))
    with pytest.raises(pj.DataError, match="'y' has no measurement noise"):
        fit_with_flags(visits, 2)


def test_tied_event_times_are_rejected_by_their_cause():
    visits = simulate_two_classes()
    with pytest.raises(pj.DataError, match="are at one time, 5,"):
        fit_with_flags(visits.assign(event_time=5.0))
    with pytest.raises(pj.DataError, match=r"events at 1 distinct time.*hazard='piecewise'") as caught:
        fit_with_flags(visits.assign(event_time=np.where(visits.truth == 1, 5.0, 9.0), event=visits.truth == 1), 2)
    assert "fixed" not in str(caught.value)
    assert "residual" not in str(caught.value)


def test_the_hint_for_a_singular_direction_depends_on_the_mode():
    visits, formulas = simulate_two_classes(visits=1), {"longitudinal": "y ~ 1", "mixture": None, "random": "~ 1"}
    assert "mode='map'" in fit_with_flags(visits, 1, formulas, mode="mle")[1]["not converged"]
    diffuse = {"family": "Normal", "loc": 0, "scale": 1e4}
    priors = {"y.effects_diagonal": diffuse, "y.log_residual_sd": diffuse}
    assert "tighter priors" in fit_with_flags(visits, 1, formulas, priors=priors)[1]["not converged"]


def test_a_second_optimum_that_is_nearly_as_good_is_flagged():
    """Three equally spaced groups in two classes: the middle group can join either neighbour."""
    noise = np.random.default_rng(0).normal(0, 0.3, 200)
    levels = np.repeat([-3.0, 0.0, 3.005], 200)
    visits = pd.DataFrame({"id": np.arange(600) // 4, "time": np.arange(600) % 4, "y": levels + np.tile(noise, 3)})
    formulas = {"longitudinal": "y ~ 1", "mixture": None, "random": "~ 0", "survival": None}
    assert "33% of the subjects" in fit_with_flags(visits, 2, formulas)[1]["other optimum"]
    assert not fit_with_flags(visits, 3, formulas)[1]


@pytest.mark.parametrize("name", ["value-entry", "sticky-competing"])
def test_a_staged_search_counts_only_the_starts_of_the_fitted_model(name):
    estimation = fit_configuration(name).estimation
    assert estimation["starts"] == estimation["reached"] == 1
