"""Noticing experts that end in no weighted sum that we read, so that the report can say so."""

from typing import Any

import torch
from torch.fx import Node

from fusion_kernels.moe.experts import MoeExperts
from fusion_kernels.moe.route import MoeRoute
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.bmm import as_batched_product
from fusion_patterns.graph.layout import is_rearrangement
from fusion_patterns.graph.nodes import (
    CAST,
    argument,
    aten,
    is_call,
    is_tensor,
    operand,
    outputs_of,
    shape,
    users,
)
from fusion_patterns.idioms.moe.choices import GROUPED, as_lookup, as_weighted_sum, is_grouped

_SUM, _PRODUCTS = aten.sum.dim_IntList, (aten.bmm.default, aten.mm.default)
_REACH = 16


def anchors() -> list[Any]:
    """transformers defines its grouped product only once it has been imported."""
    names = (name.split("::") for name in GROUPED)
    grouped = [getattr(getattr(torch.ops, space), name, None) for space, name in names]
    return [_SUM, *_PRODUCTS, MoeRoute.overload, *(op.default for op in grouped if op is not None)]


def why_left(rewriter: Rewriter, node: Node) -> str | None:
    """One reason for each mixture: at its last product, or at its routing if it has no product."""
    if is_call(node, MoeRoute.overload):
        ends = _ends(rewriter, ids) if (ids := outputs_of(node).get(1)) else []
        if not any(is_call(end, MoeExperts.overload) or _is_by_expert(end) for end in ends):
            return (
                "this graph computes the chosen experts neither by grouped products nor by batched "
                "ones on looked-up weights (in transformers: grouped_mm or batched_mm)"
            )
    elif _is_by_expert(node):
        ends = _ends(rewriter, node)
        if not any(_is_by_expert(end) or _has_its_own_reason(end) for end in ends):
            return "the experts' product does not go straight into a weighted sum for each token"
    return None


def _has_its_own_reason(node: Node) -> bool:
    try:
        return as_weighted_sum(node) is not None
    except Refusal:
        return True


def _is_by_expert(node: Node) -> bool:
    """Whether `node` is a grouped product, or a product with matrices that were looked up."""
    factors = node.args if is_call(node, *_PRODUCTS) else as_batched_product(node) or ()
    return is_grouped(node) or any(map(_is_looked_up, factors))


def _is_looked_up(node: Any) -> bool:
    while is_rearrangement(node) or is_call(node, CAST, aten.constant_pad_nd.default):
        node = operand(node)
    found = as_lookup(node)
    return found is not None and is_tensor(found[0]) and len(shape(found[0])) == 3


def _ends(rewriter: Rewriter, start: Node) -> list[Node]:
    """The first products, sums and norms that follow `start` within a few steps."""
    ends, seen, front = list[Node](), {start}, [start]
    for _ in range(_REACH):
        reached = {user: None for node in front for user in users(node) if user not in seen}
        seen.update(reached)
        live = list(filter(rewriter.is_live, reached))
        ends += filter(_is_end, live)
        front = [node for node in live if not _is_end(node)]
    return ends


def _is_end(node: Node) -> bool:
    if is_call(node, aten.index_put.default):
        return bool(argument(node, 3, "accumulate"))
    others = aten.addmm.default, aten.scatter_add.default, ir.rms_norm, MoeExperts.overload
    return is_call(node, _SUM, *_PRODUCTS, *others) or is_grouped(node)
