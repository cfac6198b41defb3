"""rms_norm(x * silu(gate)) * weight, by groups or not, as in Mamba2  ->  fusion.gated_rms_norm"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm
from fusion_patterns import ir, terms
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.labelled import Labelled, axes_named, both_orders
from fusion_patterns.graph.layout import storage_owner
from fusion_patterns.graph.nodes import (
    MUL,
    dtype,
    is_call,
    operand,
    same_shape,
    shape,
    sole_user,
    users,
    value,
    width,
)
from fusion_patterns.idioms.combinators import in_order, where
from fusion_patterns.idioms.hybrid.states import followers, follows_recurrence, result_of
from fusion_patterns.idioms.linear_layers import PRODUCTS
from fusion_patterns.rule import Match, Rule


class GateFirstNormPattern(Rule):
    name = "linear_attention"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)]

    def pattern(self, x: Any, gate: Any, weight: Any, eps: Any = 1e-6, offset: Any = 0.0) -> Any:
        gated = terms.named(where(terms.gate(gate, x, "silu"), _is_a_mixers), "gated")
        return terms.rms_norm(in_order(gated), weight, eps, offset)

    def check(self, match: Match) -> None:
        (norm,), columns = match.results, width(match.gated)
        if not columns or columns % (group := width(norm) or 1):
            raise Refusal("the norm spans several of the gate's rows, or their width is symbolic")
        match.group = None if group == columns else group
        if match.group and match.weight is not None:
            raise Refusal("the norm has a weight that all groups share")
        if users(list(followers(match.gated))[-1]) != [norm]:
            raise Refusal("the gated rows have a second consumer")
        allowed = {torch.float32, dtype(match.x), dtype(match.gate)}
        if not {dtype(match.gated), dtype(norm)} <= allowed:
            raise Refusal("it rounds to a lower precision on the way")
        if match.weight is None and (later := _later_weight(norm, columns, dtype(match.gate))):
            norm, match.weight = later
        match.result = result_of(norm)

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, result = match.rewriter, match.result
        weight = match.weight and reshaped(rewriter, match.weight, shape(match.gated)[-1:])
        fused = rewriter.emit_op(
            GatedRmsNorm, x=match.x, gate=match.gate, weight=weight, activation="silu",
            eps=match.eps, weight_offset=match.offset, group=match.group, out_dtype=dtype(result),
            gate_first=True,
        )  # fmt: skip
        return {result: reshaped(rewriter, fused, shape(result))}

    def unprofitable(self, node: Node, target: Target) -> str | None:
        chained = follows_recurrence(node) or target.replays_decodes
        return target.loses("gated_rms_norm", Baseline.INDUCTOR, chained=chained)


def _is_a_mixers(gated: Node) -> bool:
    """Whether a gate is plain, and is not an MLP's, which its linear layers take with the norm."""
    plain = {"limit": None, "alpha": 1, "up_offset": 0}
    if not is_call(gated, ir.gate) or not plain.items() <= gated.kwargs.items():
        return False
    return not is_call(storage_owner(operand(gated, 1)), *PRODUCTS, ir.scaled_linear)


def _later_weight(norm: Node, columns: int, rounding: torch.dtype) -> tuple[Node, Node] | None:
    """The product of the normalised groups with one weight for each column, and that weight."""
    last = list(followers(norm))[-1]
    if is_call(product := sole_user(last), *MUL) and same_shape(shape(product), shape(last)):
        axes = axes_named("rc", (value(norm).numel() // columns, columns))
        normed = Labelled(norm, axes, frozenset([rounding]))
        for rows, gain in both_orders(normed.at(product, [axes]).operands_of(*MUL)):
            if rows.is_same(normed) and (weight := gain.earliest(axes_named("c", [columns]))):
                return product, weight.node
    return None
