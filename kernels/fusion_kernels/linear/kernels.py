"""The kernels behind `fused_linear`. `tiles.py` describes their operands.

The norm's scale is one number for each token, so it is applied after the product and x is read
only once. The exceptions are in `prologue.py`.
"""

import triton
import triton.language as tl

from fusion_kernels.linear.prologue import load_total, measure_row, normalised, prologue_kernel
from fusion_kernels.linear.tiles import (
    choose,
    finish,
    load_input,
    load_weights,
    locate,
    prefetch_rows,
    store_partial,
    write_total,
)
from fusion_kernels.norm.norm import norm_gain, norm_scale
from fusion_kernels.runtime.device_functions import (
    dot,
    load,
    narrow,
    start_successor,
    wait_for_inputs,
)


@triton.jit
def _load_constants(
    rows: tl.tensor,
    up_rows: tl.tensor,
    gain: tl.tensor,
    gain_stride: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    EVEN: tl.constexpr,
    GATED: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
) -> tl.tuple:
    """Columns `k` of the weights, up weights and norm's gain. An absent one repeats the first."""
    tile = load_weights(rows[:, None], k, K, EVEN, COLUMN_STRIDE)
    up_tile = load_weights(up_rows[:, None], k, K, EVEN, COLUMN_STRIDE) if GATED else tile
    gains = tile if gain is None else tl.load(gain + k * gain_stride, k < K, 0.0)
    return tile, up_tile, gains


@triton.jit
def gemv_kernel(
    x: tl.tensor,
    x_residual: tl.tensor,
    x_gain: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    total: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    x_residual_strides: tl.tuple,
    residual_strides: tl.tuple,
    gain_stride: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    PROLOGUE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    K: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    CONSTANT: tl.constexpr,
    HELD: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY_START: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token, by multiply-add in float32.

    The first `HELD` columns of `CONSTANT` weights are in registers by the time the input is ready.
    """
    WIDTHS: tl.constexpr = (N0, N1, N2)
    GATED: tl.constexpr = EPILOGUE.gated
    EVEN: tl.constexpr = K % BLOCK_K == 0
    block = tl.program_id(0)
    if total is not None:
        block -= 1
        if block < 0:
            if PROLOGUE is None:
                write_total(x, x_residual, total, x_strides, x_residual_strides, block * 0, K, PDL)
            else:
                prologue_kernel(
                    x, x_residual, x_gain, None, None, total, None, x_strides, x_residual_strides,
                    gain_stride, eps, K, BLOCK_K, None, PROLOGUE, PDL,
                )  # fmt: skip
            return

    place = locate(block, WIDTHS, BLOCK_N)
    rows, up_rows = choose(place[0], w0, w1, w2, N0 * ROW_STRIDE, GATED)
    indices = place[1]
    if ROW_STRIDE == 1 and N0 % BLOCK_N + N1 % BLOCK_N + N2 % BLOCK_N == 0:
        # The same rows, in a form that shows Triton that they lie side by side.
        indices = (place[3] - (place[0] > 0) * N0 - (place[0] > 1) * N1).to(tl.int64)
    rows, up_rows = rows + indices * ROW_STRIDE, up_rows + indices * ROW_STRIDE
    lanes = tl.arange(0, BLOCK_K)[None, :]
    start_successor(PDL and EARLY_START)
    wait_for_inputs(PDL and not CONSTANT)

    held = ()
    for start in tl.static_range(0, HELD, BLOCK_K):
        k = start + lanes
        held += (
            _load_constants(rows, up_rows, gain, gain_stride, k, K, EVEN, GATED, COLUMN_STRIDE),
        )
    if CONSTANT and K > HELD:
        prefetch_rows(rows, HELD, K, PREFETCH)
        prefetch_rows(up_rows, HELD, K, PREFETCH if GATED else 0)
    wait_for_inputs(PDL and CONSTANT)
    start_successor(PDL and not EARLY_START)

    result = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    if PROLOGUE is not None:
        strides = x_strides[1], x_residual_strides[1]
        measured = measure_row(x, x_residual, x_gain, strides, lanes, eps, K, NORM, PROLOGUE)
    for start in tl.static_range(0, K, BLOCK_K):
        k = start + lanes
        if start < HELD:
            tile, up_tile, gains = held[start // BLOCK_K]
        else:
            tile, up_tile, gains = _load_constants(
                rows, up_rows, gain, gain_stride, k, K, EVEN, GATED, COLUMN_STRIDE
            )
        if PROLOGUE is None:
            values = load_input(x, x_residual, x_strides, x_residual_strides, 0, k, k < K)
            squares += values * values
            if gain is not None:
                values *= norm_gain(gains, NORM)
        else:
            values = load_total(x, x_residual, x_gain, strides, k, measured[0], K, PROLOGUE)
            values = normalised(
                values, gains, shift, k, measured, K, gain is not None, NORM, PROLOGUE
            )
        result += tile.to(tl.float32) * values
        if GATED:
            up += up_tile.to(tl.float32) * values

    result, up = tl.sum(result, 1, keep_dims=True), tl.sum(up, 1, keep_dims=True)
    if NORM is not None and PROLOGUE is None:
        scale = norm_scale(tl.sum(squares, 1, keep_dims=True), eps, K)
        result, up = result * scale, up * scale
    finish(
        result, up, 0, True, place, b0, b1, b2, residual, residual_strides, out, WIDTHS, EPILOGUE
    )


@triton.jit(do_not_specialize=["tokens"])
def gemm_kernel(
    x: tl.tensor,
    x_residual: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    tokens: tl.tensor,
    x_strides: tl.tuple,
    x_residual_strides: tl.tuple,
    residual_strides: tl.tuple,
    gain_stride: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    EPILOGUE: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    K: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY_START: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Up to `BLOCK_TOKENS` tokens on tensor cores, with the weights as the tall operand.

    With `SPLITS` above 1 it stops before the epilogue, and leaves its sums in `partial`.
    """
    WIDTHS: tl.constexpr = (N0, N1, N2)
    GATED: tl.constexpr = EPILOGUE.gated
    STEP: tl.constexpr = SLICES * BLOCK_K
    SPAN: tl.constexpr = (K + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    EVEN: tl.constexpr = SPLITS * SPAN == K
    program = tl.program_id(0)
    if total is not None:
        adder = program - (tl.num_programs(0) - tokens)
        if adder >= 0:
            write_total(x, x_residual, total, x_strides, x_residual_strides, adder, K, PDL)
            return

    split, place = program % SPLITS, locate(program // SPLITS, WIDTHS, BLOCK_N)
    rows, up_rows = choose(place[0], w0, w1, w2, N0 * ROW_STRIDE, GATED)
    rows, up_rows = rows + place[1] * ROW_STRIDE, up_rows + place[1] * ROW_STRIDE
    start_successor(PDL and EARLY_START)
    # L2 is coherent, so a prefetch is safe even when an earlier kernel writes the weights.
    prefetch_rows(rows, split * SPAN, K, PREFETCH)
    prefetch_rows(up_rows, split * SPAN, K, PREFETCH if GATED else 0)

    token = tl.arange(0, BLOCK_TOKENS)[None, :].to(tl.int64)
    if SLICES == 1:
        lanes = split * SPAN + tl.arange(0, BLOCK_K)
        along, down, across = lanes[None, :], lanes[:, None], token
        rows, up_rows = rows[:, None], up_rows[:, None]
        result = tl.zeros((BLOCK_N, BLOCK_TOKENS), tl.float32)
        squares = tl.zeros((BLOCK_K, BLOCK_TOKENS), tl.float32)
    else:
        lanes = split * SPAN + tl.arange(0, SLICES)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)
        along, down, across = lanes[:, None, :], lanes[:, :, None], token[None, :, :]
        rows, up_rows = rows[None, :, None], up_rows[None, :, None]
        result = tl.zeros((SLICES, BLOCK_N, BLOCK_TOKENS), tl.float32)
        squares = tl.zeros((SLICES, BLOCK_K, BLOCK_TOKENS), tl.float32)
    up = tl.zeros_like(result)
    wait_for_inputs(PDL)
    # A successor that starts as the last weights load keeps memory busy between the two.
    LATE: tl.constexpr = PDL and not EARLY_START and SPAN > 6 * STEP
    start_successor(PDL and not EARLY_START and not LATE)

    for start in range(0, SPAN, STEP):
        if LATE:  # noqa: SIM102  Only this test is a constant.
            if start == SPAN - 6 * STEP:
                start_successor(PDL)
        k = start + down
        mask = across < tokens if EVEN else (across < tokens) & (k < K)
        if NORM is not None:
            values = load_input(x, x_residual, x_strides, x_residual_strides, across, k, mask)
            squares += values * values
            if gain is not None:
                values *= norm_gain(load(gain + k * gain_stride, k < K), NORM)
            values = narrow(values, w0.dtype.element_ty)
        else:
            values = tl.load(x + across * x_strides[0] + k.to(tl.int64) * x_strides[1], mask, 0.0)
        result = dot(load_weights(rows, start + along, K, EVEN), values, result)
        if GATED:
            up = dot(load_weights(up_rows, start + along, K, EVEN), values, up)

    if SLICES > 1:
        result, up, squares = tl.sum(result, 0), tl.sum(up, 0), tl.sum(squares, 0)
    if NORM is not None:
        scale = norm_scale(tl.sum(squares, 0, keep_dims=True), eps, K)
        result, up = result * scale, up * scale
    live = token < tokens
    if SPLITS == 1:
        finish(
            result, up, token, live, place, b0, b1, b2, residual, residual_strides, out, WIDTHS,
            EPILOGUE,
        )  # fmt: skip
    else:
        store_partial(result, up, token * SPLITS + split, live, place, partial, WIDTHS, GATED)
