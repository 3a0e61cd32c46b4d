"""PSIS-LOO equals ArviZ's, and does not depend on the process-wide warning filters."""

import warnings
from dataclasses import replace

import arviz as az
import numpy as np
import pytest

from pyrojlcm.diagnostics.arviz_bridge import compute_psis_loo, get_pareto_k_threshold
from pyrojlcm.diagnostics.bayes_criteria import loo
from tests.bayes.fits import fit_default_posterior

HEAVY_TAILED = -np.random.default_rng(0).exponential([0.1, 0.6, 2.0], (4, 100, 3))


def test_no_warning_is_issued_so_no_filter_is_needed(monkeypatch):
    log_likelihood = np.dstack([HEAVY_TAILED, np.full((4, 100), -2.0), HEAVY_TAILED[..., 0]])
    log_likelihood[0, 0, -1] = -np.inf
    get_pareto_k_threshold(400)  # imports ArviZ
    issued = []
    monkeypatch.setattr(warnings, "warn", lambda message, *_, **__: issued.append(message))
    elpd, pareto_k = compute_psis_loo(log_likelihood, 1.0)
    assert pareto_k[2] > get_pareto_k_threshold.__wrapped__(400)
    assert issued == []
    assert (elpd[3:].tolist(), pareto_k[3:].tolist()) == ([-2.0, -np.inf], [0.0, np.inf])


def test_values_and_threshold_equal_those_of_arviz():
    with pytest.warns(UserWarning, match="Estimated shape parameter"):
        expected = az.loo(az.from_dict({"log_likelihood": {"joint": HEAVY_TAILED}}), pointwise=True, reff=0.8)
    np.testing.assert_allclose(compute_psis_loo(HEAVY_TAILED, 0.8), [expected.elpd_i, expected.pareto_k])
    assert get_pareto_k_threshold(400) == expected.good_k < 0.7 == get_pareto_k_threshold(4000)


def test_few_draws_lower_the_threshold_for_unreliable_subjects():
    record = fit_default_posterior().record
    result = loo(replace(record, draws=record.draws[:4, :25]))
    assert result.pareto_k.between(0.5, 0.7).any()
    assert list(result.unreliable) == list(result.pareto_k.index[result.pareto_k > 0.5])
