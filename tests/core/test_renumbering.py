"""Messages and aggregates name the classes by their final numbers, and invalid arguments raise DataError."""

import pickle
import re
from dataclasses import replace

import numpy as np
import pytest

import pyrojlcm as pj
from pyrojlcm.diagnostics.monitor import Monitor
from pyrojlcm.inference.diagnostics import diagnose_draws
from tests.configurations import fit_configuration


@pytest.mark.parametrize("seed", range(4))
def test_the_samplers_warning_names_the_class_that_has_not_converged(seed):
    data = pj.simulate("linear-gate", 120, seed).data
    with pytest.warns(pj.ConvergenceWarning) as caught:
        record = pj.fit(data, G=2, mode="bayes", gate="constant", chains=2, draws=8, seed=seed).record
    monitor = Monitor(record.model, data.cohort)
    max_rhat_index = diagnose_draws(
        monitor(record.draws.flatten(0, 1)).unflatten(0, record.draws.shape[:2])
    ).max_rhat_index
    reported_name = re.search(
        r"R-hat is \S+ for (.*?) \(at most", " ".join(str(warning.message) for warning in caught)
    )[1]
    assert reported_name == monitor.names[max_rhat_index]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("In class 1, 'class 2' has almost no spread", "In class 2, 'class 2' has almost no spread"),
        (
            "the gate's proportions of class 2 allow, and class 1's",
            "the gate's proportions of class 1 allow, and class 2's",
        ),
        ("Classes 1 and 2 are duplicates", "Classes 2 and 1 are duplicates"),
        ("Class 1 has 2.1 expected events", "Class 2 has 2.1 expected events"),
    ],
)
def test_reorder_rewrites_class_numbers_and_leaves_the_users_names(before, after):
    record, flags = fit_configuration("constant").record, [{"kind": "any", "message": before}]
    facts = record.facts | {"flags": flags, "estimation": record.facts["estimation"] | {"flags": flags}}
    assert pj.Fit(replace(record, facts=facts)).reorder([2, 1]).flags["message"].tolist() == [after, after]


def test_under_switching_the_summary_and_the_intervals_give_one_gate_share():
    fit = fit_configuration("independent-effects")
    np.testing.assert_allclose(
        fit.record.facts["classification"]["gate_shares"], fit.share_intervals().query("kind == 'gate'")["mean"]
    )


def test_invalid_arguments_are_named():
    with pytest.raises(pj.DataError, match="one for each contrast"):
        fit_configuration("constant").wald_test(("longitudinal", "time"), value=[1, 2, 3])
    with pytest.raises(pj.DataError, match="times='a'"):
        fit_configuration("independent-effects").class_prevalence("a")
    with pytest.raises(pj.DataError, match="seed=-1"):
        pj.simulate("two-class", seed=-1)
    with pytest.raises(pj.DataError, match="your own gate"):
        pj.bootstrap_lrt(fit_configuration("own-gate-piecewise"))
    pinned = pj.fit(fit_configuration("constant").record.data, G=2, fixed={("longitudinal", "time", 2): 0.8})
    with pytest.raises(pj.DataError, match="fixed= on class 2"):
        pj.bootstrap_lrt(pinned)


def test_a_method_can_be_sent_to_another_process():
    fit = fit_configuration("constant")
    assert str(pickle.loads(pickle.dumps(fit.summary))()) == str(fit.summary())
