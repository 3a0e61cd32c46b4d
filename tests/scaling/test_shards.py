"""Results are independent of sharding, subsampling and the thread count."""

import subprocess
import sys
import threading
import traceback
import warnings
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Trace_ELBO

import pyrojlcm as pj
from pyrojlcm.backends import shards
from pyrojlcm.backends.objective import Objective
from pyrojlcm.common import threads
from pyrojlcm.data import covariate_lookup
from pyrojlcm.estimates import uncertainty
from pyrojlcm.estimates.spans import MIN_EXPECTED_COUNT, _find_earliest_time
from pyrojlcm.inference import search, staged_search
from pyrojlcm.inference.svi import point_guide
from tests.configurations import CONFIGURATIONS, fit_configuration


@pytest.fixture
def three_threads():
    previous_count = threads.set_local_thread_count(3)
    yield
    threads.set_local_thread_count(previous_count)


def assert_equal(actual, expected):
    if isinstance(actual, torch.Tensor):
        assert torch.equal(actual, expected)
    elif isinstance(actual, pd.DataFrame | pd.Index):
        assert actual.equals(expected)
    elif isinstance(actual, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    elif actual is not None:
        for field in fields(actual):
            assert_equal(getattr(actual, field.name), getattr(expected, field.name))


@given(st.integers(0, 100), st.integers(1, 100))
def test_slice_subjects_equals_take(start, subject_count):
    cohort = CONFIGURATIONS["two-markers-diagonal"].data.cohort
    assert_equal(
        cohort.slice_subjects(start, start + subject_count), cohort.take(torch.arange(start, start + subject_count))
    )


@pytest.mark.parametrize("name", ["logistic-competing-entry", "link", "sticky-competing", "value-entry"])
def test_sharded_results_equal_unsharded_results(name, monkeypatch, three_threads):
    fit, visits = fit_configuration(name), CONFIGURATIONS[name].visits

    def compute_tables(result):
        tables = [result.class_probabilities, result.predict_class(visits), result.residuals(), result.random_effects()]
        tables += [result.predict_risk(visits, 1, 0.5, draws=4), result.predict_marker(visits, [1, 0.5], draws=4)]
        return [*tables, result.class_paths() if "sticky" in name else result.ppc(draws=3).markers]

    expected, cohort = compute_tables(fit), fit.record.data.cohort
    monkeypatch.setattr(
        shards, "MAX_SHARD_SIZE", len(cohort) // 3 if name in ("link", "logistic-competing-entry") else 400
    )
    sharded_fit = pj.Fit(replace(fit.record))
    assert len(sharded_fit.record.fitted.shards) > 1
    for table, expected_table in zip(compute_tables(sharded_fit), expected, strict=True):
        pd.testing.assert_frame_equal(table, expected_table, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", ["neural", "own-gate-piecewise", "value-entry"])
def test_a_fit_is_bitwise_identical_for_any_thread_count(name, monkeypatch, three_threads):
    unsharded = fit_configuration(name)  # before MAX_SHARD_SIZE is patched, since the fit is cached for other tests
    configuration, thread_count = CONFIGURATIONS[name], threading.active_count()
    size = len(configuration.visits if "value" in name else configuration.data.cohort)
    monkeypatch.setattr(shards, "MAX_SHARD_SIZE", size - 1)
    parallel_fit = pj.fit(configuration.data, **configuration.options)
    assert (torch.get_num_threads(), threading.active_count()) == (3, thread_count)
    threads.set_local_thread_count(1)
    serial_fit = pj.fit(configuration.data, **configuration.options)
    assert torch.equal(parallel_fit.record.point, serial_fit.record.point)
    assert torch.equal(parallel_fit.record.covariance, serial_fit.record.covariance)
    assert parallel_fit.loglik == pytest.approx(unsharded.loglik, abs=0.05)


def test_tasks_run_concurrently_in_the_callers_gradient_mode_and_propagate_errors(three_threads):
    barrier = threading.Barrier(3, timeout=30)

    def run_task(number):
        barrier.wait()
        return number, torch.get_num_threads(), torch.is_grad_enabled()

    with torch.no_grad():
        assert threads.parallel_map(run_task, range(3)) == [(number, 1, False) for number in range(3)]
    with pytest.raises(ZeroDivisionError):
        threads.parallel_map(lambda number: 1 / number, range(3))
    assert torch.get_num_threads() == 3


def test_the_pyro_model_of_a_weighted_subsample_is_its_objective():
    record = fit_configuration("logistic-competing-entry").record
    weights = torch.linspace(1, 5, len(record.data.cohort), dtype=torch.float64)
    objective, layout = Objective(record.model, record.data.cohort, weights), record.model.layout
    with pyro.get_param_store().scope():
        loss = Trace_ELBO().loss(lambda: objective.pyro_model(None), lambda: point_guide(layout, record.point))
    assert -loss == pytest.approx(objective.compute_value(record.point[None]).item(), rel=1e-10)


@pytest.mark.parametrize("method", ["quasi-newton", "em", "svi"])
def test_a_search_on_a_subsample_reaches_the_full_cohorts_optimum(method, monkeypatch):
    configuration, expected = CONFIGURATIONS["constant"], fit_configuration("constant").loglik
    monkeypatch.setattr(search, "SUBSAMPLE_SIZE", len(configuration.data.cohort) // 4)
    fit = pj.fit(configuration.data, **configuration.options, method=method)
    assert fit.loglik == pytest.approx(expected, abs=0.01)


def test_a_warm_start_on_a_subsample_reaches_the_full_cohorts_optimum(monkeypatch):
    configuration, expected = CONFIGURATIONS["independent-effects"], fit_configuration("independent-effects").loglik
    monkeypatch.setattr(staged_search, "SCREENING_VISIT_COUNT", len(configuration.visits) // 4)
    monkeypatch.setattr(staged_search, "WARM_START_VISIT_COUNT", len(configuration.visits) * 2 // 5)
    assert pj.fit(configuration.data, **configuration.options).loglik == pytest.approx(expected, abs=0.05)


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from([0, 1 / 64, 0.25, 0.5, 1])), min_size=1, max_size=12))
def test_a_span_starts_where_the_cumulative_weight_reaches_the_minimum(rows):
    times, weights = np.array(rows, dtype=float).T.copy()
    min_weight = min(MIN_EXPECTED_COUNT, weights.sum() / 2)
    expected = min(time for time in times if weights[times <= time].sum() >= min_weight)
    assert _find_earliest_time(torch.from_numpy(times), torch.from_numpy(weights)) == expected


def test_worker_threads_change_the_warning_filters_only_under_the_lock(monkeypatch, three_threads):
    fit = fit_configuration("value-entry")
    visits = CONFIGURATIONS["value-entry"].visits
    original_enter = warnings.catch_warnings.__enter__
    unguarded = []

    def record_entry(self):
        if threading.current_thread() is not threading.main_thread() and not covariate_lookup._LOCK.locked():
            unguarded.append(traceback.format_stack())
        return original_enter(self)

    monkeypatch.setattr(warnings.catch_warnings, "__enter__", record_entry)
    monkeypatch.setattr(uncertainty, "MAX_CHUNK_SIZE", 100)
    assert len(fit.predict_risk(visits, 1, 0.5, draws=2)) == len(fit.class_intervals()) // fit.G
    assert not unguarded


def test_a_thread_that_outlives_the_main_script_finishes_its_tasks():
    script = """
import threading, torch
from pyrojlcm.common.threads import parallel_map

def run_after_main():
    threading.main_thread().join()
    print(parallel_map(abs, [-1, -2]))

torch.set_num_threads(2)
threading.Thread(target=run_after_main).start()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[1, 2]\n"
