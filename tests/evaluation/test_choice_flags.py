"""The choice of G among converged fits, and the warnings of select and bootstrap_lrt."""

from dataclasses import replace
from functools import cache

import pytest

import pyrojlcm as pj
from pyrojlcm.evaluation import likelihood_ratio, selection
from tests.configurations import CONFIGURATIONS, fit_configuration
from tests.shared import read_shared_table

DATA = CONFIGURATIONS["constant"].data


@cache
def fit_records():
    return {1: pj.fit(DATA, 1).record, 2: fit_configuration("constant").record}


def add_flag(record, kind):
    flags = [{"kind": kind, "message": f"{kind} at G={record.model.G}"}]
    return selection._update_estimation(record, flags, converged=kind != "not converged")


def select_with_flags(monkeypatch, kinds):
    records = {G: add_flag(record, kinds[G]) if G in kinds else record for G, record in fit_records().items()}
    monkeypatch.setattr(selection, "fit_class_counts", lambda *_: records)
    return pj.select(DATA, [1, 2])


def test_largest_class_count_is_flagged_only_among_several(monkeypatch):
    assert "largest G" not in repr(pj.select(DATA, 1))
    result = select_with_flags(monkeypatch, {})
    assert result.flags.query("G == 2").kind.tolist() == ["largest G tried"] == [result.table["flags"][2]]
    assert "G=2, is the largest G tried" in repr(result)


def test_unconverged_fit_is_skipped_with_a_warning(monkeypatch):
    with pytest.warns(pj.ConvergenceWarning, match="lower criterion than G=1 did not converge"):
        result = select_with_flags(monkeypatch, {2: "not converged"})
    assert (result.table.bic.idxmin(), result.best.G) == (2, 1)
    assert "was skipped" in repr(result)


def test_best_raises_if_no_fit_converged(monkeypatch):
    result = select_with_flags(monkeypatch, dict.fromkeys([1, 2], "not converged"))
    with pytest.raises(pj.DataError, match=r"No fit with G in \[1, 2\] is both converged"):
        _ = result.best


def test_select_warns_of_the_chosen_fit_only(monkeypatch):
    with pytest.warns(pj.ConvergenceWarning) as caught:
        select_with_flags(monkeypatch, dict.fromkeys([1, 2], "reached once"))
    assert [str(item.message) for item in caught] == ["reached once at G=2"]


def test_bootstrap_warns_of_both_fits_and_of_failed_replicates(monkeypatch):
    null, alternative = (add_flag(replace(record, data=DATA), "not converged") for record in fit_records().values())
    statistics = iter([1.0, float("nan")])
    monkeypatch.setattr(likelihood_ratio, "fit_record", lambda *_, **__: null)
    monkeypatch.setattr(likelihood_ratio, "_simulate_statistic", lambda *_: next(statistics))
    with pytest.warns(pj.ConvergenceWarning) as caught:
        pj.bootstrap_lrt(pj.Fit(alternative), 2)
    messages = [str(item.message) for item in caught]
    assert messages[:2] == [f"In bootstrap_lrt's fit with G={G}: not converged at G={G}" for G in (1, 2)]
    assert messages[2].startswith("1 of 2 simulated cohorts")


def test_pbc_sample_skips_its_unconverged_fit():
    visits = read_shared_table("data/pbc.csv").query("id <= 60")
    data = pj.JointData(visits, time="year", longitudinal="logbili ~ year", survival="Surv(years, status) ~ age10")
    with pytest.warns(pj.ConvergenceWarning) as caught:
        result = pj.select(data, range(1, 5), mode="mle")
    assert any("was skipped" in str(item.message) for item in caught)
    assert result.table.bic[result.table.converged].idxmin() == result.best.G != result.table.bic.idxmin()
