"""`fusion.head_linear`: a matrix for each head, as on both sides of latent attention."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.mla.config import MAX_LATENT
from fusion_kernels.runtime.device_functions import dot, start_successor, store, wait_for_inputs
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, Op, register, require, require_float, widen
from fusion_kernels.runtime.rows import strides_of

FEW_TOKENS = 32
"""Above this many, the tiles are larger."""
_SCHEMA = "Tensor x, Tensor weight, bool constant_weight=False"


@triton.jit(do_not_specialize=["tokens"])
def head_linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    out_strides: tl.tuple,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    CONSTANT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds all of K, so with a `CONSTANT` weight it has that before its input comes."""
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K).to(tl.int64)
    n, head = program % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], program // BLOCKS % HEADS
    token = program // (BLOCKS * HEADS) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    start_successor(PDL)
    wait_for_inputs(PDL and not CONSTANT)
    weight += head * weight_strides[0] + k[:, None] * weight_strides[1] + n * weight_strides[2]
    matrix = tl.load(weight, (k[:, None] < K) & (n < N), 0.0)
    wait_for_inputs(PDL and CONSTANT)
    x += token * x_strides[0] + head * x_strides[1] + k[None, :] * x_strides[2]
    rows = tl.load(x, (token < tokens) & (k[None, :] < K), 0.0)
    if rows.dtype == tl.float32 and K > 256:
        # Two sums round less than one long one. Triton would join them again if they were added.
        is_early = k[None, :] < K // 2
        product = dot(tl.where(is_early, rows, 0.0), matrix, None)
        product -= dot(tl.where(is_early, 0.0, -rows), matrix, None)
    else:
        product = dot(rows, matrix, None)
    out += token * out_strides[0] + head * out_strides[1] + n * out_strides[2]
    store(out, product, (token < tokens) & (n < N))


@register
@dataclass
class HeadLinear(Op):
    """x is [tokens, heads, k] and the weight [heads, k, n]. Returns [tokens, heads, n]."""

    schema = f"head_linear({_SCHEMA}) -> Tensor"

    x: Tensor
    weight: Tensor
    constant_weight: bool

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.x.shape[:2], self.weight.shape[2]))

    def check(self) -> None:
        x, weight = self.x, self.weight
        require_float(x=x)
        require(x.dim() == 3, "x must be [tokens, heads, k], not {}", x.shape)
        fits = weight.dim() == 3 and weight.shape[:2] == x.shape[1:]
        require(fits, "the weight must be [{}, {}, n], not {}", *x.shape[1:], weight.shape)
        require(x.dtype == weight.dtype, "x is {} but the weight is {}", x.dtype, weight.dtype)
        require(x.shape[2] <= MAX_LATENT, "k is above {}", MAX_LATENT)

    def outputs(self, empty: Empty) -> Tensor | None:
        return empty(self.shape, self.x.dtype)

    def reference(self) -> Tensor | None:
        product = widen(self.x).transpose(0, 1) @ widen(self.weight)
        return product.transpose(0, 1).to(self.x.dtype)

    def launch(self, plan: Plan) -> Tensor | None:
        return self.launch_into(plan, plan.empty(self.shape, self.x.dtype))

    def launch_into(self, plan: Plan, out: Tensor) -> Tensor:
        (tokens, heads, n), k = self.shape, self.x.shape[2]
        block_k, is_wide = max(next_power_of_2(k), 16), self.x.itemsize > 2
        block_tokens = 16 if tokens <= FEW_TOKENS or is_wide else 32
        block_n = min(max((8192 if tokens <= FEW_TOKENS or is_wide else 16384) // block_k, 16), 128)
        plan.kernel(
            head_linear_kernel,
            cdiv(tokens, block_tokens) * heads * cdiv(n, block_n),
            x=self.x,
            weight=self.weight,
            out=out,
            x_strides=(self.x.stride(0), *strides_of(self.x, 3)[1:]),
            weight_strides=strides_of(self.weight, 3),
            out_strides=out.stride(),
            tokens=tokens,
            HEADS=heads,
            K=k,
            N=n,
            CONSTANT=self.constant_weight,
            BLOCK_TOKENS=block_tokens,
            BLOCK_K=block_k,
            BLOCK_N=block_n,
        )
        return out


@register
@dataclass
class HeadLinearInto(HeadLinear):
    """`head_linear` for a host that owns the output's memory."""

    schema = f"head_linear_into(Tensor(a!) out, {_SCHEMA}) -> ()"

    out: Tensor

    def check(self) -> None:
        super().check()
        out, dtype = self.out, self.x.dtype
        fits = out.shape == self.shape and out.dtype == dtype
        require(fits, "out must be {} {}, not {} {}", dtype, self.shape, out.dtype, out.shape)

    def outputs(self, empty: Empty) -> None:
        return None

    def reference(self) -> None:
        self.out.copy_(super().reference())  # type: ignore[arg-type]

    def launch(self, plan: Plan) -> None:
        self.launch_into(plan, self.out)
