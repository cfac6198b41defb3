"""Launch settings for attention: a pure function of the problem and the card."""

from dataclasses import dataclass

import torch

from fusion_kernels.hardware import Card
from fusion_kernels.launch import next_power_of_2

DECODE_ROWS = 64
"""Up to this many query rows (tokens times the heads of a group), a request is a decode."""


@dataclass(frozen=True)
class Problem:
    """What launch settings depend on."""

    rows: int
    """The most query rows that a request is expected to have."""
    heads: int
    """Requests times heads of keys: the programs that there are before any split."""
    head_dim: int
    element_size: int
    paged: bool


@dataclass(frozen=True)
class AttentionConfig:
    block_rows: int
    block_keys: int
    num_warps: int = 4
    num_stages: int = 2
    programs: int = 0
    """How many programs fill the GPU. Keys are split until there are about this many."""
    max_splits: int = 32
    merge_rows: int = 1
    merge_splits: int = 16
    merge_warps: int = 4
    prefetch: int = 0
    """Keys that a program pulls into L2 before it waits for its queries."""
    interior: bool = False
    """Whether tiles that all rows see get a loop of their own, which checks no bounds."""


def is_tuned(card: Card, dtype: torch.dtype, *head_sizes: int | None) -> bool:
    """Whether the settings for such a problem have been measured."""
    sizes_fit = all(size and 64 <= size <= 256 and size % 16 == 0 for size in head_sizes)
    return card.capability == 90 and dtype.itemsize == 2 and sizes_fit


def attention_config(problem: Problem, card: Card) -> AttentionConfig:
    decode = problem.rows <= DECODE_ROWS
    rows = max(next_power_of_2(problem.rows), 16)
    if card.arch == "cpu":  # The interpreter's cost is per operation, not per element.
        return AttentionConfig(min(rows, 128), 32, programs=8, merge_rows=16, interior=not decode)
    if card.capability != 90 or problem.element_size > 2:
        return AttentionConfig(min(rows, 32), 32, num_stages=1, programs=256)
    if decode:
        return AttentionConfig(rows, 64, 4, 3, programs=264, prefetch=128)
    return AttentionConfig(
        128, 64, 8, 3, programs=132, merge_rows=16, merge_splits=4, interior=True
    )
