"""What the passes do in each layer of a model, found by tracing its first few layers."""

import contextlib
import linecache
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_leaves

from fusion_kernels.cards.card import Card
from fusion_kernels.linear.config import LinearSizes
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_passes.cli.hollow import HollowBackend, SkipWork, hollow
from fusion_passes.cli.models import Requests, Source, decoder_layers, random_ids
from fusion_passes.cli.outcome import Failure, progress
from fusion_passes.compile.dry_run import compile_afresh
from fusion_passes.origins import module_path, source_frame
from fusion_passes.pipeline import Pipeline
from fusion_passes.report import Report
from fusion_patterns.graph.layout import is_view
from fusion_patterns.graph.nodes import describe, is_call, value

_CONTEXT = 8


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
class Part:
    """A layer, or all that is outside the layers."""

    sites: list[Entry] = field(default_factory=list)
    before: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    linears: list[LinearSizes] = field(default_factory=list)


class Survey(Pipeline):
    def __init__(self, passes: str | Iterable[Any], force: bool, card: Card) -> None:
        super().__init__(passes, force, card)
        self.parts: dict[int | None, Part] = {}
        """By the index of each layer that was traced."""
        self.traced_as: list[int] = []
        """For each layer of the model, the traced layer of its kind."""
        self.graphs = 0
        self._prefix = ""

    def take(self, source: Source, dtype: torch.dtype, batch: int, tokens: int) -> None:
        model = source.build("meta", dtype)
        self._prefix, kinds = decoder_layers(model)[0], _kinds(model)
        self.traced_as = list(range(len(kinds)))
        # The first layer stands only for itself: nothing is added before its norm.
        alike = [kinds.index(kind, min(index, 1)) for index, kind in enumerate(kinds)]
        depth = max(alike, default=0) + 1
        # What a layer is may depend on how many there are, and then all are traced.
        with contextlib.suppress(Failure):
            if _kinds(shallow := source.build("meta", dtype, depth)) == kinds[:depth]:
                model, self.traced_as = shallow, alike
        hollow(model)
        requests = Requests(model, 2 * (_CONTEXT + tokens))
        with torch.no_grad():
            with source.running_unfused(), SkipWork():
                requests.step(model, random_ids(model, batch, _CONTEXT))
            progress(f"Tracing {len(decoder_layers(model)[1])} of {len(kinds)} layers")
            compiled = compile_afresh(model, HollowBackend(self))
            requests.step(compiled, random_ids(model, batch, tokens))

    def _place(self, node: Node) -> tuple[Part, str]:
        path, index = module_path(node), None
        if self._prefix and f".{self._prefix}." in f".{path}":
            number, _, inner = f".{path}".partition(f".{self._prefix}.")[2].partition(".")
            index, path = (int(number), inner) if number.isdecimal() else (None, path)
        return self.parts.setdefault(index, Part()), path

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
            tensors = [x for x in tree_leaves(value(node)) if isinstance(x, torch.Tensor)]
            result = "x".join(map(str, tensors[0].shape)) if tensors else ""
            part, module = self._place(node)
            getattr(part, side).append(Step(behind[node][0], op, result, module, inputs))


def _kinds(model: Any) -> list[Any]:
    """Equal for two layers that have the same graph, as far as modules and the config can tell."""

    def settings(module: nn.Module) -> Any:
        given = vars(module).items()
        return [(k, v) for k, v in given if isinstance(v, bool | str | None) or "window" in k]

    layers, config = decoder_layers(model)[1], vars(model.config.get_text_config())
    lists = [v for k, v in config.items() if "layer" in k and isinstance(v, list)]
    lists = [each for each in lists if each != list(range(len(layers)))]  # It names all layers.
    return [
        (
            [(name, type(each), settings(each)) for name, each in layer.named_modules()],
            [weight.shape for weight in layer.parameters()],
            [each[index] for each in lists if len(each) == len(layers)],
        )
        for index, layer in enumerate(layers)
    ]
