"""Scenarios with static classes, in which the marker and the event are independent given the class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pyrojlcm.simulation.cohort import Simulation, Truth, build_id_index, build_visit_table, list_class_parameters
from pyrojlcm.simulation.distributions import (
    PolynomialMarker,
    WeibullCensoring,
    WeibullHazards,
    compute_class_posterior,
    draw_categories,
)
from pyrojlcm.simulation.gates import Membership
from pyrojlcm.simulation.schedules import Visits


@dataclass(frozen=True)
class StaticScenario:
    """A gate, and a marker and a hazard for each class. Visits continue after the event.

    `time_transform` maps the marker's time to the event's time scale. `log_odds` holds the coefficients of class 2
    against class 1 if the gate is logistic.
    """

    gate: Callable[[np.random.Generator, int], Membership]
    marker: PolynomialMarker
    hazards: WeibullHazards
    schedule: Callable[[np.random.Generator, int, float | None], Visits]
    censoring: Mapping[float | None, WeibullCensoring]
    time_transform: Callable[[np.ndarray], np.ndarray] = np.asarray
    log_odds: Mapping[str, float] = field(default_factory=dict)

    def draw_cohort(
        self, rng: np.random.Generator, n: int, censoring: WeibullCensoring, visits: float | None
    ) -> Simulation:
        inputs, class_probs = self.gate(rng, n)
        classes = draw_categories(rng, class_probs)
        outcome = censoring.apply_censoring(rng, self.hazards.draw_event_times(rng, classes))
        subject_coefficients = self.marker.draw_subject_coefficients(rng, classes)
        subject_index, time = self.schedule(rng, n, visits)
        marker = self.marker.draw_measurements(rng, subject_coefficients, subject_index, time)

        parameters = list_class_parameters("membership", self.log_odds, [list(self.log_odds.values())], first_class=2)
        parameters += self.marker.list_parameters() + self.hazards.list_parameters()
        compute_posterior = partial(self._compute_posterior, class_probs, subject_index, time, marker, outcome)
        return Simulation(
            build_visit_table(
                subject_index,
                {"time": self.time_transform(time), self.marker.time_column: time, "y": marker},
                outcome | inputs,
            ),
            self.marker.build_formulas() | {"membership": "~ " + " + ".join(inputs)},
            self._build_fit_options(),
            Truth(
                build_id_index(n),
                classes,
                class_probs,
                outcome["event"],
                parameters,
                compute_posterior,
                self.hazards.compute_survival,
            ),
        )

    def _build_fit_options(self) -> dict[str, Any]:
        options = {"G": len(self.hazards.scales), "gate": "logistic" if self.log_odds else "neural"}
        return options | ({"covariance": "proportional"} if self.marker.sd_multipliers else {})

    def _compute_posterior(
        self,
        class_probs: np.ndarray,
        subject_index: np.ndarray,
        time: np.ndarray,
        marker: np.ndarray,
        outcome: dict[str, np.ndarray],
    ) -> np.ndarray:
        return compute_class_posterior(
            class_probs,
            self.marker.compute_log_density(subject_index, time, marker) + self.hazards.compute_log_density(**outcome),
        )
