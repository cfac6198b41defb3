"""The words of a pay decision: the problem, the baseline, and what timing them has found."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import NamedTuple

import torch

DECODE_TOKENS = 64
"""The most tokens that our kernels for linear layers and experts are written for."""
DECODE_ROWS = 64
"""Up to this many query rows (tokens times the heads of a group), attention is a decode."""
ALIGNMENT = 16
"""Weights are read at full speed if their rows have a multiple of this many values."""


class Baseline(Enum):
    """What runs if our op does not."""

    INDUCTOR = "the code that Inductor generates, with the library calls in it"
    CUBLAS = "cuBLAS"
    CUTLASS = "vLLM's CUTLASS kernels"
    MARLIN = "vLLM's Marlin and Machete kernels"
    HUMMING = "Humming"
    TINYGEMM = "PyTorch's _weight_int4pack_mm"
    MSLK = "MSLK"
    SDPA = "PyTorch's scaled_dot_product_attention"
    FLASH_ATTENTION = "FlashAttention-3, and for latents FlashMLA too"
    FLASHINFER = "FlashInfer"
    VLLM_LAYER = "the kernels that a layer of vLLM calls inside its opaque op"
    VLLM_OP = "the op of vLLM that an override replaces"


class Count:
    """A number of tokens or rows. A graph's `Target` has a subclass for symbolic ones."""

    def __init__(self, fixed: int | None) -> None:
        self.fixed = fixed

    def is_at_most(self, limit: int) -> bool:
        return self.fixed is not None and self.fixed <= limit

    def may_be_at_most(self, limit: int) -> bool:
        return self.fixed is None or self.fixed <= limit


UNCOUNTED = Count(1)
"""For a question that is asked once for all batches."""


class Problem(NamedTuple):
    """The sizes and facts that a pay decision is about. Each op reads only some."""

    tokens: Count = UNCOUNTED
    """For attention, the query rows that share their keys. For `moe_align`, the choices."""
    dtype: torch.dtype = torch.bfloat16
    """Of the activations."""
    widths: tuple[int, ...] = ()
    """A weight's sizes, with its inputs last, or the sizes of heads. A symbolic one is 0."""
    heads: int = 1
    """Requests times heads of keys."""
    mask: torch.dtype | None = None
    fp8: bool = False
    """Whether the cache, or the experts' weights, hold FP8."""
    scales: str = "rows"
    """`blocks`; `tensor` for a bare FP8 product with one scale on each side; the type of 4-bit
    weights, or `narrow groups` if several share a tile of tinygemm's; or else `rows`."""
    strided: bool = False
    """Whether a head's channels do not lie side by side."""
    repeats_kv: bool = False
    """Whether the baseline copies k and v for each head of a group."""
    chained: bool = False
    """Whether a kernel beside it is ours, so that the two launches overlap."""
    captured: bool = False
    """Whether small batches replay as CUDA graphs, in which a call costs the host nothing."""
    has_kernel: bool = True
    """From the launch settings of `fused_linear`: false if they would only call cuBLAS."""
    unsorted_tokens: int = 0
    """From the launch settings of `moe_experts`: the most tokens that it takes without sorting."""
    requests: Count | None = None
    """The batch, where `tokens` counts within one request."""


class Untimed(str):
    """A reason that only a measurement is missing, so that `fusion-passes tune` can lift it."""


class Finding(NamedTuple):
    """What timing one op against one baseline has shown."""

    loses: Callable[[Problem], str | None]
    portable: bool = False
    """Whether the op wins by saving launches or memory traffic, which other cards gain from too."""


class Measured(NamedTuple):
    """An architecture on which the ops have been timed."""

    name: str
    sms: int
    findings: Mapping[tuple[str, Baseline], Finding]
    large_tiles: bool = False
    """Whether the tuned launch settings fit, which need up to 227 KB of shared memory."""
