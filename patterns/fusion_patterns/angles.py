"""Tracing cos and sin back to a table and positions, so that the kernel does the lookup itself."""

import operator
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Node

from fusion_kernels.op import FLOATS
from fusion_kernels.rope.qk_norm_rope import mrope_rows
from fusion_patterns.layout import COPIES, RESHAPES, long_sizes, unreshaped
from fusion_patterns.nodes import (
    argument,
    as_slice,
    aten,
    dtype,
    is_call,
    is_last_dim,
    is_widening,
    operand,
    prims,
    same_shape,
    shape,
    static,
    width,
)

_ON_CONSTANTS: dict[Any, Any] = {
    aten.remainder: operator.mod,
    aten.eq: operator.eq,
    aten.lt: operator.lt,
    aten.bitwise_and: operator.and_,
}


class Column(NamedTuple):
    """One column of `table[positions]`, or of `table[positions[row]]`."""

    table: Node
    positions: Node
    row: int | None
    column: int


class Lookup(NamedTuple):
    table: Node
    indices: range
    positions: Node
    mrope: tuple[list[int], bool] | None
    """The sections, and whether they are interleaved."""


def find_lookup(node: Node, rotary_dim: int, interleaved: bool) -> Lookup | None:
    found = _columns(node)
    if not found or len({column[:2] for column in found}) != 1:
        return None
    if len(found) == rotary_dim and not interleaved and found[: rotary_dim // 2] * 2 == found:
        found = found[: rotary_dim // 2]
    elif len(found) == rotary_dim and interleaved and found[0::2] == found[1::2]:
        found = found[0::2]
    table, positions, _, start = found[0]
    indices = range(start, start + len(found))
    if [each.column for each in found] != list(indices):
        return None
    rows = [column.row for column in found]
    if set(rows) == {None}:
        return Lookup(table, indices, positions, None)
    if static(shape(positions)[0]) == 3 and len(rows) == rotary_dim // 2:
        section = [rows.count(row) for row in range(3)]
        for mixed in (False, True):
            if mrope_rows(section, mixed) == rows:
                return Lookup(table, indices, positions, (section, mixed))
    return None


def _columns(node: Any) -> list[Column] | None:
    """Where each column of `node` comes from, if all of them are looked up in tables."""
    if not width(node):
        return None
    if lookup := _table_and_positions(node):
        return [Column(*lookup, None, index) for index in range(width(node) or 0)]
    if piece := as_slice(node):
        source, dim, indices = piece
        found = _columns(source) if is_last_dim(node, dim) else None
        return found and [found[index] for index in indices]
    if (per_pair := _before_repeat(node)) is not None:
        return [column for column in _columns(per_pair) or () for _ in range(2)]
    if is_widening(node) or is_call(node, *COPIES, *RESHAPES, aten.copy.default):
        source = operand(node, 1 if node.target is aten.copy.default else 0)
        alike = width(source) == width(node) and same_shape(long_sizes(source), long_sizes(node))
        return _columns(source) if alike else None
    if is_call(node, aten.select.int) and operand(node, 1) == 0:
        found, source = _columns(operand(node)), operand(node)
        if not found or any(column.row is not None for column in found):
            return None
        if not all(same_shape(shape(c.positions), shape(source)[:-1]) for c in found):
            return None
        rows, row = static(shape(source)[0]), static(operand(node, 2))
        return [c._replace(row=row % rows) for c in found] if rows and row is not None else None
    if is_call(node, aten.cat.default) and is_last_dim(node, argument(node, 1, "dim", 0)):
        parts = [_columns(part) for part in operand(node)]
        return [column for part in parts for column in part or ()] if all(parts) else None
    if is_call(node, aten.where.self):
        mask, chosen, other = _constant(operand(node)), *map(_columns, node.args[1:])
        if mask is not None and chosen and other and mask.shape == (len(chosen),) == (len(other),):
            return [a if pick else b for pick, a, b in zip(mask, chosen, other, strict=True)]
    if is_call(node, aten.slice_scatter.default) and is_last_dim(node, argument(node, 2, "dim", 0)):
        found, patch = _columns(operand(node)), _columns(operand(node, 1))
        bounds = [argument(node, 3, "start"), argument(node, 4, "end"), argument(node, 5, "step")]
        if found and patch and not any(isinstance(bound, Node) for bound in bounds):
            found[slice(*bounds)] = patch
            return found
    return None


def _before_repeat(node: Node) -> Node | None:
    """x, if `node` is `x.repeat_interleave(2, -1)`."""
    pairs = unreshaped(node)
    if not is_call(pairs, aten.expand.default) or (width(operand(pairs)), width(pairs)) != (1, 2):
        return None
    source = unreshaped(operand(pairs))
    fits = same_shape(shape(source), shape(pairs)[:-1]) and width(node) == 2 * (width(source) or 0)
    return source if fits else None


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


def _table_and_positions(node: Node) -> tuple[Node, Node] | None:
    if is_call(node, aten.index.Tensor) and len(operand(node, 1)) == 1:
        positions = operand(node, 1)[0]
    elif is_call(node, aten.embedding.default):
        positions = operand(node, 1)
    else:
        return None
    table = operand(node)
    is_table = len(shape(table)) == 2 and dtype(table) in FLOATS
    return (table, positions) if is_table and dtype(positions).itemsize >= 4 else None
