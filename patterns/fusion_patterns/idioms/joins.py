"""Reading a head that is put together from two parts, as latent attention's q and k are."""

from typing import Any

from torch.fx import Node

from fusion_patterns.graph.nodes import (
    argument,
    aten,
    columns,
    dtype,
    is_call,
    is_last_dim,
    operand,
    same_shape,
    shape,
    static,
    width,
)

Columns = tuple[Node, range]


def _patch(node: Any) -> tuple[Node, Node, range] | None:
    """For `whole[..., indices] = part`: the whole as it was, the part, and the indices."""
    if not is_call(node, aten.slice_scatter.default) or not (size := width(node)):
        return None
    bounds = [argument(node, 3, "start"), argument(node, 4, "end"), argument(node, 5, "step")]
    if not is_last_dim(node, argument(node, 2, "dim", 0)):
        return None
    if any(bound is not None and static(bound) is None for bound in bounds):
        return None
    part = operand(node, 1)
    while is_call(part, aten.copy.default) and _is_alike(operand(part, 1), part):
        part = operand(part, 1)
    indices = range(size)[slice(*map(static, bounds))]
    return (operand(node), part, indices) if dtype(part) == dtype(node) else None


def _is_alike(a: Node, b: Node) -> bool:
    return dtype(a) == dtype(b) and same_shape(shape(a), shape(b))


def parts_of(node: Node) -> tuple[Columns, Node] | None:
    """The columns that `node` starts with, and the tensor that it ends with."""
    if is_call(node, aten.cat.default):
        parts = operand(node)
        fits = len(parts) == 2 and is_last_dim(node, argument(node, 1, "dim", 0))
        fits = fits and all(width(part) and dtype(part) == dtype(node) for part in parts)
        return (columns(parts[0]), parts[1]) if fits else None
    if (found := _patch(node)) is None:
        return None
    before, last, indices = found
    first = range(indices.start)
    if not first or indices != range(len(first), width(node) or 0):
        return None
    while (found := _patch(before)) and found[2] == indices:
        before = found[0]
    if found and found[2] == first:
        return columns(found[1]), last
    base, whole = columns(before)
    return (base, whole[: len(first)]), last
