"""Relate a fit's classes to subject-level variables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrojlcm.common.messages import format_values
from pyrojlcm.errors import DataError
from pyrojlcm.estimates.formatting import build_long_table
from pyrojlcm.estimates.parameters import compute_critical_value, exponentiate_log_ratios
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.uncertainty import estimate_quantity
from pyrojlcm.estimates.wald import compute_chi_square_test
from pyrojlcm.evaluation.modeled_variables import compute_weighted_means, is_conditioned_on, is_modeled
from pyrojlcm.evaluation.proportions import compute_proportion_limits, project_onto_simplex
from pyrojlcm.evaluation.subject_variables import SubjectVariables, encode_levels
from pyrojlcm.evaluation.three_step import (
    compute_corrected_means,
    compute_misclassification_matrix,
    fit_class_regression,
    smooth_posterior,
)


def describe_classes(
    record: Record,
    columns: str | Sequence[str] | None = None,
    subjects: Any = None,
    *,
    missing_values: Mapping[str, Any] | None = None,
    allow_extreme: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Summarise variables within each class, weighting the subjects by their class probabilities.

    Parameters
    ----------
    columns : str or list of str, optional
        Columns with one value per subject; by default, all such numbers and categories.
    subjects : DataFrame or path, optional
        Further columns, with one row per subject.
    missing_values, allow_extreme : optional
        As in ``JointData``, in addition to the fitted ones.

    Returns
    -------
    DataFrame
        Columns ``variable``, ``level`` (of a category, else missing), ``class``, ``subjects`` (the expected number with
        a value), ``mean`` (a level's share) and ``sd``.
    """
    variables = SubjectVariables(record.require_data("describe_classes"), subjects, missing_values, allow_extreme)
    names = dict.fromkeys([columns] if isinstance(columns, str) else () if columns is None else columns)
    posterior, tables = _estimate_subject_posterior(record), []
    for column in [variables.read_column(name) for name in names] or variables.read_usable_columns():
        is_observed = column.notna().to_numpy()
        (values, levels), weights = encode_levels(column[is_observed]), posterior[is_observed]
        class_sizes = weights.sum(0)
        weights = weights / np.where(class_sizes > 0, class_sizes, np.nan)
        mean, shift = values.T @ weights, values.mean(0)
        variance = ((values - shift) ** 2).T @ weights - (mean - shift[:, None]) ** 2
        axes = {"variable": [column.name], "level": levels, "class": range(1, record.model.G + 1)}
        tables.append(build_long_table(axes, subjects=class_sizes, mean=mean, sd=np.sqrt(variance.clip(min=0))))
    return pd.concat(tables, ignore_index=True)


def class_predictors(
    record: Record,
    formula: str,
    subjects: Any = None,
    *,
    level: float = 0.95,
    missing_values: Mapping[str, Any] | None = None,
    allow_extreme: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Regress the class on external predictors, corrected for misclassification (the three-step method).

    With a predictor that the model describes, such as its event, the regression uses the class probabilities instead.

    Parameters
    ----------
    formula : str
        Such as ``"~ age + sex"``, on columns with one value per subject.
    subjects : DataFrame or path, optional
        Further columns, with one row per subject.
    missing_values, allow_extreme : optional
        As in ``JointData``, in addition to the fitted ones.

    Returns
    -------
    DataFrame
        Columns ``class``, ``term``, ``estimate`` (log-odds against class 1), ``se``, ``lower``, ``upper``, ``pvalue``
        and ``odds_ratio``.
    """
    variables = SubjectVariables(record.require_data("class_predictors"), subjects, missing_values, allow_extreme)
    _require_several_classes(record)
    terms = variables.parse_formula(formula)
    design = variables.build_design(terms)
    columns = variables.read_term_columns(terms)
    if any(is_modeled(record, column) for column in columns):
        # P(class | data) / P(class | predictors in the data) is proportional to the likelihood of the other data.
        conditioned_names = {column.name for column in columns if is_conditioned_on(record, column)}
        conditioning = variables.build_design([term for term in terms if conditioned_names.issuperset(term.columns)])
        posterior = _estimate_subject_posterior(record)[design.index]
        evidence = posterior / smooth_posterior(posterior, conditioning.loc[design.index].to_numpy())
    else:
        assigned, misclassification = _assign_classes(record)
        evidence = (assigned @ misclassification.T)[design.index]
    estimate, se = fit_class_regression(evidence, design.to_numpy())
    axes = {"class": range(2, record.model.G + 1), "term": ["Intercept", *design.columns]}
    pvalue = torch.special.erfc(torch.from_numpy(np.abs(estimate / se)) / 2**0.5)
    return build_long_table(
        axes, **_build_wald_columns(estimate, se, level), pvalue=pvalue, odds_ratio=exponentiate_log_ratios(estimate)
    )


def class_outcome(
    record: Record,
    outcome: str,
    subjects: Any = None,
    *,
    adjust: str = "~ 1",
    level: float = 0.95,
    missing_values: Mapping[str, Any] | None = None,
    allow_extreme: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Return a distal outcome's mean in each class, corrected for misclassification (the three-step BCH method).

    A variable that the model describes, such as its event, is weighted by the class probabilities instead. Proportions
    and their limits lie in [0, 1].

    Parameters
    ----------
    outcome : str
        A column of numbers or categories, with one value per subject. Subjects without a value are skipped.
    subjects : DataFrame or path, optional
        Further columns, with one row per subject.
    missing_values, allow_extreme : optional
        As in ``JointData``, in addition to the fitted ones.
    adjust : str
        A formula of covariates to adjust for, linearly. The means are then at their average.

    Returns
    -------
    DataFrame
        Columns ``class``, ``level`` (of a category, else missing), ``estimate`` (the mean, or a level's share), ``se``,
        ``lower``, ``upper``, and ``pvalue``, of the one Wald test that all classes are equal.
    """
    variables = SubjectVariables(record.require_data("class_outcome"), subjects, missing_values, allow_extreme)
    _require_several_classes(record)
    terms, column = variables.parse_formula(adjust), variables.read_column(outcome)
    design = variables.build_design(terms)
    design = design[column[design.index].notna()]
    indices, covariates = design.index.to_numpy(), design.to_numpy(np.float64)
    if column[indices].nunique() < 2 or not np.ptp(covariates, axis=0).all():
        raise DataError(f"{outcome!r}, and each term of adjust, must vary among the subjects who have that outcome.")
    values, levels = encode_levels(column[indices])
    if _uses_posterior_weights(record, [column, *variables.read_term_columns(terms)]):
        weights = _estimate_subject_posterior(record)
        means, covariance = compute_weighted_means(record, weights, indices, values, covariates)
    else:
        assigned, misclassification = _assign_classes(record)
        weights = assigned @ np.linalg.inv(misclassification)
        means, covariance = compute_corrected_means(weights[indices], values, covariates)
    contrasts = np.kron(np.diff(np.eye(len(means)), axis=0), np.eye(len(levels)))
    differences, variance = contrasts @ means.ravel(), contrasts @ covariance @ contrasts.T
    test = compute_chi_square_test(torch.from_numpy(differences), torch.from_numpy(variance))
    se = np.sqrt(covariance.diagonal()).reshape(means.shape)
    summary = _summarize_means(means, se, values, weights[indices], level)
    return build_long_table({"class": range(1, len(means) + 1), "level": levels}, **summary, pvalue=test.pvalue)


def _uses_posterior_weights(record: Record, columns: list[pd.Series]) -> bool:
    """Return whether a column is modelled. Raise if another is outside the model: neither estimator holds then."""
    modeled_names = [column.name for column in columns if is_modeled(record, column)]
    if modeled_names and (
        external_names := [column.name for column in columns if not is_conditioned_on(record, column)]
    ):
        raise DataError(
            f"class_outcome cannot combine {format_values(modeled_names)}, which the model describes, with "
            f"{format_values(external_names)}, which is outside the model: the class probabilities use only the first. "
            "Remove the term from adjust, or pass both to class_predictors."
        )
    return bool(modeled_names)


def _summarize_means(
    means: np.ndarray, se: np.ndarray, values: np.ndarray, weights: np.ndarray, level: float
) -> dict[str, np.ndarray]:
    """Return estimates within the outcome's range. An outcome with two values gets the limits of a proportion."""
    minimum, maximum = values.min(), values.max()
    if not np.isin(values, (minimum, maximum)).all():
        return _build_wald_columns(means.clip(minimum, maximum), se, level)
    value_range, z = maximum - minimum, compute_critical_value(level)
    proportions = project_onto_simplex(means) if means.shape[1] > 1 else ((means - minimum) / value_range).clip(0, 1)
    lower, upper = compute_proportion_limits(proportions, se / value_range, weights, z)
    return {
        "estimate": minimum + value_range * proportions,
        "se": se,
        "lower": minimum + value_range * lower,
        "upper": minimum + value_range * upper,
    }


def _require_several_classes(record: Record) -> None:
    if record.model.G == 1:
        raise DataError("With G=1 there is nothing to compare. Fit a model with G of at least 2.")


def _build_wald_columns(estimate: np.ndarray, se: np.ndarray, level: float) -> dict[str, np.ndarray]:
    z = compute_critical_value(level)
    return {"estimate": estimate, "se": se, "lower": estimate - z * se, "upper": estimate + z * se}


def _estimate_subject_posterior(record: Record) -> np.ndarray:
    """Return the class probabilities (subject, class); under switching, of each subject's last class."""
    return estimate_quantity(
        record, record.fitted.compute_subject_posterior, record.fitted.elements_per_evaluation
    ).T.numpy()


def _assign_classes(record: Record) -> tuple[np.ndarray, np.ndarray]:
    """Return each subject's assigned class as indicators (subject, class), and the misclassification matrix."""
    model = record.model
    posterior = evidence = _estimate_subject_posterior(record)
    if not model.options.switching:
        # The correction needs an assignment that depends on other variables only through the class, so not on the gate.
        inputs = model.membership.prepare(record.fitted.cohort.membership)
        gate_probabilities = estimate_quantity(
            record,
            lambda params: model.membership.compute_class_log_probs(params["membership"], inputs).exp(),
            len(posterior),
        )
        evidence = posterior / gate_probabilities.T.numpy().clip(min=1e-300) * posterior.mean(0)
    assigned = np.eye(model.G)[evidence.argmax(1)]
    return assigned, compute_misclassification_matrix(posterior, assigned)
