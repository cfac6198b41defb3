"""Emitting the views that bring operands into an op's layout, and its results back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.layout import PERMUTE, RESHAPES, permutation
from fusion_patterns.graph.nodes import (
    aten,
    is_call,
    operand,
    same_shape,
    same_size,
    shape,
    static,
    value,
)


def permuted(rewriter: Rewriter, node: Node, order: Sequence[int]) -> Node:
    if is_call(node, PERMUTE):
        node, order = operand(node), [permutation(node)[axis] for axis in order]
    return node if list(order) == sorted(order) else rewriter.emit(PERMUTE, node, list(order))


def reshaped(rewriter: Rewriter, node: Node, sizes: Sequence[Any]) -> Node:
    """`node.reshape(sizes)`. All symbolic sizes but one must be sizes of `node` or its source."""
    known = [node]
    while not same_shape(shape(node), sizes) and is_call(node, *RESHAPES):
        node = operand(node)
        known.append(node)
    if same_shape(shape(node), sizes):
        return node
    arguments: list[Any] = [static(size) for size in sizes]
    symbolic = [axis for axis, size in enumerate(arguments) if size is None]
    for axis in symbolic[:-1]:
        arguments[axis] = size_node(rewriter, sizes[axis], known)
    for axis in symbolic[-1:]:
        arguments[axis] = -1
    return rewriter.emit(aten.reshape.default, node, arguments)


def size_node(rewriter: Rewriter, size: Any, tensors: list[Node]) -> Node:
    for node in rewriter.graph.find_nodes(op="placeholder"):
        if type(node.meta.get("val")) is type(size) and same_size(node.meta["val"], size):
            return node
    for tensor in tensors:
        for axis, candidate in enumerate(shape(tensor)):
            if same_size(candidate, size):
                return rewriter.emit(aten.sym_size.int, tensor, axis)
    for node in rewriter.graph.nodes:
        if isinstance(value(node), torch.SymInt) and same_size(value(node), size) and node.args:
            return node
    raise Refusal(f"no node of the graph gives the size {size}")


def sliced(rewriter: Rewriter, node: Node, indices: range, dim: int = -1) -> Node:
    if indices == range(shape(node)[dim]):
        return node
    step = [indices.step] if indices.step != 1 else []
    dim %= len(shape(node))
    return rewriter.emit(aten.slice.Tensor, node, dim, indices.start, indices.stop, *step)
