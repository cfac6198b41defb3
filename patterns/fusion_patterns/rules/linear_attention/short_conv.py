"""conv1d(cat(state, x)), its SiLU and the state's shift, for one token  ->  fusion.short_conv"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.linear_attention.short_conv import ShortConv
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import unreshaped
from fusion_patterns.graph.nodes import dtype, shape
from fusion_patterns.idioms.hybrid.convolution import conv_step
from fusion_patterns.idioms.hybrid.states import checked_write, in_place, result_of
from fusion_patterns.rule import Match, Rule


class ShortConvPattern(Rule):
    name = "linear_attention"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(2, 8, 1), torch.randn(8, 1, 4), torch.randn(2, 8, 4)]

    def pattern(self, x: Any, weight: Any, state: Any, bias: Any = None, silu: Any = True) -> Any:
        return conv_step(x, weight, state, bias, silu)

    def check(self, match: Match) -> None:
        match.result = result_of(match.output)
        operands = match.x, match.weight, match.bias
        match.write = checked_write(match.state, match.new, match.result, operands)

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, (channels, _, width) = match.rewriter, shape(match.weight)
        call = ShortConv.bind(
            x=reshaped(rewriter, unreshaped(match.x), shape(match.x)[:2]),
            weight=reshaped(rewriter, match.weight, (channels, width)),
            state=match.state, bias=match.bias, silu=match.silu, out_dtype=dtype(match.result),
        )  # fmt: skip
        return in_place(rewriter, call, match.result, match.write)

    def unprofitable(self, node: Node, target: Target) -> str | None:
        return target.loses_at(node, "short_conv", Baseline.INDUCTOR)
