"""The kernel behind every op of softmax attention: dense, paged, varlen, latent and sparse.

A program takes `BLOCK_ROWS` query rows that share one head of keys, and one split of the keys that
those rows see. If there is more than one split, it leaves its softmax state in `partial`, and a
second launch, with `MERGE`, adds the states up in a fixed order. That is faster than having the
last program to arrive add them up.

q and out are [batch, tokens, heads, channels]; k and v are [batch or blocks, heads, keys,
channels]. With `BLOCK_REQUESTS` the batch is 1, and requests follow each other along the tokens.
`q_rope` makes it latent attention, which `keys` describes; v then starts at channel `V_START`.
"""

import triton
import triton.language as tl

from fusion_kernels.attention.keys import attend, look_up, prefetch_keys
from fusion_kernels.attention.mask_ranges import SOLID
from fusion_kernels.attention.rows import (
    STATE_PADDING,
    at,
    load_queries,
    load_scale,
    merge_saved,
    query_rows,
    save,
    write,
)
from fusion_kernels.attention.schedule import extent, find
from fusion_kernels.attention.softmax import HIDDEN, begin, in_score_units
from fusion_kernels.runtime.device_functions import load, start_successor, wait_for_inputs


@triton.jit
def _merge_splits(
    state: tl.tuple, saved: tl.tuple, first: tl.tensor, COUNT: tl.constexpr, NATURAL: tl.constexpr
) -> tl.tuple:
    """`saved` is (each row's first state, the step to its next, which rows exist, the splits)."""
    split = first + tl.arange(0, COUNT)[None, :]
    place, there = saved[0][:, None] + split * saved[1], saved[2][:, None] & (split < saved[3])
    return merge_saved(state, place, there, NATURAL)


@triton.jit(
    do_not_specialize=[
        "requests", "tokens", "capacity", "last_block", "table_stride", "behind", "ahead", "slots",
        "rows_above", "rows_up_to", "mask_batch", "mask_token", "mask_head", "mask_keys",
    ]
)  # fmt: skip
def attention_kernel(
    q: tl.tensor,
    q_rope: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    peaks: tl.tensor,
    partial: tl.tensor,
    query_starts: tl.tensor,
    key_starts: tl.tensor,
    key_lengths: tl.tensor,
    block_table: tl.tensor,
    mask: tl.tensor,
    ranges: tl.tensor,
    sinks: tl.tensor,
    slopes: tl.tensor,
    q_scale: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    static_scale: tl.tensor,
    out_scales: tl.tensor,
    q_strides: tl.tuple,
    q_rope_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    out_scale_strides: tl.tuple,
    range_strides: tl.tuple,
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
    mask_batch: tl.tensor,
    mask_token: tl.tensor,
    mask_head: tl.tensor,
    mask_keys: tl.tensor,
    mask_step: tl.tensor,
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
    SPARSE: tl.constexpr,
    NATURAL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    MIN_TILES: tl.constexpr,
    EVEN_WAVES: tl.constexpr,
    MERGE: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
    MERGE_SHARES: tl.constexpr,
    MASK_STAGES: tl.constexpr,
    MASK_UNIT: tl.constexpr,
    MASK_SUFFICES: tl.constexpr,
    MASK_SHARED: tl.constexpr,
    INTERIOR: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A query sees the keys from `behind` before its position to `ahead` after it, or its range.

    `EARLY` says that lengths, ranges and the block table may be read before the wait. The merge
    always may: without `EARLY`, the first launch lets it start only after its own wait.

    The mask's leading strides and its keys are counted in `MASK_UNIT`. `MASK_SUFFICES` if nothing
    else hides a key, and it is `MASK_SHARED` if, besides, a request has only one row of it.
    """
    SHAPE: tl.constexpr = (
        HEAD_DIM, BLOCK_HEAD, V_DIM, BLOCK_V, BLOCK_KEYS, PAGE, K_BLOCK, K_SLOT, V_BLOCK, V_SLOT,
        SPARSE,
    )  # fmt: skip
    OUT_DIM: tl.constexpr = V_DIM if q_rope is None else HEAD_DIM
    BLOCK_OUT: tl.constexpr = BLOCK_V if q_rope is None else BLOCK_HEAD
    TILING: tl.constexpr = (GROUP, BLOCK_ROWS, BLOCK_KEYS, MIN_TILES)
    STATE: tl.constexpr = BLOCK_OUT + STATE_PADDING
    HEADS: tl.constexpr = KV_HEADS * GROUP
    wait_for_inputs(PDL and not (EARLY or MERGE))
    start_successor(PDL)

    # Our successor waits for this kernel alone, so one program must wait even if all are idle.
    if tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_inputs(PDL)
        return

    program, share = tl.program_id(0) // MERGE_SHARES, tl.program_id(0) % MERGE_SHARES
    kv_head, item = program % KV_HEADS, program // KV_HEADS
    if BLOCK_REQUESTS == 0:  # Every request is alike, and each tile has `slots` splits.
        items = tl.cdiv(tokens * GROUP, BLOCK_ROWS) * slots
        request, index, splits = item // items, item % items, slots
        batch, first_token, length, keys, offset = request, item * 0, tokens, capacity, 0
        if key_lengths is not None:
            keys = tl.minimum(tl.maximum(tl.load(key_lengths + request), 0), keys).to(tl.int32)
        k += batch.to(tl.int64) * k_strides[0]
        v += batch.to(tl.int64) * v_strides[0]
    else:
        request, index, splits = find(
            item, (query_starts, key_starts, key_lengths, requests, tokens, capacity),
            behind + ahead, slots, (rows_above, rows_up_to), TILING, MAX_SPLITS, BLOCK_REQUESTS,
            EVEN_WAVES,
        )  # fmt: skip
        if splits <= (1 if MERGE else 0):
            return
        first_token, length, first_key, keys = extent(
            request, (query_starts, key_starts, key_lengths, requests, tokens, capacity)
        )
        batch, offset = item * 0, keys - length
        k += first_key.to(tl.int64) * k_strides[2]
        v += first_key.to(tl.int64) * v_strides[2]
    k += kv_head.to(tl.int64) * k_strides[1]
    v += kv_head.to(tl.int64) * v_strides[1] + V_START * v_strides[3]
    if block_table is not None:
        block_table += request.to(tl.int64) * table_stride

    # Later rows see more keys, so they go first.
    split = index % splits
    first_row = (tl.cdiv(length * GROUP, BLOCK_ROWS) - 1 - index // splits) * BLOCK_ROWS
    place, lane = (batch, first_token, length, kv_head), tl.arange(0, BLOCK_ROWS)
    rows = query_rows(first_row + lane, place, GROUP)
    live, position = rows[3], offset + (first_row + lane) // GROUP
    start, end = tl.maximum(position - behind, 0), tl.minimum(position + ahead + 1, keys)
    if ranges is not None:
        ranges = at(ranges, range_strides, rows)
        start = tl.maximum(start, tl.load(ranges, live, 0))
        end = tl.minimum(end, tl.load(ranges + range_strides[3], live, 0))
        kind = tl.load(ranges + 2 * range_strides[3], live, SOLID)
    sees = live & (start < end)
    span_end = tl.max(tl.where(sees, end, 0))
    span_start = tl.min(tl.where(sees, start, span_end))

    first_tile = span_start // BLOCK_KEYS
    tiles = tl.cdiv(span_end, BLOCK_KEYS) - first_tile
    splits = tl.maximum(tl.minimum(splits, tiles // MIN_TILES), 1)
    if split >= splits or (MERGE and splits == 1):
        return

    if MERGE:
        count = tl.minimum(length * GROUP - first_row, BLOCK_ROWS)
        first = (split * MERGE_SHARES + share) * MERGE_ROWS
        if first >= count:
            return
        partial += (program - split * KV_HEADS).to(tl.int64) * (BLOCK_ROWS * STATE)
        wait_for_inputs(PDL)
        v_factor = load_scale(v_scale, kv_head * vector_strides[4])
        for chunk in tl.range(first, count, splits * MERGE_SHARES * MERGE_ROWS, num_stages=1):
            row = chunk + tl.arange(0, MERGE_ROWS)
            saved = (partial + row * STATE, KV_HEADS * BLOCK_ROWS * STATE, row < count, splits)
            state = begin(tl.full((MERGE_ROWS,), HIDDEN, tl.float32), BLOCK_OUT)
            if splits <= 8 and MERGE_SPLITS > 8:
                state = _merge_splits(state, saved, 0, 8, NATURAL)
            else:
                for other in tl.range(0, splits, MERGE_SPLITS, num_stages=1):
                    state = _merge_splits(state, saved, other, MERGE_SPLITS, NATURAL)
            merged = query_rows(first_row + row, place, GROUP)
            write(
                state, merged, out, out_strides, lse, peaks, v_factor, static_scale, out_scales,
                out_scale_strides, SCHEME, HEADS, OUT_DIM, NATURAL,
            )  # fmt: skip
    else:
        low, high = first_tile + split * tiles // splits, first_tile + (split + 1) * tiles // splits
        source = (k, v, k_strides[3], v_strides[3], block_table, last_block)
        view = (start, end, position, span_start, span_end)
        inner_low, inner = high, high * 0
        if INTERIOR:
            inner_low = tl.maximum(tl.cdiv(tl.max(tl.where(live, start, 0)), BLOCK_KEYS), low)
            inner_high = tl.minimum(tl.min(tl.where(live, end, keys)) // BLOCK_KEYS, high)
            inner = tl.maximum(inner_high - inner_low, 0)
            inner_block = look_up(source, inner_low, view, SHAPE)
        block = look_up(source, tl.where(low < inner_low, low, low + inner), view, SHAPE)
        if PDL and EARLY:
            if PREFETCH > 0 and tiles > 0:
                prefetch_keys(source, low * BLOCK_KEYS, high * BLOCK_KEYS, view, SHAPE, PREFETCH)
            wait_for_inputs(PDL)

        queries = load_queries(q, q_strides, q_rope, q_rope_strides, rows, SHAPE)
        scale *= load_scale(q_scale, kv_head * vector_strides[2])
        scale *= load_scale(k_scale, kv_head * vector_strides[3])
        v_factor = load_scale(v_scale, kv_head * vector_strides[4])
        sink = tl.full((BLOCK_ROWS,), HIDDEN, tl.float32)
        if sinks is not None:
            sink = in_score_units(load(sinks + rows[2] * vector_strides[0], live), NATURAL)
            sink = tl.where((split == 0) & (request < requests), sink, HIDDEN)
        if slopes is not None:
            slopes = in_score_units(load(slopes + rows[2] * vector_strides[1], live), NATURAL)
        state = begin(sink, BLOCK_OUT)

        if mask is not None:
            irregular = tl.max(kind) != SOLID
            if MASK_SHARED:
                mask, kind = mask + rows[0] * mask_batch * MASK_UNIT, tl.max(kind)
            else:
                mask += at(0, (mask_batch, mask_token, mask_head), rows) * MASK_UNIT
            for tile in tl.range(low, tl.where(irregular, high, low), num_stages=MASK_STAGES):
                state = attend(
                    state, queries, tile, block, source, view, scale, softcap, slopes,
                    (mask, mask_step, kind, live, mask_keys * MASK_UNIT, MASK_SUFFICES), SHAPE,
                    True, NATURAL,
                )  # fmt: skip
            high, inner = tl.where(irregular, low, high), tl.where(irregular, 0, inner)
        if INTERIOR:
            for tile in range(inner_low, inner_low + inner):
                state = attend(
                    state, queries, tile, inner_block, source, view, scale, softcap, slopes, None,
                    SHAPE, False, NATURAL,
                )  # fmt: skip
                inner_block = look_up(source, tile + 1, view, SHAPE)
        for edge in range(low, high - inner):
            state = attend(
                state, queries, tl.where(edge < inner_low, edge, edge + inner), block, source, view,
                scale, softcap, slopes, None, SHAPE, True, NATURAL,
            )  # fmt: skip
            block = look_up(
                source, edge + 1 + tl.where(edge + 1 < inner_low, 0, inner), view, SHAPE
            )

        if MAX_SPLITS > 1 and splits > 1:
            save(state, partial + (program.to(tl.int64) * BLOCK_ROWS + lane) * STATE, live)
        else:
            write(
                state, rows, out, out_strides, lse, peaks, v_factor, static_scale, out_scales,
                out_scale_strides, SCHEME, HEADS, OUT_DIM, NATURAL,
            )  # fmt: skip
