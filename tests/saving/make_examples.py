"""Add the saved models that later releases must still read: ``python -m tests.saving.make_examples``.

Existing files are kept, because they are evidence of what an earlier release wrote.
"""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyro.distributions as dist

import pyrojlcm as pj
from pyrojlcm.serialization.archive import VERSION
from tests.configurations import CONFIGURATIONS
from tests.saving.files import compute_reference_tables, select_first_subjects


def derive_configuration(name, columns=None, formulas=None, **options):
    """Return the configuration ``name`` with added or replaced columns, formulas and fit options."""
    base = CONFIGURATIONS[name]
    return replace(
        base,
        simulate=lambda: base.visits.assign(**columns or {}),
        formulas=base.formulas | (formulas or {}),
        options=base.options | options,
    )


PRIORS = {
    "survival.coefficients": dist.Normal(0.3, 0.05),
    "membership.coefficients": dist.StudentT(4.0, 0.0, 1.0),
}
TRANSFORMS = derive_configuration(
    "constant",
    {"site": lambda visits: np.array(["01", "02", "A3"])[visits.id % 3]},
    {
        "longitudinal": "y ~ ns(time, df=2) + ns(time, df=2):trt + poly(x, 2) + C(site, ref='02')",
        "mixture": "~ ns(time, df=2)",
        "survival": "Surv(event_time, event) ~ bs(x, df=3) + scale(trt)",
    },
)
KNOWN_CLASS = derive_configuration(
    "constant", {"known": lambda visits: visits.truth.where(visits.id % 5 == 0)}, {"known_class": "known"}
)
WITH_PRIORS = derive_configuration("constant", formulas={"membership": "~ x"}, gate="logistic", priors=PRIORS)

# File name: configuration, mode, and whether the rows are included.
EXAMPLES = {name: (configuration, "map", False) for name, configuration in CONFIGURATIONS.items()}
EXAMPLES |= {
    "bayes": (CONFIGURATIONS["constant"], "bayes", False),
    "with-data": (CONFIGURATIONS["trajectories-alone"], "mle", True),
    "priors": (WITH_PRIORS, "map", False),
    "priors-bayes-rows": (WITH_PRIORS, "bayes", True),
    "transforms": (TRANSFORMS, "map", False),
    "transforms-mle-rows": (TRANSFORMS, "mle", True),
    "known-class-em-rows": (replace(KNOWN_CLASS, options=KNOWN_CLASS.options | {"method": "em"}), "map", True),
}
for name, variants in {
    "neural": ["bayes", "mle-rows"],
    "own-gate-piecewise": ["map-rows"],
    "logistic-competing-entry": ["mle", "map-rows"],
    "link": ["bayes-rows"],
    "survival-alone": ["map-rows"],
    "independent-effects": ["mle-rows"],
    "sticky-competing": ["bayes", "map-rows"],
    "value-entry": ["bayes-rows", "mle"],
    "varying": ["map-rows"],
    "profile-alone": ["bayes", "mle-rows"],
    "profile-marker-entry-missing": ["map-rows"],
}.items():
    for variant in variants:
        EXAMPLES[f"{name}-{variant}"] = (CONFIGURATIONS[name], variant.split("-")[0], variant.endswith("rows"))


def write_example(path, configuration, mode, include_data):
    """Write a saved model, and beside it a JSON file with three subjects' rows and the model's results."""
    sampling_options = {"chains": 2, "draws": 20} if mode == "bayes" else {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        fit = pj.fit(configuration.data, mode=mode, **configuration.options, **sampling_options)
    newdata = select_first_subjects(configuration.visits, 3)
    results = compute_reference_tables(fit, newdata, include_data)
    tables = {"newdata": newdata} | {kind: table.reset_index() for kind, table in results.items()}
    entries = [f'"{kind}": {table.to_json(orient="split", double_precision=15)}' for kind, table in tables.items()]
    path.with_suffix(".json").write_text("{" + ",\n".join(entries) + "}\n")
    fit.save(path, include_data=include_data)


def main():
    output_directory = Path(__file__).with_name(f"format{VERSION}")
    output_directory.mkdir(exist_ok=True)
    for name, example in EXAMPLES.items():
        if not (path := output_directory / f"{name}.pyrojlcm").exists():
            write_example(path, *example)


if __name__ == "__main__":
    main()
