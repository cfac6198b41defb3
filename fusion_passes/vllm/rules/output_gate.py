"""The gate on attention's output, as small launches that overlap with their neighbours.

    attention * sigmoid(gate)                           ->  fusion.gated_activation
    the copy that takes the gates from between queries  ->  fusion.copy_rows

vLLM cuts its graphs at attention, and the graph after it is compiled for a contiguous gate.
"""

import operator

from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.gate.copy_rows import CopyRows
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.arithmetic import products
from fusion_patterns.graph.layout import is_returned, is_view, storage_owner, uncopied
from fusion_patterns.graph.nodes import (
    aten,
    dtype,
    is_call,
    is_tensor,
    operand,
    same_shape,
    shape,
    unwidened,
    value,
)


def _is_stored(node: Node) -> bool:
    """Whether it is an input, or the result of an opaque op, and so joins no other kernel."""
    owner = storage_owner(node)
    return owner.op == "placeholder" or is_call(owner, operator.getitem)


class OutputGatePattern(Step):
    name = "gated_activation"
    anchors = (aten.sigmoid.default,)
    gives_way = True

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        gate = unwidened(operand(node))
        for product in reversed(list(products(node, gate))):
            if (product.constant, product.powers, len(product.others)) != (1, 0, 1):
                continue
            result, x = product.node, unwidened(product.others[0])
            fits = is_tensor(x) and same_shape(shape(x), shape(gate)) and _is_stored(x)
            if fits and product.rounds_only_as(gate):
                gate = uncopied(gate)
                fused = rewriter.emit_op(
                    GatedActivation, gate=gate, up=reshaped(rewriter, x, shape(gate)),
                    activation="sigmoid", out_dtype=dtype(result),
                )  # fmt: skip
                return {result: reshaped(rewriter, fused, shape(result))}
        return None

    def unprofitable(self, node: Node, target: Target) -> str | None:
        return target.loses("gated_activation", Baseline.INDUCTOR, chained=target.replays_decodes)


class GateCopyPattern(Step):
    name = "qk_norm_rope"
    anchors = (aten.clone.default,)
    extends = True

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if not (is_returned(node) and is_view(operand(node)) and value(node).is_contiguous()):
            return None
        ropes = rewriter.graph.find_nodes(op="call_function", target=QKNormRope.overload)
        projections = {storage_owner(operand(x)) for x in ropes if rewriter.is_live(x)}
        if storage_owner(operand(node)) not in projections:
            return None
        return {node: rewriter.emit_op(CopyRows, x=operand(node))}
