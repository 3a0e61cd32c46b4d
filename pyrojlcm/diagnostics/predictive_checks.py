"""Posterior predictive checks: the observed data against replicates with the same visit times and censoring."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.common.arguments import get_tail_probabilities, validate_integer, validate_seed
from pyrojlcm.common.limits import MAX_DRAWS
from pyrojlcm.data.cohort import Events, MarkerRows
from pyrojlcm.estimates.record import Record
from pyrojlcm.events.product_limit import RiskSets
from pyrojlcm.prediction.classification import find_row_units
from pyrojlcm.submodel.tensor_ops import draw_classes

TIME_STEP_COUNT = 20  # of the grid on which survival curves are compared
MAX_BIN_COUNT = 8  # of visit times
MIN_BIN_SIZE = 5  # measurements, below which quantiles are undefined
QUANTILES = (0.1, 0.5, 0.9)
SUMMARY_COLUMNS = ["observed", "median", "lower", "upper"]

type Groups = Sequence[int | None]  # class indices from 0, or None for all subjects
type Statistics = dict[str, _SurvivalCurves | _MarkerQuantiles]


@dataclass(frozen=True, repr=False)
class PredictiveChecks:
    """Observed statistics beside the ``median``, ``lower`` and ``upper`` of their replicates.

    ``class`` is ``"overall"`` or 1..G. Classes are resampled for each draw, so a class's ``observed`` is a median.

    Attributes
    ----------
    survival : DataFrame
        Kaplan-Meier curves of any event, by ``class`` and ``time``.
    markers : DataFrame
        By ``marker``, ``class``, ``time`` (the median of a bin of visits) and ``quantile``.
    pvalues : DataFrame
        By ``check``, ``outcome`` and ``class``: the proportion of replicates whose curve is at least as far from the
        mean curve as the observed one. A small ``pvalue`` indicates misfit.
    """

    survival: pd.DataFrame
    markers: pd.DataFrame
    pvalues: pd.DataFrame

    def __repr__(self) -> str:
        return f"Posterior predictive p-values (small values show misfit)\n{self.pvalues.to_string(index=False)}"


class _SurvivalCurves:
    """The survival probability, then each cause's cumulative incidence: (group, time, 1 + cause)."""

    def __init__(self, events: Events, cause_count: int, unit_indices: np.ndarray) -> None:
        self._entry, self._cause_count, self._unit_indices = events.entry.numpy(), cause_count, unit_indices
        # With delayed entry the first risk sets are small, and a single event there would dominate the curve.
        self._start = float(np.quantile(self._entry, 0.05))
        time = events.time.numpy()
        self.times = np.linspace(self._start, np.quantile(time, 0.95), TIME_STEP_COUNT + 1)
        self._observed = RiskSets.from_observed(self._entry, time, events.cause.numpy(), self._start, cause_count)
        self._observed_time = time

    def compute_observed(self, classes: np.ndarray, groups: Groups) -> np.ndarray:
        return self._compute_curves(self._observed, self._observed_time, classes, groups)

    def compute_replicated(self, outcome: np.ndarray, classes: np.ndarray, groups: Groups) -> np.ndarray:
        # Replicated event times are continuous, so none is tied by rounding error.
        time, cause = outcome[:, 0], outcome[:, 1].astype(int)
        risk_sets = RiskSets(self._entry, time, cause, self._start, self._cause_count)
        return self._compute_curves(risk_sets, time, classes, groups)

    def _compute_curves(self, risk_sets: RiskSets, time: np.ndarray, classes: np.ndarray, groups: Groups) -> np.ndarray:
        curves = np.full((len(groups), len(self.times), 1 + self._cause_count), np.nan)
        classes, is_followed = classes.take(self._unit_indices), time > self._start
        for curve, group in zip(curves, groups, strict=True):
            is_member = is_followed if group is None else is_followed & (classes == group)
            if is_member.any():
                steps = risk_sets.estimate_incidence(is_member.astype(float))
                curve[:, 1:] = steps.incidence[:, np.searchsorted(steps.time, self.times, side="right") - 1].T
        curves[..., 0] = 1 - curves[..., 1:].sum(-1)
        return curves


class _MarkerQuantiles:
    """A marker's quantiles in time bins of about equal size: (group, time, quantile)."""

    def __init__(self, rows: MarkerRows, unit_indices: np.ndarray) -> None:
        time, values = rows.time.numpy(), rows.value.numpy()
        bin_count = int(np.clip(len(time) // 60, 1, MAX_BIN_COUNT))
        bin_indices = np.searchsorted(np.quantile(time, np.arange(1, bin_count) / bin_count), time)
        self._bin_rows = [np.flatnonzero(bin_indices == index) for index in np.unique(bin_indices)]
        self._bin_units = [unit_indices[bin_rows] for bin_rows in self._bin_rows]
        self.times = np.array([np.median(time[bin_rows]) for bin_rows in self._bin_rows])
        sorted_rows = [bin_rows[values[bin_rows].argsort()] for bin_rows in self._bin_rows]
        self._observed_bins = [(values[bin_rows], unit_indices[bin_rows]) for bin_rows in sorted_rows]

    def compute_observed(self, classes: np.ndarray, groups: Groups) -> np.ndarray:
        bins = [_split_groups(values, classes.take(units), groups) for values, units in self._observed_bins]
        return _interpolate_quantiles(bins)

    def compute_replicated(self, values: np.ndarray, classes: np.ndarray, groups: Groups) -> np.ndarray:
        bins = [
            _split_groups(values.take(bin_rows), classes.take(units), groups)
            for bin_rows, units in zip(self._bin_rows, self._bin_units, strict=True)
        ]
        for sample in chain.from_iterable(bins):
            sample.sort()  # several times faster than np.quantile, at any size
        return _interpolate_quantiles(bins)


def _split_groups(values: np.ndarray, classes: np.ndarray, groups: Groups) -> list[np.ndarray]:
    return [values if group is None else values.compress(classes == group) for group in groups]


def _interpolate_quantiles(bins: list[list[np.ndarray]]) -> np.ndarray:
    """Return (group, bin, quantile) from a sorted sample for each bin and group; NaN for a small sample."""
    sizes = np.array([[len(sample) for sample in samples] for samples in bins])
    fractions, ranks = np.modf(np.multiply.outer(sizes - 1, QUANTILES))
    neighbor_ranks = np.add.outer(ranks.astype(int), [0, 1])
    neighbors = np.full(neighbor_ranks.shape, np.nan)
    for bin_index, group_index in np.argwhere(sizes >= MIN_BIN_SIZE).tolist():
        neighbors[bin_index, group_index] = bins[bin_index][group_index][neighbor_ranks[bin_index, group_index]]
    return (neighbors[..., 0] + fractions * (neighbors[..., 1] - neighbors[..., 0])).swapaxes(0, 1)


def ppc(record: Record, draws: int = 200, seed: int = 0, level: float = 0.95) -> PredictiveChecks:
    """Check the model against the data: Kaplan-Meier curves and marker quantiles over time, overall and by class.

    Markers are replicated at the observed visits, given each subject's follow-up, since dropout is informative. Events
    are replicated given entry, and censored like the cohort. Outside Bayesian mode, the parameters are drawn from the
    Laplace approximation.

    Parameters
    ----------
    draws : int
        The maximum number of replicated cohorts.

    Returns
    -------
    PredictiveChecks
        With the tables ``survival``, ``markers`` and ``pvalues``.
    """
    tails, model = get_tail_probabilities(level), record.model
    record.require_data("ppc")
    draws, seed = validate_integer("draws", draws, 2, MAX_DRAWS), validate_seed(seed)
    statistics, causes = _build_statistics(record.fitted), model.encoder.terms.causes
    class_indices = range(model.G if model.G > 1 else 0)
    results = _compute_statistics(record, statistics, class_indices, draws, seed)
    group_labels = ["overall", *(index + 1 for index in class_indices)]

    def build_table(name: str, result: np.ndarray, **last_axis: tuple) -> pd.DataFrame:
        index = pd.MultiIndex.from_product(
            [group_labels, statistics[name].times, *last_axis.values()], names=["class", "time", *last_axis]
        )
        return _summarize_replicates(result, tails).set_axis(index).dropna().reset_index()

    marker_columns = ["marker", "class", "time", "quantile", *SUMMARY_COLUMNS]
    marker_tables = [
        build_table(marker.name, results[marker.name], quantile=QUANTILES).assign(marker=marker.name)[marker_columns]
        for marker in model.markers
    ]
    checks = {("marker", marker.name): results[marker.name] for marker in model.markers}
    survival_table = pd.DataFrame(columns=["class", "time", *SUMMARY_COLUMNS])
    if "survival" in results:
        checks["survival", "any event"] = results["survival"][..., :1]
        survival_table = build_table("survival", checks["survival", "any event"])
        if len(causes) > 1:
            checks |= {("incidence", cause): results["survival"][..., [k]] for k, cause in enumerate(causes, 1)}
    pvalues = [
        (*key, label, _compute_pvalue(result[:, :, group_index]))
        for key, result in checks.items()
        for group_index, label in enumerate(group_labels)
    ]
    return PredictiveChecks(
        survival_table,
        pd.concat(marker_tables, ignore_index=True) if marker_tables else pd.DataFrame(columns=marker_columns),
        pd.DataFrame(pvalues, columns=["check", "outcome", "class", "pvalue"]),
    )


def _build_statistics(likelihood: Likelihood) -> Statistics:
    """Return each outcome's test statistic. Under switching, follow-up is grouped by the class at the first visit."""
    cohort, model = likelihood.cohort, likelihood.model
    statistics: Statistics = {
        marker.name: _MarkerQuantiles(rows, find_row_units(likelihood, marker.index).numpy())
        for marker, rows in zip(model.markers, cohort.markers, strict=True)
    }
    if cohort.events is not None:
        subject = likelihood.get_units()[0].numpy()
        first_units = np.searchsorted(subject, np.arange(len(cohort))).clip(max=len(subject) - 1)
        statistics["survival"] = _SurvivalCurves(cohort.events, len(model.encoder.terms.causes), first_units)
    return statistics


@torch.no_grad()
def _compute_statistics(
    record: Record, statistics: Statistics, class_indices: Sequence[int], draw_count: int, seed: int
) -> dict[str, np.ndarray]:
    """Return each outcome's statistic as (2, draw, group, time, component): observed, then replicated."""
    likelihood, generator = record.fitted, torch.Generator().manual_seed(seed)
    element_count = max(likelihood.elements_per_evaluation, record.model.G * len(likelihood.cohort.visits.time))
    # The observed statistic of all subjects does not depend on the drawn classes.
    any_classes = np.zeros(len(likelihood.get_units()[0]), dtype=int)
    overall = {name: statistic.compute_observed(any_classes, [None]) for name, statistic in statistics.items()}
    results: dict[str, list] = {name: [] for name in statistics}
    for params in record.iterate_param_batches(record.sample_points(draw_count, seed), element_count):
        posterior_classes = draw_classes(likelihood.compute_class_posterior(params), generator).numpy()
        replicates = {name: draws.numpy() for name, draws in likelihood.replicate(params, generator).items()}
        for name, statistic in statistics.items():
            replicated_classes = replicates["class" if name == "survival" else "marker_class"]
            for draw, classes in enumerate(posterior_classes):
                observed = np.concatenate([overall[name], statistic.compute_observed(classes, class_indices)])
                groups = [None, *class_indices]
                replicated = statistic.compute_replicated(replicates[name][draw], replicated_classes[draw], groups)
                results[name].append((observed, replicated))
    return {name: np.stack(pairs, 1) for name, pairs in results.items()}


def _mask_sparse_cells(result: np.ndarray) -> Tensor:
    """Flatten to (2, draw, cell), with NaN in the cells that are undefined in most draws."""
    cells = torch.from_numpy(result).flatten(2)
    return cells.masked_fill(cells.isfinite().all(0).double().mean(0) < 0.5, torch.nan)


def _summarize_replicates(result: np.ndarray, tails: tuple[float, float]) -> pd.DataFrame:
    observed, replicated = _mask_sparse_cells(result)
    quantiles = replicated.nanquantile(replicated.new_tensor([0.5, *tails]), 0)
    return pd.DataFrame(torch.vstack([observed.nanquantile(0.5, 0), quantiles]).T.numpy(), columns=SUMMARY_COLUMNS)


def _compute_pvalue(result: np.ndarray) -> float:
    """Compare, for each draw, the sums of squared standardised deviations from the mean of the replicates."""
    cells = _mask_sparse_cells(result)
    squared_deviations = (cells - cells[1].nanmean(0)).square()
    variance = squared_deviations[1].nanmean(0)
    # The variance is regularised: at early times, when few replicates have an event, one event would dominate the sum.
    standardized = squared_deviations / (variance + 0.05 * variance.nanmean())
    observed, replicated = standardized.masked_fill(standardized.isnan().any(0), 0.0).sum(2)
    return (replicated >= observed).double().mean().item()
