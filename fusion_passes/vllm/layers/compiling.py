"""Compiling a layer's trace with Inductor and our pass, in pieces between its opaque calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule, Node
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config.utils import Range

from fusion_kernels.cards.problem import DECODE_TOKENS
from fusion_passes.compile.backend import POST_PASS
from fusion_passes.report import Report
from fusion_passes.vllm.inductor_pass import VllmPass
from fusion_passes.vllm.layers import pieces
from fusion_passes.vllm.layers.calls import Declined
from fusion_passes.vllm.layers.launches import LAUNCH, Launch
from fusion_passes.vllm.layers.tracing import Trace, without_autograd
from fusion_patterns.engine.parameters import declare_inputs

_SETTINGS = {"enable_auto_functionalized_v2": False, "triton.cudagraphs": False}


class Compiled:
    """A trace's code. The pieces find here what belongs to the call in progress."""

    forward: Callable[..., Any]
    tokens: int

    def __call__(self, tokens: int, launches: list[Launch], inputs: list[Any]) -> Any:
        self.tokens, self._launches, self._lent = tokens, launches, list[Any]()
        try:
            return self.forward(*inputs)
        finally:
            self._lent.clear()

    def launch(self, tensors: list[Tensor], sizes: list[int], index: int) -> None:
        self._lent.append(tensors)  # It may leave work on a side stream, for a later call to join.
        self._launches[index](tensors, sizes)


def compile_layer(
    trace: Trace, ours: VllmPass, settings: dict[str, Any]
) -> tuple[Compiled, Report]:
    """The code, and what was fused. `settings` are Inductor's."""
    settings = {**settings, **_SETTINGS, POST_PASS: ours}
    inputs = trace.module.graph.find_nodes(op="placeholder")
    own = dict(zip(inputs[len(inputs) - len(trace.own) :], trace.own, strict=True))
    parameters = {node.name: x for node, x in own.items() if isinstance(x, nn.Parameter)}
    if any(x.name in parameters for n in trace.module.graph.nodes for x in pieces.written_by(n)):
        raise Declined("it writes to a parameter")
    whole, compiled = pieces.cut(trace.module, set(own)), Compiled()
    tokens = Range(1, 1) if isinstance(trace.tokens, int) else Range(2, DECODE_TOKENS)
    try:
        with without_autograd(), pass_context(tokens):
            for name, piece in list(whole.named_children()):
                code = _compile(piece, compiled, trace, parameters, settings)  # type: ignore[arg-type]
                delattr(whole, name)
                setattr(whole, name, code)
    finally:
        report = ours.take_new_reports()
    compiled.forward = whole.forward
    return compiled, report


def _compile(
    piece: GraphModule,
    whole: Compiled,
    trace: Trace,
    parameters: dict[str, Tensor],
    settings: dict[str, Any],
) -> Callable[..., Any]:
    graph = piece.graph
    # Sizes, views and empty tensors launch no kernel. Uncompiled, they keep their aliases for sure.
    if not any(map(_is_work, graph.nodes)):
        for node in graph.find_nodes(op="call_function", target=LAUNCH):
            node.target = lambda *args: whole.launch(*args)
        piece.recompile()
        return piece.forward
    is_symbolic = not isinstance(trace.tokens, int) and not trace.tokens.node.expr.is_number
    if is_symbolic:  # Inductor's cache keeps the guards only of those sizes that are inputs.
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            graph.placeholder("token_count").meta["val"] = trace.tokens
        piece.recompile()
    inputs = graph.find_nodes(op="placeholder")
    with (
        tracing(TracingContext(trace.mode)),
        declare_inputs([parameters.get(node.name) for node in inputs]),
    ):
        code: Any = compile_fx(piece, [x.meta["val"] for x in inputs], config_patches=settings)
    return (lambda *args: code(*args, whole.tokens)) if is_symbolic else code


def _is_work(node: Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.is_view or pieces.is_opaque(node):
        return False
    idle = "aten::sym_", "aten::empty", "aten::new_empty", "aten::_unsafe_view"
    return not op.name().startswith(idle)
