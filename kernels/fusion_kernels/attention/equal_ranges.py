"""Paged decodes by a fixed number of programs, each with an equal range of all requests' keys.

`kernel` cuts a request into a whole number of splits, which leaves SMs idle: 96 equal requests keep
96 of 132 busy. Here every tile of query rows lays its tiles of keys end to end on one line, and
adds one step for the cost of starting. The line is cut into `slots` equal ranges, one for each
program of a head of keys, so a program may end one request and begin the next. If requests are so
alike that whole splits would do nearly as well, they are padded until the cuts fall between them.

A tile of rows that lies in several ranges is in pieces. Only a range's first and last tile can be,
so each program has two states in `partial`. A second launch, with `MERGE`, adds them up in order.
The cuts follow from the lengths alone, and no program waits for another.
"""

import triton
import triton.language as tl

from fusion_kernels.attention.keys import attend, look_up_once, prefetch_keys
from fusion_kernels.attention.rows import (
    STATE_PADDING,
    load_queries,
    load_scale,
    merge_saved,
    query_rows,
    save,
    write,
)
from fusion_kernels.attention.schedule import extent
from fusion_kernels.attention.softmax import HIDDEN, begin, in_score_units
from fusion_kernels.runtime.device_functions import load, start_successor, wait_for_inputs


@triton.jit
def _span(length: tl.tensor, keys: tl.tensor, behind: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The first key that a request's queries see, and the number of tiles from there on."""
    first = tl.maximum(keys - length - behind, 0)
    return first, tl.cdiv(keys, BLOCK) - first // BLOCK


@triton.jit
def _steps(tiles: tl.tensor, padded: tl.tensor) -> tl.tensor:
    return tl.where(padded > 0, padded, tiles + 1)


@triton.jit
def _lay_out(row_tiles: tl.tensor, tiles: tl.tensor, slots: tl.tensor) -> tl.tuple:
    """Where each request ends on the line, the padded steps of a tile or 0, and a range's steps."""
    size = tl.cdiv(tl.sum(row_tiles * (tiles + 1)), slots)
    count = tl.maximum(tl.sum(row_tiles), 1)
    splits = tl.maximum(slots // count, 1)
    longest, turns = tl.max(tl.where(row_tiles > 0, tiles, 0)), tl.cdiv(count, slots)
    pads = tl.cdiv(longest + 1, splits) * turns <= size + size // 8
    split = tl.cdiv(tl.maximum(longest, 1), splits)
    padded = tl.where(pads, split * splits, 0)
    ends = tl.cumsum(row_tiles * _steps(tiles, padded))
    return ends, padded, tl.where(pads, split * turns, size)


@triton.jit
def _locate(
    step: tl.tensor, line: tl.tuple, batch: tl.tuple, behind: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """The request at a step of the line, which tile of its rows it is, and where that begins.

    Then the request's first token, tokens and keys, and its `_span`.
    """
    request = tl.sum((line[0] <= step).to(tl.int32))
    origin = tl.max(tl.where(line[0] <= step, line[0], 0))
    first_token, length, _, keys = extent(request, batch)
    first_key, tiles = _span(length, keys, behind, BLOCK)
    steps = _steps(tiles, line[1])
    row_tile = (step - origin) // steps
    return request, row_tile, origin + row_tile * steps, first_token, length, keys, first_key, tiles


@triton.jit
def _pieces(
    origin: tl.tensor, tiles: tl.tensor, size: tl.tensor, MIN_TILES: tl.constexpr
) -> tl.tuple:
    """The range in which a tile of rows begins, and how many share it. A short one is not cut."""
    first = origin // size
    return first, tl.where(tiles < 2 * MIN_TILES, 1, (origin + tiles - 1) // size - first + 1)


@triton.jit
def _state_of(first: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """A tile's first piece is the last of its range, and any other piece is the first of one."""
    return (2 * (first + piece) + (piece == 0).to(tl.int32)).to(tl.int64)


@triton.jit(
    do_not_specialize=[
        "requests", "tokens", "capacity", "last_block", "table_stride", "behind", "ahead", "slots",
        "rows_above", "rows_up_to",
    ]
)  # fmt: skip
def equal_ranges_kernel(
    q: tl.tensor,
    q_rope: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    partial: tl.tensor,
    query_starts: tl.tensor,
    key_lengths: tl.tensor,
    block_table: tl.tensor,
    sinks: tl.tensor,
    slopes: tl.tensor,
    q_scale: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    static_scale: tl.tensor,
    q_strides: tl.tuple,
    q_rope_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    vector_strides: tl.tuple,
    requests: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    last_block: tl.tensor,
    table_stride: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    slots: tl.tensor,
    rows_above: tl.tensor,
    rows_up_to: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    SCHEME: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    K_BLOCK: tl.constexpr,
    K_SLOT: tl.constexpr,
    V_BLOCK: tl.constexpr,
    V_SLOT: tl.constexpr,
    V_START: tl.constexpr,
    NATURAL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
    MIN_TILES: tl.constexpr,
    MERGE: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
    MERGE_SHARES: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The arguments are those of `attention_kernel`."""
    SHAPE: tl.constexpr = (
        HEAD_DIM, BLOCK_HEAD, V_DIM, BLOCK_V, BLOCK_KEYS, PAGE, K_BLOCK, K_SLOT, V_BLOCK, V_SLOT,
        False,
    )  # fmt: skip
    OUT_DIM: tl.constexpr = V_DIM if q_rope is None else HEAD_DIM
    BLOCK_OUT: tl.constexpr = BLOCK_V if q_rope is None else BLOCK_HEAD
    STATE: tl.constexpr = BLOCK_OUT + STATE_PADDING
    STATES: tl.constexpr = KV_HEADS * BLOCK_ROWS * STATE
    HEADS: tl.constexpr = KV_HEADS * GROUP
    wait_for_inputs(PDL and not (EARLY or MERGE))
    start_successor(PDL)

    # Our successor waits for this kernel alone, so one program must wait even if all are idle.
    if tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_inputs(PDL)
        return

    program, share = tl.program_id(0) // MERGE_SHARES, tl.program_id(0) % MERGE_SHARES
    kv_head, slot = program % KV_HEADS, program // KV_HEADS
    partial += kv_head * (BLOCK_ROWS * STATE)
    batch = (query_starts, None, key_lengths, requests, tokens, capacity)
    each = extent(tl.arange(0, BLOCK_REQUESTS), batch)
    taken = (each[1] * GROUP > rows_above) & (each[1] * GROUP <= rows_up_to)
    row_tiles = tl.where(taken, tl.cdiv(each[1] * GROUP, BLOCK_ROWS), 0)
    line = _lay_out(row_tiles, _span(each[1], each[3], behind, BLOCK_KEYS)[1], slots)
    size = tl.maximum(line[2], MIN_TILES)
    step = slot * size
    stop = tl.minimum(step + size, tl.max(line[0]))
    if step >= stop:
        return

    if MERGE:  # The programs of the ranges that continue a tile share its rows.
        _, row_tile, origin, first_token, length, _, _, tiles = _locate(
            step, line, batch, behind, BLOCK_KEYS
        )
        first, pieces = _pieces(origin, tiles, size, MIN_TILES)
        if slot == first or slot >= first + pieces:
            return
        count = tl.minimum(length * GROUP - row_tile * BLOCK_ROWS, BLOCK_ROWS)
        place = (slot * 0, first_token, length, kv_head)
        share += (slot - first - 1) * MERGE_SHARES
        wait_for_inputs(PDL)
        v_factor = load_scale(v_scale, kv_head * vector_strides[4])
        # As many states are loaded at once either way: few pieces of many rows, or the reverse.
        for MANY in tl.static_range(2):
            if (pieces > MERGE_SPLITS) == MANY:
                row = tl.arange(0, 1 if MANY else MERGE_ROWS)
                piece = tl.arange(0, MERGE_SPLITS * MERGE_ROWS if MANY else MERGE_SPLITS)[None, :]
                stride = (pieces - 1) * MERGE_SHARES * row.shape[0]
                for chunk in tl.range(share * row.shape[0], count, stride, num_stages=1):
                    starts, exists = partial + (chunk + row) * STATE, chunk + row < count
                    state = begin(tl.full(row.shape, HIDDEN, tl.float32), BLOCK_OUT)
                    for other in tl.range(0, pieces, piece.shape[1], num_stages=1):
                        saved = starts[:, None] + _state_of(first, other + piece) * STATES
                        there = exists[:, None] & (other + piece < pieces)
                        state = merge_saved(state, saved, there, NATURAL)
                    write(
                        state, query_rows(row_tile * BLOCK_ROWS + chunk + row, place, GROUP), out,
                        out_strides, lse, None, v_factor, static_scale, None, None, SCHEME, HEADS,
                        OUT_DIM, NATURAL,
                    )  # fmt: skip
    else:
        k += kv_head.to(tl.int64) * k_strides[1]
        v += kv_head.to(tl.int64) * v_strides[1] + V_START * v_strides[3]
        lane = tl.arange(0, BLOCK_ROWS)
        while step < stop:
            request, row_tile, origin, first_token, length, keys, first_key, tiles = _locate(
                step, line, batch, behind, BLOCK_KEYS
            )
            first, pieces = _pieces(origin, tiles, size, MIN_TILES)
            if slot < first + pieces:
                low = first_key // BLOCK_KEYS + step - origin
                high = first_key // BLOCK_KEYS + tiles
                high = tl.where(pieces > 1, tl.minimum(high, low + stop - step), high)
                row = row_tile * BLOCK_ROWS + lane
                rows = query_rows(row, (slot * 0, first_token, length, kv_head), GROUP)
                live, position = rows[3], keys - length + row // GROUP
                end = tl.minimum(position + ahead + 1, keys)
                view = (tl.maximum(position - behind, 0), end, position, first_key, keys)
                table = block_table + request.to(tl.int64) * table_stride
                source = (k, v, k_strides[3], v_strides[3], table, last_block)
                block = look_up_once(source, low, view, SHAPE)
                if PDL and EARLY:
                    if PREFETCH > 0 and tiles > 0:
                        bounds = low * BLOCK_KEYS, high * BLOCK_KEYS
                        prefetch_keys(source, bounds[0], bounds[1], view, SHAPE, PREFETCH)
                    wait_for_inputs(PDL)

                queries = load_queries(q, q_strides, q_rope, q_rope_strides, rows, SHAPE)
                factor = scale * load_scale(q_scale, kv_head * vector_strides[2])
                factor *= load_scale(k_scale, kv_head * vector_strides[3])
                sink, slope = tl.full((BLOCK_ROWS,), HIDDEN, tl.float32), None
                if sinks is not None:
                    sink = in_score_units(load(sinks + rows[2] * vector_strides[0], live), NATURAL)
                    sink = tl.where((slot == first) & (request < requests), sink, HIDDEN)
                if slopes is not None:
                    slope = load(slopes + rows[2] * vector_strides[1], live)
                    slope = in_score_units(slope, NATURAL)
                state = begin(sink, BLOCK_OUT)
                for tile in range(low, high):
                    state = attend(
                        state, queries, tile, block, source, view, factor, softcap, slope, None,
                        SHAPE, True, NATURAL,
                    )  # fmt: skip
                    block = look_up_once(source, tile + 1, view, SHAPE)

                if pieces > 1:
                    own = partial + _state_of(first, slot - first) * STATES
                    save(state, own + lane * STATE, live)
                else:
                    v_factor = load_scale(v_scale, kv_head * vector_strides[4])
                    write(
                        state, rows, out, out_strides, lse, None, v_factor, static_scale, None,
                        None, SCHEME, HEADS, OUT_DIM, NATURAL,
                    )  # fmt: skip
            step = origin + _steps(tiles, line[1])
