"""Launch settings for `quant_matmul`: a pure function of the problem and the card."""

from dataclasses import dataclass

import torch

from fusion_kernels.hardware import Card
from fusion_kernels.launch import next_power_of_2
from fusion_kernels.linear.config import Problem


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


def quant_config(problem: Problem, grouped: bool, weight_only: bool, card: Card) -> QuantConfig:
    if card.arch == "cpu":  # The interpreter's cost is per operation, not per element.
        block_k = min(max(next_power_of_2(problem.k), 128), 1024)
        return QuantConfig("inline" if problem.tokens == 1 else "gemm", 128, block_k, 4, 1)
    return QuantConfig("gemm", 64, 128, 4, 4)


def untuned(unquantised: torch.dtype | None, k: int, card: Card) -> str | None:
    """Why the kernels are not known to beat the library's, if they are not."""
    if card.capability != 90:
        return f"the kernels are tuned for Hopper, not {card.arch} (force=True fuses it anyway)"
    if unquantised == torch.float32:
        return "the kernels are tuned for bfloat16 and float16, not float32"
    return "rows that are no multiple of 16 bytes cannot be read at full speed" if k % 16 else None
