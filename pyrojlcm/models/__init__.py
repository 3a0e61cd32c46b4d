"""The joint model's structure, apart from any cohort: its options, submodels, parameters, priors and sample sites."""
