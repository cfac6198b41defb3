"""The kernel behind `four_bit_experts`: one linear layer, for up to 8 choices of one expert.

Words go from memory into registers, and from there into the operands of `mma`. The warps share K,
and a step of each makes a round. A group's scale is applied to its sum, in float32.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from fusion_kernels.gate.gated_activation import apply_gate
from fusion_kernels.moe.four_bit_config import BLOCK_CHOICES, STEP
from fusion_kernels.quant.nibbles import bit_sum, place_of, scale_values, unpacked
from fusion_kernels.quant.swizzled import tiny_values
from fusion_kernels.runtime.device_functions import (
    INTERPRETED,
    exact_float,
    start_successor,
    store,
    wait_for_inputs,
)
from fusion_kernels.runtime.layouts import axis, constant, jit, laid_out, mma, renamed, zeros

_CHOICES, _STEP = tl.constexpr(BLOCK_CHOICES), tl.constexpr(STEP)


@jit
def _threads(WARPS: tl.constexpr, WORDS: tl.constexpr) -> tl.tuple:
    """The indices of [warps, threads, each thread's words]."""
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 1, WORDS], [1, 32, 1], [WARPS, 1, 1], [2, 1, 0])
    return axis(WARPS, 0, LAYOUT), axis(32, 1, LAYOUT), axis(WORDS, 2, LAYOUT)


@jit
def _source(
    tensor: tl.tensor, block: tl.tuple, OPERAND: tl.constexpr, SHARING: tl.constexpr
) -> tl.tuple:
    """Each thread's first word, and its warp's step. `SHARING` warps have the same rows.

    `block` is the expert, the first row, and the rows from there to the other half of a gate.
    """
    warp, lane, _ = _threads(OPERAND.split[0], 1 << len(OPERAND.own))
    row = place_of(block[1] + warp // SHARING * block[2], constant(OPERAND.rows))
    start = tensor.to(tl.pointer_type(tl.int32)) + block[0] * OPERAND.expert_stride
    return start + (row + bit_sum(lane, constant(OPERAND.lanes))), warp % SHARING


@jit
def _load(
    source: tl.tuple,
    first: tl.tensor,
    LAST: tl.constexpr,
    OPERAND: tl.constexpr,
    ONCE: tl.constexpr = False,
) -> tl.tensor:
    """The words of the round from step `first`. Steps after `LAST`, if there is one, repeat it."""
    at, step = source[0], source[1]
    if LAST is not None:
        at += tl.minimum(first + step, LAST) // OPERAND.steps * OPERAND.step_stride
    elif OPERAND.steps == 1:  # Then a round adds a constant to an address.
        at = at + step * OPERAND.step_stride + first * OPERAND.step_stride
    else:
        at += (first + step) // OPERAND.steps * OPERAND.step_stride
    word = _threads(OPERAND.split[0], 1 << len(OPERAND.own))[2]
    own = bit_sum(word // OPERAND.run * OPERAND.run, constant(OPERAND.own)) + word % OPERAND.run
    return tl.load(at + own, eviction_policy="evict_first" if ONCE else "")


@jit
def _load_round(
    sources: tl.tuple, first: tl.tensor, LAST: tl.constexpr, READING: tl.constexpr
) -> tl.tuple:
    """The words of the weights, the scales and any zero points."""
    found = (
        _load(sources[0], first, LAST, constant(READING.weights), True),
        _load(sources[1], first, LAST, constant(READING.scales)),
    )
    if READING.zeros is not None:
        found += (_load(sources[2], first, LAST, constant(READING.zeros)),)
    return found


@jit
def _matrices(values: tl.tensor, OPERAND: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    """From the values in the order of their words, a matrix for each group."""
    for _ in tl.static_range(constant(OPERAND.copies)):
        values = tl.join(values, values)
    values = tl.permute(tl.reshape(values, OPERAND.split), OPERAND.order)
    parts = (tl.reshape(values, OPERAND.shape),)
    for _ in tl.static_range(3, len(OPERAND.shape)):
        wholes, parts = parts, ()
        for index in tl.static_range(len(wholes)):
            low, high = tl.split(wholes[index])
            parts += (low, high)
    found = ()
    for index in tl.static_range(len(parts)):
        found += (renamed(parts[index], LAYOUT),)
    return found


@jit
def _pairs(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    pairs = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(dtype, bitcast=True)
    return exact_float(pairs) if INTERPRETED else pairs


@jit
def _scales(words: tl.tensor, CODE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """As float32. As in vLLM's kernels, the exponents 0 and 255 give zero and infinity."""
    words = words.to(tl.uint32, bitcast=True)
    if CODE == "float":
        values = _pairs(words, dtype).to(tl.float32)
    else:
        stored = tl.join(tl.join(words, words >> 8), tl.join(words >> 16, words >> 24)) & 255
        if CODE == "e8m0":
            values = (stored << 23).to(tl.float32, bitcast=True)
        elif CODE == "e4m3":
            values = exact_float(stored.to(tl.uint8).to(tl.float8e4nv, bitcast=True))
        else:
            values = scale_values(stored, CODE)
    return values


@jit
def _exactly(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`sub` or `mul` on pairs of 16-bit floats, where the result needs no rounding."""
    if INTERPRETED:
        found = a - b if NAME == "sub" else a * b
    else:
        SUFFIX: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
        ASM: tl.constexpr = f"{NAME}.{SUFFIX} $0, $1, $2;"
        found = tl.inline_asm_elementwise(ASM, "=r,r,r", [a, b], a.dtype, True, 2)
    return found


@jit
def _add_round(
    total: tl.tensor,
    loaded: tl.tuple,
    inputs: tl.tensor,
    READING: tl.constexpr,
    SUMS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    LEFT: tl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    if READING.weight_type == "swizzled":
        values = _pairs(tiny_values(loaded[0]), dtype)
    else:
        values = unpacked(loaded[0], constant(READING.weight_type), dtype)
    tiles = _matrices(values, constant(READING.weights), LEFT)
    x = _matrices(_pairs(inputs, dtype), constant(READING.x), gl.DotOperandLayout(1, SUMS, 2))
    scales = _scales(loaded[1], constant(READING.scale_code), dtype)
    scales = _matrices(scales, constant(READING.scales), SUMS)
    if READING.zeros is not None:
        shifts = _matrices(unpacked(loaded[2], "uint4", dtype), constant(READING.zeros), LEFT)
    for group in tl.static_range(len(tiles)):
        tile = tiles[group]
        if READING.zeros is not None:
            tile = _exactly("sub", tile, shifts[group])
        elif READING.zero != 0:
            tile = _exactly("sub", tile, (zeros(tile.shape, LEFT) + READING.zero).to(tile.dtype))
        elif READING.weight_type == "swizzled":
            tile = _exactly("mul", tile, (zeros(tile.shape, LEFT) + 2.0**126).to(tile.dtype))
        total += mma(tile, x[group], zeros(total.shape, SUMS)) * scales[group]
    return total


@jit
def _choices_at(choices: tl.tensor, group: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Unsorted, a program's only choice is in every column."""
    if choices is None:
        found = group + column * 0
    else:
        found = tl.load(choices + group * _CHOICES + column, cache_modifier=".cg")
    return found


@jit(do_not_specialize=["count"])
def four_bit_experts_kernel(
    x: tl.tensor,
    choices: tl.tensor,
    experts: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    READING: tl.constexpr,
    GATE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SHARED_BY: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    HELD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`choices` and `experts` are those of `moe_align`, or none and the expert of each choice.

    `SHARED_BY` choices in a row read one row of x, and each has N results. Without a `GATE` this is
    the second layer, which starts once the first has waited. Then only x is unsettled.
    """
    WARPS: tl.constexpr = READING.weights.shape[0]
    BLOCK_N: tl.constexpr = READING.weights.shape[1]
    PAIR: tl.constexpr = 1 if GATE is None else 2
    HALVES: tl.constexpr = 1 if INTERLEAVED else PAIR
    SHARING: tl.constexpr = WARPS // HALVES
    RESULTS: tl.constexpr = BLOCK_N * HALVES // PAIR
    STEPS: tl.constexpr = K // _STEP
    WHOLE: tl.constexpr = STEPS // SHARING
    ROUNDS: tl.constexpr = (STEPS + SHARING - 1) // SHARING
    LOOPED: tl.constexpr = (WHOLE // HELD - 1) * HELD if WHOLE >= 3 * HELD else 0
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    DOWN: tl.constexpr = min(RESULTS, 32)
    ACROSS: tl.constexpr = min(WARPS, _CHOICES * DOWN // 32)
    # Of [results, choices, gate and up, warps], with the last two in one thread.
    GATHERED: tl.constexpr = gl.BlockedLayout(
        [1, 1, PAIR, SHARING],
        [DOWN, 32 // DOWN, 1, 1],
        [WARPS // ACROSS, ACROSS, 1, 1],
        [3, 2, 0, 1],
    )
    RESULT: tl.constexpr = gl.SliceLayout(3, GATHERED)
    dtype: tl.constexpr = x.dtype.element_ty
    group, block = tl.program_id(0) // (N // RESULTS), tl.program_id(0) % (N // RESULTS)
    wait_for_inputs(PDL and GATE is not None)
    start_successor(PDL)

    expert = tl.load(experts + group, cache_modifier=".cg").to(tl.int64)
    warp, lane, _ = _threads(WARPS, _STEP // 8)
    # A block's spare columns read the last choice's row, and are not stored.
    choice = tl.minimum(_choices_at(choices, group, lane // 4), count - 1)
    if (expert < 0) | (expert >= EXPERTS):
        return
    rows = expert, block * BLOCK_N, N if HALVES == 2 else 0
    sources = (
        _source(weight, rows, constant(READING.weights), SHARING),
        _source(scales, rows, constant(READING.scales), SHARING),
    )
    if shifts is not None:
        sources += (_source(shifts, rows, constant(READING.zeros), SHARING),)
    held = ()
    for index in tl.static_range(min(HELD, ROUNDS)):
        held += (
            _load_round(sources, index * SHARING, None if index < WHOLE else STEPS - 1, READING),
        )

    result, side = block * RESULTS + axis(RESULTS, 0, RESULT), axis(PAIR, 2, RESULT)
    token = axis(_CHOICES, 1, RESULT)
    owner = _choices_at(choices, group, token)
    if bias is not None:
        row = result * PAIR + side if INTERLEAVED else result + side * N
        offset = tl.load(bias + expert * (PAIR * N) + place_of(row, constant(READING.biases)))
    if factors is not None:
        factor = tl.load(factors + expert)
    x = x.to(tl.pointer_type(tl.int32)) + (choice // SHARED_BY).to(tl.int64) * (K // 2)
    x_source = x + (lane % 4 + warp * 0), warp % SHARING
    wait_for_inputs(PDL and GATE is None)

    total = zeros((WARPS, BLOCK_N, _CHOICES), SUMS)
    inputs = _load(x_source, 0, None if WHOLE > 0 else STEPS - 1, constant(READING.x))
    # The loop uses what is held and loads as much again. The last rounds are unrolled below.
    if LOOPED > 0:
        for done in range(0, LOOPED * SHARING, HELD * SHARING):
            coming = ()
            for index in tl.static_range(HELD):
                first, present = done + index * SHARING, inputs
                inputs = _load(x_source, first + SHARING, None, constant(READING.x))
                total = _add_round(total, held[index], present, READING, SUMS, dtype)
                coming += (_load_round(sources, first + HELD * SHARING, None, READING),)
            held = coming
    for index in tl.static_range(LOOPED, ROUNDS):
        present = inputs
        if index + 1 < ROUNDS:
            inputs = _load(
                x_source, (index + 1) * SHARING, None if index + 1 < WHOLE else STEPS - 1,
                constant(READING.x),
            )  # fmt: skip
        added = _add_round(total, held[index - LOOPED], present, READING, SUMS, dtype)
        if index == WHOLE:
            added = tl.where(axis(WARPS, 0, SUMS) % SHARING < STEPS % SHARING, added, total)
        total = added
        if index + HELD < ROUNDS:
            held += (
                _load_round(
                    sources, (index + HELD) * SHARING, None if index + HELD < WHOLE else STEPS - 1,
                    READING,
                ),
            )  # fmt: skip

    if INTERLEAVED:
        total = tl.permute(tl.reshape(total, (SHARING, RESULTS, PAIR, _CHOICES)), (1, 3, 2, 0))
    else:
        total = tl.permute(tl.reshape(total, (PAIR, SHARING, RESULTS, _CHOICES)), (2, 3, 0, 1))
    total = tl.sum(laid_out(total, GATHERED), 3)
    if factors is not None:
        total *= exact_float(factor) * READING.factor_unit
    if bias is not None:
        total += exact_float(offset)
    if GATE is not None:
        gate, up = tl.split(total)
        total = laid_out(apply_gate(gate, up, GATE), gl.SliceLayout(2, RESULT))[:, :, None]
    live = token == 0 if choices is None else owner < count
    store(out + owner.to(tl.int64) * N + result, total, live)
