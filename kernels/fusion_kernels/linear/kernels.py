"""The kernels behind `fused_linear`.

x is [tokens, K]; each weight is [N, K] with dense rows; out is [tokens, N0 + N1 + N2]. A program
takes `BLOCK_N` rows of one weight, and with a gate the same rows of the up projection. The norm's
scale is one number for each token, so it is applied after the product and x is read only once.
No sum uses atomics: the same call always gives the same bits.
"""

import triton
import triton.language as tl

from fusion_kernels.device_functions import (
    dot,
    load,
    narrow,
    prefetch,
    start_successor,
    store,
    wait_for_inputs,
)
from fusion_kernels.gated_activation import apply_gate


@triton.jit
def _locate(block: tl.tensor, WIDTHS: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """A block's sibling, its rows in that weight, which of them exist, and its columns in out."""
    BLOCKS_0: tl.constexpr = (WIDTHS[0] + BLOCK_N - 1) // BLOCK_N
    BLOCKS_1: tl.constexpr = (WIDTHS[1] + BLOCK_N - 1) // BLOCK_N
    sibling, width, first_column = block * 0, block * 0 + WIDTHS[0], block * 0
    if WIDTHS[1] > 0:
        sibling = (block >= BLOCKS_0).to(tl.int32) + (block >= BLOCKS_0 + BLOCKS_1).to(tl.int32)
        block -= tl.where(sibling == 2, BLOCKS_0 + BLOCKS_1, sibling * BLOCKS_0)
        width = tl.where(sibling == 2, WIDTHS[2], tl.where(sibling == 1, WIDTHS[1], WIDTHS[0]))
        first_column = tl.where(sibling == 2, WIDTHS[0] + WIDTHS[1], sibling * WIDTHS[0])
    rows = block * BLOCK_N + tl.arange(0, BLOCK_N)
    # Rows past the end repeat the last one, so that reading weights needs no mask.
    return sibling, tl.minimum(rows, width - 1).to(tl.int64), rows < width, first_column + rows


@triton.jit
def _choose(
    sibling: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    PACKED_UP: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tuple:
    """A sibling's weight or bias, and where that of the up projection starts."""
    chosen, up = first, first
    if GATED:
        up = first + PACKED_UP if second is None else second
    else:
        if second is not None:
            chosen = tl.where(sibling == 1, second, chosen)
        if third is not None:
            chosen = tl.where(sibling == 2, third, chosen)
    return chosen, up


@triton.jit
def _prefetch_rows(rows: tl.tensor, first: tl.tensor, K: tl.constexpr, LINES: tl.constexpr) -> None:
    if LINES > 0:
        prefetch(rows[:, None] + tl.minimum(first + 64 * tl.arange(0, LINES), K - 1)[None, :])


@triton.jit
def _load_weights(rows: tl.tensor, k: tl.tensor, K: tl.constexpr, EVEN: tl.constexpr) -> tl.tensor:
    """Each weight is read once in a step, so it should not push anything else out of L2."""
    if EVEN:
        tile = tl.load(rows + k, eviction_policy="evict_first")
    else:
        tile = tl.load(rows + k, k < K, 0.0, eviction_policy="evict_first")
    return tile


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
) -> tl.tuple:
    """Columns `k` of the weights, the up weights and the norm's gain. Absent ones are stand-ins."""
    tile = _load_weights(rows[:, None], k, K, EVEN)
    up_tile = _load_weights(up_rows[:, None], k, K, EVEN) if GATED else tile
    gains = tile if gain is None else tl.load(gain + k * gain_stride, k < K, 0.0)
    return tile, up_tile, gains


@triton.jit
def _load_input(
    x: tl.tensor,
    x_residual: tl.tensor,
    x_strides: tl.tuple,
    x_residual_strides: tl.tuple,
    token: tl.tensor,
    k: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    k = k.to(tl.int64)
    values = load(x + token * x_strides[0] + k * x_strides[1], mask)
    if x_residual is not None:
        values += load(x_residual + token * x_residual_strides[0] + k * x_residual_strides[1], mask)
    return values


@triton.jit
def _write_total(
    x: tl.tensor,
    x_residual: tl.tensor,
    total: tl.tensor,
    x_strides: tl.tuple,
    x_residual_strides: tl.tuple,
    token: tl.tensor,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_successor(PDL)
    wait_for_inputs(PDL)
    token = token.to(tl.int64)
    for start in range(0, K, 4096):
        k = start + tl.arange(0, 4096)
        values = _load_input(x, x_residual, x_strides, x_residual_strides, token, k, k < K)
        store(total + token * K + k, values, k < K)


@triton.jit
def _finish(
    result: tl.tensor,
    up: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    place: tl.tuple,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    residual: tl.tensor,
    residual_strides: tl.tuple,
    out: tl.tensor,
    WIDTHS: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """The epilogue, on a [rows, tokens] tile: bias, gate, residual, store."""
    rows, mask, column = place[1][:, None], place[2][:, None] & live, place[3][:, None].to(tl.int64)
    if b0 is not None:
        bias, up_bias = _choose(place[0], b0, b1, b2, WIDTHS[0], GATE[0] is not None)
        result += tl.load(bias + rows).to(tl.float32)
        if GATE[0] is not None:
            up += tl.load(up_bias + rows).to(tl.float32)
    if GATE[0] is not None:
        result = apply_gate(result, up, GATE[0], GATE[1], GATE[2], GATE[3])
    if residual is not None:
        result += load(residual + token * residual_strides[0] + column * residual_strides[1], mask)
    store(out + token * (WIDTHS[0] + WIDTHS[1] + WIDTHS[2]) + column, result, mask)


@triton.jit
def gemv_kernel(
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
    x_strides: tl.tuple,
    x_residual_strides: tl.tuple,
    residual_strides: tl.tuple,
    gain_stride: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    K: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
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
    GATE: tl.constexpr = (ACTIVATION, LIMIT, ALPHA, UP_OFFSET)
    GATED: tl.constexpr = ACTIVATION is not None
    EVEN: tl.constexpr = K % BLOCK_K == 0
    block = tl.program_id(0)
    if total is not None:
        block -= 1
        if block < 0:
            _write_total(x, x_residual, total, x_strides, x_residual_strides, block * 0, K, PDL)
            return

    place = _locate(block, WIDTHS, BLOCK_N)
    rows, up_rows = _choose(place[0], w0, w1, w2, N0 * ROW_STRIDE, GATED)
    rows, up_rows = rows + place[1] * ROW_STRIDE, up_rows + place[1] * ROW_STRIDE
    lanes = tl.arange(0, BLOCK_K)[None, :]
    start_successor(PDL and EARLY_START)
    wait_for_inputs(PDL and not CONSTANT)

    held = ()
    for start in tl.static_range(0, HELD, BLOCK_K):
        held += (_load_constants(rows, up_rows, gain, gain_stride, start + lanes, K, EVEN, GATED),)
    if CONSTANT and K > HELD:
        _prefetch_rows(rows, HELD, K, PREFETCH)
        _prefetch_rows(up_rows, HELD, K, PREFETCH if GATED else 0)
    wait_for_inputs(PDL and CONSTANT)
    start_successor(PDL and not EARLY_START)

    result = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        k = start + lanes
        if start < HELD:
            tile, up_tile, gains = held[start // BLOCK_K]
        else:
            tile, up_tile, gains = _load_constants(
                rows, up_rows, gain, gain_stride, k, K, EVEN, GATED
            )
        values = _load_input(x, x_residual, x_strides, x_residual_strides, 0, k, k < K)
        squares += values * values
        if gain is not None:
            values *= gains.to(tl.float32) + WEIGHT_OFFSET
        result += tile.to(tl.float32) * values
        if GATED:
            up += up_tile.to(tl.float32) * values

    result, up = tl.sum(result, 1, keep_dims=True), tl.sum(up, 1, keep_dims=True)
    if NORM:
        scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / K + eps)
        result, up = result * scale, up * scale
    _finish(result, up, 0, True, place, b0, b1, b2, residual, residual_strides, out, WIDTHS, GATE)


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
    WEIGHT_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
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

    With `SPLITS` above 1 it stops before the epilogue, and leaves float32 sums in `partial`, which
    is [tokens, splits (times 2 with a gate), outputs].
    """
    WIDTHS: tl.constexpr = (N0, N1, N2)
    GATE: tl.constexpr = (ACTIVATION, LIMIT, ALPHA, UP_OFFSET)
    GATED: tl.constexpr = ACTIVATION is not None
    STEP: tl.constexpr = SLICES * BLOCK_K
    SPAN: tl.constexpr = (K + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    EVEN: tl.constexpr = SPLITS * SPAN == K
    program = tl.program_id(0)
    if total is not None:
        adder = program - (tl.num_programs(0) - tokens)
        if adder >= 0:
            _write_total(x, x_residual, total, x_strides, x_residual_strides, adder, K, PDL)
            return

    split, place = program % SPLITS, _locate(program // SPLITS, WIDTHS, BLOCK_N)
    rows, up_rows = _choose(place[0], w0, w1, w2, N0 * ROW_STRIDE, GATED)
    rows, up_rows = rows + place[1] * ROW_STRIDE, up_rows + place[1] * ROW_STRIDE
    start_successor(PDL and EARLY_START)
    # L2 is coherent, so a prefetch is safe even when an earlier kernel writes the weights.
    _prefetch_rows(rows, split * SPAN, K, PREFETCH)
    _prefetch_rows(up_rows, split * SPAN, K, PREFETCH if GATED else 0)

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
    start_successor(PDL and not EARLY_START)

    for start in range(0, SPAN, STEP):
        k = start + down
        mask = across < tokens if EVEN else (across < tokens) & (k < K)
        if NORM:
            values = _load_input(x, x_residual, x_strides, x_residual_strides, across, k, mask)
            squares += values * values
            if gain is not None:
                values *= load(gain + k * gain_stride, k < K) + WEIGHT_OFFSET
            values = narrow(values, w0.dtype.element_ty)
        else:
            values = tl.load(x + across * x_strides[0] + k.to(tl.int64) * x_strides[1], mask, 0.0)
        result = dot(_load_weights(rows, start + along, K, EVEN), values, result)
        if GATED:
            up = dot(_load_weights(up_rows, start + along, K, EVEN), values, up)

    if SLICES > 1:
        result, up, squares = tl.sum(result, 0), tl.sum(up, 0), tl.sum(squares, 0)
    if NORM:
        scale = tl.rsqrt(tl.sum(squares, 0, keep_dims=True) / K + eps)
        result, up = result * scale, up * scale
    live = token < tokens
    if SPLITS == 1:
        _finish(
            result, up, token, live, place, b0, b1, b2, residual, residual_strides, out, WIDTHS,
            GATE,
        )  # fmt: skip
    else:
        partial += (token * SPLITS + split) * (2 * N0 if GATED else N0 + N1 + N2)
        tl.store(partial + place[3][:, None], result, place[2][:, None] & live)
        if GATED:
            tl.store(partial + N0 + place[3][:, None], up, place[2][:, None] & live)


@triton.jit
def sum_splits_kernel(
    partial: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    residual_strides: tl.tuple,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Finish a split `gemm_kernel`. A program takes `BLOCK_N` outputs of one token."""
    WIDTHS: tl.constexpr = (N0, N1, N2)
    GATE: tl.constexpr = (ACTIVATION, LIMIT, ALPHA, UP_OFFSET)
    COLUMNS: tl.constexpr = N0 + N1 + N2 if ACTIVATION is None else 2 * N0
    BLOCKS: tl.constexpr = -(-N0 // BLOCK_N) - (-N1 // BLOCK_N) - (-N2 // BLOCK_N)
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    place = _locate(tl.program_id(0) % BLOCKS, WIDTHS, BLOCK_N)
    partial += token * SPLITS * COLUMNS + place[3][:, None]
    start_successor(PDL)
    wait_for_inputs(PDL)

    result, up = tl.zeros((BLOCK_N, 1), tl.float32), tl.zeros((BLOCK_N, 1), tl.float32)
    for split in tl.static_range(SPLITS):
        result += load(partial + split * COLUMNS, place[2][:, None])
        if ACTIVATION is not None:
            up += load(partial + split * COLUMNS + N0, place[2][:, None])
    _finish(
        result, up, token, True, place, b0, b1, b2, residual, residual_strides, out, WIDTHS, GATE
    )
