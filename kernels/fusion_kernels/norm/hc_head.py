"""`fusion.hc_head`: the head of a hyper-connection, which mixes the residual streams into one."""

from dataclasses import dataclass

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.cards.card import HOPPER
from fusion_kernels.norm.norm import Norm, norm_scale
from fusion_kernels.runtime.device_functions import load, start_successor, store, wait_for_inputs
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

MAX_STREAMS = 8


@triton.jit(do_not_specialize=["tokens"])
def hc_head_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    base_stride: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    mix_eps: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program reads its tokens twice: for the streams' shares, and from the cache to mix them."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    lane = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    x += token * x_strides[0]
    start_successor(PDL)
    wait_for_inputs(PDL)

    squares = tl.zeros((BLOCK_TOKENS, BLOCK), tl.float32)
    sums = (squares,) * STREAMS
    for start in range(0, WIDTH, BLOCK):
        k = start + lane
        for stream in tl.static_range(STREAMS):
            place = x + tl.cast(stream, tl.int64) * x_strides[1] + k * x_strides[2]
            values = load(place, (token < tokens) & (k < WIDTH))
            row, earlier, sums = weight + (stream * WIDTH + k) * weight_strides[1], sums, ()
            squares += values * values
            for share in tl.static_range(STREAMS):
                sums += (
                    earlier[share] + values * load(row + share * weight_strides[0], k < WIDTH),
                )
    factor = norm_scale(tl.sum(squares, 1, keep_dims=True), eps, STREAMS * WIDTH)
    factor, shares = factor * tl.load(scale).to(tl.float32), ()
    for stream in tl.static_range(STREAMS):
        offset = tl.load(base + stream * base_stride).to(tl.float32)
        shares += (tl.sigmoid(tl.sum(sums[stream], 1, keep_dims=True) * factor + offset) + mix_eps,)

    for start in range(0, WIDTH, BLOCK):
        k, mixed = start + lane, tl.zeros((BLOCK_TOKENS, BLOCK), tl.float32)
        mask = (token < tokens) & (k < WIDTH)
        for stream in tl.static_range(STREAMS):
            place = x + tl.cast(stream, tl.int64) * x_strides[1] + k * x_strides[2]
            mixed += shares[stream] * load(place, mask)
        store(out + token * WIDTH + k, mixed, mask)


@register
@dataclass
class HcHead(Op):
    """x is [tokens, streams, hidden]. Returns [tokens, hidden]."""

    schema = (
        "hc_head(Tensor x, Tensor weight, Tensor scale, Tensor base, float eps=1e-06, "
        "float mix_eps=1e-06) -> Tensor"
    )

    x: Tensor
    weight: Tensor
    scale: Tensor
    base: Tensor
    eps: float
    mix_eps: float

    def check(self) -> None:
        x, weight = self.x, self.weight
        require_float(x=x, weight=weight, scale=self.scale)
        fits = x.dim() == 3 and 0 < x.shape[1] <= MAX_STREAMS and x.shape[2] > 0
        require(fits, "x must be [tokens, 1 to {} streams, hidden], not {}", MAX_STREAMS, x.shape)
        sizes = x.shape[1], x.shape[1] * x.shape[2]
        require(weight.shape == sizes, "the weight must be [{}, {}], not {}", *sizes, weight.shape)
        require(self.scale.numel() == 1, "scale must be one value, not {}", self.scale.shape)
        require_vector(x.shape[1], base=self.base)

    def outputs(self, empty: Empty) -> Tensor:
        return empty(self.x.shape[::2], self.x.dtype)

    def reference(self) -> Tensor:
        mixes = F.linear(Norm(None, self.eps).reference(self.x.flatten(1)), widen(self.weight))
        mixes = mixes * widen(self.scale).reshape(()) + widen(self.base)
        return ((mixes.sigmoid() + self.mix_eps)[..., None] * widen(self.x)).sum(1).to(self.x.dtype)

    def launch(self, plan: Plan) -> Tensor:
        out, (tokens, streams, width) = self.outputs(plan.empty), self.x.shape
        # A program's tokens share the loads of the weight.
        block_tokens, warps = (1, 16) if tokens <= 2 * HOPPER.sms else (2, 4)
        plan.kernel(
            hc_head_kernel,
            cdiv(tokens, block_tokens),
            x=self.x,
            weight=self.weight,
            scale=self.scale,
            base=self.base,
            out=out,
            x_strides=self.x.stride(),
            weight_strides=self.weight.stride(),
            base_stride=self.base.stride(0),
            tokens=tokens,
            eps=self.eps,
            mix_eps=self.mix_eps,
            STREAMS=streams,
            WIDTH=width,
            BLOCK_TOKENS=block_tokens,
            BLOCK=min(next_power_of_2(width), 256 * warps),
            num_warps=warps,
        )
        return out
