"""The cos, sin and positions that an op gets for a rotation.

Inductor stores every operand of an op, whole. So the op reads the graph's own inputs where it can,
and does the lookup itself. Otherwise it gets the tokens' rows, computed once for the whole graph.
"""

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusion_kernels.rope.qk_norm_rope import mrope_rows
from fusion_kernels.runtime.op import FLOATS
from fusion_patterns.engine.replay import replayed
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.twins import first_twin
from fusion_patterns.engine.views import reshaped, sliced
from fusion_patterns.graph.layout import (
    PERMUTE,
    RESHAPES,
    is_rearrangement,
    is_view,
    long_sizes,
    storage_owner,
)
from fusion_patterns.graph.nodes import (
    CAST,
    SPLITS,
    as_selection,
    as_slice,
    aten,
    dtype,
    is_call,
    is_last_dim,
    operand,
    same_shape,
    same_size,
    shape,
    static,
    value,
)
from fusion_patterns.idioms.rope.angle_columns import (
    AS_COMPLEX,
    AS_REAL,
    Column,
    columns_of,
    positions_of,
)

_PICKS = (aten.slice.Tensor, aten.select.int, *SPLITS, operator.getitem, PERMUTE)


class _Stored(NamedTuple):
    """cos or sin as evenly spaced columns of a graph input."""

    first: Column
    indices: range
    base: Node
    views: list[Node]
    """What takes `base` to the columns' source, but for the casts."""
    mrope: tuple[list[int], bool] | None
    """The sections, and whether they are interleaved."""

    def emit(self, rewriter: Rewriter, tokens: list[Any]) -> Node:
        node, lookup = replayed(rewriter, self.base, self.views), self.first.lookup
        if self.first.part is not None:
            node = rewriter.emit(AS_REAL, node) if dtype(node).is_complex else node
            node = rewriter.emit(aten.select.int, node, -1, self.first.part)
        rows = tokens if lookup is None else [shape(operand(lookup))[0]]
        return sliced(rewriter, reshaped(rewriter, node, [*rows, shape(node)[-1]]), self.indices)


def angle_arguments(rewriter: Rewriter, ropes: Sequence[Node], axis: int) -> dict[str, Any]:
    """An op's arguments on angles, for rotations alike whose heads are along `axis`.

    Call it before emitting anything else, since it may keep a node for other sites.
    """
    rope = ropes[0]
    # The kernel may skip a rounding that is no coarser than that of its results.
    roundings = {torch.float32} | set.intersection(*({dtype(each)} for each in ropes))

    def token_shape(angles: Node) -> list[Any]:
        padded = [1] * (len(shape(rope)) - len(shape(angles))) + list(shape(angles))
        if static(padded.pop(axis)) != 1:
            raise Refusal("sin differs from head to head")
        return padded[:-1]

    cos, sin, inverse = operand(rope, 1), operand(rope, 2), rope.kwargs["inverse"]
    tokens, sin_tokens = token_shape(cos), token_shape(sin)
    cosines, sines = _stored(cos, rope, roundings), _stored(sin, rope, roundings)
    if not (
        cosines and sines and same_shape(tokens, sin_tokens) and _fit(rewriter, cosines, sines)
    ):
        cos, sin = _own_rows(rewriter, cos), _own_rows(rewriter, sin)
        return {
            "cos": reshaped(rewriter, cos, [*tokens, shape(cos)[-1]]),
            "sin": reshaped(rewriter, sin, [*sin_tokens, shape(sin)[-1]]),
            "inverse": inverse,
        }
    arguments: dict[str, Any] = {
        "cos": cosines.emit(rewriter, tokens),
        "sin": sines.emit(rewriter, tokens),
        "inverse": inverse != sines.first.negated,
    }
    if (lookup := cosines.first.lookup) is not None:
        positions = first_twin(rewriter, positions_of(lookup))
        positions = reshaped(rewriter, positions, [3, *tokens] if cosines.mrope else tokens)
        arguments |= {"positions": positions, "check_indices": True}
    if cosines.mrope:
        arguments["mrope_section"], arguments["mrope_interleaved"] = cosines.mrope
    return arguments


def same_angles(rewriter: Rewriter, one: Node, other: Node) -> bool:
    """Whether two rotations have the same cos and sin, even if each computes its own."""
    return all(
        a is b or first_twin(rewriter, a) is first_twin(rewriter, b)
        for a, b in ((operand(one, index), operand(other, index)) for index in (1, 2))
    )


def _fit(rewriter: Rewriter, cos: _Stored, sin: _Stored) -> bool:
    """Whether one call can read both."""
    if cos.first.negated or cos.mrope != sin.mrope or len(cos.indices) != len(sin.indices):
        return False
    one, other = cos.first.lookup, sin.first.lookup
    if one is None or other is None:
        return one is other
    positions = {first_twin(rewriter, positions_of(lookup)) for lookup in (one, other)}
    return len(positions) == 1 and same_size(shape(operand(one))[0], shape(operand(other))[0])


def _stored(node: Node, rope: Node, roundings: Collection[torch.dtype]) -> _Stored | None:
    style: Any = rope.kwargs
    found, pairs = columns_of(node, roundings), style["rotary_dim"] // 2
    if len({column[2:] for column in found}) != 1:
        return None
    if len(found) == 2 * pairs:
        halves = (found[0::2], found[1::2]) if style["interleaved"] else None
        halves = halves or (found[:pairs], found[pairs:])
        found = halves[0] if halves[0] == halves[1] else found
    first, wanted = found[0], [column.index_in_row for column in found]
    step = max(wanted[1] - wanted[0], 1) if len(wanted) > 1 else 1
    indices = range(wanted[0], wanted[-1] + 1, step)
    if wanted != list(indices) or (path := _views_of_input(first.source, roundings)) is None:
        return None
    rows = [column.row for column in found]
    if set(rows) == {None}:
        return _Stored(first, indices, *path, None)
    if first.lookup and static(shape(positions_of(first.lookup))[0]) == 3 and len(rows) == pairs:
        section = [rows.count(row) for row in range(3)]
        for mixed in (False, True):
            if mrope_rows(section, mixed) == rows:
                return _Stored(first, indices, *path, (section, mixed))
    return None


def _views_of_input(
    node: Node, roundings: Collection[torch.dtype]
) -> tuple[Node, list[Node]] | None:
    """A graph input or a view of one, and the views of it that give `node` without its casts."""
    views: list[Node] = []
    while storage_owner(node).op == "call_function":
        is_reshape = is_call(node, *RESHAPES)
        if is_call(node, *_PICKS) or (
            is_reshape and same_shape(long_sizes(node), long_sizes(operand(node)))
        ):
            if not is_view(node):
                return None
            views.insert(0, node)
        elif not is_call(node, CAST) or dtype(node) not in roundings:
            return None
        node = operand(node)
    is_readable = dtype(node) in FLOATS or (dtype(node) == torch.complex64 and not views)
    is_lazy = value(node).is_conj() or value(node).is_neg()
    return (node, views) if is_readable and not is_lazy else None


def _own_rows(rewriter: Rewriter, angles: Node) -> Node:
    """`angles` as all layers share it, copied if it is some rows of a table that is computed."""
    angles = node = first_twin(rewriter, angles)
    while is_view(node) and not _drops_rows(node):
        node = operand(node)
    owner = storage_owner(node)
    if node is owner or owner.op != "call_function" or dtype(owner).is_complex:
        return angles
    layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
    copy = angles.next
    if is_call(copy, aten.clone.default) and (copy.args, copy.kwargs) == ((angles,), layout):
        return copy
    with rewriter.graph.inserting_after(angles):
        return rewriter.keep(rewriter.emit(aten.clone.default, angles, **layout), beside=angles)


def _drops_rows(view: Node) -> bool:
    if picked := as_slice(view) or as_selection(view):
        return not is_last_dim(picked[0], picked[1])
    keeps_all = (aten.expand.default, aten.unbind.int, AS_COMPLEX, AS_REAL, *SPLITS)
    return not (is_rearrangement(view) or is_call(view, *keeps_all))
