"""Visit schedules. Each function returns the subject index and time of every visit, each (visits,), sorted by both."""

import numpy as np

type Visits = tuple[np.ndarray, np.ndarray]


def draw_clinic_visits(rng: np.random.Generator, n: int, mean_visit_count: float | None) -> Visits:
    """Draw Poisson(5) of the months 1, 3, 6, 12, 18 and 24 per subject, at least one, and return them in years.

    With `mean_visit_count`, the times are uniform over that range instead.
    """
    planned_years = np.array([1, 3, 6, 12, 18, 24]) / 12
    if mean_visit_count is not None:
        subject_index = np.repeat(np.arange(n), 1 + rng.poisson(mean_visit_count - 1, n))
        return _sort_visits(subject_index, rng.uniform(planned_years[0], planned_years[-1], len(subject_index)))
    attended_mask = np.arange(len(planned_years)) < np.maximum(rng.poisson(5, (n, 1)), 1)
    subject_index, visit_index = np.nonzero(rng.permuted(attended_mask, axis=1))
    return subject_index, planned_years[visit_index]


def build_regular_visits(rng: np.random.Generator, n: int, mean_visit_count: float | None) -> Visits:
    """Return `mean_visit_count` (default 5) evenly spaced times in [0, 2], the same for each subject."""
    times = np.linspace(0, 2, round(mean_visit_count or 5))
    return np.repeat(np.arange(n), len(times)), np.tile(times, n)


def draw_weibull_visits(rng: np.random.Generator, n: int, mean_visit_count: float | None) -> Visits:
    """Draw one visit at 0.1, and Poisson(`mean_visit_count` - 1, default 4) at Weibull(shape 2, scale 1.5) times."""
    follow_up_subject_index = np.repeat(np.arange(n), rng.poisson((mean_visit_count or 5) - 1, n))
    return _sort_visits(
        np.r_[np.arange(n), follow_up_subject_index],
        np.r_[np.full(n, 0.1), 1.5 * rng.weibull(2, len(follow_up_subject_index))],
    )


def truncate_at_exit(planned_times: np.ndarray, exit_time: np.ndarray) -> Visits:
    """Return the visits at those `planned_times` (times,) that precede each subject's `exit_time` (subjects,)."""
    subject_index, visit_index = np.nonzero(planned_times < exit_time[:, None])
    return subject_index, planned_times[visit_index]


def _sort_visits(subject_index: np.ndarray, time: np.ndarray) -> Visits:
    # Complex numbers sort by real part and then imaginary part, several times faster than lexsort.
    sort_keys = np.sort(subject_index + 1j * time, kind="stable")
    return sort_keys.real.astype(np.int64), sort_keys.imag.copy()
