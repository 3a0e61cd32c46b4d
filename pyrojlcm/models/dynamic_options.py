"""Validation of dynamic model options, and the time scaling computed from the training data."""

import torch

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.terms import Terms
from pyrojlcm.data.ties import is_after
from pyrojlcm.errors import DataError
from pyrojlcm.marginalization.switching import reject_delayed_entry
from pyrojlcm.models.options import ModelOptions
from pyrojlcm.submodel.base import Scaling

MAX_EFFECT_COUNT = 3


def is_dynamic(terms: Terms, options: ModelOptions) -> bool:
    return options.needs_quadrature or terms.has_varying_hazard_terms


def check_supported(terms: Terms, options: ModelOptions) -> None:
    """Raise a DataError that names any combination of options that the dynamic models do not support."""
    dynamic_options = [
        f"{name}={value!r}" for name in ("switching", "association") if (value := getattr(options, name))
    ]
    if terms.profile_continuous or terms.profile_levels:
        raise DataError(f"profile cannot be combined with {[*dynamic_options, 'varying()'][0]}. Drop one of them.")
    if not dynamic_options:
        return
    if len(terms.markers) != 1:
        raise DataError(
            f"{dynamic_options[0]} needs exactly one marker in longitudinal, and these data have {len(terms.markers)}."
        )
    effect_count = len(terms.markers[0].random)
    if options.link[0]:
        raise DataError(
            f"link='splines' cannot be combined with {dynamic_options[0]}. Transform the marker in its formula."
        )
    if effect_count > MAX_EFFECT_COUNT:
        raise DataError(
            f"{dynamic_options[0]} allows at most {MAX_EFFECT_COUNT} random effects, not {effect_count}. "
            "Simplify random."
        )
    if options.association and not terms.causes:
        raise DataError(f"{dynamic_options[-1]} needs a survival formula.")
    if options.association == "effects" and not effect_count:
        raise DataError("association='effects' needs random effects. Give a random formula, or use 'value'.")
    if options.switching and options.covariance[0] != "common":
        raise DataError(
            f"covariance={options.covariance[0]!r} cannot be combined with {dynamic_options[0]}, since a subject "
            "keeps its random effects when its class changes. Use covariance='common'."
        )


def compute_time_scaling(cohort: Cohort, options: ModelOptions) -> Scaling:
    """Return the hazard's time origin, the study duration, and the median first visit time and visit spacing."""
    visits, events = cohort.visits, cohort.events
    visit_gaps = visits.time.diff()[(visits.subject.diff() == 0) & is_after(visits.time[1:], visits.time[:-1])]
    if options.switching:
        reject_delayed_entry(cohort)
        if not len(visit_gaps):
            raise DataError("switching needs subjects with visits at two or more times, and these data have none.")
    first_visit_times = visits.time[visits.subject.diff(prepend=torch.tensor([-1])) > 0]
    origin = events.entry.min().item() if events is not None and options.association else 0.0
    span = (visits.time.max() - visits.time.min() if events is None else events.time.max() - origin).item()
    return {
        "origin": origin,
        "span": float(f"{span:.2g}"),  # rounded, since it is saved and would otherwise equal one subject's time
        "first_visit": first_visit_times.median().item() if len(first_visit_times) else 0.0,
        "spacing": visit_gaps.median().item() if len(visit_gaps) else None,
    }
