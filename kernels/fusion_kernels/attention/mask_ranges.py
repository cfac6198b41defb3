"""`fusion.mask_ranges`: where each row of an attention mask lets keys through.

All layers share one scan of the mask. With its result, attention reads only the keys in use, and
reads the mask itself only for rows that have gaps or a bias.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusion_kernels.cards.problem import DECODE_ROWS
from fusion_kernels.runtime.device_functions import publish, wait_for_inputs
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import FLOATS, Empty, Op, register, require

# The kinds of row.
SOLID = tl.constexpr(0)
"""Sees every key of its range, with no bias."""
IRREGULAR = tl.constexpr(1)
LOWEST = tl.constexpr(2)
"""Holds nothing above the lowest finite value, which then hides nothing, as in a plain softmax."""


@triton.jit
def hides(x: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """Whether these entries of a mask hide their keys, in a row of this kind."""
    if x.dtype.is_floating():
        lowest = -65504.0 if x.dtype == tl.float16 else -3.4028234663852886e38
        if x.dtype == tl.bfloat16:
            lowest = -3.3895313892515355e38
        hidden = x.to(tl.float32) <= tl.where(kind == LOWEST, float("-inf"), lowest)
    else:
        hidden = x == 0
    return hidden


def hidden(mask: Tensor) -> Tensor:
    """`hides`, for a whole mask."""
    if mask.dtype == torch.bool:
        return ~mask
    low = mask <= torch.finfo(mask.dtype).min
    return torch.where(low.all(-1, keepdim=True), mask.isneginf(), low)


def unit_of(*sizes: int) -> int:
    """What a kernel may know these to be multiples of. Given 16, it reads 16 bytes at a time."""
    return 1 if any(size % 16 for size in sizes) else 16


@triton.jit(
    do_not_specialize=[
        "batch_stride", "head_stride", "row_stride", "rows", "heads", "length", "keys",
    ]
)  # fmt: skip
def mask_ranges_kernel(
    mask: tl.tensor,
    ranges: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    key_stride: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    keys: tl.tensor,
    UNIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The leading strides and the keys are counted in `UNIT`."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = row < rows
    offset = row // length // heads * batch_stride + row // length % heads * head_stride
    mask += (offset + row % length * row_stride) * UNIT
    keys *= UNIT
    wait_for_inputs(PDL)

    zeros = tl.zeros((BLOCK_ROWS,), tl.int32)
    start, end, plain, finite = zeros + keys, zeros, zeros, zeros
    for first in range(0, keys, BLOCK_KEYS):
        key = first + tl.arange(0, BLOCK_KEYS)[None, :]
        inside = live[:, None] & (key < keys)
        x = tl.load(mask[:, None] + key.to(tl.int64) * key_stride, inside, 0)
        seen = inside & ~hides(x, IRREGULAR)
        start = tl.minimum(start, tl.min(tl.where(seen, key, keys), 1))
        end = tl.maximum(end, tl.max(tl.where(seen, key + 1, 0), 1))
        if x.dtype.is_floating():
            finite += tl.sum((inside & ~hides(x, LOWEST)).to(tl.int32), 1)
            seen &= x.to(tl.float32) == 0.0
        plain += tl.sum(seen.to(tl.int32), 1)

    start = tl.minimum(start, end)
    kind = tl.where(plain == end - start, SOLID, IRREGULAR)
    lowest = (end == 0) & (finite > 0)
    tl.store(ranges + 3 * row, start, live)
    tl.store(ranges + 3 * row + 1, tl.where(lowest, keys, end), live)
    tl.store(ranges + 3 * row + 2, tl.where(lowest, LOWEST, kind), live)
    publish(PDL)


def check_mask(mask: Tensor) -> None:
    require(mask.dim() == 4, "mask must be [batch, heads, queries, keys], not {}", mask.shape)
    message = "mask must be bool, bfloat16, float16 or float32, not {}"
    require(mask.dtype in (torch.bool, *FLOATS), message, mask.dtype)


@register
@dataclass
class MaskRanges(Op):
    """Returns the start, end and kind of each row. `docs/ops.md` describes them."""

    schema = "mask_ranges(Tensor mask) -> Tensor"

    mask: Tensor

    def check(self) -> None:
        check_mask(self.mask)

    def outputs(self, empty: Empty) -> Tensor:
        return empty((*self.mask.shape[:3], 3), torch.int32)

    def reference(self) -> Tensor:
        mask, seen = self.mask, ~hidden(self.mask)
        keys = mask.shape[-1]
        end = keys - (seen.flip(-1).cumsum(-1) == 0).sum(-1)
        start = torch.minimum((seen.cumsum(-1) == 0).sum(-1), end)
        plain = seen if mask.dtype == torch.bool else mask == 0
        kind = torch.where(plain.sum(-1) == end - start, SOLID.value, IRREGULAR.value)
        ranges = torch.stack((start, end, kind), -1)
        if mask.dtype != torch.bool:
            lowest = (mask <= torch.finfo(mask.dtype).min).all(-1) & seen.any(-1)
            ranges[lowest] = ranges.new_tensor([0, keys, LOWEST.value])
        return ranges.int()

    def launch(self, plan: Plan) -> Tensor:
        ranges = self.outputs(plan.empty)
        rows, keys = self.mask.shape[:3].numel(), self.mask.shape[3]
        block_rows = 4 if rows > 256 else 1
        *strides, key_stride = self.mask.stride()
        block_keys = min(max(next_power_of_2(keys), 1024), 4096 // block_rows)
        unit, warps = unit_of(*strides, keys), 4
        if self.mask.shape[2] <= DECODE_ROWS:  # One kernel for every length of a growing context.
            block_keys, unit, warps = 4096 // block_rows, 1, 16
        plan.kernel(
            mask_ranges_kernel,
            cdiv(rows, block_rows),
            mask=self.mask,
            ranges=ranges,
            batch_stride=strides[0] // unit,
            head_stride=strides[1] // unit,
            row_stride=strides[2] // unit,
            key_stride=key_stride,
            rows=rows,
            heads=self.mask.shape[1],
            length=self.mask.shape[2],
            keys=keys // unit,
            UNIT=unit,
            BLOCK_ROWS=block_rows,
            BLOCK_KEYS=block_keys,
            num_warps=warps,
        )
        return ranges
