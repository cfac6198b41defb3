"""add_rms_norm, then vLLM's op for a mixture of experts  ->  fusion_vllm.norm_moe

That op holds the router's linear layer, which can share a kernel with the norm.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.norm.add_rms_norm import AddRmsNorm
from fusion_passes.vllm.rules.layer_ops import LAYER_NAME, define
from fusion_passes.vllm.takeovers.routers import Logits
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import consumers, same_rows
from fusion_patterns.graph.nodes import (
    called_op,
    dtype,
    named_arguments,
    operand,
    outputs_of,
    shape,
    width,
)
from fusion_patterns.idioms.norms import norm_behind
from fusion_patterns.rules.add_rms_norm import AddRMSNormFusionPattern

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
    if isinstance(logits, Logits) and logits.pays(x) and not layer._fse_fuse_gate:
        logits.ready, x, total = logits.run(x, residual, True, weight, eps, weight_offset)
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


class NormMoePattern(AddRMSNormFusionPattern):
    name = "moe"
    gives_way = True

    def __init__(self) -> None:
        shared = getattr(torch.ops.vllm, "moe_forward_shared", None)
        self.anchors = [auto_functionalized, *([shared.default] if shared else [])]  # type: ignore[assignment]

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if (op := called_op(node).name()) not in _OPS:
            return None
        given = named_arguments(node)
        x, shared, results = given["hidden_states"], op == _OPS[1], outputs_of(node)
        rows = {given["router_logits"], given["shared_experts_input"] if shared else x}
        if {*map(same_rows, rows)} != {same_rows(x)} or set(consumers(same_rows(x))) != {node}:
            return None
        norm = norm_behind(x)
        if norm is None or norm.residual is None or norm.bias is not None or len(shape(x)) != 2:
            return None
        if given["hidden_dim_unpadded"] or max(results, default=2) > shared:
            return None
        if {dtype(norm.x), dtype(norm.residual)} != {dtype(x)}:
            return None
        fused = rewriter.emit(
            torch.ops.fusion_vllm.norm_moe.default, *norm.inputs(rewriter, shape(x)), norm.weight,
            norm.eps, norm.weight_offset, shared, given["input_ids"], given["layer_name"],
        )  # fmt: skip
        replaced = {old: rewriter.item(fused, index) for index, old in results.items()}
        if (total := norm.total) is not None:
            replaced[total] = reshaped(rewriter, rewriter.item(fused, 1 + shared), shape(total))
        return replaced

    def unprofitable(self, node: Node, target: Target) -> str | None:
        x = operand(node)
        facts = {"dtype": dtype(x), "widths": (width(x) or 0,)}
        return target.loses("norm_moe", Baseline.VLLM_LAYER, shape(x)[0], **facts)
