"""Attention's operands as they were before the model repeated, scaled, widened or padded them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.arithmetic import split_scale
from fusion_patterns.graph.layout import COPIES, PERMUTE, RESHAPES, permutation
from fusion_patterns.graph.nodes import (
    aten,
    dtype,
    is_call,
    is_widening,
    operand,
    same_shape,
    same_size,
    shape,
    starts_at,
)

EXPAND = aten.expand.default


@dataclass
class Found:
    """One attention. q, k and v are [batch, heads, tokens, channels]."""

    q: Node
    k: Node
    v: Node
    result: Node
    """It has the elements of [batch, heads, queries, channels], in that order."""
    scale: float | None
    mask: Node | None = None
    causal: bool = False
    softcap: float | None = None
    sinks: Node | None = None
    is_library_call: bool = False


def original(
    rewriter: Rewriter, node: Node, precision: torch.dtype, scaled: bool
) -> tuple[Node, float]:
    """`node` is the first result with each head repeated, times the second.

    Casts are undone down to `precision`, and factors only if `scaled`.
    """
    order, factor = [0, 1, 2, 3], 1.0
    while True:
        if is_call(node, PERMUTE):
            node, order = operand(node), [permutation(node)[axis] for axis in order]
        elif _is_copy(node) or (is_widening(node) and dtype(operand(node)) == precision):
            node = operand(node)
        elif scaled and (found := _unscaled(node, precision)):
            node, factor = found[0], factor * found[1]
        elif (source := _unrepeated(rewriter, node, order[1])) is not None:
            node = source
        else:
            return permuted(rewriter, node, order), factor


def _is_copy(node: Node) -> bool:
    return is_call(node, *COPIES, EXPAND, *RESHAPES) and same_shape(
        shape(node), shape(operand(node))
    )


def _unscaled(node: Node, precision: torch.dtype) -> tuple[Node, float] | None:
    source, factor = split_scale(node)
    fits = source is not node and dtype(source) in (precision, dtype(node))
    return (source, factor) if fits else None


def _unrepeated(rewriter: Rewriter, node: Node, axis: int) -> Node | None:
    """The tensor whose entries along `axis` are each repeated in a row to give `node`."""
    expanded, sizes = node, shape(node)
    while is_call(expanded, *RESHAPES, *COPIES):
        expanded = operand(expanded)
    if not is_call(expanded, EXPAND):
        return None
    source, wide = operand(expanded), shape(expanded)
    before, after = sizes[:axis], sizes[axis + 1 :]
    heads = wide[axis : axis + 1] if len(wide) == 5 else ()
    repeats = wide[axis + len(heads) : axis + len(heads) + 1]
    if not same_shape(wide, (*before, *heads, *repeats, *after)):
        return None
    if not same_shape(shape(source), (*before, *heads, 1, *after)) or source is node:
        return None
    return reshaped(rewriter, source, (*before, *(heads or [1]), *after))


def unpadded(mask: Node) -> Node:
    """A mask before it was broadcast, or padded so that its rows are aligned."""
    while True:
        source: Any = operand(mask) if mask.args else None
        if is_call(mask, EXPAND) and same_shape(shape(source)[-1:], shape(mask)[-1:]):
            mask = source
        elif is_call(mask, aten.slice.Tensor) and is_call(source, aten.constant_pad_nd.default):
            inner, padding = operand(source), list(operand(source, 1))
            if not (starts_at(mask, 0) and padding[0] == 0 and len(padding) == 2):
                return mask
            if not same_shape(shape(inner), shape(mask)):
                return mask
            mask = inner
        else:
            return mask


def as_4d_mask(rewriter: Rewriter, mask: Node, keys: Any) -> Node:
    while len(shape(mask)) < 4:
        mask = shared(rewriter, aten.unsqueeze.default, mask, 0)
    if not same_size(shape(mask)[3], keys):
        raise Refusal("the mask has no entry for each key")
    return mask


def shared(rewriter: Rewriter, target: Any, x: Node, *args: Any) -> Node:
    """`target(x, *args)`, emitted only if an earlier layer has not done so."""
    for user in x.users:
        if is_call(user, target) and user.args == (x, *args) and not user.kwargs:
            return user
    return rewriter.emit(target, x, *args)
