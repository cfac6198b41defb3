"""Which program does what, decided on the device so that no length is needed on the host.

A request's query rows (tokens times the heads of a group) are cut into tiles, and a tile's keys
into splits. An item is one split of one tile. `slots` items fill the GPU; they are shared out in
proportion to the keys that each tile has, so one long request among short ones is split the most.
Tokens after the last request count as one more request, which has no keys.
"""

import triton
import triton.language as tl


@triton.jit
def extent(request: tl.tensor, batch: tl.tuple) -> tl.tuple:
    """A request's first token, number of tokens, first key and number of keys, kept in bounds."""
    query_starts, key_starts, key_lengths = batch[0], batch[1], batch[2]
    requests, tokens, capacity = batch[3], batch[4], batch[5]
    real = request < requests
    start = tl.load(query_starts + request, request <= requests, tokens).to(tl.int32)
    end = tl.load(query_starts + request + 1, real, tokens).to(tl.int32)
    if key_starts is None:
        key_end = tl.load(key_lengths + request, real, 0).to(tl.int32)
        key_start = key_end * 0
    else:
        key_start = tl.maximum(tl.load(key_starts + request, real, 0).to(tl.int32), 0)
        key_end = tl.load(key_starts + request + 1, real, 0).to(tl.int32)
    start = tl.maximum(start, 0)
    length = tl.maximum(tl.minimum(end, tokens) - start, 0)
    return start, length, key_start, tl.maximum(tl.minimum(key_end, capacity) - key_start, 0)


@triton.jit
def _tiles(request: tl.tensor, batch: tl.tuple, reach: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """The tiles of query rows that are this launch's to do, and the tiles of keys for each."""
    GROUP: tl.constexpr = TILING[0]
    _, length, _, keys = extent(request, batch)
    rows = length * GROUP
    ours = (rows > TILING[3]) & (rows <= TILING[4])
    keys = tl.minimum(keys, reach + length)
    return tl.where(ours, tl.cdiv(rows, TILING[1]), 0), tl.cdiv(keys, TILING[2])


@triton.jit
def find(
    item: tl.tensor,
    batch: tl.tuple,
    reach: tl.tensor,
    slots: tl.tensor,
    TILING: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
) -> tl.tuple:
    """An item's request, its index among that request's items, and the splits of each tile there.

    There are no splits if the item has nothing to do. `reach` is the most keys that a query sees.
    `TILING` is (group size, tile rows, tile keys, above how many rows, up to how many rows).
    """
    lanes = tl.arange(0, BLOCK_REQUESTS)
    if MAX_SPLITS > 1:
        work = lanes * 0
        for first in tl.range(0, batch[3] + 1, BLOCK_REQUESTS, num_stages=1):
            row_tiles, key_tiles = _tiles(first + lanes, batch, reach, TILING)
            work += row_tiles * key_tiles
        share = slots / tl.maximum(tl.sum(work), 1).to(tl.float32)

    before, request, index, count = item * 0, lanes * 0, lanes * 0, lanes * 0
    for first in tl.range(0, batch[3] + 1, BLOCK_REQUESTS, num_stages=1):
        row_tiles, key_tiles = _tiles(first + lanes, batch, reach, TILING)
        splits = lanes * 0 + 1
        if MAX_SPLITS > 1:
            fair = (key_tiles * share + 1e-4).to(tl.int32)
            splits = tl.maximum(tl.minimum(tl.minimum(fair, key_tiles), MAX_SPLITS), 1)
        items = row_tiles * splits
        own = item - before - (tl.cumsum(items) - items)
        hit = (own >= 0) & (own < items)
        request, index = tl.where(hit, first + lanes, request), tl.where(hit, own, index)
        count = tl.where(hit, splits, count)
        before += tl.sum(items)
    return tl.sum(request), tl.sum(index), tl.sum(count)
