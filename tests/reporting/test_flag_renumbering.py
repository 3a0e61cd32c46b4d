"""Parameter names in flags, after the classes are renumbered."""

from dataclasses import replace

import pyrojlcm as pj
from tests.configurations import fit_configuration


def test_a_flag_never_names_the_reference_class_of_a_relative_parameter():
    record = fit_configuration("constant").record
    flags = [{"kind": "any", "message": "'Intercept' (membership, class 2) and 'time' (longitudinal, y, class 2)"}]
    reordered = pj.Fit(replace(record, facts=record.facts | {"flags": flags})).reorder([2, 1])
    expected = "'Intercept' (membership, class 2) and 'time' (longitudinal, y, class 1)"
    assert reordered.flags.message.iloc[-1] == expected
