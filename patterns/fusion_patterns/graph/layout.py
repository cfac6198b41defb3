"""Seeing through ops that move a tensor's elements without changing them."""

import operator
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion_patterns.graph.nodes import (
    aten,
    is_call,
    is_tensor,
    operand,
    same_shape,
    same_size,
    shape,
    users,
    value,
)

RESHAPES = (
    aten.reshape.default,
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
COPIES = (aten.clone.default, aten.alias.default)
PERMUTE = aten.permute.default
_UPDATES = (
    aten.copy.default,
    aten.diagonal_scatter.default,
    aten.index_put.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
)


def is_rearrangement(node: Any) -> bool:
    return is_call(node, *RESHAPES, *COPIES, PERMUTE)


def is_view(node: Any) -> bool:
    """Whether `node` (or each of its results) looks at its first argument's memory."""
    if is_call(node, operator.getitem):
        return is_view(operand(node))
    return is_call(node, *RESHAPES) or (
        isinstance(node, Node) and getattr(node.target, "is_view", False)
    )


def storage_owner(node: Node) -> Node:
    """The node whose memory a view looks at."""
    while is_view(node):
        node = operand(node)
    return node


def uncopied(node: Node) -> Node:
    """The strided view that was copied so that it could be reshaped into `node`; or `node`."""
    copy = node
    while is_call(copy, *RESHAPES):
        copy = operand(copy)
    is_packed = is_call(copy, aten.clone.default) and is_view(operand(copy)) and shape(copy)
    return operand(copy) if is_packed and same_size(value(operand(copy)).stride(-1), 1) else node


def storage_of(tensor: Tensor) -> int:
    """What tells one fake tensor's memory from another's."""
    return tensor.untyped_storage()._cdata


def stride_owners(node: Node) -> Iterator[Node]:
    """The nodes whose strides `node` may have: a view's base, and what an update copies."""
    yield (node := storage_owner(node))
    if is_call(node, *_UPDATES):
        yield from stride_owners(operand(node))
    elif is_call(node, operator.getitem) and isinstance(operand(node).target, HigherOrderOperator):
        for each in operand(node).all_input_nodes:
            yield from stride_owners(each)


def long_axes(node: Node) -> list[int]:
    """The axes whose size may be other than 1."""
    return [axis for axis, size in enumerate(shape(node)) if not same_size(size, 1)]


def long_sizes(node: Node) -> list[Any]:
    return [shape(node)[axis] for axis in long_axes(node)]


def permutation(node: Node) -> list[int]:
    return [axis % len(shape(node)) for axis in operand(node, 1)]


def axes_of(node: Node) -> tuple[Node, dict[int, int]]:
    """Undo permutes, copies and changes to axes of size 1.

    Returns the source, and which of its axes each long axis of `node` is.
    """
    axes = {axis: axis for axis in long_axes(node)}
    while is_rearrangement(node):
        source = operand(node)
        if node.target is PERMUTE:
            step = dict(enumerate(permutation(node)))
        elif same_shape(long_sizes(node), long_sizes(source)):
            step = dict(zip(long_axes(node), long_axes(source), strict=True))
        else:
            break
        node, axes = source, {axis: step[current] for axis, current in axes.items()}
    return node, axes


def unreshaped(node: Node) -> Node:
    """The earliest tensor that has the same elements as `node`, in the same order."""
    while True:
        source, axes = axes_of(node)
        if source is not node and list(axes.values()) == sorted(axes.values()):
            node = source
        elif is_call(node, *RESHAPES, *COPIES):
            node = operand(node)
        else:
            return node


def same_rows(node: Node) -> Node:
    """The earliest tensor that differs from `node` only in the shape of its leading axes."""
    while is_call(node, *RESHAPES, *COPIES) and same_shape(
        shape(node)[-1:], shape(operand(node))[-1:]
    ):
        node = operand(node)
    return node


def consumers(node: Node, through: tuple[Any, ...] = ()) -> Iterator[Node]:
    """The nodes that use `node`, looking through rearrangements and the ops in `through`."""
    for user in users(node):
        if is_rearrangement(user) or is_call(user, *through):
            yield from consumers(user, through)
        else:
            yield user


def same_strides(a: Node, b: Node) -> bool:
    if not is_tensor(a):
        return True
    first, second = value(a), value(b)
    return same_size(first.storage_offset(), second.storage_offset()) and all(
        same_size(first.stride(axis), second.stride(axis)) for axis in long_axes(a)
    )


def is_row_major(node: Node) -> bool:
    """Whether its axes lie in memory from the first to the last, with or without gaps."""
    strides = [*(value(node).stride(axis) for axis in long_axes(node)), 0]
    return all(statically_known_true(x > y) for x, y in pairwise(strides))


def has_whole_pairs(node: Node) -> bool:
    """Whether its last axis is dense, and each row starts at an even offset."""
    tensor, outer = value(node), [axis for axis in long_axes(node) if axis < len(shape(node)) - 1]
    steps = [tensor.storage_offset(), *map(tensor.stride, outer)]
    is_dense = tensor.dim() > 0 and same_size(tensor.stride(-1), 1)
    return is_dense and all(same_size(step % 2, 0) for step in steps)


def is_returned(node: Node) -> bool:
    """Whether the graph returns `node` or a view of it."""
    views = (user for user in node.users if is_view(user) and operand(user) is node)
    return any(user.op == "output" for user in node.users) or any(map(is_returned, views))
