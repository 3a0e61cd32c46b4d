"""A small cohort for the data layer's tests."""

from dataclasses import fields, is_dataclass

import numpy as np
import pandas as pd
import torch


def simulate_visits(subject_count=30, seed=0):
    """Return four visits per subject, with covariates of every type. Ids start at 101."""
    rng = np.random.default_rng(seed)
    row_subject = np.repeat(np.arange(subject_count), 4)
    time = np.tile(np.arange(4.0), subject_count) + rng.uniform(0, 0.5, len(row_subject))
    age0 = rng.uniform(50, 70, subject_count)[row_subject]
    return pd.DataFrame(
        {
            "id": row_subject + 101,
            "time": time,
            "y": rng.normal(size=len(row_subject)),
            "y2": rng.normal(size=len(row_subject)),
            "dose": rng.uniform(1, 2, len(row_subject)),
            "months": 12 * time - 3,
            "age": age0 + time,
            "age0": age0,
            "x": rng.normal(size=subject_count)[row_subject],
            "treated": row_subject // 2 % 2,
            "sex": np.array(["f", "m"])[row_subject % 2],
            "site": np.array(["a", "b", "c"])[row_subject // 4 % 3],
            "stage": np.array(["I", "II", "III"])[row_subject // 5 % 3],
            "event_time": rng.uniform(4, 9, subject_count)[row_subject],
            "event": (row_subject % 3 > 0).astype(int),
            "status": row_subject % 3,
        }
    )


def replace_cells(table, rows, **values):
    """Return a copy of ``table`` with ``values`` in ``rows``, by column name."""
    table = table.copy()
    for name, value in values.items():
        column = table[name].astype(object)
        column.loc[rows] = value
        table[name] = column.infer_objects()
    return table


def assert_equal_values(left, right, skip=()):
    """Assert that two cohorts, or two of their fields, are equal, apart from the fields in ``skip``."""
    if is_dataclass(left):
        for field in fields(left):
            if field.name not in skip:
                assert_equal_values(getattr(left, field.name), getattr(right, field.name), skip)
    elif isinstance(left, tuple):
        for pair in zip(left, right, strict=True):
            assert_equal_values(*pair, skip)
    elif isinstance(left, torch.Tensor):
        torch.testing.assert_close(left, right, rtol=1e-11, atol=1e-11, equal_nan=True)
    elif isinstance(left, pd.DataFrame):
        pd.testing.assert_frame_equal(left.astype(object), right.astype(object), check_column_type=False)
    elif isinstance(left, pd.Index):
        assert left.tolist() == right.tolist()
    else:
        assert left == right


ALL_FORMULAS = {
    "longitudinal": ["y ~ bs(time, df=4) + sex * scale(x) + age", "y2 ~ poly(months, 2) + ns(age0, 2) + site + dose"],
    "survival": "Surv(event_time, status) ~ mixture(x) + varying(log(dose)) + cause(factor(treated), 'death')",
    "causes": {1: "transplant", 2: "death"},
    "membership": "~ center(age0) + site + dose",
    "profile": "~ x + treated + stage",
}
