"""Time one feature on one cohort, in a new process. Each function returns a `Timing`."""

import warnings
from typing import NamedTuple

import harness


class Timing(NamedTuple):
    seconds: float
    megabytes: float
    converged: bool = True


def time_in_python(feature, stored_cohort):
    harness.run_in_new_process(feature.prepare_files, stored_cohort)
    (converged, seconds), megabytes = harness.run_in_new_process(_time_job, feature, stored_cohort)
    return Timing(seconds, megabytes, bool(converged))


def time_as_command(feature, stored_cohort):
    arguments, _ = harness.run_in_new_process(feature.build_command, stored_cohort)
    return Timing(*harness.run_command(arguments))


def _time_job(feature, stored_cohort):
    warnings.simplefilter("ignore")  # the table marks a fit that did not converge
    return harness.time_call(feature.build_job(stored_cohort))
