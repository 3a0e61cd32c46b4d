"""Rows of the table of configurations for switching, association and varying()."""

from tests.configuration_row import Configuration
from tests.dynamic.cohorts import simulate_dynamic_cohort

FORMULAS = {"longitudinal": "y ~ time", "survival": "Surv(event_time, event) ~ trt"}
SLOPES = {("longitudinal", "time", 1): -0.5, ("longitudinal", "time", 2): 0.5}


def build_configuration(simulation_options, formulas, truth, **options):
    return Configuration(
        lambda: simulate_dynamic_cohort(**simulation_options),
        FORMULAS | formulas,
        {"G": 2} | options,
        SLOPES | truth,
        0.05,
    )


CONFIGURATIONS = {
    "independent-effects": build_configuration(
        {"rate": 50.0, "effects": (0.7, 0.0)},
        {"membership": "~ x + time", "random": "~ 1"},
        {("survival", "association(Intercept)", 1): 0.7, ("membership", "x", 2): -1.0},
        gate="logistic",
        switching="independent",
        association="effects",
        class_hazards="proportional",
    ),
    "sticky-competing": build_configuration(
        {"rate": 0.5, "competing_rate": 0.1},
        {"causes": {1: "death", 2: "dropout"}},
        {("membership", "switching_rate", None): 0.5},
        switching="sticky",
        hazard=["weibull", "piecewise"],
        hazard_knots=[2.0],
        class_hazards=["proportional", "common"],
    ),
    "value-entry": build_configuration(
        {"value": 0.3, "entry": True},
        {"survival": "Surv(entry, event_time, event) ~ trt"},
        {("survival", "association", 1): 0.3},
        association="value",
        class_hazards="proportional",
    ),
    "varying": build_configuration(
        {"dose": 0.6},
        {"survival": "Surv(event_time, event) ~ trt + varying(dose)"},
        {("survival", "dose", None): 0.6},
    ),
}
