"""Launch settings for `moe_experts`: a pure function of the sizes and the card."""

from dataclasses import dataclass

from fusion_kernels.cards.card import Card
from fusion_kernels.runtime.launch import cdiv, next_power_of_2


@dataclass(frozen=True)
class ExpertsSizes:
    """What launch settings depend on."""

    tokens: int
    top_k: int
    experts: int
    hidden: int
    inner: int
    weight_bytes: int
    dense_rows: bool


@dataclass(frozen=True)
class Tiles:
    block_n: int
    block_k: int
    num_warps: int = 4
    stages: int = 1
    """Tiles in flight. The multiply-add down projection loads this many before it waits."""


@dataclass(frozen=True)
class ExpertsConfig:
    up: Tiles
    down: Tiles
    block_choices: int = 0
    """Choices are sorted into blocks of this size, for tensor cores. With 0, each goes alone."""


def experts_config(sizes: ExpertsSizes, card: Card) -> ExpertsConfig:
    choices, size = sizes.tokens * sizes.top_k, sizes.weight_bytes
    is_sparse = sizes.dense_rows and sizes.tokens <= unsorted_tokens(sizes)
    if card.is_interpreter:
        return ExpertsConfig(Tiles(64, 128), Tiles(128, 128), 0 if is_sparse else 16)
    if is_sparse:
        up = _along_rows(sizes.hidden, size, rows=2, warps=4, stages=1)
        # Short rows would leave lanes idle, so there a program takes more rows with fewer warps.
        shape = (2, 4, 4) if sizes.inner > 2048 else (8, 2, 4) if size == 1 else (4, 1, 12)
        return ExpertsConfig(up, _along_rows(sizes.inner, size, *shape))
    block_choices = next((n for n in (16, 32) if 2 * choices <= n * sizes.experts), 64)
    if not card.has_large_tiles or size > 2:
        return ExpertsConfig(Tiles(32, 32, 4, 2), Tiles(64, 32, 4, 2), block_choices)
    stages = 2 + size
    return ExpertsConfig(Tiles(32, 128, 4, stages), Tiles(64, 128, 4, stages), block_choices)


def unsorted_tokens(sizes: ExpertsSizes) -> int:
    """Up to so many tokens, sorting finds too few that share an expert."""
    return max(sizes.experts // (2 * sizes.weight_bytes * sizes.top_k), 1)


def _along_rows(k: int, size: int, rows: int, warps: int, stages: int) -> Tiles:
    """Warps lie side by side along K. Otherwise x would reach them through shared memory."""
    warp = 512 // size
    warps = min(next_power_of_2(cdiv(k, warp)), warps)
    return Tiles(rows, warps * warp, warps, stages)
