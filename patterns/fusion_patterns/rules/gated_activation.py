"""ir.gate  ->  fusion.gated_activation

Packed halves need no case of their own: they arrive as two slices, which the op reads in place.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_patterns.engine.target import Target
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import gate


class GatedActivationFusionPattern(Rule):
    name = "gated_activation"

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 8), torch.randn(3, 8)]

    def pattern(self, x: Any, up: Any) -> Any:
        return gate(x, up, ...)

    def rewrite(self, match: Match) -> Node:
        options = dict(match.results[0].kwargs)
        options["out_dtype"] = options.pop("dtype")
        return match.rewriter.emit_op(GatedActivation, gate=match.x, up=match.up, **options)

    def unprofitable(self, node: Node, target: Target) -> str | None:
        return target.loses("gated_activation", Baseline.INDUCTOR)
