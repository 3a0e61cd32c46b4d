"""The rows of the table of configurations that have a profile."""

from tests.configuration_row import Configuration
from tests.profiles.cohorts import simulate_profile_cohort

TRUTH = {("profile", "mean(age)", 1): 50.0, ("profile", "mean(age)", 2): 70.0, ("profile", "sd(age)", 1): 5.0}

CONFIGURATIONS = {
    "profile-alone": Configuration(
        simulate_profile_cohort,
        {
            "longitudinal": None,
            "survival": "Surv(event_time, event) ~ mixture(trt)",
            "profile": "~ age + size + smoker + sex + grade",
        },
        {"G": 2},
        TRUTH | {("profile", "P(grade=III)", 2): 0.55, ("survival", "scale", 2): 3.0},
    ),
    "profile-marker-entry-missing": Configuration(
        lambda: simulate_profile_cohort(marker=True, entry=True, missing=0.15),
        {
            "longitudinal": "y ~ time",
            "random": "~ 1",
            "survival": "Surv(entry, event_time, event) ~ trt",
            "membership": "~ x",
            "profile": "~ age + size + smoker + sex",
        },
        {"G": 2, "gate": "logistic"},
        TRUTH | {("longitudinal", "time", 1): -1.0, ("profile", "sd(size)", 2): 0.8},
    ),
    "profile-shared-competing": Configuration(
        lambda: simulate_profile_cohort(competing=True),
        {
            "longitudinal": None,
            "survival": "Surv(event_time, event) ~ trt",
            "causes": {1: "death", 2: "dropout"},
            "profile": "~ age + smoker + sex",
        },
        {
            "G": 2,
            "profile_dependence": "shared",
            "hazard": ["weibull", "piecewise"],
            "hazard_knots": [3.0],
            "class_hazards": ["specific", "common"],
        },
        TRUTH | {("profile", "gamma", None): 1.2, ("profile", "loading(age)", None): 3.0},
    ),
}
