"""A custom hazard or gate is saved as its class name and config, and its code comes only from ``load``'s caller."""

import sys

import pandas as pd
import pytest
import torch

import pyrojlcm as pj
from tests.configurations import CONFIGURATIONS, fit_configuration
from tests.custom_components import Gompertz, PowerGate
from tests.saving.files import rewrite_archive, save_model

NAME = "two-markers-diagonal"
CLASSES = {"gate": PowerGate, "hazard": Gompertz}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_model(fit_configuration(NAME), tmp_path_factory.mktemp("custom"))


def test_a_class_is_called_with_the_saved_config(path):
    loaded = pj.load(path, **CLASSES)
    assert loaded.record.model.options.hazard[0].prior_sd == 1.5
    pd.testing.assert_frame_equal(loaded.estimates, fit_configuration(NAME).estimates)


def test_hazards_of_several_causes_are_matched_in_any_order(tmp_path):
    hazards = [Gompertz(0.5), Gompertz(2.0)]
    fit = pj.fit(CONFIGURATIONS["logistic-competing-entry"].data, 1, hazard=hazards)
    for given in (Gompertz, hazards[::-1], [Gompertz, "weibull"]):
        loaded = pj.load(save_model(fit, tmp_path), hazard=given)
        assert [hazard.prior_sd for hazard in loaded.record.model.options.hazard] == [0.5, 2.0]


def compute_other_cumulative_baseline(self, params, time):
    """Equal Gompertz's at the time scale, so that the reported estimates are unchanged."""
    return Gompertz.compute_cumulative_baseline(self, params, time) * (time / self._time_scale) ** 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hazard": None}, r"Gompertz\(prior_sd=1.5\), whose code is not saved.*hazard=Gompertz"),
        ({"gate": None}, r"PowerGate\(power=2, scale=None\), whose code is not saved.*gate=PowerGate"),
        ({"hazard": Gompertz()}, r"Gompertz\(prior_sd=1.5\), but load got Gompertz\(prior_sd=1.0\)"),
        ({"gate": torch.nn.Identity()}, r"but load got Identity\(\)"),
        ({"hazard": "gompertz"}, "hazard must be the BaselineHazard"),
        ({"hazard": type("Gompertz", (pj.BaselineHazard,), {})}, "which now fails"),
        (
            {
                "hazard": type(
                    "Gompertz", (Gompertz,), {"compute_cumulative_baseline": compute_other_cumulative_baseline}
                )
            },
            "baseline hazard differs.*hazard= the class",
        ),
        (
            {"gate": type("PowerGate", (PowerGate,), {"compute_logits": lambda _, p, x: p["power_weights"] @ x.abs()})},
            "class probabilities differ.*gate= the class",
        ),
    ],
    ids=range(8),
)
def test_a_missing_or_different_class_is_named(path, arguments, message):
    with pytest.raises(pj.DataError, match=message):
        pj.load(path, **CLASSES | arguments)


def test_an_unused_hazard_is_rejected(tmp_path):
    with pytest.raises(pj.DataError, match="Leave hazard= out"):
        pj.load(save_model(fit_configuration("constant"), tmp_path), hazard=Gompertz)


def test_a_module_that_a_file_names_is_not_imported(path, tmp_path, monkeypatch):
    (tmp_path / "user_hazards.py").write_text("from tests.custom_components import Gompertz")
    monkeypatch.syspath_prepend(tmp_path)

    def qualify_class_name(members):
        members["model.json"]["options"]["hazard"][0]["class"] = "user_hazards.Gompertz"

    with pytest.raises(pj.DataError, match=r"user_hazards\.Gompertz.*not saved"):
        pj.load(rewrite_archive(path, qualify_class_name), gate=PowerGate)
    assert "user_hazards" not in sys.modules
