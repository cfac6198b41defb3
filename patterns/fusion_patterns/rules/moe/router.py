"""(add and) RMSNorm, then the linear layer that feeds a router  ->  fusion.router_linear

The experts read the norm's result too, which keeps it out of `fused_linear`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.moe.router_linear import RouterLinear
from fusion_patterns.engine.matching import Bindings, Term, custom_term
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import consumers
from fusion_patterns.graph.nodes import ADD, CAST, dtype, is_call, shape, unwidened
from fusion_patterns.idioms.combinators import rows, widened
from fusion_patterns.idioms.linear_layers import linear, read_linear
from fusion_patterns.idioms.norms import Norm, add_norm
from fusion_patterns.idioms.vllm_linear import keep_baseline, loses_to_vllm
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named, optional


def _if_routed(term: Term, found: Node, bound: Bindings) -> Iterator[Bindings]:
    if any(is_call(each, MoeRoute.overload) for each in consumers(found, (CAST, *ADD))):
        yield from term.matches(found, bound)


@custom_term(_if_routed)
def _routed(logits: Tensor) -> Any:
    """Logits that `moe_route` reads."""
    return logits.softmax(-1).topk(2)


class RouterLinearPattern(Rule):
    name = "moe"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((3, 16), (3, 16), 16, (8, 16))]

    def pattern(self, x: Any, residual: Any, gain: Any, weight: Any) -> Any:
        normed = optional(rows(named(add_norm(x, residual, gain, bias=None), "normed")))
        return normed, _routed(linear(widened(normed), weight, ..., residual=None))

    def check(self, match: Match) -> None:
        match.layer = read_linear(match.results[1])

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, layer, (x, product) = match.rewriter, match.layer, match.results
        weight, options, results = unwidened(layer.weight), {"x": x}, [layer.out]
        if match.normed and {dtype(match.x), dtype(match.residual or x)} == {dtype(x)}:
            norm = Norm.read(match.normed)
            options = norm.as_prologue(rewriter, shape(x))
            results += [match.normed, norm.total]
        read_early = filter(None, (weight, options.get("norm_weight")))
        fused = rewriter.emit_op(
            RouterLinear, weight=weight, bias=unwidened(layer.bias), out_dtype=dtype(product),
            constant_weights=all(map(rewriter.is_constant, read_early)), **options,
        )  # fmt: skip
        keep_baseline(fused, [product])
        return {
            old: reshaped(rewriter, rewriter.item(fused, index), shape(old))
            for index, old in enumerate(results)
            if old is not None
        }

    def unprofitable(self, node: Node, target: Target) -> str | None:
        return loses_to_vllm(node, target) or target.loses_at(
            node, "router_linear", Baseline.CUBLAS
        )
