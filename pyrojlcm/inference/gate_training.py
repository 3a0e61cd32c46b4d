"""Choosing the scale of a gate's network weights by evidence, and counting the effective weights."""

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.backends.objective import Objective
from pyrojlcm.inference.curvature import invert_empirical_fisher, invert_regularized
from pyrojlcm.inference.quasi_newton import OptimizerState, run_bfgs
from pyrojlcm.models.layout import Layout

SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
MIN_LOG_BAYES_FACTOR = 1.0  # by which a gate must exceed one of a smaller scale
MAX_LOG_EVIDENCE_GAP = 7.0  # to the best candidate; within it, further training may change the selection
MIN_REASSIGNED_FRACTION = 0.03  # of subjects that must change class for a start to count as distinct
MIN_OUTCOME_REASSIGNED_FRACTION = 0.01  # the same, by the change in the outcomes' parameters alone
FISHER_SUBSAMPLE_SIZE = 2000  # subjects whose scores precondition the training
MAX_JOINT_TRAINING_SUBJECTS = 3000  # above it, hidden layers are not optimised jointly with the outcomes


def embed_in_network_layout(layout: Layout, base_layout: Layout, points: Tensor) -> Tensor:
    """Map points (batch, coordinate) of ``base_layout`` into ``layout``, with the network's scale at 0."""
    embedded = layout.pack(base_layout.unpack(points), len(points))
    return embedded.masked_fill(layout.get_site_mask(role="penalty"), 0.0)


def fit_constant_gate_start(objective: Objective, point: Tensor) -> tuple[Tensor, np.ndarray]:
    """Refit an optimum of the logistic gate with its slopes fixed at 0, as a second initial point for a network.

    A misspecified logistic gate biases the class assignments towards linear separability, so a network initialised
    there may gain no evidence. Returns the start (1, coordinate) and its change in the objective (1,),
    or empty arrays (0, ...) if the class assignments do not change.
    """
    model = objective.model
    gate_mask = model.layout.get_submodel_mask("membership")
    if not model.gate_slope_mask.any():
        return point[None][:0], np.zeros(0)
    constant_gate_objective = objective.replace_free_mask(objective.free & ~model.gate_slope_mask)
    start = point.masked_fill(gate_mask, 0.0)
    state = OptimizerState.from_points(start[None], invert_empirical_fisher(constant_gate_objective, start))
    run_bfgs(constant_gate_objective, state, 100, 0.01)
    # Training refits the gate, so with the same outcome parameters it would only repeat the training from ``point``.
    posteriors = objective.compute_class_posterior(
        torch.stack([state.tensor[0], point, torch.where(gate_mask, state.tensor[0], point)])
    )
    fraction, outcome_fraction = (posteriors[1:] - posteriors[0]).abs().sum(1).mean(1) / 2
    is_reassigned = (fraction > MIN_REASSIGNED_FRACTION) & (outcome_fraction > MIN_OUTCOME_REASSIGNED_FRACTION)
    state = state[(is_reassigned & ~objective.is_degenerate(state.tensor)).numpy()]
    return state.tensor, state.objective_values - objective.compute_value(point[None]).item()


def compute_weight_eigenvalues(objective: Objective, point: Tensor) -> Tensor:
    """Return the eigenvalues of the weights' information, relative to their penalty, other parameters profiled out.

    The information is the outer product of the scores: unlike the Hessian, it ignores inactive hidden units.
    """
    layout = objective.model.layout
    information = objective.compute_empirical_fisher(point)
    weight_mask = layout.get_site_mask(role="weight")[objective.free]
    nuisance_information = (
        information[~weight_mask][:, ~weight_mask] + layout.precision[objective.free][~weight_mask].diag()
    )
    cross_information = information[weight_mask][:, ~weight_mask]
    profiled = (
        information[weight_mask][:, weight_mask]
        - cross_information @ invert_regularized(nuisance_information, 1e-6) @ cross_information.T
    )
    prior_sd = torch.where(layout.precision > 0, layout.precision, 1.0)[objective.free][weight_mask].rsqrt()
    return torch.linalg.eigvalsh(prior_sd[:, None] * profiled * prior_sd).clamp(min=0)


def compute_effective_weights(objective: Objective, point: Tensor) -> float:
    """Return trace(H (H + P)^-1) over the weights."""
    eigenvalues = compute_weight_eigenvalues(build_gate_objective(objective, point), point)
    return (eigenvalues / (eigenvalues + 1)).sum().item()


def build_gate_objective(objective: Objective, point: Tensor) -> Objective:
    layout = objective.model.layout
    return objective.freeze_outcome_params(
        point, (objective.free | layout.get_site_mask(role="weight")) & layout.get_submodel_mask("membership")
    )


def train_network(
    screening_objective: Objective, point: Tensor, objective_gap: float, generator: torch.Generator
) -> tuple[Tensor, np.ndarray]:
    """Fit the gate at every scale, with other parameters fixed at ``point``, an optimum with the network at scale 0.

    Returns the candidates (candidate, coordinate) and their log Laplace evidence relative to ``point``. If the scale
    is estimated, ``point`` itself is the candidate of scale 0. ``objective_gap`` is its gap to the best optimum.
    """
    layout = screening_objective.model.layout
    gate_objective = build_gate_objective(screening_objective, point)
    float32_objective = build_gate_objective(screening_objective.to_float32(), point)
    weight_mask, scale_mask = layout.get_site_mask(role="weight"), layout.get_site_mask(role="penalty")
    points = point.repeat(len(SCALES) if scale_mask.any() else 3, 1)
    points[:, weight_mask] = 0.5 * torch.randn(
        len(points), int(weight_mask.sum()), dtype=torch.float64, generator=generator
    )
    if scale_mask.any():
        points[:, scale_mask] = points.new_tensor(SCALES)[:, None]

    state = OptimizerState.from_points(points, torch.zeros(layout.size, layout.size, dtype=torch.float64))
    fisher_objective = screening_objective.subsample_subjects(FISHER_SUBSAMPLE_SIZE, generator)
    if fisher_objective is screening_objective:
        fisher_objective = gate_objective
    else:
        fisher_objective.adapt(point)
        fisher_objective = build_gate_objective(fisher_objective, point)
    for iterations in (30, 60):
        state.inverse_hessian[:] = torch.stack(
            [
                invert_empirical_fisher(fisher_objective, candidate, screening_objective.size)
                for candidate in state.tensor
            ]
        ).numpy()
        run_bfgs(float32_objective, state, iterations, 0.003)

    def compute_log_evidence(candidate: Tensor) -> float:
        scale_prior = -layout.precision[scale_mask] @ (candidate - layout.center)[scale_mask].square() / 2
        return (
            gate_objective.compute_value(candidate[None])
            - scale_prior
            - compute_weight_eigenvalues(gate_objective, candidate).log1p().sum() / 2
        ).item()

    *trained, untrained = gate_objective.map_tasks(compute_log_evidence, [*state.tensor, point])
    log_bayes_factors = np.nan_to_num(trained, nan=-np.inf) - untrained
    if not scale_mask.any():
        return state.tensor, log_bayes_factors
    indices = _select_contenders(log_bayes_factors - objective_gap)
    if len(indices) and screening_objective.subject_count <= MAX_JOINT_TRAINING_SUBJECTS:
        # An unconverged BFGS path amplifies rounding errors to about 0.3 in log evidence; an optimum does not.
        candidate_state = state[indices]
        run_bfgs(gate_objective, candidate_state, 200, 1e-5)
        state.points[indices] = candidate_state.points
        log_bayes_factors[indices] = (
            np.nan_to_num(gate_objective.map_tasks(compute_log_evidence, candidate_state.tensor), nan=-np.inf)
            - untrained
        )
    return torch.cat([point[None], state.tensor]), np.append(0.0, log_bayes_factors)


def _select_contenders(log_bayes_factors: np.ndarray) -> np.ndarray:
    """Return the indices of the scales whose further training may change the choice, or none if it is clear.

    ``log_bayes_factors`` (scale,) are relative to the best optimum without a network.
    """
    best = log_bayes_factors.max()
    # Larger scales converge more slowly, so they continue whatever their gap.
    indices = np.arange((log_bayes_factors > best - MAX_LOG_EVIDENCE_GAP).argmax(), len(log_bayes_factors))
    is_clear = best < MIN_LOG_BAYES_FACTOR / 2 or (len(indices) == 1 and best > MAX_LOG_EVIDENCE_GAP)
    return indices[:0] if is_clear else indices


def select_candidate(scales: np.ndarray, log_evidence: np.ndarray) -> int:
    """Return the index of the chosen candidate, preferring a smaller scale within ``MIN_LOG_BAYES_FACTOR``."""
    selected = None
    for scale in np.unique(scales):
        best = int(np.where(scales == scale, log_evidence, -np.inf).argmax())
        if selected is None or log_evidence[best] > log_evidence[selected] + MIN_LOG_BAYES_FACTOR:
            selected = best
    assert selected is not None
    return selected


def complete_training(
    full_objective: Objective, screening_objective: Objective, point: Tensor
) -> tuple[Tensor, Tensor]:
    """Continue training the selected network on the full data; return the point and the mask of free coordinates.

    In a large cohort the penalty is so weak relative to the data that the hidden weights take hundreds of iterations
    along ill-conditioned directions, with no benefit. They are then frozen, and the output weights stay free.
    """
    layout = full_objective.model.layout
    state = OptimizerState.from_points(
        point[None],
        invert_empirical_fisher(build_gate_objective(screening_objective, point), point, full_objective.size),
    )
    run_bfgs(build_gate_objective(full_objective.to_float32(), point), state, 150, 1e-3)
    hidden_mask = layout.get_site_mask(role="weight", classes="common")
    freeze_hidden = full_objective.subject_count > MAX_JOINT_TRAINING_SUBJECTS and bool(
        layout.get_site_mask(role="weight", classes="contrast").any()
    )
    return state.tensor[0], full_objective.free & ~hidden_mask if freeze_hidden else full_objective.free
