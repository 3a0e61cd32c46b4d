"""Helpers that save and edit model files with valid checksums, and compute the results that loading must reproduce."""

import warnings

import pandas as pd

import pyrojlcm as pj
from pyrojlcm.serialization.archive import read_archive, write_archive


def save_model(fit, directory, **options):
    fit.save(directory / "model.pyrojlcm", **options)
    return directory / "model.pyrojlcm"


def load_with_flags(path, **options):
    """Load a model that may have flags, and check that every warning is one of them."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = pj.load(path, **options)
    assert {str(item.message) for item in caught} <= set(fit.flags.message)
    assert caught or fit.converged
    return fit


def rewrite_archive(path, edit_members):
    members = read_archive(path)
    edit_members(members)
    write_archive(path.with_name("edited.pyrojlcm"), members)
    return path.with_name("edited.pyrojlcm")


def select_first_subjects(visits, count=4):
    return visits[visits.id.isin(visits.id.unique()[:count])].reset_index(drop=True)


def compute_predictions(fit, newdata):
    """Return the tables, by name, that need no fitted rows."""
    tables = {"estimates": fit.estimates, "classes": fit.predict_class(newdata, given="all")}
    if fit.record.model.survival:
        with warnings.catch_warnings(action="ignore", category=pj.DataWarning):
            end = newdata.event_time.min()
            start = newdata.entry.max() if "entry" in newdata else 0
            tables["risks"] = fit.predict_risk(newdata, landmark=max(start, end / 2), horizon=end)
    return tables


def compute_reference_tables(fit, newdata, has_rows):
    """Return ``compute_predictions``, plus the first fitted class probabilities if the model has its rows."""
    return compute_predictions(fit, newdata) | ({"fitted_classes": fit.class_probabilities[:20]} if has_rows else {})


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, table in expected.items():
        pd.testing.assert_frame_equal(actual[name], table, check_exact=True, obj=name)
