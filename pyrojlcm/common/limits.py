"""Size limits, well above real use, which are checked before any work is done."""

from pyrojlcm.errors import DataError

MAX_DRAWS = 100_000
MAX_CLASSES = 20
MAX_MARKERS = 20
MAX_CAUSES = 10
MAX_RANDOM_EFFECTS = 12  # per marker
MAX_TERMS = 200  # design columns per formula
MAX_TERM_PRODUCTS = 25 * MAX_TERMS  # formed while a formula is expanded, before duplicates merge
MAX_FORMULA_LENGTH = 5_000  # characters
MAX_NESTING = 20  # brackets inside brackets
MAX_BASIS_SIZE = 30  # columns of one spline or polynomial
MAX_SAVED_BYTES = 4 * 10**9  # a saved model, uncompressed
MAX_SAVED_JSON_BYTES = 250 * 10**6  # its JSON entries; JSON takes many times its size in memory


def require_at_most(count: float, limit: int, description: str, hint: str = "Simplify the model.") -> None:
    """Raise a DataError that names ``description`` and ``limit`` if ``count`` exceeds it."""
    if count > limit:
        raise DataError(f"Too many {description}: {count:.0f}, and the limit is {limit}. {hint}")
