"""`fusion.moe_sum`: the weighted sum of what each token's experts gave."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.moe.align import check_ids
from fusion_kernels.moe.route import MAX_CHOSEN
from fusion_kernels.runtime.device_functions import load, start_successor, store, wait_for_inputs
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, Op, register, require, require_float, widen


@triton.jit
def sum_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    id_strides: tl.tuple,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = (tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    x += token * x_strides[0] + column * x_strides[2]
    start_successor(PDL)
    wait_for_inputs(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        part = load(x + tl.cast(slot, tl.int64) * x_strides[1], column < WIDTH)
        if weights is not None:
            weight = tl.load(weights + token * weight_strides[0] + slot * weight_strides[1])
            part *= weight.to(tl.float32)
        if ids is not None:
            expert = tl.load(ids + token * id_strides[0] + slot * id_strides[1])
            part = tl.where((expert >= 0) & (expert < EXPERTS), part, 0.0)
        total += part
    store(out + token * WIDTH + column, total, column < WIDTH)


@register
@dataclass
class MoeSum(Op):
    """x is [tokens, top_k, width]. A choice that is none of `experts` adds nothing."""

    schema = (
        "moe_sum(Tensor x, Tensor? weights=None, Tensor? ids=None, int? experts=None, "
        "ScalarType? out_dtype=None) -> Tensor"
    )

    x: Tensor
    weights: Tensor | None
    ids: Tensor | None
    experts: int | None
    out_dtype: torch.dtype | None

    @property
    def bound(self) -> int:
        return 2**31 - 1 if self.experts is None else self.experts

    def check(self) -> None:
        x, weights = self.x, self.weights
        require_float(x=x, weights=weights, out_dtype=self.out_dtype)
        require(x.dim() == 3, "x must be [tokens, top_k, width], not {}", x.shape)
        require(x.shape[1] <= MAX_CHOSEN, "top_k is above {}", MAX_CHOSEN)
        if weights is not None:
            fits = weights.shape == x.shape[:2]
            require(fits, "weights must be {}, not {}", x.shape[:2], weights.shape)
        if self.ids is not None:
            check_ids(self.ids, x.shape[:2])
        require(self.experts is None or self.ids is not None, "experts needs ids")

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.x.shape[::2], self.out_dtype or self.x.dtype)

    def reference(self) -> Tensor:
        parts = widen(self.x) * (1 if self.weights is None else widen(self.weights)[..., None])
        if self.ids is not None:
            parts = parts.masked_fill(((self.ids < 0) | (self.ids >= self.bound))[..., None], 0)
        return parts.sum(1).to(self.out_dtype or self.x.dtype)

    def launch(self, plan: Plan) -> Tensor:
        out, (tokens, top_k, width) = self.outputs(plan.empty), self.x.shape
        block = min(next_power_of_2(width), 512)
        plan.kernel(
            sum_kernel,
            tokens * cdiv(width, block),
            x=self.x,
            weights=self.weights,
            ids=self.ids,
            out=out,
            x_strides=self.x.stride(),
            weight_strides=None if self.weights is None else self.weights.stride(),
            id_strides=None if self.ids is None else self.ids.stride(),
            EXPERTS=self.bound,
            TOP_K=top_k,
            WIDTH=width,
            BLOCK=block,
            num_warps=2,
        )
        return out
