"""Launch settings for `moe_experts`, and where it pays: pure functions of problem and card."""

from dataclasses import dataclass

import torch

from fusion_kernels.cards.card import Card
from fusion_kernels.runtime.launch import cdiv, next_power_of_2

MAX_TOKENS = 64
FLASHINFER_TOKENS = 8
"""Up to here we take FlashInfer's batches. In larger ones, any kernel waits for memory."""
ROUTER_TOKENS = 16
"""Up to here `router_linear` pays. It reads the weight once for each token."""


@dataclass(frozen=True)
class ExpertsProblem:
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


def experts_config(problem: ExpertsProblem, card: Card) -> ExpertsConfig:
    choices, size = problem.tokens * problem.top_k, problem.weight_bytes
    is_sparse = problem.dense_rows and problem.tokens <= unsorted_tokens(problem)
    if card.arch == "cpu":  # The interpreter's cost is per operation, not per element.
        return ExpertsConfig(Tiles(64, 128), Tiles(128, 128), 0 if is_sparse else 16)
    if is_sparse:
        up = _along_rows(problem.hidden, size, rows=2, warps=4, stages=1)
        # Short rows would leave lanes idle, so there a program takes more rows with fewer warps.
        shape = (2, 4, 4) if problem.inner > 2048 else (8, 2, 4) if size == 1 else (4, 1, 12)
        return ExpertsConfig(up, _along_rows(problem.inner, size, *shape))
    block_choices = next((n for n in (16, 32) if 2 * choices <= n * problem.experts), 64)
    if card.capability != 90 or size > 2:
        return ExpertsConfig(Tiles(32, 32, 4, 2), Tiles(64, 32, 4, 2), block_choices)
    stages = 2 + size
    return ExpertsConfig(Tiles(32, 128, 4, stages), Tiles(64, 128, 4, stages), block_choices)


def unsorted_tokens(problem: ExpertsProblem) -> int:
    """Up to so many tokens, sorting finds too few that share an expert."""
    return max(problem.experts // (2 * problem.weight_bytes * problem.top_k), 1)


def _along_rows(k: int, size: int, rows: int, warps: int, stages: int) -> Tiles:
    """Warps lie side by side along K. Otherwise x would reach them through shared memory."""
    warp = 512 // size
    warps = min(next_power_of_2(cdiv(k, warp)), warps)
    return Tiles(rows, warps * warp, warps, stages)


def most_tokens(problem: ExpertsProblem) -> int:
    """Up to where the op pays. In blocks, FP8 weights lose to kernels that quantise x too."""
    return min(unsorted_tokens(problem), MAX_TOKENS) if problem.weight_bytes == 1 else MAX_TOKENS


def untuned(card: Card, dtype: torch.dtype, hidden: int, inner: int) -> str | None:
    """Why the kernels are not known to win, if they are not."""
    if card.capability != 90 or dtype.itemsize != 2:
        return "the experts' kernels are tuned for Hopper and 16-bit activations"
    if hidden % 16 or inner % 16:
        return "rows that are no multiple of 16 values cannot be read at full speed"
    return None
