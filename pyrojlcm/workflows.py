"""Procedures that involve several fits: selection of G, cross-validation and comparison."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from pyrojlcm.api import Fit
from pyrojlcm.common.arguments import validate_choice
from pyrojlcm.common.warning_relay import emit_warning
from pyrojlcm.errors import ConvergenceWarning, DataError
from pyrojlcm.estimates.record import Record
from pyrojlcm.evaluation import selection
from pyrojlcm.evaluation.cross_validation import run_cross_validation
from pyrojlcm.evaluation.likelihood_ratio import BootstrapTest, run_bootstrap_test
from pyrojlcm.fitting import as_data, emit_flag_warnings


@dataclass(frozen=True, eq=False)
class Selection:
    """Fits with different numbers of classes, and their comparison.

    Attributes
    ----------
    table : DataFrame
        Index G. Columns ``loglik``, ``n_parameters``, ``aic``, ``bic``, ``sabic``, ``icl``, ``entropy``,
        ``smallest_class`` (its share), ``mean_diagonal`` (of the classification table), ``score_statistic``,
        ``score_pvalue``, ``starts``, ``reached`` (the starts that agreed on the optimum), ``converged`` and ``flags``.
        In Bayesian mode also ``loo`` and ``loo_se``, on the deviance scale of the other criteria, and
        ``loo_unreliable``, the number of subjects for whom its approximation fails.
    flags : DataFrame
        Each flag in full: ``G``, ``kind`` and ``message``.
    fits : dict
        Each ``Fit`` by its G. A G that could not be fitted is only in the tables.
    criterion : str
    """

    table: pd.DataFrame
    flags: pd.DataFrame
    fits: dict[int, Fit]
    criterion: str

    @property
    def best(self) -> Fit:
        """The fit with the lowest criterion, among the converged fits without an empty or duplicate class."""
        if (G := selection.select_class_count(self.table, self.flags, self.criterion)) is None:
            raise DataError(
                f"No fit with G in {self.table.index.tolist()} is both converged and free of empty or duplicate "
                "classes. Include a smaller G, or resolve the flags in the selection's flags table."
            )
        return self.fits[G]

    def plot(self, ax: Any = None) -> Any:
        """Draw the criteria against G, and return the matplotlib axes."""
        from pyrojlcm.reporting.plots import criteria  # matplotlib is slow to import

        return criteria(self.table, ax)

    def __repr__(self) -> str:
        G = selection.select_class_count(self.table, self.flags, self.criterion)
        conclusion = "No fit is both converged and free of empty or duplicate classes."
        if G is not None:
            conclusion = f"Best by {self.criterion.upper()}: G={G}" + " (NOT converged)" * (not self.fits[G].converged)
        notes = self.flags["message"][self.flags["kind"].isin(selection.CHOICE_MESSAGES)]
        return "\n".join([self.table.round(3).to_string(), conclusion, *notes])


def select(
    data: Any,
    G: int | Iterable[int] = range(1, 6),
    criterion: str = "bic",
    *,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Selection:
    """Fit each number of classes in ``G``, and compare them.

    Each G is fitted from random starts, and from a split of each class of the previous G. Every fit's flags go into
    the table, and those of the chosen fit are also emitted as warnings.

    Parameters
    ----------
    data : JointData, DataFrame or path
    criterion : {"bic", "aic", "sabic", "icl", "loo"}
        What ``best`` minimises. ``"loo"`` needs ``mode="bayes"``.
    n_jobs : int, optional
        Processes, or -1 for one per core. By default one, or what an enclosing ``joblib.parallel_config`` says, such
        as a Dask cluster. The results do not depend on it.
    **options
        Those of ``fit``.
    """
    if validate_choice("criterion", criterion, selection.CRITERIA) == "loo" and options.get("mode") != "bayes":
        raise DataError("criterion='loo' needs mode='bayes'.")
    attempts = selection.fit_class_counts(as_data(data), G, options, n_jobs, progress)
    fits = {class_count: Fit(attempt) for class_count, attempt in attempts.items() if isinstance(attempt, Record)}
    table, flags = selection.compare_fits(attempts, criterion)
    if (best_G := selection.select_class_count(table, flags, criterion)) is not None:
        emit_flag_warnings(fits[best_G].record)
    for message in flags["message"][flags["kind"] == selection.SKIPPED_FIT_FLAG["kind"]]:
        emit_warning(message, ConvergenceWarning)
    for class_count, attempt in attempts.items():
        if isinstance(attempt, DataError):
            emit_warning(
                f"G={class_count} was not fitted, and is left out of the choice. {attempt}", ConvergenceWarning
            )
    return Selection(table, flags, fits, criterion)


def cross_validate(
    data: Any,
    G: int,
    landmark: ArrayLike,
    horizon: ArrayLike,
    *,
    folds: int = 5,
    replicates: int = 200,
    level: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    allow_implausible: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Return ``Fit.evaluate``'s table, with each subject predicted by a model fitted without that subject.

    Levels, knots, centres and parameters are all learnt inside the training folds. The predictions of all folds are
    scored together.

    Parameters
    ----------
    data : JointData, DataFrame or path
    landmark, horizon, replicates, level, allow_implausible
        As in ``Fit.evaluate``.
    folds, seed : int
        Subjects are assigned at random, stratified by cause. One seed gives every model the same folds.
    n_jobs : int, optional
        Processes, or -1 for one per core. By default one, or what an enclosing ``joblib.parallel_config`` says, such
        as a Dask cluster. The results do not depend on it.
    **options
        Those of ``fit``.
    """
    return run_cross_validation(
        as_data(data),
        G,
        landmark,
        horizon,
        folds=folds,
        replicates=replicates,
        level=level,
        seed=seed,
        n_jobs=n_jobs,
        progress=progress,
        allow_implausible=allow_implausible,
        options=options,
    )


def bootstrap_lrt(
    fit: Fit,
    replicates: int = 99,
    *,
    starts: int | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> BootstrapTest:
    """Test a fit's G classes against G - 1, by refitting both models to cohorts drawn from the smaller.

    A Bayesian fit is tested at its posterior mode.

    Parameters
    ----------
    replicates : int
        The p-value is at least 1 / (replicates + 1).
    starts : int, optional
        For each refit; by default, as many as the first round of ``fit``. Too few make the p-value too small.
    n_jobs : int, optional
        Processes, or -1 for one per core. By default one, or what an enclosing ``joblib.parallel_config`` says, such
        as a Dask cluster. The results do not depend on it.

    Returns
    -------
    BootstrapTest
        With ``statistic``, ``pvalue``, ``null_statistics`` and ``failed``.
    """
    return run_bootstrap_test(_require_fit(fit, "bootstrap_lrt").record, replicates, starts, seed, n_jobs, progress)


def crosstab(first: Fit, second: Fit) -> pd.DataFrame:
    """Count the subjects of both fits by their class in each: rows for the first, columns for the second.

    Where classes switch, the count is of visits.
    """
    tables = []
    for name, fit in (("first", first), ("second", second)):
        classes = _require_fit(fit, "crosstab").classes.astype(pd.CategoricalDtype(range(1, fit.G + 1)))
        tables.append(classes.rename_axis(["subject", "time"][: classes.index.nlevels]).reset_index(name=name))
    if not tables[0]["subject"].isin(tables[1]["subject"]).any():
        raise DataError("The two fits have no subject in common.")
    paired = tables[0].merge(tables[1])
    counts = pd.crosstab(paired["first"], paired["second"], dropna=False)
    rows, columns = (pd.RangeIndex(1, fit.G + 1, name=name) for name, fit in (("first", first), ("second", second)))
    return pd.DataFrame(counts.to_numpy(), rows, columns)


def _require_fit(fit: Any, purpose: str) -> Fit:
    if not isinstance(fit, Fit):
        raise DataError(f"{purpose} takes a Fit, not {type(fit).__name__}. Call fit first.")
    return fit
