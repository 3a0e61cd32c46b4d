"""The summary's layout."""

import pandas as pd

from pyrojlcm.estimates.formatting import format_text
from tests.configurations import fit_configuration


def test_text_is_left_aligned_and_numbers_are_right_aligned():
    table = pd.DataFrame(
        {
            "term": ["Intercept", "age", "dose"],
            "class": pd.array([1, None, 2]),
            "odds_ratio": [12.34567, -0.00123456, 54321.6],
        }
    )
    assert format_text(table).splitlines() == [
        "term       class  odds ratio",
        "Intercept      1      12.346",
        "age          all    -0.00123",
        "dose           2      54,322",
    ]


def test_the_summary_fits_a_terminal_and_has_no_empty_column():
    summary = fit_configuration("logistic-competing-entry").summary()
    assert max(map(len, str(summary).splitlines())) <= 100
    assert "cause" in summary.sections["Hazard ratios"] and "cause" not in summary.sections["Odds ratios"]
