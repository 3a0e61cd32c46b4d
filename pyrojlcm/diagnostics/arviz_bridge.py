"""The only module that imports ArviZ and xarray, on first use, since importing them takes seconds."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

# A variable's dimensions and values; a group's variables, and its coordinates as labels or as a Variable.
type Variable = tuple[tuple[str, ...], np.ndarray]
type Group = tuple[dict[str, Variable], dict[str, Any]]

SAMPLE_DIMENSIONS: tuple[str, ...] = ("chain", "draw")


def build_sample_group(variables: dict[str, Variable], coordinates: dict[str, Any], shape: Sequence[int]) -> Group:
    """Add the labels of ``chain`` and ``draw``, whose counts lead ``shape``."""
    return variables, coordinates | {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}


def sanitize_name(name: str) -> str:
    """Replace the characters that NetCDF rejects in a variable's name; coordinate labels may hold any."""
    return re.sub(r"[^\w.]+", "_", name).strip("_.")


def build_data_tree(groups: dict[str, Group], attributes: dict[str, str]) -> Any:
    """Build an ``xarray.DataTree``. A group omits the labels of dimensions that its variables do not use."""
    import xarray

    datasets = {}
    for name, (variables, coordinates) in groups.items():
        dimensions = {dimension for variable_dimensions, _ in variables.values() for dimension in variable_dimensions}
        used_coordinates = {
            key: value for key, value in coordinates.items() if key in dimensions or isinstance(value, tuple)
        }
        datasets[name] = xarray.Dataset(variables, used_coordinates, attributes)
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attributes), **datasets})


def compute_psis_loo(log_likelihood: np.ndarray, relative_efficiency: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute each subject's leave-one-out log predictive density and Pareto k, from (chain, draw, subject).

    No warning is issued, because a filter cannot suppress one reliably: ``warnings.catch_warnings`` is process-wide,
    and pandas in another thread may restore the previous filters at any time.
    """
    from arviz_stats.base import array_stats

    # The array interface warns only of constant or non-finite input, where no smoothing applies.
    elpd, finite_mask = log_likelihood.min((0, 1)), np.isfinite(log_likelihood).all((0, 1))
    pareto_k = np.where(finite_mask, 0.0, np.inf)
    with np.errstate(all="ignore"):
        varying_mask = finite_mask & (np.ptp(log_likelihood, (0, 1)) >= np.finfo(float).eps)
        if varying_mask.any():
            elpd[varying_mask], pareto_k[varying_mask], _ = array_stats.loo(
                log_likelihood[..., varying_mask], chain_axis=0, draw_axis=1, r_eff=relative_efficiency
            )
    return elpd, pareto_k


def compute_pareto_k(log_weights: np.ndarray) -> float:
    """Compute the Pareto k of independent importance weights (draw,)."""
    weights = np.maximum(log_weights - log_weights.max(), np.log(np.finfo(float).tiny))
    return float(compute_psis_loo(-weights[None, :, None], 1.0)[1][0])


@cache
def get_pareto_k_threshold(draw_count: int) -> float:
    """Return the largest Pareto k that ArviZ accepts for ``draw_count`` draws over all chains."""
    import arviz_stats

    # ArviZ publishes the threshold only on a LOO result, so request one for placeholder data with k = 0.
    variables: dict[str, Variable] = {"joint": (("chain", "draw", "subject"), np.full((1, draw_count, 2), -1.0))}
    tree = build_data_tree({"log_likelihood": (variables, {})}, {})
    log_weights = tree["log_likelihood"]["joint"]
    pareto_k = 0 * log_weights.isel(chain=0, draw=0)
    return float(arviz_stats.loo(tree, pointwise=False, reff=1.0, log_weights=log_weights, pareto_k=pareto_k).good_k)
