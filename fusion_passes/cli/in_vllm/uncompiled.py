"""The decoder layers of a model that vLLM does not compile, traced as an engine's warm-up would."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.fx import Graph, traceback
from vllm.v1.worker import workspace

from fusion_passes.cli.hollow import as_on_cuda
from fusion_passes.cli.in_vllm.absent_gpu import in_a_step
from fusion_passes.cli.in_vllm.engine import Step
from fusion_passes.cli.in_vllm.pieces import record_call
from fusion_passes.cli.parts import Entry, Part, Parts, Recorder, Work
from fusion_passes.compile.backend import POST_PASS
from fusion_passes.compile.dry_run import passes_only
from fusion_passes.vllm.layers import compiling, pieces, twins
from fusion_passes.vllm.layers.calls import Call, Declined
from fusion_passes.vllm.layers.captured import NAME, entries
from fusion_passes.vllm.layers.kinds import Kinds

Calls = dict[nn.Module, list[Call]]


@contextlib.contextmanager
def noting(layers: Sequence[nn.Module], note: Callable[[nn.Module, Call], None]) -> Iterator[None]:
    """`note` is told of each outermost call of a layer, before it runs. Twins do its arithmetic."""
    busy: list[nn.Module] = []

    def forward(layer: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if not busy:
            note(layer, Call(method, args, kwargs))
        busy.append(layer)
        try:
            return getattr(type(layer), method)(layer, *args, **kwargs)
        finally:
            busy.pop()

    with contextlib.ExitStack() as undo, twins.in_place():
        for layer in layers:
            methods: Any = {x: functools.partial(forward, layer, x) for x in entries(layer)}
            undo.enter_context(mock.patch.multiple(layer, **methods))
        yield


def trace_layers(
    config: Any, step: Step, model: nn.Module, layers: Sequence[nn.Module], recorder: Recorder
) -> Parts:
    calls: Calls = {}
    workspace.init_workspace_manager(torch.device("cpu"))
    with in_a_step(), noting(layers, lambda layer, call: calls.setdefault(layer, []).append(call)):
        step.run(model, least=1)
    return _Layers(config, recorder).parts(layers, calls)


class _Layers:
    """Runs the passes on each kind of layer, and makes no code."""

    def __init__(self, config: Any, recorder: Recorder) -> None:
        settings = config.compilation_config.inductor_compile_config
        self._ours, self._recorder = settings[POST_PASS], recorder
        self._ours.card, self._ours.note = recorder.card, recorder.note
        self._kinds, self._parts = Kinds(self._ours, settings, 1), dict[int, Part]()

    def parts(self, layers: Sequence[nn.Module], calls: Calls) -> Parts:
        found: Parts = {None: _untraced()}
        for index, layer in enumerate(layers):
            found[index] = part = Part()
            try:
                if layer not in calls:
                    raise Declined("the step does not call its forward")
                for call in calls[layer]:
                    part.extend(self._part(layer, call))
            except Declined as stop:
                found[index] = _untraced(Entry(NAME, stop.reason, "", stop.source, ""))
        return found

    def _part(self, layer: nn.Module, call: Call) -> Part:
        recorded = self._recorder.begin()
        with (
            as_on_cuda(),
            _naming_modules(layer),
            mock.patch.object(compiling, "compile_fx", self._run_passes),
        ):
            kind = self._kinds.join(layer, call).kind
        if isinstance(kind.compiled, Declined):
            raise kind.compiled
        if id(kind) not in self._parts:
            for node in filter(pieces.is_opaque, kind.trace.module.graph.nodes):
                record_call(self._recorder, node)
            self._parts[id(kind)] = Part()
            for each in recorded.values():
                self._parts[id(kind)].extend(each)
        return self._parts[id(kind)]

    def _run_passes(self, piece: Any, inputs: Any, config_patches: dict[str, Any]) -> Any:
        def run(graph: Graph) -> None:
            self._recorder.graphs += 1
            self._recorder.add_graph(graph, "before")
            self._ours(graph)
            self._recorder.add_graph(graph, "after")

        passes_only(piece, inputs, config_patches, run)


def _untraced(*sites: Entry) -> Part:
    whole = Work("all of it, with its launches not counted", "", 0, is_ours=False)
    return Part([*sites], work_before=[whole], work_after=[whole])


@contextlib.contextmanager
def _naming_modules(layer: nn.Module) -> Iterator[None]:
    """Nodes say which module made them, as Dynamo's do. A model may bypass `__call__`."""
    paths, given = {id(x): path for path, x in layer.named_modules()}, traceback.get_current_meta

    def meta() -> dict[str, Any]:
        frame: Any = sys._getframe()
        while frame is not None and id(frame.f_locals.get("self")) not in paths:
            frame = frame.f_back
        if frame is None:  # A later stage, which copies what the trace has.
            return given()
        module = frame.f_locals["self"]
        return given() | {"nn_module_stack": {"": (paths[id(module)], type(module))}}

    with traceback.preserve_node_meta(), mock.patch.object(traceback, "get_current_meta", meta):
        yield
