"""Making one mask of several that act on the same scores, such as ALiBi's and a causal one."""

import functools
from typing import Any

import torch
from torch.fx import Node

from fusion_patterns.attention.operands import shared, unpadded
from fusion_patterns.layout import RESHAPES
from fusion_patterns.nodes import CAST, aten, dtype, is_call, operand, same_shape, same_size, shape
from fusion_patterns.rewriter import Refusal, Rewriter
from fusion_patterns.views import reshaped


def factor_of(baddbmm: Node, name: str) -> float:
    if not isinstance(factor := baddbmm.kwargs.get(name, 1), int | float):
        raise Refusal(f"the {name} of baddbmm is symbolic")
    return factor


def inner_bias(
    rewriter: Rewriter, baddbmm: Node, leading: tuple[Any, ...], factor: float
) -> list[Node]:
    """What `baddbmm` adds, if anything, times `factor` and with its batch split into `leading`."""
    bias, beta = unpadded(operand(baddbmm)), factor_of(baddbmm, "beta")
    if beta == 0 or (is_call(bias, aten.full.default) and operand(bias, 1) == 0):
        return []
    if len(shape(bias)) == 3 and not same_size(shape(bias)[0], 1):
        sizes = (*leading, *shape(bias)[1:])
        earlier = (x for x in bias.users if is_call(x, *RESHAPES) and same_shape(shape(x), sizes))
        bias = next(earlier, None) or reshaped(rewriter, bias, sizes)
    if (factor := factor * beta) == 1:
        return [bias]
    return [shared(rewriter, aten.mul.Tensor, shared(rewriter, CAST, bias, torch.float32), factor)]


def summed(rewriter: Rewriter, masks: list[Node], precision: torch.dtype) -> Node | None:
    """The sum is at least as precise as `precision`. Layers share it."""
    if len(masks) <= 1:
        return masks[0] if masks else None
    precision = functools.reduce(torch.promote_types, map(dtype, masks), precision)

    def additive(mask: Node) -> Node:
        wide = mask if dtype(mask) == precision else shared(rewriter, CAST, mask, precision)
        return shared(rewriter, aten.log.default, wide) if dtype(mask) == torch.bool else wide

    return functools.reduce(
        lambda a, b: shared(rewriter, aten.add.Tensor, a, b), map(additive, masks)
    )
