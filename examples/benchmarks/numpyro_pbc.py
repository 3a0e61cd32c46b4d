"""The three-class PBC model in NumPyro, tuned for speed; sampling.py runs it.

Each subject's visits are reduced to cross-products, the 2 x 2 algebra is written out over the subject axis, the metric
is dense, and the chain starts near the mode. The arguments are a CSV file of the visits and a seed. Prints the CPU
seconds, with warm-up and compilation, and the smallest effective sample size, as JSON.
"""

import json
import os
import sys
import time

if hasattr(os, "sched_setaffinity"):  # XLA has no option that limits all its thread pools
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS, init_to_value

numpyro.enable_x64()
G, WARMUP_COUNT, DRAW_COUNT = 3, 600, 4000
INITIAL_VALUES = {
    "class_probs": jnp.array([0.55, 0.27, 0.18]),
    "beta": jnp.array([[-0.1, 0.05], [0.8, 0.2], [1.7, 0.45]]),
    "scale": jnp.array([25.0, 8.0, 3.0]),
    "shape": jnp.array([2.0, 3.0, 1.5]),
    "effect_sd": jnp.array([0.6, 0.1]),
    "rho": 0.0,
    "sigma": 0.35,
    "gamma": 0.5,
}


def read_subjects(path):
    """Return the cross-products of each subject's times and marker values, then its outcome and age, as rows."""
    visits = pd.read_csv(path)
    t, y = visits["year"], visits["logbili"]
    sums = pd.DataFrame({"n": 1.0, "t": t, "tt": t * t, "y": y, "ty": t * y, "yy": y * y}).groupby(visits["id"]).sum()
    return jnp.array(sums.join(visits.groupby("id")[["years", "dead", "age10"]].first()).to_numpy(float).T)


def run_model(subjects):
    n, st, stt, sy, sty, syy, years, dead, age = subjects
    class_probs = numpyro.sample("class_probs", dist.Dirichlet(2 * jnp.ones(G)))
    beta = numpyro.sample("beta", dist.Normal(0, 3).expand([G, 2]).to_event(2))
    effect_sd = numpyro.sample("effect_sd", dist.HalfNormal(2).expand([2]).to_event(1))
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    shape = numpyro.sample("shape", dist.LogNormal(0.5, 1).expand([G]).to_event(1))[:, None]
    scale = numpyro.sample("scale", dist.LogNormal(2, 1.5).expand([G]).to_event(1))[:, None]
    gamma = numpyro.sample("gamma", dist.Normal(0, 2))

    variance, one_minus_rho2 = sigma**2, 1 - rho**2
    a = 1 / (effect_sd[0] ** 2 * one_minus_rho2) + n / variance
    b = -rho / (effect_sd.prod() * one_minus_rho2) + st / variance
    c = 1 / (effect_sd[1] ** 2 * one_minus_rho2) + stt / variance
    determinant = a * c - b * b
    b0, b1 = beta[:, :1], beta[:, 1:]
    r0, r1 = sy - b0 * n - b1 * st, sty - b0 * st - b1 * stt
    residual_sum_of_squares = (syy - b0 * (sy + r0) - b1 * (sty + r1)) / variance
    woodbury_correction = (c * r0**2 - 2 * b * r0 * r1 + a * r1**2) / (determinant * variance**2)
    log_marker = -0.5 * (
        residual_sum_of_squares
        - woodbury_correction
        + n * jnp.log(variance)
        + jnp.log(determinant * one_minus_rho2 * effect_sd.prod() ** 2)
    )
    log_cumulative = shape * (jnp.log(years) - jnp.log(scale)) + gamma * age
    log_event = dead * (log_cumulative + jnp.log(shape) - jnp.log(years)) - jnp.exp(log_cumulative)
    numpyro.factor("likelihood", jax.nn.logsumexp(jnp.log(class_probs)[:, None] + log_marker + log_event, 0).sum())


def main():
    subjects, seed = read_subjects(sys.argv[1]), int(sys.argv[2])
    kernel = NUTS(lambda: run_model(subjects), dense_mass=True, init_strategy=init_to_value(values=INITIAL_VALUES))
    mcmc = MCMC(kernel, num_warmup=WARMUP_COUNT, num_samples=DRAW_COUNT, progress_bar=False)
    start_time = time.process_time()
    mcmc.run(jax.random.PRNGKey(seed))
    draws = jax.block_until_ready(mcmc.get_samples(group_by_chain=True))
    seconds = time.process_time() - start_time
    ess = min(np.min(numpyro.diagnostics.effective_sample_size(np.array(site_draws))) for site_draws in draws.values())
    print(json.dumps({"seconds": seconds, "ess": float(ess)}))


if __name__ == "__main__":
    main()
