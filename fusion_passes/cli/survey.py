"""What the passes do in each layer of a model, found by tracing one layer of each kind."""

import contextlib
import linecache
import operator
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from fusion_kernels.cards.card import Card
from fusion_kernels.linear.config import LinearSizes
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_passes.cli.hollow import SkipWork, hollow, tensors_in
from fusion_passes.cli.launches import launches
from fusion_passes.cli.layers import LayerWatch, own_class
from fusion_passes.cli.models import Source, decoder_layers
from fusion_passes.cli.outcome import progress
from fusion_passes.cli.quantisation import Quantisation
from fusion_passes.cli.ranks import Rank
from fusion_passes.cli.steps import Decode
from fusion_passes.compile.dry_run import DryRunBackend, compile_afresh
from fusion_passes.origins import dotted, module_path, source_frame
from fusion_passes.pipeline import Pipeline
from fusion_passes.report import Report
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
class Part:
    """A layer, or all that is outside the layers."""

    sites: list[Entry] = field(default_factory=list)
    before: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    linears: list[LinearSizes] = field(default_factory=list)
    work_before: list[Work] = field(default_factory=list)
    work_after: list[Work] = field(default_factory=list)


Parts = dict[int | None, Part]


class Survey(Pipeline):
    card: Card

    def __init__(self, passes: str | Iterable[Any], force: bool, card: Card) -> None:
        super().__init__(passes, force, card)
        self.parts: Parts = {}
        """By the index of each layer that was traced."""
        self.traced_as: list[int] = []
        """For each layer of the model, the traced layer of its kind."""
        self.graphs = 0
        self.in_graph: Parts = {}
        """What the graph being compiled adds to `parts` each time that it runs."""
        self._indices: dict[type, int] = {}
        """By each layer's own class. A node's path would depend on where its graph begins."""
        self._quantisation: Quantisation | None = None

    def take(
        self,
        source: Source,
        step: Decode,
        dtype: torch.dtype,
        rank: Rank | None = None,
        quantisation: Quantisation | None = None,
    ) -> None:
        model = source.build_as(step.builder, step.config, dtype)
        layers = decoder_layers(model)[1]
        self._quantisation, watch = quantisation, LayerWatch(layers)
        with contextlib.ExitStack() as stack, torch.no_grad():
            with source.running_unfused():
                if quantisation is not None:
                    stack.enter_context(quantisation.applied(model))
                hollow(model)
                if rank is not None:
                    rank.add_all_reduces(model)
                with watch.watching():
                    step.prepare(model)
            self.traced_as = watch.leave_out_repeats()
            self._indices = {own_class(layer): index for index, layer in enumerate(layers)}
            # After a graph break inside the layers, each of them compiles the same code anew.
            most = 8 + len(layers)
            stack.enter_context(
                torch._dynamo.config.patch(recompile_limit=most, accumulated_recompile_limit=most)
            )
            progress(f"Tracing {len({*self.traced_as})} of {len(layers)} layers")
            try:
                step.run(model, compile_afresh(model, _HollowBackend(self)))
            except Exception:
                with source.running_unfused(), SkipWork():  # It may be the step's own fault.
                    step.run(model, model)
                raise

    def add(self, parts: Parts) -> None:
        """Count a graph that is about to run. After a graph break it may lie inside a layer."""
        frame: Any = sys._getframe()
        while frame is not None and type(frame.f_locals.get("self")) not in self._indices:
            frame = frame.f_back
        around = None if frame is None else self._indices[type(frame.f_locals["self"])]
        for index, part in parts.items():
            whole = self.parts.setdefault(index if around is None else around, Part())
            for name, found in vars(part).items():
                getattr(whole, name).extend(found)

    def _layer_of(self, node: Node) -> tuple[int | None, str]:
        """Its index, and the path to it."""
        for path, kind in (node.meta.get("nn_module_stack") or {}).values():
            if kind in self._indices:
                return self._indices[kind], dotted(path)
        return None, ""

    def _place(self, node: Node) -> tuple[Part, str]:
        index, prefix = self._layer_of(node)
        inner = module_path(node).removeprefix(prefix).lstrip(".")
        return self.in_graph.setdefault(index, Part()), inner

    def note(self, name: str, node: Node, reason: str | None) -> None:
        (part, module), (file, line) = self._place(node), source_frame(node) or ("", 0)
        source = f"{PurePath(file).name}:{line}" if file else ""
        part.sites.append(
            Entry(name, reason, module, source, linecache.getline(file, line).strip())
        )

    def rewrite(self, graph: Graph) -> Report:
        self.graphs += 1
        self._list(graph, "before")
        report = super().rewrite(graph)
        self._list(graph, "after")
        for node in graph.find_nodes(op="call_function", target=FusedLinear.overload):
            args, kwargs = map_arg((node.args, node.kwargs), value)
            if not (call := FusedLinear.bind(*args, **kwargs)).by_columns:  # They have no table.
                self._place(node)[0].linears.append(call.sizes)
        if self._quantisation is not None:
            hidden = torch.ops.fusion_explain.quantised_layer.default
            for node in graph.find_nodes(op="call_function", target=hidden):
                part, module = self._place(node)
                part.sites.append(Entry("quant_matmul", self._quantisation.reason, module, "", ""))
        return report

    def _list(self, graph: Graph, side: str) -> None:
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
            result = "x".join(map(str, tensors[0].shape)) if tensors else ""
            part, module = self._place(node)
            getattr(part, side).append(Step(behind[node][0], op, result, module, inputs))
        order = {node: index for index, node in enumerate(graph.nodes)}
        for each in sorted(launches(graph, self.card), key=lambda x: order[x.node]):
            part, module = self._place(each.node)
            if len({self._layer_of(node)[0] for node in each.elementwise}) > 1:
                part = self.in_graph.setdefault(None, Part())  # Such as a mask that layers share.
            getattr(part, f"work_{side}").append(Work(each.what, module, each.count, each.is_ours))


class _HollowBackend(DryRunBackend):
    pipeline: Survey

    def compile(self, module: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
        parts: Parts = {}
        self.pipeline.in_graph = parts
        forward = super().compile(module, inputs, patches)

        def run(*args: Any) -> Any:
            self.pipeline.add(parts)
            with SkipWork():
                return forward(*args)

        return run
