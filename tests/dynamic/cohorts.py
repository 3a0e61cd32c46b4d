"""Cohorts whose classes switch and whose hazards depend on the marker, simulated on a fine time grid in NumPy."""

import numpy as np
import pandas as pd

COEFFICIENTS = np.array([[10.0, -0.5], [14.0, 0.5]])
RATE = np.array([0.25, 0.06])
STEPS_PER_YEAR, YEARS = 25, 6


def simulate_dynamic_cohort(
    subject_count=150, seed=0, *, rate=0.0, effects=(0.0, 0.0), value=0.0, dose=0.0, competing_rate=0.0, entry=False
):
    """Return yearly visits. Classes are resampled at ``rate`` per year; ``effects`` and ``value`` are associations."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=subject_count)
    trt = rng.integers(0, 2, subject_count)
    doses = rng.normal(size=(subject_count, YEARS))
    random_effects = rng.normal(size=(subject_count, 2)) * [0.8, 0.2]
    classes = (rng.random((subject_count, YEARS)) > 1 / (1 + np.exp(-0.5 - x[:, None]))).astype(int)
    for year in range(1, YEARS):
        classes[:, year] = np.where(rng.random(subject_count) < np.exp(-rate), classes[:, year - 1], classes[:, year])

    def compute_random_terms(time):
        return random_effects[:, :1] + 0 * time, random_effects[:, 1:] * time

    def compute_marker_mean(time):
        coefficients = COEFFICIENTS[classes[:, time.astype(int)]]
        return coefficients[..., 0] + coefficients[..., 1] * time + sum(compute_random_terms(time))

    grid_times = (np.arange(YEARS * STEPS_PER_YEAR) + 0.5) / STEPS_PER_YEAR
    log_hazard_ratio = (
        0.5 * trt[:, None] + dose * doses[:, grid_times.astype(int)] + value * (compute_marker_mean(grid_times) - 11)
    )
    log_hazard_ratio += sum(
        association * random_term
        for association, random_term in zip(effects, compute_random_terms(grid_times), strict=True)
    )
    waiting_times = rng.exponential(size=log_hazard_ratio.shape) / (
        RATE[classes[:, grid_times.astype(int)]] * np.exp(log_hazard_ratio)
    )
    death = np.where(waiting_times < 1 / STEPS_PER_YEAR, grid_times - 0.5 / STEPS_PER_YEAR + waiting_times, np.inf).min(
        1
    )
    competing_time = (
        rng.exponential(1 / competing_rate, subject_count) if competing_rate else np.full(subject_count, np.inf)
    )
    times = np.stack([rng.uniform(3, YEARS, subject_count), death, competing_time])
    years = np.arange(YEARS, dtype=float)
    by_subject = {
        "id": np.arange(1, subject_count + 1),
        "x": x,
        "trt": trt,
        "event_time": times.min(0),
        "event": times.argmin(0),
    }
    by_subject["entry"] = entry * rng.integers(0, 2, subject_count).astype(float)
    by_visit = {
        "time": years + 0 * doses,
        "y": rng.normal(compute_marker_mean(years), 0.6),
        "dose": doses,
        "truth": classes + 1,
    }
    table = pd.DataFrame(
        {name: column.repeat(YEARS) for name, column in by_subject.items()}
        | {name: column.ravel() for name, column in by_visit.items()}
    )
    return table[(table.time < table.event_time) & (table.time >= table.entry)].reset_index(drop=True)
