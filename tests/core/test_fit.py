"""What ``fit`` promises about units, odd data, control and the user's process."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrojlcm as pj
from tests.cohorts import simulate_two_classes
from tests.configurations import CONFIGURATIONS, FORMULAS, STATIC, fit_configuration

DATA = CONFIGURATIONS["constant"].data


def get_estimate(fit, term, group=None, column="estimate"):
    rows = fit.estimates[fit.estimates.term == term]
    return (rows if group is None else rows[rows["class"] == group])[column].iloc[-1]


@pytest.mark.parametrize("name", [name for name in STATIC if name != "pinned"])
def test_units_change_the_likelihood_by_the_jacobian_alone(name):
    configuration, original = CONFIGURATIONS[name], fit_configuration(name)
    visits = configuration.visits.copy()
    visits[["time", "entry", "event_time"]] *= 365.25
    visits["y"], visits["x"] = 1e6 + 1000 * visits.y, 50 + 10 * visits.x
    options = dict(configuration.options)
    if isinstance(options.get("hazard_knots"), list):
        options["hazard_knots"] = [365.25 * knot for knot in options["hazard_knots"]]
    data = pj.JointData(visits.sample(frac=1, random_state=0), **configuration.formulas)
    fit, counts = pj.fit(data, **options), data.description
    jacobian = counts["measurements"].get("y", 0) * np.log(1000) + sum(counts["events"].values()) * np.log(365.25)
    assert fit.loglik + jacobian == pytest.approx(original.loglik, abs=0.01)
    np.testing.assert_allclose(fit.class_probabilities, original.class_probabilities, atol=0.005)


def test_a_polynomial_in_raw_age_gives_the_same_fit():
    visits, formulas = simulate_two_classes(), {"longitudinal": "y ~ age + I(age^2)", "random": "~ age"}
    fits = [pj.fit(pj.JointData(visits.assign(age=visits.time + shift), **formulas), 2) for shift in (0, 80)]
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-3)
    assert get_estimate(fits[0], "I(age ** 2)", 1) == pytest.approx(get_estimate(fits[1], "I(age ** 2)", 1), abs=1e-4)


@pytest.mark.parametrize("method", ["quasi-newton", "svi"])
def test_the_seed_fixes_the_result_and_the_process_state_is_unchanged(method):
    def get_process_state():
        randomness = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return randomness, torch.get_default_dtype(), torch.get_num_threads(), dict(pyro.get_param_store())

    configuration = CONFIGURATIONS["neural"]
    with pyro.get_param_store().scope():
        pyro.param("offset", torch.tensor(3.0))
        before = get_process_state()
        first, second = (pj.fit(configuration.data, method=method, starts=2, **configuration.options) for _ in range(2))
        assert get_process_state() == before
    pd.testing.assert_frame_equal(first.estimates, second.estimates, check_exact=True)


def test_fits_in_threads_equal_sequential_fits():
    names = ["constant", "neural", "link", "free-variances"]
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(lambda name: pj.fit(CONFIGURATIONS[name].data, **CONFIGURATIONS[name].options), names))
    assert [fit.loglik for fit in fits] == [fit_configuration(name).loglik for name in names]


def test_a_table_is_wrapped_with_the_defaults_and_progress_goes_to_stderr(capsys):
    fit = pj.fit(simulate_two_classes(), 2, progress=True)
    printed = capsys.readouterr()
    assert "Fitting G=2" in printed.err and not printed.out
    assert fit.class_probabilities.mean().is_monotonic_decreasing
    assert list(fit.estimates.columns) == ["submodel", "term", "class", "estimate", "se", "lower", "upper"]


def test_reordering_permutes_every_table_without_a_refit():
    fit = fit_configuration("logistic-competing-entry")
    swapped = fit.reorder([2, 1])
    np.testing.assert_allclose(swapped.class_probabilities, fit.class_probabilities[[2, 1]])
    for column in ("estimate", "se"):
        assert get_estimate(swapped, "time", 1, column) == pytest.approx(get_estimate(fit, "time", 2, column))
    np.testing.assert_allclose(swapped.odds_ratios.odds_ratio, 1 / fit.odds_ratios.odds_ratio)
    np.testing.assert_allclose(np.sqrt(np.diag(swapped.covariance)), swapped.estimates.se)
    assert (
        swapped.summary().sections["Classes"].assigned.tolist() == swapped.classes.value_counts().sort_index().tolist()
    )
    with pytest.raises(pj.DataError, match="each of the classes"):
        fit.reorder([1, 1])


def test_intervals_respect_each_parameters_range_and_ratios_are_exponentials():
    fit = fit_configuration("free-variances")
    table = fit.estimates
    assert ((table.lower < table.estimate) & (table.estimate < table.upper)).all()
    positive = table[table.term.str.contains("sd|scale|shape")]
    np.testing.assert_allclose(positive.lower * positive.upper, positive.estimate**2)
    assert fit.hazard_ratios.hazard_ratio.item() == pytest.approx(np.exp(get_estimate(fit, "trt")))


def test_predict_class_reads_only_what_it_is_given():
    fit, visits = fit_configuration("neural"), CONFIGURATIONS["neural"].visits
    np.testing.assert_allclose(fit.predict_class(visits, given="all"), fit.class_probabilities)
    early = visits[visits.time <= 1.5].drop(columns=["event_time", "event"])
    np.testing.assert_allclose(fit.predict_class(visits, "markers", 1.5), fit.predict_class(early))
    np.testing.assert_allclose(fit.predict_class(visits[visits.id == 7]), fit.predict_class(visits).loc[[7]])
    gate = fit.predict_class(visits.drop(columns=["y", "event"]), given="covariates")
    x = visits.groupby("id").x.first()
    np.testing.assert_allclose(gate[1], fit.partial_dependence("x", x).query("`class` == 1").share)


def test_fixing_a_parameter_profiles_the_likelihood():
    free = pj.fit(DATA, 2, "mle")
    key, value, se = ("survival", "trt", None), get_estimate(free, "trt"), get_estimate(free, "trt", column="se")
    assert pj.fit(DATA, 2, "mle", fixed={key: value}).loglik == pytest.approx(free.loglik, abs=1e-4)
    constrained = pj.fit(DATA, 2, "mle", fixed={key: value + 2 * se})
    assert free.loglik - constrained.loglik == pytest.approx(2, abs=0.1)
    assert constrained.converged and constrained.n_parameters == free.n_parameters - 1
    assert (get_estimate(constrained, "trt"), get_estimate(constrained, "trt", column="se")) == (value + 2 * se, 0)
    assert constrained.reorder([2, 1]).loglik == constrained.loglik


def test_fixing_a_correlation_at_zero_is_the_diagonal_model():
    pinned = pj.fit(DATA, 2, "mle", fixed={("longitudinal", "cor(Intercept, time)", None): 0.0})
    diagonal = pj.fit(DATA, 2, "mle", diagonal=True)
    assert (pinned.loglik, pinned.n_parameters) == pytest.approx((diagonal.loglik, diagonal.n_parameters), abs=1e-4)
    assert get_estimate(pinned, "sd(time)", column="se") == pytest.approx(
        get_estimate(diagonal, "sd(time)", column="se"), rel=0.01
    )


def test_known_classes_and_fixed_parameters_fix_the_labels():
    visits = simulate_two_classes().assign(known=lambda table: (3 - table.truth).where(table.id <= 20))
    known = pj.fit(pj.JointData(visits, known_class="known", **FORMULAS), 2)
    assert (known.class_probabilities.loc[:20].max(axis=1) == 1).all()
    for fit in (known, pj.fit(DATA, 2, fixed={("longitudinal", "time", 2): -1.0})):
        assert (fit.classes == 3 - visits.groupby("id").truth.first()).mean() > 0.95
        with pytest.raises(pj.DataError, match="cannot be renumbered"):
            fit.reorder([2, 1])


def test_init_starts_from_an_earlier_fit_on_other_data_or_with_fewer_classes():
    other = pj.fit(pj.JointData(simulate_two_classes(seed=5), **FORMULAS), 2)
    warm = pj.fit(DATA, 2, init=other)
    assert warm.estimation["starts"] == 1
    assert warm.loglik == pytest.approx(fit_configuration("constant").loglik, abs=1e-3)
    assert pj.fit(DATA, 2, init=pj.fit(DATA, 1), starts=0).loglik == pytest.approx(warm.loglik, abs=1e-3)


def test_wald_tests():
    fit = fit_configuration("constant")
    slopes = fit.estimates.index[fit.estimates.term == "time"]
    weights = np.array([1, -1])
    z = weights @ fit.estimates.estimate[slopes] / np.sqrt(weights @ fit.covariance.loc[slopes, slopes] @ weights)
    contrast = {("longitudinal", "time", 1): 1, ("longitudinal", "time", 2): -1}
    for test in (fit.wald_test(("longitudinal", "time"), equal=True), fit.wald_test([contrast, contrast])):
        assert (test.statistic, test.df) == pytest.approx((z**2, 1))
    z = (get_estimate(fit, "trt") - 0.5) / get_estimate(fit, "trt", column="se")
    assert fit.wald_test(("survival", "trt"), value=0.5).pvalue == pytest.approx(2 * stats.norm.sf(abs(z)))
    assert fit.wald_test(("longitudinal", "time")).df == 2


@pytest.mark.parametrize("prior", [dist.Normal(0.0, 1e-3), dist.StudentT(30.0, 0.0, 1e-3)])
def test_priors_print_and_can_be_overridden_by_those_names(prior):
    default = fit_configuration("constant")
    assert f"Normal(0, {2 / DATA.cohort.hazard.std(correction=0):.3g})" in repr(default.priors)
    assert pj.fit(DATA, 2, priors=default.priors).loglik == pytest.approx(default.loglik, abs=1e-6)
    assert abs(get_estimate(pj.fit(DATA, 2, priors={"survival.coefficients": prior}), "trt")) < 1e-3
    assert not pj.fit(DATA, 2, "mle").priors


def fit_with_flags(visits, G=2, mode="mle", formulas=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pj.ConvergenceWarning)
        fit = pj.fit(pj.JointData(visits, **FORMULAS | (formulas or {})), G, mode, **options)
    assert np.isfinite(fit.estimates[["estimate", "se", "lower", "upper"]]).all(axis=None)
    return fit, dict(fit.flags.values)


def test_a_variance_at_zero_converges_and_is_named():
    visits = simulate_two_classes()
    slopes = visits.groupby("id").apply(lambda rows: np.polyfit(rows.time, rows.y, 1)[0], include_groups=False)
    centred = visits.time - visits.groupby("id").time.transform("mean")
    fit, flags = fit_with_flags(visits.assign(y=visits.y - centred * visits.id.map(slopes)), 1, diagonal=True)
    assert fit.converged
    assert "sd(time)" in flags["variance at zero"]


def test_a_class_without_events_and_a_separated_gate_are_named():
    visits = simulate_two_classes().assign(
        event=lambda table: table.event * (table.truth == 1), z=lambda table: table.truth
    )
    fit, flags = fit_with_flags(visits, formulas={"membership": "~ z"}, gate="logistic")
    assert "Class 2" in flags["no events"] and "'scale'" in flags["no events"]
    assert "'z'" in flags["separated gate"]
    assert "Class 1" in dict(fit.reorder([2, 1]).flags.values)["no events"]


def test_redundant_hidden_units_do_not_prevent_convergence():
    data = pj.simulate("two-class", 100, 44).data
    fit, other = pj.fit(data, 2, seed=44), pj.fit(data, 2, seed=1)
    assert fit.converged
    outcomes = fit.estimates.submodel != "membership"
    np.testing.assert_allclose(fit.estimates.se[outcomes], other.estimates.se[outcomes], rtol=1e-3)


def test_duplicate_classes_are_flagged():
    visits = simulate_two_classes(gate=lambda x: x + 50).assign(y=lambda table: np.sin(table.index))
    _, flags = fit_with_flags(
        visits,
        formulas={"longitudinal": "y ~ 1", "mixture": "~ 1", "random": "~ 0", "survival": None},
        mode="map",
        priors={"y.class_coefficients": dist.Normal(0.0, 0.01)},
    )
    assert "Classes 1 and 2" in flags["duplicate classes"]


def test_a_hazard_weight_at_zero_is_an_ordinary_optimum():
    visits = simulate_two_classes().assign(event=lambda table: table.event * ~table.event_time.between(3, 4))
    fit = pj.fit(pj.JointData(visits, **FORMULAS), 1, "mle", hazard="piecewise", hazard_knots=[3, 4])
    assert fit.converged
    assert get_estimate(fit, "hazard(3, 4]") < 1e-6 < get_estimate(fit, "hazard(3, 4]", column="upper")


def test_a_class_on_tied_values_is_never_returned():
    visits = simulate_two_classes().assign(y=lambda table: table.y.where(table.id > 8, 9.0))
    fit, _ = fit_with_flags(
        visits, formulas={"longitudinal": "y ~ time", "random": "~ 0"}, residual="specific", starts=32
    )
    assert fit.estimates.query("term == 'residual_sd'").estimate.min() > 0.5
    tied = pj.JointData(visits.assign(y=visits.id % 3), longitudinal="y ~ 1", random="~ 0", survival=None)
    with pytest.raises(pj.DataError, match=r"cannot hold G=3.*33% of the values of 'y'.*residual='common'"):
        pj.fit(tied, 3, residual="specific")


def test_a_fit_without_censoring_and_with_unbalanced_visits_converges():
    few, many = (
        simulate_two_classes(150, visits=1),
        simulate_two_classes(3, 1, visits=400).assign(id=lambda table: table.id + 1000),
    )
    fit = pj.fit(pj.JointData(pd.concat([few, many]).assign(event=1), **FORMULAS | {"random": "~ 1"}), 1)
    assert fit.converged and len(fit.classes) == 153


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"G": 0}, "from 1 to 20"),
        ({"G": 2.5}, "whole number"),
        ({"mode": "ml"}, "'map', 'mle', 'bayes'"),
        ({"hazard": "cox"}, "'weibull', 'piecewise', 'splines'"),
        ({"hazard": ["weibull", "splines"]}, "one for each cause"),
        ({"hazzard": "weibull"}, "'hazzard' is not an option"),
        ({"gate": "tree"}, "'neural', 'logistic', 'constant'"),
        ({"method": "nuts"}, "'quasi-newton', 'em', 'svi'"),
        ({"covariance": "free"}, "'common', 'proportional', 'specific'"),
        ({"hazard_knots": [3]}, "needs hazard='splines' or 'piecewise'"),
        ({"hazard": "splines", "hazard_knots": [3, 99]}, "strictly between 0 and"),
        ({"hazard": "piecewise", "hazard_knots": [3, 3]}, "distinct"),
        ({"hazard": "piecewise", "hazard_knots": 999}, "from 0 to 50"),
        ({"link": "splines", "link_knots": [-50]}, "strictly between"),
        ({"batch_size": 50}, "needs method='svi'"),
        ({"chains": 4}, "need mode='bayes'"),
        ({"priors": {"nothing": dist.Normal(0.0, 1.0)}}, "survival.log_shape"),
        ({"priors": {"survival.log_shape": dist.Gamma(1.0, 1.0)}}, "choose from Normal"),
        ({"fixed": {("survival", "age", None): 0}}, "Valid names"),
        ({"fixed": {("survival", "shape", 1): -1}}, "Valid values"),
        ({"init": "earlier"}, "earlier Fit"),
    ],
)
def test_an_invalid_option_lists_the_valid_values(options, message):
    with pytest.raises(pj.DataError, match=message):
        pj.fit(DATA, **{"G": 2} | options)


def test_options_incompatible_with_the_data_are_rejected():
    with pytest.raises(pj.DataError, match="the limit is 2"):
        pj.fit(simulate_two_classes(8), 3)
    with pytest.raises(pj.DataError, match="no cause"):
        pj.fit(CONFIGURATIONS["trajectories-alone"].data, 2, hazard="splines")
    with pytest.raises(pj.DataError, match=r"to log-odds \(subjects, 3\)"):
        pj.fit(CONFIGURATIONS["neural"].data, 3, gate=CONFIGURATIONS["own-gate-piecewise"].options["gate"])
    with pytest.raises(pj.DataError, match="time"):
        pj.fit(pj.JointData(simulate_two_classes(), membership="~ time"), 2)
    with pytest.raises(pj.DataError, match="Nothing differs"):
        pj.fit(pj.JointData(simulate_two_classes(), mixture="~ 0"), 2, class_hazards="common")


def test_a_marker_may_be_named_like_a_submodel():
    data = pj.JointData(
        simulate_two_classes().rename(columns={"y": "survival"}), **FORMULAS | {"longitudinal": "survival ~ time + trt"}
    )
    assert pj.fit(data, 2).loglik == pytest.approx(fit_configuration("constant").loglik)
