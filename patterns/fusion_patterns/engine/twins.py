"""Finding a value that the graph computes more than once. Inductor does not merge those."""

import operator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._inductor.pattern_matcher import is_mutation_op
from torch.fx import Node, map_arg

from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.graph.layout import is_view
from fusion_patterns.graph.nodes import CAST, aten, is_call, prims

_PURE = (
    CAST,
    aten.bmm.default,
    aten.cat.default,
    aten.complex.default,
    aten.copy.default,
    aten.embedding.default,
    aten.full.default,
    aten.index.Tensor,
    aten.mm.default,
    aten.polar.default,
    aten.scalar_tensor.default,
    aten.slice_scatter.default,
    aten.sym_size.int,
    operator.getitem,
    prims.iota.default,
)


class _Twins:
    """The nodes of a graph, grouped by how they are computed."""

    def __init__(self) -> None:
        self.groups: dict[Node, list[Node]] = {}
        self._by_key: dict[Any, list[Node]] = {}
        self._mutations: set[Node] = set()

    def update(self, rewriter: Rewriter) -> None:
        """Group the nodes that are new. Rewrites do not change the values of the others."""
        mutation = None
        for node in rewriter.graph.nodes:
            if node in self.groups:
                mutation = node if node in self._mutations else mutation
                continue
            if rewriter.is_live(node) and is_mutation_op(node):
                self._mutations.add(mutation := node)
            group: list[Node] = []
            is_pure = rewriter.is_live(node) and _is_pure(node)
            if is_pure and (is_view(node) or not rewriter.is_mutated(node)):
                inputs = map_arg((node.args, node.kwargs), lambda x: self.groups.get(x, [x])[0])
                group = self._by_key.setdefault((node.target, repr(inputs), mutation), group)
            group.append(node)
            self.groups[node] = group


_KNOWN: WeakKeyDictionary[Rewriter, _Twins] = WeakKeyDictionary()


def first_twin(rewriter: Rewriter, node: Node) -> Node:
    """The first node that is computed as `node` is, from the same inputs. It may be `node`."""
    return min(filter(rewriter.is_live, _group(rewriter, node)), default=node)


def has_twin(rewriter: Rewriter, node: Node) -> bool:
    return len(_group(rewriter, node)) > 1


def _group(rewriter: Rewriter, node: Node) -> list[Node]:
    twins = _KNOWN.setdefault(rewriter, _Twins())
    if node not in twins.groups:
        twins.update(rewriter)
    return twins.groups[node]


def _is_pure(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return (is_pointwise and not is_mutation_op(node)) or is_view(node) or is_call(node, *_PURE)
