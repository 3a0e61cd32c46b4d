"""The named scenarios. The first five are those of Harris, Nakhaei Rad and Skhosana (2026)."""

from collections.abc import Mapping
from numbers import Real

import numpy as np

from pyrojlcm.common.arguments import validate_seed
from pyrojlcm.errors import DataError
from pyrojlcm.simulation import gates, profiles, schedules, shared_effects, switching
from pyrojlcm.simulation.cohort import Simulation
from pyrojlcm.simulation.distributions import PolynomialMarker, WeibullCensoring, WeibullHazards
from pyrojlcm.simulation.latent_classes import StaticScenario

DEFAULT_CENSORING = 0.25


def _convert_decades_to_age(decades: np.ndarray) -> np.ndarray:
    return 65 + 10 * decades


STATIC_SCENARIOS = {
    "two-class": StaticScenario(
        gate=gates.draw_sine_membership,
        marker=PolynomialMarker([(170, 88), (100, 1.2)], covariance=[[50]], residual_sd=60**0.5),
        hazards=WeibullHazards(scales=[4.5, 50], shapes=[2, 1.01]),
        schedule=schedules.draw_clinic_visits,
        censoring={0.05: WeibullCensoring(150, 10), 0.25: WeibullCensoring(50, 10), 0.5: WeibullCensoring(25, 0.5)},
    ),
    "three-class": StaticScenario(
        gate=gates.draw_bimodal_membership,
        marker=PolynomialMarker(
            [(0.5, 2), (3, 2), (2, 1)], covariance=[[9, 3], [3, 4]], residual_sd=1, sd_multipliers=[2.5, 1.5, 1]
        ),
        hazards=WeibullHazards(scales=[4.5, 50, 25], shapes=[2, 5, 10]),
        schedule=schedules.build_regular_visits,
        censoring={0.05: WeibullCensoring(65, 5), 0.25: WeibullCensoring(50, 2), 0.5: WeibullCensoring(30, 1.5)},
    ),
    "four-class": StaticScenario(
        gate=gates.draw_bimodal_and_tail_membership,
        marker=PolynomialMarker(
            [(66, 14, -16), (58, 19, -12), (65, 5, -3), (83, -66, 17)],
            covariance=[[236, -253, 76], [-253, 442, -141], [76, -141, 46]],
            residual_sd=10,
            time_column="t",
        ),
        hazards=WeibullHazards(scales=[76, 98, 89, 83], shapes=[30, 40, 43, 39]),
        schedule=schedules.draw_weibull_visits,
        censoring={0.05: WeibullCensoring(150, 5), 0.25: WeibullCensoring(125, 3), 0.5: WeibullCensoring(100, 2)},
        time_transform=_convert_decades_to_age,
    ),
    "overlap": StaticScenario(
        gate=gates.draw_sine_membership,
        marker=PolynomialMarker([(170, 2), (165, 4)], covariance=[[7.746**2]], residual_sd=7.746),
        hazards=WeibullHazards(scales=[4, 6], shapes=[2, 4]),
        schedule=schedules.draw_clinic_visits,
        censoring={None: WeibullCensoring(10, 2)},
    ),
    "quadratic-gate": StaticScenario(
        gate=gates.draw_quadratic_membership,
        marker=PolynomialMarker(
            [(1.45, 0.35), (-0.06, 0.09)], covariance=[[0.68, -0.02], [-0.02, 0.12]], residual_sd=0.35
        ),
        hazards=WeibullHazards(scales=[27.91, 37.89], shapes=[12.76, 29.68]),
        schedule=schedules.draw_clinic_visits,
        censoring={None: WeibullCensoring(100, 0.9)},
    ),
    "linear-gate": StaticScenario(
        gate=gates.draw_logistic_membership,
        marker=PolynomialMarker([(10, -0.5), (8.5, -1.5)], covariance=[[1, 0.1], [0.1, 0.25]], residual_sd=1),
        hazards=WeibullHazards(scales=[8, 4], shapes=[2, 1.5]),
        schedule=schedules.build_regular_visits,
        censoring={0.05: WeibullCensoring(29, 2), 0.25: WeibullCensoring(11, 2), 0.5: WeibullCensoring(6, 2)},
        log_odds=gates.LINEAR_LOG_ODDS,
    ),
}
FIXED_CENSORING_SCENARIOS = {"shared-effects": shared_effects.draw_cohort, "switching": switching.draw_cohort}
SCENARIOS = (*STATIC_SCENARIOS, *FIXED_CENSORING_SCENARIOS, "profiles")
MAX_SUBJECTS = 10**7
MAX_VISITS_PER_SUBJECT = 10**4
MAX_VISITS = 10**8  # n times visits


def simulate(
    scenario: str, n: int = 1000, seed: int = 0, *, censoring: float | None = None, visits: float | None = None
) -> Simulation:
    """Draw a cohort from a known model.

    Parameters
    ----------
    scenario : str
        ``"two-class"``, ``"three-class"``, ``"four-class"``, ``"overlap"``, ``"quadratic-gate"``, ``"linear-gate"``,
        ``"shared-effects"``, ``"switching"`` or ``"profiles"``.
    n : int
        The number of subjects, at most 10 million.
    seed : int
        The same seed gives the same cohort.
    censoring : {0.25, 0.05, 0.5}, optional
        The nominal proportion censored, in scenarios that have this setting. ``truth.censored`` is the actual one.
    visits : float, optional
        The mean number of visits per subject. In ``"shared-effects"`` and ``"switching"``, where visits stop at the
        event, it is the number planned. At most 10,000, and 100 million over all subjects.

    Returns
    -------
    Simulation
        With ``data``, ``visits``, ``truth`` and ``options``, the arguments of `fit` for the true model.
    """
    if scenario not in SCENARIOS:
        raise DataError(f"Unknown scenario={scenario!r}. Choose one of: {', '.join(SCENARIOS)}.")
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < 1:
        raise DataError(f"`n`, the number of subjects, must be a positive integer, got {n!r}.")
    if visits is not None and not (isinstance(visits, Real) and 1 <= visits < np.inf):
        raise DataError(f"`visits` must be at least 1 and finite, got {visits!r}.")
    if n > MAX_SUBJECTS:
        raise DataError(f"Too many subjects to simulate: the limit is n={MAX_SUBJECTS}. Reduce n.")
    if visits is not None and visits > (max_visits := min(MAX_VISITS_PER_SUBJECT, MAX_VISITS // int(n))):
        raise DataError(f"Too many visits to simulate: the limit is visits={max_visits} for n={n}. Reduce n or visits.")
    rng = np.random.default_rng(validate_seed(seed))
    if scenario in FIXED_CENSORING_SCENARIOS:
        _reject_censoring(scenario, censoring)
        return FIXED_CENSORING_SCENARIOS[scenario](rng, n, visits)
    if scenario == "profiles":
        return profiles.draw_cohort(rng, n, _select_censoring(scenario, profiles.CENSORING, censoring), visits)
    static_scenario = STATIC_SCENARIOS[scenario]
    return static_scenario.draw_cohort(
        rng, n, _select_censoring(scenario, static_scenario.censoring, censoring), visits
    )


def _select_censoring(
    scenario: str, distributions: Mapping[float | None, WeibullCensoring], censoring: float | None
) -> WeibullCensoring:
    if None in distributions:
        _reject_censoring(scenario, censoring)
        return distributions[None]
    if censoring is not None and censoring not in distributions:
        raise DataError(f"`censoring` must be one of {', '.join(map(str, distributions))}, got {censoring!r}.")
    return distributions[censoring or DEFAULT_CENSORING]


def _reject_censoring(scenario: str, censoring: float | None) -> None:
    if censoring is not None:
        raise DataError(
            f"`censoring` must be None for the scenario {scenario!r}, whose censoring is fixed, got {censoring!r}."
        )
