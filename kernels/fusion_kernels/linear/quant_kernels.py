"""The kernels behind `quant_matmul`. `tiles.py` describes their operands.

A weight's scales are a grid, in which each covers the `SCALE_BLOCK` of its `WeightFormat`.
Those of x cover one token, or all if their stride is 0, and `X_GROUP` columns.
"""

import triton
import triton.language as tl

from fusion_kernels.linear.tiles import (
    RUN,
    choose,
    finish,
    load_runs,
    load_weights,
    locate,
    locate_lanes,
    prefetch_rows,
    scale_rows,
    scales_at,
    store_partial,
    write_total,
)
from fusion_kernels.norm.norm import norm_gain, norm_scale_of_tiles
from fusion_kernels.quant.quantiser import quantise, row_scale
from fusion_kernels.runtime.device_functions import (
    INTERPRETED,
    dot,
    exact_float,
    start_successor,
    wait_for_inputs,
)


@triton.jit
def _load_tile(
    rows: tl.tensor,
    scales: tl.tensor,
    start: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """A tile of weights, and the scale of each of its runs if scales change along K."""
    tile = load_weights(rows[:, None], start + tl.arange(0, BLOCK_K)[None, :], K, K % BLOCK_K == 0)
    factors = tile
    if GROUP > 0:
        runs = start + RUN * tl.arange(0, BLOCK_K // RUN)[None, :]
        factors = scales_at(scales[:, None], STRIDE, runs, K, GROUP)
    return tile, factors


@triton.jit
def _run_sums(
    weights: tl.tuple, values: tl.tensor, factors: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    products = exact_float(weights[0]) * values
    sums = tl.sum(tl.reshape(products, (products.shape[0], products.shape[1] // RUN, RUN)), 2)
    return sums * (weights[1] * factors if GROUP > 0 else factors)


@triton.jit
def quant_gemv_kernel(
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
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token, by multiply-add in float32. With a `SCHEME`, each program quantises x itself.

    The first `HELD` tiles of `CONSTANT` weights are in registers by the time the input is ready.
    """
    WIDTHS: tl.constexpr = (N0, N1, N2)
    GATED: tl.constexpr = EPILOGUE.gated
    GROUP: tl.constexpr = SCALE_BLOCK.columns
    STRIDE: tl.constexpr = SCALE_STRIDES[1]
    TILES: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    block = tl.program_id(0)
    if total is not None:
        block -= 1
        if block < 0:
            write_total(x, x_residual, total, x_strides, x_residual_strides, block * 0, K, PDL)
            return

    place = locate(block, WIDTHS, BLOCK_N)
    rows, up_rows = choose(place[0], w0, w1, w2, N0 * ROW_STRIDE, GATED)
    rows, up_rows = rows + place[1] * ROW_STRIDE, up_rows + place[1] * ROW_STRIDE
    scaled = place[1]
    if SCALE_BLOCK.rows > 1 and N0 % BLOCK_N == 0:  # All the rows have the first one's scales.
        scaled = locate_lanes(block, tl.arange(0, 1), WIDTHS, BLOCK_N)[1]
    scales, up_scales = scale_rows(
        place[0], scaled, s0, s1, s2, SCALE_BLOCK, SCALE_STRIDES, N0, GATED
    )
    start_successor(PDL)
    wait_for_inputs(PDL and not CONSTANT)

    held, up_held, gains = (), (), ()
    for index in tl.static_range(HELD):
        held += (_load_tile(rows, scales, index * BLOCK_K, K, BLOCK_K, GROUP, STRIDE),)
        if GATED:
            up_held += (_load_tile(up_rows, up_scales, index * BLOCK_K, K, BLOCK_K, GROUP, STRIDE),)
    if gain is not None:
        for index in tl.static_range(TILES):
            gains += (load_runs(gain, gain_stride, index * BLOCK_K, K, BLOCK_K),)
    if GROUP == 0:
        factor, up_factor = tl.load(scales[:, None]), tl.load(up_scales[:, None])
    if PDL and HELD < TILES:
        prefetch_rows(rows, HELD * BLOCK_K, K, 8)
        prefetch_rows(up_rows, HELD * BLOCK_K, K, 8 if GATED else 0)
    wait_for_inputs(PDL and CONSTANT)

    inputs = ()
    for index in tl.static_range(TILES):
        if x_scales is None:
            values = load_runs(x, x_strides[1], index * BLOCK_K, K, BLOCK_K)
            if x_residual is not None:
                values += load_runs(x_residual, x_residual_strides[1], index * BLOCK_K, K, BLOCK_K)
        else:
            k = index * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            values = tl.load(x + k.to(tl.int64) * x_strides[1], k < K, 0.0)
        inputs += (values,)
    if NORM is not None:
        norm, sums, inputs = norm_scale_of_tiles(inputs, eps, K), inputs, ()
        for index in tl.static_range(TILES):
            values = sums[index] * norm
            if gain is not None:
                values *= norm_gain(gains[index], NORM)
            inputs += (values,)
    x_factor = tl.full((1, 1), 1.0, tl.float32)
    if SCHEME is not None:
        x_factor = row_scale(inputs, scale, scale_ub, SCHEME)
    elif x_scales is not None and X_GROUP == 0:
        x_factor *= tl.load(x_scales).to(tl.float32)

    result = tl.zeros((BLOCK_N, BLOCK_K // RUN), tl.float32)
    up = tl.zeros_like(result)
    for index in tl.static_range(TILES):
        values, run_factors = inputs[index], 1.0
        if SCHEME is not None:
            values, found = quantise(values, x_factor, scale_ub, SCHEME)
        values = exact_float(values)
        if X_GROUP > 0 and SCHEME is not None:
            groups = tl.reshape(values, (1, BLOCK_K // X_GROUP, X_GROUP))
            values = tl.reshape(groups * found[:, :, None], values.shape)
        elif X_GROUP > 0:
            runs = index * BLOCK_K + RUN * tl.arange(0, BLOCK_K // RUN)[None, :]
            run_factors = scales_at(x_scales, x_scale_strides[1], runs, K, X_GROUP)
        if index < HELD:
            tile = held[index]
        else:
            tile = _load_tile(rows, scales, index * BLOCK_K, K, BLOCK_K, GROUP, STRIDE)
        result += _run_sums(tile, values, run_factors, GROUP)
        if GATED:
            if index < HELD:
                tile = up_held[index]
            else:
                tile = _load_tile(up_rows, up_scales, index * BLOCK_K, K, BLOCK_K, GROUP, STRIDE)
            up += _run_sums(tile, values, run_factors, GROUP)

    result, up = tl.sum(result, 1, keep_dims=True), tl.sum(up, 1, keep_dims=True)
    if GROUP == 0:
        result, up = result * factor.to(tl.float32), up * up_factor.to(tl.float32)
    result, up = result * x_factor, up * x_factor
    finish(
        result, up, 0, True, place, b0, b1, b2, residual, residual_strides, out, WIDTHS, EPILOGUE
    )


@triton.jit
def _product(
    weights: tl.tensor, values: tl.tensor, sums: tl.tensor, IMPRECISE: tl.constexpr
) -> tl.tensor:
    """Hopper adds FP8 products in about 14 bits. After `IMPRECISE` of them, it is float32."""
    if values.dtype == tl.int8:
        sums = tl.dot(weights, values, sums, out_dtype=tl.int32)
    elif INTERPRETED or values.dtype == tl.float32:
        sums = dot(exact_float(weights), exact_float(values), sums)
    elif values.dtype.is_fp8():
        sums = tl.dot(weights, values, sums, max_num_imprecise_acc=IMPRECISE)
    else:
        sums = dot(weights.to(values.dtype), values, sums)
    return sums


@triton.jit
def _scaled(
    sums: tl.tensor,
    x_part: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SHARED: tl.constexpr,
) -> tl.tensor:
    """Times the scales of x, which are [copies, columns], and those of the weights at `k`.

    `SHARED` scales are the same for all rows. Only the diagonal counts, so they go by column too.
    """
    if GROUP > 0:
        part = scales_at(scales[:, None], stride, k, K, GROUP)
        if SHARED:
            x_part *= part
        else:
            sums *= part
    COPIES: tl.constexpr = x_part.shape[0]
    stacked = tl.reshape(sums, (sums.shape[0] // COPIES, COPIES, sums.shape[1]))
    return tl.reshape(stacked * x_part[None, :, :], sums.shape)


@triton.jit
def _unfolded(sums: tl.tensor, diagonal: tl.tensor, FOLDS: tl.constexpr) -> tl.tensor:
    sums = sums.to(tl.float32)
    if FOLDS > 1:
        SHAPE: tl.constexpr = (FOLDS, sums.shape[0] // FOLDS, FOLDS, sums.shape[1] // FOLDS)
        sums = tl.sum(tl.sum(tl.reshape(tl.where(diagonal, sums, 0.0), SHAPE), 2), 0)
    return sums


@triton.jit(do_not_specialize=["tokens", "x_group_stride"])
def quant_gemm_kernel(
    x: tl.tensor,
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
    partial: tl.tensor,
    tokens: tl.tensor,
    x_strides: tl.tuple,
    x_token_stride: tl.tensor,
    x_group_stride: tl.tensor,
    residual_strides: tl.tuple,
    X_GROUP: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    K: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILES: tl.constexpr,
    FOLDS: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`BLOCK_TOKENS` tokens on tensor cores, with the weights as the tall operand.

    Hopper's product needs 64 rows, which would leave too few programs for a narrow layer. So
    `FOLDS` stretches of K are stacked in both operands, and the result's diagonal blocks are added.
    A step of the loop takes `TILES` such products. No scale changes inside a stretch.
    """
    WIDTHS: tl.constexpr = (N0, N1, N2)
    GATED: tl.constexpr = EPILOGUE.gated
    GROUP: tl.constexpr = SCALE_BLOCK.columns
    SHARED: tl.constexpr = SCALE_BLOCK.rows > 1 and N0 % BLOCK_N == 0
    GROUPED: tl.constexpr = GROUP > 0 or X_GROUP > 0
    STEP: tl.constexpr = TILES * FOLDS * BLOCK_K
    SPAN: tl.constexpr = (K + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    EVEN: tl.constexpr = SPLITS * SPAN == K
    SHAPE: tl.constexpr = (FOLDS * BLOCK_N, FOLDS * BLOCK_TOKENS)
    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    program, batches = tl.program_id(0), tl.cdiv(tokens, BLOCK_TOKENS)
    first_token, program = (program % batches * BLOCK_TOKENS).to(tl.int64), program // batches
    split, block = program % SPLITS, program // SPLITS

    place = locate(block, WIDTHS, BLOCK_N)
    weight, up_weight = choose(place[0], w0, w1, w2, N0 * ROW_STRIDE, GATED)
    if PDL:  # L2 is coherent, so this is safe even when an earlier kernel writes the weights.
        prefetch_rows(weight + place[1] * ROW_STRIDE, split * SPAN, K, 4)
        prefetch_rows(up_weight + place[1] * ROW_STRIDE, split * SPAN, K, 4 if GATED else 0)

    down, across, lanes = tl.arange(0, SHAPE[0]), tl.arange(0, SHAPE[1]), tl.arange(0, BLOCK_K)
    row = locate_lanes(block, down % BLOCK_N, WIDTHS, BLOCK_N)[1]
    row_k = split * SPAN + down // BLOCK_N * BLOCK_K
    token = first_token + across % BLOCK_TOKENS
    token_k = split * SPAN + across // BLOCK_TOKENS * BLOCK_K
    rows, up_rows = (weight + row * ROW_STRIDE)[:, None], (up_weight + row * ROW_STRIDE)[:, None]
    scaled = row if GROUP > 0 else place[1]
    if SHARED:
        scaled = locate_lanes(block, tl.arange(0, 1), WIDTHS, BLOCK_N)[1]
    scales, up_scales = scale_rows(
        place[0], scaled, s0, s1, s2, SCALE_BLOCK, SCALE_STRIDES, N0, GATED
    )
    own_token = first_token + tl.arange(0, BLOCK_TOKENS)[None, :]
    live = own_token < tokens
    wait_for_inputs(PDL)
    start_successor(PDL)

    if GROUP == 0:
        factor, up_factor = tl.load(scales[:, None]), tl.load(up_scales[:, None])
    if x_scales is not None:
        x_starts = x_scales + tl.minimum(token, tokens - 1) * x_token_stride
        if X_GROUP == 0:
            x_factor = tl.load(x_scales + own_token * x_token_stride, live, 0.0)
    # Triton gives a load with fewer values than threads the layout of the sums, in which each
    # thread fetches a quarter of them. With copies, it fetches one.
    copies = tl.zeros((max(128 // SHAPE[1], 1), 1), tl.int32)
    zeros = tl.zeros(SHAPE, SUM)
    result = tl.zeros(SHAPE, tl.float32 if GROUPED else SUM)
    up = tl.zeros_like(result)
    for step in tl.range(0, SPAN, STEP, num_stages=STAGES):
        for index in tl.static_range(TILES):
            start = step + index * FOLDS * BLOCK_K
            k = start + token_k[None, :] + lanes[:, None]
            mask = token[None, :] < tokens if EVEN else (token[None, :] < tokens) & (k < K)
            column = x + token[None, :] * x_strides[0]
            values = tl.load(column + k.to(tl.int64) * x_strides[1], mask, 0.0)
            along = start + row_k[:, None] + lanes[None, :]
            if GROUPED:
                sums = _product(load_weights(rows, along, K, EVEN), values, zeros, None)
                x_part, at = tl.full((1, 1), 1.0, tl.float32), start + token_k[None, :] + copies
                if X_GROUP > 0:
                    x_part = scales_at(x_starts[None, :], x_group_stride, at, K, X_GROUP)
                if not SHARED:
                    at = start + row_k[:, None]
                elif FOLDS == 1:
                    at = start + split * SPAN
                result += _scaled(sums, x_part, scales, SCALE_STRIDES[1], at, K, GROUP, SHARED)
                if GATED:
                    sums = _product(load_weights(up_rows, along, K, EVEN), values, zeros, None)
                    up += _scaled(sums, x_part, up_scales, SCALE_STRIDES[1], at, K, GROUP, SHARED)
            else:
                result = _product(load_weights(rows, along, K, EVEN), values, result, BLOCK_K)
                if GATED:
                    up = _product(load_weights(up_rows, along, K, EVEN), values, up, BLOCK_K)

    diagonal = (down // BLOCK_N)[:, None] == (across // BLOCK_TOKENS)[None, :]
    result, up = _unfolded(result, diagonal, FOLDS), _unfolded(up, diagonal, FOLDS)
    if GROUP == 0:
        result, up = result * factor.to(tl.float32), up * up_factor.to(tl.float32)
    if x_scales is not None and X_GROUP == 0:
        result, up = result * x_factor.to(tl.float32), up * x_factor.to(tl.float32)
    if SPLITS == 1:
        finish(
            result, up, own_token, live, place, b0, b1, b2, residual, residual_strides, out, WIDTHS,
            EPILOGUE,
        )  # fmt: skip
    else:
        store_partial(result, up, own_token * SPLITS + split, live, place, partial, WIDTHS, GATED)
