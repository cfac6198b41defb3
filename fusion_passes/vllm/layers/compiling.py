"""Compiling a layer's trace with Inductor and our pass, in pieces between its opaque calls."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config.utils import Range

from fusion_kernels.cards.problem import DECODE_TOKENS
from fusion_passes.compile.backend import POST_PASS
from fusion_passes.report import Report
from fusion_passes.vllm.inductor_pass import VllmPass
from fusion_passes.vllm.layers.launches import launch_of
from fusion_passes.vllm.layers.tracing import Trace, without_autograd
from fusion_patterns.engine.parameters import declare_inputs


def _is_opaque(node: Node) -> bool:
    """A call whose effect no schema states, and which Inductor would therefore drop or move."""
    op = node.target
    is_foreign = isinstance(op, torch._ops.OpOverload) and op.namespace not in ("aten", "prims")
    return is_foreign and not node.users and not op._schema.is_mutable  # type: ignore[union-attr]


def compile_layer(
    trace: Trace, ours: VllmPass, settings: dict[str, Any]
) -> tuple[Callable[..., Any], Report]:
    """A function of the trace's inputs, and what was fused. `settings` are Inductor's."""
    settings = {**settings, POST_PASS: ours, "enable_auto_functionalized_v2": False}
    inputs = trace.module.graph.find_nodes(op="placeholder")
    own = zip(inputs[len(inputs) - len(trace.own) :], trace.own, strict=True)
    parameters = {node.name: x for node, x in own if isinstance(x, nn.Parameter)}
    nodes = [node for node in trace.module.graph.nodes if node.op == "call_function"]
    runs = enumerate(itertools.groupby(nodes, _is_opaque))
    piece_of = {node: index for index, (_, run) in runs for node in run}
    whole = split_module(trace.module, nn.Module(), piece_of.__getitem__, keep_original_order=True)
    tokens = Range(1, 1) if isinstance(trace.tokens, int) else Range(2, DECODE_TOKENS)
    try:
        with without_autograd(), pass_context(tokens):
            for name, piece in list(whole.named_children()):
                compiled = _compile(piece, trace, parameters, settings)  # type: ignore[arg-type]
                delattr(whole, name)
                setattr(whole, name, compiled)
    finally:
        report = ours.take_new_reports()
    return whole.forward, report


def _compile(
    piece: GraphModule, trace: Trace, parameters: dict[str, Tensor], settings: dict[str, Any]
) -> Callable[..., Any]:
    calls = [node for node in piece.graph.nodes if node.op == "call_function"]
    if any(map(_is_opaque, calls)):
        for node in calls:
            if launch := launch_of(node):
                node.target = lambda tensors, sizes, launch=launch: launch(tensors, sizes)
    # Sizes, views and empty tensors launch no kernel. Uncompiled, they keep their aliases for sure.
    if not any(map(_is_work, calls)):
        piece.recompile()
        return piece.forward
    inputs = piece.graph.find_nodes(op="placeholder")
    with (
        tracing(TracingContext(trace.mode)),
        declare_inputs([parameters.get(node.name) for node in inputs]),
    ):
        return compile_fx(piece, [node.meta["val"] for node in inputs], config_patches=settings)  # type: ignore[return-value]


def _is_work(node: Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.is_view or _is_opaque(node):
        return False
    return not op.name().startswith(("aten::sym_", "aten::empty", "aten::new_empty"))
