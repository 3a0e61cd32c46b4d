"""The multistart search escapes local optima, and the network is trained only where it can change the result."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

import pyrojlcm as pj
from pyrojlcm.backends.objective import Objective
from pyrojlcm.common.progress import create_progress_bar
from pyrojlcm.fitting import build_model
from pyrojlcm.inference import gate_training, optimum
from pyrojlcm.inference.quasi_newton import run_bfgs
from pyrojlcm.inference.search import MultistartSearch
from pyrojlcm.inference.staged_search import search_by_stages
from pyrojlcm.inference.starts import OneClassFit, StartInitializer
from tests.configurations import fit_configuration


def build_initializer(subject_means, G):
    """Return the objective and the initializer of G classes, for four visits around each of ``subject_means``."""
    rows = np.arange(4 * len(subject_means))
    y = np.repeat(subject_means, 4) + np.random.default_rng(0).normal(0, 0.5, len(rows))
    visits = pd.DataFrame({"id": rows // 4, "time": rows % 4, "y": y})
    data = pj.JointData(visits, longitudinal="y ~ 1", random="~ 0", survival=None)
    objective, generator = Objective(build_model(data, G, {}), data.cohort), torch.Generator().manual_seed(0)
    return objective, StartInitializer(objective.model.layout, OneClassFit.fit(objective, generator), generator)


def test_outlier_starts_center_a_class_on_an_outlying_subject():
    objective, initializer = build_initializer([0.0] * 199 + [2.5], 2)
    natural = objective.model.to_natural(initializer.draw_outlier_starts(20, objective))
    is_mean = [label.key[:3] == ("longitudinal", "Intercept", 2) for label in objective.model.labels]
    assert ((natural[:, is_mean] - 2.5).abs() < 0.5).sum() >= 5


def test_the_staged_search_reaches_the_optimum_before_the_final_refinement():
    record = fit_configuration("value-entry").record
    objective, bar = Objective(record.model, record.data.cohort), create_progress_bar("", None, False)
    result = search_by_stages(objective, run_bfgs, 2, None, torch.Generator().manual_seed(0), bar)
    assert result.optima.objective_values[0] == pytest.approx(
        objective.compute_value(record.point[None]).item(), abs=1e-3
    )


def test_a_contested_scale_is_trained_to_a_stationary_point():
    cohort = pj.simulate("quadratic-gate", 200, seed=5)  # every scale is within 2 of the best log evidence
    record = pj.fit(cohort.data, **cohort.options).record
    objective, layout = Objective(record.model, record.data.cohort), record.model.layout
    point = record.point.masked_fill(layout.get_site_mask(role="penalty") | layout.get_site_mask(role="weight"), 0.0)
    candidates, log_evidence = gate_training.train_network(objective, point, 0.0, torch.Generator().manual_seed(0))
    gate_objective = gate_training.build_gate_objective(objective, point)
    assert gate_objective.compute_value_and_gradient(candidates[log_evidence.argmax()][None])[1].norm() < 0.03


def test_split_and_merge_moves_escape_a_replicated_local_optimum(monkeypatch):
    means = np.array([-9.0, -3.0, 3.0, 9.0])
    objective, initializer = build_initializer(np.repeat(means, 25), 4)
    model = objective.model
    search = MultistartSearch(objective, initializer, run_bfgs, create_progress_bar("", None, False))
    is_mean = torch.tensor([label.key[:2] == ("longitudinal", "Intercept") for label in model.labels])
    # Two classes share the first cluster, and one class covers the last two.
    natural = model.to_natural(model.layout.start[None])
    natural[0, is_mean] = natural.new_tensor([-9.1, -8.9, -3.0, 6.0])
    natural[0, [label.term == "residual_sd" for label in model.labels]] = 2.0
    search.run_starts(model.from_natural(natural).repeat(2, 1))
    local_value = search.best_value
    assert search.replication_count == 2

    monkeypatch.setattr(search, "run_random_starts", lambda start_count: None)
    search.search_until_replicated(24)
    assert search.best_value > local_value + 100
    best = model.to_natural(search.optima.tensor)[search.optima.objective_values.argmax()]
    np.testing.assert_allclose(best[is_mean].sort().values, means, atol=0.2)


@pytest.mark.parametrize(("seed", "start_count"), [(4, 1), (0, 2)])
def test_a_linear_gate_needs_no_converged_network(seed, start_count, monkeypatch):
    """With seed 4 the constant-gate start has the first start's outcome parameters; with seed 0 it is distinct."""
    monkeypatch.setattr(optimum, "train_network", train_network := Mock(wraps=optimum.train_network))
    monkeypatch.setattr(gate_training, "run_bfgs", optimizer := Mock(wraps=run_bfgs))
    cohort = pj.simulate("linear-gate", 300, seed)
    assert pj.fit(cohort.data, **cohort.options | {"gate": "neural"}).gate == "logistic"
    assert train_network.call_count == start_count
    assert optimizer.call_count == 1 + 2 * start_count  # the constant gate, and two rounds for each network
