"""What the ops that store keys and values share. A cache: [batch or blocks, heads, slots, dim]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.runtime.device_functions import narrow, require_in_range
from fusion_kernels.runtime.op import FLOATS, FP8, require, widen

INDEX_DTYPES = (torch.int32, torch.int64)
Places = tuple[Tensor, Tensor, Tensor]
"""For each token that is stored: its flat index, its block or batch row, and its offset there."""


def check_scale(name: str, scale: Tensor | None, heads: int) -> None:
    if scale is not None:
        fits = scale.dtype == torch.float32 and scale.shape in ((), (1,), (heads,))
        require(fits, "{}_scale must be 1 or {} float32 values", name, heads)


def check_cache(name: str, x: Tensor, cache: Tensor, scale: Tensor | None) -> None:
    heads, head_dim = x.shape[-2:]
    fits = cache.dim() == 4 and cache.shape[1] == heads and cache.shape[3] == head_dim
    message = "{}_cache must be [batch or blocks, {}, slots, {}], not {}"
    require(fits, message, name, heads, head_dim, cache.shape)
    require(cache.dtype in (*FLOATS, FP8), "{}_cache cannot be {}", name, cache.dtype)
    check_scale(name, scale, heads)


def check_slots(name: str, x: Tensor, cache: Tensor, slots: Tensor | None, paged: bool) -> None:
    """x is [(batch,) tokens, heads, dim]."""
    if not paged:
        batch = x.shape[0] if x.dim() == 4 else 1
        message = "{}_cache {} is not for a batch of {}"
        require(cache.shape[0] == batch, message, name, cache.shape, batch)
    if slots is not None:
        require(slots.dtype in INDEX_DTYPES, "slots must be int32 or int64: {}", slots.dtype)
        per_row = not paged and slots.dim() == 2 and slots.shape[0] == cache.shape[0]
        message = "slots {} are not for {} {}"
        require(slots.dim() <= 1 or per_row, message, slots.shape, name, x.shape)


def check_range(name: str, indices: Tensor, size: int) -> None:
    """The definition of `check_indices`."""
    if len(outside := indices[(indices < -size) | (indices >= size)]):
        raise IndexError(f"{name} {int(outside[0])} is out of bounds for size {size}")


def places_of(x: Tensor, cache: Tensor, slots: Tensor, paged: bool, check: bool = False) -> Places:
    blocks, _, size, _ = cache.shape
    length = x.shape[:-2].numel() if paged else x.shape[-3]
    if slots.dim() == 0:
        slots = slots + torch.arange(length, device=slots.device)
    slots = slots[..., :length].long()
    if paged:
        return paged_places(slots, cache)
    if check:
        check_range("cache slot", slots, size)
    slots = slots.expand(blocks, -1)
    row, token = ((slots >= -size) & (slots < size)).nonzero(as_tuple=True)
    return row * length + token, row, slots[row, token]


def paged_places(slots: Tensor, cache: Tensor) -> Places:
    blocks, _, size, _ = cache.shape
    (token,) = ((slots >= 0) & (slots < blocks * size)).nonzero(as_tuple=True)
    return token, slots[token] // size, slots[token] % size


def write(x: Tensor, cache: Tensor, scale: Tensor | None, places: Places) -> None:
    """The definition of a cache write."""
    token, block, offset = places
    x = widen(x.flatten(0, -3)[token])
    if scale is not None:
        x = x / scale.reshape(-1, 1)
    if cache.dtype == FP8:
        x = x.clamp(-448, 448)
    cache[block, :, offset] = x.to(cache.dtype)


@triton.jit
def _slot(
    slots: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    slot_count: tl.tensor,
    CONSECUTIVE: tl.constexpr,
) -> tl.tuple:
    """Each token's slot, and whether it has one."""
    if CONSECUTIVE:
        slot = tl.load(slots).to(tl.int64) + step
    else:
        live &= step < slot_count
        slot = tl.load(slots + batch * strides[0] + step * strides[1], live, 0).to(tl.int64)
    return slot, live


@triton.jit
def assert_slots(
    slots: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    slot_count: tl.tensor,
    cache_size: tl.tensor,
    PAGE: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
) -> None:
    """Fail on a slot outside a static cache. In a paged one, such a slot is padding."""
    if slots is not None and PAGE is None:
        slot, live = _slot(slots, strides, batch, step, live, slot_count, CONSECUTIVE)
        require_in_range(slot, cache_size, live)


@triton.jit
def destination(
    slots: tl.tensor,
    strides: tl.tuple,
    token: tl.tensor,
    batch: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    slot_count: tl.tensor,
    cache_blocks: tl.tensor,
    cache_size: tl.tensor,
    PAGE: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
) -> tl.tuple:
    """Each token's block (or batch row) and offset in the cache, and whether it has a place."""
    if PAGE is not None:
        step = token
    slot, live = _slot(slots, strides, batch, step, live, slot_count, CONSECUTIVE)
    if PAGE is not None:
        block, offset = slot // PAGE, slot % PAGE
        live &= (slot >= 0) & (block < cache_blocks)
    else:
        block, offset = batch, tl.where(slot < 0, slot + cache_size, slot)
        live &= (offset >= 0) & (offset < cache_size)
    return block, offset, live


@triton.jit
def as_cached(
    x: tl.tensor, scale: tl.tensor, offsets: tl.tensor, live: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """What an unfused cache write would store: `x` rounded to `dtype`, over its scale."""
    x = narrow(x, dtype).to(tl.float32)
    if scale is not None:
        x = tl.div_rn(x, tl.broadcast_to(tl.load(scale + offsets, live, 1.0), x.shape))
    return x
