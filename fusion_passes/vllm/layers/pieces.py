"""Cutting a layer's trace at its opaque calls, which may read and write any tensor they reach."""

import itertools
import operator
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module
from torch.utils import _pytree as pytree

from fusion_passes.vllm.layers.calls import Declined
from fusion_patterns.graph.nodes import aten

_OPAQUE = "is_opaque"


def is_opaque(node: Node) -> bool:
    """For a node of what `cut` returns."""
    return node.meta.get(_OPAQUE, False)


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    op = node.target
    return isinstance(op, OpOverload) and (op.is_view or op is aten._unsafe_view.default)


def _is_in_place(node: Node) -> bool:
    """It returns its first argument."""
    op = node.target
    return isinstance(op, OpOverload) and op.namespace == "aten" and op._opname.endswith("_")


def _base(node: Node) -> Node:
    while _is_view(node) or _is_in_place(node):
        node = node.all_input_nodes[0]
    return node


def written_by(node: Node) -> set[Node]:
    """The bases of the tensors that the schema says it writes."""
    if not isinstance(op := node.target, OpOverload) or torch.Tag.inplace_view in op.tags:
        return set()
    parameters = op._schema.arguments
    given = dict(zip((x.name for x in parameters), node.args, strict=False)) | node.kwargs
    written = pytree.tree_leaves([given.get(x.name) for x in parameters if x.is_write])
    return {_base(x) for x in written if isinstance(x, Node)}


def _has_hidden_effects(node: Node, own: set[Node]) -> bool:
    """Inductor would drop or move it. A buffer's next reader may find it by a layer's name."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace in ("aten", "prims"):
        return False
    return not own.isdisjoint(written_by(node)) if op._schema.is_mutable else not node.users


def cut(module: GraphModule, own: set[Node]) -> GraphModule:
    """Each child is a run of opaque calls or of other ops. `own` are the layer's own inputs."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    for node in nodes:
        node.meta[_OPAQUE] = _has_hidden_effects(node, own)
    runs = enumerate(itertools.groupby(nodes, is_opaque))
    piece_of = {node: index for index, (_, run) in runs for node in run}
    if last := max(piece_of.values(), default=0):
        piece_of[module.graph.output_node()] = last
        _pass_only_bases(module, piece_of)
    return split_module(module, nn.Module(), piece_of.__getitem__, keep_original_order=True)


def _pass_only_bases(module: GraphModule, piece_of: dict[Node, int]) -> None:
    """Each piece takes its views anew, since a compiled piece may return a view as a copy."""
    graph, copies = module.graph, dict[tuple[Node, int], Node]()
    if any(torch.Tag.inplace_view in _tags(node) for node in piece_of):
        raise Declined("it reshapes a tensor in place, which an opaque call may share")

    def within(node: Node, piece: int) -> Node:
        if piece_of.get(node, piece) == piece:
            return node
        if _is_in_place(node):
            return within(node.all_input_nodes[0], piece)
        if _is_view(node) and (node, piece) not in copies:
            copies[node, piece] = copy = graph.node_copy(node, lambda x: within(x, piece))
            piece_of[copy] = piece
        return copies.get((node, piece), node)

    for node, piece in list(piece_of.items()):
        for x in node.all_input_nodes:
            with graph.inserting_before(node):
                node.replace_input_with(x, within(x, piece))
    for node in reversed(graph.nodes):
        if _is_view(node) and not node.users:
            graph.erase_node(node)


def _tags(node: Node) -> Any:
    """`detach_` changes no layout."""
    return () if node.target is aten.detach_.default else getattr(node.target, "tags", ())
