"""Class paths under switching: the most probable path, the probability of a switch, and prevalence over time."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.data.ties import ABSOLUTE_TIME_TOLERANCE, RELATIVE_TIME_TOLERANCE, is_after
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.uncertainty import estimate_quantity
from pyrojlcm.marginalization.decoding import compute_switch_probability, decode_class_paths
from pyrojlcm.marginalization.switching import SwitchingIntegrator
from pyrojlcm.prediction.classification import encode_given_data
from pyrojlcm.prediction.landmarks import require_grid_size, validate_times

MAX_DEFAULT_TIME_COUNT = 25  # of ``class_prevalence``


def class_paths(
    record: Record, newdata: Any = None, given: str | None = None, *, allow_implausible: bool = False
) -> pd.DataFrame:
    """Return each subject's most probable sequence of classes: columns ``subject``, ``time`` and ``class``.

    It can differ from the most probable class at each visit, which ``classes`` gives. In Bayesian mode it is taken at
    the posterior mean.

    Parameters
    ----------
    newdata : DataFrame, path or (visits, subjects), optional
        By default the fitted subjects, given all their data.
    given : {"markers", "covariates", "all"}, optional
        The data to condition on: by default the markers and covariates. Only ``"all"`` reads the outcome.
    allow_implausible : bool
        As in ``predict_risk``.
    """
    likelihood = _bind_switching_likelihood(record, "class_paths", newdata, given, allow_implausible)
    with torch.no_grad():
        classes = likelihood.map_shards(decode_class_paths, record.estimate)
    subject, time = likelihood.get_units()
    assert time is not None
    return pd.DataFrame(
        {"subject": likelihood.cohort.ids[subject.numpy()], "time": time.numpy(), "class": classes.numpy() + 1}
    )


def switch_probabilities(
    record: Record, newdata: Any = None, given: str | None = None, *, allow_implausible: bool = False
) -> pd.Series:
    """Return each subject's probability of not having been in the same class at all its visits.

    The arguments are as in ``class_paths``.
    """
    likelihood = _bind_switching_likelihood(record, "switch_probabilities", newdata, given, allow_implausible)
    probabilities = estimate_quantity(
        record, partial(likelihood.map_shards, compute_switch_probability), likelihood.elements_per_evaluation
    )
    return pd.Series(probabilities.numpy(), likelihood.cohort.ids.rename(record.model.encoder.subject), name="switched")


def class_prevalence(record: Record, times: Any = None) -> pd.DataFrame:
    """Return the classes' shares among the fitted subjects under observation at each time, given all their data.

    The columns are ``time``, ``class``, ``share`` and ``subjects``, the number under observation. ``times`` are by
    default the visit times if there are at most 25, and otherwise a grid over them.
    """
    likelihood = _bind_switching_likelihood(record, "class_prevalence", None, "all")
    occasions, visit_times = likelihood.occasions, likelihood.cohort.visits.time.unique()
    if times is None:
        distinct_times = visit_times.numpy()
        times = (
            distinct_times
            if len(distinct_times) <= MAX_DEFAULT_TIME_COUNT
            else np.linspace(distinct_times[0], distinct_times[-1], MAX_DEFAULT_TIME_COUNT)
        )
    grid = validate_times("times", times)
    compute_posterior = partial(likelihood.map_shards, SwitchingIntegrator.compute_class_posterior)
    posterior = estimate_quantity(record, compute_posterior, likelihood.elements_per_evaluation)
    first_visit_time = occasions.time[occasions.step == 0]
    last_time = (
        first_visit_time if likelihood.cohort.events is None else likelihood.cohort.events.time
    ).scatter_reduce(0, occasions.subject, occasions.time, "amax")
    require_grid_size(len(first_visit_time), len(grid))
    is_present = ~(is_after(first_visit_time, grid[:, None]) | is_after(grid[:, None], last_time))
    time_indices, subject = is_present.nonzero().T.contiguous()
    # A visit that is tied with a grid time counts as preceding it.
    time = grid[time_indices] + grid[time_indices].abs() * RELATIVE_TIME_TOLERANCE + ABSOLUTE_TIME_TOLERANCE
    present_posterior = posterior[:, occasions.find_latest(subject, time, inclusive=True)]
    counts, G = time_indices.bincount(minlength=len(grid)), record.model.G
    shares = present_posterior.new_zeros(G, len(grid)).index_add(1, time_indices, present_posterior) / counts
    return pd.DataFrame(
        {
            "time": grid.repeat_interleave(G).numpy(),
            "class": np.tile(np.arange(1, G + 1), len(grid)),
            "share": shares.T.flatten().numpy(),
            "subjects": counts.repeat_interleave(G).numpy(),
        }
    )


def _bind_switching_likelihood(
    record: Record, purpose: str, newdata: Any, given: str | None, allow_implausible: bool = False
) -> Likelihood:
    if not record.model.options.switching:
        raise DataError(f"{purpose} needs switching='independent' or 'sticky', but the model has switching=None.")
    if newdata is None:
        record.require_data(purpose)
        return record.fitted
    return record.bind(encode_given_data(record, newdata, given, None, allow_implausible))
