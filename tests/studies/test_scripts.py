"""Each study runs from its command line to its tables, on a small input."""

import json

import numpy as np
import pandas as pd
import pytest

import pyrojlcm as pj


@pytest.fixture
def run_script(import_study, tmp_path, monkeypatch, capsys):
    def run_script(name, *options):
        """Return the study's standard output and its stored replicates."""
        monkeypatch.setattr("sys.argv", [name, *options, "--replicates", "1", "--output", str(tmp_path / name)])
        import_study(name).main()
        table = pd.DataFrame(json.loads(file.read_text()) for file in (tmp_path / name).iterdir())
        assert table["error"].isna().all(), table["error"].tolist()
        return capsys.readouterr().out, table

    return run_script


def test_recovery(run_script):
    output, table = run_script("recovery", "--scenarios", "two-class", "overlap", "--subjects", "100")
    assert "survival_ise" in output and "oracle" in output
    two_class_rows = table.query("scenario == 'two-class'").set_index("gate")
    assert (two_class_rows["misclassified"] == 0).all()  # it would be 1 with the labels swapped
    assert two_class_rows["shares_mse"]["neural"] < two_class_rows["shares_mse"]["logistic"] / 2


def test_survival_ise_matches_the_midpoint_rule(import_study):
    cohort, end_time = pj.simulate("two-class", 100, 0), 30
    fit = import_study("summaries").match_true_classes(pj.fit(cohort.data, 2, gate="logistic"), cohort.truth)
    weibull = fit.estimates.query("submodel == 'survival'").pivot(index="class", columns="term", values="estimate")
    times = (np.arange(10_000)[:, None] + 0.5) * end_time / 10_000
    estimated = np.exp(-((times / weibull["scale"].to_numpy()) ** weibull["shape"].to_numpy()))
    class_ise = ((estimated - np.exp(-((times / [4.5, 50]) ** [2, 1.01]))) ** 2).mean(0)
    expected = class_ise[cohort.truth.classes - 1].mean()  # the posterior class probabilities are 0 or 1
    assert import_study("recovery").compute_survival_ise(fit, cohort.truth, end_time) == pytest.approx(
        expected, rel=1e-3
    )


def test_choice_of_classes(run_script, import_study, monkeypatch):
    monkeypatch.setattr(import_study("choice_of_classes"), "CLASS_COUNTS", (2, 3))
    output, table = run_script("choice_of_classes", "--scenarios", "two-class", "--subjects", "60")
    assert "Percent correct" in output
    assert table["best"].tolist() == [2, 2]


def test_score_test(run_script):
    output, table = run_script("score_test", "--subjects", "150")
    assert "Percent rejected" in output
    assert (table["pvalue"] < 0.001).equals(table["scenario"] == "shared-effects")


def test_paquid(run_script, tmp_path):
    visits = pj.simulate("four-class", 120, 0).visits.query("event_time > 65")
    names = {"id": "ID", "time": "age", "t": "age65", "y": "normMMSE", "event_time": "agedem", "event": "dem"}
    visits = visits.assign(age_init=65.0, CEP=visits["id"] % 2, male=visits["id"] // 2 % 2).rename(columns=names)
    visits.to_csv(tmp_path / "cohort.csv", index=False)
    output, table = run_script("paquid", str(tmp_path / "cohort.csv"), "--models", "logistic-2")
    assert "Means over the landmarks" in output
    assert [row["landmark"] for row in table["scores"][0]] == [75, 80, 85]


def test_profiles(run_script, import_study, monkeypatch):
    monkeypatch.setattr(import_study("profiles"), "CLASS_COUNTS", (1, 4))
    output, _ = run_script("profiles", "--subjects", "200")
    assert "BIC chose: {4: 1}" in output and "log hazard ratio" in output


def test_switching(run_script, import_study, monkeypatch):
    monkeypatch.setattr(import_study("switching"), "TEST_SUBJECT_COUNT", 100)
    output, _ = run_script("switching", "--subjects", "40")
    assert output.count("BIC chose it in 1 of 1") == 2
