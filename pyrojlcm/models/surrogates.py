"""Models without quadrature, whose optima initialize a model that needs it."""

from dataclasses import replace
from typing import Any

from pyrojlcm.errors import DataError
from pyrojlcm.marginalization.variational import VariationalIntegrator
from pyrojlcm.models.joint import JointModel
from pyrojlcm.models.labels import find_label_indices


class SurrogateModel(JointModel):
    """A switching model without association, fitted by maximizing its variational lower bound."""

    switching_integrator = VariationalIntegrator

    def build_variant(self, G: int | None = None, **options: Any) -> JointModel:
        return super().build_variant(G, **options | {"switching": None})


def build_initialization_models(model: JointModel) -> list[JointModel]:
    """Return the models to optimize first; empty if ``model`` needs no quadrature and is optimized directly."""
    if not model.options.needs_quadrature:
        return []
    base_options = replace(model.options, association=None, mode="map", fixed={})
    static_model = _build_reduced_model(JointModel, model, replace(base_options, switching=None))
    if not model.options.switching or model.G == 1:
        return [static_model]
    surrogate_model = _build_reduced_model(SurrogateModel, model, base_options)
    return [surrogate_model, static_model] if model.options.switching == "sticky" else [surrogate_model]


def _build_reduced_model(model_class: type[JointModel], model: JointModel, options: Any) -> JointModel:
    """Build a ``model_class`` with ``options``, keeping the fixed parameters of ``model`` that exist in it."""
    reduced_model, fixed = model_class(model.encoder, options, model.G, model.scaling), {}
    for key, value in model.options.fixed.items():
        try:
            find_label_indices(reduced_model.labels, key, "fixed")
        except DataError:
            continue
        fixed[key] = value
    return model_class(model.encoder, replace(options, fixed=fixed), model.G, model.scaling) if fixed else reduced_model
