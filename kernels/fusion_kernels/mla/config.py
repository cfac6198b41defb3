"""Launch settings for latent attention: a pure function of the sizes and the card."""

from dataclasses import dataclass, replace

from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.cards.card import Card
from fusion_kernels.runtime.launch import next_power_of_2

MAX_LATENT, MAX_ROPE = 512, 64


@dataclass(frozen=True)
class LatentSizes:
    """What launch settings depend on."""

    rows: int
    """The most query rows (tokens times heads) that share their keys."""
    requests: int
    element_size: int
    """Of the queries."""
    converts: bool = False
    """Whether the cache holds FP8."""
    paged: bool = False
    """Whether each request reads all its blocks, with no mask and no choice of keys."""


def latent_config(sizes: LatentSizes, card: Card) -> AttentionConfig:
    rows = max(next_power_of_2(sizes.rows), 16)
    if card.is_interpreter:
        return AttentionConfig(min(rows, 128), 32)
    config = AttentionConfig(16, 64, 4, 3, 256, merge_splits=16, merge_shares=4, merge_warps=4)
    if not card.has_large_tiles or sizes.element_size > 2:
        return replace(config, block_keys=64 // sizes.element_size, num_stages=1)
    config = replace(config, programs=card.sms)
    # On Blackwell, 64 rows need more shared memory than there is.
    if rows > 16 and (rows * sizes.requests > 256 or sizes.converts) and card.capability == 90:
        return replace(config, block_rows=64, num_warps=8, num_stages=2, merge_shares=8)
    if sizes.converts:
        return replace(config, block_keys=32, programs=2 * card.sms)
    if rows * sizes.requests <= 64:  # Few programs, whose latency is what counts.
        return replace(config, block_keys=32, num_stages=4, max_splits=64)
    if sizes.requests > card.sms:
        config = replace(config, num_stages=2, programs=2 * card.sms)
    if sizes.paged and rows == 16:
        warps = 8 if config.programs == card.sms else 4
        return replace(config, num_warps=warps, merge_rows=4, merge_splits=4, equal_ranges=True)
    return config
