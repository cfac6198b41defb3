"""A norm, a gate or attention, then quantise  ->  fusion.norm_quant, activation_quant, ..."""

from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.attention.dense import Attention
from fusion_kernels.attention.quantised import AttentionQuant
from fusion_kernels.cards.problem import Baseline
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.quant.ops import ActivationQuant, NormQuant, QuantisedResult, Quantize
from fusion_kernels.runtime.op import FP8, Op
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import consumers, same_rows, storage_owner, unreshaped
from fusion_patterns.graph.nodes import (
    describe,
    dtype,
    is_call,
    operand,
    outputs_of,
    same_size,
    shape,
    value,
    width,
)
from fusion_patterns.idioms.attention.mask_ranges import WAS
from fusion_patterns.idioms.norms import norm_behind
from fusion_patterns.idioms.quant.quantise import quantised


def lacks_fp8(steps: torch.dtype, target: Target) -> str | None:
    return f"{target.card.arch} has no FP8" if steps == FP8 and not target.card.has_fp8 else None


class _ProducerPattern(Step):
    anchors = (Quantize.overload,)
    reads_quantised = True

    def unsupported(self, node: Node, target: Target) -> str | None:
        return lacks_fp8(value(node)[0].dtype, target)

    def unprofitable(self, node: Node, target: Target) -> str | None:
        name = "attention_quant" if is_call(node, AttentionQuant.overload) else "quantize"
        steps = value(node)[0]
        return target.loses(name, Baseline.INDUCTOR, steps.numel() // steps.shape[-1])


def _options(node: Node) -> dict[str, Any]:
    call = Quantize.bind(*node.args, **node.kwargs)
    return {field.name: getattr(call, field.name) for field in fields(QuantisedResult)}


def _key(node: Node) -> Any:
    return unreshaped(operand(node)), width(operand(node)), _options(node)


def _regrouped(node: Node, what: str) -> Refusal:
    return Refusal(f"{what} is quantised in rows of {width(operand(node))}, which are not its own")


def _twins(node: Node, source: Node, what: str) -> list[Node]:
    """The quantisers that read `source`, if all of them are like `node` and nothing else does."""
    readers = sorted(set(consumers(source)))
    for reader in readers:
        if not is_call(reader, Quantize.overload):
            raise Refusal(f"{describe(reader)} also reads {what}, before it is quantised")
        if _key(reader) != _key(node):
            raise Refusal(f"{what} is quantised in more than one way")
    return readers


def _fuse(
    rewriter: Rewriter, op: type[Op], twins: list[Node], **arguments: Any
) -> tuple[Node, dict[Node, Node]]:
    """Emit `op` with the twins' scheme. Returns it, and what stands for their results."""
    fused = rewriter.emit_op(op, **arguments, **_options(twins[0]))
    items = [rewriter.item(fused, index) for index in range(2)]
    olds = [pair for twin in twins for pair in outputs_of(twin).items()]
    return fused, {old: reshaped(rewriter, items[index], shape(old)) for index, old in olds}


class NormQuantFusionPattern(_ProducerPattern):
    name = "norm_quant"

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 16), torch.randn(16)]

    def pattern(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return quantised(F.rms_norm(x, weight.shape, weight, 1e-6))

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if (norm := norm_behind(rows := operand(node))) is None:
            if norm_behind(unreshaped(rows)):
                raise _regrouped(node, "the norm's result")
            return None
        twins = _twins(node, same_rows(rows), "the norm's result")
        x, residual = norm.inputs(rewriter, shape(rows))
        fused, replaced = _fuse(
            rewriter, NormQuant, twins, x=x, residual=residual, weight=norm.weight, eps=norm.eps,
            weight_offset=norm.weight_offset, bias=norm.bias, norm_dtype=dtype(rows),
        )  # fmt: skip
        if norm.total is not None:
            replaced[norm.total] = reshaped(rewriter, rewriter.item(fused, 2), shape(norm.total))
        return replaced


class ActivationQuantFusionPattern(_ProducerPattern):
    name = "activation_quant"

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 16), torch.randn(3, 16)]

    def pattern(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return quantised(F.silu(gate) * up)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        rows = operand(node)
        if is_call(source := unreshaped(rows), Attention.overload):
            return _after_attention(rewriter, node, source)
        if not is_call(source, GatedActivation.overload):
            return None
        if same_rows(rows) is not source:
            raise _regrouped(node, "the gate's result")
        arguments = vars(GatedActivation.bind(*source.args, **source.kwargs))
        arguments["gate_dtype"] = arguments.pop("out_dtype")
        twins = _twins(node, source, "the gate's result")
        return _fuse(rewriter, ActivationQuant, twins, **arguments)[1]


def _after_attention(rewriter: Rewriter, node: Node, source: Node) -> dict[Node, Node] | None:
    """A scale for each token is no near miss: no program of the kernel sees all of the heads."""
    options, (*_, heads, v_dim) = _options(node), shape(source)
    is_local = options["static_scale"] is not None or options["group"]
    if not is_local or rewriter.is_provisional(source):
        return None
    if not same_size(shape(operand(node))[-1], heads * v_dim):
        return None
    arguments = vars(Attention.bind(*source.args, **source.kwargs))
    twins = _twins(node, source, "attention's result")
    fused, replaced = _fuse(rewriter, AttentionQuant, twins, **arguments)
    if WAS in source.meta:
        fused.meta[WAS] = source.meta[WAS]
    return replaced


class LoneQuantisePattern(ActivationQuantFusionPattern):
    """For vLLM, whose attention is opaque: a dynamic quantiser with nothing to be fused into."""

    def pattern(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return quantised(gate)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        source = storage_owner(operand(node))
        is_pointwise = getattr(source.target, "namespace", None) in ("aten", "prims")
        is_ours = source.op == "call_function" and rewriter.is_provisional(source)
        if is_pointwise or is_ours or _options(node)["static_scale"] is not None:
            return None
        return _fuse(rewriter, Quantize, [node], x=operand(node))[1]
