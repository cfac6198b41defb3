"""Linear layers on 4-bit weights for few tokens, in the frame of `few_tokens.py`.

Words go from memory into registers, and from there into the operands of `mma`, in whichever packing
`Fragments` describes. A group's scale and zero point are applied to its sum, in float32, and not to
each weight. A program takes `BLOCK_TOKENS` tokens; programs that share weights are neighbours.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from fusion_kernels.linear.few_tokens import load_inputs
from fusion_kernels.linear.tiles import choose, finish, locate_lanes, write_total
from fusion_kernels.norm.norm import norm_gain, norm_scale
from fusion_kernels.quant.nibbles import floats, integers, scale_values, whole_bytes
from fusion_kernels.runtime.device_functions import (
    exact_float,
    narrow,
    start_successor,
    wait_for_inputs,
)
from fusion_kernels.runtime.layouts import axis, constant, jit, laid_out, lanes, mma, renamed, zeros


@jit
def _bit_sum(index: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """The sum of the steps whose bits are set."""
    total = index * 0
    for bit in tl.static_range(len(STEPS)):
        if STEPS[bit] != 0:
            total += index // (1 << bit) % 2 * STEPS[bit]
    return total


@jit
def _place(row: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    return _bit_sum(row, constant(PLACES.steps)) + row // (1 << len(PLACES.steps)) * PLACES.stride


@jit
def _rows_at(start: tl.tensor, span: tl.tuple, rows: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """`span` is a block's first row, and unless all blocks are whole the last that there is."""
    if len(span) == 1:
        found = start + _place(span[0], PLACES) + _place(rows, PLACES)
    else:
        found = start + _place(tl.minimum(span[0] + rows, span[1]), PLACES)
    return found


@jit
def _load(pointers: tl.tensor, k: tl.tensor, END: tl.constexpr, EVICT: tl.constexpr) -> tl.tensor:
    if END is None:
        found = tl.load(pointers, eviction_policy=EVICT)
    else:
        found = tl.load(pointers, k < END, 0.0, eviction_policy=EVICT)
    return found


@jit
def _load_step(
    sources: tl.tuple,
    columns: tl.tuple,
    step: tl.tensor,
    END: tl.constexpr,
    FORMAT: tl.constexpr,
    FRAGMENTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """For each half of a gate: its words, and each group's scales and shifts, all as stored."""
    WARPS: tl.constexpr = FRAGMENTS.split[0]
    found, start = (), step * WARPS * BLOCK_K
    for half in tl.static_range(len(sources)):
        weights, scales, shifts = sources[half][0], sources[half][1], sources[half][2]
        weights += step * WARPS * FRAGMENTS.step_stride
        loaded = (_load(weights, start + columns[0], END, "evict_first"),)
        for part in tl.static_range(0, BLOCK_K, min(FORMAT.group, BLOCK_K)):
            k = start + part + columns[1]
            if WARPS * BLOCK_K % FORMAT.group == 0:  # Then a step adds a constant to an address.
                own, before = (part + columns[1]) // FORMAT.group, start // FORMAT.group
            else:
                own, before = k // FORMAT.group, 0
            at = scales + own * FORMAT.scales.group_stride + before * FORMAT.scales.group_stride
            scale = _load(at, k, END, "")
            shift = scale
            if FORMAT.shifts is not None:
                at = shifts + own * FORMAT.shifts.group_stride + before * FORMAT.shifts.group_stride
                shift = _load(at, k, END, "")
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
def _add_step(
    state: tl.tuple,
    loaded: tl.tuple,
    sources: tl.tuple,
    inputs: tl.tuple,
    NORM: tl.constexpr,
    PRESENT: tl.constexpr,
    FORMAT: tl.constexpr,
    FRAGMENTS: tl.constexpr,
    SUMS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tuple:
    """`state` is each half's sums and then the squares of x. `PRESENT` is (x_residual, gain)."""
    WEIGHTS: tl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    INPUTS: tl.constexpr = gl.DotOperandLayout(1, SUMS, 2)
    IS_FLOAT: tl.constexpr = FORMAT.weight_type == "float4_e2m1"
    values, squares = inputs[0], state[len(loaded)]
    WARPS: tl.constexpr = values.shape[0]
    BLOCK_N: tl.constexpr = state[0].shape[1]
    BLOCK_K: tl.constexpr = values.shape[1]
    if NORM is not None:
        values = values.to(tl.float32)
        if PRESENT[0]:
            values += inputs[1].to(tl.float32)
        squares += tl.sum(values * values, 1)
        if PRESENT[1]:
            values *= norm_gain(inputs[2], NORM)
        values = narrow(values, dtype)

    nothing, totals = zeros(state[0].shape, SUMS), state
    for part in tl.static_range(1, len(loaded[0])):
        own = values
        if len(loaded[0]) > 2:
            k = axis(BLOCK_K, 1, gl.DotOperandLayout(1, SUMS, FRAGMENTS.x_run))
            own = tl.where(k // FORMAT.group == part - 1, values, narrow(k * 0.0, dtype))
        own = tl.permute(tl.reshape(own, FRAGMENTS.x_split), FRAGMENTS.x_order)
        own = renamed(tl.reshape(own, values.shape), INPUTS)
        if not IS_FLOAT:
            ones = narrow(zeros((WARPS, 16, BLOCK_K), WEIGHTS) + 1.0, dtype)
            x_sums = mma(ones, own, zeros((WARPS, 16, values.shape[2]), SUMS))
            x_sums = _each_row(x_sums, BLOCK_N, SUMS)
        before, totals = totals, ()
        for half in tl.static_range(len(loaded)):
            words = loaded[half][0].to(tl.uint32, bitcast=True)
            scale, shift = (
                scale_values(loaded[half][part][0], constant(FORMAT.scale_code)),
                loaded[half][part][1],
            )
            total = before[half]
            if IS_FLOAT:
                tile = floats(words, dtype)
            else:
                if FORMAT.weight_type == "int8":
                    tile, base = whole_bytes(words, dtype), 0.0
                else:
                    tile, base = integers(words, FORMAT.weight_type == "int4", dtype)
                zero = base + FORMAT.zero
                if FORMAT.zero_nibbles is not None:
                    shift = (shift >> sources[half][3]) & 15
                if FORMAT.has_offsets:
                    total += x_sums * (exact_float(shift) - zero * scale)
                elif FORMAT.shifts is not None:
                    total -= x_sums * ((shift.to(tl.float32) + zero) * scale)
                else:
                    total -= x_sums * (zero * scale)
            tile = tl.permute(tl.reshape(tile, FRAGMENTS.split), FRAGMENTS.order)
            tile = renamed(tl.reshape(tile, (WARPS, BLOCK_N, BLOCK_K)), WEIGHTS)
            totals += (total + mma(tile, own, nothing) * scale,)
    return totals + (squares,)  # noqa: RUF005  Triton has no starred expressions.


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
    WARPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`w` are int32 words, `s` scales, `z` zero points or offsets, and `f` factors.

    In a step each warp takes `BLOCK_K` columns. `HELD` steps of weights are in flight, the first
    ones before the wait if they are `CONSTANT`.
    """
    WIDTHS: tl.constexpr = (N0, N1, N2)
    HALVES: tl.constexpr = 2 if EPILOGUE.gated else 1
    STEP: tl.constexpr = WARPS * BLOCK_K
    WHOLE: tl.constexpr = K // STEP
    STEPS: tl.constexpr = (K + STEP - 1) // STEP
    ROUNDS: tl.constexpr = WHOLE // HELD - 1 if WHOLE >= 3 * HELD else 0
    PRESENT: tl.constexpr = (x_residual is not None, gain is not None)
    WORDS: tl.constexpr = gl.BlockedLayout(
        [1, 1, FRAGMENTS.words], [1, 32, 1], [WARPS, 1, 1], [2, 1, 0]
    )
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    INPUTS: tl.constexpr = gl.DotOperandLayout(1, SUMS, FRAGMENTS.x_run)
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
    columns = (
        warp * BLOCK_K + _bit_sum(word, constant(FRAGMENTS.columns)),
        axis(WARPS, 0, SUMS) * BLOCK_K,
    )
    within = (
        warp * FRAGMENTS.step_stride
        + _bit_sum(word, constant(FRAGMENTS.places))
        + own % FRAGMENTS.run
    )
    rows, sources = axis(BLOCK_N, 1, SUMS), ()
    for half in tl.static_range(HALVES):
        span = (first + half * (N0 if w1 is None else 0),)
        if N0 % BLOCK_N + N1 % BLOCK_N + N2 % BLOCK_N > 0:
            span += (last + half * (N0 if w1 is None else 0),)
        weights = choose(sibling, w0, w1, w2, 0, EPILOGUE.gated)[half]
        weights = _rows_at(
            weights, span, _bit_sum(word, constant(FRAGMENTS.rows)), constant(FRAGMENTS.row_places)
        )
        scales = choose(sibling, s0, s1, s2, 0, EPILOGUE.gated)[half]
        scales = _rows_at(scales, span, rows, constant(FORMAT.scales.rows))
        shifts, nibbles = scales, rows
        if z0 is not None:
            shifts = choose(sibling, z0, z1, z2, 0, EPILOGUE.gated)[half]
            shifts = _rows_at(shifts, span, rows, constant(FORMAT.shifts.rows))
        if FORMAT.zero_nibbles is not None:
            nibbles = _rows_at(0, span, rows, constant(FORMAT.zero_nibbles)).to(tl.int32)
        sources += ((weights + within, scales, shifts, nibbles),)
    input_k = axis(WARPS, 0, INPUTS) * BLOCK_K + axis(BLOCK_K, 1, INPUTS)
    # Tokens past the end repeat the last one, so that reading x needs no mask.
    token = tl.minimum(first_token + axis(BLOCK_TOKENS, 2, INPUTS), tokens - 1).to(tl.int64)
    x += token * x_strides[0]
    if x_residual is not None:
        x_residual += token * x_residual_strides[0]
    strides = x_strides[1], x_residual_strides[1], gain_stride
    start_successor(PDL)
    wait_for_inputs(PDL and not CONSTANT)

    held = ()
    for step in tl.static_range(min(HELD, STEPS)):
        held += (
            _load_step(
                sources, columns, step, None if step < WHOLE else K, FORMAT, FRAGMENTS, BLOCK_K
            ),
        )
    wait_for_inputs(PDL and CONSTANT)

    nothing = zeros((WARPS, BLOCK_N, BLOCK_TOKENS), SUMS)
    squares = zeros((WARPS, BLOCK_TOKENS), gl.SliceLayout(1, INPUTS))
    state = (nothing, nothing, squares)[2 - HALVES :]
    # A round uses what is held and loads as much again. The last steps are unrolled below.
    if ROUNDS > 0:
        for done in range(0, ROUNDS * HELD, HELD):
            coming = ()
            for index in tl.static_range(HELD):
                k = (done + index) * STEP + input_k
                state = _add_step(
                    state, held[index], sources,
                    load_inputs(x, x_residual, gain, strides, k, K, True), NORM, PRESENT, FORMAT,
                    FRAGMENTS, SUMS, dtype,
                )  # fmt: skip
                ahead = done + index + HELD
                coming += (_load_step(sources, columns, ahead, None, FORMAT, FRAGMENTS, BLOCK_K),)
            held = coming
    for step in tl.static_range(ROUNDS * HELD, STEPS):
        inputs = load_inputs(x, x_residual, gain, strides, step * STEP + input_k, K, step < WHOLE)
        state = _add_step(
            state, held[step - ROUNDS * HELD], sources, inputs, NORM, PRESENT, FORMAT, FRAGMENTS,
            SUMS, dtype,
        )  # fmt: skip
        if step + HELD < STEPS:
            held += (
                _load_step(
                    sources, columns, step + HELD, None if step + HELD < WHOLE else K, FORMAT,
                    FRAGMENTS, BLOCK_K,
                ),
            )  # fmt: skip

    results = ()
    for half in tl.static_range(HALVES):
        part = tl.sum(state[half], 0)
        if f0 is not None:
            factor = tl.load(choose(sibling, f0, f1, f2, 0, EPILOGUE.gated)[half])
            part *= exact_float(factor) * FORMAT.factor_unit
        if NORM is not None:
            scale = norm_scale(tl.sum(state[HALVES], 0), eps, K)
            part *= laid_out(scale, gl.SliceLayout(0, RESULT))[None, :]
        results += (part,)
    result, up = results[0], results[HALVES - 1]  # type: ignore[misc]
    place = locate_lanes(block, lanes(BLOCK_N, gl.SliceLayout(1, RESULT)), WIDTHS, BLOCK_N)
    place = place[0], _place(place[1], constant(FORMAT.biases)), place[2], place[3]
    column = first_token + lanes(BLOCK_TOKENS, gl.SliceLayout(0, RESULT))[None, :].to(tl.int64)
    finish(
        result, up, column, column < tokens, place, b0, b1, b2, residual,
        residual_strides, out, WIDTHS, EPILOGUE,
    )  # fmt: skip
