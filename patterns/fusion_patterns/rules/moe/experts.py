"""Two linear layers by expert around a gate, and the weighted sum  ->  fusion.moe_experts

The layers are either batched products with weights that were looked up for each choice, or grouped
products on choices that were sorted by expert. Experts in any other form are reported as left.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.moe.experts import MoeExperts
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.layout import unreshaped
from fusion_patterns.graph.nodes import (
    columns,
    describe,
    dtype,
    is_call,
    leads_only_to,
    narrowed,
    operand,
    same_size,
    shape,
    static,
    value,
    width,
)
from fusion_patterns.idioms.moe.choices import Choices, Layer, as_weighted_sum
from fusion_patterns.idioms.moe.other_forms import anchors, why_left


class ExpertsPattern(Step):
    name = "moe"
    gives_way = True

    def __init__(self) -> None:
        self.anchors = anchors()

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((3, 16), (3, 4), (4, 32, 16), (4, 16, 16))]

    def pattern(self, x: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        weights, ids = scores.topk(2)
        rows, ids = x.repeat_interleave(2, 0)[..., None], ids.flatten()
        gate, up = (gate_up[ids] @ rows).squeeze(2).chunk(2, 1)
        parts = down[ids] @ (F.silu(gate) * up)[..., None]
        return (parts.view(3, 2, 16) * weights[..., None]).sum(1)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if (found := as_weighted_sum(node)) is None:
            if reason := why_left(rewriter, node):
                raise Refusal(reason)
            return None
        (tokens, top_k, hidden), root = shape(operand(node)), narrowed(node)
        choices, second, shares = found.choices, found.layer, found.weights
        first, gate = _first_layer(choices, second)
        x = choices.tokens(first.x, tokens, hidden)
        if x is None or not same_size(value(x).numel(), tokens * hidden):
            raise Refusal("the experts' input is not each token's row, once for each choice")
        if shares is None:
            raise Refusal("the weights are not in the order of the experts' results")
        if not leads_only_to(first.product, root):
            raise Refusal("the experts' results have a second consumer before their sum")
        fused = rewriter.emit_op(
            MoeExperts, x=reshaped(rewriter, x, (tokens, hidden)),
            ids=reshaped(rewriter, choices.table(rewriter), (tokens, top_k)),
            weights=reshaped(rewriter, shares, (tokens, top_k)),
            gate_up=_matrices(rewriter, first), down=_matrices(rewriter, second),
            gate_up_bias=first.bias, down_bias=second.bias, **gate,
        )  # fmt: skip
        return {root: reshaped(rewriter, fused, shape(root))}

    def unprofitable(self, node: Node, target: Target) -> str | None:
        x, down = operand(node), operand(node, 4)
        facts = {"dtype": dtype(x), "widths": tuple(shape(down)[1:])}
        return target.loses("moe_experts", Baseline.INDUCTOR, shape(x)[0], **facts)


def _first_layer(choices: Choices, second: Layer) -> tuple[Layer, dict[str, Any]]:
    """The layer behind the gate that `second` reads, and the op's arguments for that gate."""
    gate = unreshaped(second.x)
    if not is_call(gate, ir.gate):
        raise Refusal(f"between the experts' layers stands {describe(gate)}, not a gate")
    (both, gates), (same, ups) = columns(operand(gate)), columns(operand(gate, 1))
    whole, half = range(width(both) or 0), width(gate)
    layouts = [(whole[:half], whole[half:]), (whole[0::2], whole[1::2])]
    first = choices.layer(both) if both is same and (gates, ups) in layouts else None
    if first is None or width(both) != static(shape(first.weight)[1 + first.is_transposed]):
        raise Refusal("gate and up are not the two halves of one layer, nor interleaved in it")
    options = {name: given for name, given in gate.kwargs.items() if name != "dtype"}
    return first, {**options, "interleaved": (gates, ups) != layouts[0]}


def _matrices(rewriter: Rewriter, layer: Layer) -> Node:
    return permuted(rewriter, layer.weight, [0, 2, 1]) if layer.is_transposed else layer.weight
