"""Subjects' posterior class probabilities, and classification statistics."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.common.arguments import validate_choice
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.uncertainty import estimate_quantity
from pyrojlcm.prediction.new_data import NewData, require_finite_predictions
from pyrojlcm.prediction.time_scale import validate_landmark

GIVEN_CHOICES = ("markers", "covariates", "all")


def estimate_class_posterior(record: Record, likelihood: Likelihood) -> Tensor:
    """Return the class probabilities (class, unit) at the estimate, or averaged over the posterior."""
    return estimate_quantity(record, likelihood.compute_class_posterior, likelihood.elements_per_evaluation)


def build_unit_index(likelihood: Likelihood) -> pd.Index:
    """Return the index of a class posterior's units: subjects or, under switching, (subject, time) pairs."""
    (subject, time), encoder = likelihood.get_units(), likelihood.model.encoder
    ids = likelihood.cohort.ids[subject.numpy()].rename(encoder.subject)
    return (
        ids if time is None else pd.MultiIndex.from_arrays([ids, time.numpy()], names=[encoder.subject, encoder.time])
    )


def find_row_units(likelihood: Likelihood, marker_index: int) -> Tensor:
    """Return the index (row,) of each of a marker's measurements among the units of a class posterior."""
    (subject, time), rows = likelihood.get_units(), likelihood.cohort.markers[marker_index]
    if time is None:
        return rows.subject
    unit_keys = pd.MultiIndex.from_arrays([subject.numpy(), time.numpy()])
    first_indices = np.flatnonzero(~unit_keys.duplicated())
    row_keys = pd.MultiIndex.from_arrays([rows.subject.numpy(), rows.time.numpy()])
    return torch.from_numpy(first_indices[unit_keys[first_indices].get_indexer(row_keys)])


def build_probability_table(record: Record, likelihood: Likelihood) -> pd.DataFrame:
    columns = pd.Index(range(1, record.model.G + 1), name="class")
    return pd.DataFrame(
        estimate_class_posterior(record, likelihood).T.numpy(), index=build_unit_index(likelihood), columns=columns
    )


def encode_given_data(
    record: Record, newdata: Any, given: str | None, landmark: float | None, allow_implausible: bool = False
) -> Cohort:
    """Return the cohort of ``newdata``, restricted to the data that ``given`` and ``landmark`` condition on."""
    validate_choice("given", given, (None, *GIVEN_CHOICES))
    landmark = validate_landmark(record, landmark, allow_implausible)
    source = NewData(record, newdata, allow_implausible)
    if given is None:
        return source.encode_history(landmark)
    cohort = source.encode(outcome=given == "all", markers=given != "covariates", landmark=landmark)
    return cohort.drop_markers() if given == "covariates" else cohort


def predict_class(
    record: Record,
    newdata: Any,
    given: str | None = None,
    landmark: float | None = None,
    *,
    allow_implausible: bool = False,
) -> pd.DataFrame:
    """Return any subjects' class probabilities: index subject, columns 1..G.

    Parameters
    ----------
    newdata : DataFrame, path or (visits, subjects)
    given : {"markers", "covariates", "all"}, optional
        The data to condition on. By default the covariates, the markers and, as in ``predict_risk``, being
        event-free at the landmark, if there is one. ``"markers"`` omits the last, and ``"covariates"`` the last two.
        Only ``"all"`` reads the outcome.
    landmark : float, optional
        Later visits are ignored.
    allow_implausible : bool
        As in ``predict_risk``.
    """
    cohort = encode_given_data(record, newdata, given, landmark, allow_implausible)
    likelihood = record.bind(cohort)
    table = build_probability_table(record, likelihood)
    unit_totals = torch.from_numpy(table.to_numpy().sum(1))
    require_finite_predictions(
        unit_totals.new_zeros(len(cohort)).index_add(0, likelihood.get_units()[0], unit_totals), cohort
    )
    return table


def describe_classification(posterior: Tensor, gate_shares: Tensor) -> dict[str, Any]:
    """Summarise class probabilities (class, unit) and the gate's shares (class, unit or 1) as plain aggregates."""
    G, assignment_indicators = len(posterior), torch.nn.functional.one_hot(posterior.argmax(0), len(posterior)).double()
    counts = assignment_indicators.sum(0)
    return {
        "units": posterior.shape[1],
        "shares": posterior.mean(1).tolist(),
        "gate_shares": gate_shares.mean(1).tolist(),
        "counts": counts.long().tolist(),
        # Row: the class assigned. Column: the mean probability of each class among those subjects.
        "table": (assignment_indicators.T @ posterior.T / counts.clamp(min=1)[:, None]).reshape(G, G).tolist(),
        "uncertainty": -torch.special.xlogy(posterior, posterior).sum().item(),
    }
