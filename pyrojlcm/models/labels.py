"""The reported parameters of a model: their names, and their values as one vector in the user's units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrojlcm.errors import DataError
from pyrojlcm.submodel.base import Block, Params, Submodel


@dataclass(frozen=True)
class Label:
    """One reported parameter."""

    submodel: Submodel
    block: Block
    term: str
    class_number: int | None  # the class, from 1; None when the classes share it

    @property
    def outcome_name(self) -> str | None:
        return self.block.marker or self.block.cause

    @property
    def key(self) -> tuple:
        return (self.submodel.kind, self.term, self.class_number, self.outcome_name)

    @property
    def is_reference(self) -> bool:
        """Class 1's value in a relative block: a constant, which is not reported."""
        return self.block.relative and self.class_number == 1

    def __str__(self) -> str:
        details = [self.submodel.kind, self.outcome_name, self.class_number and f"class {self.class_number}"]
        return f"{self.term!r} ({', '.join(str(detail) for detail in details if detail)})"


def build_labels(submodel: Submodel, G: int) -> list[Label]:
    return [
        Label(submodel, block, term, class_number)
        for block in submodel.blocks
        for class_number in (range(1, G + 1) if block.by_class else [None])
        for term in block.terms
    ]


def flatten_blocks(submodel: Submodel, natural: Params, G: int, batch_size: int) -> Tensor:
    """Flatten blocks to (batch, label), in the order of ``build_labels``."""
    blocks = [natural[block.name].expand(batch_size, G if block.by_class else 1, -1) for block in submodel.blocks]
    return torch.cat([block.flatten(1) for block in blocks], 1)


def unflatten_blocks(submodel: Submodel, flat: Tensor, G: int) -> Params:
    """Invert ``flatten_blocks``."""
    shapes = [(G if block.by_class else 1, len(block.terms)) for block in submodel.blocks]
    segments = flat.split([class_count * size for class_count, size in shapes], 1)
    return {
        block.name: segment.reshape(len(flat), *shape)
        for block, segment, shape in zip(submodel.blocks, segments, shapes, strict=True)
    }


def find_label_indices(labels: Sequence[Label], key: tuple, option: str) -> list[int]:
    """Find the parameters that ``(submodel, term[, class[, marker or cause]])`` names; no class means every class."""
    if not isinstance(key, tuple) or len(key) < 2:
        raise DataError(f"{option} names {key!r}. Name a parameter as (submodel, term) or (submodel, term, class).")
    submodel, term, class_number, outcome_name = (*key, None, None)[:4]

    def matches_key(label: Label) -> bool:
        return (
            label.submodel.kind == submodel
            and _normalize_term(label.term) == _normalize_term(term)
            and outcome_name in (None, label.outcome_name)
        )

    indices = [
        index
        for index, label in enumerate(labels)
        if matches_key(label)
        and not label.is_reference
        and (pd.isna(class_number) or class_number == label.class_number)
    ]
    if not indices:
        candidates = [label for label in labels if matches_key(label) and not label.is_reference]
        valid = dict.fromkeys(label.key[:3] for label in candidates or labels if not label.is_reference)
        raise DataError(f"{option} names {key!r}, which is not a parameter of this model. Valid names: {list(valid)}.")
    if len(outcome_names := {labels[index].outcome_name for index in indices}) > 1:
        raise DataError(
            f"{option} names {key!r} ambiguously: add the marker or cause, one of {sorted(map(str, outcome_names))}."
        )
    return indices


def _normalize_term(term: Any) -> str:
    return str(term).replace(" ", "").replace("^", "**")
