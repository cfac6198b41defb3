"""`fusion.write_kv_cache`: store keys and values in a paged cache, in place."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.rope.qk_norm_rope import MAX_HEAD_DIM
from fusion_kernels.runtime.device_functions import load, start_successor, store, wait_for_inputs
from fusion_kernels.runtime.kv_cache import (
    INDEX_DTYPES,
    as_cached,
    check_cache,
    destination,
    paged_places,
    write,
)
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, Op, register, require, require_float
from fusion_kernels.runtime.rows import strides_of


@triton.jit
def _copy(
    x: tl.tensor,
    cache: tl.tensor,
    scale: tl.tensor,
    strides: tl.tuple,
    cache_strides: tl.tuple,
    scale_stride: tl.tensor,
    rows: tl.tuple,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, head, block, offset, live = rows
    channel = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    x += token * strides[0] + head * strides[1] + channel * strides[2]
    values = load(x, live & (channel < SIZE))
    values = as_cached(values, scale, head * scale_stride, live, tl.float32)
    cache += block * cache_strides[0] + head * cache_strides[1] + offset * cache_strides[2]
    store(cache + channel * cache_strides[3], values, live & (channel < SIZE))


@triton.jit(do_not_specialize=["tokens", "blocks"])
def write_kv_cache_kernel(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_cache_strides: tl.tuple,
    v_cache_strides: tl.tuple,
    slot_strides: tl.tuple,
    scale_strides: tl.tuple,
    tokens: tl.tensor,
    blocks: tl.tensor,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = (tl.program_id(0) // 2).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    token, head = row // HEADS, row % HEADS
    start_successor(PDL)
    wait_for_inputs(PDL)
    block, offset, live = destination(
        slots, slot_strides, token, token, token, token < tokens, tokens, blocks, PAGE, PAGE, False
    )
    rows = (token, head, block, offset, live)
    if tl.program_id(0) % 2 == 0:
        _copy(k, k_cache, k_scale, k_strides, k_cache_strides, scale_strides[0], rows, K_DIM, BLOCK)
    else:
        _copy(v, v_cache, v_scale, v_strides, v_cache_strides, scale_strides[1], rows, V_DIM, BLOCK)


@register
@dataclass
class WriteKVCache(Op):
    """Returns nothing. `docs/ops.md` describes the arguments."""

    schema = (
        "write_kv_cache(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
        "Tensor? k_scale=None, Tensor? v_scale=None) -> ()"
    )

    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None

    def check(self) -> None:
        k, v, slots = self.k, self.v, self.slots
        require_float(k=k, v=v)
        for name, x in (("k", k), ("v", v)):
            require(x.dim() == 3, "{} must be [tokens, heads, head_dim], not {}", name, x.shape)
            require(x.shape[2] <= MAX_HEAD_DIM, "{}'s head_dim is above {}", name, MAX_HEAD_DIM)
        require(k.shape[:2] == v.shape[:2], "k is {} but v is {}", k.shape, v.shape)
        check_cache("k", k, self.k_cache, self.k_scale)
        check_cache("v", v, self.v_cache, self.v_scale)
        shapes = self.k_cache.shape, self.v_cache.shape
        require(shapes[0][:3] == shapes[1][:3], "k_cache is {} but v_cache is {}", *shapes)
        require(slots.dtype in INDEX_DTYPES, "slots must be int32 or int64: {}", slots.dtype)
        require(slots.dim() == 1, "slots must have one dimension, not shape {}", slots.shape)

    def outputs(self, empty: Empty) -> None:
        return None

    def reference(self) -> None:
        places = paged_places(self.slots[: self.k.shape[0]].long(), self.k_cache)
        write(self.k, self.k_cache, self.k_scale, places)
        write(self.v, self.v_cache, self.v_scale, places)

    def launch(self, plan: Plan) -> None:
        k, v = self.k, self.v
        tokens, heads = min(len(k), len(self.slots)), k.shape[1]
        block = next_power_of_2(max(k.shape[2], v.shape[2]))
        block_rows = max(1024 // block, 1)
        plan.kernel(
            write_kv_cache_kernel,
            2 * cdiv(tokens * heads, block_rows) if self.k_cache.shape[2] else 0,
            k=k,
            v=v,
            k_cache=self.k_cache,
            v_cache=self.v_cache,
            slots=self.slots,
            k_scale=self.k_scale,
            v_scale=self.v_scale,
            k_strides=strides_of(k, 3),
            v_strides=strides_of(v, 3),
            k_cache_strides=strides_of(self.k_cache, 4),
            v_cache_strides=strides_of(self.v_cache, 4),
            slot_strides=strides_of(self.slots, 2),
            scale_strides=(*strides_of(self.k_scale, 1), *strides_of(self.v_scale, 1)),
            tokens=tokens,
            blocks=len(self.k_cache),
            HEADS=heads,
            K_DIM=k.shape[2],
            V_DIM=v.shape[2],
            PAGE=self.k_cache.shape[2],
            BLOCK_ROWS=block_rows,
            BLOCK=block,
            num_warps=2,
        )
