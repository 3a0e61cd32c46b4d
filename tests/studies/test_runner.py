"""The studies' runner resumes, and keeps the replicates that fail."""

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def run_study(import_study, tmp_path):
    runner = import_study("runner")

    def run_study(run_replicate, replicates, directory_name="results"):
        options = ["--replicates", str(replicates), "--output", str(tmp_path / directory_name)]
        arguments = runner.build_study_parser("", "", 1).parse_args(options)
        return runner.run_study(run_replicate, runner.build_case_grid(size=[3, 5]), arguments).drop(columns="seconds")

    return run_study


def compute_sample_mean(size, seed):
    return {"mean": np.random.default_rng(seed).normal(size=size).mean(), "converged": True}


def test_interrupted_study_resumes_without_repeating_replicates(run_study):
    calls = []

    def interrupt_fourth_call(size, seed):
        calls.append((size, seed))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return compute_sample_mean(size, seed)

    with pytest.raises(KeyboardInterrupt):
        run_study(interrupt_fourth_call, 3)
    pd.testing.assert_frame_equal(
        run_study(interrupt_fourth_call, 3), run_study(compute_sample_mean, 3, "uninterrupted"), check_exact=True
    )
    assert calls == [(3, 0), (5, 0), (3, 1), (5, 1), (5, 1), (3, 2), (5, 2)]
    assert run_study(interrupt_fourth_call, 2)["seed"].tolist() == [0, 0, 1, 1]
    assert len(calls) == 7


def test_failed_replicate_counts_as_a_failure(run_study, import_study, capsys):
    def fail_one_replicate(size, seed):
        if (size, seed) == (5, 1):
            raise FloatingPointError("overflow")
        return compute_sample_mean(size, seed)

    table, summaries = run_study(fail_one_replicate, 2), import_study("summaries")
    assert table["error"].fillna("").tolist() == ["", "", "", "FloatingPointError: overflow"]
    assert "1 raised an error" in capsys.readouterr().out
    assert summaries.count_failures(table["converged"]) == 1
    assert summaries.format_percentage(table["converged"]) == "75 (25)"


def test_study_exits_with_the_error_if_all_replicates_fail(run_study, capsys):
    with pytest.raises(SystemExit, match="All replicates failed"):
        run_study(lambda size, seed: 1 / 0, 1)
    assert "2 of them: ZeroDivisionError" in capsys.readouterr().out
