"""Fixing the sizes that our kernels are compiled for, when `dynamic=True` left them symbolic.

A model's parameters fix these anyway. A plain function that gets its weights as arguments has a
symbolic head size too, and each is pinned here behind a guard. Token counts are never touched.
"""

import operator

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fusion_patterns.layout import RESHAPES
from fusion_patterns.nodes import (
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


def pin_widths(graph: Graph) -> None:
    for node in graph.nodes:
        if is_call(node, aten.mean.dim, aten.sum.dim_IntList):
            squares, dims = unwidened(operand(node)), argument(node, 1, "dim") or []
            if len(dims) == 1 and is_last_dim(squares, dims[0]) and is_square(squares):
                _pin(squares, depth=0)
        elif is_call(node, aten.cat.default) and is_last_dim(node, argument(node, 1, "dim", 0)):
            is_stack = width(node) == 2
            pieces = [
                operand(p) if is_stack and is_call(p, *RESHAPES) else p for p in operand(node)
            ]
            if len(pieces) in (2, 3) and is_call(pieces[0], aten.neg.default, *SUB):  # As in RoPE.
                for piece in pieces:
                    _pin(piece, depth=7)


def _pin(node: Node, depth: int) -> None:
    """Pin the last dimension of `node`, and of the tensors whose rows it is made from."""
    if is_tensor(node) and shape(node) and not has_free_unbacked_symbols(shape(node)[-1]):
        int(shape(node)[-1])
    keeps_rows = is_call(node, aten.unsqueeze.default) and not is_last_dim(node, operand(node, 1))
    if depth and (keeps_rows or is_call(node, *_ALONG_ROWS)):
        for source in node.all_input_nodes:
            _pin(source, depth - 1)
