"""Launch settings for attention: a pure function of the problem and the card."""

from dataclasses import dataclass, replace

import torch

from fusion_kernels.cards.card import Card
from fusion_kernels.runtime.launch import next_power_of_2

DECODE_ROWS = 64
"""Up to this many query rows (tokens times the heads of a group), a request is a decode."""
WIDE_HEAD = 256
"""Larger heads need small tiles to fit into shared memory, and are not offered to vLLM."""
NOT_TUNED = (
    "only known to be faster on Hopper, in 16 bits, for head sizes from 64 that are multiples of 16"
)
_SMS, _FEW_HEADS = 132, 64


@dataclass(frozen=True)
class Problem:
    """What launch settings depend on."""

    rows: int
    """The most query rows that a request is expected to have."""
    heads: int
    """Requests times heads of keys: the programs that there are before any split."""
    head_dim: int
    element_size: int
    mask_size: int = 0
    """The bytes in an entry of the mask, if there is one."""


@dataclass(frozen=True)
class AttentionConfig:
    block_rows: int
    block_keys: int
    num_warps: int = 4
    num_stages: int = 2
    programs: int = 0
    """How many programs fill the GPU. Keys are split until there are about this many."""
    max_splits: int = 32
    min_tiles: int = 1
    """The fewest tiles of keys in a split."""
    merge_rows: int = 1
    merge_splits: int = 32
    merge_shares: int = 2
    """The programs of the merge for each split. They share the tile's rows."""
    merge_warps: int = 1
    mask_stages: int = 1
    """For the loop that reads the mask. More stages cost every loop registers."""
    registers: int | None = None
    prefetch: int = 0
    """Keys that a program pulls into L2 before it waits for its queries."""
    overlap: bool = True
    """Whether it may start early. Programs then crowd onto the SMs that were free first."""
    interior: bool = False
    """Whether tiles that all rows see get a loop of their own, which checks no bounds."""


def is_tuned(card: Card, dtype: torch.dtype, *head_sizes: int | None) -> bool:
    """Whether the settings for such a problem have been measured."""
    sizes_fit = all(size and 64 <= size <= 512 and size % 16 == 0 for size in head_sizes)
    return card.capability == 90 and dtype.itemsize == 2 and sizes_fit


def beats_flash_attention(problem: Problem) -> bool:
    """Whether a paged decode keeps up with FlashAttention-3 at any length of context."""
    is_narrow = problem.head_dim <= 128
    if problem.heads > _FEW_HEADS:
        is_uneven = problem.head_dim > 64 and 2 * _SMS < problem.heads <= 448
        return is_narrow and problem.rows <= 16 and not is_uneven
    return problem.rows <= (DECODE_ROWS if is_narrow else 16)


def attention_config(problem: Problem, card: Card) -> AttentionConfig:
    is_decode = problem.rows <= DECODE_ROWS
    rows = max(next_power_of_2(problem.rows), 16)
    if card.arch == "cpu":  # The interpreter's cost is per operation, not per element.
        return AttentionConfig(min(rows, 128), 32, interior=not is_decode)
    if card.capability != 90 or problem.element_size > 2:
        tile = 32 if problem.head_dim <= WIDE_HEAD else 16
        return AttentionConfig(min(rows, tile), tile, num_stages=1, programs=256, merge_splits=16)
    if problem.head_dim > WIDE_HEAD:
        return _widest(problem, rows)
    return _decode(problem, rows) if is_decode else _prefill(problem)


def _widest(problem: Problem, rows: int) -> AttentionConfig:
    if rows == 16:
        return AttentionConfig(16, 32, 4, 2, 2 * _SMS, merge_splits=16, merge_shares=4)
    if problem.rows <= DECODE_ROWS:
        return AttentionConfig(32, 32, 8, 2, _SMS, merge_splits=16, merge_shares=4)
    return AttentionConfig(
        64, 32, 8, 2, _SMS, min_tiles=8, merge_rows=8, merge_splits=4, merge_warps=4, interior=True
    )


def _decode(problem: Problem, rows: int) -> AttentionConfig:
    heads, wide = problem.heads, problem.head_dim > 128
    keys = 128 if problem.head_dim <= 64 else 64
    if rows > 16:
        if heads > _FEW_HEADS:
            rows, keys = DECODE_ROWS, 64
        programs = _SMS if rows == DECODE_ROWS or wide else 2 * _SMS
        return AttentionConfig(
            rows, 32 if wide else keys, 4, 3, programs, merge_splits=16 if wide else 32,
            merge_shares=4, prefetch=64,
        )  # fmt: skip
    if wide:
        stages, programs = (3, _SMS) if heads <= _FEW_HEADS else (2, 2 * _SMS)
        return AttentionConfig(16, keys, 4, stages, programs, merge_splits=16)
    if heads <= 8:  # Few programs, whose latency is what counts.
        warps = 4 if problem.mask_size else 8
        return AttentionConfig(16, keys, warps, 2, 2 * _SMS, merge_shares=4, prefetch=keys)
    # With so few registers, four programs fit on an SM.
    config = AttentionConfig(16, keys, 4, 2, 4 * _SMS, min_tiles=128 // keys, registers=128)
    if heads > _SMS and not problem.mask_size:
        config = replace(config, overlap=False)
    if heads <= 2 * _SMS:
        return replace(config, prefetch=keys * config.overlap)
    programs = 8 * _SMS if heads <= 352 else 4 * _SMS  # Unsplit, too few would be at work.
    config = replace(config, programs=programs, min_tiles=256 // keys, merge_shares=1)
    if problem.mask_size:
        return replace(config, block_keys=keys // 2, num_stages=3, mask_stages=3)
    return config


def _prefill(problem: Problem) -> AttentionConfig:
    if problem.head_dim <= 64:
        keys, warps, stages = 64, 4 if problem.rows * problem.heads > 256 * _SMS else 8, 3
    elif problem.head_dim <= 128:
        keys, warps, stages = (64, 8, 3) if problem.mask_size else (128, 8, 2)
    else:
        keys, warps, stages = (32, 8, 3) if problem.mask_size else (64, 8, 2)
    return AttentionConfig(
        128, keys, warps, stages, _SMS, min_tiles=256 // keys, merge_rows=16, merge_splits=4,
        merge_warps=4, mask_stages=stages, interior=True,
    )  # fmt: skip
