"""Walking over tiles of keys and values, wherever they are kept.

`source` is (k, v, their strides, a row of the block table or None, the last block), with k and v
at one head. `view` is (start, end, position) for each query row, then the start and end of all the
rows together. Nothing outside that span is read, so unused slots may hold anything.
`SHAPE` is (head size, its block, value size, its block, keys in a tile, page size or None).
"""

import triton
import triton.language as tl

from fusion_kernels.attention.mask_ranges import hides
from fusion_kernels.attention.softmax import HIDDEN, absorb, in_score_units
from fusion_kernels.device_functions import dot, prefetch


@triton.jit
def _addresses(source: tl.tuple, key: tl.tensor, used: tl.tensor, PAGE: tl.constexpr) -> tl.tuple:
    k, v, k_strides, v_strides = source[0], source[1], source[2], source[3]
    if PAGE is not None:
        key = key.to(tl.uint32)
        entry = source[4] + key // PAGE
        block = tl.load(entry) if used is None else tl.load(entry, used, 0)
        block = tl.minimum(block.to(tl.uint32), source[5].to(tl.uint32)).to(tl.int64)
        k, v, key = k + block * k_strides[0], v + block * v_strides[0], key % PAGE
    return k + key.to(tl.int64) * k_strides[2], v + key.to(tl.int64) * v_strides[2]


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
    source: tl.tuple, start: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr, COUNT: tl.constexpr
) -> None:
    """Start moving up to `COUNT` keys and values into L2, which stays right if they then change."""
    key = tl.minimum(start + tl.arange(0, COUNT), end - 1)
    k, v = _addresses(source, key, None, SHAPE[5])
    LINE: tl.constexpr = 1024 // k.dtype.element_ty.primitive_bitwidth
    for channel in tl.static_range(0, SHAPE[0], LINE):
        prefetch(k + channel * source[2][3])
    for channel in tl.static_range(0, SHAPE[2], LINE):
        prefetch(v + channel * source[3][3])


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

    `mask` is None, or (each row's address, the stride along keys, each row's kind).
    """
    key = tile * SHAPE[4] + tl.arange(0, SHAPE[4])
    used = None
    if EDGE:
        used = (key >= view[3]) & (key < view[4])
        visible = (key[None, :] >= view[0][:, None]) & (key[None, :] < view[1][:, None])
    if mask is not None:
        bias = tl.load(mask[0][:, None] + key[None, :].to(tl.int64) * mask[1], visible, 0)
        visible &= ~hides(bias, mask[2][:, None])
        used = tl.max(visible.to(tl.int32), 0) > 0
    k, v = _addresses(source, key, used, SHAPE[5])
    k = load_rows(k, source[2][3], used, SHAPE[0], SHAPE[1])
    v = load_rows(v, source[3][3], used, SHAPE[2], SHAPE[3])

    scores = _products(q, k.to(q.dtype))
    if softcap is None:
        scores *= in_score_units(scale, NATURAL)
    else:
        tanh = 1.0 - 2.0 / (tl.exp(scores * (2.0 * scale / softcap)) + 1.0)
        scores = tanh * in_score_units(softcap, NATURAL)
    if slopes is not None:
        scores -= slopes[:, None] * tl.abs(view[2][:, None] - key[None, :]).to(tl.float32)
    if mask is not None and NATURAL:
        scores += bias.to(tl.float32)
    if EDGE:
        scores = tl.where(visible, scores, HIDDEN)
    return absorb(state, scores, v.to(q.dtype), NATURAL)
