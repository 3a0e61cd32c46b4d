"""A model's likelihood of its data, without a fit."""

from pyrojlcm.backends.likelihood import Likelihood
from pyrojlcm.fitting import build_model


def bind_likelihood(data, G, **options):
    return Likelihood(build_model(data, G, options), data.cohort)
