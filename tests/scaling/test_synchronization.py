"""An iteration of BFGS, EM or HMC on a device synchronises with it once, and gives the CPU's results."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.scaling import simulated_device
from tests.scaling import synchronization_checks as checks

# A toy objective, which isolates the step functions, and configurations with each integrator.
STATIC_NAMES = ["mixture", "neural", "logistic-competing-entry"]
OBJECTIVE_NAMES = [*STATIC_NAMES, "value-entry", "sticky-competing"]


@pytest.fixture(scope="module")
def run_check():
    if not simulated_device.SUPPORTED:
        pytest.skip("this version of torch has no backends in Python")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), checks.install_device) as executor:
        yield lambda *arguments: executor.submit(*arguments).result()


def test_the_simulated_device_counts_every_kind_of_synchronization(run_check):
    run_check(checks.check_counter)


@pytest.mark.parametrize("name", OBJECTIVE_NAMES)
def test_a_bfgs_iteration_synchronizes_once(run_check, name):
    run_check(checks.check_optimizer, name, "quasi-newton")


@pytest.mark.parametrize("name", STATIC_NAMES)
def test_an_em_iteration_synchronizes_once(run_check, name):
    run_check(checks.check_optimizer, name, "em")


@pytest.mark.parametrize("name", OBJECTIVE_NAMES)
def test_an_hmc_transition_synchronizes_once(run_check, name):
    run_check(checks.check_sampler, name)
