"""What Inductor makes of a matrix product before our passes see it  ->  canonical.matmul"""

import torch
from torch import Tensor
from torch.fx import Node

from fusion_patterns import canonical
from fusion_patterns.base import GraphPattern
from fusion_patterns.layout import RESHAPES
from fusion_patterns.nodes import (
    argument,
    as_slice,
    aten,
    dtype,
    is_call,
    narrowed,
    operand,
    same_shape,
    shape,
    sole_user,
    static,
    unwidened,
)
from fusion_patterns.rewriter import Rewriter


class MatmulIdiom(GraphPattern):
    """Under `max-autotune` a product with one row becomes a sum, to be tuned as a reduction."""

    name = "fused_linear"
    anchors = (aten.sum.dim_IntList,)

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(1, 8), torch.randn(4, 8)]

    def pattern(self, x: Tensor, weight: Tensor) -> Tensor:
        return (x.unsqueeze(2) * weight.t().unsqueeze(0)).sum(1)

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
        return {root: rewriter.emit(canonical.matmul, x, matrix, like=root)}


class PaddedMatmulIdiom(GraphPattern):
    """Where it timed that as faster, Inductor pads the tokens to a multiple of 8."""

    name = "fused_linear"
    anchors = (aten.mm.default, aten.addmm.default)

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 8), torch.randn(4, 8)]

    def pattern(self, x: Tensor, weight: Tensor) -> Tensor:
        return (torch.nn.functional.pad(x, (0, 0, 0, 5)) @ weight.t())[:-5]

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        *bias, padded, matrix = (operand(node, i) for i in range(len(node.args)))
        if not is_call(padded, aten.constant_pad_nd.default) or node.kwargs:
            return None
        x, root = operand(padded), sole_user(node)
        rows = range(static(shape(x)[0]) or 0)
        if list(operand(padded, 1)[:3]) != [0, 0, 0] or as_slice(root) != (node, 0, rows):
            return None
        if root is None or any(len(shape(each)) != 1 for each in bias):
            return None
        return {root: rewriter.emit(canonical.matmul, *bias, x, matrix, like=root)}
