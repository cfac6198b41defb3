"""Linear layers on 4-bit weights for few tokens, in the frame of `few_tokens.py`.

Words go from memory into registers, and from there into the operands of `mma`, in whichever packing
`Fragments` describes. A group's scale and zero point are applied to its sum, in float32, and not to
each weight. A program takes `BLOCK_TOKENS` tokens; programs that share weights are neighbours.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from fusion_kernels.linear.columns import column_roles, load_inputs, normed, token_sums
from fusion_kernels.linear.tiles import choose, finish, locate_lanes, write_total
from fusion_kernels.norm.norm import norm_scale
from fusion_kernels.quant.nibbles import bit_sum, place_of, scale_values, unpacked
from fusion_kernels.runtime.device_functions import (
    exact_float,
    narrow,
    start_successor,
    wait_for_inputs,
)
from fusion_kernels.runtime.layouts import axis, constant, jit, laid_out, lanes, mma, renamed, zeros


@jit
def _rows_at(start: tl.tensor, span: tl.tuple, rows: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """`span` is a block's first row, and unless all blocks are whole the last that there is."""
    if len(span) == 1:
        found = start + place_of(span[0], PLACES) + place_of(rows, PLACES)
    else:
        found = start + place_of(tl.minimum(span[0] + rows, span[1]), PLACES)
    return found


@jit
def _load(pointers: tl.tensor, k: tl.tensor, END: tl.constexpr, EVICT: tl.constexpr) -> tl.tensor:
    if END is None:
        found = tl.load(pointers, eviction_policy=EVICT)
    else:
        found = tl.load(pointers, k < END, 0.0, eviction_policy=EVICT)
    return found


@jit
def _grid_at(
    values: tl.tensor,
    own: tl.tensor,
    start: tl.tensor,
    STRIDE: tl.constexpr,
    ROUND: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Where the scales or shifts lie for columns `own` of the round from `start`."""
    if ROUND % GROUP == 0:  # Then a round adds a constant to an address.
        found = values + own // GROUP * STRIDE + start // GROUP * STRIDE
    else:
        found = values + (start + own) // GROUP * STRIDE
    return found


@jit
def _load_round(
    sources: tl.tuple,
    columns: tl.tuple,
    index: tl.tensor,
    END: tl.constexpr,
    FORMAT: tl.constexpr,
    FRAGMENTS: tl.constexpr,
    SPREAD: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """For each half of a gate: each step's words, and each group's scales and shifts, as stored."""
    WARPS: tl.constexpr = FRAGMENTS.split[0]
    STEP: tl.constexpr = WARPS * BLOCK_K
    ROUND: tl.constexpr = SPREAD * STEP
    GROUP: tl.constexpr = FORMAT.group
    found, start = (), index * ROUND
    for half in tl.static_range(len(sources)):
        weights, scales, shifts = sources[half][0], sources[half][1], sources[half][2]
        weights += index * SPREAD * WARPS * FRAGMENTS.step_stride
        words = ()
        for own in tl.static_range(0, ROUND if END is None else END % ROUND, STEP):
            at, k = weights + own // BLOCK_K * FRAGMENTS.step_stride, start + own + columns[0]
            if END is None or own + STEP <= END % ROUND:
                words += (_load(at, k, None, "evict_first"),)
            else:
                words += (_load(at, k, END, "evict_first"),)
        loaded = (words,)
        for part in tl.static_range(0, BLOCK_K, min(GROUP, BLOCK_K)):
            own_k = part + columns[1]
            at = _grid_at(scales, own_k, start, FORMAT.scales.group_stride, ROUND, GROUP)
            scale = _load(at, start + own_k, END, "")
            shift = scale
            if FORMAT.shifts is not None:
                at = _grid_at(shifts, own_k, start, FORMAT.shifts.group_stride, ROUND, GROUP)
                shift = _load(at, start + own_k, END, "")
            loaded += ((scale, shift),)
        found += (loaded,)
    return found


@jit
def _each_row(sums: tl.tensor, ROWS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Repeat 16 rows."""
    for _ in tl.static_range(ROWS // 32):
        twice = tl.permute(tl.join(sums, sums), (0, 3, 1, 2))
        sums = renamed(tl.reshape(twice, (sums.shape[0], 2 * sums.shape[1], sums.shape[2])), LAYOUT)
    return sums


@jit
def _product(
    words: tl.tensor,
    x: tl.tensor,
    dtype: tl.constexpr,
    FORMAT: tl.constexpr,
    FRAGMENTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SUMS: tl.constexpr,
) -> tl.tensor:
    tile = unpacked(words, constant(FORMAT.weight_type), dtype)
    tile = tl.permute(tl.reshape(tile, FRAGMENTS.split), FRAGMENTS.order)
    tile = renamed(
        tl.reshape(tile, (x.shape[0], BLOCK_N, x.shape[1])), gl.DotOperandLayout(0, SUMS, 2)
    )
    return mma(tile, x, zeros((x.shape[0], BLOCK_N, x.shape[2]), SUMS))


@jit
def _add_round(
    state: tl.tuple,
    loaded: tl.tuple,
    sources: tl.tuple,
    inputs: tl.tuple,
    own_step: tl.tensor,
    NORM: tl.constexpr,
    PRESENT: tl.constexpr,
    FORMAT: tl.constexpr,
    FRAGMENTS: tl.constexpr,
    SUMS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tuple:
    """`state` is each half's sums and then the squares of x."""
    IS_FLOAT: tl.constexpr = FORMAT.weight_type == "float4_e2m1"
    values, squares = normed(inputs, state[len(loaded)], NORM, PRESENT, dtype)
    values = laid_out(values, gl.DotOperandLayout(1, SUMS, FRAGMENTS.x_run))
    WARPS: tl.constexpr = values.shape[0]
    BLOCK_N: tl.constexpr = state[0].shape[1]
    BLOCK_K: tl.constexpr = values.shape[1]
    totals = state
    for part in tl.static_range(1, len(loaded[0])):
        own = values
        if len(loaded[0]) > 2:
            k = axis(BLOCK_K, 1, gl.DotOperandLayout(1, SUMS, FRAGMENTS.x_run))
            own = tl.where(k // FORMAT.group == part - 1, values, narrow(k * 0.0, dtype))
        own = tl.permute(tl.reshape(own, FRAGMENTS.x_split), FRAGMENTS.x_order)
        own = renamed(tl.reshape(own, values.shape), gl.DotOperandLayout(1, SUMS, 2))
        if not IS_FLOAT:
            ones = narrow(zeros((WARPS, 16, BLOCK_K), gl.DotOperandLayout(0, SUMS, 2)) + 1.0, dtype)
            x_sums = mma(ones, own, zeros((WARPS, 16, values.shape[2]), SUMS))
            x_sums = _each_row(x_sums, BLOCK_N, SUMS)
        before, totals = totals, ()
        for half in tl.static_range(len(loaded)):
            words, shift = loaded[half][0], loaded[half][part][1]
            scale = scale_values(loaded[half][part][0], constant(FORMAT.scale_code))
            # A column past the row's end keeps the first step's product, which its zeros make 0.
            sums = _product(words[0], own, dtype, FORMAT, FRAGMENTS, BLOCK_N, SUMS)
            for step in tl.static_range(1, len(words)):
                product = _product(words[step], own, dtype, FORMAT, FRAGMENTS, BLOCK_N, SUMS)
                sums = tl.where(own_step == step, product, sums)
            total = before[half]
            if not IS_FLOAT:
                if FORMAT.zero_nibbles is not None:
                    shift = (shift >> sources[half][3]) & 15
                if FORMAT.has_offsets:
                    total += x_sums * (exact_float(shift) - FORMAT.zero * scale)
                elif FORMAT.shifts is not None:
                    total -= x_sums * ((shift.to(tl.float32) + FORMAT.zero) * scale)
                else:
                    total -= x_sums * (FORMAT.zero * scale)
            totals += (total + sums * scale,)
    return totals + (squares,)  # noqa: RUF005  Triton has no starred expressions.


@jit
def _words_at(
    weights: tl.tensor, span: tl.tuple, word: tl.tensor, warp: tl.tensor, FRAGMENTS: tl.constexpr
) -> tl.tensor:
    """Where a warp's words of the first step lie. `word` is the first of a run."""
    rows = bit_sum(word, constant(FRAGMENTS.rows))
    within = warp * FRAGMENTS.step_stride + bit_sum(word, constant(FRAGMENTS.places))
    return _rows_at(weights, span, rows, constant(FRAGMENTS.row_places)) + within


@jit(do_not_specialize=["tokens"])
def four_bit_kernel(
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
    z0: tl.tensor,
    z1: tl.tensor,
    z2: tl.tensor,
    f0: tl.tensor,
    f1: tl.tensor,
    f2: tl.tensor,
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
    FORMAT: tl.constexpr,
    FRAGMENTS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    K: tl.constexpr,
    CONSTANT: tl.constexpr,
    HELD: tl.constexpr,
    SPREAD: tl.constexpr,
    WARPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`w` are int32 words, `s` scales, `z` zero points or offsets, and `f` factors.

    In a step each warp takes `BLOCK_K` columns. `HELD` rounds of weights are in flight, the first
    ones before the wait if they are `CONSTANT`.
    """
    WIDTHS: tl.constexpr = (N0, N1, N2)
    HALVES: tl.constexpr = 2 if EPILOGUE.gated else 1
    STEP: tl.constexpr = WARPS * BLOCK_K
    ROUND: tl.constexpr = SPREAD * STEP
    WHOLE: tl.constexpr = K // ROUND
    ROUNDS: tl.constexpr = (K + ROUND - 1) // ROUND
    LOOPED: tl.constexpr = (WHOLE // HELD - 1) * HELD if WHOLE >= 3 * HELD else 0
    PRESENT: tl.constexpr = (x_residual is not None, gain is not None)
    WORDS: tl.constexpr = gl.BlockedLayout(
        [1, 1, FRAGMENTS.words], [1, 32, 1], [WARPS, 1, 1], [2, 1, 0]
    )
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    # Where a thread needs only pairs of x, wide loads and a shuffle are faster than narrow loads.
    X_RUN: tl.constexpr = max(FRAGMENTS.x_run, 8 if BLOCK_K >= 64 else 2)
    INPUTS: tl.constexpr = gl.DotOperandLayout(1, SUMS, X_RUN)
    RESULT: tl.constexpr = gl.SliceLayout(0, SUMS)
    dtype: tl.constexpr = out.dtype.element_ty
    block = tl.program_id(0)
    if total is not None:
        block -= tokens
        if block < 0:
            along = lanes(256 * WARPS, gl.BlockedLayout([8], [32], [WARPS], [0]))
            write_total(
                x, x_residual, total, x_strides, x_residual_strides, block + tokens, K, PDL, along
            )
            return
    first_token = 0
    if BLOCK_TOKENS > 8:
        sharing = (tokens + BLOCK_TOKENS - 1) // BLOCK_TOKENS
        block, first_token = block // sharing, block % sharing * BLOCK_TOKENS

    sibling, first, _, _ = locate_lanes(block, 0, WIDTHS, BLOCK_N)
    last = locate_lanes(block, BLOCK_N - 1, WIDTHS, BLOCK_N)[1]
    own, warp = axis(FRAGMENTS.words, 2, WORDS), axis(WARPS, 0, WORDS)
    word = axis(32, 1, WORDS) * FRAGMENTS.words + own // FRAGMENTS.run * FRAGMENTS.run
    own_step = column_roles(0, tokens, BLOCK_TOKENS, SPREAD, SUMS)[1]
    group_k = axis(WARPS, 0, SUMS) * BLOCK_K
    if SPREAD > 1:
        group_k += own_step * STEP
    columns = warp * BLOCK_K + bit_sum(word, constant(FRAGMENTS.columns)), group_k
    rows, sources = axis(BLOCK_N, 1, SUMS), ()
    for half in tl.static_range(HALVES):
        span = (first + half * (N0 if w1 is None else 0),)
        if N0 % BLOCK_N + N1 % BLOCK_N + N2 % BLOCK_N > 0:
            span += (last + half * (N0 if w1 is None else 0),)
        weights = choose(sibling, w0, w1, w2, 0, EPILOGUE.gated)[half]
        weights = _words_at(weights, span, word, warp, FRAGMENTS) + own % FRAGMENTS.run
        scales = choose(sibling, s0, s1, s2, 0, EPILOGUE.gated)[half]
        scales = _rows_at(scales, span, rows, constant(FORMAT.scales.rows))
        shifts, nibbles = scales, rows
        if z0 is not None:
            shifts = choose(sibling, z0, z1, z2, 0, EPILOGUE.gated)[half]
            shifts = _rows_at(shifts, span, rows, constant(FORMAT.shifts.rows))
        if FORMAT.zero_nibbles is not None:
            nibbles = _rows_at(0, span, rows, constant(FORMAT.zero_nibbles)).to(tl.int32)
        sources += ((weights, scales, shifts, nibbles),)
    input_k = axis(WARPS, 0, INPUTS) * BLOCK_K + axis(BLOCK_K, 1, INPUTS)
    token, input_step = column_roles(first_token, tokens, BLOCK_TOKENS, SPREAD, INPUTS)
    if SPREAD > 1:
        input_k += input_step * STEP
    x += token * x_strides[0]
    if x_residual is not None:
        x_residual += token * x_residual_strides[0]
    strides = x_strides[1], x_residual_strides[1], gain_stride
    start_successor(PDL)
    wait_for_inputs(PDL and not CONSTANT)

    held = ()
    for index in tl.static_range(min(HELD, ROUNDS)):
        held += (
            _load_round(
                sources, columns, index, None if index < WHOLE else K, FORMAT, FRAGMENTS, SPREAD,
                BLOCK_K,
            ),
        )  # fmt: skip
    wait_for_inputs(PDL and CONSTANT)

    nothing = zeros((WARPS, BLOCK_N, BLOCK_TOKENS), SUMS)
    squares = zeros((WARPS, BLOCK_TOKENS), gl.SliceLayout(1, INPUTS))
    state = (nothing, nothing, squares)[2 - HALVES :]
    inputs = load_inputs(x, x_residual, gain, strides, input_k, K, WHOLE > 0)
    # The loop uses what is held and loads as much again. The last rounds are unrolled below.
    if LOOPED > 0:
        for done in range(0, LOOPED, HELD):
            coming = ()
            for index in tl.static_range(HELD):
                k, present = (done + index + 1) * ROUND + input_k, inputs
                inputs = load_inputs(x, x_residual, gain, strides, k, K, True)
                state = _add_round(
                    state, held[index], sources, present, own_step, NORM, PRESENT, FORMAT,
                    FRAGMENTS, SUMS, dtype,
                )  # fmt: skip
                ahead = done + index + HELD
                coming += (
                    _load_round(sources, columns, ahead, None, FORMAT, FRAGMENTS, SPREAD, BLOCK_K),
                )
            held = coming
    for index in tl.static_range(LOOPED, ROUNDS):
        k, present = (index + 1) * ROUND + input_k, inputs
        if index + 1 < ROUNDS:
            inputs = load_inputs(x, x_residual, gain, strides, k, K, index + 1 < WHOLE)
        state = _add_round(
            state, held[index - LOOPED], sources, present, own_step, NORM, PRESENT, FORMAT,
            FRAGMENTS, SUMS, dtype,
        )  # fmt: skip
        if index + HELD < ROUNDS:
            held += (
                _load_round(
                    sources, columns, index + HELD, None if index + HELD < WHOLE else K, FORMAT,
                    FRAGMENTS, SPREAD, BLOCK_K,
                ),
            )  # fmt: skip

    results = ()
    for half in tl.static_range(HALVES):
        part = token_sums(state[half], SPREAD, RESULT)
        if f0 is not None:
            factor = tl.load(choose(sibling, f0, f1, f2, 0, EPILOGUE.gated)[half])
            part *= exact_float(factor) * FORMAT.factor_unit
        results += (part,)
    result, up = results[0], results[HALVES - 1]  # type: ignore[misc]
    if NORM is not None:
        norm = norm_scale(token_sums(state[HALVES][:, None, :], SPREAD, RESULT), eps, K)
        result, up = result * norm, up * norm
    place = locate_lanes(block, lanes(BLOCK_N, gl.SliceLayout(1, RESULT)), WIDTHS, BLOCK_N)
    place = place[0], place_of(place[1], constant(FORMAT.biases)), place[2], place[3]
    column = first_token + lanes(BLOCK_TOKENS // SPREAD, gl.SliceLayout(0, RESULT))[None, :].to(
        tl.int64
    )
    finish(
        result, up, column, column < tokens, place, b0, b1, b2, residual,
        residual_strides, out, WIDTHS, EPILOGUE,
    )  # fmt: skip
