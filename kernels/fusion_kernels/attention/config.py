"""Launch settings for attention: a pure function of the sizes and the card."""

from dataclasses import dataclass, replace

from fusion_kernels.cards.card import Card
from fusion_kernels.cards.problem import DECODE_ROWS
from fusion_kernels.runtime.launch import next_power_of_2

WIDE_HEAD = 256
"""Larger heads need small tiles to fit into shared memory, and are not offered to vLLM."""
_FEW_HEADS = 64


@dataclass(frozen=True)
class AttentionSizes:
    """What launch settings depend on."""

    rows: int
    """The most query rows that a request is expected to have."""
    heads: int
    """Requests times heads of keys: the programs that there are before any split."""
    head_dim: int
    element_size: int
    mask_size: int = 0
    """The bytes in an entry of the mask, if there is one."""
    paged: bool = False
    """Whether the keys are in a paged cache that is not FP8."""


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
    equal_ranges: bool = False
    """Whether a paged decode has exactly `programs` programs, as `equal_ranges` describes."""


def attention_config(sizes: AttentionSizes, card: Card) -> AttentionConfig:
    is_decode = sizes.rows <= DECODE_ROWS
    rows = max(next_power_of_2(sizes.rows), 16)
    if card.is_interpreter:
        return AttentionConfig(min(rows, 128), 32, interior=not is_decode)
    if not card.has_large_tiles or sizes.element_size > 2:
        tile = 32 if sizes.head_dim <= WIDE_HEAD else 16
        return AttentionConfig(min(rows, tile), tile, num_stages=1, programs=256, merge_splits=16)
    if sizes.head_dim > WIDE_HEAD:
        return _widest(sizes, rows, card.sms)
    if not is_decode:
        return _prefill(sizes, card.sms)
    return _equal_ranges(sizes, rows, card.sms) or _decode(sizes, rows, card.sms)


def _widest(sizes: AttentionSizes, rows: int, sms: int) -> AttentionConfig:
    if rows == 16:
        return AttentionConfig(16, 32, 4, 2, 2 * sms, merge_splits=16, merge_shares=4)
    if sizes.rows <= DECODE_ROWS:
        return AttentionConfig(32, 32, 8, 2, sms, merge_splits=16, merge_shares=4)
    return AttentionConfig(
        64, 32, 8, 2, sms, min_tiles=8, merge_rows=8, merge_splits=4, merge_warps=4, interior=True
    )


def _equal_ranges(sizes: AttentionSizes, rows: int, sms: int) -> AttentionConfig | None:
    """For many requests. The programs fill every SM, so an early start cannot crowd them."""
    heads, width = sizes.heads, sizes.head_dim
    if not sizes.paged or heads <= (_FEW_HEADS // 2 if width > 128 else _FEW_HEADS):
        return None
    config = AttentionConfig(
        rows, 128, 4, 2, 2 * sms, merge_rows=4, merge_splits=4, merge_warps=2, prefetch=128,
        equal_ranges=True,
    )  # fmt: skip
    small_tiles = replace(config, block_keys=64, min_tiles=2, prefetch=64, merge_warps=4)
    if rows == 16 and width > 128:
        stages, programs = (3, sms) if heads <= sms else (2, 3 * sms)
        return replace(small_tiles, num_stages=stages, programs=programs)
    if rows == 16 and width > 64 and heads > sms:  # With fewer, short contexts lose in a model.
        return config
    if rows == 32 and width <= 64:
        return replace(config, programs=3 * sms, registers=168, merge_rows=8, merge_shares=4)
    if rows == 32 and width <= 128:
        return replace(config, merge_rows=8, merge_shares=4, merge_warps=4)
    return None


def _decode(sizes: AttentionSizes, rows: int, sms: int) -> AttentionConfig:
    heads, wide = sizes.heads, sizes.head_dim > 128
    keys = 128 if sizes.head_dim <= 64 else 64
    if rows > 16:
        if heads > _FEW_HEADS:
            rows, keys = DECODE_ROWS, 64
        programs = sms if rows == DECODE_ROWS or wide else 2 * sms
        return AttentionConfig(
            rows, 32 if wide else keys, 4, 3, programs, merge_splits=16 if wide else 32,
            merge_shares=4, prefetch=64,
        )  # fmt: skip
    if wide:
        stages, programs = (3, sms) if heads <= _FEW_HEADS else (2, 2 * sms)
        return AttentionConfig(16, keys, 4, stages, programs, merge_splits=16)
    if heads <= 8:  # Few programs, whose latency is what counts.
        warps = 4 if sizes.mask_size else 8
        return AttentionConfig(16, keys, warps, 2, 2 * sms, merge_shares=4, prefetch=keys)
    # With so few registers, four programs fit on an SM.
    config = AttentionConfig(16, keys, 4, 2, 4 * sms, min_tiles=128 // keys, registers=128)
    if heads > sms and not sizes.mask_size:
        config = replace(config, overlap=False)
    if heads <= 2 * sms:
        return replace(config, prefetch=keys * config.overlap)
    # Up to 352 heads, one program for each would leave SMs idle, so their keys are split.
    programs = 8 * sms if heads <= 352 else 4 * sms
    config = replace(config, programs=programs, min_tiles=256 // keys, merge_shares=1)
    if sizes.mask_size:
        return replace(config, block_keys=keys // 2, num_stages=3, mask_stages=3)
    return config


def _prefill(sizes: AttentionSizes, sms: int) -> AttentionConfig:
    if sizes.head_dim <= 64:
        keys, warps, stages = 64, 4 if sizes.rows * sizes.heads > 256 * sms else 8, 3
    elif sizes.head_dim <= 128:
        keys, warps, stages = (64, 8, 3) if sizes.mask_size else (128, 8, 2)
    else:
        keys, warps, stages = (32, 8, 3) if sizes.mask_size else (64, 8, 2)
    return AttentionConfig(
        128, keys, warps, stages, sms, min_tiles=256 // keys, merge_rows=16, merge_splits=4,
        merge_warps=4, mask_stages=stages, interior=True,
    )  # fmt: skip
