"""``Fit.plot``, and ``criteria`` for the table of ``select``."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate

from pyrojlcm.estimates.record import Record
from pyrojlcm.reporting import events, markers, membership, replicates, switching
from pyrojlcm.reporting.forecasts import accuracy, calibration, prediction
from pyrojlcm.reporting.plot_context import PlotContext
from pyrojlcm.reporting.selection import criteria
from pyrojlcm.reporting.style import AxesResult

__all__ = ["Plots", "accuracy", "calibration", "criteria"]


def _wrap_as_method[**Arguments](
    plot: Callable[Concatenate[PlotContext, Arguments], AxesResult],
) -> Callable[Concatenate[Plots, Arguments], AxesResult]:
    @wraps(plot)
    def method(self: Plots, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> AxesResult:
        return plot(self._context, *args, **kwargs)

    return method


class Plots:
    """A fit's plots, in which a class always has the same colour.

    Each takes ``ax``: one matplotlib axes per panel, or an empty figure for them; by default a new figure.
    Each returns its axes, as an array if there are several. ``level`` is the coverage of the intervals.
    """

    def __init__(self, record: Record) -> None:
        self._context = PlotContext(record)

    def __repr__(self) -> str:
        return f"<Plots: {', '.join(f'{name}()' for name in vars(Plots) if not name.startswith('_'))}>"

    trajectories = _wrap_as_method(markers.trajectories)
    survival = _wrap_as_method(events.survival)
    observed_predicted = _wrap_as_method(markers.observed_predicted)
    residuals = _wrap_as_method(markers.residuals)
    profiles = _wrap_as_method(membership.profiles)
    paths = _wrap_as_method(switching.paths)
    ppc = _wrap_as_method(replicates.ppc)
    gate = _wrap_as_method(membership.gate)
    classification = _wrap_as_method(membership.classification)
    membership = _wrap_as_method(membership.membership)
    prediction = _wrap_as_method(prediction)
    accuracy = staticmethod(accuracy)
    calibration = staticmethod(calibration)
