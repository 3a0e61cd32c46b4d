"""The time to event: baseline hazards, covariate effects, association, censoring and incidence."""
