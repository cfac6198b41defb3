"""(add and) RMSNorm, then quantise  ->  fusion.norm_quant"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.quant.ops import NormQuant
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.nodes import dtype, operand, shape, value
from fusion_patterns.idioms.combinators import in_order
from fusion_patterns.idioms.norms import Norm, add_norm
from fusion_patterns.idioms.quant.quantise import quantised
from fusion_patterns.idioms.quant.quantisers import (
    equal_quantisers,
    fuse_quantisers,
    lacks_fp8,
    require_own_rows,
)
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named


class NormQuantFusionPattern(Rule):
    name = "norm_quant"
    reads_quantised = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 16), torch.randn(3, 16), torch.randn(16)]

    def pattern(self, x: Any, residual: Any, weight: Any) -> Any:
        return quantised(in_order(named(add_norm(x, residual, weight, ...), "normed")), ...)

    def check(self, match: Match) -> None:
        require_own_rows(match.results[0], match.normed, "the norm's result")
        match.quantisers = equal_quantisers(match.results[0], match.normed, "the norm's result")

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, norm, rows = match.rewriter, Norm.read(match.normed), operand(match.results[0])
        x, residual = norm.inputs(rewriter, shape(rows))
        fused, replaced = fuse_quantisers(
            rewriter, NormQuant, match.quantisers, x=x, residual=residual, weight=norm.weight,
            eps=norm.eps, weight_offset=norm.weight_offset, bias=norm.bias, norm_dtype=dtype(rows),
        )  # fmt: skip
        if norm.total is not None:
            replaced[norm.total] = reshaped(rewriter, rewriter.item(fused, 2), shape(norm.total))
        return replaced

    def unsupported(self, op: Node, target: Target) -> str | None:
        return lacks_fp8(value(op)[0].dtype, target)

    def unprofitable(self, op: Node, target: Target) -> str | None:
        steps = value(op)[0]
        return target.loses("quantize", Baseline.INDUCTOR, steps.numel() // steps.shape[-1])
