"""A backend that cuts vLLM's trace as vLLM does, runs its passes and ours, and makes no code."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._pytree import tree_map
from vllm.compilation.backends import VllmBackend, split_graph
from vllm.compilation.passes.inductor_pass import pass_context

from fusion_passes.cli.hollow import tensors_in, unbacked
from fusion_passes.cli.launches import sizes_at
from fusion_passes.cli.parts import Part, Parts, Recorder, Step, Work
from fusion_passes.compile.backend import POST_PASS
from fusion_passes.compile.dry_run import copy_of, passes_only
from fusion_passes.vllm.layers.launches import LAUNCH
from fusion_patterns.engine.parameters import declare_inputs

OWN_KERNEL = "a kernel of the model's"


class Pieces:
    def __init__(self, config: Any, tokens: int) -> None:
        self.config, self.tokens = config, tokens
        compilation = config.compilation_config
        self.range = next(each for each in compilation.get_compile_ranges() if tokens in each)
        """The token counts of the graphs that serve the step."""
        self.parts: Parts = {}
        self.recorder: Recorder
        self._known: dict[str, tuple[int, Parts]] = {}
        """By the form of a piece: the first layer of the one that was compiled, and its parts."""
        compilation.init_backend = lambda *args, **kwargs: self._compile

    def _compile(self, whole: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compilation = self.config.compilation_config
        (backend := VllmBackend(self.config)).configure_post_pass()
        results = map_arg(whole.graph.output_node().args[0], _example)
        cuts = [] if compilation.use_inductor_graph_partition else compilation.splitting_ops
        for piece in split_graph(whole, cuts)[1]:
            first, form = self._form(piece.graph.graph)
            if form not in self._known:
                self._known[form] = first, self.recorder.begin()
                self.recorder.graphs += 1
                if piece.is_splitting_graph:
                    for node in piece.graph.graph.nodes:
                        record_call(self.recorder, node)
                else:
                    self._run_passes(piece.graph, backend)
            origin, parts = self._known[form]
            for index, part in parts.items():
                index = None if index is None else index + first - origin
                self.parts.setdefault(index, Part()).extend(part)
        return lambda *args: tree_map(self._stand_in, results)

    def _stand_in(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        sizes = sizes_at(x.shape, max(self.tokens, 2))
        return unbacked(torch.empty(sizes, dtype=x.dtype, device="meta"))

    def _form(self, graph: Graph) -> tuple[int, str]:
        """A piece's first layer, and what it has in common with the pieces that repeat it."""
        places = {node: self.recorder.locate(node) for node in graph.nodes}
        calls = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        first = next((x for node in calls if (x := places[node][0]) is not None), 0)
        numbers, lines = {node: n for n, node in enumerate(graph.nodes)}, list[Any]()
        for node, (index, module) in places.items():
            tensors = tensors_in(node.meta.get("example_value"))
            lines += [(x.shape, x.stride(), x.dtype, type(x)) for x in tensors]
            if node.op != "placeholder":
                given = map_arg((node.args, node.kwargs), lambda each: f"%{numbers[each]}")
                lines.append((node.target, given, None if index is None else index - first, module))
        return first, repr(lines)

    def _run_passes(self, piece: GraphModule, backend: Any) -> None:
        manager = backend.pass_manager
        ours = self.config.compilation_config.inductor_compile_config[POST_PASS]
        ours.card, ours.note = self.recorder.card, self.recorder.note
        ours.after = _fill_origins  # Our sites are filed as they are found.
        manager.fix_functionalization = lambda graph: None  # Its calls would have no results.

        def run(graph: Graph) -> None:
            stock, before = copy.copy(manager), copy_of(graph)
            stock.passes = [each for each in manager.passes if each is not ours]
            for passes, each, side in ((stock, before.graph, "before"), (manager, graph, "after")):
                passes(each)
                _fill_origins(each)
                self.recorder.add_graph(each, side)

        inputs = [_example(node) for node in piece.graph.find_nodes(op="placeholder")]
        with pass_context(self.range), declare_inputs(inputs):
            passes_only(piece, inputs, backend.inductor_config, run)
        del ours.note  # vLLM copies its config for each module that it compiles.


def record_call(recorder: Recorder, node: Node) -> None:
    """Of an op at which the graphs are cut, and which no pass sees."""
    if isinstance(op := node.target, OpOverload | OpOverloadPacket):
        part, module = recorder.place(node)
        name = OWN_KERNEL if op is LAUNCH else getattr(op, "overloadpacket", op).__name__
        step = Step(f"{recorder.graphs}.{node.name}", f"vllm.{name}", "", module, [])
        work = Work(name, module, 1, is_ours=False)
        part.extend(Part(before=[step], after=[step], work_before=[work], work_after=[work]))


def _example(node: Node) -> Any:
    return node.meta["example_value"]


def _fill_origins(graph: Graph) -> None:
    """Some of vLLM's passes do not say where their nodes come from. Take the last one's module."""
    origin = None
    for node in graph.nodes:
        if node.op == "call_function":
            if not node.meta.get("nn_module_stack") and not node.meta.get("stack_trace"):
                node.meta["nn_module_stack"] = origin
            origin = node.meta.get("nn_module_stack")
