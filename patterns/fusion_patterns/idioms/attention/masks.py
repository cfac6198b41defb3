"""Making the op's one mask of what acts on the scores, such as ALiBi and a causal mask."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import RESHAPES
from fusion_patterns.graph.nodes import (
    CAST,
    aten,
    dtype,
    is_call,
    operand,
    same_shape,
    same_size,
    shape,
)
from fusion_patterns.idioms.attention.operands import shared, unpadded
from fusion_patterns.idioms.attention.sdpa import filler

_SURELY_HIDDEN = -1e8
"""A score that is filled in to hide a key, whatever the dtype."""
ABSORBING = -1e30
"""Adding a score to this changes nothing, so adding it to a score is the same as filling it in."""


class Mask(NamedTuple):
    """One step on scores of dtype `precision`: `values` are added, or say where `fill` goes."""

    values: Node
    precision: torch.dtype
    fill: Node | None = None
    fills_true: bool = False

    def check_fill(self) -> None:
        fill = filler(self.fill)
        if fill is None or fill > max(_SURELY_HIDDEN, torch.finfo(self.precision).min):
            raise Refusal("scores are replaced by something that does not hide their keys")


def factor_of(baddbmm: Node, name: str) -> float:
    if not isinstance(factor := baddbmm.kwargs.get(name, 1), int | float):
        raise Refusal(f"the {name} of baddbmm is symbolic")
    return factor


def inner_bias(
    rewriter: Rewriter, baddbmm: Node, leading: tuple[Any, ...], factor: float
) -> list[Mask]:
    """What `baddbmm` adds, if anything, times `factor` and with its batch split into `leading`."""
    bias, beta = unpadded(operand(baddbmm)), factor_of(baddbmm, "beta")
    if beta == 0 or (is_call(bias, aten.full.default) and operand(bias, 1) == 0):
        return []
    if len(shape(bias)) == 3 and not same_size(shape(bias)[0], 1):
        sizes = (*leading, *shape(bias)[1:])
        earlier = (x for x in bias.users if is_call(x, *RESHAPES) and same_shape(shape(x), sizes))
        bias = next(earlier, None) or reshaped(rewriter, bias, sizes)
    if (factor := factor * beta) != 1:
        bias = shared(
            rewriter, aten.mul.Tensor, shared(rewriter, CAST, bias, torch.float32), factor
        )
    return [Mask(bias, dtype(baddbmm))]


def combined(rewriter: Rewriter, masks: list[Mask]) -> Node | None:
    """The op's one mask for these, which are in the program's order. Layers share it."""
    if len(masks) <= 1:
        return _alone(rewriter, masks[0]) if masks else None
    dtypes = [each for mask in masks for each in (mask.precision, dtype(mask.values))]
    precision, total = functools.reduce(torch.promote_types, dtypes), None

    def wide(x: Node) -> Node:
        return x if dtype(x) == precision else shared(rewriter, CAST, x, precision)

    for mask in masks:
        if mask.fill is not None:
            total = total or shared(rewriter, aten.mul.Tensor, wide(mask.values), 0)
            total = _filled(rewriter, mask, total)
        elif total is None:
            total = wide(mask.values)
        else:
            total = shared(rewriter, aten.add.Tensor, total, wide(mask.values))
    return total


def _alone(rewriter: Rewriter, mask: Mask) -> Node:
    if mask.fill is None:
        return mask.values
    where, is_infinite = mask.values, filler(mask.fill) == -math.inf
    if mask.fills_true == is_infinite:
        is_not = is_call(where, aten.bitwise_not.default)
        where = operand(where) if is_not else shared(rewriter, aten.logical_not.default, where)
    if is_infinite:
        return where
    # Additive, so that a row in which everything is filled keeps its equal weights.
    ones = shared(rewriter, CAST, where, torch.bfloat16)
    return shared(rewriter, aten.mul.Tensor, ones, torch.finfo(torch.bfloat16).min)


def _filled(rewriter: Rewriter, mask: Mask, total: Node) -> Node:
    """The mask's own step, on the masks before it instead of the scores."""
    if (fill := filler(mask.fill) or 0) > ABSORBING:
        raise Refusal(f"beside another mask, a fill of {fill:g} is too small to outweigh any score")
    filling, kept = (1, 2) if mask.fills_true else (2, 1)
    for user in mask.values.users:
        is_alike = is_call(user, aten.where.self) and operand(user, kept) is total
        if is_alike and operand(user) is mask.values and filler(operand(user, filling)) == fill:
            return user
    choices = (mask.fill, total) if mask.fills_true else (total, mask.fill)
    return rewriter.emit(aten.where.self, mask.values, *choices)
