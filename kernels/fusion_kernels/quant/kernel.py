"""The kernel behind `quantize`, `norm_quant` and `activation_quant`, and its launch settings."""

import triton
import triton.language as tl

from fusion_kernels.gate.gated_activation import apply_gate
from fusion_kernels.norm.norm import norm_gain, norm_scale_of_tiles
from fusion_kernels.quant.quantiser import quantise, row_scale, store_scales
from fusion_kernels.runtime.device_functions import (
    load,
    prefetch,
    row_offsets,
    start_successor,
    store,
    wait_for_inputs,
)
from fusion_kernels.runtime.launch import cdiv, next_power_of_2
from fusion_kernels.runtime.rows import RowConfig


def row_config(count: int, width: int, whole_rows: bool) -> RowConfig:
    """With `whole_rows` a program holds all tiles of its rows, for their norm or their scale."""
    block = max(next_power_of_2(width), 128)
    if not whole_rows:
        block = min(block, 1024)
        return RowConfig(max((1024 if count <= 256 else 2048) // block, 1), block, 4)
    warps = min(next_power_of_2(cdiv(width, 256 if count <= 256 else 1024)), 16)
    return RowConfig(1, min(block, 256 * warps), warps)


@triton.jit(do_not_specialize=["count", "group_stride"])
def quantize_kernel(
    x: tl.tensor,
    other: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    scale_ub: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    group_stride: tl.tensor,
    sizes: tl.tuple,
    x_strides: tl.tuple,
    other_strides: tl.tuple,
    vector_strides: tl.tuple,
    eps: tl.tensor,
    NORM: tl.constexpr,
    GATE: tl.constexpr,
    OTHER_COLUMN: tl.constexpr,
    SCHEME: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds `TILES` tiles in registers, so that it reads each value once.

    `other` is the up projection with a `GATE`, and else a residual.
    """
    SPAN: tl.constexpr = TILES * BLOCK_WIDTH
    ACROSS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    program = tl.program_id(0)
    row = (program // ACROSS).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    first = 0 if ACROSS == 1 else program % ACROSS * SPAN
    lanes = tl.arange(0, BLOCK_WIDTH)[None, :].to(tl.int64)
    start_successor(PDL)
    if PDL and gain is not None:  # Later it would queue behind the next layer's weights.
        lines = tl.minimum(64 * tl.arange(0, 128), WIDTH - 1)
        if program == 0:
            prefetch(gain + lines * vector_strides[0])
    wait_for_inputs(PDL)

    tiles, gains = (), ()
    for index in tl.static_range(TILES):
        column = first + index * BLOCK_WIDTH + lanes
        mask = (row < count) & (column < WIDTH)
        values = load(x + row_offsets(row, sizes, x_strides) + column * x_strides[3], mask)
        if other is not None:
            start = other + row_offsets(row, sizes, other_strides)
            second = load(start + (OTHER_COLUMN + column) * other_strides[3], mask)
            if GATE is None:
                values += second
            else:
                values = apply_gate(values, second, GATE, True)
        tiles += (values,)
        if gain is not None:
            gains += (tl.load(gain + column * vector_strides[0], column < WIDTH, 0.0),)
    if NORM is not None:
        factor, sums, tiles = norm_scale_of_tiles(tiles, eps, WIDTH), tiles, ()
        for index in tl.static_range(TILES):
            column = index * BLOCK_WIDTH + lanes
            if total is not None:
                store(total + row * WIDTH + column, sums[index], (row < count) & (column < WIDTH))
            values = sums[index] * factor
            if gain is not None:
                values *= norm_gain(gains[index], NORM)
            if bias is not None:
                values += load(bias + column * vector_strides[1], column < WIDTH)
            tiles += (values,)

    shared = row_scale(tiles, scale, scale_ub, SCHEME)
    for index in tl.static_range(TILES):
        start_column = first + index * BLOCK_WIDTH
        mask = (row < count) & (start_column + lanes < WIDTH)
        steps, found = quantise(tiles[index], shared, scale_ub, SCHEME)
        tl.store(out + row * WIDTH + start_column + lanes, steps, mask)
        store_scales(
            scales + row * SCALE_STRIDE, group_stride, found, row < count, start_column, WIDTH,
            SCHEME,
        )  # fmt: skip
