"""What Inductor makes of a matrix product before our passes see it  ->  ir.matmul"""

from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.graph.bmm import before_padding
from fusion_patterns.graph.layout import RESHAPES
from fusion_patterns.graph.nodes import (
    argument,
    as_slice,
    aten,
    dtype,
    is_call,
    narrowed,
    operand,
    same_shape,
    same_size,
    shape,
    sole_user,
    static,
    unwidened,
)


class MatmulIdiom(Step):
    """Under `max-autotune` a product with one row becomes a sum, to be tuned as a reduction."""

    name = "fused_linear"
    anchors = (aten.sum.dim_IntList,)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        product = operand(node)
        if argument(node, 1, "dim") != [1] or len(shape(node)) != 2:
            return None
        if not is_call(product, aten.mul.Tensor) or len(shape(product)) != 3:
            return None
        column, sheet = operand(product), operand(product, 1)
        if not (is_call(column, *RESHAPES) and is_call(sheet, *RESHAPES)):
            return None
        x, matrix, root = unwidened(operand(column)), unwidened(operand(sheet)), narrowed(node)
        fits = same_shape(shape(column), (*shape(x), 1)) and len(shape(x)) == 2
        fits = fits and same_shape(shape(sheet), (1, shape(x)[1], shape(node)[1]))
        fits = fits and same_shape(shape(matrix), shape(sheet)[1:])
        if not fits or not dtype(x) == dtype(matrix) == dtype(root):
            return None
        return {root: rewriter.emit(ir.matmul, x, matrix, like=root)}


class PaddedMatmulIdiom(Step):
    """Where it timed that as faster, Inductor pads a product's sizes to multiples of 8."""

    name = "fused_linear"
    anchors = (aten.mm.default, aten.addmm.default)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        *bias, left, right = (operand(node, i) for i in range(len(node.args)))
        x, matrix, *bias = map(before_padding, (left, right, *bias))
        if (
            (x, matrix) == (left, right)
            or node.kwargs
            or not same_size(shape(x)[1], shape(matrix)[0])
        ):
            return None
        root: Node | None = node
        for axis, size in enumerate((shape(x)[0], shape(matrix)[1])):
            if root is not None and not same_size(shape(node)[axis], size):
                piece = sole_user(root)
                root = piece if as_slice(piece) == (root, axis, range(static(size) or 0)) else None
        if root is None or not all(same_shape(shape(each), shape(root)[1:]) for each in bias):
            return None
        return {root: rewriter.emit(ir.matmul, *bias, x, matrix, like=root)}
