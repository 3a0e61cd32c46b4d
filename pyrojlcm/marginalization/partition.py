"""A partition of subjects into chunks that share a quadrature rule, which avoids padding and unnecessary nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrojlcm.marginalization.quadrature_rules import (
    NODE_COUNTS_BY_LEVEL,
    QuadratureRule,
    get_product_rule,
    get_quadrature_rule,
)
from pyrojlcm.submodel.tensor_ops import gather_last_dim, scatter_add_last_dim
from pyrojlcm.submodel.tensor_tree import move_tensors
from pyrojlcm.submodel.time_points import enumerate_within_groups

CHUNK_ELEMENT_COUNT = 300_000  # nodes * rows


@dataclass(frozen=True)
class IntegrandIndices:
    """The subject or occasion index of each term of an integrand. With static classes each subject has one occasion."""

    subject_count: int
    occasion_subject: Tensor  # (occasion,) sorted
    row_occasions: dict[str, Tensor]  # (row,) by ``Factor.rows``


@dataclass(frozen=True)
class Chunk:
    """A subset of subjects, by decreasing occasion count. Occasions are ordered by step, then by subject.

    Attributes
    ----------
    subjects : (subject,)
        Indices into the cohort. All other indices are local to the chunk.
    step_sizes
        The number of subjects with a first occasion, a second, and so on.
    """

    rule: QuadratureRule
    subjects: Tensor
    step_sizes: list[int]
    occasion_subject: Tensor
    row_occasions: dict[str, Tensor]


class QuadraturePartition:
    """Chunks in which subject i uses ``rules[rule_indices[i]]``, or is excluded if that index is negative."""

    def __init__(self, indices: IntegrandIndices, rules: Sequence[QuadratureRule], rule_indices: Tensor) -> None:
        occasion_subject, subject_count = indices.occasion_subject, indices.subject_count
        occasion_counts = torch.bincount(occasion_subject, minlength=subject_count)
        row_subjects = torch.cat(
            [occasion_subject, *(occasion_subject[rows] for rows in indices.row_occasions.values())]
        )
        row_counts = torch.bincount(row_subjects, minlength=subject_count)
        order = (rule_indices * (occasion_counts.max() + 1) - occasion_counts).argsort(stable=True)
        order = order[rule_indices[order] >= 0]
        element_counts = row_counts[order] * torch.tensor([len(rule.basis) for rule in rules])[rule_indices[order]]
        offsets = element_counts.cumsum(0) - element_counts
        chunk_within_rule = (
            offsets - offsets[torch.searchsorted(rule_indices[order], rule_indices[order])]
        ) // CHUNK_ELEMENT_COUNT
        chunk_keys = chunk_within_rule * len(rules) + rule_indices[order]
        chunk_indices = chunk_keys.unique_consecutive(return_inverse=True)[1]
        subject_chunk, local_subject = torch.full_like(rule_indices, -1), torch.zeros_like(rule_indices)
        subject_chunk[order], local_subject[order] = chunk_indices, enumerate_within_groups(chunk_indices)

        self.element_count, self._chunk_count = int(element_counts.sum()), len(chunk_indices.unique())
        self._row_orders: dict[str, Tensor] = {}
        self._chunk_sizes: dict[str, list[int]] = {}
        self._row_counts: dict[str, int] = {}
        step = enumerate_within_groups(occasion_subject)
        self._sort_rows("subject", subject_chunk, local_subject)
        local_occasion = self._sort_rows(
            "occasion", subject_chunk[occasion_subject], step * subject_count + local_subject[occasion_subject]
        )
        local_row_occasions = {}
        for kind, occasion in indices.row_occasions.items():
            self._sort_rows(kind, subject_chunk[occasion_subject][occasion], local_occasion[occasion])
            local_row_occasions[kind] = self.split_rows(local_occasion[occasion], kind)
        columns = (
            self.split_rows(torch.arange(subject_count), "subject"),
            self.split_rows(step, "occasion"),
            self.split_rows(local_subject[occasion_subject], "occasion"),
        )
        self.chunks = [
            Chunk(
                rules[int(rule_indices[subjects[0]])],
                subjects,
                steps.bincount().tolist(),
                local_subjects,
                {kind: rows[index] for kind, rows in local_row_occasions.items()},
            )
            for index, (subjects, steps, local_subjects) in enumerate(zip(*columns, strict=True))
        ]

    @classmethod
    def from_rules(
        cls, indices: IntegrandIndices, rules: Sequence[QuadratureRule], rule_indices: Tensor
    ) -> QuadraturePartition:
        """Build the partition on the CPU, and move it to the device of ``rule_indices``."""
        if rule_indices.is_cpu:
            return cls(indices, rules, rule_indices)
        return move_tensors(cls(move_tensors(indices, "cpu"), rules, rule_indices.cpu()), rule_indices.device)

    @classmethod
    def from_levels(cls, indices: IntegrandIndices, effect_count: int, levels: Tensor | None) -> QuadraturePartition:
        """Use the rule of each subject's level or, if ``levels`` is None, a single node at 0."""
        if levels is None:
            zeros = indices.occasion_subject.new_zeros(indices.subject_count)
            return cls.from_rules(indices, [get_product_rule((1,) * effect_count)], zeros)
        rules = [get_quadrature_rule(effect_count, level) for level in range(len(NODE_COUNTS_BY_LEVEL))]
        return cls.from_rules(indices, rules, levels)

    def _sort_rows(self, kind: str, row_chunk: Tensor, sort_key: Tensor) -> Tensor:
        """Sort the rows of ``kind`` by ``row_chunk``, then ``sort_key``, and return each row's index in its chunk."""
        order = sort_key.argsort(stable=True)
        order = order[row_chunk[order].argsort(stable=True)]
        order = order[row_chunk[order] >= 0]
        self._row_orders[kind], self._row_counts[kind] = order, len(row_chunk)
        self._chunk_sizes[kind] = torch.bincount(row_chunk[order], minlength=self._chunk_count).tolist()
        return torch.zeros_like(row_chunk).index_put((order,), enumerate_within_groups(row_chunk[order]))

    def split_rows(self, tensor: Tensor, kind: str) -> Sequence[Tensor]:
        """Split ``tensor`` (..., row) by chunk; ``kind`` is "subject", "occasion" or a factor's ``rows``."""
        return gather_last_dim(tensor, self._row_orders[kind]).split(self._chunk_sizes[kind], -1)

    def merge_rows(self, tensors: Sequence[Tensor], kind: str) -> Tensor:
        """Invert ``split_rows``, with zeros for excluded subjects."""
        concatenated = torch.cat(list(tensors), -1)
        return scatter_add_last_dim(
            concatenated.new_zeros(*concatenated.shape[:-1], self._row_counts[kind]),
            self._row_orders[kind],
            concatenated,
        )
