"""Linear layers for up to 16 tokens in one launch, on 16-bit weights or scaled 8-bit ones.

Weights go from memory straight into the operands of `mma`, with no shared memory on the way. The
warps of a program share K, so that a narrow layer fills the card without a split across programs.
Tiles are [warps, rows, columns]. `tiles.py` describes the operands.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from fusion_kernels.linear.columns import column_roles, load_inputs, normed, token_sums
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
from fusion_kernels.quant.quantiser import peak_of, scale_for, steps_of
from fusion_kernels.runtime.device_functions import (
    exact_as,
    prefetch,
    prefetch_span,
    start_successor,
    wait_for_inputs,
)
from fusion_kernels.runtime.layouts import axis, jit, laid_out, lanes, mma, zeros
from fusion_kernels.runtime.queues import await_all_but, commit, dequeue, enqueue, new_queue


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
def _enqueue(queue, slot, rows, k, K: tl.constexpr, EVEN: tl.constexpr):
    for half in tl.static_range(len(rows)):
        enqueue(queue, slot * len(rows) + half, rows[half] + k, None if EVEN else k < K)


@jit
def _add_step(
    sums: tl.tuple,
    loaded: tl.tuple,
    values: tl.tensor,
    x_factors: tl.tensor,
    is_own: tl.tensor,
    GROUP: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """`is_own` are the columns that hold this step's x, unless all do."""
    totals = ()
    for half in tl.static_range(len(loaded)):
        tile, total = exact_as(loaded[half][0], values.dtype), sums[half]
        if GROUP or x_factors is not None:
            part = mma(tile, values, zeros(total.shape, LAYOUT))
            if GROUP:
                part *= loaded[half][1]
            total += part if x_factors is None else part * x_factors
        else:
            total = mma(tile, values, total)
        totals += (total if is_own is None else tl.where(is_own, total, sums[half]),)
    return totals


@jit
def _whole_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tl.sum(tile, 1), 1), 0)


@jit
def _quantised(
    inputs: tl.tuple,
    scale: tl.tensor,
    scale_ub: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    PRESENT: tl.constexpr,
    NORM: tl.constexpr,
    SCHEME: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tuple:
    """The steps of one token, whose `inputs` cover its row once, as `dtype`; and their scale."""
    rows = ()
    for index in tl.static_range(len(inputs)):
        values = inputs[index][0].to(tl.float32)
        rows += (values + inputs[index][1].to(tl.float32) if PRESENT[0] else values,)
    if NORM is not None:
        squares = rows[0] * rows[0]
        for index in tl.static_range(1, len(rows)):
            squares += rows[index] * rows[index]
        norm, sums, rows = norm_scale(_whole_sum(squares), eps, K), rows, ()
        for index in tl.static_range(len(sums)):
            values = sums[index] * norm
            rows += (values * norm_gain(inputs[index][2], NORM) if PRESENT[1] else values,)
    if scale is None:
        peak = tl.max(tl.max(tl.max(peak_of(rows, SCHEME), 1), 1), 0)
        factor = scale_for(peak, scale_ub, SCHEME)
    else:
        factor = tl.load(scale).to(tl.float32)
    steps = ()
    for index in tl.static_range(len(rows)):
        steps += (exact_as(steps_of(rows[index], factor, SCHEME), dtype),)
    return steps, factor


@jit(do_not_specialize=["tokens"])
def few_tokens_kernel(
    x: tl.tensor,
    x_residual: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    x_scales: tl.tensor,
    scale: tl.tensor,
    scale_ub: tl.tensor,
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
    SCHEME: tl.constexpr,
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
    PREFETCH: tl.constexpr,
    EARLY_START: tl.constexpr,
    SPREAD: tl.constexpr,
    AHEAD: tl.constexpr,
    SHARED: tl.constexpr,
    WARPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In a step each warp takes `BLOCK_K` columns, in which no scale changes.

    `HELD` steps of weights are in flight, the first ones before the wait if they are `CONSTANT`.
    With a `SCHEME` there is one token, which each program quantises for itself.
    """
    WIDTHS: tl.constexpr = (N0, N1, N2)
    HALVES: tl.constexpr = 2 if EPILOGUE.gated else 1
    GROUP: tl.constexpr = SCALE_BLOCK.columns
    STEP: tl.constexpr = WARPS * BLOCK_K
    STEPS: tl.constexpr = (K + STEP - 1) // STEP
    ROUNDS: tl.constexpr = (STEPS + SPREAD - 1) // SPREAD
    ROUND: tl.constexpr = SPREAD * STEP
    TOKENS: tl.constexpr = BLOCK_TOKENS // SPREAD
    EVEN: tl.constexpr = K % STEP == 0
    PRESENT: tl.constexpr = (x_residual is not None, gain is not None)
    RUN: tl.constexpr = 128 // w0.dtype.element_ty.primitive_bitwidth  # One load of a thread.
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    WEIGHTS: tl.constexpr = gl.DotOperandLayout(0, SUMS, RUN)
    INPUTS: tl.constexpr = gl.DotOperandLayout(1, SUMS, RUN)
    RESULT: tl.constexpr = gl.SliceLayout(0, SUMS)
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
    token, own_step = column_roles(0, tokens, BLOCK_TOKENS, SPREAD, INPUTS)
    input_k = axis(WARPS, 0, INPUTS) * BLOCK_K + axis(BLOCK_K, 1, INPUTS)
    if SPREAD > 1:
        input_k += own_step * STEP
    x += token * x_strides[0]
    if x_residual is not None:
        x_residual += token * x_residual_strides[0]
    strides = x_strides[1], x_residual_strides[1], gain_stride
    token, own_step = column_roles(0, tokens, BLOCK_TOKENS, SPREAD, SUMS)
    start_successor(PDL and EARLY_START == 1)
    wait_for_inputs(PDL and not CONSTANT)

    held = ()
    if SHARED:
        DEPTH: tl.constexpr = min(HELD, STEPS)
        COPIES: tl.constexpr = gl.BlockedLayout([1, 1, RUN], [1, 32 * RUN // BLOCK_K, BLOCK_K // RUN], [WARPS, 1, 1], [2, 1, 0])
        queue = new_queue(
            w0.dtype.element_ty, [DEPTH * HALVES, WARPS, BLOCK_N, BLOCK_K],
            gl.SwizzledSharedLayout(4 * RUN, 1, 2, [2, 1, 0]),
        )
        copied = locate_lanes(block, axis(BLOCK_N, 1, COPIES), WIDTHS, BLOCK_N)[1] * ROW_STRIDE
        sources = (weight + copied, up_weight + copied)[:HALVES]
        copy_k = axis(WARPS, 0, COPIES) * BLOCK_K + axis(BLOCK_K, 2, COPIES)
        for step in tl.static_range(DEPTH):
            _enqueue(queue, step, sources, step * STEP + copy_k, K, EVEN)
            commit(queue)
    else:
        for start in tl.static_range(0, min(HELD, STEPS) * STEP, STEP):
            at, first = start + weight_k, start + first_k
            held += (_load_step(rows, scales, at, first, K, EVEN, GROUP, SCALE_STRIDES[1]),)
    if PREFETCH != 0 and HELD < STEPS:
        thread = lanes(32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
        SHARE: tl.constexpr = 32 * WARPS // BLOCK_N
        SPAN: tl.constexpr = min(-PREFETCH, K - HELD * STEP) // SHARE // RUN * RUN
        own = locate_lanes(block, thread // SHARE, WIDTHS, BLOCK_N)[1] * ROW_STRIDE + HELD * STEP
        for half in tl.static_range(HALVES):
            begin = (weight, up_weight)[half] + own
            if PREFETCH < 0:
                prefetch_span(begin + thread % SHARE * SPAN, SPAN * 16 // RUN)
            else:
                for start in tl.static_range(0, min(PREFETCH, K - HELD * STEP), SHARE * 8 * RUN):
                    prefetch(begin + start + thread % SHARE * 8 * RUN)
    if s0 is not None and not GROUP:
        factors = ()
        for half in tl.static_range(HALVES):
            factors += (tl.load(scales[half]),)
    wait_for_inputs(PDL and CONSTANT)
    start_successor(PDL and EARLY_START == 0)

    inputs = ()
    for start in tl.static_range(0, (min(AHEAD, ROUNDS) if SCHEME is None else ROUNDS) * ROUND, ROUND):
        inputs += (load_inputs(x, x_residual, gain, strides, start + input_k, K, K % ROUND == 0),)
    x_factor = None
    if SCHEME is not None:
        inputs, x_factor = _quantised(inputs, scale, scale_ub, eps, K, PRESENT, NORM, SCHEME, WIDENED)
    elif x_scales is not None:
        x_scales += token * x_scale_strides[0]
        if not X_GROUP:
            x_factor = tl.load(x_scales).to(tl.float32)
    nothing = zeros((WARPS, BLOCK_N, BLOCK_TOKENS), SUMS)
    sums, squares = (nothing, nothing), zeros((WARPS, BLOCK_TOKENS), gl.SliceLayout(1, INPUTS))
    for step in tl.static_range(STEPS):
        if step % SPREAD == 0 and SCHEME is not None:
            values = inputs[step // SPREAD]
        elif step % SPREAD == 0:
            if step // SPREAD + AHEAD < ROUNDS:
                k = step * STEP + AHEAD * ROUND + input_k
                inputs += (load_inputs(x, x_residual, gain, strides, k, K, K % ROUND == 0),)
            values, squares = normed(
                inputs[step // SPREAD], squares, NORM, PRESENT, out.dtype.element_ty
            )
            if x_scales is not None:
                values = exact_as(values, WIDENED)
        start_successor(PDL and EARLY_START >= 2 and step == min(max(STEPS - HELD - EARLY_START + 4, 0), STEPS - 1))
        x_factors = None
        if X_GROUP:
            x_factors = scales_at(x_scales, x_scale_strides[1], step * STEP + first_k, K, X_GROUP)
        is_own = own_step == step % SPREAD if SPREAD > 1 else None
        if SHARED:
            await_all_but(queue, min(DEPTH, STEPS - step) - 1)
            loaded = ()
            for half in tl.static_range(HALVES):
                tile = dequeue(queue, step % DEPTH * HALVES + half, WEIGHTS)
                loaded += ((tile, scales_at(scales[half], SCALE_STRIDES[1], step * STEP + first_k, K, GROUP) if GROUP else tile),)
            held += (loaded,)
            if step + HELD < STEPS:
                _enqueue(queue, step % DEPTH, sources, (step + HELD) * STEP + copy_k, K, EVEN)
                commit(queue)
        sums = _add_step(sums, held[step], values, x_factors, is_own, GROUP, SUMS)
        if step + HELD < STEPS and not SHARED:
            at, first = (step + HELD) * STEP + weight_k, (step + HELD) * STEP + first_k
            held += (_load_step(rows, scales, at, first, K, EVEN, GROUP, SCALE_STRIDES[1]),)

    results = ()
    for half in tl.static_range(HALVES):
        part = sums[half]
        if s0 is not None and not GROUP:
            part *= factors[half].to(tl.float32)
        results += (token_sums(part if x_factor is None else part * x_factor, SPREAD, RESULT),)
    result, up = results[0], results[-1]  # type: ignore[misc]
    if NORM is not None and SCHEME is None:
        norm = norm_scale(token_sums(squares[:, None, :], SPREAD, RESULT), eps, K)
        result, up = result * norm, up * norm
    place = locate_lanes(block, lanes(BLOCK_N, gl.SliceLayout(1, RESULT)), WIDTHS, BLOCK_N)
    column = lanes(TOKENS, gl.SliceLayout(0, RESULT))[None, :].to(tl.int64)
    finish(
        result, up, column, column < tokens, place, b0, b1, b2, residual, residual_strides, out,
        WIDTHS, EPILOGUE,
    )  # fmt: skip
