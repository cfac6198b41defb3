"""What the passes do in each layer of a model, found by tracing one layer of each kind."""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo import symbolic_convert
from torch.fx import Graph, GraphModule, Node, map_arg

from fusion_kernels.cards.card import Card
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_passes.cli.hollow import SkipWork, hollow
from fusion_passes.cli.layers import LayerWatch
from fusion_passes.cli.models import Source, decoder_layers
from fusion_passes.cli.outcome import progress
from fusion_passes.cli.parts import Entry, Part, Parts, Recorder
from fusion_passes.cli.quantisation import Quantisation
from fusion_passes.cli.ranks import Rank
from fusion_passes.cli.steps import Decode
from fusion_passes.compile.dry_run import DryRunBackend, compile_afresh
from fusion_passes.pipeline import Pipeline
from fusion_passes.report import Report
from fusion_patterns.graph.nodes import value


class Survey(Pipeline):
    card: Card

    def __init__(self, passes: str | Iterable[Any], force: bool, card: Card) -> None:
        super().__init__(passes, force, card)
        self.parts: Parts = {}
        """By the index of each layer that was traced."""
        self.traced_as: list[int] = []
        """For each layer of the model, the traced layer of its kind."""
        self.recorder = Recorder((), card)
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
            self.recorder = Recorder(layers, self.card)
            # After a graph break inside the layers, each of them compiles the same code anew.
            most = 8 + len(layers)
            stack.enter_context(
                torch._dynamo.config.patch(recompile_limit=most, accumulated_recompile_limit=most)
            )
            # A second each: a collection, and parsing the source files for Dynamo's debug log.
            stack.enter_context(torch._dynamo.config.patch(run_gc_after_compile=False))
            stack.enter_context(
                mock.patch.object(symbolic_convert, "get_funcname", lambda *_: None, create=True)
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
        while frame is not None and type(frame.f_locals.get("self")) not in self.recorder.indices:
            frame = frame.f_back
        around = None if frame is None else self.recorder.indices[type(frame.f_locals["self"])]
        for index, part in parts.items():
            self.parts.setdefault(index if around is None else around, Part()).extend(part)

    def note(self, name: str, node: Node, reason: str | None) -> None:
        self.recorder.note(name, node, reason)

    def rewrite(self, graph: Graph) -> Report:
        self.recorder.graphs += 1
        self.recorder.add_graph(graph, "before")
        report = super().rewrite(graph)
        self.recorder.add_graph(graph, "after")
        for node in graph.find_nodes(op="call_function", target=FusedLinear.overload):
            args, kwargs = map_arg((node.args, node.kwargs), value)
            if not (call := FusedLinear.bind(*args, **kwargs)).by_columns:  # They have no table.
                self.recorder.place(node)[0].linears.append(call.sizes)
        if self._quantisation is not None:
            hidden = torch.ops.fusion_explain.quantised_layer.default
            for node in graph.find_nodes(op="call_function", target=hidden):
                part, module = self.recorder.place(node)
                part.sites.append(Entry("quant_matmul", self._quantisation.reason, module, "", ""))
        return report


class _HollowBackend(DryRunBackend):
    pipeline: Survey

    def compile(self, module: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
        parts = self.pipeline.recorder.begin()  # They count each time that the graph runs.
        forward = super().compile(module, inputs, patches)

        def run(*args: Any) -> Any:
            self.pipeline.add(parts)
            with SkipWork():
                return forward(*args)

        return run
