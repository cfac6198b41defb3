"""Reading a linear layer from a matrix product, and the term for one."""

from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.runtime.op import FLOATS
from fusion_patterns import ir
from fusion_patterns.engine.matching import op_term
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.graph.arithmetic import is_plain_add, other_operand
from fusion_patterns.graph.layout import PERMUTE, RESHAPES, permutation, same_rows
from fusion_patterns.graph.nodes import (
    aten,
    dtype,
    is_call,
    is_tensor,
    operand,
    same_shape,
    same_size,
    shape,
    sole_user,
    static,
    value,
    width,
)
from fusion_patterns.idioms.rms_norm import as_vector

PRODUCTS = (aten.mm.default, aten.addmm.default, ir.matmul)


@dataclass
class Linear:
    """`out` is `x @ weight.T + bias + residual`, perhaps with its rows reshaped."""

    product: Node
    out: Node
    x: Node
    weight: Node
    bias: Node | None
    residual: Node | None
    weight_scales: Node | None = None
    x_scales: Node | None = None
    is_transposed: bool = True
    """Whether the product reads the transpose of `weight`, as `F.linear` does."""
    kind: Any = None
    """Only layers of one kind can share a launch."""
    unquantised: Node | None = None
    """What x is made from, if the layer has a quantiser to itself."""

    @property
    def source(self) -> Node:
        return same_rows(self.unquantised or self.x)


def read_linear(node: Node) -> Linear | None:
    """A layer whose weight is `[outputs, inputs]`, with dense rows."""
    if (layer := read_in_any_storage(node)) and layer.kind != (True, 1):
        raise Refusal("the weight is stored as [inputs, outputs]")
    return layer


def read_in_any_storage(node: Node) -> Linear | None:
    if not is_call(node, *PRODUCTS) or dtype(node) not in FLOATS or node.kwargs:
        return None
    *addend, x, matrix = (operand(node, i) for i in range(len(node.args)))
    is_transposed = is_call(matrix, PERMUTE) and permutation(matrix) == [1, 0]
    if not is_transposed and matrix.op != "placeholder":
        return None
    if not (width(x) and width(node)):
        raise Refusal("the weight's size is symbolic")
    along_inputs, along_outputs = map(static, value(matrix).stride())
    if along_inputs != 1 and (along_outputs != 1 or along_inputs is None):
        raise Refusal("neither the weight's rows nor its columns are dense")
    weight = operand(matrix) if is_transposed else matrix
    layer = Linear(node, node, x, weight, None, None, is_transposed=is_transposed)
    layer.kind = is_transposed, along_inputs  # The kernels take one pair of strides for a group.
    if addend:
        layer.bias = as_bias(addend[0], node)
        if layer.bias is None and not same_shape(shape(addend[0]), shape(node)):
            raise Refusal("what is added to the product is neither a bias nor of its shape")
        layer.residual = None if layer.bias else addend[0]
        return layer
    return with_later_bias(layer)  # On a GPU, Inductor moves some biases out of addmm.


@op_term(PRODUCTS, lambda _, node: map(vars, filter(None, [read_in_any_storage(node)])))
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """A linear layer. Its node is the product, and `residual` is what an `addmm` adds to that."""
    out = F.linear(x, weight, bias)
    return out if residual is None else out + residual


def as_bias(node: Node, product: Node) -> Node | None:
    vector = as_vector(node, product)
    return vector if vector and dtype(vector) == dtype(product) else None


def with_later_bias(layer: Linear) -> Linear:
    """`layer`, which has no bias, with the one that is added to its result if there is one."""
    if (added := added_to(layer.out)) and (bias := as_bias(added[1], added[0])):
        return replace(layer, bias=bias, out=added[0])
    return layer


def added_to(node: Node) -> tuple[Node, Node] | None:
    """The add that is the only use of `node`, and its other operand."""
    user = sole_user(node)
    while is_call(user, *RESHAPES) and width(user) == width(node):
        node, user = user, sole_user(user)
    if user is None or not is_plain_add(user) or not is_tensor(other := other_operand(user, node)):
        return None
    fits = other is not node and dtype(user) == dtype(node) and fills(node, user)
    return (user, other) if fits else None


def fills(term: Node, total: Node) -> bool:
    """Whether an add repeats no value of `term`, though it may give it more axes."""
    return same_size(value(term).numel(), value(total).numel())
