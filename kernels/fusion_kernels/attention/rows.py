"""Query rows: where they lie, and how their softmax states are saved, merged and written out."""

import triton
import triton.language as tl

from fusion_kernels.attention.keys import load_rows
from fusion_kernels.attention.softmax import HIDDEN, conclude, largest_score, merge
from fusion_kernels.quant.quantiser import quantise, row_scale, store_scales
from fusion_kernels.runtime.device_functions import load, store

STATE_PADDING = tl.constexpr(16)
"""A row of `partial` is the weighted values, then the top and the total in this many floats."""


@triton.jit
def query_rows(row: tl.tensor, place: tl.tuple, GROUP: tl.constexpr) -> tl.tuple:
    """The batch index, token and head of a request's query rows, and which of them exist."""
    batch, first_token, length, kv_head = place
    token, head = first_token + row // GROUP, kv_head * GROUP + row % GROUP
    return batch.to(tl.int64), token.to(tl.int64), head.to(tl.int64), row < length * GROUP


@triton.jit
def at(base: tl.tensor, strides: tl.tuple, rows: tl.tuple) -> tl.tensor:
    return base + rows[0] * strides[0] + rows[1] * strides[1] + rows[2] * strides[2]


@triton.jit
def load_queries(
    q: tl.tensor,
    q_strides: tl.tuple,
    q_rope: tl.tensor,
    q_rope_strides: tl.tuple,
    rows: tl.tuple,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    query = load_rows(at(q, q_strides, rows), q_strides[3], rows[3], SHAPE[0], SHAPE[1])
    if query.dtype.is_fp8():
        query = query.to(tl.float16)
    if q_rope is None:
        queries = (query,)
    else:
        starts = at(q_rope, q_rope_strides, rows)
        rest = load_rows(starts, q_rope_strides[3], rows[3], SHAPE[2], SHAPE[3])
        queries = (query, rest)  # type: ignore[assignment]
    return queries


@triton.jit
def write(
    state: tl.tuple,
    rows: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    lse: tl.tensor,
    peaks: tl.tensor,
    v_scale: tl.tensor,
    static_scale: tl.tensor,
    scales: tl.tensor,
    scale_strides: tl.tuple,
    SCHEME: tl.constexpr,
    HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    NATURAL: tl.constexpr,
) -> None:
    """A `SCHEME` quantises the result, with a static scale or in groups that divide a head."""
    result, log_sum = conclude(state, NATURAL)
    channel = tl.arange(0, result.shape[1])[None, :]
    target = at(out, out_strides, rows)[:, None] + channel.to(tl.int64) * out_strides[3]
    result, live = result * v_scale, rows[3][:, None]
    if SCHEME is None:
        store(target, result, live & (channel < V_DIM))
    else:
        steps, found = quantise(
            result, row_scale((result,), static_scale, None, SCHEME), None, SCHEME
        )
        tl.store(target, steps, live & (channel < V_DIM))
        if scales is not None:
            starts = at(scales, scale_strides, rows)[:, None]
            store_scales(starts, scale_strides[3], found, live, 0, V_DIM, SCHEME)
    row = (rows[0] + rows[1]) * HEADS + rows[2]  # Whoever asks has one batch, or one token in each.
    if lse is not None:
        tl.store(lse + row, log_sum, rows[3])
    if peaks is not None:
        tl.store(peaks + row, largest_score(state, NATURAL), rows[3])


@triton.jit
def save(state: tl.tuple, place: tl.tensor, live: tl.tensor) -> None:
    CHANNELS: tl.constexpr = state[2].shape[1]
    tl.store(place[:, None] + tl.arange(0, CHANNELS)[None, :], state[2], live[:, None])
    tl.store(place + CHANNELS, state[0], live)
    tl.store(place + CHANNELS + 1, state[1], live)


@triton.jit
def merge_saved(
    state: tl.tuple, place: tl.tensor, there: tl.tensor, NATURAL: tl.constexpr
) -> tl.tuple:
    """Take in the states at [rows, splits] addresses."""
    CHANNELS: tl.constexpr = state[2].shape[1]
    weighted = load(place[:, :, None] + tl.arange(0, CHANNELS)[None, None, :], there[:, :, None])
    top, total = tl.load(place + CHANNELS, there, HIDDEN), load(place + CHANNELS + 1, there)
    return merge(state, (top, total, weighted), NATURAL)


@triton.jit
def load_scale(scale: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return 1.0 if scale is None else tl.load(scale + offset)
