"""Censoring times from a cohort's empirical censoring distribution, for replicated data."""

import numpy as np
import torch
from torch import Tensor

from pyrojlcm.data.cohort import Events
from pyrojlcm.events.product_limit import estimate_kaplan_meier


class CensoringDistribution:
    """The Kaplan-Meier curve of the time from entry to censoring.

    A subject with an event is at risk of censoring at the time of that event. Draws beyond the end of the curve are the
    longest observed duration, or infinite if no subject was censored.
    """

    def __init__(self, events: Events) -> None:
        duration, is_censored = (events.time - events.entry).numpy(), (events.cause == 0).numpy()
        censoring_times, censored_counts = np.unique(duration[is_censored], return_counts=True)
        exit_counts = np.diff(np.searchsorted(np.sort(duration), censoring_times), append=len(duration))
        self.entry, self._cdf = events.entry, 1 - estimate_kaplan_meier(censored_counts, exit_counts)[0][1:]
        self._support = np.append(censoring_times, duration.max() if is_censored.any() else np.inf)

    def sample(self, batch_size: int, generator: torch.Generator | None) -> Tensor:
        """Draw censoring times (batch, subject)."""
        uniform = torch.rand(batch_size, len(self.entry), dtype=torch.float64, generator=generator).numpy()
        return self.entry + torch.from_numpy(self._support[np.searchsorted(self._cdf, uniform)])
