"""Lightning attention: `state = exp(-slope) * state + k.T @ v`, then `out = scale * q @ state`.

A program takes one head of one request, and `BLOCK_V` columns of its state. q, k, v and out are
[tokens, heads, channels], and the state is [slots, heads, k's channels, v's channels].
"""

import triton
import triton.language as tl

from fusion_kernels.runtime.device_functions import (
    dot,
    load,
    narrow,
    start_successor,
    store,
    wait_for_inputs,
)


@triton.jit
def _program(HEADS: tl.constexpr, V_DIM: tl.constexpr, BLOCK_V: tl.constexpr) -> tl.tuple:
    """The request, the head and the columns."""
    BLOCKS: tl.constexpr = (V_DIM + BLOCK_V - 1) // BLOCK_V
    program = tl.program_id(0)
    column = (program % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)).to(tl.int64)
    return (
        (program // (BLOCKS * HEADS)).to(tl.int64),
        (program // BLOCKS % HEADS).to(tl.int64),
        column,
    )


@triton.jit
def _slot(
    slots: tl.tensor,
    lengths: tl.tensor,
    strides: tl.tuple,
    request: tl.tensor,
    tokens: tl.tensor,
    slot_count: tl.tensor,
) -> tl.tuple:
    """A request's slot, whether it has one, and whether that holds its earlier tokens."""
    slot = request if slots is None else tl.load(slots + request * strides[0]).to(tl.int64)
    is_real = (slot >= 0) & (slot < slot_count)
    resumes = is_real
    if lengths is not None:
        length = tl.load(lengths + request * strides[1])
        is_real, resumes = is_real & (length > 0), is_real & (length > tokens)
    return slot, is_real, resumes


@triton.jit
def _activated(x: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    if SILU:
        x = x.to(tl.float32)
        x = x * tl.sigmoid(x)
    return x


@triton.jit
def _operand(
    pointers: tl.tensor, mask: tl.tensor, SILU: tl.constexpr, TANH: tl.constexpr
) -> tl.tensor:
    """With `TANH`, SiLU takes NVIDIA's one instruction, which is four times finer than bfloat16."""
    x = tl.load(pointers, mask, 0.0)
    if SILU and TANH:
        half = x.to(tl.float32) * 0.5
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1
        )
        x = (half * tanh + half).to(x.dtype)
    elif SILU:
        x = narrow(_activated(x, SILU), x.dtype)
    return x


@triton.jit
def _cells(
    state: tl.tensor,
    strides: tl.tuple,
    slot: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    state += slot * strides[0] + head * strides[1]
    return state + channel[:, None] * strides[2] + column[None, :] * strides[3]


@triton.jit(do_not_specialize=["slot_count"])
def step_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    slopes: tl.tensor,
    state: tl.tensor,
    new_state: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    state_strides: tl.tuple,
    new_state_strides: tl.tuple,
    vector_strides: tl.tuple,
    slot_count: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token for each request."""
    token, head, column = _program(HEADS, V_DIM, BLOCK_V)
    channel = tl.arange(0, BLOCK_K).to(tl.int64)
    inside = (channel[:, None] < K_DIM) & (column[None, :] < V_DIM)
    start_successor(PDL)
    wait_for_inputs(PDL)
    slot, is_real, resumes = _slot(slots, lengths, vector_strides, token, 1, slot_count)
    held = load(_cells(state, state_strides, slot, head, channel, column), inside & resumes)
    down, across = channel[:, None], column[None, :]
    query = load(q + token * q_strides[0] + head * q_strides[1] + down * q_strides[2], down < K_DIM)
    key = load(k + token * k_strides[0] + head * k_strides[1] + down * k_strides[2], down < K_DIM)
    v += token * v_strides[0] + head * v_strides[1]
    value = load(v + across * v_strides[2], across < V_DIM)
    decay = tl.exp(-tl.load(slopes + head * vector_strides[2]).to(tl.float32))
    held = held * decay + _activated(key, SILU) * _activated(value, SILU)
    store(_cells(new_state, new_state_strides, slot, head, channel, column), held, inside & is_real)
    result = tl.where(is_real, tl.sum(_activated(query, SILU) * held, 0) * scale, 0.0)
    store(out + (token * HEADS + head) * V_DIM + column, result, column < V_DIM)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, earlier: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """At the precision of `dtype`. Sums outgrow float16, so that takes TF32, which is as fine."""
    if dtype == tl.float16:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), earlier)
    else:
        a = a if a.dtype == dtype else narrow(a, dtype)
        b = b if b.dtype == dtype else narrow(b, dtype)
        result = dot(a, b, earlier)
    return result


@triton.jit(do_not_specialize=["slot_count", "requests", "tokens"])
def block_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    slopes: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    state_strides: tl.tuple,
    vector_strides: tl.tuple,
    slot_count: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    SILU: tl.constexpr,
    TANH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Any number of tokens for each request, a block at a time, with the state in registers.

    Tokens after the last request count as one more request, which has no slot.
    """
    dtype: tl.constexpr = q.dtype.element_ty
    request, head, column = _program(HEADS, V_DIM, BLOCK_V)
    channel, lane = tl.arange(0, BLOCK_K).to(tl.int64), tl.arange(0, BLOCK_TOKENS)
    in_k, in_v = channel[None, :] < K_DIM, column[None, :] < V_DIM
    start_successor(PDL)
    wait_for_inputs(PDL)
    query_starts += request * vector_strides[3]
    start = tl.minimum(tl.maximum(tl.load(query_starts), 0), tokens).to(tl.int64)
    end = tl.load(query_starts + vector_strides[3], request < requests, tokens)
    count = (tl.minimum(end, tokens) - start).to(tl.int32)
    token = start + lane[:, None]
    out += (token * HEADS + head) * V_DIM + column[None, :]
    slot, is_real, resumes = request, request < 0, request < 0
    if request < requests:
        slot, is_real, resumes = _slot(slots, lengths, vector_strides, request, count, slot_count)
    if (count <= 0) | ~is_real:
        for first in range(0, count, BLOCK_TOKENS):
            live = first + lane[:, None] < count
            tl.store(out + tl.cast(first, tl.int64) * (HEADS * V_DIM), 0.0, live & in_v)
        return

    state = _cells(state, state_strides, slot, head, channel, column)
    inside = (channel[:, None] < K_DIM) & in_v
    held = load(state, inside & resumes)
    slope = tl.load(slopes + head * vector_strides[2]).to(tl.float32)
    slope = tl.where(slope > 1e4, 1e4, slope)  # Infinity times a distance of 0 would be NaN.
    distance = lane[:, None] - lane[None, :]
    within = tl.where(distance >= 0, tl.exp(-slope * tl.maximum(distance, 0)), 0.0)
    since_block = tl.exp(-slope * (lane[:, None] + 1))
    q += token * q_strides[0] + head * q_strides[1] + channel[None, :] * q_strides[2]
    k += token * k_strides[0] + head * k_strides[1] + channel[None, :] * k_strides[2]
    v += token * v_strides[0] + head * v_strides[1] + column[None, :] * v_strides[2]
    for first in range(0, count, BLOCK_TOKENS):
        size, step = tl.minimum(count - first, BLOCK_TOKENS), tl.cast(first, tl.int64)
        live = lane[:, None] < size
        query = _operand(q + step * q_strides[0], live & in_k, SILU, TANH)
        key = tl.trans(_operand(k + step * k_strides[0], live & in_k, SILU, TANH))
        value = _operand(v + step * v_strides[0], live & in_v, SILU, TANH)
        result = _product(query, held, None, dtype) * since_block
        result = _product(_product(query, key, None, dtype) * within, value, result, dtype)
        store(out + step * (HEADS * V_DIM), result * scale, live & in_v)
        until_end = tl.exp(-slope * tl.maximum(size - 1 - lane[:, None], 0))
        held = _product(key, value.to(tl.float32) * until_end, held * tl.exp(-slope * size), dtype)
    store(state, held, inside)
