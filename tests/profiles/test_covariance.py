"""Common and diagonal covariances of the numeric profile covariates."""

import numpy as np
import pandas as pd
import pytest
import torch

import pyrojlcm as pj
from tests.profiles import oracle
from tests.profiles.cohorts import simulate_profile_cohort

STRUCTURES = ["common", "diagonal"]
MEANS = np.array([[0.0, 10.0], [3.0, 14.0]])
COVARIANCES = {"common": [[[1.0, 1.2], [1.2, 4.0]]] * 2, "diagonal": [np.diag([1.0, 4.0]), np.diag([0.25, 1.0])]}


@pytest.mark.parametrize("dependence", ["pairwise", "shared"])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_the_density_equals_brute_force_and_the_parameters_round_trip(structure, dependence):
    table = simulate_profile_cohort(40, missing=0.3)
    likelihood = oracle.build_likelihood(
        table, "~ age + size + dose + smoker + sex", profile_dependence=dependence, profile_covariance=structure
    )
    model = likelihood.model
    point = model.canonicalize(oracle.draw_random_point(model, 1))
    actual = model.profile.compute_log_density(
        model.unpack_params(point)["profile"], model.profile.prepare(likelihood.cohort)
    )
    expected = np.log(oracle.compute_densities(model, point, table[:15]))
    np.testing.assert_allclose(actual[0, :, :15], expected, rtol=0, atol=1e-4 if dependence == "shared" else 1e-10)
    torch.testing.assert_close(model.from_natural(model.to_natural(point)), point)


def simulate_data(structure, subject_count=800):
    """Return subjects who survive to a delayed entry, with a hazard that depends on the covariate ``a``."""
    rng = np.random.default_rng(0)
    classes = (rng.random(subject_count) < 0.35).astype(int)
    factors = np.linalg.cholesky(np.array(COVARIANCES[structure]))[classes]
    a, b = (MEANS[classes] + (factors @ rng.normal(size=(subject_count, 2, 1)))[..., 0]).T
    time, entry = rng.exponential(8 * np.exp(-0.3 * a)), rng.random(subject_count)
    table = pd.DataFrame({"a": a, "b": b, "entry": entry, "exit": time.clip(max=10), "event": time < 10})
    table = table[time > entry].rename_axis("id").reset_index()
    return pj.JointData(table, longitudinal=None, survival="Surv(entry, exit, event) ~ a", profile="~ a + b")


@pytest.mark.parametrize(("structure", "removed_count"), [("common", 3), ("diagonal", 2)])
def test_a_fit_recovers_the_truth_with_fewer_parameters(structure, removed_count, tmp_path):
    data = simulate_data(structure)
    fit, specific = (
        pj.fit(data, 2, class_hazards="common", profile_covariance=name) for name in (structure, "specific")
    )
    assert fit.n_parameters == specific.n_parameters - removed_count
    assert fit.bic < specific.bic
    for row in fit.estimates.query("submodel == 'profile'").to_dict("records"):
        class_index, column = 0 if pd.isna(row["class"]) else row["class"] - 1, int(row["term"].endswith("(b)"))
        sd = np.sqrt(np.diagonal(COVARIANCES[structure][class_index]))
        truth = {"mean": MEANS[class_index, column], "sd": sd[column], "cor": 0.6}[row["term"].partition("(")[0]]
        assert abs(row["estimate"] - truth) < 3.5 * row["se"]
    fit.save(tmp_path / "model")
    loaded = pj.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.class_profiles(), fit.class_profiles())
    assert fit.class_profiles().query("statistic == 'sd'")["class"].tolist() == [1, 1, 2, 2]
    assert f"{structure} covariance" in " ".join(str(loaded.summary()).split())


@pytest.mark.filterwarnings("ignore::pyrojlcm.ConvergenceWarning")
@pytest.mark.parametrize(
    ("structure", "text"), [("common", "same in every class"), ("diagonal", "no residual correlation")]
)
def test_the_posterior_is_sampled_and_reported(structure, text, tmp_path):
    options = {"class_hazards": "common", "profile_covariance": structure}
    data = simulate_data(structure, 150)
    fit, expected = pj.fit(data, 2, mode="bayes", chains=2, draws=20, **options), pj.fit(data, 2, **options)
    assert ((fit.estimates.estimate - expected.estimates.estimate).abs() < 2 * expected.estimates.se).all()
    assert text in expected.report(tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("structure", STRUCTURES)
def test_the_option_is_refused_without_a_numeric_profile_covariate(structure):
    with pytest.raises(pj.DataError, match=f"profile_covariance='{structure}' needs a numeric covariate"):
        oracle.build_likelihood(simulate_profile_cohort(40), "~ smoker + sex", profile_covariance=structure)
