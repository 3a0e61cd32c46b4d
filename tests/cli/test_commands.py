"""Each command's output equals that of the Python interface."""

import inspect
import io
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import pyrojlcm as pj
from pyrojlcm.cli import commands, settings
from pyrojlcm.cli.actions import DEMO_COHORT
from pyrojlcm.fitting import fit_record
from pyrojlcm.models.option_declarations import FIT_OPTIONS
from pyrojlcm.simulation import SCENARIOS
from tests.custom_components import Gompertz
from tests.saving.files import load_with_flags

FIT_COMMAND = "fit visits.csv -G 1 --no-report"


def list_file_names(directory):
    return {path.name for path in Path(directory).iterdir()}


def assert_same_table(source, expected):
    expected = pd.read_csv(io.StringIO(expected.to_csv(index=False)))
    pd.testing.assert_frame_equal(pd.read_csv(source), expected)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "pyrojlcm", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "longitudinal" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "numpy", "matplotlib"}


def test_version_and_help(run_cli):
    assert run_cli("--version").stdout == f"pyrojlcm {pj.__version__}\n"
    for command in ("demo", "fit", "predict", "evaluate", "simulate"):
        assert "overwrite" in run_cli(f"{command} -h").stdout
    help_text = inspect.signature(commands.simulate).parameters["scenario"].annotation.__metadata__[0].help
    assert all(scenario in help_text for scenario in SCENARIOS)


def test_every_python_option_is_a_setting_and_nearly_all_are_flags():
    python_names = {*inspect.signature(pj.JointData).parameters, *inspect.signature(fit_record).parameters}
    python_names = (python_names | set(FIT_OPTIONS)) - {"data", "options"}
    assert python_names <= set(settings.SETTING_NAMES)
    assert python_names - set(inspect.signature(commands.fit).parameters) == {"read_options", "priors", "fixed"}


def test_demo_writes_a_report_and_recovers_the_classes(run_cli):
    first = run_cli("demo")
    assert first.stdout.startswith("Joint latent class model with 3 classes")
    assert "Warning" not in first.stderr
    assert {"report.html", "model.pyrojlcm", "visits.csv", "settings.toml"} <= list_file_names("pyrojlcm-demo")
    assert "<html" in Path("pyrojlcm-demo/report.html").read_text(encoding="utf-8")
    actual = pd.read_csv("pyrojlcm-demo/classes.csv", index_col="id")["class"]
    truth = pj.simulate(**DEMO_COHORT).truth.classes
    assert pd.crosstab(actual, truth).max(axis=1).sum() > 0.9 * len(truth)


def test_a_second_demo_gets_a_new_directory(run_cli, monkeypatch):
    monkeypatch.setattr("pyrojlcm.cli.actions.write_fit_outputs", lambda *_, **__: "summary")
    run_cli("demo")
    (edited := Path("pyrojlcm-demo/settings.toml")).write_text("# edited")
    assert "already exists, so this run goes to pyrojlcm-demo-2" in run_cli("demo").stderr
    assert "--overwrite" in run_cli("demo --out pyrojlcm-demo", 1).stderr
    assert edited.read_text() == "# edited"
    run_cli("demo --overwrite")
    assert edited.read_text() != "# edited"
    assert list_file_names(".") == {"visits.csv", "pyrojlcm-demo", "pyrojlcm-demo-2"}


def test_fit_predict_and_evaluate_equal_python(run_cli):
    formulas = {"longitudinal": "y ~ time + trt", "survival": "Surv(event_time, event) ~ trt", "membership": "~ x"}
    flags = " ".join(f"--{name} '{formula}'" for name, formula in formulas.items())
    result = run_cli(f"fit visits.csv -G 2 {flags} --gate logistic --class_hazards proportional --seed 3 --no-report")
    fit = pj.fit(pj.JointData("visits.csv", **formulas), 2, gate="logistic", class_hazards="proportional", seed=3)
    assert result.stdout == f"{fit.summary()}\n" == Path("pyrojlcm-fit/summary.txt").read_text(encoding="utf-8")
    assert "Fitting 80 subjects" in result.stderr
    for table in ("estimates", "hazard_ratios", "odds_ratios"):
        assert_same_table(f"pyrojlcm-fit/{table}.csv", getattr(fit, table))
    assert pd.read_csv("pyrojlcm-fit/classes.csv", index_col="id")["class"].to_dict() == fit.classes.to_dict()
    assert pj.load("pyrojlcm-fit/model.pyrojlcm").record.data is None

    classes = pd.read_csv(io.StringIO(run_cli("predict pyrojlcm-fit visits.csv --landmark 1").stdout))
    assert classes.probability_2.tolist() == pytest.approx(fit.predict_class("visits.csv", landmark=1)[2].tolist())
    assert (
        run_cli("predict pyrojlcm-fit/model.pyrojlcm visits.csv --landmark 1,2 --horizon 3 --out risks.csv").stdout
        == ""
    )
    assert_same_table("risks.csv", fit.predict_risk("visits.csv", [1.0, 2.0], 3.0))
    Path("times.toml").write_text("landmark = 1.0\nhorizon = [2.0, 3.0]")
    scores = run_cli("evaluate pyrojlcm-fit visits.csv --settings times.toml").stdout
    assert_same_table(io.StringIO(scores), fit.evaluate("visits.csv", 1.0, [2.0, 3.0]))


def test_a_range_of_G_is_chosen_from_and_reported(run_cli, monkeypatch):
    reported = []
    monkeypatch.setattr(pj.Fit, "report", lambda fit, path, selection: reported.append((fit.G, list(selection.index))))
    result = run_cli("fit visits.csv -G 1-2 --criterion aic --include-data --out results/first")
    table = pd.read_csv("results/first/selection.csv", index_col="G")
    assert reported == [(table.aic.idxmin(), [1, 2])]
    assert f"G={table.aic.idxmin()}, by AIC" in result.stdout
    assert len(pj.load("results/first/model.pyrojlcm").classes) == 80


def test_flags_override_settings_and_settings_used_reproduces_the_fit(run_cli):
    Path("study").mkdir()
    pd.read_csv("visits.csv").to_csv("study/export.csv", sep=";", decimal=",", index=False)
    Path("study/model.toml").write_text(
        """
        visits = "export.csv"
        G = 5
        longitudinal = ["y ~ time", "z ~ time"]
        link = ["none", "none"]
        gate = {hidden = [3]}
        causes = {1 = "décès"}
        fixed = [["survival", "shape", "none", 1.5]]
        priors = {"survival.log_rate" = {family = "Cauchy", loc = 0, scale = 2}}
        [read_options]
        decimal = ","
        """,
        encoding="utf-8-sig",
    )
    first = run_cli("fit --settings study/model.toml -G 1 --random '~ 1' --no-report")
    fit = pj.load("pyrojlcm-fit/model.pyrojlcm")
    assert (fit.G, fit.record.model.options.gate.hidden, fit.record.model.encoder.terms.causes) == (1, (3,), ("décès",))
    assert fit.estimates.query("term == 'shape'").estimate.item() == pytest.approx(1.5)
    assert "Cauchy(0, 2)" in repr(fit.priors)
    assert run_cli("fit --settings pyrojlcm-fit/settings-used.toml --no-report --out again").stdout == first.stdout
    # New data are read as the fitted file was, unless a flag says otherwise.
    assert run_cli("predict again study/export.csv").stdout == run_cli("predict again visits.csv --decimal .").stdout


def test_subjects_file_no_survival_and_init(run_cli):
    table = pd.read_csv("visits.csv")
    table[["id", "time", "y"]].to_csv("visits.csv", index=False)
    table.groupby("id")[["trt"]].first().to_csv("people.csv")
    run_cli(f"{FIT_COMMAND} --survival none --out start")
    run_cli(f"{FIT_COMMAND} --survival none --subjects people.csv --longitudinal 'y ~ time + trt' --init start")
    estimates = pd.read_csv("pyrojlcm-fit/estimates.csv")
    assert set(estimates.submodel) == {"longitudinal"}
    assert "trt" in set(estimates.term)
    assert len(run_cli("predict pyrojlcm-fit visits.csv --subjects people.csv").stdout.splitlines()) == 81


def test_exclusions_are_one_warning_and_a_table(run_cli):
    table = pd.read_csv("visits.csv")
    table.assign(event=table.event.mask(table.id == 7)).to_csv("visits.csv")
    result = run_cli(FIT_COMMAND)
    assert result.stderr.count("Warning: ") == 1
    assert "excluded.csv" in result.stderr
    assert ".py" not in result.stderr
    assert pd.read_csv("pyrojlcm-fit/excluded.csv").subject.tolist() == [7]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_simulate_writes_the_cohort_and_its_true_model(run_cli, scenario):
    run_cli(f"simulate {scenario} -n 30 --seed 2 --out cohort")
    cohort = pj.simulate(scenario, 30, 2)
    assert_same_table("cohort/visits.csv", cohort.visits)
    assert pd.read_csv("cohort/true_classes.csv")["class"].tolist() == cohort.truth.classes.tolist()
    assert (
        settings.merge_settings(Path("cohort/settings.toml"), {}).items() >= (cohort.formulas | cohort.options).items()
    )


def test_simulate_to_one_file(run_cli):
    run_cli("simulate two-class -n 5 --out five.csv")
    assert pd.read_csv("five.csv").id.nunique() == 5


def test_the_guide_flag_gives_a_variational_fit(run_cli):
    assert (
        "by variational inference"
        in run_cli(f"{FIT_COMMAND} --guide AutoMultivariateNormal --draws 200 --random '~ 1'").stdout
    )
    fit = load_with_flags("pyrojlcm-fit/model.pyrojlcm")
    mode = pj.fit(pj.JointData("visits.csv", random="~ 1"), 1).estimates
    assert fit.mode == "bayes" and fit.record.draws.shape[:2].numel() == 200
    assert "AutoMultivariateNormal" in str(fit.summary())
    assert ((pd.read_csv("pyrojlcm-fit/estimates.csv").estimate - mode.estimate).abs() < mode.se).all()
    assert "--guide AutoNorml is not a class" in run_cli(f"{FIT_COMMAND} --guide AutoNorml --overwrite", 1).stderr


def test_a_model_with_a_custom_class_is_rejected_with_the_reason(run_cli):
    pj.fit("visits.csv", 1, hazard=Gompertz()).save("custom.pyrojlcm")
    for command_line in ("predict custom.pyrojlcm visits.csv", f"{FIT_COMMAND} --init custom.pyrojlcm"):
        assert "pyrojlcm.load(path, hazard=Gompertz). The command line cannot load" in run_cli(command_line, 1).stderr
