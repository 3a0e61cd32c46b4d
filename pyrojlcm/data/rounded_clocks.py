"""Reject a step in the hazard on a column that rounding has made only nearly linear in time."""

from pyrojlcm.data.columns import is_categorical
from pyrojlcm.data.model_columns import ModelColumns
from pyrojlcm.data.rows import Rows
from pyrojlcm.data.summaries import fit_common_line
from pyrojlcm.data.time_expressions import is_piecewise_constant
from pyrojlcm.errors import DataError

_MAX_ROUNDING_ERROR = 0.03  # of the largest change within a subject: ages in tenths of a year, over 4 years


def require_exact_clocks(rows: Rows, model: ModelColumns) -> None:
    """Reject ``varying(I(age >= onset_age))`` with a rounded ``age``, which would move the step to the next visit."""
    time = model.specification.time
    for factor in (factor for term in model.specification.hazard for factor in term.factors):
        for name in factor.columns:
            summary, column = model.summaries[name], rows.columns[name]
            if not summary.changes or summary.slope or summary.values or is_categorical(column):
                continue
            if is_piecewise_constant(factor, {name}) and (
                slope := fit_common_line(rows, column, _MAX_ROUNDING_ERROR)[0]
            ):
                raise DataError(
                    f"Column {name!r} is linear in {time!r} except for rounding, so {factor.label!r} would change at "
                    f"the next visit instead of at its true time. Compute {name!r} without rounding, as its value at "
                    f"time 0 plus {slope:.3g} * {time}."
                )
