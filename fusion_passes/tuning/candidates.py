"""The launch settings that are worth timing for a layer's sizes."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fusion_kernels.cards.card import Card
from fusion_kernels.linear.config import LinearConfig, LinearSizes, gemm_config, untuned_config
from fusion_kernels.runtime.launch import cdiv, next_power_of_2


def by_rule(sizes: LinearSizes, card: Card) -> LinearConfig:
    """What wins on Hopper without a search, fitted to the card. It may be cuBLAS."""
    return untuned_config(sizes, card) if sizes.tokens == 1 else gemm_config(sizes, card)


def seeds(sizes: LinearSizes) -> list[LinearConfig]:
    if sizes.tokens == 1:
        whole = min(next_power_of_2(sizes.k), 4096)
        tiles = [(2, 1024, 4, 1), (4, 1024, 4, 1), (8, 1024, 8, 1), (2, whole, 8, 1)]
        tiles += [(4, 512, 2, 1), (8, 512, 4, 1)]
        for most in (2, 4, 8):
            tiles += [(rows, 1024, 4, min(cdiv(sizes.k, 1024), most)) for rows in (2, 4)]
        return [LinearConfig("gemv", *tile, prefetch=4096, early_start=True) for tile in tiles]
    splits = min(max(128 // cdiv(sizes.n, 64), 2), 8)
    found = [
        LinearConfig("gemm", 16, 64, 4, 4, slices=4),
        LinearConfig("gemm", 32, 64, 4, 4, slices=4),
        LinearConfig("gemm", 32, 256, 4, 4),
        LinearConfig("gemm", 64, 128, 4, 5),
        LinearConfig("gemm", 64, 128, 4, 5, splits=splits),
        # Two of these fit on a multiprocessor at once.
        LinearConfig("gemm", 64, 64, 4, 5),
        LinearConfig("gemm", 64, 128, 4, 2 if sizes.gated else 4, splits=splits),
        LinearConfig("gemm", 64, 128, 4, 2 if sizes.gated else 4, splits=2 * splits),
        LinearConfig("gemm", 32, 64, 4, 4, slices=4, splits=2),
    ]
    if sizes.norm and sizes.tokens <= 16:
        found.append(replace(found[0], inline_norm=True))
    return [replace(config, prefetch=512) for config in found]


def neighbours(config: LinearConfig, sizes: LinearSizes) -> Iterator[LinearConfig]:
    def scaled(*names: str) -> Iterator[LinearConfig]:
        for factor in (2, 0.5):
            changes: dict[str, Any] = {name: int(getattr(config, name) * factor) for name in names}
            yield replace(config, **changes)

    yield replace(config, early_start=not config.early_start)
    yield from (replace(config, prefetch=size) for size in (0, 512, 2048, 4096))
    yield from scaled("block_n")
    yield from scaled("block_k")
    if config.kernel == "gemv":
        yield from scaled("num_stages")
        yield from scaled("num_warps")
        yield from scaled("block_n", "num_warps")
        return
    yield from scaled("slices", "num_warps") if config.slices > 1 else scaled("num_warps")
    yield from scaled("splits")
    yield from (replace(config, num_stages=config.num_stages + step) for step in (2, -1))
    if sizes.norm:
        yield replace(config, inline_norm=not config.inline_norm)


def at_random(sizes: LinearSizes, rng: random.Random) -> LinearConfig | None:
    """Any sensible setting with enough programs to keep the card busy, to escape a local best."""
    for _ in range(1000):  # A tiny layer may have none.
        if sizes.tokens == 1:
            choices = [(1, 2, 4, 8, 16), (512, 1024, 2048, 4096), (1, 2, 4, 8), (1, 2, 3, 4, 8)]
            config = LinearConfig("gemv", *map(rng.choice, choices))  # type: ignore[arg-type]
        else:
            slices = rng.choice((1, 1, 2, 4, 4, 8))
            config = LinearConfig(
                "gemm",
                block_n=rng.choice((64, 64, 128) if slices == 1 else (16, 32)),
                block_k=rng.choice((64, 128, 256, 512)),
                num_warps=slices if slices > 1 else rng.choice((4, 8)),
                num_stages=rng.choice((2, 3, 4, 6, 8)),
                slices=slices,
                splits=rng.choice((1, 1, 1, 2, 3, 4, 8)),
                inline_norm=sizes.norm and sizes.tokens <= 16 and rng.random() < 0.4,
            )
        config = replace(config, prefetch=rng.choice((0, 512)), early_start=rng.random() < 0.6)
        if is_sensible(config, sizes) and cdiv(sizes.n, config.block_n) * config.splits >= 60:
            return config
    return None


def is_sensible(config: LinearConfig, sizes: LinearSizes) -> bool:
    rows = config.block_n * (2 if sizes.gated else 1)
    step = config.block_k * config.slices
    if (
        min(config.block_n, config.splits, config.num_warps) < 1
        or config.num_warps > 16
        or config.slices < 1
    ):
        return False
    if step * config.splits > next_power_of_2(sizes.k):
        return False
    if config.kernel == "gemv":
        per_thread = rows * step // (32 * config.num_warps)
        held = per_thread * config.num_stages
        useful = 1 <= config.num_stages <= cdiv(sizes.k, step) <= 32
        return useful and 8 <= per_thread <= 128 and held <= 256
    shared_memory = 2 * config.num_stages * step * (rows + sizes.tokens)
    fits = config.num_stages >= 2 and shared_memory <= 220_000 and min(config.block_n, step) >= 16
    accumulators = rows * sizes.tokens * config.slices // (32 * config.num_warps)
    fits = fits and accumulators <= 128
    return fits and config.block_k >= 16 and not (config.inline_norm and config.splits > 1)
