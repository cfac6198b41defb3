"""The kernel of `fusion.gated_recurrence`.

A program takes one head of one request, and `BLOCK_V` columns of its [K_DIM, V_DIM] state. Columns
do not depend on one another, so programs share nothing. The tile is read once, and stays in
registers over the request's tokens. Gluon fixes its layout, which Triton would take from q's, and
then sum across warps.
"""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice

from fusion_kernels.linear_attention.requests import COUNTS, locate
from fusion_kernels.runtime.device_functions import (
    INTERPRETED,
    load,
    start_successor,
    store,
    wait_for_inputs,
)
from fusion_kernels.runtime.layouts import jit, lanes


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """On a GPU `tl.exp` is a few units off in the last place, which adds up in a state."""
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Steps are often near 1e-3, so the rounding of `1 + small` is divided out again."""
    small = _exp(-tl.abs(x))
    whole = 1.0 + small
    rounded = whole - 1.0
    log1p = tl.log(whole) * tl.div_rn(small, tl.where(rounded == 0.0, 1.0, rounded))
    return tl.where(x > 0.0, x, 0.0) + tl.where(rounded == 0.0, small, log1p)


@jit
def _over_k(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 0)[None, :]


@jit
def _unit(x: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(_over_k(x * x) + eps)


@jit(do_not_specialize=COUNTS)
def recurrence_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    rates: tl.tensor,
    decay_bias: tl.tensor,
    skip: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    accepted: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    decay_strides: tl.tuple,
    beta_strides: tl.tuple,
    rates_strides: tl.tuple,
    decay_bias_strides: tl.tuple,
    skip_strides: tl.tuple,
    state_strides: tl.tuple,
    index_strides: tl.tuple,
    requests: tl.tensor,
    tokens: tl.tensor,
    slot_count: tl.tensor,
    first_slot: tl.tensor,
    depth: tl.tensor,
    scale: tl.tensor,
    l2_eps: tl.tensor,
    beta_scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    LOG_RATES: tl.constexpr,
    SIGMOID: tl.constexpr,
    DRAFTS: tl.constexpr,
    SETTLED: tl.constexpr,
    ALONG_K: tl.constexpr,
    VECTOR: tl.constexpr,
    RUN: tl.constexpr,
    THREADS: tl.constexpr,
    WARPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `beta` it is the delta rule, and otherwise the selective update."""
    LAYOUT: tl.constexpr = (
        gl.BlockedLayout([VECTOR, 1], [RUN, THREADS // RUN], [1, WARPS], [0, 1])
        if ALONG_K  # Then a sum over k stays within a warp.
        else gl.BlockedLayout([1, VECTOR], [THREADS // RUN, RUN], [WARPS, 1], [1, 0])
    )
    BLOCKS: tl.constexpr = (V_DIM + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    request = (program // (BLOCKS * HEADS)).to(tl.int64)
    head = (program // BLOCKS % HEADS).to(tl.int64)
    channel = lanes(BLOCK_K, gl.SliceLayout(1, LAYOUT))[:, None]
    column = program % BLOCKS * BLOCK_V + lanes(BLOCK_V, gl.SliceLayout(0, LAYOUT))[None, :]
    in_k, in_v = channel < K_DIM, column < V_DIM
    channel, column = channel.to(tl.int64), column.to(tl.int64)
    start_successor(PDL)
    wait_for_inputs(PDL and not SETTLED)
    start, count, _, source, resumes, is_real = locate(
        request, slots, query_starts, lengths, accepted, index_strides, requests, tokens,
        slot_count, first_slot, depth,
    )  # fmt: skip
    out += head * V_DIM + column
    if not is_real:
        wait_for_inputs(PDL and SETTLED)
        for index in range(count):
            tl.store(out + (start + index) * (HEADS * V_DIM), 0.0, in_v)
        return

    state += head * state_strides[1]
    cells = channel * state_strides[2] + column * state_strides[3]
    inside = in_k & in_v
    held = load(state + source * state_strides[0] + cells, inside & resumes)
    if decay_bias is not None:
        decay_bias += head * decay_bias_strides[0]
        if PER_CHANNEL:
            bias = load(decay_bias + channel * decay_bias_strides[1], in_k)
        else:
            bias = tl.load(decay_bias).to(tl.float32)
    if skip is not None:
        passed = tl.load(skip + head * skip_strides[0]).to(tl.float32)
    if rates is not None:
        rate = tl.load(rates + head * rates_strides[0]).to(tl.float32)
        rate = -_exp(rate) if LOG_RATES else rate
    q += head // GROUP * q_strides[1] + channel * q_strides[2]
    k += head // GROUP * k_strides[1] + channel * k_strides[2]
    v += head * v_strides[1] + column * v_strides[2]
    decay += head * decay_strides[1]
    wait_for_inputs(PDL and SETTLED)
    for index in range(count):
        token = start + index
        query, key = load(q + token * q_strides[0], in_k), load(k + token * k_strides[0], in_k)
        value = load(v + token * v_strides[0], in_v)
        if PER_CHANNEL:
            step = load(decay + token * decay_strides[0] + channel * decay_strides[2], in_k)
        else:
            step = tl.load(decay + token * decay_strides[0]).to(tl.float32)
        if beta is not None:
            share = tl.load(beta + token * beta_strides[0] + head * beta_strides[1]).to(tl.float32)
        if DRAFTS:
            entry = request * index_strides[0] + tl.minimum(index, depth - 1) * index_strides[4]
            target = tl.load(slots + entry).to(tl.int64)
        if decay_bias is not None:
            step += bias
        if rates is None:
            kept = _exp(step)
        else:
            step = _softplus(step)
            kept = _exp(step * rate)
        if l2_eps is not None:
            query, key = _unit(query, l2_eps), _unit(key, l2_eps)

        held *= kept
        if beta is None:
            change = step * value
        else:
            share = (tl.sigmoid(share) if SIGMOID else share) * beta_scale
            change = share * (value - _over_k(held * key))
        held += key * change
        result = _over_k(held * query) * scale
        if skip is not None:
            result += passed * value
        store(out + token * (HEADS * V_DIM), result, in_v)
        if DRAFTS:
            is_slot = (target >= first_slot) & (target < slot_count)
            tl.debug_barrier()  # Several warps may read the same cells of a small tile.
            store(state + target * state_strides[0] + cells, held, inside & is_slot)
    if not DRAFTS:
        tl.debug_barrier()
        store(state + source * state_strides[0] + cells, held, inside)
