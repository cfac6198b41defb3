"""Fixing the sizes that our kernels are compiled for, when `dynamic=True` left them symbolic.

A model's parameters fix these anyway. A plain function that gets its weights as arguments has a
symbolic head size too, and each is pinned here behind a guard. Token counts are never touched.
"""

import operator

from torch.fx import Graph, Node

from fusion_patterns.engine.target import may_guard
from fusion_patterns.graph.layout import RESHAPES, is_view
from fusion_patterns.graph.nodes import (
    ADD,
    CAST,
    MUL,
    SPLITS,
    SUB,
    argument,
    aten,
    is_call,
    is_last_dim,
    is_square,
    is_tensor,
    operand,
    shape,
    unwidened,
    width,
)

_ALONG_ROWS = (
    *ADD,
    *SUB,
    *MUL,
    *SPLITS,
    CAST,
    aten.neg.default,
    aten.slice.Tensor,
    operator.getitem,
)
_QUANTISED_PRODUCTS = (aten._scaled_mm.default, aten._scaled_mm_v2.default, aten._int_mm.default)


def pin_widths(graph: Graph) -> None:
    for node in graph.nodes:
        if is_call(node, aten.mean.dim, aten.sum.dim_IntList):
            squares, dims = unwidened(operand(node)), argument(node, 1, "dim") or []
            is_variance = len(dims) == 1 and is_last_dim(squares, dims[0]) and is_square(squares)
            if is_variance and argument(node, 2, "keepdim") and _is_rooted(node):
                _pin(squares, depth=0)
        elif is_call(node, *_QUANTISED_PRODUCTS):
            for size in filter(may_guard, (shape(operand(node))[1], *shape(operand(node, 1)))):
                int(size)
        elif is_call(node, aten.cat.default) and is_last_dim(node, argument(node, 1, "dim", 0)):
            is_stack = width(node) == 2
            pieces = [
                operand(p) if is_stack and is_call(p, *RESHAPES) else p for p in operand(node)
            ]
            is_join = len(pieces) in (2, 3) and len(shape(node)) >= 3
            if is_join and any(map(_has_the_minus_of_a_rotation, pieces[:2])):
                for piece in pieces:
                    _pin(piece, depth=8)
        elif is_call(node, aten.view_as_real.default) and is_call(operand(node), *MUL):
            _pin(operand(node), depth=1)
            for factor in operand(node).all_input_nodes:
                if is_call(factor, aten.view_as_complex.default, aten.complex.default):
                    _pin_pairs(operand(factor))


def _is_rooted(node: Node, depth: int = 3) -> bool:
    """Whether a square root follows closely."""
    roots = (aten.rsqrt.default, aten.sqrt.default, aten.pow.Tensor_Scalar)
    return depth > 0 and any(is_call(u, *roots) or _is_rooted(u, depth - 1) for u in node.users)


def _has_the_minus_of_a_rotation(piece: Node) -> bool:
    if is_call(piece, aten.neg.default):
        return is_view(operand(piece))
    piece = operand(piece) if is_call(piece, CAST) else piece
    return is_call(piece, *SUB) and all(is_call(term, *MUL) for term in piece.args)


def _pin_pairs(pairs: Node) -> None:
    """Pin the width of the heads that `pairs` is made from."""
    while is_call(pairs, CAST, aten.clone.default):
        pairs = operand(pairs)
    _pin(operand(pairs) if is_call(pairs, *RESHAPES) else pairs, depth=4)


def _pin(node: Node, depth: int) -> None:
    """Pin the last dimension of `node`, and of the tensors whose rows it is made from."""
    if is_tensor(node) and shape(node) and may_guard(shape(node)[-1]):
        int(shape(node)[-1])
    keeps_rows = is_call(node, aten.unsqueeze.default) and not is_last_dim(node, operand(node, 1))
    if depth and (keeps_rows or is_call(node, *_ALONG_ROWS)):
        for source in node.all_input_nodes:
            _pin(source, depth - 1)
