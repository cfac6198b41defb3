"""Reading a softmax over the last axis, which Inductor has decomposed."""

import operator
from typing import Any

from torch._inductor import inductor_prims
from torch.fx import Node

from fusion_patterns.graph.nodes import DIV, SUB, argument, aten, is_call, is_last_dim, operand

_ONLINE = inductor_prims.prepare_softmax_online


def reduces_rows(node: Any, x: Node, target: Any, index: int) -> bool:
    """Whether `node` is `target` over the last axis of `x`, or result `index` of a fused form."""
    if is_call(node, operator.getitem) and operand(node, 1) == index:
        call = operand(node)
        keeps = is_call(call, aten.max.dim) and index == 0 and argument(call, 2, "keepdim")
        keeps = keeps or is_call(call, _ONLINE)
        return bool(keeps) and operand(call) is x and is_last_dim(x, operand(call, 1))
    if not is_call(node, target) or operand(node) is not x or not argument(node, 2, "keepdim"):
        return False
    axes = argument(node, 1, "dim") or []
    return len(axes) == 1 and is_last_dim(x, axes[0])


def is_shift(node: Node) -> bool:
    """`x - max(x)`, which a softmax does not notice."""
    is_plain = is_call(node, *SUB) and len(node.args) == 2 and not node.kwargs
    return is_plain and reduces_rows(operand(node, 1), operand(node), aten.amax.default, 0)


def softmax_exponent(node: Node) -> Node | None:
    """x, if `node` is `exp(x) / sum(exp(x))`. It may have been shifted."""
    if not is_call(node, *DIV) or not is_call(power := operand(node), aten.exp.default):
        return None
    total, exponent = operand(node, 1), operand(power)
    is_online = is_shift(exponent) and reduces_rows(total, operand(exponent), None, 1)
    return exponent if is_online or reduces_rows(total, power, aten.sum.dim_IntList, -1) else None
