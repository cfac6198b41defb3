"""The kernel behind `mla_rope`, `mla_rope_cache` and `mla_write_cache`.

A token has one program for each `BLOCK_HEADS` heads of q, and one for its latent and its key.
"""

import triton
import triton.language as tl

from fusion_kernels.norm.norm import norm_gain, norm_scale
from fusion_kernels.rope.heads import (
    assert_positions,
    load_cos_sin,
    load_head,
    rotate_head,
    store_head,
)
from fusion_kernels.runtime.device_functions import load, start_successor, store, wait_for_inputs
from fusion_kernels.runtime.kv_cache import as_cached, assert_slots, destination


@triton.jit(do_not_specialize=["length", "table_rows", "slot_count", "cache_blocks"])
def mla_rope_kernel(
    q: tl.tensor,
    latent: tl.tensor,
    k_rope: tl.tensor,
    q_out: tl.tensor,
    latent_out: tl.tensor,
    k_out: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    latent_cache: tl.tensor,
    rope_cache: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    q_strides: tl.tuple,
    latent_strides: tl.tuple,
    k_strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    position_strides: tl.tuple,
    latent_cache_strides: tl.tuple,
    rope_cache_strides: tl.tuple,
    slot_strides: tl.tuple,
    weight_stride: tl.tensor,
    length: tl.tensor,
    table_rows: tl.tensor,
    slot_count: tl.tensor,
    cache_blocks: tl.tensor,
    cache_size: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KEPT: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    ROPE_START: tl.constexpr,
    NORM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    STAYS_INTERLEAVED: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    INVERSE: tl.constexpr,
    CHECK_INDICES: tl.constexpr,
    PAGE: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEPT: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Without q, nothing is normalised or rotated. A head of q is `KEPT` channels, then `ROPE`."""
    READ: tl.constexpr = (ROPE, ROPE // 2, INTERLEAVED, BLOCK_PAIRS, 1)
    WRITTEN: tl.constexpr = (ROPE, ROPE // 2, STAYS_INTERLEAVED, BLOCK_PAIRS, 1)
    NO_MROPE: tl.constexpr = (None, None, False)
    GROUPS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS + 1
    group, token = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS
    batch = (token // length).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    token = token.to(tl.int64) + tl.zeros((1, 1), tl.int64)
    step, live = token - batch * length, token >= 0
    start_successor(PDL)
    wait_for_inputs(PDL)

    if group == GROUPS - 1:
        channel = tl.arange(0, BLOCK_LATENT)[None, :].to(tl.int64)
        row = latent + batch * latent_strides[0] + step * latent_strides[1]
        values = load(row + channel * latent_strides[2], channel < LATENT)
        key = load_head(
            k_rope + batch * k_strides[0] + step * k_strides[1], k_strides[2], live, READ
        )
        if weight is not None:
            gain = norm_gain(load(weight + channel * weight_stride, channel < LATENT), NORM)
        if slots is not None:
            block, offset, stored = destination(
                slots, slot_strides, token, batch, step, live, slot_count, cache_blocks, cache_size,
                PAGE, CONSECUTIVE,
            )  # fmt: skip
        if q is not None:
            key_angles = load_cos_sin(
                cos, sin, positions, cos_strides, sin_strides, position_strides, batch, step, live,
                table_rows, READ, PER_CHANNEL, NO_MROPE, INVERSE,
            )  # fmt: skip
            values *= norm_scale(tl.sum(values * values), eps, LATENT)
            if weight is not None:
                values *= gain
            key = rotate_head(key, key_angles[0], key_angles[1])
            store(latent_out + token * LATENT + channel, values, channel < LATENT)
            store_head(k_out + token * ROPE, 1, live, key[0], key[1], key[2], WRITTEN)
        if slots is not None:
            dtype: tl.constexpr = tl.float32 if q is None else q_out.dtype.element_ty
            start = block * latent_cache_strides[0] + offset * latent_cache_strides[2]
            values = as_cached(values, scale, token * 0, live, dtype)
            inside = stored & (channel < LATENT)
            store(latent_cache + start + channel * latent_cache_strides[3], values, inside)
            start = block * rope_cache_strides[0] + offset * rope_cache_strides[2]
            store_head(
                rope_cache + start + ROPE_START * rope_cache_strides[3],
                rope_cache_strides[3],
                stored,
                as_cached(key[0], scale, token * 0, live, dtype),
                as_cached(key[1], scale, token * 0, live, dtype),
                key[2],
                WRITTEN,
            )
    elif q is not None:
        head = (group * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]).to(tl.int64)
        kept, exists = tl.arange(0, BLOCK_KEPT)[None, :].to(tl.int64), head < HEADS
        source = q + batch * q_strides[0] + step * q_strides[1] + head * q_strides[2]
        plain = load(source + kept * q_strides[3], exists & (kept < KEPT))
        turned = load_head(source + KEPT * q_strides[3], q_strides[3], exists, READ)
        angles = load_cos_sin(
            cos, sin, positions, cos_strides, sin_strides, position_strides, batch, step, live,
            table_rows, READ, PER_CHANNEL, NO_MROPE, INVERSE,
        )  # fmt: skip
        turned = rotate_head(turned, angles[0], angles[1])
        target = q_out + (token * HEADS + head) * (KEPT + ROPE)
        store(target + kept, plain, exists & (kept < KEPT))
        store_head(target + KEPT, 1, exists, turned[0], turned[1], turned[2], WRITTEN)

    if CHECK_INDICES and group == 0:
        assert_positions(positions, position_strides, batch, step, live, table_rows, NO_MROPE)
        assert_slots(
            slots, slot_strides, batch, step, live, slot_count, cache_size, PAGE, CONSECUTIVE
        )
