"""The report's figures: their selection for a model, their captions, and their rendering as SVG."""

import io
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import matplotlib.style
from matplotlib.figure import Figure

from pyrojlcm.reporting import events, markers, membership, replicates, switching
from pyrojlcm.reporting.plot_context import MAX_SCATTER_SUBJECTS, PlotContext
from pyrojlcm.reporting.style import MAX_POINT_COUNT, AxesResult

# Text is not converted to paths, which is smaller, faster and editable. The fixed salt makes the file reproducible.
SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "pyrojlcm"}
# The browser draws the text. The last font only gives the layout a width for characters that DejaVu Sans lacks.
FONT_STYLE = {"font.family": ["sans-serif", "Last Resort High-Efficiency"]}
DOTS_PER_INCH = 170  # of the scatter plots, which are the only rasterised artists
_STYLE_LOCK = threading.Lock()  # matplotlib's style is process-wide


@dataclass(frozen=True)
class FigureSpec:
    """A figure to draw: ``plot`` takes a ``PlotContext`` and ``ax``."""

    chapter: str
    title: str
    caption: str
    plot: Callable[..., AxesResult]


@dataclass(frozen=True)
class RenderedFigure:
    title: str
    caption: str
    svg: bytes


def render_figure(spec: FigureSpec, context: PlotContext) -> RenderedFigure:
    """Render without pyplot, in matplotlib's default style regardless of the user's."""
    with _STYLE_LOCK, matplotlib.style.context(["default", SVG_STYLE, FONT_STYLE]):
        figure, buffer = Figure(), io.BytesIO()
        spec.plot(context, ax=figure)
        # Running the layout engine here avoids the extra draw that savefig would make for it.
        figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
        figure.set_layout_engine(None)
        figure.savefig(buffer, format="svg", dpi=DOTS_PER_INCH, metadata=dict.fromkeys(["Date", "Creator", "Type"]))
    return RenderedFigure(spec.title, spec.caption, buffer.getvalue())


def list_figures(context: PlotContext) -> Iterator[FigureSpec]:
    """List the figures that this model has, in the order of the page."""
    yield from _list_model_figures(context)
    if context.has_data:
        if len(context.classes) > 1:
            yield from _list_subject_figures(context)
        yield from _list_diagnostic_figures(context)


def _list_model_figures(context: PlotContext) -> Iterator[FigureSpec]:
    model, has_several_classes = context.record.model, len(context.classes) > 1
    if context.markers:
        yield FigureSpec("Classes", "Mean trajectories", _build_trajectory_caption(context), markers.trajectories)
    if context.causes:
        title = "Cumulative incidence" if len(context.causes) > 1 else "Survival"
        yield FigureSpec("Classes", title, _build_survival_caption(context), events.survival)
    if has_several_classes and model.membership.gate.label != "constant":
        caption = "The share of each class at each value of an input, averaged over the others, with 95% intervals."
        yield FigureSpec("Classes", "Class membership by covariate", caption, membership.gate)
    if model.profile:
        caption = "Each class's means and proportions, with 95% intervals."
        yield FigureSpec("Classes", "Covariate profiles", caption, membership.profiles)


def _list_subject_figures(context: PlotContext) -> Iterator[FigureSpec]:
    if context.has_switching:
        caption = (
            f"Left: the most probable paths of up to {switching.MAX_PATH_COUNT} subjects. Right: the classes' shares."
        )
        yield FigureSpec("Classes", "Classes over time", caption, switching.paths)
    caption = "Each bar shows one set of probabilities given all the data, with the assigned class at the bottom."
    yield FigureSpec("Classes", "Class probabilities", caption, membership.classification)
    if not context.record.model.options.needs_quadrature:  # too slow if each draw needs a quadrature
        caption = (
            f"Bars are 95% intervals for parameter uncertainty, in up to {membership.MAX_INTERVAL_COUNT} subjects."
        )
        yield FigureSpec("Classes", "Uncertainty of the assignment", caption, membership.membership)


def _list_diagnostic_figures(context: PlotContext) -> Iterator[FigureSpec]:
    if context.markers:
        caption = (
            "Left: each measurement against its prediction from the subject's own random effects. Right: the means of "
            "both over time, weighted by the probability of each class."
        )
        yield FigureSpec(
            "Checks", "Observed against predicted", caption + _describe_subsampling(context), markers.observed_predicted
        )
        caption = (
            "Subject-specific residuals should be level over time, and follow the line in the quantile plot. "
            "A slight rise with the prediction is usual, since random effects are shrunk."
        )
        yield FigureSpec("Checks", "Residuals", caption + _describe_subsampling(context), markers.residuals)
    if context.reports_predictive_checks:
        caption = "Observed statistics should mostly lie within the 95% bands of cohorts replicated from the model."
        yield FigureSpec("Checks", "Posterior predictive checks", caption, replicates.ppc)


def _build_trajectory_caption(context: PlotContext) -> str:
    caption = (
        "Each class's mean with its 95% interval, with covariates at their mean or most frequent level, over the time "
        "in which the class has measurements."
    )
    if not context.has_data:
        return caption
    return f"{caption} Points are measurements, coloured by the most probable class.{_describe_subsampling(context)}"


def _build_survival_caption(context: PlotContext) -> str:
    caption = (
        "Each class's fitted curve with its 95% interval, "
        + "for those who stay in the class, " * context.has_switching
    )
    if not context.has_data:
        return caption + "with covariates at their mean or most frequent level."
    return caption + (
        "averaged over its members' covariates. The steps are nonparametric estimates that weight each subject by its "
        "probability of the class."
    )


def _describe_subsampling(context: PlotContext) -> str:
    data = context.record.facts["data"]
    if data["subjects"] > MAX_SCATTER_SUBJECTS:
        return (
            f" Points are from {MAX_SCATTER_SUBJECTS:,} subjects taken at random, and at most "
            f"{MAX_POINT_COUNT:,} are shown."
        )
    return f" {MAX_POINT_COUNT:,} points, taken at random, are shown." * (
        max(data["measurements"].values()) > MAX_POINT_COUNT
    )
