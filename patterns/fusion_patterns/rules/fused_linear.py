"""(add and) RMSNorm, then linear layers, then a gate or a residual add  ->  fusion.fused_linear"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.linear.config import CUBLAS, TOKEN_BUCKETS, LinearSizes, bucket
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_patterns.engine.target import Target
from fusion_patterns.graph.nodes import static, value
from fusion_patterns.idioms.combinators import rows
from fusion_patterns.idioms.linear_groups import LinearGroup
from fusion_patterns.idioms.linear_layers import linear, read_in_any_storage
from fusion_patterns.idioms.norms import add_norm
from fusion_patterns.idioms.vllm_linear import keep_baseline, loses_to_vllm
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named, optional


class FusedLinearPattern(Rule):
    name = "fused_linear"

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((3, 16), (3, 16), 16, (8, 16))]

    def pattern(self, x: Any, residual: Any, gain: Any, weight: Any) -> Any:
        normed = rows(named(add_norm(x, residual, gain, bias=None), "normed"))
        return linear(optional(normed), weight, ...)

    def check(self, match: Match) -> None:
        match.group = LinearGroup(match.results[0], read_in_any_storage)

    def rewrite(self, match: Match) -> dict[Node, Node]:
        replaced = match.group.fuse(match.rewriter, FusedLinear, match.group.own_norm(match.normed))
        keep_baseline(match.rewriter.pending_op(), [each.product for each in match.group.layers])
        return replaced

    def unprofitable(self, node: Node, target: Target) -> str | None:
        args, kwargs = map_arg((node.args, node.kwargs), value)
        call = FusedLinear.bind(*args, **kwargs)
        (tokens, k), n = call.x.shape, sum(call.widths)
        sizes = LinearSizes(0, int(n), int(k), call.gate is not None, call.norm)
        if static(tokens) is not None:
            counts = [int(tokens)]
        elif target.token_range is None:  # Dynamo gives a single token a graph of its own.
            counts = [2, *TOKEN_BUCKETS[1:]]
        else:
            counts = [2, *TOKEN_BUCKETS]
        configs = [
            call.config_for(replace(sizes, tokens=bucket(count)), target.card, count)
            for count in counts
        ]
        return loses_to_vllm(node, target) or target.loses(
            "fused_linear", Baseline.CUBLAS, tokens, dtype=call.dtype, widths=(int(n), int(k)),
            has_kernel=any(config != CUBLAS for config in configs),
        )  # fmt: skip
