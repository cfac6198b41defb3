"""The nodes whose layout in memory the rest of a graph relies on.

Most ops take any strides. These do not: `auto_functionalized_v2` rebuilds the views that it mutates
from the strides and offsets that were traced, a user's Triton kernel has been given its strides as
numbers, and a subgraph may hold either.
"""

import operator
from collections.abc import Iterable, Iterator

from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._ops import HigherOrderOperator
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from fusion_patterns.graph.layout import is_row_major, is_view, same_strides, storage_owner
from fusion_patterns.graph.nodes import aten, is_tensor, operand, same_size, static, value

_TAKE_ANY_STRIDES = ("flex_attention", "with_effects")
_FRESH_LAYOUT = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.embedding.default)


class FixedLayouts:
    def __init__(self, graph: Graph) -> None:
        operands = [each for node in graph.nodes for each in _rigid_operands(node)]
        self._seen = {view for each in operands for view in _views_behind(each)}
        """The nodes whose own memory such an op is given."""
        self._upstream = _layout_sources(operands)
        """The nodes whose order of axes may carry over to that memory."""
        moving = (each for each in operands if static(value(each).storage_offset()) is None)
        self._unstorable = {storage_owner(each) for each in moving if is_view(each)}

    def is_seen(self, node: Node) -> bool:
        """Whether one of those ops is given its memory."""
        return node in self._seen

    def must_stay_unstored(self, node: Node) -> bool:
        """Inductor's copy of a view for such an op loses a symbolic offset into a stored base."""
        return storage_owner(node) in self._unstorable

    def is_disturbed(self, old: Node, new: Node) -> bool:
        """Whether one of those ops could tell `new` from `old`, which has the same values."""
        if old not in self._upstream or not is_tensor(old):
            return False
        if old in self._seen:
            extents = (value(storage_owner(each)).numel() for each in (old, new))
            return not (same_strides(old, new) and same_size(*extents))
        return not (same_strides(old, new) or (is_row_major(old) and is_row_major(new)))

    def hand_over(self, old: Node, new: Node, created: Iterable[Node]) -> None:
        """`new` takes `old`'s place, and may be replaced in its turn."""
        if old in self._seen:
            self._seen.update(_views_behind(new))
        if old in self._upstream:
            self._upstream.update(created, _views_behind(new))


def _rigid_operands(node: Node) -> list[Node]:
    target = node.target
    if not isinstance(target, HigherOrderOperator) or target.name() in _TAKE_ANY_STRIDES:
        return []
    given = node.all_input_nodes
    if target is auto_functionalized_v2:
        given = tree_leaves(node.kwargs["_all_bases"])
    elif target is auto_functionalized:
        written = [p.name for p in operand(node)._schema.arguments if p.is_write]
        given = tree_leaves([node.kwargs.get(name) for name in written])
    return [each for each in given if is_tensor(each)]


def _views_behind(node: Node) -> Iterator[Node]:
    yield node
    while is_view(node):
        yield (node := operand(node))


def _layout_sources(nodes: list[Node]) -> set[Node]:
    """PyTorch's own ops may follow the layout of any operand."""
    found, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        is_builtin = getattr(node.target, "namespace", None) in ("aten", "prims")
        if node.target is operator.getitem or (is_builtin and node.target not in _FRESH_LAYOUT):
            pending += (new := set(node.all_input_nodes) - found)
            found |= new
    return found
