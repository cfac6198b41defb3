"""Reading a batched matrix product, in each form that Inductor may have given it."""

from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.graph.nodes import (
    argument,
    aten,
    is_call,
    operand,
    same_shape,
    shape,
    starts_at,
)

MM = (aten.mm.default, ir.matmul)


def is_plain_product(node: Node) -> bool:
    """An `mm` with nothing added, also if Inductor has padded it."""
    return is_call(node, *MM) and len(node.args) == 2


def as_batched_product(node: Node) -> tuple[Node, Node] | None:
    """The operands of a `bmm`, which Inductor may have padded, or turned into a sum."""
    whole = node
    while is_call(whole, aten.slice.Tensor) and starts_at(whole, 0):
        whole = operand(whole)
    if is_call(whole, aten.bmm.default):
        a, b = (before_padding(operand(whole, i)) for i in (0, 1))
        (batch, rows, inner), columns = shape(a), shape(b)[2]
        fits = same_shape(shape(b), (batch, inner, columns))
        return (a, b) if fits and same_shape(shape(node), (batch, rows, columns)) else None
    if not is_call(node, aten.sum.dim_IntList) or node.args[1:] != ([2],):
        return None
    if not is_call(product := operand(node), aten.mul.Tensor) or len(shape(product)) != 4:
        return None
    a, b = operand(product), operand(product, 1)
    if not (is_call(a, aten.unsqueeze.default) and is_call(b, aten.unsqueeze.default)):
        return None
    batch, rows, inner, columns = shape(product)
    fits = same_shape(shape(a), (batch, rows, inner, 1))
    fits = fits and same_shape(shape(b), (batch, 1, inner, columns))
    fits = fits and same_shape(shape(operand(a)), (batch, rows, inner))
    fits = fits and same_shape(shape(operand(b)), (batch, inner, columns))
    return (operand(a), operand(b)) if fits else None


def as_batch_of_one(node: Node) -> tuple[Node, Node] | None:
    """The operands of a `bmm` of one pair of matrices, which on a GPU Inductor makes an `mm`."""
    if not is_plain_product(node):
        return None
    a, b = operand(node), operand(node, 1)
    if all(
        is_call(x, aten.squeeze.dim) and same_shape(shape(operand(x)), (1, *shape(x)))
        for x in (a, b)
    ):
        return operand(a), operand(b)
    return None


def before_padding(node: Node) -> Node:
    if is_call(node, aten.constant_pad_nd.default) and not argument(node, 2, "value"):
        sizes = operand(node, 1)
        if all(isinstance(n, int) and n >= 0 for n in sizes) and not any(sizes[::2]):
            return before_padding(operand(node))
    return node
