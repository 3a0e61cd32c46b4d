"""Starting points for G classes, derived from the one-class fit independently of the submodels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.backends.objective import Objective
from pyrojlcm.inference.curvature import embed_matrix, invert_regularized
from pyrojlcm.inference.quasi_newton import OptimizerState, run_bfgs
from pyrojlcm.models.layout import Layout

PILOT_SUBJECT_COUNT = 4000  # subjects in the one-class fit
PERTURBATION_SCALE_RANGE = (0.3, 0.8)  # in units of one subject's influence
MAX_PERTURBATION = 1.5  # in standardised units


@dataclass(frozen=True)
class OneClassFit:
    """The one-class fit, and one subject's information (free, free) about it."""

    objective: Objective
    point: Tensor
    information: Tensor

    @classmethod
    def fit(cls, full_objective: Objective, generator: torch.Generator) -> OneClassFit:
        model = full_objective.model.build_variant(G=1, mode="map", fixed={})
        objective = full_objective.subsample_subjects(PILOT_SUBJECT_COUNT, generator).build_variant(model)
        inverse_information = invert_regularized(
            objective.compute_empirical_fisher(model.layout.start), 0.05 * objective.size
        )
        state = OptimizerState.from_points(model.layout.start[None], embed_matrix(inverse_information, objective.free))
        run_bfgs(objective, state, 200, 0.01)
        point = state.tensor[0]
        return cls(objective, point, objective.compute_information(point) / objective.size)

    def compute_influence(self, subject_objective: Objective, coordinates: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return each subject's influence on ``coordinates`` (coordinate, subject), and its overall norm (subject,)."""
        is_same_cohort = subject_objective.cohort is self.objective.cohort
        objective = self.objective if is_same_cohort else subject_objective.build_variant(self.objective.model)
        inverse_information = invert_regularized(self.information, 0.02)

        def summarize_scores(scores: Tensor) -> Tensor:
            influence = inverse_information @ scores
            return torch.cat(
                [influence[coordinates], (influence * scores).sum(0, True).nan_to_num(0.0, 0.0, 0.0).sqrt()]
            )

        summaries = torch.cat(objective.map_scores(self.point, summarize_scores), 1)
        return summaries[:-1], summaries[-1]

    def subsample(self, full_objective: Objective, size: int, generator: torch.Generator) -> Objective:
        """Return the objective of about ``size`` weighted subjects, oversampling outliers to retain rare classes."""
        importance = self.compute_influence(full_objective, slice(0))[1].square()
        importance = 1 + (importance / importance.mean()).clamp(max=30)
        inclusion_probability = (importance * size / importance.sum()).clamp(max=1)
        subject_indices = (
            torch.rand(len(inclusion_probability), dtype=torch.float64, generator=generator) < inclusion_probability
        ).nonzero()[:, 0]
        return full_objective.take_subjects(subject_indices, 1 / inclusion_probability[subject_indices])


class StartInitializer:
    """Draws starts for one model.

    A class's parameters are perturbed by about one subject's influence, so that the perturbations have a suitable
    size and direction in any submodel.
    """

    def __init__(self, layout: Layout, one_class: OneClassFit, generator: torch.Generator) -> None:
        self.layout, self.one_class, self.generator = layout, one_class, generator
        one_class_objective = one_class.objective
        class_indices = layout.get_class_indices(one_class_objective.model.layout)
        self.center = layout.start.clone()
        self.center[class_indices] = one_class.point
        self.class_indices = class_indices[:, one_class_objective.free]
        self.specific = layout.get_site_mask(classes="each")[self.class_indices[0]]
        self.contrast = layout.get_site_mask(classes="contrast", role="parameter")
        self.covariance = invert_regularized(one_class.information[self.specific][:, self.specific], 0.02)

    def compute_initial_inverse_hessian(self, objective: Objective) -> Tensor:
        """Return the initial inverse Hessian: that of equal-sized classes with known membership."""
        class_size = objective.size / self.layout.G
        information = torch.diag(self.contrast * class_size + self.layout.precision).double()
        subject_information = torch.linalg.inv(invert_regularized(self.one_class.information, 0.02))
        for class_indices in self.class_indices:
            information[class_indices[:, None], class_indices] += class_size * subject_information
        return embed_matrix(invert_regularized(information[objective.free][:, objective.free], 0.1), objective.free)

    def _draw_normal(self, *shape: int) -> Tensor:
        return torch.randn(*shape, dtype=torch.float64, generator=self.generator)

    def _draw_perturbations(self, count: int) -> Tensor:
        """Return random perturbations (count, class, specific coordinate)."""
        scale = torch.empty(count, 1, 1, dtype=torch.float64).uniform_(
            *PERTURBATION_SCALE_RANGE, generator=self.generator
        )
        return (
            scale
            * self._draw_normal(count, self.layout.G, len(self.covariance))
            @ torch.linalg.cholesky(self.covariance).T
        )

    def _perturb_points(self, points: Tensor, perturbations: Tensor) -> Tensor:
        points = points.expand(len(perturbations), -1).clone()
        points[:, self.class_indices[:, self.specific]] += perturbations
        return points

    def draw_random_starts(self, count: int) -> Tensor:
        """Return random starts (count, coordinate) around the one-class fit."""
        return self._perturb_points(
            self.center, self._draw_perturbations(count).clamp(-MAX_PERTURBATION, MAX_PERTURBATION)
        ) + 0.3 * self.contrast * self._draw_normal(count, len(self.center))

    def draw_perturbed_starts(self, points: Tensor, count: int, scale: float) -> Tensor:
        """Return ``count`` starts around each of ``points`` (point, coordinate)."""
        return self._perturb_points(points.repeat(count, 1), scale * self._draw_perturbations(count * len(points)))

    def draw_split_merge_starts(self, point: Tensor, count: int) -> Tensor:
        """Return starts in which one class of ``point`` is removed, and another is split in two."""
        G = self.layout.G
        pairs = (~torch.eye(G, dtype=torch.bool)).nonzero()
        dropped, split = pairs[torch.randperm(max(count, len(pairs)), generator=self.generator)[:count] % len(pairs)].T
        order, start_indices = torch.arange(G).repeat(count, 1), torch.arange(count)
        order[start_indices, dropped] = split
        split_offset = (0.6 * self._draw_perturbations(count)[:, 0]).clamp(-MAX_PERTURBATION, MAX_PERTURBATION)
        perturbations = torch.zeros(count, G, split_offset.shape[1], dtype=torch.float64)
        perturbations[start_indices, dropped], perturbations[start_indices, split] = split_offset, -split_offset
        return self._perturb_points(self.layout.permute(point.expand(count, -1), order), perturbations)

    def draw_outlier_starts(self, count: int, subject_objective: Objective) -> Tensor:
        """Return starts with one class centred on an outlying subject: random starts miss a rare, distant class."""
        if not count:
            return self.center[None][:0]
        influence, distances = self.one_class.compute_influence(subject_objective, self.specific)
        subject_indices = torch.multinomial(
            distances.square() + 1e-9, count, replacement=True, generator=self.generator
        )
        perturbations = self._draw_perturbations(count).clamp(-MAX_PERTURBATION, MAX_PERTURBATION)
        perturbations[:, -1] = influence[:, subject_indices].T.clamp(-5, 5)
        return self._perturb_points(self.center, perturbations)
