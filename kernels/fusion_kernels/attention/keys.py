"""Walking over tiles of keys and values, wherever they are kept.

- `source` is (k, v, their channel strides, a row of the block table or None, the last block), with
  k and v at one head.
- `view` is (start, end, position) for each query row, then the start and end of all the rows
  together. Nothing outside that span is read, so unused slots may hold anything.
- `SHAPE` is (head size, its block, value size, its block, keys in a tile, page size or None, the
  strides of k's blocks and slots, those of v's). As constants, equal strides are multiplied once.
"""

import triton
import triton.language as tl

from fusion_kernels.attention.mask_ranges import hides
from fusion_kernels.attention.softmax import HIDDEN, absorb, in_score_units
from fusion_kernels.device_functions import dot, prefetch

_FEW_ROWS = tl.constexpr(32)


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
    return _blocks(source, tile * SHAPE[4] + tl.arange(0, SHAPE[4]), view, SHAPE[5])


@triton.jit
def _addresses(source: tl.tuple, key: tl.tensor, block: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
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
def attend(
    state: tl.tuple,
    q: tl.tensor,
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

    `mask` is None, or (each row's address, the stride along keys, each row's kind, which rows
    exist, the number of keys). In a tile of few rows, keys that it hides from all are not read.
    """
    key = tile * SHAPE[4] + tl.arange(0, SHAPE[4])
    used = None
    if EDGE:
        visible = (key[None, :] >= view[0][:, None]) & (key[None, :] < view[1][:, None])
    if mask is not None:
        inside = mask[3][:, None] & (key[None, :] < mask[4])
        bias = tl.load(mask[0][:, None] + key[None, :].to(tl.int64) * mask[1], inside, 0)
        visible &= ~hides(bias, mask[2][:, None])
        if q.shape[0] <= _FEW_ROWS:
            used = tl.max(visible.to(tl.int32), 0) > 0
    k, v = _addresses(source, _within(key, view) if EDGE else key, block, SHAPE)
    k = load_rows(k, source[2], used, SHAPE[0], SHAPE[1])
    v = load_rows(v, source[3], used, SHAPE[2], SHAPE[3])

    scores = _products(q, k.to(q.dtype))
    if softcap is None:
        scores *= in_score_units(scale, NATURAL)
    else:
        tanh = 1.0 - 2.0 / (tl.exp(scores * (2.0 * scale / softcap)) + 1.0)
        scores = tanh * in_score_units(softcap, NATURAL)
    if slopes is not None:
        scores -= slopes[:, None] * tl.abs(view[2][:, None] - key[None, :]).to(tl.float32)
    if mask is not None:  # noqa: SIM102  (Triton would look at `bias` even where there is none.)
        if bias.dtype.is_floating():
            scores += bias.to(tl.float32)
    if EDGE:
        scores = tl.where(visible, scores, HIDDEN)
    return absorb(state, scores, v.to(q.dtype), NATURAL)
