"""The parametric bootstrap test of G classes against G - 1 (McLachlan, 1987)."""

import copy
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrojlcm.common.arguments import validate_integer, validate_seed
from pyrojlcm.common.warning_relay import emit_warning
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.errors import ConvergenceWarning, DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.evaluation.accuracy import MAX_REPLICATES
from pyrojlcm.evaluation.parallel import run_jobs
from pyrojlcm.fitting import emit_flag_warnings, fit_record
from pyrojlcm.inference.search import get_default_start_count
from pyrojlcm.membership.gates import ModuleGate
from pyrojlcm.models.option_declarations import MAX_STARTS


@dataclass(frozen=True)
class BootstrapTest:
    """A likelihood-ratio test, against its simulated distribution.

    Attributes
    ----------
    statistic
        Twice the difference in log-likelihood between G and G - 1 classes.
    null_statistics : (replicate,)
        The statistic in cohorts simulated from the model with G - 1 classes.
    failed
        The number of further cohorts that could not be fitted, and are excluded.
    """

    G: int
    statistic: float
    null_statistics: np.ndarray
    failed: int

    @property
    def pvalue(self) -> float:
        return float((1 + (self.null_statistics >= self.statistic).sum()) / (1 + len(self.null_statistics)))

    def __repr__(self) -> str:
        return (
            f"BootstrapTest(G={self.G} against {self.G - 1}, statistic={self.statistic:.4g}, pvalue={self.pvalue:.3g}, "
            f"replicates={len(self.null_statistics)}, failed={self.failed})"
        )


def run_bootstrap_test(
    record: Record, replicates: int, starts: int | None, seed: int, n_jobs: int | None, progress: bool | None
) -> BootstrapTest:
    """Implement ``pyrojlcm.bootstrap_lrt``."""
    model, data = record.model, record.require_data("bootstrap_lrt")
    if model.G == 1:
        raise DataError("bootstrap_lrt tests a fit against one class fewer, so it needs G of at least 2, got G=1.")
    if isinstance(model.options.gate, ModuleGate) or any(key[2:3] == (model.G,) for key in model.options.fixed):
        cause = "your own gate" if isinstance(model.options.gate, ModuleGate) else f"fixed= on class {model.G}"
        raise DataError(f"bootstrap_lrt refits this model with one class fewer, which {cause} does not allow.")
    seeds = np.random.default_rng(validate_seed(seed)).integers(
        2**62, size=validate_integer("replicates", replicates, 1, MAX_REPLICATES)
    )
    starts = get_default_start_count(model.G) if starts is None else validate_integer("starts", starts, 1, MAX_STARTS)
    options = {option.name: getattr(model.options, option.name) for option in fields(model.options)}
    options |= {"mode": "mle" if model.options.mode == "mle" else "map", "progress": False}
    null_record = fit_record(data, model.G - 1, seed=seed, **options)
    if record.draws is not None:
        record = fit_record(data, model.G, init=record, seed=seed, **options)
    for compared_record in null_record, record:
        emit_flag_warnings(_prefix_flags(compared_record))
    job = partial(_simulate_statistic, null_record, options | {"starts": starts})
    statistics = np.array(run_jobs(job, seeds.tolist(), n_jobs, "Replicates", progress))
    is_failed = np.isnan(statistics)
    if is_failed.all():
        raise DataError(f"None of the {replicates} simulated cohorts could be fitted with G={model.G}.")
    if is_failed.any():
        emit_warning(
            f"{is_failed.sum()} of {replicates} simulated cohorts could not be fitted with G={model.G} and are "
            f"excluded, which may bias the p-value. Increase starts (starts={starts}), or simplify the model.",
            ConvergenceWarning,
        )
    return BootstrapTest(model.G, _compute_statistic(record, null_record), statistics[~is_failed], int(is_failed.sum()))


def _prefix_flags(record: Record) -> Record:
    """Return the record with its G in each flag's message, since the test compares two fits."""
    prefix = f"In bootstrap_lrt's fit with G={record.model.G}: "
    flags = [flag | {"message": prefix + flag["message"]} for flag in record.flags]
    estimation = record.facts["estimation"] | {"flags": []}
    return replace(record, facts=record.facts | {"flags": flags, "estimation": estimation})


def _compute_statistic(alternative_record: Record, null_record: Record) -> float:
    return 2 * (alternative_record.facts["loglik"] - null_record.facts["loglik"])


def _simulate_statistic(null_record: Record, options: dict[str, Any], seed: int) -> float:
    data, G = copy.copy(null_record.require_data("bootstrap_lrt")), null_record.model.G
    try:
        data.cohort = draw_cohort(null_record, torch.Generator().manual_seed(seed))
        null_refit = fit_record(data, G, init=null_record, seed=seed, **options)
        return _compute_statistic(fit_record(data, G + 1, init=null_refit, seed=seed, **options), null_refit)
    except DataError:
        return np.nan


@torch.no_grad()
def draw_cohort(record: Record, generator: torch.Generator) -> Cohort:
    """Simulate all that the likelihood covers: a profile's covariates, then the outcomes conditional on them."""
    likelihood, profile, encoder = record.fitted, record.model.profile, record.model.encoder
    if profile is not None:
        observed_cohort, rows = likelihood.cohort, record.require_data("bootstrap_lrt").all_rows
        simulated_cohort = profile.with_observed(
            observed_cohort, likelihood.replicate(record.estimate, generator)[profile.name][0]
        )
        columns = {
            name: pd.Series(values.numpy(), observed_cohort.ids)
            for name, values in zip(
                encoder.terms.profile_continuous, simulated_cohort.profile_continuous.T, strict=True
            )
        }
        for k, (name, _) in enumerate(encoder.terms.profile_levels):
            levels_by_code = (
                observed_cohort.baseline[name]
                .astype(object)
                .groupby(observed_cohort.profile_discrete[:, k].numpy())
                .first()
            )
            columns[name] = pd.Series(simulated_cohort.profile_discrete[:, k].numpy(), observed_cohort.ids).map(
                levels_by_code
            )
        # Encoded again, since the hazard and the markers may have these covariates among their terms.
        rows = rows[rows[encoder.subject].isin(observed_cohort.ids)]
        rows = rows.assign(**{name: column.loc[rows[encoder.subject]].to_numpy() for name, column in columns.items()})
        likelihood = record.bind(encoder.encode(rows, outcome=True))
    return likelihood.simulate(record.estimate, generator)
