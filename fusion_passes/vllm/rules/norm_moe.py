"""add_rms_norm, then vLLM's op for a mixture of experts  ->  fusion_vllm.norm_moe

That op holds the router's linear layer, which can share a kernel with the norm.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.norm.add_rms_norm import AddRmsNorm
from fusion_passes.vllm.rules.layer_ops import LAYER_NAME, define
from fusion_passes.vllm.takeovers.routers import Logits, after_gate, can_skip_gate
from fusion_patterns.engine.matching import op_term
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import consumers
from fusion_patterns.graph.nodes import (
    called_op,
    dtype,
    is_tensor,
    named_arguments,
    operand,
    outputs_of,
    shape,
    width,
)
from fusion_patterns.idioms.combinators import rows, where
from fusion_patterns.idioms.norms import Norm, add_norm
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named

_OPS = ("vllm::moe_forward", "vllm::moe_forward_shared")


@functools.cache
def _layer_lookup() -> Any:
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import get_layer_from_name

    return get_layer_from_name


def _norm_moe(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    shared: bool,
    input_ids: Tensor | None,
    layer_name: Any,
) -> list[Tensor]:
    layer = _layer_lookup()(getattr(layer_name, "value", layer_name))
    logits = getattr(layer.gate, "forward", None)
    if isinstance(logits, Logits) and logits.pays(x) and can_skip_gate(layer):
        scores, x, total = logits.run(x, residual, True, weight, eps, weight_offset)
        results = after_gate(layer, x, scores, x if shared else None, input_ids)
    else:
        x, total = AddRmsNorm.run(x, residual, weight, eps, weight_offset, None, None)
        results = layer._forward_impl(x, x, x if shared else None, input_ids)
    return [each.contiguous() for each in (*(results if shared else [results]), total)]


def _fake(x: Tensor, residual: Tensor, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(2 + rest[3])]


define(
    "norm_moe(Tensor x, Tensor residual, Tensor? weight, float eps, float weight_offset, "
    f"bool shared, Tensor? input_ids, {LAYER_NAME}) -> Tensor[]",
    _norm_moe,
    _fake,
)


def _read(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    """The op's operands, unless it unpads its result or the graph reads an input that it wrote."""
    if (op := called_op(node).name()) in _OPS:
        given, shared = named_arguments(node), op == _OPS[1]
        if not given["hidden_dim_unpadded"] and max(outputs_of(node), default=2) <= shared:
            x = given["hidden_states"]
            shared_input = given["shared_experts_input"] if shared else x
            yield {"x": x, "router_input": given["router_logits"], "shared_input": shared_input}


def _mixture(x: Tensor, router_input: Tensor, shared_input: Tensor) -> Any:
    """Either of `_OPS`. They look their layer up by name, so the rule has no example."""
    raise NotImplementedError("vLLM's op for a mixture of experts runs only inside a model")


class NormMoePattern(Rule):
    name = "moe"
    gives_way = True

    def pattern(self, x: Any, residual: Any, weight: Any) -> Any:
        shared = getattr(torch.ops.vllm, "moe_forward_shared", None)  # Defined with its layer.
        anchors = [auto_functionalized, *([shared.default] if shared else [])]
        normed = named(add_norm(x, where(residual, is_tensor), weight, bias=None), "normed")
        matrix = where(rows(normed), lambda node: len(shape(node)) == 2)
        return op_term(anchors, _read)(_mixture)(matrix, rows(normed), rows(normed))

    def rewrite(self, match: Match) -> dict[Node, Node] | None:
        rewriter, (node,), norm = match.rewriter, match.results, Norm.read(match.normed)
        given, shared = named_arguments(node), called_op(node).name() == _OPS[1]
        x, is_only_reader = given["hidden_states"], set(consumers(match.normed)) == {node}
        if not is_only_reader or {dtype(match.x), dtype(match.residual)} != {dtype(x)}:
            return None
        fused = rewriter.emit(
            torch.ops.fusion_vllm.norm_moe.default, *norm.inputs(rewriter, shape(x)), norm.weight,
            norm.eps, norm.weight_offset, shared, given["input_ids"], given["layer_name"],
        )  # fmt: skip
        replaced = {old: rewriter.item(fused, index) for index, old in outputs_of(node).items()}
        if (total := norm.total) is not None:
            replaced[total] = reshaped(rewriter, rewriter.item(fused, 1 + shared), shape(total))
        return replaced

    def unprofitable(self, node: Node, target: Target) -> str | None:
        x = operand(node)
        facts = {"dtype": dtype(x), "widths": (width(x) or 0,)}
        return target.loses("norm_moe", Baseline.VLLM_LAYER, shape(x)[0], **facts)
