"""Walking over tiles of keys and values, wherever they are kept.

- `source` is (k, v, their channel strides, a row of the block table or None, the last block), with
  k and v at one head.
- `view` is (start, end, position) for each query row, then the start and end of all the rows
  together. Nothing outside that span is read, so unused slots may hold anything.
- `SHAPE` is (head size, its block, value size, its block, keys in a tile, page size or None, the
  strides of k's blocks and slots, those of v's, `SPARSE`). As constants, equal strides are
  multiplied once.

With `SPARSE`, the block table names each key's slot in the cache. Any other number means no key.

In latent attention q is a pair. k is then the latent, which is also the value, and v is the rest of
the key. A cache of bytes is packed: an FP8 latent, a float32 scale for each `PACKED_GROUP` of its
channels, and the rest in bfloat16.
"""

import triton
import triton.language as tl

from fusion_kernels.attention.mask_ranges import hides
from fusion_kernels.attention.softmax import HIDDEN, absorb, in_score_units
from fusion_kernels.runtime.device_functions import dot, exact_float, narrow, prefetch

_FEW_ROWS = tl.constexpr(32)
_SIGN_BIT, _MINUS_INFINITY = tl.constexpr(-0x80000000), tl.constexpr(-0x800000)
PACKED_GROUP = tl.constexpr(128)


@triton.jit
def _within(key: tl.tensor, view: tl.tuple) -> tl.tensor:
    """Keys outside the span are read as the nearest inside, which spares each load a mask."""
    return tl.maximum(tl.minimum(key, view[4] - 1), view[3])


@triton.jit
def _blocks(source: tl.tuple, key: tl.tensor, view: tl.tuple, PAGE: tl.constexpr) -> tl.tensor:
    block = 0
    if PAGE is not None:
        block = tl.load(source[4] + _within(key, view).to(tl.uint32) // PAGE, view[4] > 0, 0)
    return block


@triton.jit
def look_up(source: tl.tuple, tile: tl.tensor, view: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    """The block of each key of a tile. Loops do this a tile ahead: the load that depends on it
    would otherwise lose half of its pipeline stages."""
    key = tile * SHAPE[4] + tl.arange(0, SHAPE[4])
    if SHAPE[10]:
        block = tl.load(source[4] + key, key < view[4], -1)
    else:
        block = _blocks(source, key, view, SHAPE[5])
    return block


@triton.jit
def look_up_once(
    source: tl.tuple, tile: tl.tensor, view: tl.tuple, SHAPE: tl.constexpr
) -> tl.tensor:
    """`look_up`, as one number if a tile lies in one block. That spares each key a load."""
    if SHAPE[5] % SHAPE[4] == 0:
        block = _blocks(source, tile * SHAPE[4], view, SHAPE[5])
    else:
        block = look_up(source, tile, view, SHAPE)
    return block


@triton.jit
def _addresses(source: tl.tuple, key: tl.tensor, block: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    if SHAPE[10]:
        key, block = block, block.to(tl.uint32) // SHAPE[5]
    key = key.to(tl.uint32)
    if SHAPE[5] is None:
        k, v = key.to(tl.int64) * SHAPE[7], key.to(tl.int64) * SHAPE[9]
    else:
        block = tl.minimum(block.to(tl.uint32), source[5].to(tl.uint32)).to(tl.int64)
        slot = (key % SHAPE[5]).to(tl.int64)
        k, v = block * SHAPE[6] + slot * SHAPE[7], block * SHAPE[8] + slot * SHAPE[9]
    return source[0] + k, source[1] + v


@triton.jit
def load_rows(
    rows: tl.tensor, stride: tl.tensor, used: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """`SIZE` channels of each row, padded with zeros. `used` is None if all rows are."""
    channel = tl.arange(0, BLOCK)[None, :]
    pointers = rows[:, None] + channel.to(tl.int64) * stride
    if used is None:
        tile = tl.load(pointers) if SIZE == BLOCK else tl.load(pointers, channel < SIZE, 0.0)
    else:
        tile = tl.load(pointers, used[:, None] & (channel < SIZE), 0.0)
    return tile


@triton.jit
def _unpack(rows: tl.tensor, used: tl.tensor, SHAPE: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """The latent and the rest of each key in a packed cache."""
    GROUPS: tl.constexpr = SHAPE[0] // PACKED_GROUP
    scales = (rows + SHAPE[0]).to(tl.pointer_type(tl.float32))
    rest = (rows + (SHAPE[0] + 4 * GROUPS)).to(tl.pointer_type(tl.bfloat16))
    steps = load_rows(rows.to(tl.pointer_type(tl.float8e4nv)), 1, used, SHAPE[0], SHAPE[1])
    scales = load_rows(scales, 1, used, GROUPS, SHAPE[1] // PACKED_GROUP)
    grouped = tl.reshape(exact_float(steps), (SHAPE[4], SHAPE[1] // PACKED_GROUP, PACKED_GROUP))
    latent = narrow(tl.reshape(grouped * scales[:, :, None], steps.shape), dtype)
    return latent, load_rows(rest, 1, used, SHAPE[2], SHAPE[3])


@triton.jit
def prefetch_keys(
    source: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    view: tl.tuple,
    SHAPE: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Start moving up to `COUNT` keys and values into L2, which stays right if they then change."""
    key = _within(tl.minimum(start + tl.arange(0, COUNT), end - 1), view)
    k, v = _addresses(source, key, _blocks(source, key, view, SHAPE[5]), SHAPE)
    LINE: tl.constexpr = 1024 // k.dtype.element_ty.primitive_bitwidth
    for channel in tl.static_range(0, SHAPE[0], LINE):
        prefetch(k + channel * source[2])
    for channel in tl.static_range(0, SHAPE[2], LINE):
        prefetch(v + channel * source[3])


@triton.jit
def _products(q: tl.tensor, k: tl.tensor) -> tl.tensor:
    if q.dtype == tl.float32:  # One long sum would lose more than PyTorch's kernels do.
        PARTS: tl.constexpr = q.shape[1] // 16
        q, k = tl.reshape(q, (q.shape[0], PARTS, 16)), tl.reshape(k, (k.shape[0], PARTS, 16))
        scores = tl.sum(dot(tl.permute(q, (1, 0, 2)), tl.permute(k, (1, 2, 0)), None), 0)
    else:
        scores = dot(q, tl.trans(k), None)
    return scores


@triton.jit
def _latent_scores(
    queries: tl.tuple, latent: tl.tensor, rest: tl.tensor, scale: tl.tensor, true: tl.tensor
) -> tl.tensor:
    """`true` holds whenever this is called, but the compiler must not know that."""
    others = _products(queries[1], rest.to(latent.dtype)) * scale
    scores = _products(queries[0], latent) * scale + others
    # Two warp groups hold the output of 64 rows. If Triton sees that the scores feed another
    # product, it has both compute all of them. Behind a branch, each computes half.
    if scores.shape[0] >= 64:  # noqa: SIM102  (One test is made when compiling, and one is not.)
        if not true:
            scores = -scores
    return scores


@triton.jit
def _mask_tile(rows: tl.tensor, mask: tl.tuple, key: tl.tensor, NOTHING: tl.constexpr) -> tl.tensor:
    inside = mask[3][:, None] & (key[None, :] < mask[4])
    return tl.load(rows[:, None] + key[None, :].to(tl.int64) * mask[1], inside, NOTHING)


@triton.jit
def _read_mask(mask: tl.tuple, key: tl.tensor, visible: tl.tensor) -> tl.tuple:
    """A tile of the mask, what each row then sees, and which keys any row sees.

    `mask` is (each row's address, the stride along keys, each row's kind, which rows exist, the
    number of keys, whether it hides all that `visible` does). If all rows share one row of it, the
    address and the kind are scalars.
    """
    NOTHING: tl.constexpr = HIDDEN if mask[0].dtype.element_ty.is_floating() else 0
    if len(mask[0].shape) == 0:
        entries = tl.load(mask[0] + key.to(tl.int64) * mask[1], key < mask[4], NOTHING)
        used = ~hides(entries, mask[2])
        bias, shown = entries[None, :], used[None, :]
    else:
        bias = _mask_tile(mask[0], mask, key, NOTHING)
        shown = ~hides(bias, mask[2][:, None])
        if not mask[5]:
            shown &= visible
        used = tl.max(shown.to(tl.int32), 0) > 0
    return bias, shown, used


@triton.jit
def _masked(scores: tl.tensor, bias: tl.tensor, shown: tl.tensor) -> tl.tensor:
    if bias.dtype.is_floating():
        scores += bias.to(tl.float32)
    return tl.where(shown, scores, HIDDEN)


@triton.jit
def _mask_many_rows(
    scores: tl.tensor, mask: tl.tuple, key: tl.tensor, visible: tl.tensor
) -> tl.tensor:
    """So many predicates would be packed into bits, which is slow. Booleans become +inf or -inf."""
    if mask[5] and mask[0].dtype.element_ty == tl.int1 and len(mask[0].shape) == 1:
        flags = _mask_tile(mask[0].to(tl.pointer_type(tl.uint8)), mask, key, 0).to(tl.int32)
        ceiling = (flags * _SIGN_BIT + _MINUS_INFINITY).to(tl.float32, bitcast=True)
        scores = tl.minimum(scores, ceiling)
    else:
        bias, shown, _ = _read_mask(mask, key, visible)
        scores = _masked(scores, bias, shown)
    return scores


@triton.jit
def attend(
    state: tl.tuple,
    queries: tl.tuple,
    tile: tl.tensor,
    block: tl.tensor,
    source: tl.tuple,
    view: tl.tuple,
    scale: tl.tensor,
    softcap: tl.tensor,
    slopes: tl.tensor,
    mask: tl.tuple,
    SHAPE: tl.constexpr,
    EDGE: tl.constexpr,
    NATURAL: tl.constexpr,
) -> tl.tuple:
    """Take one tile of keys into `state`. Unless it is an `EDGE`, every row sees all of it.

    `mask` is None, or as `_read_mask` takes it. In a tile of few rows, keys that it hides from all
    are not read.
    """
    q, key = queries[0], tile * SHAPE[4] + tl.arange(0, SHAPE[4])
    used = None
    if SHAPE[10]:
        used = (block >= 0) & (block // SHAPE[5] <= source[5])
        visible = used[None, :]
    elif EDGE:
        visible = (key[None, :] >= view[0][:, None]) & (key[None, :] < view[1][:, None])
    if mask is not None and q.shape[0] <= _FEW_ROWS:
        bias, visible, used = _read_mask(mask, key, visible)
    k, v = _addresses(source, _within(key, view) if EDGE else key, block, SHAPE)
    if k.dtype.element_ty == tl.uint8:
        k, v = _unpack(k, used, SHAPE, q.dtype)
    else:
        k = load_rows(k, source[2], used, SHAPE[0], SHAPE[1])
        v = load_rows(v, source[3], used, SHAPE[2], SHAPE[3])

    k = k.to(q.dtype)
    if len(queries) == 2:
        scores, v = _latent_scores(queries, k, v, in_score_units(scale, NATURAL), view[4] > 0), k
    elif softcap is None:
        scores = _products(q, k) * in_score_units(scale, NATURAL)
    else:
        tanh = 1.0 - 2.0 / (tl.exp(_products(q, k) * (2.0 * scale / softcap)) + 1.0)
        scores = tanh * in_score_units(softcap, NATURAL)
    if slopes is not None:
        scores -= slopes[:, None] * tl.abs(view[2][:, None] - key[None, :]).to(tl.float32)
    if mask is not None:
        if q.shape[0] <= _FEW_ROWS:
            scores = _masked(scores, bias, visible)
        else:
            scores = _mask_many_rows(scores, mask, key, visible)
    elif EDGE:
        scores = tl.where(visible, scores, HIDDEN)
    return absorb(state, scores, v.to(q.dtype), NATURAL)
