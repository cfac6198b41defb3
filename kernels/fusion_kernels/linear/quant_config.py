"""Launch settings for `quant_matmul`: a pure function of the sizes and the card.

The rules come from timing chains of decoder layers on an H200 and an H100, for four model sizes.
"""

from dataclasses import dataclass

from fusion_kernels.cards.card import Card
from fusion_kernels.linear.config import FEW_TOKENS, MAX_TOKENS, LinearSizes, takes_few_tokens
from fusion_kernels.runtime.launch import cdiv, next_power_of_2


@dataclass(frozen=True)
class QuantConfig:
    kernel: str
    """`gemm` (tensor cores) or `gemv` (multiply-add, one token), each after a kernel that norms and
    quantises x; or `inline`, a `gemv` whose programs each do that for themselves; or
    `few_tokens`, which also comes after that kernel."""
    block_n: int
    block_k: int
    num_warps: int
    stages: int
    """Tiles of K in flight. `gemv` loads this many before it waits for its input."""
    folds: int = 1
    """Stretches of K that one program stacks in its product."""
    splits: int = 1
    """`gemm` programs that share K. A second kernel adds their sums, in a fixed order."""
    block_tokens: int = MAX_TOKENS
    """The most tokens that a `gemm` program takes."""


SMALL_GEMM = QuantConfig("gemm", 64, 64, 4, 2)
"""It fits any card."""


def quant_config(
    sizes: LinearSizes,
    grouped: bool,
    x_bytes: int,
    card: Card,
    tokens: int = FEW_TOKENS,
    is_fp8: bool = False,
) -> QuantConfig:
    """`grouped` scales change along K. `x_bytes` is the size of a value of x in the product."""
    if card.is_interpreter:
        block_k = min(max(next_power_of_2(sizes.k), 128), 1024)
        return QuantConfig("inline" if sizes.tokens == 1 else "gemm", 128, block_k, 4, 1)
    if sizes.tokens == 1:
        # The work that every program repeats grows with the weights. A launch costs the same.
        size = sizes.n * sizes.k * (2 if sizes.gated else 1)
        return gemv_config(sizes, grouped, inline=size <= (8e6 if sizes.norm else 17e6))
    # `few_tokens` widens both operands. INT8 on its own tensor cores is faster than that.
    widens = x_bytes == 2 or (x_bytes == 1 and is_fp8 and tokens <= 8)
    if widens and takes_few_tokens(sizes, card):
        return few_tokens_config(sizes, tokens)
    if not card.has_large_tiles or x_bytes > 2:
        return SMALL_GEMM
    return _gemm_config(sizes, grouped, x_bytes, card.sms)


def few_tokens_config(sizes: LinearSizes, tokens: int = FEW_TOKENS) -> QuantConfig:
    """As for 16-bit weights, 64 KB are in flight."""
    return QuantConfig("few_tokens", 16, 128, 4, 4 if sizes.gated else 8, 2 if tokens <= 4 else 1)


def gemv_config(sizes: LinearSizes, grouped: bool, inline: bool) -> QuantConfig:
    """A thread takes 16 columns of each tile, so the tile's width sets the number of warps."""
    k = sizes.k
    if inline and k % 2048:
        return QuantConfig("inline", 4, 1024, 2, 3)
    if inline:
        return QuantConfig("inline", 8 if sizes.n > 2048 and not sizes.gated else 4, 2048, 4, 2)
    block_n = 2 if sizes.gated else 4
    if k == 4096:
        return QuantConfig("gemv", block_n, 2048, 4, 2)
    if k % 4096 == 0 and not grouped:
        return QuantConfig("gemv", block_n, 4096, 8, 3)
    return QuantConfig("gemv", block_n, 1024, 2, 4)


def _gemm_config(sizes: LinearSizes, grouped: bool, x_bytes: int, sms: int) -> QuantConfig:
    tokens, k = min(sizes.tokens, MAX_TOKENS), sizes.k
    spare, folds, splits = sms // cdiv(sizes.n, 64), 1, 1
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
    stage = 128 * (64 * (2 if sizes.gated else 1) + folds * tokens * x_bytes)
    # Programs that start early go wherever they fit. If there are few, no two may fit on one SM.
    stages = min(160_000 // stage, 12) if spare else min(108_000 // stage, 8)
    return QuantConfig("gemm", 64 // folds, 128, 4, stages, folds, splits, tokens)
