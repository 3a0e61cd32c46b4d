"""The hazard's design as a function of the profile covariates, which delayed entry integrates over."""

import math
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.common.messages import format_values
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.encoder import Encoder
from pyrojlcm.errors import DataError
from pyrojlcm.profiles.normal import NormalCovariates


class ProfileHazardDesign:
    """The design as ``offsets[cell] + slopes[cell] @ standardized continuous covariates``.

    A cell is one combination of levels of the discrete profile covariates that are in the hazard.

    Attributes
    ----------
    continuous, discrete : list of int
        The indices of the profile's continuous and discrete covariates that are in the hazard.
    """

    def __init__(self, encoder: Encoder, normal: NormalCovariates) -> None:
        self._columns, self._normal, self._terms = encoder.model_columns, normal, encoder.terms
        self._hazard_columns = self._columns.specification.hazard_columns
        self.continuous = [index for index, name in enumerate(normal.names) if name in self._hazard_columns]
        names = [name for name, _ in self._terms.profile_levels]
        self.discrete = [index for index, name in enumerate(names) if name in self._hazard_columns]
        self.level_counts = [len(self._terms.profile_levels[index][1]) for index in self.discrete]
        self.cell_count = math.prod(self.level_counts)

    def enumerate_cells(self) -> Tensor:
        """Return the codes (cell, discrete covariate), which are -1 for covariates that are not in the hazard."""
        codes = torch.full((self.cell_count, len(self._terms.profile_levels)), -1)
        codes[:, self.discrete] = torch.tensor(list(product(*map(range, self.level_counts))), dtype=torch.int64)
        return codes

    def evaluate(self, cohort: Cohort, offsets: Tensor, slopes: Tensor, covariates: Tensor) -> Tensor:
        """Return the design (subject, term) at profile values (subject, covariate), from ``linearize``'s results."""
        subjects, cells = torch.arange(len(cohort)), torch.zeros(len(cohort), dtype=torch.int64)
        for index, level_count in zip(self.discrete, self.level_counts, strict=True):
            cells = cells * level_count + covariates[:, len(self._normal.names) + index].long()
        standardized = ((covariates[:, : len(self._normal.names)] - self._normal.center) / self._normal.sd).T
        slopes = slopes.expand(-1, *offsets.shape)[:, cells, subjects]
        return offsets[cells, subjects] + (standardized[self.continuous, :, None] * slopes).sum(0)

    def linearize(self, cohort: Cohort) -> tuple[Tensor, Tensor]:
        """Return offsets (cell, subject, term) and slopes (covariate, cell or 1, subject or 1, term).

        Raises
        ------
        DataError
            If a term is not linear in the continuous profile covariates.
        """
        size = len(self.continuous)
        # The cohort's mean, a unit step in each covariate, and two points that test linearity.
        probes = np.vstack([np.zeros(size), np.eye(size), np.linspace(1.7, 2.3, size), np.linspace(-2.1, -1.3, size)])
        try:
            designs = torch.stack([self._build_design(cohort, probe) for probe in probes[: None if size else 1]])
        except DataError as error:
            raise self._build_nonlinear_error("A term") from error
        offsets, slopes = designs[0], designs[1 : 1 + size] - designs[0]
        tolerance = 1e-9 * designs.abs().amax((0, 1, 2))
        if size:
            expected = offsets + torch.tensordot(torch.from_numpy(probes[-2:]), slopes, 1)
            is_nonlinear = ((designs[-2:] - expected).abs() > tolerance).flatten(0, 2).any(0)
            observed = torch.cat([cohort.profile_continuous, cohort.profile_discrete], 1)
            is_nonlinear |= ((self.evaluate(cohort, offsets, slopes, observed) - cohort.hazard).abs() > tolerance).any(
                0
            )
            if is_nonlinear.any():
                names = [self._terms.hazard[index].name for index in is_nonlinear.nonzero()[:, 0]]
                raise self._build_nonlinear_error(f"The term {format_values(names)}")
        for dim in (1, 2):
            if ((slopes - slopes.narrow(dim, 0, 1)).abs() <= tolerance).all():
                slopes = slopes.narrow(dim, 0, 1)
        return offsets, slopes

    def _build_design(self, cohort: Cohort, standardized: np.ndarray) -> Tensor:
        """Return the design (cell, subject, term) with the continuous covariates at ``standardized``."""
        cells, subject_count = self.enumerate_cells().numpy(), len(cohort)
        subjects = np.tile(np.arange(subject_count), len(cells))
        table = {}
        for name in self._hazard_columns:
            column = cohort.baseline[name]
            table[name] = (column.array if column.dtype == "category" else column.to_numpy())[subjects]
        for index, value in zip(self.continuous, standardized, strict=True):
            value = self._normal.center[index].item() + value * self._normal.sd[index].item()
            table[self._normal.names[index]] = np.full(len(subjects), value)
        for index in self.discrete:
            name = self._terms.profile_levels[index][0]
            summary, codes = self._columns.summaries[name], cells[:, index].repeat(subject_count)
            levels = summary.levels
            table[name] = pd.Categorical.from_codes(codes, levels) if levels else np.array(summary.values)[codes]
        design = self._columns.build_hazard_design(table, len(subjects), lambda _: "the profile's distribution")
        return torch.from_numpy(design).unflatten(0, (len(cells), subject_count))

    def _build_nonlinear_error(self, subject: str) -> DataError:
        names = format_values(self._normal.names[index] for index in self.continuous)
        return DataError(
            f"{subject} of the survival formula is not linear in the profile covariates {names}. With delayed entry "
            "the survival to entry is averaged over their normal distribution, which requires linear terms. Add the "
            "transformed covariate as a column and use it in both formulas, or move the covariate to membership."
        )
