"""Concurrent calls return the results of serial calls, and leave the process state unchanged."""

import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import am_i_wrapped

import pyrojlcm as pj
from pyrojlcm.common.threads import use_thread_pool
from pyrojlcm.inference import nuts, pyro_state, svi
from pyrojlcm.membership.gates import ModuleGate
from pyrojlcm.models.priors import FAMILIES, build_prior
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, FORMULAS, fit_configuration

VISITS = simulate_two_classes(60)


def compute_estimates(G=2, **options):
    data = pj.JointData(VISITS, **FORMULAS | {"longitudinal": "y ~ time + bs(x, df=3)", "membership": "~ x"})
    return pj.fit(data, G, gate="logistic", starts=2, **options).estimates[["estimate", "se"]].to_numpy()


def compute_predictions(name):
    visits = CONFIGURATIONS[name].visits.head(100)
    risks = fit_configuration(name).predict_risk(visits, 1, 3, draws=20)
    return np.append(risks.select_dtypes(float), fit_configuration(name).predict_class(visits))


def export_draws():
    groups = fit_configuration("constant", "bayes").to_arviz()
    return np.concatenate(
        [values.values.ravel() for name in ("prior", "posterior") for values in groups[name].values()]
    )


TASKS = {
    "quasi-newton": compute_estimates,
    "svi": lambda: compute_estimates(1, method="svi", batch_size=30),
    "hmc": lambda: compute_estimates(1, mode="bayes", chains=2, draws=4),
    "nuts": lambda: compute_estimates(1, mode="bayes", method="nuts", chains=1, draws=4),
    "to_arviz": export_draws,
    "loo": lambda: np.asarray(fit_configuration("constant", "bayes").loo().pointwise),
    "custom gate": lambda: compute_predictions("own-gate-piecewise"),
    "switching": lambda: compute_predictions("independent-effects"),
}


@pytest.fixture(scope="module", autouse=True)
def short_chains():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nuts, "WARM_UP_LENGTH", 10)
        patch.setattr(nuts, "MAX_TREE_DEPTH", 3)
        patch.setattr(svi, "MAX_STEP_COUNT", 30)
        yield


pytestmark = pytest.mark.filterwarnings("ignore::pyrojlcm.ConvergenceWarning")


class SiteRecorder(Messenger):
    """Records the sites that reach Pyro's global handler stack, by whether PYRO_LOCK is held."""

    def __init__(self):
        self.locked_sites, self.unlocked_sites = [], []

    def _process_message(self, site):
        (self.locked_sites if pyro_state.PYRO_LOCK._is_owned() else self.unlocked_sites).append(site["name"])


@pytest.fixture(scope="module")
def serial_results(short_chains):
    with SiteRecorder() as recorder, warnings.catch_warnings():
        warnings.simplefilter("ignore", pj.ConvergenceWarning)
        return {name: task() for name, task in TASKS.items()}, recorder


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def run_in_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def get_process_state():
    """Return the global state, except the warning filters, which pandas itself swaps without a lock."""
    return {
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "torch": (torch.get_default_dtype(), torch.get_num_threads(), run_in_new_thread(torch.get_num_threads)),
        "pyro": (dict(pyro.get_param_store()), am_i_wrapped()),
        "numpy": np.geterr(),
        "pandas": pd.describe_option(_print_desc=False),
        "threads": threading.active_count(),
    }


def test_concurrent_results_equal_serial_results(serial_results, frequent_switches):
    before, names = get_process_state(), [name for name in TASKS for _ in range(2)]
    with ThreadPoolExecutor(len(names)) as pool:
        results = list(pool.map(lambda name: TASKS[name](), names))
    for name, result in zip(names, results, strict=True):
        np.testing.assert_array_equal(result, serial_results[0][name], err_msg=name)
    assert get_process_state() == before


def test_no_site_reaches_pyros_shared_stack_outside_the_lock(serial_results):
    assert serial_results[1].locked_sites and not serial_results[1].unlocked_sites


def test_concurrent_calls_restore_the_warning_filters(serial_results, frequent_switches):
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: TASKS["loo"](), range(8)))
    assert warnings.filters == before


def test_threads_that_share_a_users_gate_do_not_share_its_weights():
    class SlowLinear(torch.nn.Linear):
        def forward(self, inputs):
            time.sleep(0.05)  # lets the other thread swap in its weights
            return super().forward(inputs)

    with torch.random.fork_rng(devices=[]):
        gate = ModuleGate(SlowLinear(1, 1, bias=False))
    ones = torch.ones(1, 1, 1, dtype=torch.float64)
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(
            lambda w: gate.compute_network_logits({"order": ones, "scale": ones, "weights": w * ones}, ones[0]), [2, 3]
        )
    assert [output.item() for output in outputs] == [2, 3]


def test_concurrent_reports_are_equal_and_keep_matplotlibs_settings(tmp_path):
    fit = fit_configuration("survival-alone")
    expected = fit.report(tmp_path / "alone.html").read_text()
    before = dict(matplotlib.rcParams)
    with ThreadPoolExecutor(2) as pool:
        paths = list(pool.map(fit.report, [tmp_path / "first.html", tmp_path / "second.html"]))
    assert all(path.read_text() == expected for path in paths)
    assert dict(matplotlib.rcParams) == before


@pytest.mark.parametrize("name", ["nuts", "to_arviz"])
def test_the_global_random_stream_is_independent_of_a_concurrent_task(name, serial_results):
    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as pool:
        reference_generator = torch.Generator().set_state(torch.get_rng_state())
        future, matches = pool.submit(TASKS[name]), []
        while not future.done():
            matches.append(torch.rand(1).item() == torch.rand(1, generator=reference_generator).item())
    assert matches and all(matches)
    np.testing.assert_array_equal(future.result(), serial_results[0][name])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_of_priors_draws_from_the_generator_given(family):
    prior = build_prior("site", {"family": family, "df": 3, "loc": 0, "scale": 1}, (2, 3))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        expected = prior.sample()
    with pyro_state.GeneratorMode(torch.Generator().manual_seed(1)):
        assert torch.equal(prior.sample(), expected)


def test_a_thread_pool_keeps_the_thread_count_of_other_threads():
    def get_thread_counts():
        return torch.get_num_threads(), run_in_new_thread(torch.get_num_threads)

    def run_worker():
        counts_in_pool = use_thread_pool()(get_thread_counts)()
        return counts_in_pool, get_thread_counts()

    default_count = run_in_new_thread(torch.get_num_threads)
    torch.get_num_threads()  # fixes this thread's own count, which the rest of the suite relies on
    run_in_new_thread(torch.set_num_threads, 3)
    try:
        assert run_in_new_thread(run_worker) == ((1, 3), (3, 3))
    finally:
        run_in_new_thread(torch.set_num_threads, default_count)
