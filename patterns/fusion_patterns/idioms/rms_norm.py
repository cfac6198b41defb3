"""x * rsqrt(mean(x**2) + eps) * (weight + offset) + bias  ->  ir.rms_norm"""

from typing import Any

from torch.fx import Node

from fusion_kernels.runtime.op import FLOATS
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.graph.arithmetic import (
    POW,
    close,
    is_plain_add,
    other_operand,
    products,
    split_offset,
    split_scale,
)
from fusion_patterns.graph.layout import long_axes, same_rows
from fusion_patterns.graph.nodes import (
    argument,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_last_dim,
    is_square,
    is_tensor,
    narrowed,
    operand,
    same_shape,
    shape,
    sole_user,
    unwidened,
    width,
)


class RMSNormIdiom(Step):
    name = "add_rms_norm"
    anchors = (aten.rsqrt.default, aten.sqrt.default, POW)

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        if node.target is POW and operand(node, 1) != -0.5:
            return None
        variance, eps = split_offset(operand(node))
        if (x := mean_square_of(variance)) is None:
            if is_plain_add(variance) and any(map(mean_square_of, variance.args)):
                raise Refusal("the norm's epsilon is a tensor, not a constant")
            return None
        if (found := affine_after(node, x)) is None:
            return None
        root, weight, bias = found
        return {root: emit_rms_norm(rewriter, x, weight, bias, eps, like=root)}


def affine_after(scale: Node, x: Node) -> tuple[Node, Node | None, Node | None] | None:
    """The node of `x * scale * weight + bias`, its weight and its bias. A square root divides."""
    found = [
        product
        for product in products(scale, x, divisor=scale.target is aten.sqrt.default)
        if (product.constant, product.powers) == (1, 1)
        and len(product.others) <= 1
        and all(as_vector(split_offset(weight)[0], x) for weight in product.others)
        and same_shape(shape(product.node), shape(x))
        and product.rounds_only_as(x)
    ]
    if not found:
        return None
    root, bias = found[-1].node, None
    shifted = sole_user(root)
    if shifted and is_plain_add(shifted) and (bias := as_vector(other_operand(shifted, root), x)):
        root = narrowed(shifted)
    return root, next(iter(found[-1].others), None), bias


def gain_of(weight: Node | None, x: Node, stored_as: Node) -> tuple[Node | None, float]:
    """A norm's weight as a vector and an offset."""
    if weight is None:
        return None, 0.0
    weight, offset = split_offset(weight)
    if (vector := as_vector(weight, x)) is None:
        raise Refusal("the norm's weight is not a vector")
    # A float32 weight is read as it is: its cast to x's dtype would be a launch of its own.
    if is_float_cast(vector) and dtype(vector) == dtype(stored_as):
        vector, more = split_offset(operand(vector))
        offset += more
    return vector, offset


def emit_rms_norm(
    rewriter: Rewriter, x: Node, weight: Node | None, bias: Node | None, eps: float, like: Node
) -> Node:
    weight, offset = gain_of(weight, x, stored_as=x)
    return rewriter.emit(
        ir.rms_norm, x, weight=weight, bias=bias, eps=eps, weight_offset=offset,
        dtype=dtype(like), like=like,
    )  # fmt: skip


def as_vector(node: Any, x: Node) -> Node | None:
    """The 1-d tensor behind `node`, if `node` has one value for each of x's columns."""
    if not is_tensor(node) or len(shape(node)) > len(shape(x)):
        return None
    vector = unwidened(same_rows(unwidened(node)))
    fits = shape(vector) == (width(x),) if width(vector) and len(shape(vector)) == 1 else False
    return vector if fits and dtype(vector) in FLOATS and len(long_axes(node)) <= 1 else None


def mean_square_of(node: Any) -> Node | None:
    """x, if `node` is the mean of x's squares over the last dimension."""
    if not is_tensor(node):
        return None
    reduction, scale = split_scale(node)
    if not is_call(reduction, aten.mean.dim, aten.sum.dim_IntList):
        return None
    squares, dims = unwidened(operand(reduction)), argument(reduction, 1, "dim") or []
    if len(dims) != 1 or not is_last_dim(squares, dims[0]) or not argument(reduction, 2, "keepdim"):
        return None
    if not is_square(squares) or dtype(squares) not in FLOATS:
        return None
    if not (size := width(squares)):
        raise Refusal("the norm's width is symbolic")
    is_mean = close(scale, 1 if reduction.target is aten.mean.dim else 1 / size)
    return unwidened(operand(squares)) if is_mean else None
