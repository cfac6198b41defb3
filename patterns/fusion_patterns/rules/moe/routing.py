"""Scores, a top-k of them (perhaps among the best groups), and its weights  ->  fusion.moe_route"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.moe.route import MoeRoute
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.nodes import dtype, leads_only_to, outputs_of, unwidened, width
from fusion_patterns.idioms.moe.routing import (
    among_best_groups,
    biased,
    scored,
    top_k,
    weights_of_logits,
    weights_of_scores,
)
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named, optional


class RoutingPattern(Rule):
    name = "moe"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 16)]

    def pattern(
        self, logits: Any, scoring: Any = "softmax", bias: Any = None, k: Any = 2, groups: Any = 4,
        top_groups: Any = 2, group_top: Any = 2, fill: Any = -math.inf,
    ) -> Any:  # fmt: skip
        scores = named(optional(scored(logits, scoring)), "scores")
        keys = optional(biased(scores, bias))
        keys = optional(among_best_groups(keys, groups, top_groups, group_top, fill))
        return top_k(keys, k)

    def check(self, match: Match) -> None:
        (top,), is_biased = match.results, match.bias is not None
        if match.scoring is not None:
            match.weights, match.options = weights_of_scores(top, match.scores, is_biased)
        else:
            match.weights, match.options = (None, {}) if match.groups else weights_of_logits(top)
        if match.weights is None:
            return
        if match.groups and match.fill != -math.inf and (match.fill > 0 or is_biased):
            raise Refusal(
                f"experts outside the best groups count as {match.fill}, which may still win"
            )
        values = outputs_of(top).get(0, match.weights)
        if not (values is match.weights or leads_only_to(values, match.weights)):
            raise Refusal("the top-k's values have a second consumer")

    def rewrite(self, match: Match) -> dict[Node, Node] | None:
        rewriter, weights, ids = match.rewriter, match.weights, outputs_of(match.results[0])[1]
        if weights is None:  # A top-k with no scoring before or after it is no router.
            return None
        names = ("groups", "top_groups", "group_top") if match.groups else ()
        fused = rewriter.emit_op(
            MoeRoute, logits=unwidened(match.logits), top_k=match.k,
            scoring=match.scoring or "softmax",
            bias=match.bias and reshaped(rewriter, match.bias, (width(match.scores),)),
            weights_dtype=dtype(weights), ids_dtype=dtype(ids),
            **{name: getattr(match, name) for name in names}, **match.options,
        )  # fmt: skip
        return {weights: rewriter.item(fused, 0), ids: rewriter.item(fused, 1)}
