"""A hazard and a gate as a user would write them, from public names only."""

import math

import torch
from pyro.distributions import LogNormal

import pyrojlcm as pj


class Gompertz(pj.BaselineHazard):
    def __init__(self, prior_sd=1.0):
        self.prior_sd = prior_sd

    def declare_priors(self, time_scale):
        return {"slope": LogNormal(-math.log(time_scale), self.prior_sd)}

    def compute_log_baseline(self, params, time):
        return params["slope"] * time

    def compute_cumulative_baseline(self, params, time):
        return torch.expm1(params["slope"] * time) / params["slope"]


class PowerGate(pj.Gate):
    def __init__(self, power=2, scale=None):
        super().__init__(scale)
        self.power = power

    def declare_weights(self, input_count, G):
        return [pj.Site("power_weights", input_count, "contrast")]

    def compute_logits(self, params, inputs):
        return params["power_weights"] @ inputs**self.power
