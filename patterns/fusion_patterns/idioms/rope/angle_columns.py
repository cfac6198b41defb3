"""Where each column of cos or sin comes from, through lookups, casts, slices and joins."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from fusion_kernels.runtime.kv_cache import INDEX_DTYPES
from fusion_patterns.graph.layout import COPIES, RESHAPES, long_sizes, unreshaped
from fusion_patterns.graph.nodes import (
    CAST,
    argument,
    as_selection,
    as_slice,
    aten,
    dtype,
    is_call,
    is_last_dim,
    operand,
    prims,
    same_shape,
    shape,
    static,
    value,
    width,
)

AS_COMPLEX, AS_REAL = aten.view_as_complex.default, aten.view_as_real.default
_ON_CONSTANTS: dict[Any, Any] = {
    aten.remainder: operator.mod,
    aten.eq: operator.eq,
    aten.lt: operator.lt,
    aten.bitwise_and: operator.and_,
}


class Column(NamedTuple):
    """One column of `source`, of `source[positions]` or of `source[positions[row]]`."""

    index_in_row: int
    row: int | None
    source: Node
    part: int | None = None
    """Which of each two, if the source is complex or ends in an axis of pairs."""
    negated: bool = False
    lookup: Node | None = None
    """The `aten.index` that has the positions."""


def positions_of(lookup: Node) -> Node:
    return operand(lookup, 1)[0]


def columns_of(node: Node, roundings: Collection[torch.dtype]) -> list[Column]:
    """The search stops at a rounding to any dtype but those in `roundings`."""
    found = _through(node, roundings) if width(node) else None
    if found and (dtype(node) in roundings or {dtype(c.source) for c in found} == {dtype(node)}):
        return found
    return [Column(index, None, node) for index in range(width(node) or 0)]


def _through(node: Node, roundings: Collection[torch.dtype]) -> list[Column] | None:
    def of(source: Node) -> list[Column]:
        return columns_of(source, roundings)

    if _is_lookup(node) and len(shape(operand(node))) == 2:
        found = of(operand(node))
        return None if any(c.lookup for c in found) else [c._replace(lookup=node) for c in found]
    if (piece := as_slice(node)) and is_last_dim(node, piece[1]):
        found = of(piece[0])
        return [found[index] for index in piece[2]]
    if (per_pair := _before_repeat(node, axis=-1)) is not None:
        return [column for column in of(per_pair) for _ in range(2)]
    if (half := _before_repeat(node, axis=-2)) is not None:
        return of(half) * 2
    if is_call(node, aten.neg.default):
        return [c._replace(negated=not c.negated) for c in of(operand(node))]
    if is_call(node, CAST, *COPIES, *RESHAPES, aten.copy.default):
        source = operand(node, 1 if node.target is aten.copy.default else 0)
        alike = width(source) == width(node) and same_shape(long_sizes(source), long_sizes(node))
        return of(source) if alike and dtype(source).is_floating_point else None
    if (chosen := as_selection(node)) and is_last_dim(chosen[0], chosen[1]):
        return _part_of_pairs(chosen[0], chosen[2] % 2, roundings)
    if is_call(node, aten.select.int) and operand(node, 1) == 0:
        return _row_of_positions(of(operand(node)), operand(node), static(operand(node, 2)))
    if is_call(node, aten.cat.default) and is_last_dim(node, argument(node, 1, "dim", 0)):
        return [column for part in operand(node) for column in of(part)]
    if is_call(node, aten.where.self):
        mask, options = _constant(operand(node)), [operand(node, 1), operand(node, 2)]
        fits = all(same_shape(shape(option), shape(node)) for option in options)
        if fits and mask is not None and mask.shape == (width(node),):
            return [a if pick else b for pick, a, b in zip(mask, *map(of, options), strict=True)]
    if is_call(node, aten.slice_scatter.default) and is_last_dim(node, argument(node, 2, "dim", 0)):
        bounds = [argument(node, 3, "start"), argument(node, 4, "end"), argument(node, 5, "step")]
        if not any(isinstance(bound, Node) for bound in bounds):
            found = of(operand(node))
            found[slice(*bounds)] = of(operand(node, 1))
            return found
    return None


def _is_lookup(node: Node) -> bool:
    """Not `embedding`: it fails on a negative position, which the kernel counts from the end."""
    if not is_call(node, aten.index.Tensor) or len(operand(node, 1)) != 1:
        return False
    positions = positions_of(node)
    return dtype(positions) in INDEX_DTYPES and value(positions).device == value(node).device


def _row_of_positions(found: list[Column], whole: Node, row: int | None) -> list[Column] | None:
    """`found` for `whole[row]`, if the first axis of `whole` is that of the positions."""
    rows = static(shape(whole)[0])
    fits = all(
        c.lookup and c.row is None and same_shape(shape(positions_of(c.lookup)), shape(whole)[:-1])
        for c in found
    )
    return (
        [c._replace(row=row % rows) for c in found] if fits and rows and row is not None else None
    )


def _part_of_pairs(
    pairs: Node, part: int, roundings: Collection[torch.dtype]
) -> list[Column] | None:
    """The columns of `pairs[..., part]`, where `pairs` is [..., columns, 2]."""

    def sizes(node: Node) -> list[Any]:
        return [*shape(node), 2] if dtype(node).is_complex else list(shape(node))

    def keeps_pairs(node: Node) -> bool:
        if is_call(node, CAST):
            return dtype(node) in roundings and dtype(operand(node)).is_floating_point
        if not is_call(node, *RESHAPES, *COPIES, AS_COMPLEX, AS_REAL):
            return False
        source = operand(node)
        alike = [[size for size in sizes(x) if static(size) != 1] for x in (source, node)]
        return same_shape(sizes(source)[-2:], sizes(node)[-2:]) and same_shape(*alike)

    if width(pairs) != 2:
        return None
    source, lookup = pairs, None
    while True:
        if lookup is None and _is_lookup(source) and len(sizes(operand(source))) == 3:
            lookup = source
        elif not keeps_pairs(source):
            break
        source = operand(source)
    return [Column(i, None, source, part, lookup=lookup) for i in range(shape(pairs)[-2])]


def _before_repeat(node: Node, axis: int) -> Node | None:
    """x, if `node` is `stack((x, x), axis).flatten(-2)`.

    That is how Inductor spells `x.repeat_interleave(2, -1)` and `cat((x, x), -1)`.
    """
    pairs = unreshaped(node)
    if not is_call(pairs, aten.expand.default) or len(shape(pairs)) < 2:
        return None
    source, sizes = operand(pairs), list(shape(pairs))
    if static(sizes.pop(axis)) != 2 or width(node) != 2 * (static(sizes[-1]) or 0):
        return None
    if len(shape(source)) != len(shape(pairs)) or static(shape(source)[axis]) != 1:
        return None
    while is_call(source, *RESHAPES) and not same_shape(shape(source), sizes):
        source = operand(source)
    rows = [[size for size in x[:-1] if static(size) != 1] for x in (sizes, shape(node))]
    return source if same_shape(shape(source), sizes) and same_shape(*rows) else None


def _constant(node: Node) -> Any:
    """The value of a vector that is computed from `arange` alone, or `None`."""
    if is_call(node, prims.iota.default) and (size := width(node)):
        start, step = node.kwargs["start"], node.kwargs["step"]
        return start + step * np.arange(size) if isinstance(start, int) else None  # type: ignore[operator]
    function = _ON_CONSTANTS.get(getattr(node.target, "overloadpacket", None))
    if function is None or node.kwargs or len(node.args) != 2:
        return None
    operands = [_constant(each) if isinstance(each, Node) else each for each in node.args]
    return None if any(each is None for each in operands) else function(*operands)
