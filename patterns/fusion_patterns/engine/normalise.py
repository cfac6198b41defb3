"""The first stage: give each view, cast and lookup one spelling and one node.

Rules can then compare nodes by identity. A missed simplification costs a match, never correctness.
"""

from typing import Any

from torch._inductor.pattern_matcher import is_mutation_op
from torch.fx import Node

from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.views import sliced
from fusion_patterns.graph.layout import (
    PERMUTE,
    RESHAPES,
    is_returned,
    is_view,
    permutation,
    storage_owner,
)
from fusion_patterns.graph.nodes import (
    CAST,
    argument,
    as_slice,
    aten,
    dtype,
    is_call,
    is_tensor,
    operand,
    prims,
    same_shape,
    shape,
    static,
    value,
)

_SHARED = (CAST, prims.iota.default, aten.index.Tensor)


def normalise(rewriter: Rewriter) -> None:
    seen: dict[Any, Node] = {}
    for node in rewriter.graph.nodes:
        if is_mutation_op(node):
            seen.clear()
        if node.op != "call_function" or not rewriter.is_live(node) or rewriter.is_mutated(node):
            continue
        if is_call(node, aten.sym_size.int) and (size := static(node)) is not None:
            rewriter.fold(node, size)  # Otherwise it keeps the tensor that it measures alive.
            continue
        _merge_with_producer(rewriter, node)
        if (written := _as_written(rewriter, node)) is not None:
            rewriter.redirect(node, written)
        elif _is_identity(node) or _is_worth_sharing(node):
            twin = operand(node) if _is_identity(node) else seen.setdefault(_key(node), node)
            # Results must not come to share memory.
            if twin is not node and rewriter.is_live(twin) and not is_returned(node):
                rewriter.redirect(node, twin)


def _merge_with_producer(rewriter: Rewriter, node: Node) -> None:
    if is_call(node, aten.reshape.default) and is_call(operand(node), *RESHAPES):
        rewriter.rewire(node, operand(operand(node)), operand(node, 1))
    elif is_call(node, PERMUTE) and is_call(inner := operand(node), PERMUTE):
        rewriter.rewire(node, operand(inner), [permutation(inner)[i] for i in permutation(node)])


def _as_written(rewriter: Rewriter, node: Node) -> Node | None:
    """For a slice of a tensor whose slices were updated in place: a node with the same value.

    That is how a packed projection looks after an op has written to its q and k.
    """
    if (piece := as_slice(node)) is None:
        return None

    def may_replace(other: Node) -> bool:
        owner = storage_owner(other)
        is_private = owner.op == "call_function" and not is_returned(owner)
        return is_private or not (is_returned(node) or rewriter.is_mutated(other))

    source, dim, indices = piece
    while is_call(source, aten.slice_scatter.default):
        bounds = [
            argument(source, 3, "start"),
            argument(source, 4, "end"),
            argument(source, 5, "step"),
        ]
        is_static = not any(isinstance(bound, Node) for bound in bounds)
        if not is_static or argument(source, 2, "dim", 0) % len(shape(source)) != dim:
            break
        updated = range(shape(source)[dim])[slice(*bounds)]
        if updated == indices:
            patch = operand(source, 1)
            return patch if dtype(patch) == dtype(node) and may_replace(patch) else None
        if not set(updated).isdisjoint(indices):
            break
        source = operand(source)
    if source is piece[0] or not may_replace(source):
        return None
    with rewriter.graph.inserting_before(node):
        return rewriter.keep(sliced(rewriter, source, indices, dim), beside=node)


def _is_identity(node: Node) -> bool:
    if is_call(node, PERMUTE):
        return permutation(node) == sorted(permutation(node))
    if is_call(node, CAST):
        return dtype(node) == dtype(operand(node))
    if is_call(node, *RESHAPES, aten.expand.default, aten.slice.Tensor, aten.alias.default):
        return same_shape(shape(node), shape(operand(node)))
    return False


def _is_worth_sharing(node: Node) -> bool:
    """Cheap ops only: sharing a larger result would keep it in memory for longer."""
    if is_call(node, aten.clone.default):  # repeat_interleave, as used on cos and sin
        return is_call(operand(node), aten.expand.default)
    if is_call(node, aten.add.Tensor):  # arange(n) + start, as used for cache slots
        return is_call(operand(node), prims.iota.default)
    return is_view(node) or is_call(node, *_SHARED)


def _key(node: Node) -> Any:
    if is_call(node, *RESHAPES) and is_tensor(node):
        return RESHAPES, operand(node), str(value(node).shape)
    return node.target, tuple(node.all_input_nodes), repr(node.args), repr(node.kwargs)
