"""(x - mean) * rsqrt(variance + eps) * (weight + offset) + bias, read where a rule asks for it."""

import operator
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.engine.matching import NAMES, op_term
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.graph.arithmetic import split_offset
from fusion_patterns.graph.nodes import (
    ADD,
    CAST,
    DIV,
    MUL,
    SUB,
    argument,
    aten,
    is_call,
    is_last_dim,
    is_tensor,
    operand,
    sole_user,
    unwidened,
)
from fusion_patterns.idioms.rms_norm import affine_after, gain_of, mean_square_of

_ROOTS = (aten.rsqrt.default, aten.sqrt.default)


def uncentred(node: Any) -> Node | None:
    """x, if `node` is x less its mean over the last dimension."""
    node = unwidened(node)
    if not is_call(node, *SUB) or node.kwargs or len(node.args) != 2:
        return None
    x, mean = map(unwidened, node.args)
    if is_call(mean, aten.mean.dim):
        is_mean = _keeps_last_dim(mean, argument(mean, 2, "keepdim")) and not mean.kwargs
        return x if is_mean and unwidened(operand(mean)) is x else None
    return x if _moment_of(mean, 1) is x else None


def _keeps_last_dim(reduction: Node, keepdim: Any) -> bool:
    dims = argument(reduction, 1, "dim") or []
    return bool(keepdim) and len(dims) == 1 and is_last_dim(operand(reduction), dims[0])


def _moment_of(node: Any, index: int) -> Node | None:
    """x, if `node` is result `index` of `var_mean` over x's rows, without Bessel's correction."""
    if not is_call(node, operator.getitem) or operand(node, 1) != index:
        return None
    moments = operand(node)
    if not is_call(moments, aten.var_mean.correction):
        return None
    is_biased = index == 1 or moments.kwargs.get("correction") == 0
    fits = is_biased and _keeps_last_dim(moments, moments.kwargs.get("keepdim"))
    return unwidened(operand(moments)) if fits else None


def _roots_above(node: Any, depth: int = 7) -> Iterator[Node]:
    if is_call(node, *_ROOTS):
        yield node
    elif depth and is_call(node, *ADD, *MUL, *DIV, CAST):
        for each in node.all_input_nodes:
            yield from _roots_above(each, depth - 1)


def _read(rewriter: Rewriter, normed: Node) -> Iterator[dict[str, Any]]:
    if normed.target is ir.rms_norm:  # The idiom takes a centred x for any other.
        x = uncentred(operand(normed))
        numbers = {name: normed.kwargs[name] for name in ("eps", "weight_offset")}
        yield {**normed.kwargs, "x": x or operand(normed), NAMES: numbers | {"centre": bool(x)}}
    for root in _roots_above(normed):
        variance, eps = split_offset(operand(root))
        x = _moment_of(variance, 0) or uncentred(mean_square_of(variance))
        user = sole_user(root)
        factors = [unwidened(each) for each in user.args if is_tensor(each)] if user else []
        centred = next((each for each in factors if x and uncentred(each) is x), None)
        if centred and (found := affine_after(root, centred)) and found[0] is normed:
            weight, offset = gain_of(found[1], centred, stored_as=normed)
            numbers = {"eps": eps, "weight_offset": offset, "centre": True}
            yield {"x": x, "weight": weight, "bias": found[2], NAMES: numbers}


@op_term((), _read)
def any_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """LayerNorm or RMSNorm. The match gets `centre`, `eps` and `weight_offset`."""
    return F.layer_norm(x, x.shape[-1:], weight, bias)
