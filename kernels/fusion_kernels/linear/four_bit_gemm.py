"""Linear layers on tiled 4-bit weights for up to 64 tokens, by Hopper's warp groups.

With so many tokens, scaling each group's sums would cost more than scaling the weights. So each
weight is rounded to 16 bits before the product, as in the kernels that these packings are made for.
"""

import triton.language as tl
from triton.experimental.gluon import language as gl

from fusion_kernels.linear.tiles import choose, finish, locate_lanes, store_partial
from fusion_kernels.quant.nibbles import bit_sum, place_of, scale_values, unpacked
from fusion_kernels.runtime.device_functions import (
    INTERPRETED,
    exact_float,
    narrow,
    prefetch,
    start_successor,
    wait_for_inputs,
)
from fusion_kernels.runtime.layouts import (
    axis,
    constant,
    constexpr_function,
    jit,
    laid_out,
    lanes,
    renamed,
    zeros,
)
from fusion_kernels.runtime.queues import (
    await_all_but,
    commit,
    dequeue,
    enqueue,
    new_queue,
    operand,
    shared_mma,
)


@constexpr_function
def _words_layout(holders: list[list[int]], deep: int, width: int) -> gl.DistributedLinearLayout:
    bases = [[[step // width, step % width] for step in steps] for steps in holders]
    return gl.DistributedLinearLayout(*bases, [], [deep, width])


@constexpr_function
def _groups_layout(rows: int, columns: int, group: int) -> gl.DistributedLinearLayout:
    """That of the weights' operand, as [rows, groups, a group's columns]."""
    n = [[2**bit, 0, 0] for bit in range(rows.bit_length() - 1)]
    k = [[0, 2**bit // group, 2**bit % group] for bit in range(columns.bit_length() - 1)]
    registers, threads = [k[0], n[3], *k[3:]], [k[1], k[2], *n[:3]]
    return gl.DistributedLinearLayout(
        registers, threads, n[4:], [], [rows, columns // group, group]
    )


@jit
def _scaled(
    values: tl.tensor, zero: tl.tensor, scale: tl.tensor, offset: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """`(values - zero) * scale + offset`, two at a time, and rounded once."""
    if INTERPRETED:
        values = (values - exact_float(zero)) * exact_float(scale) + exact_float(offset)
        values = exact_float(narrow(values, dtype))
    else:
        KIND: tl.constexpr = "bf16x2" if dtype == tl.bfloat16 else "f16x2"
        MINUS: tl.constexpr = 0xBF80BF80 if dtype == tl.bfloat16 else 0xBC00BC00
        ASM: tl.constexpr = (
            f"{{ .reg .b32 t; mov.b32 t, {MINUS}; fma.rn.{KIND} t, $2, t, $1; "
            f"fma.rn.{KIND} $0, t, $3, $4; }}"
        )
        values = tl.inline_asm_elementwise(
            ASM, "=r,r,r,r,r", [values, zero, scale, offset], values.dtype, True, 2
        )
    return values


@jit
def _prefetch_grid(
    values: tl.tensor,
    row: tl.tensor,
    span: tl.tuple,
    GROUP: tl.constexpr,
    GRID: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """A block's scales or shifts in a `span` of columns, a group for each thread."""
    thread = lanes(32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    group = tl.minimum(span[0] // GROUP + thread, (span[1] - 1) // GROUP)
    if not INTERPRETED:
        prefetch(values + place_of(row, constant(GRID.rows)) + group * GRID.group_stride)


@jit
def _load_grids(sources: tl.tuple, k: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """For each half of a gate, the scales and shifts of the groups at columns `k`."""
    found = ()
    for half in tl.static_range(len(sources)):
        scale = tl.load(sources[half][1] + k // FORMAT.group * FORMAT.scales.group_stride)
        shift = scale
        if FORMAT.shifts is not None:
            shift = tl.load(sources[half][2] + k // FORMAT.group * FORMAT.shifts.group_stride)
        found += ((scale, shift),)
    return found


@jit
def _weights(
    words: tl.tensor,
    grids: tl.tuple,
    nibbles: tl.tensor,
    FORMAT: tl.constexpr,
    TILES: tl.constexpr,
    SHAPE: tl.constexpr,
    GROUPS: tl.constexpr,
    UNIT: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Their values, as [rows, columns] and in units of `UNIT`."""
    scale, shift = grids
    if scale.dtype != dtype:
        scale = narrow(scale_values(scale, constant(FORMAT.scale_code)) * (1.0 / UNIT), dtype)
    nothing = zeros((1, 1, 1), GROUPS)
    zero = nothing + FORMAT.zero
    if FORMAT.zero_nibbles is not None:
        zero += ((shift >> nibbles) & 15).to(tl.float32)
    tile = unpacked(words, constant(FORMAT.weight_type), dtype)
    tile = tl.permute(tl.reshape(tile, TILES.split), TILES.order)
    tile = renamed(tl.reshape(tile, SHAPE), GROUPS)
    offset = shift if FORMAT.has_offsets else narrow(nothing, dtype)
    tile = _scaled(tile, narrow(zero, dtype), scale, offset, dtype)
    return tl.reshape(tile, (SHAPE[0], SHAPE[1] * SHAPE[2]))


@jit
def _enqueue_words(
    queue: gl.shared_memory_descriptor, slot: tl.tensor, sources: tl.tuple, offset: tl.tensor
) -> None:
    for half in tl.static_range(len(sources)):
        enqueue(queue, slot * len(sources) + half, sources[half][0] + offset)


@jit
def _offsets(
    ROWS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, WARPS: tl.constexpr
) -> tl.tuple:
    """The rows and columns of a tile to copy, of which a thread takes `RUN` at a time."""
    ALONG: tl.constexpr = min(WIDTH // RUN, 32)
    ACROSS: tl.constexpr = min(WIDTH // RUN // ALONG, WARPS)
    LAYOUT: tl.constexpr = gl.BlockedLayout(
        [1, RUN], [32 // ALONG, ALONG], [WARPS // ACROSS, ACROSS], [1, 0]
    )
    rows = lanes(ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return rows, lanes(WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@jit(do_not_specialize=["tokens"])
def four_bit_gemm_kernel(
    x: tl.tensor,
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
    partial: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    residual_strides: tl.tuple,
    FORMAT: tl.constexpr,
    TILES: tl.constexpr,
    TILE_WORDS: tl.constexpr,
    TILE_STRIDE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    CONSTANT: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The blocks divide the weights. With `SPLITS` above 1 it leaves its sums in `partial`.

    `TILE_STRIDE` leads from a tile of `TILE_WORDS` to the next one along N.
    """
    WIDTHS: tl.constexpr = (N0, N1, N2)
    HALVES: tl.constexpr = 2 if EPILOGUE.gated else 1
    WARPS: tl.constexpr = BLOCK_N // 16
    STEPS: tl.constexpr = K // BLOCK_K
    GROUP: tl.constexpr = min(FORMAT.group, BLOCK_K)
    DEEP: tl.constexpr = BLOCK_K // TILES.columns
    WIDTH: tl.constexpr = BLOCK_N * TILES.columns // 8
    # Six times the largest of Marlin's NVFP4 scales would overflow float16.
    UNIT: tl.constexpr = 8.0 if FORMAT.scale_code == "e5m3" else 1.0
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BLOCK_TOKENS, 16])
    WORDS: tl.constexpr = _words_layout(constant(TILES.holders), DEEP, WIDTH)
    GROUPS: tl.constexpr = _groups_layout(BLOCK_N, BLOCK_K, GROUP)
    RESULT: tl.constexpr = gl.BlockedLayout([4, 1], [16, 2], [1, WARPS], [0, 1])
    dtype: tl.constexpr = out.dtype.element_ty
    split, block = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    begin, end = split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS
    sibling, first, _, _ = locate_lanes(block, 0, WIDTHS, BLOCK_N)

    tile, word = _offsets(DEEP, WIDTH, 4, WARPS)
    if TILE_STRIDE != TILE_WORDS:
        word = word // TILE_WORDS * TILE_STRIDE + word % TILE_WORDS
    sources = ()
    for half in tl.static_range(HALVES):
        row = first + half * (N0 if w1 is None else 0)
        weights = choose(sibling, w0, w1, w2, 0, EPILOGUE.gated)[half]
        weights += row // BLOCK_N * (WIDTH // TILE_WORDS * TILE_STRIDE)
        rows = row + bit_sum(axis(BLOCK_N, 0, GROUPS), constant(TILES.rows))
        span = begin * BLOCK_K, end * BLOCK_K
        scales = choose(sibling, s0, s1, s2, 0, EPILOGUE.gated)[half]
        _prefetch_grid(scales, row, span, FORMAT.group, constant(FORMAT.scales), WARPS)
        scales += place_of(rows, constant(FORMAT.scales.rows))
        shifts, nibbles = scales, rows
        if z0 is not None:
            shifts = choose(sibling, z0, z1, z2, 0, EPILOGUE.gated)[half]
            _prefetch_grid(shifts, row, span, FORMAT.group, constant(FORMAT.shifts), WARPS)
            shifts += place_of(rows, constant(FORMAT.shifts.rows))
        if FORMAT.zero_nibbles is not None:
            nibbles = place_of(rows, constant(FORMAT.zero_nibbles)).to(tl.int32)
        sources += ((weights + tile * TILES.stride + word, scales, shifts, nibbles),)
    group_k = GROUP * axis(BLOCK_K // GROUP, 1, GROUPS)
    token, k = _offsets(BLOCK_TOKENS, BLOCK_K, 8, WARPS)
    x += tl.minimum(token, tokens - 1).to(tl.int64) * x_stride + k
    plain: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    words = new_queue(tl.int32, [STAGES * HALVES, DEEP, WIDTH], plain)
    inputs = new_queue(dtype, [STAGES, BLOCK_TOKENS, BLOCK_K], gl.NVMMASharedLayout(128, 16))
    wait_for_inputs(PDL and not CONSTANT)

    # Every split has at least the steps that fill the queues.
    for slot in tl.static_range(STAGES - 1):
        _enqueue_words(words, slot, sources, (begin + slot).to(tl.int64) * (DEEP * TILES.stride))
    coming = _load_grids(sources, begin * BLOCK_K + group_k, FORMAT)
    wait_for_inputs(PDL and CONSTANT)
    start_successor(PDL)
    for slot in tl.static_range(STAGES - 1):
        enqueue(inputs, slot, x + (begin + slot) * BLOCK_K, None, True)
        commit()

    nothing = zeros((BLOCK_N, BLOCK_TOKENS), SUMS)
    sums = (nothing, nothing)[:HALVES]
    for step in range(begin, end):
        grids, ahead = coming, step + STAGES - 1
        coming = _load_grids(sources, tl.minimum(step + 1, end - 1) * BLOCK_K + group_k, FORMAT)
        await_all_but(STAGES - 2)
        if ahead < end:
            free = (ahead - begin) % STAGES
            _enqueue_words(words, free, sources, tl.cast(ahead, tl.int64) * (DEEP * TILES.stride))
            enqueue(inputs, free, x + ahead * BLOCK_K, None, True)
        commit()
        own, before, sums = (step - begin) % STAGES, sums, ()
        values = operand(inputs, own)
        for half in tl.static_range(HALVES):
            found = _weights(
                dequeue(words, own * HALVES + half, WORDS), grids[half], sources[half][3], FORMAT,
                TILES, (BLOCK_N, BLOCK_K // GROUP, GROUP), GROUPS, UNIT, dtype,
            )  # fmt: skip
            found = renamed(found, gl.DotOperandLayout(0, SUMS, 2))
            sums += (shared_mma(found, values, before[half]),)

    place = locate_lanes(block, lanes(BLOCK_N, gl.SliceLayout(1, RESULT)), WIDTHS, BLOCK_N)
    results = ()
    for half in tl.static_range(HALVES):
        part = tl.permute(tl.reshape(sums[half], TILES.row_split), TILES.row_order)
        part = laid_out(tl.reshape(part, (BLOCK_N, BLOCK_TOKENS)), RESULT) * UNIT
        if f0 is not None:
            factor = tl.load(choose(sibling, f0, f1, f2, 0, EPILOGUE.gated)[half])
            part *= exact_float(factor) * FORMAT.factor_unit
        if b0 is not None:  # `sum_splits_kernel` could not read them in the packing's order.
            bias = choose(sibling, b0, b1, b2, N0, EPILOGUE.gated)[half]
            bias = tl.load(bias + place_of(place[1], constant(FORMAT.biases)))
            part += tl.where(split == 0, bias.to(tl.float32), 0.0)[:, None]
        results += (part,)
    result, up = results[0], results[HALVES - 1]  # type: ignore[misc]
    column = lanes(BLOCK_TOKENS, gl.SliceLayout(0, RESULT))[None, :].to(tl.int64)
    if SPLITS == 1:
        finish(
            result, up, column, column < tokens, place, None, None, None, residual,
            residual_strides, out, WIDTHS, EPILOGUE,
        )  # fmt: skip
    else:
        store_partial(
            result, up, column * SPLITS + split, column < tokens, place, partial, WIDTHS,
            EPILOGUE.gated,
        )  # fmt: skip
