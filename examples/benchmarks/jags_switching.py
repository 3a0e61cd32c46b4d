"""Smallest effective sample size per second for independent classes in the AIDS trial, against JAGS."""

import argparse
from pathlib import Path

import harness

SCHEDULE = [0.0, 2.0, 6.0, 12.0, 18.0]
OPTIONS = {"G": 2, "gate": "logistic", "switching": "independent", "schedule": SCHEDULE, "association": "value"}
OPTIONS |= {"class_hazards": "proportional", "residual": "specific", "progress": False}
FORMULAS = {"subject": "patient", "time": "obstime", "longitudinal": "CD4 ~ obstime + ddI", "mixture": "~ obstime"}
FORMULAS |= {"survival": "Surv(Time, death) ~ ddI", "membership": "~ noAIDS"}


def build_jags_data(visits):
    """Return the JAGS data, with one occasion per planned visit that was attended or lies within follow-up."""
    import numpy as np
    import pandas as pd

    patients = visits.drop_duplicates("patient").drop(columns=["obstime", "CD4"])
    patients = patients.assign(subject=np.arange(1, len(patients) + 1))
    planned = pd.DataFrame({"obstime": SCHEDULE, "next": [*SCHEDULE[1:], np.inf]})
    table = patients.merge(planned, how="cross").merge(
        visits[["patient", "obstime", "CD4"]].astype({"obstime": float}), how="left"
    )
    table = table[(table.obstime < table.Time) | table.CD4.notna()].reset_index(drop=True)
    measurements, intervals = table.dropna(subset="CD4"), table[table.obstime < table.Time]
    end = np.minimum(intervals.next, intervals.Time)
    half_duration = (end - intervals.obstime) / 2
    columns = {
        "subject": table.subject,
        "no_aids": table.noAIDS,
        "drug": table.ddI,
        "y": measurements.CD4,
        "time": measurements.obstime,
    }
    columns |= {
        "measured": measurements.index + 1,
        "occasion": intervals.index + 1,
        "zeros": 0 * intervals.index,
        "half": half_duration / 10,
    }
    columns["died"] = intervals.death * (end == intervals.Time)
    early, late = end - half_duration * (1 + 3**-0.5), end - half_duration * (1 - 3**-0.5)  # Gauss-Legendre points
    for name, time in {"early": early, "late": late, "end": end}.items():
        columns |= {name: time, f"log_{name}": np.log(time / 10)}  # centred, which helps Gibbs sampling
    counts = {
        "subjects": len(patients),
        "occasions": len(table),
        "rows": len(measurements),
        "intervals": len(intervals),
    }
    return (
        {name: column.tolist() for name, column in columns.items()}
        | counts
        | {"zero": [0, 0], "wishart_scale": [[10, 0], [0, 0.03]]}
    )


def build_jags_initial_values(fit):
    """Return the estimates of `fit` as initial values, so that JAGS needs little burn-in."""
    import numpy as np

    def get_estimates(submodel, term):
        return fit.estimates.set_index(["submodel", "term"]).sort_index().loc[[(submodel, term)], "estimate"].tolist()

    (scale,), (shape,), alpha = (get_estimates("survival", term) for term in ("scale", "shape", "association"))
    effect_sds = get_estimates("longitudinal", "sd(Intercept)") + get_estimates("longitudinal", "sd(obstime)")
    return {
        "gate": get_estimates("membership", "Intercept") + get_estimates("membership", "noAIDS"),
        "intercept": get_estimates("longitudinal", "Intercept"),
        "slope": get_estimates("longitudinal", "obstime"),
        "sd": get_estimates("longitudinal", "residual_sd"),
        "alpha": alpha,
        "shape": shape,
        "log_rate": shape * np.log(10 / scale) + 7 * alpha[0],
        "class_effect": get_estimates("survival", "class")[0] + 7 * (alpha[1] - alpha[0]),
        "precision": np.diag(np.array(effect_sds) ** -2).tolist(),
    }


def build_row(name, draws, seconds):
    """Return the R-hat and ESS of `draws` (chain, draw, parameter), by the same estimators for both samplers."""
    import torch

    from pyrojlcm.inference.diagnostics import compute_rhat_and_ess

    draws = torch.as_tensor(draws, dtype=torch.float64)
    rhat, ess = compute_rhat_and_ess(draws[..., draws.std((0, 1)) > 1e-9])[:2]
    return {
        "Sampler": name,
        "Draws": f"{draws.shape[0]} x {draws.shape[1]}",
        "Seconds": f"{seconds:.0f}",
        "Largest R-hat": f"{rhat.max():.3f}",
        "Smallest ESS": f"{ess.min():.0f}",
        "Per second": f"{ess.min() / seconds:.3f}",
    }


def compare_samplers(path, draws):
    import pandas as pd

    import pyrojlcm as pj

    visits = pd.read_csv(path)
    fit, seconds = harness.time_call(pj.fit, pj.JointData(visits, **FORMULAS), mode="bayes", **OPTIONS)
    natural_draws = fit.record.model.to_natural(fit.record.draws.flatten(0, 1)).unflatten(0, fit.record.draws.shape[:2])
    yield build_row("pyrojlcm" if fit.converged else "pyrojlcm (not converged)", natural_draws, seconds)
    request = {
        "data": build_jags_data(visits),
        "inits": build_jags_initial_values(fit),
        "chains": 2,
        "warmup": draws // 5,
        "draws": draws,
    }
    jags_result = harness.run_r_script("jags_switching.R", request)
    yield build_row("JAGS", jags_result["draws"], jags_result["seconds"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the trial's visits, with the 0/1 columns ddI and noAIDS")
    parser.add_argument("--jags-draws", type=int, default=5000, help="in each of two chains")
    arguments = parser.parse_args()
    harness.use_one_core()
    print(harness.describe_platform(harness.require_r("rjags")))
    harness.print_table(compare_samplers(arguments.file, arguments.jags_draws))


if __name__ == "__main__":
    main()
