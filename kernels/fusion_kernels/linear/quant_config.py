"""Launch settings for `quant_matmul`: a pure function of the problem and the card.

The rules come from timing chains of decoder layers on an H200 and an H100, for four model sizes.
"""

from dataclasses import dataclass

import torch

from fusion_kernels.cards.card import Card
from fusion_kernels.linear.config import MAX_TOKENS, Problem
from fusion_kernels.runtime.launch import cdiv, next_power_of_2

ALIGNMENT = 16
_SMS = 132


@dataclass(frozen=True)
class QuantConfig:
    kernel: str
    """`gemm` (tensor cores) or `gemv` (multiply-add, one token), each after a kernel that norms and
    quantises x; or `inline`, a `gemv` whose programs each do that for themselves."""
    block_n: int
    block_k: int
    num_warps: int
    stages: int
    """Tiles of K in flight. `gemv` loads this many before it waits for its input."""
    folds: int = 1
    """Stretches of K that one `gemm` program stacks in its product."""
    splits: int = 1
    """`gemm` programs that share K. A second kernel adds their sums, in a fixed order."""
    block_tokens: int = MAX_TOKENS
    """The most tokens that a `gemm` program takes."""


def quant_config(problem: Problem, grouped: bool, x_bytes: int, card: Card) -> QuantConfig:
    """`grouped` scales change along K. `x_bytes` is the size of a value of x in the product."""
    if card.arch == "cpu":  # The interpreter's cost is per operation, not per element.
        block_k = min(max(next_power_of_2(problem.k), 128), 1024)
        return QuantConfig("inline" if problem.tokens == 1 else "gemm", 128, block_k, 4, 1)
    if problem.tokens == 1:
        # The work that every program repeats grows with the weights. A launch costs the same.
        size = problem.n * problem.k * (2 if problem.gated else 1)
        return gemv_config(problem, grouped, inline=size <= (8e6 if problem.norm else 17e6))
    if card.capability != 90 or x_bytes > 2:
        return QuantConfig("gemm", 64, 64, 4, 2)
    return _gemm_config(problem, grouped, x_bytes)


def gemv_config(problem: Problem, grouped: bool, inline: bool) -> QuantConfig:
    """A thread takes 16 columns of each tile, so the tile's width sets the number of warps."""
    k = problem.k
    if inline and k % 2048:
        return QuantConfig("inline", 4, 1024, 2, 3)
    if inline:
        return QuantConfig("inline", 8 if problem.n > 2048 and not problem.gated else 4, 2048, 4, 2)
    block_n = 2 if problem.gated else 4
    if k == 4096:
        return QuantConfig("gemv", block_n, 2048, 4, 2)
    if k % 4096 == 0 and not grouped:
        return QuantConfig("gemv", block_n, 4096, 8, 3)
    return QuantConfig("gemv", block_n, 1024, 2, 4)


def _gemm_config(problem: Problem, grouped: bool, x_bytes: int) -> QuantConfig:
    tokens, k = min(problem.tokens, MAX_TOKENS), problem.k
    spare, folds, splits = _SMS // cdiv(problem.n, 64), 1, 1
    # There are three ways to give a narrow layer more programs. Fewer tokens for each reads the
    # weights again, and a split costs a launch, so the first is for short rows and the second for
    # long ones. Folds waste tensor-core work, which tells with many tokens or with grouped scales.
    while k < 4096 and spare > 1 and tokens > 16:
        spare, tokens = spare // 2, tokens // 2
    dislikes_folds = grouped or x_bytes > 1 or tokens > 32
    if spare > 1 and k >= 4096 and (dislikes_folds or (spare > 2 and k >= 8192)):
        splits = min(spare, k // 1024, 8)
    elif spare >= 4 and tokens == 16:
        folds = 4
    elif spare > 1 and not dislikes_folds:
        folds = 2
    stage = 128 * (64 * (2 if problem.gated else 1) + folds * tokens * x_bytes)
    # Programs that start early go wherever they fit. If there are few, no two may fit on one SM.
    stages = min(160_000 // stage, 12) if spare else min(108_000 // stage, 8)
    return QuantConfig("gemm", 64 // folds, 128, 4, stages, folds, splits, tokens)


def untuned(unquantised: torch.dtype | None, k: int, card: Card) -> str | None:
    """Why the kernels are not known to beat the library's, if they are not."""
    if card.capability != 90:
        return f"the kernels are tuned for Hopper, not {card.arch} (force=True fuses it anyway)"
    if unquantised == torch.float32:
        return "the kernels are tuned for bfloat16 and float16, not float32"
    if k % ALIGNMENT:
        return f"rows that are no multiple of {ALIGNMENT} bytes cannot be read at full speed"
    return None
