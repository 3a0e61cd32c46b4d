"""Format 1 to 2: model options and priors."""

from typing import Any

from pyrojlcm.models.priors import STANDARDIZED


def migrate_model(members: dict[str, Any]) -> None:
    """Convert the members of a format 1 file in place."""
    saved = members["model.json"]
    for prior in saved["options"]["priors"].values():
        prior[STANDARDIZED] = True
    if "profile" in saved["scaling"] and saved["facts"]["data"]["delayed_entry"]:
        message = (
            "This model has a profile and delayed entry, and was fitted by pyrojlcm 0.1.0, whose likelihood biased "
            "the profile's estimates. Fit it again."
        )
        saved["facts"]["flags"].append({"kind": "refit needed", "message": message})
