"""Reading the nodes of a post-grad graph. Nothing here changes a graph or adds a guard."""

import operator
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion_kernels.runtime.op import FLOATS

aten = torch.ops.aten
prims = torch.ops.prims

CAST = prims.convert_element_type.default
ADD = (aten.add.Tensor, aten.add.Scalar)
SUB = (aten.sub.Tensor, aten.sub.Scalar)
MUL = (aten.mul.Tensor, aten.mul.Scalar)
DIV = (aten.div.Tensor, aten.div.Scalar)
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
SIZE_QUERIES = (aten.sym_size.int, aten.sym_numel.default)


def is_call(node: Any, *targets: Any) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def value(node: Node) -> Any:
    """The fake tensor (or tuple, or symbolic number) that a node computes."""
    return node.meta.get("val")


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(value(node).shape)


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def is_tensor(node: Any) -> TypeGuard[Node]:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def argument(node: Node, index: int, name: str = "", default: Any = None) -> Any:
    """An argument, whether it was given by position, by keyword or not at all."""
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def operand(node: Node, index: int = 0) -> Any:
    return node.args[index]


def called_op(node: Node) -> Any:
    """A node's target, or the op that it wraps in `auto_functionalized`."""
    return operand(node) if node.target is auto_functionalized else node.target


def named_arguments(node: Node) -> dict[str, Any]:
    """The arguments of `called_op` by name, with its defaults for those left out."""
    parameters = called_op(node)._schema.arguments
    given = {p.name: p.default_value for p in parameters if p.has_default_value()}
    if node.target is not auto_functionalized:
        given.update(zip((p.name for p in parameters), node.args, strict=False))
    return given | node.kwargs


def same_size(a: Any, b: Any) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    if isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt) and a.node.expr == b.node.expr:
        return True
    return statically_known_true(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def static(size: Any) -> int | None:
    """A size as a plain integer, unless it is symbolic."""
    if isinstance(size, Node):
        size = value(size)
    if isinstance(size, torch.SymInt):
        return int(size.node.expr) if size.node.expr.is_number else None
    return size


def width(node: Node) -> int | None:
    """The size of the last dimension, if there is one and it is not symbolic."""
    return static(shape(node)[-1]) if is_tensor(node) and shape(node) else None


def is_last_dim(node: Node, dim: Any) -> bool:
    return dim in (-1, len(shape(node)) - 1)


def number(item: Any) -> float | None:
    """A Python number, or a 0-d constant that holds one."""
    if is_call(item, aten.full.default) and not shape(item):
        is_exact = dtype(item) in (torch.float32, torch.float64) or item.args[1] in (0, 1, 0.5)
        item = item.args[1] if is_exact and dtype(item).is_floating_point else None
    return float(item) if isinstance(item, int | float) else None


def users(node: Node) -> list[Node]:
    """The nodes that read a node's data, not just its size."""
    return [user for user in node.users if not _serves_only_sizes(user)]


def _serves_only_sizes(node: Node, depth: int = 3) -> bool:
    if node.target in SIZE_QUERIES:
        return True
    return (
        depth > 0 and bool(node.users) and all(_serves_only_sizes(u, depth - 1) for u in node.users)
    )


def sole_user(node: Node) -> Node | None:
    found = users(node)
    return found[0] if len(found) == 1 else None


def depends_on(node: Node, earlier: Node) -> bool:
    needed = {node}
    while node is not earlier:
        if node in needed:
            needed.update(node.all_input_nodes)
        node = node.prev
    return earlier in needed


def leads_only_to(start: Node, end: Node) -> bool:
    """Whether everything that is computed from `start` goes into `end`, and nowhere else."""
    seen, pending = {start, end}, [start]
    while pending:
        for user in users(pending.pop()):
            if user > end:
                return False
            if user not in seen:
                seen.add(user)
                pending.append(user)
    return True


def outputs_of(node: Node) -> dict[int, Node]:
    """The results in use of a node that returns several."""
    return {operand(user, 1): user for user in node.users if user.target is operator.getitem}


def is_float_cast(node: Any) -> TypeGuard[Node]:
    return is_call(node, CAST) and dtype(node) in FLOATS and dtype(operand(node)) in FLOATS


def is_widening(node: Any) -> TypeGuard[Node]:
    return is_float_cast(node) and dtype(node) in (torch.float32, dtype(operand(node)))


def unwidened(node: Any) -> Any:
    """The value before any casts that lose nothing."""
    while is_widening(node):
        node = operand(node)
    return node


def narrowed(node: Node) -> Node:
    """The cast back to a narrower float, if that is all that happens to `node`; else `node`."""
    user = sole_user(node)
    return user if is_float_cast(user) and dtype(node) == torch.float32 else node


def is_square(node: Any) -> bool:
    if is_call(node, aten.pow.Tensor_Scalar):
        return bool(operand(node, 1) == 2)
    return is_call(node, *MUL) and operand(node) is operand(node, 1)


def as_slice(node: Any) -> tuple[Node, int, range] | None:
    """`(source, dim, indices)` for a slice or one piece of a split, along a static dimension."""
    if is_call(node, aten.slice.Tensor):
        source, dim = operand(node), argument(node, 1, "dim", 0)
        bounds = [
            argument(node, 2, "start"),
            argument(node, 3, "end"),
            argument(node, 4, "step", 1),
        ]
    elif is_call(node, operator.getitem) and is_call(split := operand(node), *SPLITS):
        source, sizes, dim = operand(split), operand(split, 1), argument(split, 2, "dim", 0)
        piece = operand(node, 1)
        sizes = [static(s) for s in (sizes if isinstance(sizes, list) else [sizes] * (piece + 1))]
        if None in sizes:
            return None
        bounds = [sum(sizes[:piece]), sum(sizes[: piece + 1]), 1]
    else:
        return None
    size = static(shape(source)[dim])
    if size is None or any(bound is not None and static(bound) is None for bound in bounds):
        return None
    return source, dim % len(shape(source)), range(size)[slice(*map(static, bounds))]


def starts_at(piece: Node, start: int) -> bool:
    """Whether a slice takes consecutive entries from `start` on."""
    return (argument(piece, 2, "start") or 0) == start and argument(piece, 4, "step", 1) == 1


def as_selection(node: Any) -> tuple[Node, int, int] | None:
    """`(source, dim, index)` for a `select` or one piece of an `unbind`."""
    if is_call(node, aten.select.int) and isinstance(operand(node, 2), int):
        return operand(node), operand(node, 1), operand(node, 2)
    if is_call(node, operator.getitem) and is_call(whole := operand(node), aten.unbind.int):
        return operand(whole), argument(whole, 1, "dim", 0), operand(node, 1)
    return None


def compose(outer: range, inner: range) -> range:
    """The elements of `outer` at the indices in `inner`."""
    return outer[inner.start : inner.stop : inner.step]


def columns(node: Node) -> tuple[Node, range]:
    """Which columns of which tensor `node` is, through slices and widening casts."""
    node = unwidened(node)
    if (piece := as_slice(node)) and is_last_dim(node, piece[1]):
        base, outer = columns(piece[0])
        return base, compose(outer, piece[2])
    # x.unflatten(-1, (-1, 2))[..., i] is every second column.
    if (chosen := as_selection(node)) and is_last_dim(pairs := unwidened(chosen[0]), chosen[1]):
        flat = operand(pairs) if is_call(pairs, aten.reshape.default) else None
        if flat and width(pairs) == 2 and same_shape(shape(flat)[:-1], shape(node)[:-1]):
            base, outer = columns(flat)
            return base, outer[chosen[2] % 2 :: 2]
    return node, range(width(node) or 0)


def describe(node: Node) -> str:
    """What a node does, in words that are the same in every layer."""
    if node.op != "call_function":
        return "a graph output" if node.op == "output" else "a graph input"
    return str(getattr(node.target, "overloadpacket", getattr(node.target, "__name__", "an op")))
