"""Draws of a variational guide that is fitted around the best optimum."""

import torch

from pyrojlcm.common.progress import create_progress_bar
from pyrojlcm.diagnostics.arviz_bridge import compute_pareto_k, get_pareto_k_threshold
from pyrojlcm.estimates.record import Record
from pyrojlcm.inference.optimum import Optimum
from pyrojlcm.inference.reparameterization import WhitenedPosterior
from pyrojlcm.inference.variational import STEP_COUNT, GuideFactory, classify_guide, sample_guide, sample_laplace
from pyrojlcm.models.joint import JointModel
from pyrojlcm.posterior.base import LaplaceStart
from pyrojlcm.submodel.base import Flag

DEFAULT_DRAW_COUNT, MIN_DRAW_COUNT = 4000, 100  # Pareto's k needs a tail to fit


def approximate_posterior(
    model: JointModel,
    record: Record,
    optimum: Optimum,
    *,
    guide_factory: GuideFactory,
    draws: int | None,
    generator: torch.Generator,
    progress: bool | None,
) -> Record:
    """Return a record of ``draws`` independent draws of the fitted guide, as one chain."""
    start, draw_count = LaplaceStart(model, record, optimum), draws or DEFAULT_DRAW_COUNT
    posterior, mode, covariance = start.posterior, start.mode, start.covariance
    is_laplace = classify_guide(guide_factory) == "laplace"
    if is_laplace and posterior.network_mask.any():
        mode, covariance = posterior.fit_laplace(posterior.base_point, fix_network=False)
    target = WhitenedPosterior(posterior, mode, torch.linalg.cholesky(covariance))
    if is_laplace:
        positions, log_weights, name = sample_laplace(target, draw_count, generator)
    else:
        with create_progress_bar(f"Fitting the guide, G={model.G}", STEP_COUNT, progress, " steps") as bar:
            positions, log_weights, name = sample_guide(target, guide_factory, draw_count, generator, bar)
    pareto_k, threshold = compute_pareto_k(log_weights.numpy()), get_pareto_k_threshold(draw_count)
    converged = bool(pareto_k <= threshold)
    message = (
        f"The guide {name} does not approximate the posterior well: Pareto's k is {pareto_k:.2f} (at most "
        f"{threshold:.2f} passes), so the intervals may be too narrow. Leave guide out to sample the posterior."
    )
    estimation = {
        "method": "variational",
        "guide": name,
        "converged": converged,
        "pareto_k": pareto_k,
        "lines": [["Draws", f"{draw_count} from {name}"], ["Diagnostics", f"Pareto k {pareto_k:.2f}"]],
    }
    points = start.relabel(start.posterior.to_points(positions))[None]
    return start.build_record(points, {}, estimation, [] if converged else [Flag("not converged", message)])
