"""A large cohort in shards of subjects, which bounds working memory and allows one shard per core."""

from itertools import pairwise

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.models.dynamic_options import is_dynamic
from pyrojlcm.models.joint import JointModel

MAX_SHARD_SIZE = 25_000  # subjects; or visits, where each visit has separate quadrature terms
POINTS_PER_SUBJECT = 20  # of a profile's entry integral, which use as much memory as one subject
DEVICE_SIZE_FACTOR = 32  # shards and batches sized for the CPU's cache would leave a GPU idle between calls


def get_size_factor(model: JointModel) -> int:
    """Return the factor by which working arrays on the model's device exceed those on the CPU."""
    return 1 if model.options.device == "cpu" else DEVICE_SIZE_FACTOR


def split_subjects(model: JointModel, cohort: Cohort) -> list[slice]:
    """Return contiguous ranges of subjects: one, or an even number."""
    size = max(len(cohort), len(cohort.visits.time)) if is_dynamic(model.encoder.terms, model.options) else len(cohort)
    if (expectation := model.integrator.entry_expectation) and cohort.has_delayed_entry:
        size *= -(-expectation.point_count // POINTS_PER_SUBJECT)
    max_size = MAX_SHARD_SIZE * get_size_factor(model)
    shard_count = 1 if size <= max_size else min(len(cohort), 2 * -(-size // (2 * max_size)))
    return [
        slice(*bounds) for bounds in pairwise(len(cohort) * index // shard_count for index in range(shard_count + 1))
    ]
