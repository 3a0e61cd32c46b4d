"""Failed checks, missing values and control characters in the report and the summary."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import pyrojlcm as pj
from pyrojlcm.diagnostics.predictive_checks import PredictiveChecks
from pyrojlcm.reporting import figures
from pyrojlcm.reporting.plot_context import PlotContext
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, fit_configuration
from tests.reporting.test_report import Page


@pytest.fixture
def render_page(monkeypatch, tmp_path):
    monkeypatch.setattr(figures, "list_figures", lambda _: [])
    return lambda fit, selection=None: Page(fit.report(tmp_path / "report.html", selection))


def test_rejected_score_test_is_a_warning(render_page):
    fit = pj.fit(CONFIGURATIONS["constant"].data, 1)
    page = render_page(fit)
    assert fit.flags.empty and page.chapters[0] == "warnings"
    assert f"(p = {fit.score_test().pvalue:.2g})" in page.text and "no warning" not in page.text
    assert "were not run" in render_page(pj.Fit(replace(fit.record, data=None))).text
    assert "no warning" in render_page(fit_configuration("constant")).text


def test_small_predictive_pvalue_is_a_warning(render_page, monkeypatch):
    pvalues = pd.DataFrame({"check": "marker", "outcome": "y", "class": ["overall", 2], "pvalue": [0.4, 0.0]})
    monkeypatch.setattr(PlotContext, "predictive_checks", PredictiveChecks(None, None, pvalues))
    record = fit_configuration("constant").record
    text = render_page(pj.Fit(replace(record, draws=record.sample_points(50)[None]))).text
    assert text.count("does not reproduce the data") == 1 and "in class 2 (marker: y; p = 0.000)" in text
    assert "no warning" not in text


def test_largest_class_count_is_a_warning(render_page):
    table = pd.DataFrame({"bic": [20.0, 10.0], "flags": ["", "largest G tried"]}, index=[1, 2])
    assert "G=2, is the largest G tried" in render_page(fit_configuration("constant"), table).text


def test_summary_counts_missing_profile_values():
    name = "profile-marker-entry-missing"
    missing_count = CONFIGURATIONS[name].visits.groupby("id")["size"].first().isna().sum()
    assert f"size: missing for {missing_count} subjects" in str(fit_configuration(name).summary())


def test_control_characters_are_escaped(tmp_path):
    visits = simulate_two_classes(60)
    visits["arm"] = np.where(visits.trt, "b\x1b[2J\x07\nfake", "a")
    fit = pj.fit(pj.JointData(visits, random="~ 1", survival=None, membership="~ arm"), 2, gate="logistic", starts=4)
    page = Page(fit.report(tmp_path / "report.html"))
    for text in str(fit.summary()), fit.summary()._repr_html_(), page.text, " ".join(page.figures.values()):
        assert r"b\x1b[2J\x07" in text and not {"\x1b", "\x07"} & set(text)
    assert r"\x07\nfake" in str(fit.summary())
