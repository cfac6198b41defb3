"""Reversible edits to a graph.

A replaced node is not erased but buried: it stays in the graph with no arguments and no users, and
remembers what it read. Lowering a site digs up the very nodes that it replaced, so code that ends
up unfused reaches Inductor as it was traced. `finish` erases what is still buried.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import inductor_prims
from torch._inductor.pattern_matcher import is_mutation_op, stable_topological_sort
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm, invert_perm
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_map_only

from fusion_kernels.runtime.op import Op
from fusion_patterns.engine.parameters import parameter_inputs
from fusion_patterns.engine.strides import FixedLayouts
from fusion_patterns.graph.layout import (
    PERMUTE,
    has_whole_pairs,
    is_returned,
    is_row_major,
    same_strides,
    storage_of,
    storage_owner,
    stride_owners,
)
from fusion_patterns.graph.nodes import (
    aten,
    describe,
    dtype,
    operand,
    same_shape,
    same_size,
    shape,
    static,
    value,
)

# These give other values for other strides.
_STRIDE_READERS = (aten.as_strided.default, aten.as_strided_scatter.default)
# These only need a dense last axis, and an offset and other strides that suit a wider dtype.
_REINTERPRETERS = (aten.view.dtype, aten.view_as_complex.default)
_STRIDES_MATTER = "the graph depends on strides, and the fused result has other ones"


class Refusal(Exception):
    """Code that looks like a rule's target cannot be rewritten. The message says why."""


@dataclass(eq=False)
class Site:
    """One application of a rule."""

    rule: Any
    anchor: Node
    replaced: dict[Node, Node]
    created: list[Node]
    selected: bool
    """Whether the user asked for it. Otherwise it is only a step towards a later site."""
    why_undone: str | None
    """Why it does not pay by itself."""
    lowered: bool = False

    @property
    def provisional(self) -> bool:
        return not self.selected or self.why_undone is not None


class Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sites: list[Site] = []
        self._original = {node: (node.args, node.kwargs) for node in graph.nodes}
        self._rank = {node: float(rank) for rank, node in enumerate(graph.nodes)}
        self._buried: dict[Node, tuple[Any, Any]] = {}
        self._successor: dict[Node, Node] = {}
        self._pending: list[Node] = []
        self._reads_strides = any(node.target in _STRIDE_READERS for node in graph.nodes)
        self._reinterprets = [node for node in graph.nodes if node.target in _REINTERPRETERS]
        self._mutations: dict[Node, Node] = {}
        for node in reversed(graph.nodes):
            if is_mutation_op(node):
                written = node.all_input_nodes[: 1 if node.target is aten.copy_.default else None]
                self._mutations.update({storage_owner(each): node for each in written})
        self._fixed_layouts = FixedLayouts(graph)
        self._parameters = parameter_inputs(graph)
        self.fake_mode = _shared_fake_mode(graph)

    def is_live(self, node: Node) -> bool:
        return node not in self._buried

    def is_mutated(self, node: Node) -> bool:
        return storage_owner(node) in self._mutations

    def is_constant(self, node: Node) -> bool:
        """Whether `node` is (a view of) a parameter that nothing in the graph writes to."""
        owner = storage_owner(node)
        is_weight = owner in self._parameters or owner.op == "get_attr"
        is_copy = storage_of(value(node)) != storage_of(value(owner))  # As a reshape may be.
        return is_weight and not is_copy and not self.is_mutated(node)

    def emit(self, target: Any, *args: Any, like: Node | None = None, **kwargs: Any) -> Node:
        """Add a call for the next `replace`. Its result is worked out, or copied from `like`."""
        if like is not None:
            result = value(like)
        else:
            fake_args, fake_kwargs = map_arg((args, kwargs), value)
            with self.fake_mode, enable_python_dispatcher():
                try:
                    result = target(*fake_args, **fake_kwargs)
                except ValueError as error:  # Our ops state their limits this way.
                    raise Refusal(str(error)) from None
        node = self.graph.call_function(target, args, kwargs)
        node.meta["val"] = result
        self._pending.append(node)
        return node

    def emit_op(self, op: type[Op], **arguments: Any) -> Node:
        """Emit a `torch.ops.fusion` op, with its required arguments by position."""
        given = vars(op.bind(**arguments))
        args, kwargs = [], {}
        for parameter in op.overload._schema.arguments:
            if not parameter.has_default_value():
                args.append(given[parameter.name])
            elif given[parameter.name] != parameter.default_value:
                kwargs[parameter.name] = given[parameter.name]
        return self.emit(op.overload, *args, **kwargs)

    def item(self, node: Node, index: int) -> Node:
        return self.emit(operator.getitem, node, index)

    def keep(self, node: Node, beside: Node) -> Node:
        """Make what has been emitted part of the graph for good, rather than of a site."""
        self._rank.update(dict.fromkeys(self._pending, self._rank[beside]))
        self._pending.clear()
        return node

    def pending_op(self) -> Node:
        """The last op among the nodes emitted since the last `replace`, or else the last node."""
        ops = [node for node in self._pending if not _is_plumbing(node)]
        return (ops or self._pending or [self.graph.output_node()])[-1]

    def is_provisional(self, node: Node) -> bool:
        """Whether `node` will be lowered unless a later site absorbs it."""
        return any(site.provisional and node in site.created for site in self.sites)

    def abandon(self) -> None:
        """Drop what has been emitted since the last `replace`."""
        while self._pending:
            self._bury(self._pending.pop(), and_inputs=False)

    def replace(
        self,
        rule: Any,
        anchor: Node,
        replaced: dict[Node, Node],
        selected: bool,
        why_undone: str | None,
    ) -> None:
        """Hand each key's users to its value. Changes nothing if it raises `Refusal`."""
        replaced = self._unshared(replaced)
        created = list(self._pending)
        inputs = {used for node in created for used in node.all_input_nodes} - set(created)
        self._check(replaced, inputs)
        position, overtaken = self._find_position(replaced, inputs)
        self._pending.clear()
        for node in created:
            self._rank[node] = self._rank[position]
            for key in ("stack_trace", "nn_module_stack", "source_fn_stack", "custom"):
                if key in anchor.meta:
                    node.meta[key] = anchor.meta[key]
        for node in reversed(created + overtaken):
            position.append(node)
        for old, new in replaced.items():
            old.replace_all_uses_with(new)
            self._successor[old] = new
            self._fixed_layouts.hand_over(old, new, created)
        self._bury_unused([*replaced, *created])
        self.sites.append(Site(rule, anchor, replaced, created, selected, why_undone))

    def redirect(self, old: Node, new: Node) -> None:
        """Hand `old`'s users to an earlier node with the same value, if its layout will do."""
        if self._fixed_layouts.is_disturbed(old, new):
            return
        self._fixed_layouts.hand_over(old, new, ())
        old.replace_all_uses_with(new)
        self._bury_unused([old])

    def fold(self, node: Node, constant: int) -> None:
        """Give `node`'s users its value instead."""
        for user in list(node.users):
            arguments = user.args, user.kwargs
            user.args, user.kwargs = map_arg(arguments, lambda n: constant if n is node else n)
        self._bury(node, and_inputs=True)

    def rewire(self, node: Node, *args: Any) -> None:
        """Compute the same value from other arguments."""
        before = node.all_input_nodes
        node.args = args
        self._bury_unused(before)

    def _unshared(self, replaced: dict[Node, Node]) -> dict[Node, Node]:
        """Copy each result whose layout matters and differs, or that is returned and is shared."""
        taken, result = set(), dict(replaced)
        for old, new in replaced.items():
            if self._fixed_layouts.is_disturbed(old, new):
                result[old] = self._laid_out_as(old, new)
            elif is_returned(old):
                owner = storage_owner(new)
                if owner in taken or not same_size(value(owner).numel(), value(new).numel()):
                    result[old] = self._copy(old, new)
                taken.add(owner)
        return result

    def _copy(self, old: Node, new: Node) -> Node:
        if self._fixed_layouts.is_seen(old):
            return self._laid_out_as(old, new)
        return self.emit(aten.clone.default, new, memory_format=torch.contiguous_format)

    def _laid_out_as(self, old: Node, new: Node) -> Node:
        """A copy of `new` with the strides of `old`."""
        order = compute_elementwise_output_logical_to_physical_perm(value(old))[0]
        copy = self.emit(PERMUTE, new, order)
        copy = self.emit(aten.clone.default, copy, memory_format=torch.contiguous_format)
        if self._fixed_layouts.is_seen(old):
            # Inductor misreads a view at an offset of a tensor that it has not stored.
            strides = [
                static(stride) or self.emit(aten.sym_stride.int, copy, axis)
                for axis, stride in enumerate(value(copy).stride())
            ]
            copy = self.emit(inductor_prims.force_stride_order, copy, strides)
        copy = self.emit(PERMUTE, copy, invert_perm(order))
        if not same_strides(old, copy):
            raise Refusal(_STRIDES_MATTER)
        return copy

    def _check(self, replaced: dict[Node, Node], inputs: set[Node]) -> None:
        for old, new in replaced.items():
            if dtype(old) != dtype(new) or not same_shape(shape(old), shape(new)):
                raise Refusal("the fused result would have another shape or dtype")
            if not self._may_restride(old, new):
                raise Refusal(_STRIDES_MATTER)
        if any(map(self._fixed_layouts.must_stay_unstored, [*replaced, *inputs])):
            raise Refusal("an in-place op writes to a view of it at a symbolic offset")
        for used in inputs:
            mutation = self._mutations.get(storage_owner(used))
            if mutation is not None and mutation < max(replaced):
                raise Refusal(f"{describe(mutation)} overwrites an input on the way")

    def _may_restride(self, old: Node, new: Node) -> bool:
        if not (self._reads_strides or self._reinterprets) or same_strides(old, new):
            return True
        # Complex RoPE's views are buried with it. If they come back, they need only whole pairs.
        reinterprets = [
            each
            for each in self._reinterprets
            if self.is_live(each) or not (dtype(each).is_complex and has_whole_pairs(new))
        ]
        if not (self._reads_strides or reinterprets):
            return True
        if self._reads_strides or not (is_row_major(old) and is_row_major(new)):
            return False
        # What is computed from either of them has the same strides. Only their views differ.
        return all(
            self.is_live(each) and storage_owner(old) not in stride_owners(operand(each))
            for each in reinterprets
        )

    def _find_position(self, old: Iterable[Node], inputs: set[Node]) -> tuple[Node, list[Node]]:
        """Where new nodes can go, and the users of `old` that must move behind them."""
        dependent, overtaken = set(old), []
        node = min(dependent)
        position = max([node, *inputs])
        while node is not position:
            node = node.next
            if not dependent.isdisjoint(node.all_input_nodes):
                dependent.add(node)
                overtaken.append(node)
        if not dependent.isdisjoint(inputs):
            raise Refusal("one of its inputs is computed from one of its results")
        return position, overtaken

    def _bury_unused(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            # Size arithmetic stays: Inductor drops it, and buried nodes may need it again.
            is_size = isinstance(value(node), torch.SymInt | int)
            if node.op == "call_function" and not (node.users or is_size or node in self._buried):
                self._bury(node, and_inputs=True)

    def _bury(self, node: Node, and_inputs: bool) -> None:
        inputs = node.all_input_nodes
        self._buried[node] = (node.args, node.kwargs)
        node.args, node.kwargs = (), {}
        if and_inputs:
            self._bury_unused(each for each in inputs if not is_mutation_op(each))

    def _revive(self, node: Node) -> Node:
        while node in self._successor:
            node = self._successor[node]
        if node in self._buried:
            node.args, node.kwargs = map_arg(self._buried.pop(node), self._revive)
        return node

    def _is_standing(self, site: Site) -> bool:
        """Whether the site's op is still in the graph, rather than absorbed by a later site."""
        return any(self.is_live(node) and not _is_plumbing(node) for node in site.created)

    def lower(self) -> None:
        """Undo every provisional site that is still standing, the newest first."""
        progress = True
        while progress:
            progress = False
            for site in reversed(self.sites):
                if site.provisional and not site.lowered and self._is_standing(site):
                    self._undo(site)
                    progress = True

    def _undo(self, site: Site) -> None:
        site.lowered = True
        live = {old: new for old, new in site.replaced.items() if new not in self._successor}
        for old, new in live.items():
            del self._successor[old]
            self._successor[new] = old
        for old, new in live.items():
            if new.users:
                new.replace_all_uses_with(self._revive(old))
        self._bury_unused(reversed(site.created))

    def restore(self) -> None:
        """Undo everything, normalisation included."""
        self.abandon()
        for node in self.graph.nodes:
            if node not in self._original:
                self._bury(node, and_inputs=False)
        for node, (args, kwargs) in self._original.items():
            self._buried.pop(node, None)
            if node.args is not args or node.kwargs is not kwargs:
                node.args, node.kwargs = args, kwargs
        for site in self.sites:
            site.lowered = True

    def finish(self) -> None:
        """Erase what is buried, and put the rest as near to its first order as is valid."""
        for node in self._buried:
            self.graph.erase_node(node)
        nodes = list(self.graph.nodes)
        ordered = sorted(nodes, key=self._rank.__getitem__)
        if ordered != nodes:
            for node in ordered[:-1]:
                ordered[-1].prepend(node)
        stable_topological_sort(self.graph)


def _shared_fake_mode(graph: Graph) -> FakeTensorMode:
    """The mode of the graph's fake tensors. A graph traced on real tensors has one for each."""
    tensors = [value(node) for node in graph.nodes if isinstance(value(node), FakeTensor)]
    modes = {tensor.fake_mode for tensor in tensors}
    if len(modes) <= 1 or any(mode.shape_env is not None for mode in modes):
        return tensors[0].fake_mode if tensors else FakeTensorMode()
    with FakeTensorMode() as mode:
        for node in graph.nodes:
            node.meta["val"] = tree_map_only(
                torch.Tensor,
                lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device),
                value(node),
            )
    return mode


def _is_plumbing(node: Node) -> bool:
    """The views, casts and lookups around a site's op."""
    namespace = getattr(node.target, "namespace", None)
    return namespace in ("aten", "prims") or node.target is operator.getitem
