"""total = x + residual; rms_norm(total)  ->  fusion.add_rms_norm"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.norm.add_rms_norm import AddRmsNorm
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import consumers
from fusion_patterns.graph.nodes import (
    dtype,
    is_float_cast,
    is_tensor,
    operand,
    same_size,
    shape,
    value,
)
from fusion_patterns.idioms.combinators import rows, where
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import rms_norm


class AddRMSNormFusionPattern(Rule):
    name = "add_rms_norm"

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)]

    def pattern(self, x: Any, residual: Any, weight: Any) -> Any:
        total = where(x, is_tensor) + where(residual, is_tensor)
        return rms_norm(rows(total), weight, ...), total

    def check(self, match: Match) -> None:
        count = value(match.results[1]).numel()
        if not all(same_size(value(each).numel(), count) for each in (match.x, match.residual)):
            raise Refusal("the add before the norm broadcasts")

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, (normed, add) = match.rewriter, match.results
        # A sum that is taken in float32 and kept in the inputs' dtype is what the op computes.
        terms, totals = [match.x, match.residual], [add]
        if (kept := torch.promote_types(*map(dtype, terms))) != dtype(add):
            casts = [reader for reader in consumers(add) if reader is not normed]
            if all(is_float_cast(c) and dtype(c) == kept and operand(c) is add for c in casts):
                totals = casts
            else:
                terms = list(add.args)
        options = {key: normed.kwargs[key] for key in ("weight", "bias", "eps", "weight_offset")}
        x, residual = (reshaped(rewriter, term, shape(add)) for term in terms)
        fused = rewriter.emit_op(
            AddRmsNorm, x=x, residual=residual, out_dtype=dtype(normed), **options
        )
        new = reshaped(rewriter, rewriter.item(fused, 0), shape(normed))
        return {normed: new, **dict.fromkeys(totals, rewriter.item(fused, 1))}

    def unprofitable(self, node: Node, target: Target) -> str | None:
        return target.loses("add_rms_norm", Baseline.INDUCTOR)
