"""The priors in effect, expressed in the user's units."""

from collections.abc import Mapping
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrojlcm.models.layout import Layout, Slot
from pyrojlcm.models.priors import FAMILIES, STANDARDIZED, build_prior, describe_prior


class Priors(dict[str, dist.TorchDistribution]):
    """Pyro distributions by site name, in the user's units, each of batch shape (class, term).

    A default prior is defined on the standardized scale, so its entry is its marginal distribution in the user's units.

    Attributes
    ----------
    terms : dict
        The names of each site's elements, where it has any.
    approximate : set
        The sites whose entry is a linearization, because their conversion to the user's units is nonlinear.
    """

    def __init__(self) -> None:
        self.terms: dict[str, tuple[str, ...]] = {}
        self.approximate: set[str] = set()

    def format_rows(self) -> list[tuple[str, str]]:
        """Return (name, distribution) as text, with one row for each named term."""
        rows = []
        for name, prior in self.items():
            family, terms = type(prior).__name__, self.terms.get(name)
            columns = {f"{name}[{term}]": index for index, term in enumerate(terms)} if terms else {name: slice(None)}
            for label, column in columns.items():
                parameters = ", ".join(_format_numbers(getattr(prior, key)[:, column]) for key in FAMILIES[family])
                rows.append((label, f"{family}({parameters})" + " approximately" * (name in self.approximate)))
        return rows

    def __repr__(self) -> str:
        rows = self.format_rows()
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(f"{name:<{width}} ~ {text}" for name, text in rows) or "No priors: every parameter is flat."


def summarize_priors(layout: Layout) -> Priors:
    """Return the priors in effect in the user's units."""
    priors, slots = Priors(), [slot for slot in layout.sampled if slot.name in layout.priors]
    loc, factor = _compute_standardized_moments(layout)
    noise = torch.randn(layout.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    # Directional derivatives at the start: towards the prior's center, along its factor, and in a test direction.
    directions = torch.cat([torch.stack([loc - layout.start, 0.1 * noise]), factor.T])
    step = 1e-5
    forward, backward = (layout.to_user_scale(layout.start + sign * step * directions) for sign in (1, -1))
    at_start, at_test = (layout.to_user_scale((layout.start + size * noise)[None]) for size in (0.0, 0.1))
    for slot in slots:
        name, prior = slot.name, layout.priors[slot.name]
        priors.terms[name] = slot.site.terms
        if name in at_start and slot not in layout.user_scale_slots:
            slopes = (forward[name] - backward[name]) / (2 * step)
            scale = slopes[2:].square().sum(0).sqrt()
            center = at_start[name][0] + slopes[0]
            center = center.where(center.abs() > 1e-6 * scale, 0.0)
            prior = build_prior(name, describe_prior(name, prior) | {"loc": center, "scale": scale}, slot.shape)
            if ((at_test[name] - at_start[name] - slopes[1]).abs() > 1e-6 * scale).any():
                priors.approximate.add(name)
        priors[name] = prior
    return priors


def drop_default_priors(given: Mapping[str, dict[str, Any]], default_layout: Layout) -> dict[str, dict[str, Any]]:
    """Return the descriptions in ``given`` that differ from the marginals of the default priors."""
    defaults = summarize_priors(default_layout)

    def is_default(name: str, description: dict[str, Any]) -> bool:
        if name not in defaults or description["family"] != "Normal" or description.get(STANDARDIZED):
            return False
        default: Any = defaults[name]
        prior: Any = build_prior(name, description, default.batch_shape)
        gap = torch.maximum((prior.loc - default.loc).abs(), (prior.scale - default.scale).abs())
        return bool((gap < 1e-7 * default.scale).all())

    return {name: description for name, description in given.items() if not is_default(name, description)}


def _compute_standardized_moments(layout: Layout) -> tuple[Tensor, Tensor]:
    """Return the priors' locations (coordinate,) and a factor (coordinate, coordinate) of their scale matrix."""
    loc, factor = layout.start.clone(), torch.zeros(layout.size, layout.size, dtype=torch.float64)

    def assign(slot: Slot, inverse: Tensor, offset: Tensor | float) -> None:
        prior: Any = layout.proper_priors[slot.name]
        loc[slot.span] = inverse @ (prior.loc.flatten() - offset)
        factor[slot.span, slot.span] = inverse * prior.scale.flatten()

    for slot in layout.sampled:
        assign(slot, torch.eye(slot.length, dtype=torch.float64), 0.0)
    for slot in layout.user_scale_slots:
        conditional = layout.condition_prior(slot, loc)
        assign(slot, torch.linalg.inv(conditional.matrix), conditional.offset)
    return loc, factor


def _format_numbers(numbers: Tensor) -> str:
    texts = [f"{number:.3g}" for number in numbers.flatten().tolist()]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
