"""Small cohorts whose two classes differ in their covariates."""

import numpy as np
import pandas as pd
from scipy.special import expit

GRADE_PROBABILITIES = np.array([[0.6, 0.3, 0.1], [0.15, 0.3, 0.55]])


def simulate_profile_cohort(subject_count=200, seed=0, marker=False, entry=False, competing=False, missing=0.0):
    """Return visits with continuous age, size and dose, binary smoker, sex and node, a grade, and a gate input x.

    An effect of SD 1 enters smoker, sex and node with gamma = 1.2, and age with a loading of 3.
    """
    rng = np.random.default_rng(seed)
    x, effect, trt = rng.normal(size=subject_count), rng.normal(size=subject_count), rng.integers(2, size=subject_count)
    class_index = (rng.random(subject_count) < expit(-0.5 + x)).astype(int)
    age = np.array([50.0, 70.0])[class_index] + 3 * effect + 4 * rng.normal(size=subject_count)
    entry_time = rng.uniform(0, 1, subject_count) * entry
    scale = np.array([8.0, 3.0])[class_index] * np.exp(-0.5 * trt / 1.5)
    death = scale * ((entry_time / scale) ** 1.5 + rng.exponential(size=subject_count)) ** (1 / 1.5)
    competing_time = entry_time + (rng.exponential(12, subject_count) if competing else np.inf)
    end_times = np.stack([rng.uniform(5, 12, subject_count), death, competing_time])

    def draw_binary(*logits):
        return (rng.random(subject_count) < expit(np.array(logits)[class_index] + 1.2 * effect)).astype(float)

    table = pd.DataFrame(
        {
            "id": np.arange(subject_count) + 1,
            "truth": class_index + 1,
            "x": x,
            "trt": trt,
            "entry": entry_time,
            "event_time": end_times.min(0),
            "event": end_times.argmin(0),
            "age": age,
            "size": np.array([2.0, 4.0])[class_index]
            + np.array([0.5, 0.8])[class_index] * rng.normal(size=subject_count),
            "dose": 0.1 * age + rng.normal(size=subject_count),
            "smoker": draw_binary(-1, 1),
            "sex": np.where(draw_binary(0.5, -0.5), "male", "female"),
            "node": draw_binary(-0.5, 0.5),
            "grade": np.array(["I", "II", "III"])[
                (rng.random((subject_count, 1)) > GRADE_PROBABILITIES.cumsum(1)[class_index]).sum(1)
            ],
        }
    )
    for name in ("size", "dose", "smoker", "node", "grade") if missing else ():
        table[name] = table[name].mask(rng.random(subject_count) < missing)
    if not marker:
        return table
    table["level"] = rng.normal(size=subject_count)
    visits = table.merge(pd.DataFrame({"time": [0.0, 1, 2, 3]}), how="cross").query("time < event_time")
    slope = np.where(visits["truth"] == 1, -1.0, 0.8)
    return visits.assign(y=10 + visits["level"] + slope * visits["time"] + 0.5 * rng.normal(size=len(visits)))
