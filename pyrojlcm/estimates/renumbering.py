"""Permutation of a record's classes, in its arrays, aggregates and messages."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from pyrojlcm.errors import DataError
from pyrojlcm.estimates.record import Record

# The first alternative skips quoted text, which holds the user's column names and levels.
_CLASS_NUMBER_PATTERN = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")|\b(?P<phrase>[Cc]lass \d+|Classes \d+ and \d+)""")


def reorder(record: Record, order: Sequence[int]) -> Record:
    """Renumber the classes, so that class g is the old class ``order[g - 1]``."""
    G, order = record.model.G, list(order)
    if sorted(map(str, order)) != sorted(map(str, range(1, G + 1))):
        raise DataError(f"order={order!r} is not valid. List each of the classes 1 to {G} once.")
    permutation = [int(class_number) - 1 for class_number in order]
    if record.labels_pinned and permutation != sorted(permutation):
        raise DataError(
            f"The classes cannot be renumbered to order={order!r}: known_class, fixed or priors determines their order."
        )
    previous = record.facts["classification"]
    classification = previous | {
        name: [previous[name][g] for g in permutation] for name in ("shares", "gate_shares", "counts", "spans")
    }
    classification["table"] = [[previous["table"][g][h] for h in permutation] for g in permutation]
    facts = record.facts | {
        "classification": classification,
        "flags": _renumber_flags(record, record.facts["flags"], permutation),
    }
    return permute_classes(replace(record, facts=facts), permutation)


def permute_classes(record: Record, permutation: list[int]) -> Record:
    """Make class g the old class ``permutation[g]``, from 0, in the arrays and the estimation's flags."""
    layout, estimation = record.model.layout, record.facts["estimation"]
    permutation_matrix = layout.permute(torch.eye(layout.size, dtype=torch.float64), torch.tensor(permutation))
    return replace(
        record,
        point=record.point @ permutation_matrix,
        covariance=permutation_matrix.T @ record.covariance @ permutation_matrix,
        draws=None if record.draws is None else record.draws @ permutation_matrix,
        facts=record.facts
        | {"estimation": estimation | {"flags": _renumber_flags(record, estimation["flags"], permutation)}},
    )


def _renumber_flags(record: Record, flags: list[dict[str, str]], permutation: list[int]) -> list[dict[str, str]]:
    new_numbers = {str(old_index + 1): str(new_number) for new_number, old_index in enumerate(permutation, 1)}

    def renumber_match(match: re.Match) -> str:
        if not match["phrase"]:
            return match[0]
        return re.sub(r"\d+", lambda digits: new_numbers.get(digits[0], digits[0]), match[0])

    def renumber_message(message: str) -> str:
        message = _CLASS_NUMBER_PATTERN.sub(renumber_match, message)
        # If its class becomes the reference, a contrast with the old reference is reported under the latter's number.
        for label in record.model.labels:
            if label.is_reference:
                message = message.replace(str(label), str(replace(label, class_number=permutation.index(0) + 1)))
        return message

    return [flag | {"message": renumber_message(flag["message"])} for flag in flags]
