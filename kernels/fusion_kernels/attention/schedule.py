"""Which program does what, decided on the device so that no length is needed on the host.

A request's query rows (tokens times the heads of a group) are cut into tiles, and a tile's keys
into splits. An item is one split of one tile. `slots` items fill the GPU; they are shared out in
proportion to the keys that each tile has, so one long request among short ones is split the most.
With `EVEN_WAVES`, the tiles that would make a last, nearly empty wave are split to fill one.
The items of tiles that are split come first: at most `slots`, or twice that with `EVEN_WAVES`.
Tokens after the last request count as one more request, which has no keys.
"""

import triton
import triton.language as tl


@triton.jit
def extent(request: tl.tensor, batch: tl.tuple) -> tl.tuple:
    """A request's first token, number of tokens, first key and number of keys, kept in bounds.

    Without `query_starts`, the requests share the tokens equally.
    """
    query_starts, key_starts, key_lengths = batch[0], batch[1], batch[2]
    requests, tokens, capacity = batch[3], batch[4], batch[5]
    real = request < requests
    if query_starts is None:
        start = tl.minimum(request, requests) * (tokens // requests)
        end = start + tokens // requests
    else:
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
def find(
    item: tl.tensor,
    batch: tl.tuple,
    reach: tl.tensor,
    slots: tl.tensor,
    taken: tl.tuple,
    TILING: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_REQUESTS: tl.constexpr,
    EVEN_WAVES: tl.constexpr,
) -> tl.tuple:
    """An item's request, its index among that request's items, and the splits of each tile there.

    There are no splits if the item has nothing to do. `reach` is the most keys that a query sees.
    Only requests whose rows are above `taken[0]` and up to `taken[1]` are this launch's to do.
    `TILING` is (group size, tile rows, tile keys, the fewest tiles of keys in a split).
    """
    request = tl.arange(0, BLOCK_REQUESTS)
    _, length, _, keys = extent(request, batch)
    rows = length * TILING[0]
    row_tiles = tl.where((rows > taken[0]) & (rows <= taken[1]), tl.cdiv(rows, TILING[1]), 0)
    if MAX_SPLITS > 1:
        key_tiles = tl.cdiv(tl.minimum(keys, reach + length), TILING[2])
        work = tl.sum((row_tiles * key_tiles).to(tl.float32))
        fair = (key_tiles * (slots / tl.maximum(work, 1.0)) + 1e-4).to(tl.int32)
        if EVEN_WAVES:
            count = tl.sum(row_tiles)
            left = tl.where(count > slots, count % slots, 0)
            fair = tl.maximum(
                fair, tl.where(tl.cumsum(row_tiles) <= left, slots // tl.maximum(left, 1), 0)
            )
        splits = tl.maximum(tl.minimum(tl.minimum(fair, key_tiles // TILING[3]), MAX_SPLITS), 1)
        items = row_tiles * splits
        shared, whole = tl.where(splits > 1, items, 0), tl.where(splits > 1, 0, items)
        end = tl.where(splits > 1, tl.cumsum(shared), tl.sum(shared) + tl.cumsum(whole))
    else:
        splits, items, end = request * 0 + 1, row_tiles, tl.cumsum(row_tiles)
    hit = (item >= end - items) & (item < end)
    found = tl.sum(tl.where(hit, request * (MAX_SPLITS + 1) + splits, 0))
    index = tl.sum(tl.where(hit, item - end + items, 0))
    return found // (MAX_SPLITS + 1), index, found % (MAX_SPLITS + 1)
