"""Launch settings for latent attention: a pure function of the problem and the card."""

from dataclasses import dataclass, replace

import torch

from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.cards.card import Card
from fusion_kernels.runtime.launch import next_power_of_2

MAX_LATENT, MAX_ROPE = 512, 64
NOT_TUNED = "only known to be faster on Hopper, in 16 bits, for a latent of 512 and 64 channels"
_SMS = 132


@dataclass(frozen=True)
class LatentProblem:
    """What launch settings depend on."""

    rows: int
    """The most query rows (tokens times heads) that share their keys."""
    requests: int
    element_size: int
    """Of the queries."""
    converts: bool = False
    """Whether the cache holds FP8."""


def is_tuned(card: Card, dtype: torch.dtype, latent: int | None, rope: int | None) -> bool:
    return card.capability == 90 and dtype.itemsize == 2 and (latent, rope) == (512, 64)


def beats_vendors(rows: int) -> bool:
    """Whether to prefer our dense decode to FlashAttention-3 and FlashMLA.

    A CUDA graph serves every context length, so this accepts a loss on many long requests.
    """
    return rows <= 16


def latent_config(problem: LatentProblem, card: Card) -> AttentionConfig:
    rows = max(next_power_of_2(problem.rows), 16)
    if card.arch == "cpu":  # The interpreter's cost is per operation, not per element.
        return AttentionConfig(min(rows, 128), 32)
    config = AttentionConfig(16, 64, 4, 3, _SMS, merge_splits=16, merge_shares=4, merge_warps=4)
    if card.capability != 90 or problem.element_size > 2:
        return replace(config, block_keys=64 // problem.element_size, num_stages=1, programs=256)
    if rows > 16 and (rows * problem.requests > 256 or problem.converts):
        return replace(config, block_rows=64, num_warps=8, num_stages=2, merge_shares=8)
    if problem.converts:
        return replace(config, block_keys=32, programs=2 * _SMS)
    if rows * problem.requests <= 64:  # Few programs, whose latency is what counts.
        return replace(config, block_keys=32, num_stages=4, max_splits=64)
    return config if problem.requests <= _SMS else replace(config, num_stages=2, programs=2 * _SMS)
