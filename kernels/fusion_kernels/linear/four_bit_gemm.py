"""Linear layers on tiled 4-bit weights for up to 64 tokens, with x in shared memory.

With so many tokens, scaling each group's sums would cost more than scaling the weights. So each
weight is rounded to 16 bits before the product, as in the kernels that these packings were made for.
"""

import triton
import triton.language as tl

from fusion_kernels.linear.tiles import choose, finish, locate_lanes, store_partial
from fusion_kernels.quant.nibbles import place_of, scale_values, unpacked
from fusion_kernels.runtime.device_functions import (
    INTERPRETED,
    dot,
    exact_float,
    narrow,
    prefetch,
    start_successor,
    wait_for_inputs,
)
from fusion_kernels.runtime.layouts import constant


@triton.jit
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


@triton.jit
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


@triton.jit
def _weights(
    words: tl.tensor,
    grids: tl.tuple,
    nibbles: tl.tensor,
    FORMAT: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    scale, shift = scale_values(grids[0], constant(FORMAT.scale_code)), grids[1]
    zero = tl.zeros((1, 1, 1), tl.float32) + FORMAT.zero
    if FORMAT.zero_nibbles is not None:
        zero += ((shift >> nibbles) & 15).to(tl.float32)
    offset = shift if FORMAT.has_offsets else narrow(zero * 0.0, dtype)
    tile = unpacked(words, constant(FORMAT.weight_type), dtype)
    tile = tl.permute(tl.reshape(tile, TILES.split), TILES.order)
    tile = tl.reshape(tile, (scale.shape[0], scale.shape[1], BLOCK_K // scale.shape[1]))
    scale = grids[0] if grids[0].dtype == dtype else narrow(scale, dtype)
    tile = _scaled(tile, narrow(zero, dtype), scale, offset, dtype)
    return tl.reshape(tile, (scale.shape[0], BLOCK_K))


@triton.jit(do_not_specialize=["tokens"])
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
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
    FORMAT: tl.constexpr,
    TILES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY_START: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The blocks divide the weights. With `SPLITS` above 1 it leaves its sums in `partial`."""
    WIDTHS: tl.constexpr = (N0, N1, N2)
    HALVES: tl.constexpr = 2 if EPILOGUE.gated else 1
    STEPS: tl.constexpr = K // BLOCK_K
    GROUP: tl.constexpr = min(FORMAT.group, BLOCK_K)
    DEEP: tl.constexpr = BLOCK_K // TILES.columns
    WORDS: tl.constexpr = BLOCK_N * TILES.columns // 8
    dtype: tl.constexpr = out.dtype.element_ty
    split, block = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    begin, end = split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS
    sibling, first, _, _ = locate_lanes(block, 0, WIDTHS, BLOCK_N)
    start_successor(PDL and EARLY_START == 1)

    sources = ()
    for half in tl.static_range(HALVES):
        row = tl.multiple_of(first + half * (N0 if w1 is None else 0), BLOCK_N)
        weights = choose(sibling, w0, w1, w2, 0, EPILOGUE.gated)[half] + row * (TILES.columns // 8)
        if PREFETCH > 0:
            ahead = tl.minimum(begin * DEEP + tl.arange(0, PREFETCH // TILES.columns), end * DEEP - 1)
            prefetch(weights + ahead[:, None] * TILES.stride + 16 * tl.arange(0, WORDS // 16)[None, :])
        weights += tl.arange(0, DEEP)[:, None] * TILES.stride + tl.arange(0, WORDS)[None, :]
        rows = row + tl.arange(0, BLOCK_N)[:, None, None]
        scales = choose(sibling, s0, s1, s2, 0, EPILOGUE.gated)[half]
        scales += place_of(rows, constant(FORMAT.scales.rows))
        shifts, nibbles = scales, rows
        if z0 is not None:
            shifts = choose(sibling, z0, z1, z2, 0, EPILOGUE.gated)[half]
            shifts += place_of(rows, constant(FORMAT.shifts.rows))
        if FORMAT.zero_nibbles is not None:
            nibbles = place_of(rows, constant(FORMAT.zero_nibbles)).to(tl.int32)
        sources += ((weights, scales, shifts, nibbles),)
    group_k = GROUP * tl.arange(0, BLOCK_K // GROUP)[None, :, None]
    token = tl.arange(0, BLOCK_TOKENS)[None, :].to(tl.int64)
    x += tl.minimum(token, tokens - 1) * x_strides[0] + tl.arange(0, BLOCK_K)[:, None].to(tl.int64) * x_strides[1]
    nothing = tl.zeros((BLOCK_N, BLOCK_TOKENS), tl.float32)
    sums = (nothing, nothing)[:HALVES]
    wait_for_inputs(PDL)
    start_successor(PDL and EARLY_START == 0)

    # Triton does not pipeline loads as narrow as a scale, so those are a step ahead by hand.
    coming = _load_grids(sources, begin * BLOCK_K + group_k, FORMAT)
    for step in range(begin, end):
        grids = coming
        coming = _load_grids(sources, tl.minimum(step + 1, STEPS - 1) * BLOCK_K + group_k, FORMAT)
        values, totals = tl.load(x + step * BLOCK_K * x_strides[1]), ()
        for half in tl.static_range(HALVES):
            at = sources[half][0] + step * (DEEP * TILES.stride)
            words = tl.load(at, eviction_policy="evict_first")
            tile = _weights(words, grids[half], sources[half][3], FORMAT, TILES, BLOCK_K, dtype)
            totals += (dot(tile, values, sums[half]),)
        sums = totals

    start_successor(PDL and EARLY_START == 2)
    results = ()
    for half in tl.static_range(HALVES):
        part = sums[half]
        if f0 is not None:
            factor = tl.load(choose(sibling, f0, f1, f2, 0, EPILOGUE.gated)[half])
            part *= exact_float(factor) * FORMAT.factor_unit
        results += (part,)
    result, up, live = results[0], results[HALVES - 1], token < tokens  # type: ignore[misc]
    place = locate_lanes(block, tl.arange(0, BLOCK_N), WIDTHS, BLOCK_N)
    if SPLITS == 1:
        place = place[0], place_of(place[1], constant(FORMAT.biases)), place[2], place[3]
        finish(
            result, up, token, live, place, b0, b1, b2, residual, residual_strides, out, WIDTHS,
            EPILOGUE,
        )  # fmt: skip
    else:
        slot = token * SPLITS + split
        store_partial(result, up, slot, live, place, partial, WIDTHS, EPILOGUE.gated)
