"""Launch settings for `quant_matmul`: a pure function of the problem and the card."""

from dataclasses import replace

import torch

from fusion_kernels.hardware import Card
from fusion_kernels.linear.config import LinearConfig, Problem, interpreter_config


def quant_config(problem: Problem, grouped: bool, weight_only: bool, card: Card) -> LinearConfig:
    if card.arch == "cpu":
        config = interpreter_config(problem)
        return replace(config, block_n=min(config.block_n, 128))
    return LinearConfig("gemm", 64, 128, 4, 4)


def untuned(dtype: torch.dtype, k: int, card: Card) -> str | None:
    """Why the kernels are not known to beat the library's, if they are not."""
    if card.capability != 90:
        return f"the kernels are tuned for Hopper, not {card.arch} (force=True fuses it anyway)"
    if dtype == torch.float32:
        return "the kernels are tuned for bfloat16 and float16, not float32"
    return "rows that are no multiple of 16 bytes cannot be read at full speed" if k % 16 else None
