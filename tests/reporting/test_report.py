"""The report's content, from its parsed HTML."""

import base64
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

import pyrojlcm as pj
from pyrojlcm.reporting import figures, methods_text, plot_context, style
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, fit_configuration


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.chapters, self.figures, self.text = set(), [], [], {}, ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "section":
            self.chapters.append(attributes["id"])
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(attributes["src"].partition(",")[2]))
            self.figures[attributes["alt"]] = " ".join(svg.itertext())

    def handle_data(self, data):
        self.text += data + " "


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_every_configuration_has_a_complete_self_contained_report(name, tmp_path):
    fit = fit_configuration(name)
    page, model = Page(fit.report(tmp_path / "report.html")), fit.record.model
    assert {"data", "model", "estimation", "classes", "estimates", "methods"} <= set(page.chapters)
    assert "left-out" not in page.chapters
    assert all(link.startswith("data:") or link[1:] in page.chapters for link in page.links)
    assert ("Mean trajectories" in page.figures) == ("Residuals" in page.figures) == bool(model.markers)
    assert bool({"Survival", "Cumulative incidence"} & set(page.figures)) == bool(model.survival)
    assert ("Covariate profiles" in page.figures) == bool(model.profile)
    assert ("Classes over time" in page.figures) == bool(model.options.switching and fit.G > 1)
    assert f"{fit.loglik:.3f}" in page.text and all(term in page.text for term in fit.estimates["term"])


def test_a_bayesian_report_has_its_warnings_first_and_its_predictive_checks(tmp_path):
    fit = fit_configuration("constant", "bayes")
    page = Page(fit.report(tmp_path / "report.html"))
    assert page.chapters[0] == "warnings" and fit.flags["message"][0] in page.text
    assert "Posterior predictive checks" in page.figures and "Posterior predictive p-values" in page.text
    assert "4 chains of 25 draws" in page.text and "did not meet its convergence criteria" in page.text


def test_a_model_loaded_without_rows_lists_the_omitted_figures(tmp_path):
    fit_configuration("logistic-competing-entry").save(tmp_path / "model")
    page = Page(pj.load(tmp_path / "model").report(tmp_path / "report.html"))
    assert list(page.figures) == ["Mean trajectories", "Cumulative incidence"]
    assert "saved without its rows" in page.text and "Class membership by covariate" in page.text
    assert "Hazard ratios" in page.text and "Odds ratios" in page.text


def test_user_text_is_escaped_ids_are_omitted_and_rcparams_are_unchanged(tmp_path):
    name, level = "<script>$a^$ & {{ 7*7 }}", "<b>é女</b>"
    table = simulate_two_classes(120).rename(columns={"y": name})
    table = table.assign(id="patient-" + table["id"].astype(str), arm=np.where(table["trt"], level, "_$x$"))
    table.loc[table["id"] == "patient-7", "event_time"] = np.nan
    with pytest.warns(pj.DataWarning, match="patient-7"):
        data = pj.JointData(table, longitudinal=f"`{name}` ~ time", membership="~ arm")
    selection = pj.select(data, [1, 2], gate="logistic")
    with matplotlib.rc_context({"text.usetex": True}):
        settings = matplotlib.rcParams.copy()
        page = Page(selection.fits[2].report(tmp_path / "report.html", selection))
        assert matplotlib.rcParams == settings
    assert "script" not in page.tags and name in page.text and name in page.figures["Mean trajectories"]
    assert level in page.figures["Class membership by covariate"] and "_$x$" in page.text
    assert "patient-" not in page.text + " ".join(page.figures.values()) and "1 whole subject" in page.text
    assert "Information criteria" in page.figures and f"{selection.table.bic[1]:.1f}" in page.text
    assert "Models with 1 and 2 classes were compared; BIC was lowest with 2." in page.text
    assert name in Page(write_page(tmp_path, selection.fits[2].summary()._repr_html_())).text


def write_page(directory, text):
    (path := directory / "page.html").write_text(text, encoding="utf-8")
    return path


def test_a_large_cohort_is_subsampled_and_the_caption_states_it(monkeypatch):
    for module in plot_context, figures:
        monkeypatch.setattr(module, "MAX_SCATTER_SUBJECTS", 50)
    fit = fit_configuration("constant")
    assert len(fit.plot.residuals()[0].collections[0].get_offsets()) == 50 * 5
    curves = [line.get_xydata() for line in fit.plot.observed_predicted()[1].lines]
    assert "50 subjects taken at random" in next(figures.list_figures(plot_context.PlotContext(fit.record))).caption
    assert len(fit.record.data) == 240 and len(np.unique(style.subsample_indices(10**6))) == style.MAX_POINT_COUNT
    monkeypatch.undo()
    np.testing.assert_array_equal(curves, [line.get_xydata() for line in fit.plot.observed_predicted()[1].lines])


def test_the_report_is_reproducible(tmp_path):
    fit = pj.Fit(replace(fit_configuration("constant").record, data=None))
    assert fit.report(tmp_path / "one.html").read_bytes() == fit.report(tmp_path / "two.html").read_bytes()


def test_a_failure_keeps_the_earlier_report(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = write_page(tmp_path, "earlier")
    monkeypatch.setattr(figures, "render_figure", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_configuration("constant").report(path)
    with pytest.raises(pj.DataError, match="is a directory"):
        fit_configuration("constant").report(tmp_path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_model_description():
    assert methods_text.describe_model(fit_configuration("logistic-competing-entry").record) == (
        "Class membership depended on x and trt through a multinomial logistic regression. The marker y followed a "
        "linear mixed model with class-specific coefficients for the intercept and time, and common coefficients for "
        "trt. It had random effects on the intercept and time, whose covariance was unstructured and common to the "
        "classes. Its residual variance was common to the classes. The cause-specific hazard of death had a Weibull "
        "baseline specific to each class, in a proportional hazards model with class-specific coefficients for trt, "
        "and common coefficients for x. The cause-specific hazard of dropout had a piecewise constant baseline common "
        "to the classes, in a proportional hazards model with common coefficients for x. Measurements and events were "
        "taken to be independent given the class and the covariates. The likelihood was conditional on being "
        "event-free at entry."
    )


def test_model_description_names_a_custom_gate_and_hazard():
    description = methods_text.describe_model(fit_configuration("two-markers-diagonal").record)
    assert "custom function (PowerGate)" in description and "a Gompertz(prior_sd=1.5) baseline" in description
