"""The kernels behind `moe_experts`. A choice is one entry of the [tokens, top_k] table of experts.

A layer is its weights [experts, rows, K], their scales and their biases. `LAYOUT` holds the strides
of those three, then the rows and the columns that one scale covers, where 0 stands for all.
"""

import triton
import triton.language as tl

from fusion_kernels.gate.gated_activation import apply_gate
from fusion_kernels.linear.tiles import RUN, load_runs
from fusion_kernels.moe.align import load_choices
from fusion_kernels.runtime.device_functions import (
    INTERPRETED,
    dot,
    exact_float,
    load,
    narrow,
    start_successor,
    store,
    wait_for_inputs,
)


@triton.jit
def _rows(
    block: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr, ORDER: tl.constexpr
) -> tl.tensor:
    """A block's rows of the weights; with an `ORDER`, of gate and up. Spare ones wrap around."""
    if ORDER is None:
        rows, END = block * BLOCK_N + tl.arange(0, BLOCK_N), N
    elif ORDER.interleaved:
        rows, END = block * 2 * BLOCK_N + tl.arange(0, 2 * BLOCK_N), 2 * N
    elif ORDER.up_first > 0:  # Runs of so many of up's rows, each followed by the gate's.
        lane = tl.arange(0, 2 * BLOCK_N)
        column = block * BLOCK_N + lane % BLOCK_N
        RUNS: tl.constexpr = ORDER.up_first
        rows, END = column + (column // RUNS + 1 - lane // BLOCK_N) * RUNS, 2 * N
    else:
        lane = tl.arange(0, 2 * BLOCK_N)
        rows, END = block * BLOCK_N + lane % BLOCK_N + lane // BLOCK_N * N, 2 * N
    return (rows if N % BLOCK_N == 0 else rows % END).to(tl.int64)


@triton.jit
def _gated(sums: tl.tensor, GATE: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    """`sums` is [`_rows`, tokens]."""
    HALF: tl.constexpr = sums.shape[0] // 2
    if ORDER.interleaved:
        pairs = tl.permute(tl.reshape(sums, (HALF, 2, sums.shape[1])), (0, 2, 1))
    else:
        pairs = tl.permute(tl.reshape(sums, (2, HALF, sums.shape[1])), (1, 2, 0))
    gate, up = tl.split(pairs)
    return apply_gate(gate, up, GATE)


@triton.jit
def _scales(
    layer: tl.tuple, expert: tl.tensor, rows: tl.tensor, k: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    place = layer[1] + expert * LAYOUT[3] + rows // max(LAYOUT[8], 1) * LAYOUT[4]
    if LAYOUT[9] > 0:
        place += k // LAYOUT[9] * LAYOUT[5]
    return tl.load(place).to(tl.float32)


@triton.jit
def _finished(
    sums: tl.tensor, layer: tl.tuple, expert: tl.tensor, rows: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """With the scales that hold for whole rows, and the bias."""
    if layer[1] is not None and LAYOUT[9] == 0:
        sums *= _scales(layer, expert, rows, 0, LAYOUT)
    if layer[2] is not None:
        sums += tl.load(layer[2] + expert * LAYOUT[6] + rows * LAYOUT[7]).to(tl.float32)
    return sums


@triton.jit
def _tile(
    layer: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Dense rows' weights, and the scale of each of their runs if scales change along K."""
    k = start + tl.arange(0, BLOCK_K)[None, :]
    place = layer[0] + expert * LAYOUT[0] + rows * LAYOUT[1] + k
    tile = tl.load(place) if start + BLOCK_K <= K else tl.load(place, k < K, 0.0)
    factors = tile
    if LAYOUT[9] > 0:
        runs = tl.minimum(start + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN, K - 1)
        factors = _scales(layer, expert, rows, runs, LAYOUT)
    return tile, factors


@triton.jit
def _times(
    weights: tl.tuple,
    x: tl.tensor,
    stride: tl.tensor,
    start: tl.constexpr,
    K: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """A `_tile` times the row at `x`, summed over each thread's own columns."""
    BLOCK_K: tl.constexpr = weights[0].shape[1]
    if weights[0].dtype.primitive_bitwidth == 8:
        values = load_runs(x, stride, start, K, BLOCK_K)
    else:
        k = start + tl.arange(0, BLOCK_K)[None, :]
        values = load(x + k.to(tl.int64) * stride, k < K)
    OWN: tl.constexpr = 128 // weights[0].dtype.primitive_bitwidth
    products = exact_float(weights[0]) * values
    sums = tl.sum(tl.reshape(products, (products.shape[0], BLOCK_K // OWN, OWN)), 2)
    return sums * weights[1] if LAYOUT[9] > 0 else sums


@triton.jit
def up_kernel(
    x: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    id_strides: tl.tuple,
    GATE: tl.constexpr,
    ORDER: tl.constexpr,
    LAYOUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Gate, up and the activation for one choice, by multiply-add in float32."""
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    choice, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    layer, rows = (weight, scales, bias), _rows(block, N, BLOCK_N, ORDER)[:, None]
    wait_for_inputs(PDL)
    start_successor(PDL)  # Not sooner: `down_kernel` reads the ids before it waits.

    expert = load_choices(ids, id_strides, choice, choice + 1, TOP_K).to(tl.int64)
    if (expert < 0) | (expert >= EXPERTS):
        return
    x += choice // TOP_K * x_strides[0]
    sums = 0.0
    for start in tl.static_range(0, K, BLOCK_K):
        tile = _tile(layer, expert, rows, start, K, BLOCK_K, LAYOUT)
        sums += _times(tile, x, x_strides[1], start, K, LAYOUT)
    result = _gated(
        _finished(tl.sum(sums, 1, keep_dims=True), layer, expert, rows, LAYOUT), GATE, ORDER
    )
    column = block * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    store(out + choice * N + column, result, column < N)


@triton.jit
def down_kernel(
    x: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    id_strides: tl.tuple,
    share_strides: tl.tuple,
    LAYOUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    HELD: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The down projections of all of one token's choices, and their weighted sum.

    It starts once `up_kernel` has waited, so only x is unsettled. `HELD` tiles of the weights are
    in registers by the time that is ready.
    """
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    TILES: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    layer, rows = (weight, scales, bias), _rows(block, N, BLOCK_N, None)[:, None]
    start_successor(PDL)

    experts, known, factors, held = (), (), (), ()
    for slot in tl.static_range(TOP_K):
        expert = tl.load(ids + token * id_strides[0] + slot * id_strides[1], cache_modifier=".cg")
        share = shares + token * share_strides[0] + slot * share_strides[1]
        known += ((expert >= 0) & (expert < EXPERTS),)
        experts += (tl.where(known[slot], expert, 0).to(tl.int64),)
        factors += (tl.load(share, cache_modifier=".cg").to(tl.float32),)
    for i in tl.static_range(HELD):
        held += (_tile(layer, experts[i // TILES], rows, i % TILES * BLOCK_K, K, BLOCK_K, LAYOUT),)
    wait_for_inputs(PDL)

    total, offsets = 0.0, tl.zeros((BLOCK_N, 1), tl.float32)
    for slot in tl.static_range(TOP_K):
        sums, expert = 0.0, experts[slot]
        for index in tl.static_range(TILES):
            if slot * TILES + index < HELD:
                tile = held[slot * TILES + index]
            else:
                tile = _tile(layer, expert, rows, index * BLOCK_K, K, BLOCK_K, LAYOUT)
            sums += _times(tile, x + (token * TOP_K + slot) * K, 1, index * BLOCK_K, K, LAYOUT)
        sums = _finished(sums, (weight, scales, None), expert, rows, LAYOUT)
        total += tl.where(known[slot], sums * factors[slot], 0.0)
        if bias is not None:
            offset = _finished(offsets * 0, (weight, None, bias), expert, rows, LAYOUT)
            offsets += tl.where(known[slot], offset * factors[slot], 0.0)
    column = block * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    store(out + token * N + column, tl.sum(total, 1, keep_dims=True) + offsets, column < N)


@triton.jit(do_not_specialize=["count"])
def grouped_kernel(
    x: tl.tensor,
    choices: tl.tensor,
    block_experts: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    count: tl.tensor,
    GATE: tl.constexpr,
    ORDER: tl.constexpr,
    LAYOUT: tl.constexpr,
    SHARED_BY: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Either layer for one block of `moe_align`, on tensor cores, with the weights tall.

    `SHARED_BY` choices in a row read one row of x.
    """
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    dtype: tl.constexpr = x.dtype.element_ty
    group, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    layer, rows = (weight, scales, bias), _rows(block, N, BLOCK_N, ORDER)[:, None]
    wait_for_inputs(PDL)
    start_successor(PDL)

    expert = tl.load(block_experts + group).to(tl.int64)
    choice = tl.load(choices + group * BLOCK_CHOICES + tl.arange(0, BLOCK_CHOICES))[None, :]
    if expert < 0:
        return
    choice, live, lane = choice.to(tl.int64), choice < count, tl.arange(0, BLOCK_K).to(tl.int64)
    x += choice // SHARED_BY * x_strides[0] + lane[:, None] * x_strides[1]
    weight += expert * LAYOUT[0] + rows * LAYOUT[1] + lane[None, :] * LAYOUT[2]
    sums = tl.zeros((rows.shape[0], BLOCK_CHOICES), tl.float32)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            tile, values = tl.load(weight), tl.load(x, live, 0.0)
        else:
            tile = tl.load(weight, start + lane[None, :] < K, 0.0)
            values = tl.load(x, live & (start + lane[:, None] < K), 0.0)
        if scales is not None:
            tile = narrow(exact_float(tile), dtype) if INTERPRETED else tile.to(dtype)
        if LAYOUT[9] > 0:
            sums += dot(tile, values, None) * _scales(layer, expert, rows, start, LAYOUT)
        elif dtype == tl.float32:  # One long sum would round worse. Triton makes one of an add.
            sums -= dot(tile, -values, None)
        else:
            sums = dot(tile, values, sums)
        weight, x = weight + BLOCK_K * LAYOUT[2], x + BLOCK_K * tl.cast(x_strides[1], tl.int64)
    sums = _finished(sums, layer, expert, rows, LAYOUT)
    if GATE is not None:
        sums = _gated(sums, GATE, ORDER)
    column = block * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    store(out + choice * N + column, sums, live & (column < N))
