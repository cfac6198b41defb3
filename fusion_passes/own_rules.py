"""Running a user's traced rule or graph pass, so that its failure leaves the graph as it was."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.pattern_matcher import PatternMatcherPass, stable_topological_sort
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import Graph, Node

from fusion_passes.nearest import nearest_miss
from fusion_passes.report import NO_MATCH
from fusion_patterns.engine.traced import FunctionalNorms
from fusion_patterns.graph.nodes import aten

Admits = Callable[[str, Node], bool]
Finding = tuple[str, Node, str | None]
"""A pass, a place, and the reason if that place was left."""


def name_of(own: Any) -> str:
    return getattr(own, "name", getattr(own, "__name__", type(own).__name__))


class Registered:
    """Rules with `register(pm_pass)`, traced. Each has its own matcher, since they may be equal."""

    def __init__(self, *rules: Any) -> None:
        self.name, self._matchers = name_of(rules[0]), [PatternMatcherPass() for _ in rules]
        with (
            torch._guards.tracing(None),
            unset_fake_temporarily(),
            FakeTensorMode(),
            FunctionalNorms(),
        ):
            for rule, matcher in zip(rules, self._matchers, strict=True):
                rule.register(matcher)
        lists = [found for matcher in self._matchers for found in matcher.patterns.values()]
        entries = {id(entry): entry for found in lists for entry in found}.values()
        self._checks = [(entry, entry.extra_check) for entry in entries]

    def apply(self, graph: Graph, admits: Admits) -> list[Finding]:
        offered: dict[Node, bool] = {}

        def watched(check: Any) -> Callable[[Any], bool]:
            def takes(match: Any) -> bool:
                with FunctionalNorms():  # The check traces both sides again.
                    if not check(match):
                        return False
                node = max(match.nodes)
                offered[node] = admits(self.name, node)
                return offered[node]

            return takes

        for entry, check in self._checks:
            entry.extra_check = watched(check)
        patterns = [entry.pattern for entry, _ in self._checks]
        for matcher in self._matchers:
            matcher.apply(graph)
        # Inductor has made each `view` a `reshape`, but not in a pattern traced by `fwd_only`.
        if any("aten.view.default" in repr(pattern) for pattern in patterns):
            _retarget(graph, aten.reshape.default, aten.view.default)
            for matcher in self._matchers:
                matcher.apply(graph)
        missed = nearest_miss(patterns, graph) if patterns and not offered else None
        _retarget(graph, aten.view.default, aten.reshape.default)
        stable_topological_sort(graph)
        if missed:
            return [(self.name, missed[0], f"{NO_MATCH}: {missed[1]}")]
        return [(self.name, node, None) for node, is_taken in offered.items() if is_taken]


def apply_own(own: Any, graph: Graph, strict: bool, admits: Admits) -> list[Finding]:
    """Its sites; or the reason why it has none, if it is a traced rule or has raised."""
    name, kept = name_of(own), Graph()
    kept.output(kept.graph_copy(graph, {}))
    try:
        if isinstance(own, Registered):
            return own.apply(graph, admits)
        # Some of vLLM's passes have a `register` too, for their own patterns.
        if hasattr(own, "register") and not hasattr(own, "is_applicable_for_range"):
            return Registered(own).apply(graph, admits)
        count = _count(own, graph) if admits(name, graph.output_node()) else 0
        return [(name, graph.output_node(), None)] * count
    except Exception as error:
        _restore(graph, kept)
        if strict:
            raise
        logging.getLogger("fusion_passes").debug("%s failed", name, exc_info=True)
        return [(name, graph.output_node(), f"the rule raised {error!r}")]


def _count(own: Any, graph: Graph) -> int:
    """A pass returns its number of sites, or leaves it in `matched_count` as vLLM's do."""
    if "matched_count" in getattr(own, "__dict__", ()):
        own.matched_count = 0
    count = own(graph)
    return count if isinstance(count, int) else getattr(own, "matched_count", 0)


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
