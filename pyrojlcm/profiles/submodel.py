"""Baseline covariates whose distribution differs by class."""

from dataclasses import replace

import torch
from torch import Tensor

from pyrojlcm.common.warning_relay import emit_warning
from pyrojlcm.data.cohort import Cohort
from pyrojlcm.data.terms import Terms
from pyrojlcm.errors import DataError, DataWarning
from pyrojlcm.profiles.discrete import (
    MAX_PAIRWISE_BINARIES,
    Binaries,
    Categorical,
    PairwiseBinaries,
    encode_binary_indicators,
    encode_one_hot,
    learn_logits,
)
from pyrojlcm.profiles.normal import NormalCovariates
from pyrojlcm.profiles.shared_effect import SharedBinaries
from pyrojlcm.submodel.base import Flag, LatentDraws, Outcome, Params, Prepared, Scaling
from pyrojlcm.submodel.params import ModelParams
from pyrojlcm.submodel.tensor_ops import sum_tensors
from pyrojlcm.submodel.time_points import Occasions

MAX_CONTINUOUS = 30
MAX_ENTRY_CORRELATION = 0.995  # an age in integer years has at least this correlation with the exact entry age


class Profile(Outcome):
    """Normal, binary and categorical covariates. Missing values are integrated out.

    An observation is (subject, covariate): the continuous covariates, then each discrete covariate's level index,
    with NaN for missing.
    """

    name = kind = "profile"

    @staticmethod
    def learn(cohort: Cohort, terms: Terms, dependence: str, covariance: str) -> Scaling:
        if (count := len(terms.profile_continuous)) > MAX_CONTINUOUS:
            raise DataError(
                f"The profile has {count} continuous covariates, and each class would need their whole covariance "
                f"matrix. The limit is {MAX_CONTINUOUS}: keep the main ones, or use their principal components."
            )
        for name, column in zip(terms.profile_continuous, cohort.profile_continuous.T, strict=True):
            if len(column[~column.isnan()].unique()) < 2:
                raise DataError(f"Constant in the profile: {name!r}. Remove from the formula.")
            if cohort.events is not None and _is_collinear(column, cohort.events.entry):
                raise DataError(
                    f"The profile covariate {name!r} is the entry time, or linear in it. The likelihood is conditional "
                    "on the entry time, so it has no distribution by class: move it to membership, or remove it."
                )
        if dependence == "pairwise" and (count := len(_find_binary_columns(terms))) > MAX_PAIRWISE_BINARIES:
            emit_warning(
                f"The profile has {count} binary covariates, and profile_dependence='pairwise' correlates at most "
                f"{MAX_PAIRWISE_BINARIES}, so they are independent given the class. 'shared' has no such limit.",
                DataWarning,
            )
        columns = zip(cohort.profile_discrete.T, terms.profile_levels, strict=True)
        logits = [learn_logits(codes, len(levels)) for codes, (_, levels) in columns]
        return {"normal": NormalCovariates.learn(cohort.profile_continuous, covariance), "logits": logits}

    def __init__(self, terms: Terms, dependence: str, covariance: str, scaling: Scaling) -> None:
        self.normal = NormalCovariates(terms.profile_continuous, covariance, scaling["normal"])
        self.binary_columns = _find_binary_columns(terms)
        self.categoricals = {
            column: Categorical(name, levels, scaling["logits"][column])
            for column, (name, levels) in enumerate(terms.profile_levels)
            if column not in self.binary_columns
        }
        names = tuple(f"P({name}={levels[1]})" for name, levels in terms.profile_levels if len(levels) == 2)
        binary_scaling = {"logits": [scaling["logits"][column][0] for column in self.binary_columns]}
        self.shared: SharedBinaries | None = None
        self.binaries = Binaries(names, binary_scaling)
        if dependence == "shared" and names and len(names) + len(self.normal.names) > 1:
            self.binaries = self.shared = SharedBinaries(names, binary_scaling, self.normal)
        elif dependence == "pairwise" and 1 < len(names) <= MAX_PAIRWISE_BINARIES:
            self.binaries = PairwiseBinaries(names, binary_scaling)
        categoricals = self.categoricals.values()
        self.sites = (*self.normal.sites, *self.binaries.sites, *(categorical.site for categorical in categoricals))
        self.blocks = (*self.normal.blocks, *self.binaries.blocks, *(categorical.block for categorical in categoricals))

    def prepare(self, cohort: Cohort, occasions: Occasions | None = None) -> Prepared:
        prepared, codes = self.normal.prepare(cohort.profile_continuous), cohort.profile_discrete
        if self.binary_columns:
            prepared |= self.binaries.prepare(codes[:, self.binary_columns])
        if self.categoricals:
            levels = [
                encode_one_hot(codes[:, column], categorical.level_count).T
                for column, categorical in self.categoricals.items()
            ]
            prepared["levels"] = torch.cat(levels)
        return prepared

    def compute_log_density(self, params: Params, prepared: Prepared) -> Tensor:
        factors = []
        if self.shared and self.normal.names:
            factors.append(self.shared.compute_log_joint(params, prepared))
        else:
            if self.normal.names:
                whitener, log_constant = self.normal.compute_whitener(params, prepared)
                factors.append(
                    self.normal.compute_log_density(
                        self.normal.compute_residual_map(params, whitener), log_constant, prepared
                    )
                )
            if self.binary_columns:
                factors.append(self.binaries.compute_log_density(params, prepared))
        if self.categoricals:
            log_probs = [categorical.compute_log_probs(params) for categorical in self.categoricals.values()]
            factors.append(torch.cat(log_probs, -1) @ prepared["levels"])
        return sum_tensors(factors)

    def compute_standardized_moments(self, params: Params, indices: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the moments of the continuous covariates at ``indices``, standardized by the cohort's mean and SD.

        Returns
        -------
        mean : (batch, class, covariate, 1)
        covariance : (batch, class, covariate, covariate), which includes the shared effect's contribution
        loading : (batch, class or 1, covariate, 1), their covariance with the shared effect
        """
        mean, covariance = self.normal.compute_standardized_moments(params)
        loading = (
            params["loadings"] @ self.normal.correlation_tril.T.to(mean) if self.shared else torch.zeros_like(mean)
        )
        mean, loading = mean[..., indices, None], loading[..., indices, None]
        return mean, covariance[..., indices, :][..., indices] + loading @ loading.mT, loading

    def compute_cell_log_probs(
        self, params: Params, codes: Tensor, effect: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Return the log probabilities (batch, class, cell) of codes (cell, discrete covariate); -1 is summed over.

        Given the shared effect's mean and SD (batch, class, cell or 1, ...), the result has their last axes.
        """
        logits = params["logits"]
        total = logits.new_zeros(*logits.shape[:2], len(codes))
        for column, categorical in self.categoricals.items():
            levels = encode_one_hot(codes[:, column], categorical.level_count).T.to(logits)
            total = total + categorical.compute_log_probs(params) @ levels
        binary_indicators = encode_binary_indicators(codes[:, self.binary_columns]).to(logits)
        if self.shared and effect:
            return total[..., None, None] + self.shared.compute_conditional_cell_log_probs(
                params, binary_indicators, *effect
            )
        return total + self.binaries.compute_cell_log_probs(params, binary_indicators) if self.binary_columns else total

    def get_observed(self, cohort: Cohort) -> Tensor:
        codes = cohort.profile_discrete
        return torch.cat([cohort.profile_continuous, torch.where(codes < 0, torch.nan, codes.double())], 1)

    def with_observed(self, cohort: Cohort, observed: Tensor) -> Cohort:
        """Replace the profile only: the covariates of the hazard, the gate and the markers are unchanged."""
        size = len(self.normal.names)
        codes = observed[:, size:].nan_to_num(-1).long()
        return replace(cohort, profile_continuous=observed[:, :size], profile_discrete=codes)

    def sample(
        self, params: ModelParams, design: Cohort, latent: LatentDraws, generator: torch.Generator | None
    ) -> Tensor:
        """Draw (batch, subject, covariate), missing where the cohort's are."""
        cohort, classes, profile_params = design, latent.classes, params[self.name]
        continuous = self.normal.sample(profile_params, classes, generator)
        codes = continuous.new_zeros(*classes.shape, cohort.profile_discrete.shape[1])
        if self.shared:
            shift, codes[..., self.binary_columns] = self.shared.sample_with_shift(profile_params, classes, generator)
            continuous = continuous + shift
        else:
            codes[..., self.binary_columns] = self.binaries.sample(profile_params, classes, generator)
        for column, categorical in self.categoricals.items():
            codes[..., column] = categorical.sample(profile_params, classes, generator)
        return torch.cat([continuous, codes], 2).masked_fill(self.get_observed(cohort).isnan(), torch.nan)

    def to_natural(self, params: Params) -> Params:
        natural = self.binaries.to_natural(params)
        for categorical in self.categoricals.values():
            natural |= categorical.to_natural(params)
        return natural | self.normal.to_natural(params, natural.get("loading"))

    def to_user_scale(self, params: Params) -> Params:
        return self.normal.to_user_scale(params) | (
            {"loadings": self.shared.compute_loading(params)} if self.shared else {}
        )

    def from_natural(self, natural: Params) -> Params:
        params = self.binaries.from_natural(natural)
        for categorical in self.categoricals.values():
            params |= categorical.from_natural(natural)
        return params | self.normal.from_natural(natural, natural.get("loading"))

    def canonicalize(self, params: Params) -> Params:
        return self.shared.canonicalize(params) if self.shared else params

    def detect_collapse(self, params: Params, cohort: Cohort, posterior: Tensor) -> Tensor:
        return self.normal.detect_collapse(params, posterior)

    def explain_collapse(self, cohort: Cohort) -> str:
        if not self.normal.names:
            return ""
        counts = [len(column[~column.isnan()].unique()) for column in cohort.profile_continuous.T]
        return (
            f"The profile covariate {self.normal.names[counts.index(min(counts))]!r} has {min(counts)} distinct "
            "values, and a class can narrow onto tied ones: make such a covariate categorical."
        )

    def collect_flags(self, params: Params, cohort: Cohort, posterior: Tensor) -> list[Flag]:
        return self.normal.collect_flags(params) + self.binaries.collect_flags(params, self.prepare(cohort))


def _is_collinear(column: Tensor, entry: Tensor) -> bool:
    is_known = ~column.isnan()
    return bool(torch.stack([column[is_known], entry[is_known]]).corrcoef()[0, 1].abs() > MAX_ENTRY_CORRELATION)


def _find_binary_columns(terms: Terms) -> list[int]:
    return [column for column, (_, levels) in enumerate(terms.profile_levels) if len(levels) == 2]
