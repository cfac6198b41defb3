"""What `explain` knows of each layer, and reading it off a graph."""

import linecache
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

import torch
from torch import nn
from torch.fx import Graph, Node

from fusion_kernels.cards.card import Card
from fusion_kernels.linear.config import LinearSizes
from fusion_passes.cli.hollow import tensors_in
from fusion_passes.cli.launches import launches, sizes_at
from fusion_passes.cli.layers import own_class
from fusion_passes.origins import dotted, module_path, source_frame
from fusion_patterns.graph.layout import is_view
from fusion_patterns.graph.nodes import describe, is_call, value


@dataclass
class Entry:
    pass_name: str
    reason: str | None
    """Why it was not fused."""
    module: str
    """Within its layer."""
    source: str
    code: str


@dataclass
class Step:
    """One node of a graph. Views are left out."""

    name: str
    op: str
    result: str
    module: str
    inputs: list[str]


@dataclass
class Work:
    """A call or a generated kernel."""

    op: str
    module: str
    launches: int
    is_ours: bool


@dataclass
class Taken:
    """What one of our takeovers does inside an op of vLLM's."""

    op: str
    module: str


@dataclass
class Part:
    """A layer, or all that is outside the layers."""

    sites: list[Entry] = field(default_factory=list)
    before: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    linears: list[LinearSizes] = field(default_factory=list)
    work_before: list[Work] = field(default_factory=list)
    work_after: list[Work] = field(default_factory=list)
    taken: list[Taken] = field(default_factory=list)

    def extend(self, other: "Part") -> None:
        for name, found in vars(other).items():
            getattr(self, name).extend(found)


Parts = dict[int | None, Part]


class Recorder:
    """Files what it is shown of a graph under the layer that each node comes from."""

    def __init__(self, layers: Sequence[nn.Module], card: Card, tokens: int = 1) -> None:
        self.indices = {own_class(layer): index for index, layer in enumerate(layers)}
        """By each layer's own class. A node's path would depend on where its graph begins."""
        self.card, self.tokens = card, tokens
        self.parts: Parts = {}
        """Of the graph at hand."""
        self.graphs = 0

    def begin(self) -> Parts:
        self.parts = {}
        return self.parts

    def locate(self, node: Node) -> tuple[int | None, str]:
        """The index of its layer, and its module within that."""
        module = re.sub(r"\w+\.__self__\.", "", module_path(node))  # By way of a bound method.
        for path, kind in (node.meta.get("nn_module_stack") or {}).values():
            if kind in self.indices:
                return self.indices[kind], module.removeprefix(dotted(path)).lstrip(".")
        return None, module

    def place(self, node: Node) -> tuple[Part, str]:
        index, module = self.locate(node)
        return self.parts.setdefault(index, Part()), module

    def note(self, name: str, node: Node, reason: str | None) -> None:
        (part, module), (file, line) = self.place(node), source_frame(node) or ("", 0)
        source = f"{PurePath(file).name}:{line}" if file else ""
        part.sites.append(
            Entry(name, reason, module, source, linecache.getline(file, line).strip())
        )

    def add_graph(self, graph: Graph, side: str) -> None:
        behind: dict[Node, list[str]] = {}
        for node in graph.nodes:
            inputs = [name for each in node.all_input_nodes for name in behind.get(each, ())]
            if node.op != "call_function" or is_view(node) or is_call(node, operator.getitem):
                behind[node] = inputs
                continue
            behind[node] = [f"{self.graphs}.{node.name}"]
            is_wrapped = node.args and isinstance(node.args[0], torch._ops.OpOverload)
            op = str(node.args[0].overloadpacket) if is_wrapped else describe(node)
            tensors = tensors_in(value(node))
            result = "x".join(map(str, sizes_at(tensors[0].shape, self.tokens))) if tensors else ""
            part, module = self.place(node)
            getattr(part, side).append(Step(behind[node][0], op, result, module, inputs))
        order = {node: index for index, node in enumerate(graph.nodes)}
        for each in sorted(launches(graph, self.card, self.tokens), key=lambda x: order[x.node]):
            part, module = self.place(each.node)
            if len({self.locate(node)[0] for node in each.elementwise}) > 1:
                part = self.parts.setdefault(None, Part())  # Such as a mask that layers share.
            getattr(part, f"work_{side}").append(Work(each.what, module, each.count, each.is_ours))
