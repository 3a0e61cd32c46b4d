"""The parameters' sample sites: the only place where their shapes and priors are stated."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrojlcm.membership.submodel import Membership
from pyrojlcm.models.priors import STANDARDIZED, AffinePrior, build_prior
from pyrojlcm.submodel.base import Params, Site, Submodel


@cache
def get_contrasts(G: int) -> Tensor:
    """Return orthonormal columns (G, G - 1) that sum to zero, so that independent priors are exchangeable by class."""
    with torch.inference_mode(False):
        row, column = torch.arange(G, dtype=torch.float64)[:, None], torch.arange(1, G, dtype=torch.float64)
        return ((row < column).double() - (row == column) * column) / (column * (column + 1)).sqrt()


def expand_site(site: Site, free: Tensor, contrasts: Tensor) -> Tensor:
    """Expand a site's free values (batch, free class, size) to (batch, class or 1, size)."""
    if site.classes != "contrast":
        return free
    # With two classes the product is elementwise, which takes fewer torch calls than a matrix product.
    return contrasts.to(free) * free if free.shape[1] == 1 else contrasts.to(free) @ free


def expand_sites(submodel: Submodel, free: Params, batch_shape: torch.Size, G: int) -> Params:
    """Broadcast free values (..., free class, size) to ``batch_shape``, and expand them to a submodel's parameters."""
    params = {}
    for site in submodel.sites:
        shape = free[site.name].shape[-2:]
        flattened = free[site.name].expand(*batch_shape, *shape).reshape(batch_shape.numel(), *shape)
        params[site.name] = expand_site(site, flattened, get_contrasts(G).to(flattened.device))
    return params


def condition_prior(submodel: Submodel, name: str, prior: dist.TorchDistribution, free: Params, G: int) -> AffinePrior:
    """Return the distribution of the site ``name`` that has ``prior`` in the user's units, given the other sites."""
    batch_shape = torch.broadcast_shapes(*(value.shape[:-2] for value in free.values()))
    size = prior.batch_shape.numel()
    # The conversion is affine in the site, so its values at 0 and at the unit vectors determine it.
    basis = torch.eye(size + 1, dtype=torch.float64, device=free[name].device)[:, 1:]
    probes = {key: value.double()[..., None, :, :] for key, value in free.items()}
    probes[name] = basis.unflatten(1, prior.batch_shape)
    converted = submodel.to_user_scale(expand_sites(submodel, probes, batch_shape + (size + 1,), G))[name]  # noqa: RUF005
    converted = converted.reshape(*batch_shape, size + 1, size)
    return AffinePrior(prior, (converted[..., 1:, :] - converted[..., :1, :]).mT, converted[..., 0, :])


def sample_submodel(submodel: Submodel, G: int, overrides: Mapping[str, Any], is_flat: bool) -> Params:
    """Sample a submodel's sites, and return each one's free values (..., free class, size).

    Parameters
    ----------
    overrides
        Descriptions of priors, by site name, in the user's units unless they say otherwise.
    is_flat
        Whether only a network's weights have a prior.
    """
    free = {site.name: site.build_start(G) for site in submodel.sites}
    priors, user_names = {}, []
    for site in submodel.sites:
        if not free[site.name].numel() or site.role == "constant":
            continue
        name = f"{submodel.name}.{site.name}"
        description = overrides.get(name) or {"family": "Normal", "loc": site.center, "scale": site.prior_sd}
        priors[site.name] = build_prior(name, description, free[site.name].shape)
        if is_flat and site.role != "weight":
            # Masked, so that guides can draw starting values from it; by a tensor, so that the dtype is kept.
            priors[site.name] = priors[site.name].mask(torch.tensor(False))
        elif name in overrides and not description.get(STANDARDIZED):
            user_names.append(site.name)
    # A prior in the user's units follows the sites that its conversion depends on.
    converted = submodel.to_user_scale(expand_sites(submodel, free, torch.Size(), G)) if user_names else {}
    user_names = [name for name in converted if name in user_names]

    def build_site_prior(name: str) -> dist.TorchDistribution:
        return (
            condition_prior(submodel, name, priors[name], free, G) if name in user_names else priors[name].to_event(2)
        )

    if isinstance(submodel, Membership):
        return free | submodel.gate.with_priors({name: build_site_prior(name) for name in priors}).sample_params()
    for name in [*(name for name in priors if name not in user_names), *user_names]:
        free[name] = pyro.sample(f"{submodel.name}.{name}", build_site_prior(name))
    return free


def list_start_values(submodels: Sequence[Submodel], G: int) -> dict[str, Tensor]:
    """Return every site's starting value by its full name, with every class at the one-class value."""
    return {f"{submodel.name}.{site.name}": site.build_start(G) for submodel in submodels for site in submodel.sites}
