"""Linear layers for 2 to 16 tokens in one launch, on 16-bit weights or scaled 8-bit ones.

Weights go from memory straight into the operands of `mma`, with no shared memory on the way. The
warps of a program share K, so that a narrow layer fills the card without a split across programs.
Tiles are [warps, rows, columns]. `tiles.py` describes the operands.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from fusion_kernels.linear.tiles import (
    choose,
    finish,
    load_weights,
    locate_lanes,
    scale_rows,
    scales_at,
    write_total,
)
from fusion_kernels.norm.norm import norm_gain, norm_scale
from fusion_kernels.runtime.device_functions import (
    exact_as,
    narrow,
    start_successor,
    wait_for_inputs,
)
from fusion_kernels.runtime.layouts import axis, jit, laid_out, lanes, mma, zeros


@jit
def _load_step(
    rows: tl.tuple,
    scales: tl.tuple,
    k: tl.tensor,
    first_k: tl.tensor,
    K: tl.constexpr,
    EVEN: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """For each of `rows`, its columns `k`, and their scales if those change along K."""
    found = ()
    for index in tl.static_range(len(rows)):
        tile = load_weights(rows[index], k, K, EVEN)
        found += ((tile, scales_at(scales[index], STRIDE, first_k, K, GROUP) if GROUP else tile),)
    return found


@jit
def _load_inputs(
    x: tl.tensor,
    x_residual: tl.tensor,
    gain: tl.tensor,
    strides: tl.tuple,
    k: tl.tensor,
    K: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tuple:
    """Columns `k` of the three, not yet widened. An absent one repeats the first."""
    mask, fill, k = None if EVEN else k < K, None if EVEN else 0.0, k.to(tl.int64)
    values = tl.load(x + k * strides[0], mask, fill)
    added = values if x_residual is None else tl.load(x_residual + k * strides[1], mask, fill)
    gains = values if gain is None else tl.load(gain + k * strides[2], mask, fill)
    return values, added, gains


@jit(do_not_specialize=["tokens"])
def few_tokens_kernel(
    x: tl.tensor,
    x_residual: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    s0: tl.tensor,
    s1: tl.tensor,
    s2: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    x_strides: tl.tuple,
    x_residual_strides: tl.tuple,
    residual_strides: tl.tuple,
    gain_stride: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    K: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    CONSTANT: tl.constexpr,
    HELD: tl.constexpr,
    WARPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In a step each warp takes `BLOCK_K` columns, in which no scale changes.

    `HELD` steps of weights are in flight, the first ones before the wait if they are `CONSTANT`.
    """
    WIDTHS: tl.constexpr = (N0, N1, N2)
    HALVES: tl.constexpr = 2 if EPILOGUE.gated else 1
    GROUP: tl.constexpr = SCALE_BLOCK.columns
    STEP: tl.constexpr = WARPS * BLOCK_K
    STEPS: tl.constexpr = (K + STEP - 1) // STEP
    EVEN: tl.constexpr = K % STEP == 0
    RUN: tl.constexpr = 128 // w0.dtype.element_ty.primitive_bitwidth  # One load of a thread.
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    WEIGHTS: tl.constexpr = gl.DotOperandLayout(0, SUMS, RUN)
    INPUTS: tl.constexpr = gl.DotOperandLayout(1, SUMS, RUN)
    RESULT: tl.constexpr = gl.SliceLayout(0, SUMS)
    block = tl.program_id(0)
    if total is not None:
        block -= tokens
        if block < 0:
            along = lanes(256 * WARPS, gl.BlockedLayout([8], [32], [WARPS], [0]))
            write_total(
                x, x_residual, total, x_strides, x_residual_strides, block + tokens, K, PDL, along
            )
            return

    sibling, row, _, _ = locate_lanes(block, axis(BLOCK_N, 1, WEIGHTS), WIDTHS, BLOCK_N)
    weight, up_weight = choose(sibling, w0, w1, w2, N0 * ROW_STRIDE, EPILOGUE.gated)
    rows = (weight + row * ROW_STRIDE, up_weight + row * ROW_STRIDE)[:HALVES]
    scales, first_k = rows, axis(WARPS, 0, SUMS) * BLOCK_K
    if s0 is not None:
        scaled = locate_lanes(block, axis(BLOCK_N, 1, SUMS), WIDTHS, BLOCK_N)[1]
        scales = scale_rows(
            sibling, scaled, s0, s1, s2, SCALE_BLOCK, SCALE_STRIDES, N0, EPILOGUE.gated
        )
    weight_k = axis(WARPS, 0, WEIGHTS) * BLOCK_K + axis(BLOCK_K, 2, WEIGHTS)
    input_k = axis(WARPS, 0, INPUTS) * BLOCK_K + axis(BLOCK_K, 1, INPUTS)
    # Tokens past the end repeat the last one, so that reading x needs no mask.
    token = tl.minimum(axis(BLOCK_TOKENS, 2, INPUTS), tokens - 1).to(tl.int64)
    x += token * x_strides[0]
    if x_residual is not None:
        x_residual += token * x_residual_strides[0]
    strides = x_strides[1], x_residual_strides[1], gain_stride
    start_successor(PDL)
    wait_for_inputs(PDL and not CONSTANT)

    held = ()
    for start in tl.static_range(0, min(HELD, STEPS) * STEP, STEP):
        at, first = start + weight_k, start + first_k
        held += (_load_step(rows, scales, at, first, K, EVEN, GROUP, SCALE_STRIDES[1]),)
    wait_for_inputs(PDL and CONSTANT)

    coming = _load_inputs(x, x_residual, gain, strides, input_k, K, EVEN)
    nothing = zeros((WARPS, BLOCK_N, BLOCK_TOKENS), SUMS)
    sums, squares = (nothing, nothing), zeros((WARPS, BLOCK_TOKENS), gl.SliceLayout(1, INPUTS))
    for step in tl.static_range(STEPS):
        values, added, gains = coming
        if step + 1 < STEPS:
            coming = _load_inputs(
                x, x_residual, gain, strides, (step + 1) * STEP + input_k, K, EVEN
            )
        if NORM is not None:
            values = values.to(tl.float32)
            if x_residual is not None:
                values += added.to(tl.float32)
            squares += tl.sum(values * values, 1)
            if gain is not None:
                values *= norm_gain(gains, NORM)
            values = narrow(values, out.dtype.element_ty)
        before, sums = sums, ()
        for half in tl.static_range(HALVES):
            tile, factors = held[step][half]
            if GROUP:
                sums += (
                    before[half] + mma(exact_as(tile, values.dtype), values, nothing) * factors,
                )
            else:
                sums += (mma(exact_as(tile, values.dtype), values, before[half]),)
        if step + HELD < STEPS:
            at, first = (step + HELD) * STEP + weight_k, (step + HELD) * STEP + first_k
            held += (_load_step(rows, scales, at, first, K, EVEN, GROUP, SCALE_STRIDES[1]),)

    results = ()
    for half in tl.static_range(HALVES):
        part = sums[half]
        if s0 is not None and not GROUP:
            part *= tl.load(scales[half]).to(tl.float32)
        results += (tl.sum(part, 0),)
    result, up = results[0], results[-1]  # type: ignore[misc]
    if NORM is not None:
        scale = laid_out(norm_scale(tl.sum(squares, 0), eps, K), gl.SliceLayout(0, RESULT))[None, :]
        result, up = result * scale, up * scale
    place = locate_lanes(block, lanes(BLOCK_N, gl.SliceLayout(1, RESULT)), WIDTHS, BLOCK_N)
    column = lanes(BLOCK_TOKENS, gl.SliceLayout(0, RESULT))[None, :].to(tl.int64)
    finish(
        result, up, column, column < tokens, place, b0, b1, b2, residual, residual_strides, out,
        WIDTHS, EPILOGUE,
    )  # fmt: skip
