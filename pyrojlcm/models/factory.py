"""Selection and construction of the submodels from the data and the options."""

from torch import Tensor

from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.data.model_columns import ModelColumns
from pyrojlcm.data.terms import Terms
from pyrojlcm.data.time_terms import sample_hazard_design
from pyrojlcm.events.association import AssociatedSurvival
from pyrojlcm.events.submodel import Survival
from pyrojlcm.markers.submodel import Marker, get_site_prefix
from pyrojlcm.membership.submodel import Membership
from pyrojlcm.models.dynamic_options import check_supported, compute_time_scaling, is_dynamic
from pyrojlcm.models.options import ModelOptions
from pyrojlcm.models.priors import STANDARDIZED
from pyrojlcm.profiles.submodel import Profile
from pyrojlcm.submodel.base import Outcome, Scaling


def get_gate_inputs(cohort: Cohort, options: ModelOptions) -> Tensor:
    """Return the gate's inputs (unit, input): by visit if classes switch, and otherwise by subject."""
    return cohort.visits.membership if options.switching else cohort.membership


def learn_scaling(cohort: Cohort, columns: ModelColumns, options: ModelOptions) -> Scaling:
    """Estimate every submodel's standardization, which is the same for any number of classes."""
    terms = columns.terms
    markers = zip(cohort.markers, terms.markers, _select_rotations(terms, options), options.link_knots, strict=True)
    scaling: Scaling = {}
    if is_dynamic(terms, options):
        check_supported(terms, options)
        scaling["clock"] = compute_time_scaling(cohort, options)
    scaling["membership"] = Membership.learn(get_gate_inputs(cohort, options))
    scaling["markers"] = [Marker.learn(*arguments) for arguments in markers]
    if terms.causes:
        covariates = sample_hazard_design(columns, cohort) if terms.has_varying_hazard_terms else cohort.hazard
        scaling["survival"] = Survival.learn(
            cohort, covariates, terms, options.hazard, options.hazard_knots, options.class_hazards
        )
    if options.association:
        scaling["survival"]["association"] = AssociatedSurvival.learn_association(cohort.markers[0])
    if terms.profile_continuous or terms.profile_levels:
        scaling["profile"] = Profile.learn(cohort, terms, options.profile_dependence, options.profile_covariance)
    return scaling


def _select_rotations(terms: Terms, options: ModelOptions) -> list[bool]:
    """Return, by marker, whether to orthogonalize the random-effects columns.

    A rotation would change a diagonal model, and mix the entries of a Cholesky factor that has a user's prior.
    """
    user_priors = [name for name, prior in options.priors.items() if not prior.get(STANDARDIZED)]
    return [
        not diagonal and not any(name.startswith(f"{get_site_prefix(marker)}.effects_") for name in user_priors)
        for marker, diagonal in zip(terms.markers, options.diagonal, strict=True)
    ]


def build_outcomes(encoder: Encoder, options: ModelOptions, scaling: Scaling) -> list[Outcome]:
    """Build the markers, the events and the profile. An unsupported combination raises an error that names it."""
    terms, clock = encoder.terms, scaling.get("clock")
    if is_dynamic(terms, options):
        check_supported(terms, options)
    else:
        clock = None
    arguments = zip(
        terms.markers, options.covariance, options.diagonal, options.residual, scaling["markers"], strict=True
    )
    markers = [Marker(index, *marker_arguments) for index, marker_arguments in enumerate(arguments)]
    outcomes: list[Outcome] = [*markers]
    if options.association:
        outcomes.append(
            AssociatedSurvival(
                encoder,
                options.hazard,
                options.class_hazards,
                scaling["survival"],
                scaling["clock"],
                markers[0],
                options.association,
            )
        )
    elif terms.causes:
        outcomes.append(Survival(encoder, options.hazard, options.class_hazards, scaling["survival"], clock))
    if "profile" in scaling:
        outcomes.append(Profile(terms, options.profile_dependence, options.profile_covariance, scaling["profile"]))
    return outcomes
