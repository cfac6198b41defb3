"""`fusion.router_linear`: a narrow linear layer, after a norm whose result others need too."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.linear.tiles import load_input
from fusion_kernels.norm.norm import Norm, norm_gain, norm_scale
from fusion_kernels.runtime.device_functions import (
    exact_float,
    load,
    narrow,
    start_successor,
    store,
    wait_for_inputs,
)
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import (
    Empty,
    Op,
    register,
    require,
    require_float,
    require_vector,
    widen,
)
from fusion_kernels.runtime.rows import strides_of

MAX_WIDTH = 16384


@triton.jit
def router_kernel(
    x: tl.tensor,
    x_residual: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    x_strides: tl.tuple,
    x_residual_strides: tl.tuple,
    weight_strides: tl.tuple,
    vector_strides: tl.tuple,
    eps: tl.tensor,
    NORM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CONSTANT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes whole rows of the weight for one token. A token's first stores the norm."""
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    n = (block * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]).to(tl.int64)
    k = tl.arange(0, BLOCK_K)[None, :].to(tl.int64)
    start_successor(PDL)
    wait_for_inputs(PDL and not CONSTANT)
    tile = tl.load(weight + n * weight_strides[0] + k * weight_strides[1], (n < N) & (k < K), 0.0)
    if gain is not None:
        gains = tl.load(gain + k * vector_strides[0], k < K, 0.0)
    wait_for_inputs(PDL and CONSTANT)

    values = load_input(x, x_residual, x_strides, x_residual_strides, token, k, k < K)
    offsets = 0.0 if bias is None else load(bias + n * vector_strides[1], n < N)
    if total is not None:
        store(total + token * K + k, values, (k < K) & (block == 0))
    if normed is not None:
        values *= norm_scale(tl.sum(values * values), eps, K)
        if gain is not None:
            values *= norm_gain(gains, NORM)
        values = narrow(values, normed.dtype.element_ty)
        tl.store(normed + token * K + k, values, (k < K) & (block == 0))
    products = tile.to(tl.float32) * exact_float(values)
    store(out + token * N + n, tl.sum(products, 1, keep_dims=True) + offsets, n < N)


@register
@dataclass
class RouterLinear(Op):
    """Returns the logits; then with `norm` their input; then with `x_residual` the sum."""

    schema = (
        "router_linear(Tensor x, Tensor weight, Tensor? bias=None, Tensor? x_residual=None, "
        "bool norm=False, Tensor? norm_weight=None, float eps=1e-06, float weight_offset=0.0, "
        "ScalarType? out_dtype=None, bool constant_weights=False) -> Tensor[]"
    )
    by_token = ("x", "x_residual")

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    x_residual: Tensor | None
    norm: bool
    norm_weight: Tensor | None
    eps: float
    weight_offset: float
    out_dtype: torch.dtype | None
    constant_weights: bool

    @property
    def normaliser(self) -> Norm:
        return Norm(self.norm_weight, self.eps, self.weight_offset)

    def check(self) -> None:
        x, weight, added = self.x, self.weight, self.x_residual
        require_float(x=x, weight=weight, out_dtype=self.out_dtype)
        require(x.dim() == 2, "x must be [tokens, inputs], not {}", x.shape)
        require(0 < x.shape[1] <= MAX_WIDTH, "x's width {} is not in 1..{}", x.shape[1], MAX_WIDTH)
        fits = weight.dim() == 2 and weight.shape[1] == x.shape[1] and weight.shape[0] > 0
        require(fits, "the weight must be [outputs, {}], not {}", x.shape[1], weight.shape)
        require_vector(weight.shape[0], bias=self.bias)
        require_vector(x.shape[1], norm_weight=self.norm_weight)
        unused = added is None and self.norm_weight is None
        require(self.norm or unused, "x_residual and norm_weight need norm=True")
        if added is not None:
            fits = added.shape == x.shape and added.dtype == x.dtype
            message = "x is {} {} but x_residual is {} {}"
            require(fits, message, x.dtype, x.shape, added.dtype, added.shape)

    def outputs(self, empty: Empty) -> list[Tensor]:
        x, rows = self.x, self.norm + (self.x_residual is not None)
        logits = empty((x.shape[0], self.weight.shape[0]), self.out_dtype or x.dtype)
        return [logits, *(empty(x.shape, x.dtype) for _ in range(rows))]

    def reference(self) -> list[Tensor]:
        x, dtype, rows = widen(self.x), self.x.dtype, list[Tensor]()
        if self.x_residual is not None:
            x = x + widen(self.x_residual)
            rows = [x.to(dtype)]
        if self.norm:
            x = self.normaliser.reference(x).to(dtype)
            rows = [x, *rows]
        bias = None if self.bias is None else widen(self.bias)
        return [F.linear(widen(x), widen(self.weight), bias).to(self.out_dtype or dtype), *rows]

    def launch(self, plan: Plan) -> list[Tensor]:
        results, (tokens, k), n = self.outputs(plan.empty), self.x.shape, len(self.weight)
        out, normed, total = [*results, None, None][:3]
        block_k = next_power_of_2(k)
        block_n = min(next_power_of_2(cdiv(tokens * n, 128)), max(32768 // block_k, 1), 8)
        block_n = 64 if plan.card.is_interpreter else block_n
        plan.kernel(
            router_kernel,
            tokens * cdiv(n, block_n),
            x=self.x,
            x_residual=self.x_residual,
            gain=self.norm_weight,
            weight=self.weight,
            bias=self.bias,
            out=out,
            normed=normed,
            total=total,
            x_strides=self.x.stride(),
            x_residual_strides=(self.x if self.x_residual is None else self.x_residual).stride(),
            weight_strides=self.weight.stride(),
            vector_strides=(*strides_of(self.norm_weight, 1), *strides_of(self.bias, 1)),
            **self.normaliser.arguments(),
            N=n,
            K=k,
            CONSTANT=self.constant_weights,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            num_warps=min(max(block_k // 512, 1), 8),
        )
        return results
