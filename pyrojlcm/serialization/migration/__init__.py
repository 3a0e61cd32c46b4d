"""Conversion of the members of a file in an earlier format to the current format."""

from typing import Any

from pyrojlcm.serialization.migration.columns import migrate_columns
from pyrojlcm.serialization.migration.formulas import migrate_formulas
from pyrojlcm.serialization.migration.model import migrate_model
from pyrojlcm.serialization.migration.rows import migrate_rows


def migrate_members(members: dict[str, Any], version: int) -> None:
    """Convert ``members`` in place from format ``version``."""
    if version == 1:
        migrate_formulas(members)
        migrate_rows(members)
        migrate_model(members)
        migrate_columns(members)
