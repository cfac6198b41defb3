"""What a rewrite would make Inductor write to memory.

Our ops are opaque, so their operands are stored. An elementwise operand that Inductor would have
computed inside the kernel that reads it then costs a pass over memory of its own.
"""

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from fusion_patterns.engine.target import Target
from fusion_patterns.graph.layout import is_view, storage_owner
from fusion_patterns.graph.nodes import CAST, aten, describe, is_tensor, users, value

_AFFORDABLE = 2**19
"""So many values stay in L2, and take less time to store and read again than a launch does."""
_GENERATED: tuple[Any, ...] = (
    CAST, operator.getitem, aten.cat.default, aten.copy.default, aten.embedding.default,
    aten.index.Tensor, aten.index_put.default, aten.slice_scatter.default, aten.amax.default,
    aten.mean.dim, aten.sum.dim_IntList, aten.constant_pad_nd.default,
)  # fmt: skip


class Storage:
    """Made from the graph as it was traced."""

    def __init__(self, graph: Graph) -> None:
        self._traced = set(graph.nodes)
        self._inlined: set[Node] = set()
        from_inputs = {node for node in graph.nodes if node.op in ("placeholder", "get_attr")}
        for node in graph.nodes:
            if not (is_view(node) or is_elementwise(node)):
                continue
            if from_inputs.issuperset(node.all_input_nodes):
                from_inputs.add(node)
            if is_tensor(node) and not is_view(node):
                readers = set(_readers(node))
                # Inductor computes a cheap value again for each reader. A residual stream is none.
                is_cheap = node in from_inputs or not any(map(_is_residual_add, readers))
                if is_cheap and all(map(_is_generated, readers)):
                    self._inlined.add(node)

    def unprofitable(self, op: Node, replaced: Collection[Node], target: Target) -> str | None:
        """Why `op` would cost more memory traffic than the nodes in `replaced` do."""
        owners = {storage_owner(each) for each in op.all_input_nodes}
        results = max(target.largest(value(each).numel()) for each in replaced)
        for node in sorted(owners & self._inlined):
            size = target.largest(value(node).numel())
            is_broadcast = 4 * size <= results  # As cos and sin are, which all layers share.
            if (
                size > _AFFORDABLE
                and not is_broadcast
                and size > self._largest_saved(replaced, owners, target)
            ):
                return (
                    f"the result of {describe(node)} would be stored for it, where Inductor keeps "
                    "that inside a kernel"
                )
        return None

    def _largest_saved(self, replaced: Collection[Node], kept: set[Node], target: Target) -> int:
        """The size of the largest tensor that is stored only on the way to `replaced`."""
        results = set(replaced)
        gone, largest, node = set(results), 0, max(results)
        while (node := node.prev).op != "root":
            readers = set(users(node)) if not gone.isdisjoint(node.users) else None
            if readers and readers <= gone and node not in kept and node.op == "call_function":
                gone.add(node)
                is_stored = node in self._traced and node not in self._inlined
                if is_stored and is_tensor(node) and not is_view(node):
                    largest = max(largest, target.largest(value(node).numel()))
        return largest


def is_elementwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_generated(node: Node) -> bool:
    """Whether Inductor writes a kernel for it, which can compute its operands on the way."""
    return is_elementwise(node) or node.target in _GENERATED


def _is_residual_add(node: Node) -> bool:
    return node.target is aten.add.Tensor and len(node.users) > 1


def _readers(node: Node) -> Iterator[Node]:
    for user in users(node):
        yield from _readers(user) if is_view(user) else (user,)
