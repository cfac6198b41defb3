"""The kernel behind `qk_norm_rope` and `rope_kv_cache`.

q, k and v are [batch, length, heads, head_dim] at any strides. A program takes `BLOCK_TOKENS`
tokens by `BLOCK_HEADS` heads of one of the three, as a tile with a row for each token and head.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from fusion_kernels.rope.heads import (
    assert_positions,
    load_cos_sin,
    load_head,
    norm_and_rotate,
    store_head,
)
from fusion_kernels.runtime.device_functions import load, start_successor, store, wait_for_inputs
from fusion_kernels.runtime.kv_cache import as_cached, assert_slots, destination
from fusion_kernels.runtime.launch import next_power_of_2

NO_CACHE: dict[str, Any] = {
    **dict.fromkeys(("v", "k_cache", "v_cache", "slots", "k_scale", "v_scale", "PAGE")),
    **dict.fromkeys(("v_strides", "k_cache_strides", "v_cache_strides", "slot_strides")),
    **dict.fromkeys(("slot_count", "cache_blocks", "cache_size", "V_DIM", "BLOCK_V"), 0),
    "scale_strides": (0, 0),
    "CONSECUTIVE": False,
    "K_DTYPE": None,
}


@dataclass(frozen=True)
class RopeConfig:
    block_tokens: int
    block_heads: int
    num_warps: int


def rope_config(q_heads: int, k_heads: int, head_dim: int, norm: str) -> RopeConfig:
    width = next_power_of_2(head_dim)
    if norm == "all_heads":
        block_tokens, block_heads = 1, next_power_of_2(max(q_heads, k_heads))
    else:
        rows = max(1024 // width, 1)
        # The largest tile that neither q's nor k's heads leave partly empty.
        block_heads = min(q_heads & -q_heads, k_heads & -k_heads, rows)
        block_tokens = rows // block_heads
    warps = block_tokens * block_heads * width // 512
    return RopeConfig(block_tokens, block_heads, min(max(warps, 1), 16))


@triton.jit
def _at(base: tl.tensor, strides: tl.tuple, i: tl.tensor, j: tl.tensor, k: tl.tensor) -> tl.tensor:
    return base + i * strides[0] + j * strides[1] + k * strides[2]


@triton.jit(
    do_not_specialize=["tokens", "length", "table_rows", "slot_count", "cache_blocks", "cache_size"]
)
def rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    table_rows: tl.tensor,
    slot_count: tl.tensor,
    cache_blocks: tl.tensor,
    cache_size: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_cache_strides: tl.tuple,
    v_cache_strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    position_strides: tl.tuple,
    slot_strides: tl.tuple,
    q_vector_strides: tl.tuple,
    k_vector_strides: tl.tuple,
    scale_strides: tl.tuple,
    eps: tl.tensor,
    IN_PLACE: tl.constexpr,
    BATCHED: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    K_DTYPE: tl.constexpr,
    NORM: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    HEIGHT_PAIRS: tl.constexpr,
    WIDTH_PAIRS: tl.constexpr,
    MROPE_INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
    CHECK_INDICES: tl.constexpr,
    PAGE: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    LAYOUT: tl.constexpr = (HEAD_DIM, PAIRS, INTERLEAVED, BLOCK_PAIRS, BLOCK_TAIL)
    MROPE: tl.constexpr = (HEIGHT_PAIRS, WIDTH_PAIRS, MROPE_INTERLEAVED)
    Q_GROUPS: tl.constexpr = (Q_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    K_GROUPS: tl.constexpr = (K_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    GROUPS: tl.constexpr = Q_GROUPS + (K_GROUPS if v is None else 2 * K_GROUPS)

    row = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)[:, None]
    group = tl.program_id(0) % GROUPS
    token = tl.program_id(0) // GROUPS * BLOCK_TOKENS + row // BLOCK_HEADS
    batch = (token // length if BATCHED else token * 0).to(tl.int64)
    token = token.to(tl.int64)
    step = token - batch * length
    in_q = group < Q_GROUPS
    head = tl.where(in_q, group, (group - Q_GROUPS) % K_GROUPS) * BLOCK_HEADS + row % BLOCK_HEADS
    head = head.to(tl.int64)
    live = (token < tokens) & (head < tl.where(in_q, Q_HEADS, K_HEADS))
    start_successor(PDL)
    wait_for_inputs(PDL)

    # Each branch starts with its loads from device memory, so that their latencies overlap.
    if in_q:
        x = load_head(_at(q, q_strides, batch, step, head), q_strides[3], live, LAYOUT)
        cosines, sines = load_cos_sin(
            cos, sin, positions, cos_strides, sin_strides, position_strides, batch, step, live,
            table_rows, LAYOUT, PER_CHANNEL, MROPE, INVERSE,
        )  # fmt: skip
        first, second, tail = norm_and_rotate(
            x, head, live, q_weight, q_bias, q_vector_strides, eps, cosines, sines, Q_HEADS, NORM,
            ALL_HEADS, LAYOUT,
        )  # fmt: skip
        if IN_PLACE:
            rows = _at(q, q_strides, batch, step, head)
            store_head(rows, q_strides[3], live, first, second, tail, LAYOUT)
        else:
            rows = q_out + (token * Q_HEADS + head) * HEAD_DIM
            store_head(rows, 1, live, first, second, tail, LAYOUT)
    elif group < Q_GROUPS + K_GROUPS:
        x = load_head(_at(k, k_strides, batch, step, head), k_strides[3], live, LAYOUT)
        if v is not None:
            place = destination(
                slots, slot_strides, token, batch, step, live, slot_count, cache_blocks, cache_size,
                PAGE, CONSECUTIVE,
            )  # fmt: skip
        cosines, sines = load_cos_sin(
            cos, sin, positions, cos_strides, sin_strides, position_strides, batch, step, live,
            table_rows, LAYOUT, PER_CHANNEL, MROPE, INVERSE,
        )  # fmt: skip
        first, second, tail = norm_and_rotate(
            x, head, live, k_weight, k_bias, k_vector_strides, eps, cosines, sines, K_HEADS, NORM,
            ALL_HEADS, LAYOUT,
        )  # fmt: skip
        if IN_PLACE:
            store_head(
                _at(k, k_strides, batch, step, head),
                k_strides[3],
                live,
                first,
                second,
                tail,
                LAYOUT,
            )
        elif k_out is not None:
            store_head(
                k_out + (token * K_HEADS + head) * HEAD_DIM, 1, live, first, second, tail, LAYOUT
            )
        if v is not None:
            half: tl.constexpr = tl.float16 if K_DTYPE == "torch.float16" else tl.bfloat16
            dtype: tl.constexpr = tl.float32 if K_DTYPE == "torch.float32" else half
            store_head(
                _at(k_cache, k_cache_strides, place[0], head, place[1]),
                k_cache_strides[3],
                place[2],
                as_cached(first, k_scale, head * scale_strides[0], live, dtype),
                as_cached(second, k_scale, head * scale_strides[0], live, dtype),
                as_cached(tail, k_scale, head * scale_strides[0], live, dtype),
                LAYOUT,
            )
    elif v is not None:
        channel = tl.arange(0, BLOCK_V)[None, :].to(tl.int64)
        source = _at(v, v_strides, batch, step, head) + channel * v_strides[3]
        values = load(source, live & (channel < V_DIM))
        block, offset, stored = destination(
            slots, slot_strides, token, batch, step, live, slot_count, cache_blocks, cache_size,
            PAGE, CONSECUTIVE,
        )  # fmt: skip
        values = as_cached(values, v_scale, head * scale_strides[1], live, tl.float32)
        target = _at(v_cache, v_cache_strides, block, head, offset) + channel * v_cache_strides[3]
        store(target, values, stored & (channel < V_DIM))

    # An assertion holds a barrier, so it comes after the work, and in one group of heads only.
    if CHECK_INDICES and group == GROUPS - 1:
        assert_positions(positions, position_strides, batch, step, live, table_rows, MROPE)
        assert_slots(
            slots, slot_strides, batch, step, live, slot_count, cache_size, PAGE, CONSECUTIVE
        )
