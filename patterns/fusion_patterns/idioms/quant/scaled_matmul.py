"""torch._scaled_mm, and torch._int_mm with its scales  ->  ir.scaled_linear"""

from torch.fx import Node

from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import long_axes, unreshaped
from fusion_patterns.graph.nodes import argument, aten, operand, shape, unwidened
from fusion_patterns.idioms.quant.operands import (
    by_row,
    emit_product,
    is_by_channel,
    library_operands,
    scaling_after,
    transposed,
)

_PER_TENSOR_OR_ROW = ([0], [1])
"""The recipes of `F.scaled_mm` whose scales lie as `_scaled_mm` has them."""


class ScaledMatmulIdiom(Step):
    name = "quant_matmul"
    anchors = (aten._scaled_mm.default, aten._scaled_mm_v2.default)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        x, matrix = operand(node), operand(node, 1)
        if node.target is aten._scaled_mm.default:
            scales, bias = (operand(node, 2), operand(node, 3)), argument(node, 4, "bias")
            if argument(node, 5, "scale_result") is not None:
                raise Refusal("the product's result is scaled too")
        else:
            if not all(list(operand(node, i)) in _PER_TENSOR_OR_ROW for i in (3, 6)):
                raise Refusal("F.scaled_mm has a recipe other than per tensor or per row")
            scales, bias = (operand(node, 2)[0], operand(node, 5)[0]), operand(node, 8)
        operands = library_operands(rewriter, x, matrix, *scales)
        return {node: emit_product(rewriter, *operands, bias, like=node)}


class IntMatmulIdiom(Step):
    name = "quant_matmul"
    anchors = (aten._int_mm.default,)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        x, matrix, found = operand(node), operand(node, 1), scaling_after(node, most=2)
        # Scales by token go first and those by channel last. A single value can be either.
        factors = sorted(found.factors, key=lambda f: is_by_channel(f) or -bool(long_axes(f)))
        if len(factors) < 2 or is_by_channel(factors[0]):
            raise Refusal("the integer product is not times one scale of x and one of the weight")
        if long_axes(factors[1]) and not is_by_channel(factors[1]):
            raise Refusal("the integer product has two scales for each token")
        rows = shape(x)[0] if long_axes(factors[0]) else 1
        x_scales = reshaped(rewriter, unreshaped(unwidened(factors[0])), (rows, 1))
        scales = by_row(rewriter, factors[1], shape(matrix)[1])
        assert scales is not None
        operands = x, x_scales, transposed(rewriter, matrix), scales, found.bias
        return {found.root: emit_product(rewriter, *operands, found.root, found.rounded_to)}
