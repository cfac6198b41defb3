"""The gate on attention's output, as small launches that overlap with their neighbours.

    attention * sigmoid(gate)                           ->  fusion.gated_activation
    the copy that takes the gates from between queries  ->  fusion.copy_rows

vLLM cuts its graphs at attention, and the graph after it is compiled for a contiguous gate.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.gate.copy_rows import CopyRows
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_patterns.engine.matching import op_term
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import is_returned, is_view, storage_owner, uncopied
from fusion_patterns.graph.nodes import (
    aten,
    dtype,
    is_call,
    is_tensor,
    narrowed,
    operand,
    same_shape,
    shape,
    value,
)
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named


def _is_stored(node: Node) -> bool:
    """Whether it is an input, or the result of an opaque op, and so joins no other kernel."""
    owner = storage_owner(node)
    return owner.op == "placeholder" or is_call(owner, operator.getitem)


class OutputGatePattern(Rule):
    name = "gated_activation"
    gives_way = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 8), torch.randn(3, 8)]

    def pattern(self, x: Any, gate: Any) -> Any:
        return x * named(gate.sigmoid(), "sigmoid")

    def rewrite(self, match: Match) -> Node | None:
        x, gate = match.x, match.gate
        is_gated = is_tensor(x) and x is not gate and same_shape(shape(x), shape(gate))
        if not (is_gated and _is_stored(x) and len(match.sigmoid.users) == 1):
            return None
        gate = uncopied(gate)
        return match.rewriter.emit_op(
            GatedActivation, gate=gate, up=reshaped(match.rewriter, x, shape(gate)),
            activation="sigmoid", out_dtype=dtype(narrowed(match.results[0])),
        )  # fmt: skip

    def unprofitable(self, node: Node, target: Target) -> str | None:
        return target.loses("gated_activation", Baseline.INDUCTOR, chained=target.replays_decodes)


@op_term([aten.clone.default], lambda rewriter, node: [{"x": operand(node)}])
def _copied(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class GateCopyPattern(Rule):
    name = "qk_norm_rope"
    extends = True

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 4, 16)[..., 8:]]

    def pattern(self, gates: Any) -> Any:
        return _copied(gates)

    def rewrite(self, match: Match) -> Node | None:
        (copy,), rewriter = match.results, match.rewriter
        if not (is_returned(copy) and is_view(match.gates) and value(copy).is_contiguous()):
            return None
        ropes = rewriter.graph.find_nodes(op="call_function", target=QKNormRope.overload)
        projections = {storage_owner(operand(x)) for x in ropes if rewriter.is_live(x)}
        if storage_owner(match.gates) not in projections:
            return None
        return rewriter.emit_op(CopyRows, x=match.gates)
