"""Reading what multiplies a weight as a grid of scales, one for each block of the weight."""

import math
from typing import Any

import torch
from torch.fx import Node

from fusion_kernels.quant.weight_format import scale_block
from fusion_kernels.runtime.op import FLOATS
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import RESHAPES, axes_of, long_axes, unreshaped
from fusion_patterns.graph.nodes import (
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    operand,
    shape,
)

Pair = tuple[int, int]


def as_grid(
    rewriter: Rewriter, scales: Any, blocked: Any, sizes: Any, working: torch.dtype
) -> Node:
    """`scales` multiplies a matrix of `sizes`, which has been reshaped to `blocked`."""
    if not is_tensor(scales) or dtype(scales) not in FLOATS:
        raise Refusal("the weight's scale is not a tensor of floats")
    given = (1,) * (len(blocked) - len(shape(scales))) + shape(scales)
    if tuple(blocked) == tuple(sizes) and 1 in given:
        return reshaped(rewriter, axes_of(unrounded(scales, working))[0], given)
    block = _block_of(tuple(blocked), given, sizes)
    if tuple(blocked) == tuple(sizes):
        scales, block = _before_repeats(scales)
    if block is not None:
        grid = sizes[0] // block[0], sizes[1] // block[1]
        # The op has only the grid's shape to go by.
        read = scale_block(sizes, grid) or ()
        if read and all(a == b or n == 1 for a, b, n in zip(read, block, grid, strict=True)):
            return reshaped(rewriter, scales, grid)
    raise Refusal("the weight's scales are not per tensor, channel, group of 64 or 128, or block")


def unrounded(scales: Node, working: torch.dtype) -> Node:
    """Before a cast to the model's dtype, which would be a kernel of its own at every step."""
    source = axes_of(scales)[0]
    is_rounding = is_float_cast(source) and dtype(source) in (working, torch.float32)
    return unrounded(operand(source), working) if is_rounding else scales


def _block_of(blocked: tuple[int, ...], given: tuple[int, ...], sizes: Any) -> Pair | None:
    """The rows and columns of a scale, where the weight has an axis for each of them."""
    if given == (*blocked[:-1], 1) and sizes[1] % blocked[-1] == 0:
        return 1, blocked[-1]
    is_tiled = len(blocked) == 4 and math.prod(blocked[:2]) == sizes[0]
    return (
        (blocked[1], blocked[3]) if is_tiled and given == (blocked[0], 1, blocked[2], 1) else None
    )


def _before_repeats(scales: Node) -> tuple[Node, Pair]:
    """Undo `repeat_interleave` along either axis: the grid, and how often it was repeated."""
    copy = operand(scales) if is_call(scales, *RESHAPES) else None
    if not is_call(copy, aten.clone.default) or not is_call(
        wide := operand(copy), aten.expand.default
    ):
        return scales, (1, 1)
    narrow = operand(wide)
    grid, added = unreshaped(narrow), set(long_axes(wide)) - set(long_axes(narrow))
    if is_call(narrow, *RESHAPES) and len(shape(operand(narrow))) == 2:
        grid = operand(narrow)
    if len(added) != 1 or len(shape(narrow)) != 3 or len(shape(grid)) != 2:
        return scales, (1, 1)
    (axis,) = added
    step = (shape(wide)[axis], 1) if axis == 1 else (1, shape(wide)[axis])
    is_repeat = axis > 0 and shape(narrow) == (*shape(grid)[:axis], 1, *shape(grid)[axis:])
    if not is_repeat or shape(scales) != (shape(grid)[0] * step[0], shape(grid)[1] * step[1]):
        return scales, (1, 1)
    grid, inner = _before_repeats(grid)
    return grid, (inner[0] * step[0], inner[1] * step[1])
