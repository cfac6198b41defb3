"""rms_norm(x) * sigmoid(gate), or * silu(gate)  ->  fusion.gated_rms_norm

The norm may be by groups, or take its variance from an all-reduce. That collective stays where it
is: `fusion.mean_square` feeds it, and the op takes its result.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm, MeanSquare
from fusion_kernels.linear_attention.lightning import LightningStep
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import storage_owner
from fusion_patterns.graph.nodes import dtype, is_call, operand, same_shape, shape, sole_user, width
from fusion_patterns.idioms.combinators import either
from fusion_patterns.idioms.gated_norm import (
    all_reduced,
    by_groups,
    gated,
    gated_rms_norm,
    mean_square,
    norm_across_ranks,
)
from fusion_patterns.idioms.hybrid.states import follows_recurrence
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named, rms_norm

_ROUNDS = "it rounds to a lower precision on the way"


class GatedNormPattern(Rule):
    name = "linear_attention"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)]

    def pattern(
        self, x: Any, gate: Any, weight: Any = None, activation: Any = "sigmoid", gain: Any = None,
        offset: Any = 0.0, eps: Any = 1e-6, scale: Any = 1.0,
    ) -> Any:  # fmt: skip
        local = named(by_groups(named(rms_norm(x, weight, eps, ...), "norm")), "rows")
        rows = either(local, norm_across_ranks(x, scale, eps))
        return gated(rows, gate, activation, gain, offset)

    def check(self, match: Match) -> None:
        norm, product = match.norm, match.product
        allowed = {torch.float32, dtype(match.x), dtype(product)}
        if norm is not None:
            match.group = None if width(norm) == width(product) else width(norm)
            if sole_user(norm) is None or sole_user(match.rows) is None:
                raise Refusal("the normalised rows have a second consumer")
            if dtype(norm) not in allowed:
                raise Refusal(_ROUNDS)
            if norm.kwargs["bias"] is not None or (match.group and match.weight is not None):
                raise Refusal("the norm has a bias, or a weight that all groups share")
        if not same_shape(shape(match.gate), shape(product)):
            raise Refusal("the gate and the normalised rows differ in shape")
        if not match.roundings <= allowed:
            raise Refusal(_ROUNDS)

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, product = match.rewriter, match.product
        if match.norm is None:
            options = {"variance": match.variance, "variance_scale": match.scale}
        else:
            options = {"group": match.group, "weight_offset": match.norm.kwargs["weight_offset"]}
        if match.gain is not None:
            options["weight_offset"] = match.offset
        fused = rewriter.emit_op(
            GatedRmsNorm, x=reshaped(rewriter, match.x, shape(product)), gate=match.gate,
            weight=match.gain or match.weight, activation=match.activation, eps=match.eps,
            out_dtype=dtype(product), **options,
        )  # fmt: skip
        return {product: fused}

    def unprofitable(self, node: Node, target: Target) -> str | None:
        source = storage_owner(operand(node))
        chained = bool(source.args) and is_call(operand(source), LightningStep.overload)
        chained = chained or follows_recurrence(node) or target.replays_decodes
        return target.loses("gated_rms_norm", Baseline.INDUCTOR, chained=chained)


class MeanSquarePattern(Rule):
    """The side of a gated norm that comes before its all-reduce."""

    name = "linear_attention"

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 8), torch.randn(3, 8)]

    def pattern(self, x: Any, gate: Any, rows: Any = None) -> Any:
        """The op's `rows` may be a reshape of x."""
        mean = named(mean_square(x), "mean")
        return gated_rms_norm(rows or x, gate, all_reduced(mean))

    def rewrite(self, match: Match) -> dict[Node, Node]:
        return {match.mean: match.rewriter.emit_op(MeanSquare, x=match.x)}
