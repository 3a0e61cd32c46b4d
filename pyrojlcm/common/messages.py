"""Formatting of counts, values and suggestions in errors and warnings."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice


def format_count(count: int, noun: str) -> str:
    """Return ``count`` with the singular or plural of ``noun``: ``"1 row"``, ``"3 rows"``."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_values(values: Iterable, max_count: int = 5) -> str:
    """Return the first ``max_count`` values, comma-separated, with strings in quotes."""
    texts = [repr(str(value)) if isinstance(value, str) else str(value) for value in islice(values, max_count + 1)]
    return ", ".join([*texts[:max_count], "..."] if len(texts) > max_count else texts)


def format_suggestion(name: str, choices: Iterable) -> str:
    """Return a question that suggests the choice closest to ``name``, or an empty string if none is close."""
    by_lower_case = {str(choice).lower(): choice for choice in choices}
    nearest = get_close_matches(name.lower(), list(by_lower_case), n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
