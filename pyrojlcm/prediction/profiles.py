"""Covariate distributions by class, and each class's survival averaged over covariates."""

from dataclasses import replace

import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyrojlcm.common.arguments import validate_choice
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.formatting import build_long_table
from pyrojlcm.estimates.parameters import build_estimate_table, list_reported_indices
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.uncertainty import (
    Quantity,
    estimate_quantity,
    estimate_with_interval,
    sample_interval_points,
    split_subject_indices,
)
from pyrojlcm.prediction.class_curves import build_survival_grid
from pyrojlcm.prediction.landmarks import (
    censor_at_landmark,
    compute_risks,
    get_follow_up_range,
    require_causes,
)
from pyrojlcm.prediction.subsampling import draw_subsample
from pyrojlcm.prediction.time_scale import (
    warn_if_extrapolated,
)
from pyrojlcm.submodel.params import ModelParams

STATISTIC_NAMES = {"P": "proportion", "cor": "correlation"}
INTERVAL_COLUMNS = ["estimate", "lower", "upper"]
DEFAULT_TIME_COUNT = 25  # in the default grid


def class_profiles(record: Record, *, level: float = 0.95) -> pd.DataFrame:
    """Describe each class's profile covariates, in the user's units.

    Returns
    -------
    DataFrame
        Columns ``class``, ``covariate``, ``statistic``, ``estimate``, ``lower``, ``upper``. The statistic is ``mean``,
        ``sd``, ``correlation`` (of a pair, as ``"age, size"``) or ``proportion`` (of a level, as ``"sex=male"``). The
        classes share ``rho``, ``gamma`` and ``loading``, whose class is missing.
    """
    if record.model.profile is None:
        raise DataError("class_profiles needs a profile. Pass one to JointData, such as profile='~ age + sex'.")
    estimates = build_estimate_table(record, level)
    profile_estimates = estimates[
        [record.model.labels[index].submodel is record.model.profile for index in list_reported_indices(record)]
    ]
    binary_names = ", ".join(name for name, levels in record.model.encoder.terms.profile_levels if len(levels) == 2)
    split_terms = [term.partition("(") for term in profile_estimates["term"]]
    table = profile_estimates.assign(
        covariate=[argument[:-1] or binary_names for _, _, argument in split_terms],
        statistic=[STATISTIC_NAMES.get(name, name) for name, _, _ in split_terms],
    )[["class", "covariate", "statistic", *INTERVAL_COLUMNS]]
    is_common = table["class"].isna() & table["statistic"].isin(["sd", "correlation"])
    copies = [table[is_common].fillna({"class": g + 1}) for g in range(record.model.G)]
    table = pd.concat([table[~is_common], *copies])
    # Each reference level precedes the covariate's other levels.
    table = pd.concat([*_build_reference_level_rows(record, table, level), table]).sort_index(kind="stable")
    return table.sort_values("class", kind="stable", ignore_index=True)


def _build_reference_level_rows(record: Record, table: pd.DataFrame, level: float) -> list[pd.DataFrame]:
    """Return the rows of reference levels, which are not parameters, with the index of the second level's rows."""
    profile, rows = record.model.profile, []
    assert profile is not None
    for name, levels in record.model.encoder.terms.profile_levels:
        if len(levels) > 2:

            def compute_reference_proportion(params: ModelParams, block: str = f"logits({name})") -> Tensor:
                return 1 - profile.to_natural(params[profile.name])[block].sum(-1)

            limits = estimate_with_interval(
                record, compute_reference_proportion, len(record.point), record.sample_points(4000), level
            ).numpy()
            second_level_rows = table[
                (table["covariate"] == f"{name}={levels[1]}") & (table["statistic"] == "proportion")
            ]
            rows.append(
                second_level_rows.assign(
                    covariate=f"{name}={levels[0]}", **dict(zip(INTERVAL_COLUMNS, limits, strict=True))
                )
            )
    return rows


def adjusted_survival(
    record: Record,
    times: ArrayLike | None = None,
    over: str = "class",
    given_time: float | None = None,
    *,
    level: float = 0.95,
    draws: int = 200,
    seed: int = 0,
    allow_implausible: bool = False,
) -> pd.DataFrame:
    """Return each class's survival, free of every cause, averaged over the fitted subjects' covariates.

    Parameters
    ----------
    times : float or list, optional
        By default, an even grid from ``given_time`` to the end of the fitted follow-up.
    over : {"class", "cohort"}
        ``"class"`` weights subjects by their probability of the class: the survival of its own members. ``"cohort"``
        gives every class the same subjects, which removes the differences in covariates, and extrapolates where a
        class has no members like them.
    given_time : float, optional
        The curves are for those event-free then; by default the earliest entry, which is 0 without delayed entry.
    level, draws, seed, allow_implausible
        As in ``predict_risk``.

    Returns
    -------
    DataFrame
        Columns ``class``, ``time``, ``survival``, ``lower``, ``upper``.
    """
    causes, cohort = require_causes(record, "adjusted_survival"), record.require_data("adjusted_survival").cohort
    weight_by_posterior = validate_choice("over", over, ("class", "cohort")) == "class"
    points = sample_interval_points(record, draws, seed)
    start, grid = build_survival_grid(record, times, given_time, DEFAULT_TIME_COUNT, len(points), allow_implausible)
    warn_if_extrapolated("follow-up", grid[-1].item(), get_follow_up_range(record)[1])
    elements_per_subject = len(grid) * len(causes)

    def build_sums(indices: Tensor, expansion: Tensor | float = 1.0) -> tuple[Quantity, int]:
        compute_sums, element_count = _build_weighted_risk_sums(
            record, cohort.take(indices), start, grid, weight_by_posterior, expansion
        )
        return compute_sums, element_count * elements_per_subject

    index_chunks = split_subject_indices(len(cohort), record.model.G * elements_per_subject)
    survival = _compute_mean_survival(
        torch.stack([estimate_quantity(record, *build_sums(indices)) for indices in index_chunks]).sum(0)
    )
    importance = torch.ones(len(cohort), dtype=torch.float64)
    if weight_by_posterior:  # equal allocation to the classes, since a uniform subsample would miss a small one
        posterior = (
            estimate_quantity(
                record,
                record.fitted.compute_subject_posterior,
                record.fitted.elements_per_evaluation,
                record.point[None],
            )
            + 1e-300
        )
        importance = (posterior / posterior.sum(1, keepdim=True)).sum(0)
    compute_sums, element_count = build_sums(*draw_subsample(importance))
    subsample_estimate, lower, upper = estimate_with_interval(
        record, lambda params: _compute_mean_survival(compute_sums(params)), element_count, points, level
    )
    lower, upper = ((limit + survival - subsample_estimate).clamp(0, 1) for limit in (lower, upper))
    return build_long_table(
        {"class": range(1, record.model.G + 1), "time": grid}, survival=survival, lower=lower, upper=upper
    )


def _compute_mean_survival(sums: Tensor) -> Tensor:
    return (1 - sums[..., 1:] / sums[..., :1]).clamp(0, 1)


def _build_weighted_risk_sums(
    record: Record, cohort: Cohort, start: float, grid: Tensor, weight_by_posterior: bool, expansion: Tensor | float
) -> tuple[Quantity, int]:
    """Return a function for the total weight and the weighted risks, (batch, class, 1 + time), and its working size."""
    cohort_likelihood = record.bind(cohort)
    baseline = censor_at_landmark(cohort.truncate_at(start).drop_markers(), start)
    class_likelihoods = [
        record.bind(replace(baseline, known_class=torch.full_like(cohort.known_class, g + 1)))
        for g in range(record.model.G)
    ]

    def compute_sums(params: ModelParams) -> Tensor:
        risk = torch.stack(
            [compute_risks(likelihood, params, start, grid).sum(1) for likelihood in class_likelihoods], 1
        )
        weights = (
            cohort_likelihood.compute_subject_posterior(params) + 1e-300
            if weight_by_posterior
            else torch.ones_like(risk[:, :, 0])
        )
        weights = weights * expansion
        return torch.cat([weights.sum(2, keepdim=True), (risk @ weights[..., None])[..., 0]], 2)

    return compute_sums, cohort_likelihood.elements_per_evaluation
