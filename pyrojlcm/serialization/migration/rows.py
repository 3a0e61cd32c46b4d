"""Format 1 to 2: saved rows and data arguments."""

from typing import Any


def migrate_rows(members: dict[str, Any]) -> None:
    """Convert the members of a format 1 file in place."""
    state = members["model.json"]["encoder"]["state"]
    # The estimates are those of the rows with exact times, and with tied rows in their saved order.
    state["keeps_unmerged_ties"] = True
    if state["status"]:
        state["status"]["column_values"] = {}
