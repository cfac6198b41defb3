"""Two linear layers by expert around a gate, and the weighted sum  ->  fusion.moe_experts

The layers are either batched products with weights that were looked up for each choice, or grouped
products on choices that were sorted by expert. Experts in any other form are reported as left.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.moe.experts import MoeExperts
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.nodes import (
    dtype,
    leads_only_to,
    narrowed,
    operand,
    shape,
    static,
    width,
)
from fusion_patterns.idioms.moe.choices import Layer
from fusion_patterns.idioms.moe.experts import (
    NOT_HALVES,
    expert_layer,
    for_each_choice,
    gate_of_halves,
    weighted_sum,
)
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import expect, named

_NOT_ROWS = "the experts' input is not each token's row, once for each choice"


class ExpertsPattern(Rule):
    name = "moe"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        sizes = (3, 16), (3, 2), (4, 32, 16), (4, 16, 16)
        return [*map(torch.randn, sizes), torch.randint(4, (6,))]

    def pattern(self, x: Any, weights: Any, gate_up: Any, down: Any, ids: Any) -> Any:
        rows = expect(for_each_choice(x, 2), _NOT_ROWS)
        both = named(expect(expert_layer(rows, ids, gate_up, "first"), NOT_HALVES), "both")
        return weighted_sum(expert_layer(gate_of_halves(both), ids, down, "second"), weights)

    def check(self, match: Match) -> None:
        if width(match.both) != static(shape(match.gate_up)[1 + match.first.is_transposed]):
            raise Refusal(NOT_HALVES)
        if match.weights is None:
            raise Refusal("the weights are not in the order of the experts' results")
        if not leads_only_to(match.first.product, narrowed(match.results[0])):
            raise Refusal("the experts' results have a second consumer before their sum")

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, total = match.rewriter, narrowed(match.results[0])
        by_choice = match.tokens, match.top_k
        fused = rewriter.emit_op(
            MoeExperts, x=reshaped(rewriter, match.x, (match.tokens, match.hidden)),
            ids=reshaped(rewriter, match.choices.table(rewriter), by_choice),
            weights=reshaped(rewriter, match.weights, by_choice),
            gate_up=_matrices(rewriter, match.first), down=_matrices(rewriter, match.second),
            gate_up_bias=match.first.bias, down_bias=match.second.bias, **match.gate_options,
        )  # fmt: skip
        return {total: reshaped(rewriter, fused, shape(total))}

    def unprofitable(self, node: Node, target: Target) -> str | None:
        x, down = operand(node), operand(node, 4)
        facts = {"dtype": dtype(x), "widths": tuple(shape(down)[1:])}
        return target.loses("moe_experts", Baseline.INDUCTOR, shape(x)[0], **facts)


def _matrices(rewriter: Rewriter, layer: Layer) -> Node:
    return permuted(rewriter, layer.weight, [0, 2, 1]) if layer.is_transposed else layer.weight
