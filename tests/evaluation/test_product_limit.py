"""The Kaplan-Meier estimator and the censoring distribution, against SciPy's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pyrojlcm.data.cohort import Events
from pyrojlcm.events.censoring import CensoringDistribution
from pyrojlcm.events.product_limit import estimate_kaplan_meier


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=8))
def test_kaplan_meier_matches_scipy(life_table):
    event_counts, censored_counts = np.array(life_table).T
    times = np.arange(len(life_table))
    sample = stats.CensoredData(times.repeat(event_counts), right=times.repeat(censored_counts))
    survival, _ = estimate_kaplan_meier(event_counts, event_counts + censored_counts)
    np.testing.assert_allclose(survival, [1, *stats.ecdf(sample).sf.evaluate(times)])


def test_censoring_draws_follow_the_reverse_kaplan_meier_curve_from_entry():
    duration, cause = np.array([0.5, 1, 1, 1, 2, 2, 3, 3, 5]), np.array([1, 0, 0, 1, 0, 2, 1, 0, 1])
    entry = torch.arange(len(duration), dtype=torch.float64)
    events = Events(entry, entry + torch.from_numpy(duration), torch.from_numpy(cause))
    draws = (CensoringDistribution(events).sample(20_000, torch.Generator().manual_seed(0)) - entry).numpy()
    expected = stats.ecdf(stats.CensoredData.right_censored(duration, cause > 0)).sf.evaluate([1, 2, 3])
    assert np.unique(draws).tolist() == [1, 2, 3, 5]
    assert [(draws > time).mean() for time in (1, 2, 3)] == pytest.approx(expected, abs=0.005)


def test_censoring_draws_are_infinite_without_observed_censoring():
    time = torch.tensor([1.0, 2.0], dtype=torch.float64)
    assert (
        CensoringDistribution(Events(0 * time, time, torch.tensor([1, 1]))).sample(3, torch.Generator()).isinf().all()
    )
