"""Running a user's traced rule or graph pass, so that its failure leaves the graph as it was."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.pattern_matcher import PatternMatcherPass, stable_topological_sort
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import Graph, Node

from fusion_patterns.graph.nodes import aten

Admits = Callable[[str, Node], bool]


def apply_own(
    own: Any, graph: Graph, strict: bool, admits: Admits
) -> list[tuple[str, Node, str | None]]:
    """The name and the place of each site; or, if it raised, of the graph with the reason."""
    name = getattr(own, "name", getattr(own, "__name__", type(own).__name__))
    kept = Graph()
    kept.output(kept.graph_copy(graph, {}))
    try:
        if hasattr(own, "register"):
            return [(name, node, None) for node in _match(own, graph, name, admits)]
        count = own(graph) if admits(name, graph.output_node()) else 0
        return [(name, graph.output_node(), None)] * (count if isinstance(count, int) else 0)
    except Exception as error:
        _restore(graph, kept)
        if strict:
            raise
        logging.getLogger("fusion_passes").debug("%s failed", name, exc_info=True)
        return [(name, graph.output_node(), f"the rule raised {error!r}")]


def _match(own: Any, graph: Graph, name: str, admits: Admits) -> list[Node]:
    matcher, sites = PatternMatcherPass(), list[Node]()
    with torch._guards.tracing(None), unset_fake_temporarily(), FakeTensorMode():
        own.register(matcher)

    def watched(check: Any) -> Callable[[Any], bool]:
        def takes(match: Any) -> bool:
            if is_taken := bool(check(match)) and admits(name, node := max(match.nodes)):
                sites.append(node)
            return is_taken

        return takes

    entries = {id(entry): entry for found in matcher.patterns.values() for entry in found}
    for entry in entries.values():
        entry.extra_check = watched(entry.extra_check)
    matcher.apply(graph)
    # Inductor has made each `view` a `reshape`, but not in a pattern that `fwd_only` has traced.
    if any("aten.view.default" in repr(entry.pattern) for entry in entries.values()):
        _retarget(graph, aten.reshape.default, aten.view.default)
        matcher.apply(graph)
    _retarget(graph, aten.view.default, aten.reshape.default)
    stable_topological_sort(graph)
    return sites


def _retarget(graph: Graph, old: Any, new: Any) -> None:
    for node in graph.find_nodes(op="call_function", target=old):
        with graph.inserting_before(node):
            twin = graph.call_function(new, node.args, node.kwargs)
        node.replace_all_uses_with(twin, propagate_meta=True)
        graph.erase_node(node)


def _restore(graph: Graph, kept: Graph) -> None:
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    others = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    for node in (*others, output):
        node.args, node.kwargs = (), {}
    for node in others:
        graph.erase_node(node)
    with graph.inserting_before(output):
        same = dict(zip(kept.find_nodes(op="placeholder"), inputs, strict=True))
        output.args = (graph.graph_copy(kept, same),)
