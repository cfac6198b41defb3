"""Device functions that load, normalise, rotate and store a tile with one head in each row.

A head is held in three parts: the first and the second channel of every rotated pair, and the
unrotated tail. `LAYOUT` is (head_dim, pairs, interleaved, block for the pairs, block for the tail).
`MROPE` is (pairs that follow the height, pairs that follow the width, interleaved).
"""

import triton
import triton.language as tl

from fusion_kernels.norm.norm import norm_gain, norm_scale
from fusion_kernels.runtime.device_functions import load, require_in_range, store


@triton.jit
def _load_pairs(
    start: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    if INTERLEAVED:
        channel = tl.arange(0, 2 * BLOCK)[None, :].to(tl.int64)
        both = load(start + channel * stride, live & (channel < 2 * PAIRS))
        first, second = tl.split(tl.reshape(both, (both.shape[0], BLOCK, 2)))
    else:
        pair = tl.arange(0, BLOCK)[None, :].to(tl.int64)
        first = load(start + pair * stride, live & (pair < PAIRS))
        second = load(start + (PAIRS + pair) * stride, live & (pair < PAIRS))
    return first, second


@triton.jit
def load_head(
    start: tl.tensor, stride: tl.tensor, live: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tuple:
    HEAD_DIM: tl.constexpr = LAYOUT[0]
    PAIRS: tl.constexpr = LAYOUT[1]
    first, second = _load_pairs(start, stride, live, PAIRS, LAYOUT[3], LAYOUT[2])
    tail = tl.zeros((first.shape[0], 1), tl.float32)
    if HEAD_DIM > 2 * PAIRS:
        channel = 2 * PAIRS + tl.arange(0, LAYOUT[4])[None, :].to(tl.int64)
        tail = load(start + channel * stride, live & (channel < HEAD_DIM))
    return first, second, tail


@triton.jit
def store_head(
    start: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    tail: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    HEAD_DIM: tl.constexpr = LAYOUT[0]
    PAIRS: tl.constexpr = LAYOUT[1]
    if LAYOUT[2]:
        channel = tl.arange(0, 2 * LAYOUT[3])[None, :].to(tl.int64)
        store(start + channel * stride, tl.interleave(first, second), live & (channel < 2 * PAIRS))
    else:
        pair = tl.arange(0, LAYOUT[3])[None, :].to(tl.int64)
        store(start + pair * stride, first, live & (pair < PAIRS))
        store(start + (PAIRS + pair) * stride, second, live & (pair < PAIRS))
    if HEAD_DIM > 2 * PAIRS:
        rest = 2 * PAIRS + tl.arange(0, LAYOUT[4])[None, :].to(tl.int64)
        store(start + rest * stride, tail, live & (rest < HEAD_DIM))


@triton.jit
def _load_angles(
    start: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    LAYOUT: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> tl.tuple:
    """One row of cos or sin, for the first and for the second channel of each pair."""
    if PER_CHANNEL:
        first, second = _load_pairs(start, stride, live, LAYOUT[1], LAYOUT[3], LAYOUT[2])
    else:
        pair = tl.arange(0, LAYOUT[3])[None, :].to(tl.int64)
        first = load(start + pair * stride, live & (pair < LAYOUT[1]))
        second = first
    return first, second


@triton.jit
def _table_row(position: tl.tensor, live: tl.tensor, table_rows: tl.tensor) -> tl.tensor:
    """A negative position counts from the end, as in indexing; the rest is clamped to the table."""
    row = tl.load(position, live, 0).to(tl.int64)
    return tl.minimum(tl.maximum(tl.where(row < 0, row + table_rows, row), 0), table_rows - 1)


@triton.jit
def assert_positions(
    positions: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    table_rows: tl.tensor,
    MROPE: tl.constexpr,
) -> None:
    """Fail on a position outside the table."""
    if positions is not None:
        for axis in tl.static_range(1 if MROPE[0] is None else 3):
            position = positions + axis * strides[0] + batch * strides[1] + step * strides[2]
            require_in_range(tl.load(position, live, 0).to(tl.int64), table_rows, live)


@triton.jit
def _gather_angles(
    values: tl.tensor,
    strides: tl.tuple,
    rows: tl.tuple,
    live: tl.tensor,
    LAYOUT: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    MROPE: tl.constexpr,
) -> tl.tuple:
    """cos or sin at `rows`: the batch index, then one row index or mRoPE's three."""
    values += rows[0] * strides[0]
    first, second = _load_angles(
        values + rows[1] * strides[1], strides[2], live, LAYOUT, PER_CHANNEL
    )
    if MROPE[0] is not None:
        pair = tl.arange(0, LAYOUT[3])[None, :]
        for axis in tl.static_range(1, 3):
            if MROPE[2]:
                chosen = (pair % 3 == axis) & (pair < 3 * MROPE[axis - 1])
            else:
                chosen = pair >= LAYOUT[1] - MROPE[1] - (2 - axis) * MROPE[0]
            start = values + rows[1 + axis] * strides[1]
            other = _load_angles(start, strides[2], live, LAYOUT, PER_CHANNEL)
            first, second = tl.where(chosen, other[0], first), tl.where(chosen, other[1], second)
    return first, second


@triton.jit
def load_cos_sin(
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    position_strides: tl.tuple,
    batch: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    table_rows: tl.tensor,
    LAYOUT: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    MROPE: tl.constexpr,
    INVERSE: tl.constexpr,
) -> tl.tuple:
    if positions is None:
        rows = (batch, step)
    else:
        position = positions + batch * position_strides[1] + step * position_strides[2]
        rows = (batch, _table_row(position, live, table_rows))
        if MROPE[0] is not None:
            height = _table_row(position + position_strides[0], live, table_rows)
            width = _table_row(position + 2 * position_strides[0], live, table_rows)
            rows = (batch, rows[1], height, width)
    cosines = _gather_angles(cos, cos_strides, rows, live, LAYOUT, PER_CHANNEL, MROPE)
    sines = _gather_angles(sin, sin_strides, rows, live, LAYOUT, PER_CHANNEL, MROPE)
    if INVERSE:
        sines = (-sines[0], -sines[1])
    return cosines, sines


@triton.jit
def rotate_head(x: tl.tuple, cos: tl.tuple, sin: tl.tuple) -> tl.tuple:
    return x[0] * cos[0] - x[1] * sin[0], x[1] * cos[1] + x[0] * sin[1], x[2]


@triton.jit
def norm_and_rotate(
    x: tl.tuple,
    head: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    strides: tl.tuple,
    eps: tl.tensor,
    cos: tl.tuple,
    sin: tl.tuple,
    HEADS: tl.constexpr,
    NORM: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    first, second, tail = x
    if weight is not None:
        gains = load_head(weight + head * strides[0], strides[1], live, LAYOUT)
    if NORM is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        squares += tl.sum(tail * tail, 1, keep_dims=True)
        if ALL_HEADS:
            squares = tl.sum(squares, 0, keep_dims=True) / HEADS
        scale = norm_scale(squares, eps, LAYOUT[0])
        first, second, tail = first * scale, second * scale, tail * scale
    if weight is not None:
        first *= norm_gain(gains[0], NORM)
        second *= norm_gain(gains[1], NORM)
        tail *= norm_gain(gains[2], NORM)
    if bias is not None:
        shifts = load_head(bias + head * strides[2], strides[3], live, LAYOUT)
        first, second, tail = first + shifts[0], second + shifts[1], tail + shifts[2]
    return rotate_head((first, second, tail), cos, sin)
