"""Fit several numbers of classes, and compare them in one table."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pyrojlcm.common.arguments import validate_integer
from pyrojlcm.common.limits import MAX_CLASSES
from pyrojlcm.data.joint_data import JointData
from pyrojlcm.diagnostics.bayes_criteria import loo
from pyrojlcm.diagnostics.score_test import SIGNIFICANCE_LEVEL, describe_rejection, find_untestable_reason, score_test
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.criteria import compute_criteria
from pyrojlcm.estimates.record import Record
from pyrojlcm.evaluation.parallel import run_jobs
from pyrojlcm.fitting import fit_record
from pyrojlcm.inference.search import OPTIMUM_TOLERANCE
from pyrojlcm.models.options import validate_device

CRITERIA = ("bic", "aic", "sabic", "icl", "loo")
DISQUALIFYING_FLAGS = frozenset({"not fitted", "empty class", "duplicate classes"})
LARGEST_G_FLAG = {
    "kind": "largest G tried",
    "message": "The choice, G={G}, is the largest G tried, so a larger G may be better. Extend the range of G.",
}
SKIPPED_FIT_FLAG = {
    "kind": "unconverged fit skipped",
    "message": "A fit with a lower criterion than G={G} did not converge and was skipped, so G={G} may not be the best "
    "number of classes. Resolve that fit's flags, and run select again.",
}
CHOICE_MESSAGES = {flag["kind"]: flag["message"] for flag in (LARGEST_G_FLAG, SKIPPED_FIT_FLAG)}
SMALL_SHARE = 0.05
FLAG_COLUMNS = ["G", "kind", "message"]
SAMPLING_OPTIONS = ("mode", "method", "chains", "draws", "guide")

# A record, or the error that prevented the fit.
type FitAttempt = Record | DataError


def fit_class_counts(
    data: JointData, G: int | Iterable[int], options: dict[str, Any], n_jobs: int | None, progress: bool | None
) -> dict[int, FitAttempt]:
    """Fit each G from random starts in parallel, then from splits of the previous G's classes, and keep the better."""
    class_counts = sorted(
        {validate_integer("G", value, 1, MAX_CLASSES) for value in (G if isinstance(G, Iterable) else [G])}
    )
    if not class_counts:
        raise DataError("G is empty. Pass the numbers of classes to compare, such as range(1, 6).")
    if "init" in options:
        raise DataError("select takes no init: it starts each G from the one before.")
    validate_device(options.get("device", "cpu"))
    is_bayesian = options.get("mode") == "bayes" or options.get("guide") is not None
    options = options | {"progress": False}
    search_options = {name: value for name, value in options.items() if not (is_bayesian and name in SAMPLING_OPTIONS)}
    # Largest G first, for load balancing.
    search_attempts = run_jobs(
        partial(_try_fit, data, search_options), class_counts[::-1], n_jobs, "Classes", progress
    )[::-1]
    attempts: dict[int, FitAttempt] = {}
    previous_record = None
    for class_count, attempt in zip(class_counts, search_attempts, strict=True):
        if previous_record is not None:
            split_attempt = _try_fit(data, search_options | {"init": previous_record, "starts": 0}, class_count)
            attempt = _select_better_fit(attempt, split_attempt, previous_record)
        attempts[class_count], previous_record = attempt, attempt if isinstance(attempt, Record) else previous_record
    if previous_record is None:
        raise next(attempt for attempt in search_attempts if isinstance(attempt, DataError))
    if is_bayesian:
        optima = {class_count: attempt for class_count, attempt in attempts.items() if isinstance(attempt, Record)}
        posterior_attempts = run_jobs(
            partial(_sample_posterior, data, options), list(optima.values()), n_jobs, "Sampling", progress
        )
        attempts |= dict(zip(optima, posterior_attempts, strict=True))
    return {
        class_count: replace(attempt, data=data) if isinstance(attempt, Record) else attempt
        for class_count, attempt in attempts.items()
    }


def _fit_without_rows(data: JointData, G: int, options: dict[str, Any]) -> Record:
    """Return the record without its data, which would otherwise be serialised with every job and result."""
    return replace(fit_record(data, G, **options), data=None)


def _try_fit(data: JointData, options: dict[str, Any], G: int) -> FitAttempt:
    try:
        return _fit_without_rows(data, G, options)
    except DataError as error:
        return error


def _select_better_fit(search_attempt: FitAttempt, split_attempt: FitAttempt, previous_record: Record) -> FitAttempt:
    """Return the better attempt, with a flag if its log-likelihood does not exceed that of ``previous_record``."""
    best, previous_loglik = search_attempt, previous_record.facts["loglik"]
    if isinstance(split_attempt, Record) and (
        isinstance(search_attempt, DataError)
        or _compute_objective_gain(split_attempt, search_attempt) > OPTIMUM_TOLERANCE
        or (
            _compute_objective_gain(split_attempt, search_attempt) > 0
            and search_attempt.facts["loglik"] < previous_loglik
        )
    ):
        best = split_attempt
    if isinstance(best, DataError) or (gain := best.facts["loglik"] - previous_loglik) > OPTIMUM_TOLERANCE:
        return best
    comparison = f"G={best.model.G} against G={previous_record.model.G}"
    if gain < -OPTIMUM_TOLERANCE:
        message = (
            f"The log-likelihood falls by {-gain:.3g} for {comparison}, as priors or the gate's penalty can make it."
        )
        return _update_estimation(best, [{"kind": "likelihood fell", "message": message + " Use fewer classes."}])
    return _update_estimation(
        best, [{"kind": "no gain", "message": f"There is no gain for {comparison}. Use fewer classes."}]
    )


def _compute_objective_gain(record: Record, reference: Record) -> float:
    """Return the difference in log posterior or, if a network's penalty was chosen from the data, in -AIC / 2."""
    if record.model.membership.has_network or reference.model.membership.has_network:
        return (compute_criteria(reference)["aic"] - compute_criteria(record)["aic"]) / 2
    objective_value, reference_value = (
        compared.facts["loglik"] + compared.model.compute_log_prior(compared.point[None]).item()
        for compared in (record, reference)
    )
    return objective_value - reference_value


def _update_estimation(record: Record, flags: list[dict[str, str]], **entries: Any) -> Record:
    estimation = record.facts["estimation"]
    return replace(
        record, facts=record.facts | {"estimation": estimation | entries | {"flags": estimation["flags"] + flags}}
    )


def _sample_posterior(data: JointData, options: dict[str, Any], optimum: Record) -> Record:
    """Sample the posterior starting from ``optimum``, and keep the flags and start counts of its search."""
    options = options | {"init": optimum, "starts": 0}
    record = _fit_without_rows(data, optimum.model.G, options)
    search_estimation = optimum.facts["estimation"]
    flags = [flag for flag in search_estimation["flags"] if flag["kind"] != "not converged"]
    # Averaging over draws can hide an empty or duplicate class, so these flags are also taken from the optimum.
    kinds = {flag["kind"] for flag in record.flags}
    flags += [flag for flag in optimum.flags if flag["kind"] in DISQUALIFYING_FLAGS - kinds]
    return _update_estimation(
        record, flags, **{name: search_estimation[name] for name in ("starts", "reached", "failed", "collapsed")}
    )


def compare_fits(attempts: dict[int, FitAttempt], criterion: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the table of criteria, indexed by G, and the table of flags."""
    rows = {}
    flags: list[dict[str, Any]] = []
    for G, attempt in attempts.items():
        if isinstance(attempt, DataError):
            row, fit_flags = {"converged": False}, [{"kind": "not fitted", "message": str(attempt)}]
        else:
            row = _build_table_row(attempt)
            fit_flags = attempt.flags + _build_comparison_flags(row, {flag["kind"] for flag in attempt.flags})
        rows[G] = row
        flags += [{"G": G} | flag for flag in fit_flags]
    columns = max(([*row] for row in rows.values()), key=len)
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="G"), columns)
    flags += _flag_choice(table, pd.DataFrame(flags, columns=FLAG_COLUMNS), criterion)
    table["flags"] = [", ".join(dict.fromkeys(str(flag["kind"]) for flag in flags if flag["G"] == G)) for G in rows]
    flag_table = pd.DataFrame(flags, columns=FLAG_COLUMNS).sort_values("G", kind="stable", ignore_index=True)
    return table.astype({"starts": "Int64", "reached": "Int64"}), flag_table


def _flag_choice(table: pd.DataFrame, flags: pd.DataFrame, criterion: str) -> list[dict[str, Any]]:
    """Return the flags on the choice of G itself."""
    if (G := select_class_count(table, flags, criterion)) is None:
        return []
    is_flagged = {
        LARGEST_G_FLAG["kind"]: len(table) > 1 and table.index.max() == G,
        SKIPPED_FIT_FLAG["kind"]: _list_candidates(table, flags, criterion).idxmin() != G,
    }
    return [
        {"G": G, "kind": kind, "message": CHOICE_MESSAGES[kind].format(G=G)} for kind in is_flagged if is_flagged[kind]
    ]


def _build_table_row(record: Record) -> dict[str, Any]:
    facts, classification = record.facts, record.facts["classification"]
    test = None if find_untestable_reason(record) else score_test(record)
    row = {"loglik": facts["loglik"], "n_parameters": facts["n_parameters"], **compute_criteria(record)}
    if record.draws is not None:
        loo_result = loo(record)
        row |= {"loo": loo_result.deviance, "loo_se": 2 * loo_result.se, "loo_unreliable": len(loo_result.unreliable)}
    return row | {
        "smallest_class": min(classification["shares"]),
        "mean_diagonal": np.diagonal(classification["table"]).mean(),
        "score_statistic": test.statistic if test else np.nan,
        "score_pvalue": test.pvalue if test else np.nan,
        **{name: facts["estimation"][name] for name in ("starts", "reached", "converged")},
    }


def _build_comparison_flags(row: dict[str, Any], existing_kinds: set[str]) -> list[dict[str, str]]:
    """Return the flags that matter only when models are compared: a small class, and a rejecting score test."""
    flags = []
    if row["smallest_class"] < SMALL_SHARE and not existing_kinds & {"small class", "empty class"}:
        message = f"The smallest class holds {row['smallest_class']:.1%} of the subjects."
        flags.append({"kind": "small class", "message": message})
    if row["score_pvalue"] < SIGNIFICANCE_LEVEL:
        flags.append(describe_rejection(row["score_pvalue"]))
    return flags


def _list_candidates(table: pd.DataFrame, flags: pd.DataFrame, criterion: str) -> pd.Series:
    """Return the criterion of each fit without an empty or duplicate class."""
    return table[criterion].drop(flags["G"][flags["kind"].isin(DISQUALIFYING_FLAGS)].unique()).dropna()


def select_class_count(table: pd.DataFrame, flags: pd.DataFrame, criterion: str) -> int | None:
    """Return the G with the lowest criterion, among the converged fits without an empty or duplicate class."""
    candidates = _list_candidates(table, flags, criterion)
    # If every Bayesian fit fails its diagnostics, the chains were too short, which is no evidence against any one G.
    if "loo" not in table or table["converged"].any():
        candidates = candidates[table["converged"][candidates.index]]
    return int(candidates.idxmin()) if len(candidates) else None
