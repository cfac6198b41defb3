"""ir.gate  ->  fusion.gated_activation

Packed halves need no case of their own: they arrive as two slices, which the op reads in place.
"""

from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.target import Target
from fusion_patterns.graph.nodes import operand


class GatedActivationFusionPattern(Step):
    name = "gated_activation"
    anchors = (ir.gate,)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        options = dict(node.kwargs)
        options["out_dtype"] = options.pop("dtype")
        gate, up = operand(node), operand(node, 1)
        return {node: rewriter.emit_op(GatedActivation, gate=gate, up=up, **options)}

    def unprofitable(self, node: Node, target: Target) -> str | None:
        return target.loses("gated_activation", Baseline.INDUCTOR)
