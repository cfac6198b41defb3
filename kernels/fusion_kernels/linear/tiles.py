"""What the kernels of all linear layers share: finding a program's rows, and the epilogue.

x is [tokens, K]; each weight is [N, K] with dense rows, or for the 16-bit `gemv` dense columns; out
is [tokens, N0 + N1 + N2]. A program takes `BLOCK_N` rows of one weight, and with a gate the same
rows of the up projection. No sum uses atomics: the same call always gives the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusion_kernels.gate.gated_activation import apply_gate
from fusion_kernels.runtime.device_functions import (
    load,
    prefetch,
    start_successor,
    store,
    wait_for_inputs,
)

RUN = tl.constexpr(16)
"""The 8-bit weights of one 16-byte load. They stay in one thread, and share a scale."""


class Epilogue(NamedTuple):
    """`EPILOGUE` in the kernels: the fields of a `Gate`, which `apply_gate` reads, and more."""

    activation: str | None
    limit: float | None
    alpha: float
    up_offset: float
    gated: bool
    """Whether the activation multiplies an up projection."""
    scale: float


@triton.jit
def locate(block: tl.tensor, WIDTHS: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """A block's sibling, its rows in that weight, which of them exist, and its columns in out."""
    return locate_lanes(block, tl.arange(0, BLOCK_N), WIDTHS, BLOCK_N)


@triton.jit
def locate_lanes(
    block: tl.tensor, lanes: tl.tensor, WIDTHS: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    BLOCKS_0: tl.constexpr = (WIDTHS[0] + BLOCK_N - 1) // BLOCK_N
    BLOCKS_1: tl.constexpr = (WIDTHS[1] + BLOCK_N - 1) // BLOCK_N
    sibling, width, first_column = block * 0, block * 0 + WIDTHS[0], block * 0
    if WIDTHS[1] > 0:
        sibling = (block >= BLOCKS_0).to(tl.int32) + (block >= BLOCKS_0 + BLOCKS_1).to(tl.int32)
        block -= tl.where(sibling == 2, BLOCKS_0 + BLOCKS_1, sibling * BLOCKS_0)
        width = tl.where(sibling == 2, WIDTHS[2], tl.where(sibling == 1, WIDTHS[1], WIDTHS[0]))
        first_column = tl.where(sibling == 2, WIDTHS[0] + WIDTHS[1], sibling * WIDTHS[0])
    rows = block * BLOCK_N + lanes
    # Rows past the end repeat the last one, so that reading weights needs no mask.
    return sibling, tl.minimum(rows, width - 1).to(tl.int64), rows < width, first_column + rows


@triton.jit
def choose(
    sibling: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    PACKED_UP: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tuple:
    """A sibling's weight or bias, and where that of the up projection starts."""
    chosen, up = first, first
    if GATED:
        up = first + PACKED_UP if second is None else second
    else:
        if second is not None:
            chosen = tl.where(sibling == 1, second, chosen)
        if third is not None:
            chosen = tl.where(sibling == 2, third, chosen)
    return chosen, up


@triton.jit
def prefetch_rows(rows: tl.tensor, first: tl.tensor, K: tl.constexpr, LINES: tl.constexpr) -> None:
    LINE: tl.constexpr = 128 if rows.dtype.element_ty.primitive_bitwidth == 8 else 64
    if LINES > 0:
        prefetch(rows[:, None] + tl.minimum(first + LINE * tl.arange(0, LINES), K - 1)[None, :])


@triton.jit
def load_weights(
    rows: tl.tensor, k: tl.tensor, K: tl.constexpr, EVEN: tl.constexpr, STRIDE: tl.constexpr = 1
) -> tl.tensor:
    """Each weight is read once in a step, so it should not push anything else out of L2."""
    if EVEN:
        tile = tl.load(rows + k * STRIDE, eviction_policy="evict_first")
    else:
        tile = tl.load(rows + k * STRIDE, k < K, 0.0, eviction_policy="evict_first")
    return tile


@triton.jit
def scale_rows(
    sibling: tl.tensor,
    rows: tl.tensor,
    s0: tl.tensor,
    s1: tl.tensor,
    s2: tl.tensor,
    SCALE_BLOCK: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    N0: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tuple:
    """Where the scales of `rows` start, and those of the same rows of the up projection."""
    scales, up_scales = choose(sibling, s0, s1, s2, 0, GATED)
    up_rows = rows + N0 if s1 is None else rows
    if SCALE_BLOCK.rows > 1:
        rows, up_rows = rows // SCALE_BLOCK.rows, up_rows // SCALE_BLOCK.rows
    return scales + rows * SCALE_STRIDES[0], up_scales + up_rows * SCALE_STRIDES[0]


@triton.jit
def scales_at(
    starts: tl.tensor, stride: tl.tensor, k: tl.tensor, K: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    return tl.load(starts + k // GROUP * stride, k < K, 0.0).to(tl.float32)


@triton.jit
def load_runs(
    row: tl.tensor, stride: tl.tensor, start: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Load each run in two halves. Otherwise Triton would move the weights to the layout of x."""
    HALF: tl.constexpr = RUN // 2
    k = start + RUN * tl.arange(0, BLOCK_K // RUN)[:, None] + tl.arange(0, HALF)[None, :]
    first = load(row + k.to(tl.int64) * stride, k < K)
    second = load(row + (k + HALF).to(tl.int64) * stride, k + HALF < K)
    return tl.reshape(tl.permute(tl.join(first, second), (0, 2, 1)), (1, BLOCK_K))


@triton.jit
def load_input(
    x: tl.tensor,
    x_residual: tl.tensor,
    x_strides: tl.tuple,
    x_residual_strides: tl.tuple,
    token: tl.tensor,
    k: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    k = k.to(tl.int64)
    values = load(x + token * x_strides[0] + k * x_strides[1], mask)
    if x_residual is not None:
        values += load(x_residual + token * x_residual_strides[0] + k * x_residual_strides[1], mask)
    return values


@triton.jit
def write_total(
    x: tl.tensor,
    x_residual: tl.tensor,
    total: tl.tensor,
    x_strides: tl.tuple,
    x_residual_strides: tl.tuple,
    token: tl.tensor,
    K: tl.constexpr,
    PDL: tl.constexpr,
    lanes: tl.tensor = None,
) -> None:
    """Write one token's `x + x_residual`. A Gluon kernel gives `lanes`, with their layout."""
    start_successor(PDL)
    wait_for_inputs(PDL)
    token = token.to(tl.int64)
    along = tl.arange(0, 4096) if lanes is None else lanes
    for start in range(0, K, along.numel):
        k = start + along
        values = load_input(x, x_residual, x_strides, x_residual_strides, token, k, k < K)
        store(total + token * K + k, values, k < K)


@triton.jit
def finish(
    result: tl.tensor,
    up: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    place: tl.tuple,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    residual: tl.tensor,
    residual_strides: tl.tuple,
    out: tl.tensor,
    WIDTHS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """The epilogue, on a [rows, tokens] tile: bias, activation, scale, residual, store."""
    rows, mask, column = place[1][:, None], place[2][:, None] & live, place[3][:, None].to(tl.int64)
    if b0 is not None:
        bias, up_bias = choose(place[0], b0, b1, b2, WIDTHS[0], EPILOGUE.gated)
        result += tl.load(bias + rows).to(tl.float32)
        if EPILOGUE.gated:
            up += tl.load(up_bias + rows).to(tl.float32)
    if EPILOGUE.activation is not None:
        result = apply_gate(result, up if EPILOGUE.gated else 1.0, EPILOGUE)
    if EPILOGUE.scale != 1:
        result *= EPILOGUE.scale
    if residual is not None:
        result += load(residual + token * residual_strides[0] + column * residual_strides[1], mask)
    store(out + token * (WIDTHS[0] + WIDTHS[1] + WIDTHS[2]) + column, result, mask)


@triton.jit
def store_partial(
    result: tl.tensor,
    up: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    place: tl.tuple,
    partial: tl.tensor,
    WIDTHS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """`partial` is [tokens, splits (times 2 with a gate), outputs], in float32."""
    partial += slot * (2 * WIDTHS[0] if GATED else WIDTHS[0] + WIDTHS[1] + WIDTHS[2])
    tl.store(partial + place[3][:, None], result, place[2][:, None] & live)
    if GATED:
        tl.store(partial + WIDTHS[0] + place[3][:, None], up, place[2][:, None] & live)


@triton.jit
def sum_splits_kernel(
    partial: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    residual_strides: tl.tuple,
    EPILOGUE: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Finish a product that was split along K. A program takes `BLOCK_N` outputs of one token."""
    WIDTHS: tl.constexpr = (N0, N1, N2)
    COLUMNS: tl.constexpr = 2 * N0 if EPILOGUE.gated else N0 + N1 + N2
    BLOCKS: tl.constexpr = -(-N0 // BLOCK_N) - (-N1 // BLOCK_N) - (-N2 // BLOCK_N)
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    place = locate(tl.program_id(0) % BLOCKS, WIDTHS, BLOCK_N)
    partial += token * SPLITS * COLUMNS + place[3][:, None]
    start_successor(PDL)
    wait_for_inputs(PDL)

    result, up = tl.zeros((BLOCK_N, 1), tl.float32), tl.zeros((BLOCK_N, 1), tl.float32)
    for split in tl.static_range(SPLITS):
        result += load(partial + split * COLUMNS, place[2][:, None])
        if EPILOGUE.gated:
            up += load(partial + split * COLUMNS + N0, place[2][:, None])
    finish(
        result, up, token, True, place, b0, b1, b2, residual, residual_strides, out, WIDTHS,
        EPILOGUE,
    )  # fmt: skip
