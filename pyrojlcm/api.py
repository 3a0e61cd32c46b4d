"""``fit``, and ``Fit``: a thin facade over the fitted record."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate

import pandas as pd

from pyrojlcm import fitting
from pyrojlcm.common.option_types import document_options
from pyrojlcm.diagnostics.arviz_export import to_arviz
from pyrojlcm.diagnostics.bayes_criteria import dic, loo, waic
from pyrojlcm.diagnostics.predictive_checks import ppc
from pyrojlcm.diagnostics.residuals import random_effects, residuals
from pyrojlcm.diagnostics.score_test import score_test
from pyrojlcm.errors import DataError
from pyrojlcm.estimates import criteria, parameters, summary
from pyrojlcm.estimates.record import Record
from pyrojlcm.estimates.renumbering import reorder
from pyrojlcm.estimates.wald import wald_test
from pyrojlcm.evaluation.accuracy import calibration, evaluate
from pyrojlcm.evaluation.class_variables import class_outcome, class_predictors, describe_classes
from pyrojlcm.membership.gates import Gate
from pyrojlcm.models.joint import JointModel
from pyrojlcm.models.option_declarations import FIT_OPTIONS
from pyrojlcm.models.prior_summary import Priors, summarize_priors
from pyrojlcm.prediction import classification, gate_curves
from pyrojlcm.prediction.class_curves import class_survival, class_trajectories
from pyrojlcm.prediction.membership_intervals import class_intervals, share_intervals
from pyrojlcm.prediction.paths import class_paths, class_prevalence, switch_probabilities
from pyrojlcm.prediction.profiles import adjusted_survival, class_profiles
from pyrojlcm.prediction.subjects import predict_marker, predict_risk
from pyrojlcm.serialization.storing import save

if TYPE_CHECKING:
    from pyrojlcm.reporting.plots import Plots


def _wrap_as_method[**Arguments, Result](
    function: Callable[Concatenate[Record, Arguments], Result],
) -> Callable[Concatenate[Fit, Arguments], Result]:
    """Return a method that calls ``function`` on the record, and has its signature and docstring."""

    @wraps(function)
    def call_with_record(self: Fit, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(self.record, *args, **kwargs)

    return call_with_record


def _build_criterion_property(name: str, doc: str) -> property:
    return property(lambda self: criteria.compute_criteria(self.record)[name], doc=doc)


class Fit:
    """A fitted model. Results are in the user's units, ids and column names, with classes numbered 1..G."""

    def __init__(self, record: Record) -> None:
        self.record = record

    def __repr__(self) -> str:
        state = "converged" if self.converged else "NOT converged"
        return f"<Fit: G={self.G}, mode={self.mode!r}, loglik={self.loglik:.3f}, {state}; see .summary()>"

    @property
    def G(self) -> int:
        """The number of classes."""
        return self.record.model.G

    @property
    def mode(self) -> str:
        """``"map"``, ``"mle"`` or ``"bayes"``."""
        return self.record.model.options.mode

    @property
    def gate(self) -> str:
        """The gate in effect: ``"constant"``, ``"logistic"``, ``"neural"``, ``"custom"`` or a ``Gate``'s label."""
        return self.record.model.membership.gate.label

    @property
    def gate_module(self) -> Gate:
        """A copy of the trained gate, a ``PyroModule`` from inputs (..., input) in your units to class probabilities.

        Its ``input_names`` are the ``membership`` terms. In Bayesian mode it averages over posterior draws.
        """
        params = self.record.model.unpack_params(self.record.get_central_points())
        return self.record.model.membership.build_gate_module(params["membership"])

    @property
    def loglik(self) -> float:
        """The log-likelihood at the estimate, without priors or penalty."""
        return self.record.facts["loglik"]

    @property
    def n_parameters(self) -> float:
        """Free parameters; a network counts its effective ones."""
        return self.record.facts["n_parameters"]

    aic = _build_criterion_property("aic", "Akaike's information criterion.")
    bic = _build_criterion_property("bic", "The Bayesian information criterion, counting subjects.")
    sabic = _build_criterion_property("sabic", "BIC with the sample size (N + 2) / 24.")
    icl = _build_criterion_property("icl", "BIC minus the sum of p log p over the class probabilities.")
    entropy = _build_criterion_property("entropy", "1 for certain classes, 0 for none better than chance.")

    @property
    def converged(self) -> bool:
        """Whether gradient and curvature show an optimum or, in Bayesian mode, the diagnostics pass."""
        return self.record.facts["estimation"]["converged"]

    @property
    def estimation(self) -> dict[str, Any]:
        """``method``, ``starts``, and how many starts ``reached`` the best optimum, ``failed`` or ``collapsed``."""
        return {
            name: value for name, value in self.record.facts["estimation"].items() if name not in ("flags", "lines")
        }

    @property
    def flags(self) -> pd.DataFrame:
        """The diagnostics that this fit fails: columns ``kind`` and ``message``."""
        return pd.DataFrame(self.record.flags, columns=["kind", "message"])

    @property
    def priors(self) -> Priors:
        """The priors in effect, in the user's units and by the names that ``priors=`` takes."""
        return summarize_priors(self.record.model.layout)

    @cached_property
    def _estimates(self) -> pd.DataFrame:
        return parameters.build_estimate_table(self.record)

    @property
    def estimates(self) -> pd.DataFrame:
        """One row per parameter, with its standard error and 95% interval."""
        return self._estimates.copy()

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariance of the estimates, with the index of ``estimates``."""
        indices = parameters.list_reported_indices(self.record)
        return pd.DataFrame(parameters.compute_natural_moments(self.record)[1][indices][:, indices].numpy())

    @property
    def hazard_ratios(self) -> pd.DataFrame:
        """The covariates' hazard ratios, with 95% intervals."""
        return parameters.build_ratio_table(self.record, self._estimates, "hazard ratio")

    @property
    def odds_ratios(self) -> pd.DataFrame:
        """The logistic gate's odds ratios against class 1, with 95% intervals; empty for other gates."""
        return parameters.build_ratio_table(self.record, self._estimates, "odds ratio")

    @cached_property
    def _class_probabilities(self) -> pd.DataFrame:
        self.record.require_data("class_probabilities")
        return classification.build_probability_table(self.record, self.record.fitted)

    @property
    def class_probabilities(self) -> pd.DataFrame:
        """Each fitted subject's class probabilities given all their data: index subject, columns 1..G."""
        return self._class_probabilities.copy()

    @property
    def classes(self) -> pd.Series:
        """Each fitted subject's most probable class."""
        probabilities = self._class_probabilities
        return pd.Series(probabilities.to_numpy().argmax(1) + 1, probabilities.index, name="class")

    def reorder(self, order: Sequence[int]) -> Fit:
        """Return the same fit with class g being the old class ``order[g - 1]``."""
        return Fit(reorder(self.record, order))

    summary = _wrap_as_method(summary.summary)
    wald_test = _wrap_as_method(wald_test)
    predict_class = _wrap_as_method(classification.predict_class)
    partial_dependence = _wrap_as_method(gate_curves.partial_dependence)
    class_intervals = _wrap_as_method(class_intervals)
    share_intervals = _wrap_as_method(share_intervals)
    to_arviz = _wrap_as_method(to_arviz)
    ppc = _wrap_as_method(ppc)
    loo = _wrap_as_method(loo)
    waic = _wrap_as_method(waic)
    dic = _wrap_as_method(dic)
    predict_risk = _wrap_as_method(predict_risk)
    predict_marker = _wrap_as_method(predict_marker)
    class_trajectories = _wrap_as_method(class_trajectories)
    class_survival = _wrap_as_method(class_survival)
    random_effects = _wrap_as_method(random_effects)
    residuals = _wrap_as_method(residuals)
    score_test = _wrap_as_method(score_test)
    evaluate = _wrap_as_method(evaluate)
    calibration = _wrap_as_method(calibration)
    describe_classes = _wrap_as_method(describe_classes)
    class_predictors = _wrap_as_method(class_predictors)
    class_outcome = _wrap_as_method(class_outcome)
    class_paths = _wrap_as_method(class_paths)
    switch_probabilities = _wrap_as_method(switch_probabilities)
    class_prevalence = _wrap_as_method(class_prevalence)
    class_profiles = _wrap_as_method(class_profiles)
    adjusted_survival = _wrap_as_method(adjusted_survival)
    save = _wrap_as_method(save)

    def report(self, path: str | os.PathLike, selection: Any = None) -> Path:
        """Write one self-contained HTML page, with no subject ids; ``selection`` is ``select``'s result."""
        from pyrojlcm.reporting.report import report

        return report(self.record, path, selection)

    @property
    def plot(self) -> Plots:
        """The plots, as methods that take and return matplotlib axes."""
        from pyrojlcm.reporting.plots import Plots  # matplotlib is slow to import

        return Plots(self.record)


@document_options(FIT_OPTIONS)
def fit(data: Any, G: int, mode: str = "map", *, init: Fit | None = None, **options: Any) -> Fit:
    """Fit a joint latent class model with ``G`` classes.

    Parameters
    ----------
    data : JointData, DataFrame or path
        A table is wrapped in ``JointData`` with its defaults.
    {options}

    Warns
    -----
    ConvergenceWarning
        For each of ``Fit.flags`` that requires a change to the model or options.
    """
    if init is not None and not isinstance(init, Fit):
        raise DataError(f"init must be an earlier Fit, not {type(init).__name__}.")
    record = fitting.fit_record(fitting.as_data(data), G, mode=mode, init=init.record if init else None, **options)
    fitting.emit_flag_warnings(record)
    return Fit(record)


def model(data: Any, G: int, **options: Any) -> JointModel:
    """Return the Pyro model that ``fit`` uses, a ``PyroModule`` to call without arguments.

    ``options`` are ``fit``'s model options. The site ``"class"`` is enumerated in parallel inside the plate
    ``"subject"``, so use ``TraceEnum_ELBO(max_plate_nesting=1)`` and hide that site from the guide. With ``switching``
    the enumerated sites are ``"node"``, the quadrature node, and ``"class_0"``, ``"class_1"``, ... for the occasions.
    """
    data = fitting.as_data(data)
    return fitting.build_model(data, G, options).bind(data.cohort)


def import_samples(data: Any, samples: Mapping[str, Any], G: int, **options: Any) -> Fit:
    """Return a Bayesian ``Fit`` from your own draws of ``model(data, G, **options)``.

    Parameters
    ----------
    data : JointData, DataFrame or path
    samples : dict
        Each parameter site's draws, with the leading axes (draw,) or (chain, draw), as ``MCMC.get_samples`` and
        ``Predictive`` return them. Other sites are ignored. Chains may differ in the order of their classes.
    G, **options
        The same as for ``model``.

    Warns
    -----
    ConvergenceWarning
        As ``fit`` does, also if R-hat or the effective sample size fails.
    """
    record = fitting.import_record(fitting.as_data(data), samples, G, options)
    fitting.emit_flag_warnings(record)
    return Fit(record)
