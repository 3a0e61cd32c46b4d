"""Two-class cohorts simulated in plain NumPy, with a switch for each structure that a model can have."""

import numpy as np
import pandas as pd

COEFFICIENTS = np.array([[10.0, -1.0], [14.0, 0.8]])
SCALE, SHAPE = np.array([4.0, 9.0]), np.array([1.6, 1.6])
SECOND_COEFFICIENTS = np.array([[0.0, 0.5], [-1.0, 0.0]])


def simulate_two_classes(
    n=240,
    seed=0,
    *,
    gate=lambda x: 0.5 + x,
    effect_sd=((1.0, 0.3), (1.0, 0.3)),
    correlation=(0.3, 0.3),
    residual_sd=(0.6, 0.6),
    shape=SHAPE,
    scale=SCALE,
    treatment=(0.5, 0.5),
    competing=False,
    entry=False,
    transform=lambda latent: latent,
    visits=5,
):
    """Return the visits; the column ``truth`` holds the class, and ``gate`` is the log-odds of class 1."""
    rng = np.random.default_rng(seed)
    x, trt = rng.normal(size=n), rng.integers(0, 2, n)
    class_index = (rng.random(n) > 1 / (1 + np.exp(-gate(x)))).astype(int)
    shape, scale, treatment = (np.asarray(by_class)[class_index] for by_class in (shape, scale, treatment))
    event_time = scale * (rng.exponential(size=n) / np.exp(treatment * trt)) ** (1 / shape)
    competing_time = rng.exponential(14.0, n) if competing else np.full(n, np.inf)
    entry_time = rng.uniform(0, 2, n) if entry else np.zeros(n)
    times = np.stack([entry_time + rng.uniform(4, 14, n), event_time, competing_time])
    intercept_noise, slope_noise = rng.normal(size=(2, n))
    rho = np.asarray(correlation)[class_index]
    effects = (
        np.stack([intercept_noise, rho * intercept_noise + np.sqrt(1 - rho**2) * slope_noise], 1)
        * np.asarray(effect_sd)[class_index]
    )

    row_subject = np.repeat(np.arange(n), visits)
    time = entry_time[row_subject] + np.tile(np.arange(visits), n) * 0.9 + rng.uniform(0, 0.3, len(row_subject))
    design = np.stack([np.ones(len(row_subject)), time], 1)
    noise = rng.normal(size=len(row_subject)) * np.asarray(residual_sd)[class_index][row_subject]
    latent = (design * (COEFFICIENTS[class_index] + effects)[row_subject]).sum(1) + 0.7 * trt[row_subject] + noise
    second_marker = (
        (design * SECOND_COEFFICIENTS[class_index][row_subject]).sum(1)
        + rng.normal(0, 0.5, n)[row_subject]
        + rng.normal(0, 0.4, len(row_subject))
    )
    table = pd.DataFrame(
        {
            "id": row_subject + 1,
            "time": time,
            "y": transform(latent),
            "z": np.where(rng.random(len(row_subject)) < 0.2, np.nan, second_marker),
            "x": x[row_subject],
            "trt": trt[row_subject],
            "entry": entry_time[row_subject],
            "event_time": times.min(0)[row_subject],
            "event": times.argmin(0)[row_subject],
            "truth": class_index[row_subject] + 1,
        }
    )
    return table[table.event_time > table.entry].reset_index(drop=True)
