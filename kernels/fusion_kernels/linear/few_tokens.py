"""Linear layers for up to 16 tokens in one launch, on 16-bit weights or scaled 8-bit ones.

The warps of a program share K, so that a narrow layer fills the card without a split across
programs. Tiles are [warps, rows, columns]. `tiles.py` describes the operands.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from fusion_kernels.linear.columns import column_roles, load_inputs, normed, token_sums
from fusion_kernels.linear.tiles import (
    choose,
    finish,
    locate_lanes,
    scale_rows,
    scales_at,
    write_total,
)
from fusion_kernels.norm.norm import norm_scale
from fusion_kernels.runtime.device_functions import exact_as, start_successor, wait_for_inputs
from fusion_kernels.runtime.layouts import axis, jit, lanes, mma, zeros
from fusion_kernels.runtime.queues import await_all_but, commit, dequeue, enqueue, new_queue


@jit
def _enqueue_step(
    queue: gl.shared_memory_descriptor,
    slot: tl.constexpr,
    rows: tl.tuple,
    k: tl.tensor,
    K: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    for half in tl.static_range(len(rows)):
        enqueue(queue, slot * len(rows) + half, rows[half] + k, None if EVEN else k < K)
    commit()


@jit
def _add_product(
    sums: tl.tensor,
    tile: tl.tensor,
    values: tl.tensor,
    factors: tl.tensor,
    x_factors: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """The factors are scales that change along K, if there are any."""
    tile = exact_as(tile, values.dtype)
    if factors is None and x_factors is None:
        sums = mma(tile, values, sums)
    else:
        part = mma(tile, values, zeros(sums.shape, LAYOUT))
        if factors is not None:
            part *= factors
        sums += part if x_factors is None else part * x_factors
    return sums


@jit(do_not_specialize=["tokens"])
def few_tokens_kernel(
    x: tl.tensor,
    x_residual: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    x_scales: tl.tensor,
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
    x_scale_strides: tl.tuple,
    residual_strides: tl.tuple,
    gain_stride: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    X_GROUP: tl.constexpr,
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
    SPREAD: tl.constexpr,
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
    DEPTH: tl.constexpr = min(HELD, STEPS)
    ROUND: tl.constexpr = SPREAD * STEP
    EVEN: tl.constexpr = K % STEP == 0
    PRESENT: tl.constexpr = (x_residual is not None, gain is not None)
    RUN: tl.constexpr = 128 // w0.dtype.element_ty.primitive_bitwidth  # One load of a thread.
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    WEIGHTS: tl.constexpr = gl.DotOperandLayout(0, SUMS, RUN)
    INPUTS: tl.constexpr = gl.DotOperandLayout(1, SUMS, RUN)
    RESULT: tl.constexpr = gl.SliceLayout(0, SUMS)
    ALONG: tl.constexpr = BLOCK_K // RUN
    COPIES: tl.constexpr = gl.BlockedLayout(
        [1, 1, RUN], [1, 32 // ALONG, ALONG], [WARPS, 1, 1], [2, 1, 0]
    )
    # Steps are multiplied in the 16-bit type to which they convert fastest.
    WIDENED: tl.constexpr = tl.bfloat16 if w0.dtype.element_ty == tl.int8 else tl.float16
    block = tl.program_id(0)
    if total is not None:
        block -= tokens
        if block < 0:
            along = lanes(256 * WARPS, gl.BlockedLayout([8], [32], [WARPS], [0]))
            write_total(
                x, x_residual, total, x_strides, x_residual_strides, block + tokens, K, PDL, along
            )
            return

    sibling, row, _, _ = locate_lanes(block, axis(BLOCK_N, 1, COPIES), WIDTHS, BLOCK_N)
    weight, up_weight = choose(sibling, w0, w1, w2, N0 * ROW_STRIDE, EPILOGUE.gated)
    rows = (weight + row * ROW_STRIDE, up_weight + row * ROW_STRIDE)[:HALVES]
    scales, first_k = rows, axis(WARPS, 0, SUMS) * BLOCK_K
    if s0 is not None:
        scaled = locate_lanes(block, axis(BLOCK_N, 1, SUMS), WIDTHS, BLOCK_N)[1]
        scales = scale_rows(
            sibling, scaled, s0, s1, s2, SCALE_BLOCK, SCALE_STRIDES, N0, EPILOGUE.gated
        )
    weight_k = axis(WARPS, 0, COPIES) * BLOCK_K + axis(BLOCK_K, 2, COPIES)
    token, own_step = column_roles(0, tokens, BLOCK_TOKENS, SPREAD, INPUTS)
    input_k = axis(WARPS, 0, INPUTS) * BLOCK_K + axis(BLOCK_K, 1, INPUTS)
    if SPREAD > 1:
        input_k += own_step * STEP
    x += token * x_strides[0]
    if x_residual is not None:
        x_residual += token * x_residual_strides[0]
    strides = x_strides[1], x_residual_strides[1], gain_stride
    token, own_step = column_roles(0, tokens, BLOCK_TOKENS, SPREAD, SUMS)
    start_successor(PDL)
    wait_for_inputs(PDL and not CONSTANT)

    queue = new_queue(
        w0.dtype.element_ty,
        [DEPTH * HALVES, WARPS, BLOCK_N, BLOCK_K],
        gl.SwizzledSharedLayout(4 * RUN, 1, 2, [2, 1, 0]),
    )
    for step in tl.static_range(DEPTH):
        _enqueue_step(queue, step, rows, step * STEP + weight_k, K, EVEN)
    if s0 is not None and not GROUP:
        factors = ()
        for half in tl.static_range(HALVES):
            factors += (tl.load(scales[half]),)
    wait_for_inputs(PDL and CONSTANT)

    inputs = ()  # x is loaded two rounds ahead.
    for start in tl.static_range(0, min(2 * ROUND, K), ROUND):
        inputs += (load_inputs(x, x_residual, gain, strides, start + input_k, K, K % ROUND == 0),)
    x_factor = None
    if x_scales is not None:
        x_scales += token * x_scale_strides[0]
        if not X_GROUP:
            x_factor = tl.load(x_scales).to(tl.float32)
    nothing = zeros((WARPS, BLOCK_N, BLOCK_TOKENS), SUMS)
    sums, squares = (nothing, nothing), zeros((WARPS, BLOCK_TOKENS), gl.SliceLayout(1, INPUTS))
    for step in tl.static_range(STEPS):
        if step % SPREAD == 0:
            if step * STEP + 2 * ROUND < K:
                k = step * STEP + 2 * ROUND + input_k
                inputs += (load_inputs(x, x_residual, gain, strides, k, K, K % ROUND == 0),)
            values, squares = normed(
                inputs[step // SPREAD], squares, NORM, PRESENT, out.dtype.element_ty
            )
            if x_scales is not None:
                values = exact_as(values, WIDENED)
        own_k, x_factors, tiles = step * STEP + first_k, None, ()
        if X_GROUP:
            x_factors = scales_at(x_scales, x_scale_strides[1], own_k, K, X_GROUP)
        await_all_but(min(DEPTH, STEPS - step) - 1)
        for half in tl.static_range(HALVES):
            tiles += (dequeue(queue, step % DEPTH * HALVES + half, WEIGHTS),)
        if step + DEPTH < STEPS:
            _enqueue_step(queue, step % DEPTH, rows, (step + DEPTH) * STEP + weight_k, K, EVEN)
        before, sums = sums, ()
        for half in tl.static_range(HALVES):
            own = scales_at(scales[half], SCALE_STRIDES[1], own_k, K, GROUP) if GROUP else None
            added = _add_product(before[half], tiles[half], values, own, x_factors, SUMS)
            if SPREAD > 1:
                added = tl.where(own_step == step % SPREAD, added, before[half])
            sums += (added,)

    results = ()
    for half in tl.static_range(HALVES):
        part = sums[half]
        if s0 is not None and not GROUP:
            part *= factors[half].to(tl.float32)
        results += (token_sums(part if x_factor is None else part * x_factor, SPREAD, RESULT),)
    result, up = results[0], results[-1]  # type: ignore[misc]
    if NORM is not None:
        norm = norm_scale(token_sums(squares[:, None, :], SPREAD, RESULT), eps, K)
        result, up = result * norm, up * norm
    place = locate_lanes(block, lanes(BLOCK_N, gl.SliceLayout(1, RESULT)), WIDTHS, BLOCK_N)
    column = lanes(BLOCK_TOKENS // SPREAD, gl.SliceLayout(0, RESULT))[None, :].to(tl.int64)
    finish(
        result, up, column, column < tokens, place, b0, b1, b2, residual, residual_strides, out,
        WIDTHS, EPILOGUE,
    )  # fmt: skip
