"""Models at arbitrary but plausible parameters, on a cohort with missed visits and missing values."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import torch

import pyrojlcm as pj
from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.data.cohort import Events
from pyrojlcm.fitting import build_model
from pyrojlcm.models.joint import JointModel
from tests.dynamic.cohorts import simulate_dynamic_cohort

VARYING = "Surv(event_time, event) ~ trt + varying(dose)"
CASES = {
    "independent-effects": ({}, {"switching": "independent", "association": "effects", "residual": "specific"}),
    "sticky-value-competing": ({"causes": {1: "a", 2: "b"}}, {"switching": "sticky", "association": "value"}),
    "sticky-varying": ({"survival": VARYING}, {"switching": "sticky", "class_hazards": "proportional"}),
    "value-entry": (
        {"survival": "Surv(entry, event_time, event) ~ trt"},
        {"association": "value", "covariance": "specific"},
    ),
    "effects-varying-competing": ({"survival": VARYING, "causes": {1: "a", 2: "b"}}, {"association": "effects"}),
    "varying": ({"survival": VARYING}, {}),
    "three-effects": ({"random": "~ time + I(time**2)"}, {"switching": "sticky", "association": "value"}),
}
SWITCHING = [name for name, (_, options) in CASES.items() if "switching" in options]
# By class; the two intercepts are close enough for the random effects to have several modes.
PARAMETERS = {
    ("membership", "Intercept"): (0, -0.3),
    ("membership", "x"): (0, -0.8),
    ("membership", "time"): (0, 0.2),
    ("membership", "switching_rate"): (0.4,),
    ("longitudinal", "Intercept"): (10.5, 13.0),
    ("longitudinal", "time"): (-0.4, 0.4),
    ("longitudinal", "sd(Intercept)"): (1.3, 0.9),
    ("longitudinal", "sd(time)"): (0.25, 0.3),
    ("longitudinal", "sd(I(time ** 2))"): (0.03,),
    ("longitudinal", "cor(Intercept, time)"): (0.3, -0.2),
    ("longitudinal", "cor(Intercept, I(time ** 2))"): (0.1,),
    ("longitudinal", "cor(time, I(time ** 2))"): (-0.3,),
    ("longitudinal", "residual_sd"): (0.6, 0.8),
    ("survival", "shape"): (0.8, 1.5),
    ("survival", "trt"): (0.5,),
    ("survival", "dose"): (0.4,),
    ("survival", "class"): (0, -0.7),
    ("survival", "association"): (0.4, -0.3),
    ("survival", "association(Intercept)"): (0.6, -0.4),
    ("survival", "association(time)"): (-0.5, 0.6),
}


@dataclass
class Case:
    visits: pd.DataFrame
    data: pj.JointData
    model: JointModel
    point: torch.Tensor

    @property
    def params(self):
        return self.model.unpack_params(self.point[None])

    def build_likelihood(self, cohort):
        likelihood = Likelihood(self.model, cohort)
        likelihood.adapt(self.params, refine=True)
        return likelihood

    def take_first_subjects(self, subject_count):
        """Return the likelihood of the first ``subject_count`` subjects, and each one's visits."""
        cohort = self.data.cohort.take(torch.arange(subject_count))
        return self.build_likelihood(cohort), [self.visits[self.visits.id == subject_id] for subject_id in cohort.ids]


def truncate_at_landmark(cohort, landmark):
    time = torch.full((len(cohort),), landmark, dtype=torch.float64)
    return replace(cohort.truncate_at(landmark), events=Events(0 * time, time, time.long() * 0))


def build_point(model, overrides=None):
    natural, parameters = model.to_natural(model.layout.start[None]), PARAMETERS | (overrides or {})
    for index, label in enumerate(model.labels):
        g = (label.class_number or 1) - 1
        if (label.submodel.kind, label.term) in parameters:
            natural[0, index] = parameters[label.submodel.kind, label.term][g] * (1 - 0.1 * (label.outcome_name == "b"))
        elif label.term == "scale":
            log_hazard_offset = 11.5 * parameters["survival", "association"][g] * (model.options.association == "value")
            natural[0, index] = 6 * np.exp(log_hazard_offset / parameters["survival", "shape"][g])
    return model.from_natural(natural)[0]


@cache
def build_case(name, subject_count=60, **overrides):
    formulas, options = CASES[name]
    options = {"gate": "logistic"} | options | overrides
    visits = simulate_dynamic_cohort(
        subject_count, rate=0.5, competing_rate=0.15 * ("causes" in formulas), entry="entry" in name
    )
    visits = visits[(visits.id + visits.time) % 4 != 0].reset_index(drop=True)
    visits.loc[(visits.id % 3 == 0) & (visits.time == 2), "y"] = np.nan
    membership_formula = "~ x + time" if CASES[name][1].get("switching") and not overrides else "~ x"
    defaults = {
        "longitudinal": "y ~ time",
        "survival": "Surv(event_time, event) ~ trt",
        "membership": membership_formula,
    }
    data = pj.JointData(visits, **defaults | formulas)
    model = build_model(data, 2, options | ({"schedule": 1.0} if options.get("switching") else {}))
    return Case(visits, data, model, build_point(model))
