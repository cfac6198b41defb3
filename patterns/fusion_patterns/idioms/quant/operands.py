"""Bringing the weight and the scales of a product into the layout of `fusion.quant_matmul`."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fusion_kernels.runtime.op import FLOATS
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import permuted, reshaped
from fusion_patterns.graph.arithmetic import is_plain_add, other_operand
from fusion_patterns.graph.layout import RESHAPES, axes_of, long_axes, long_sizes
from fusion_patterns.graph.nodes import (
    CAST,
    MUL,
    aten,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    narrowed,
    operand,
    same_shape,
    shape,
    sole_user,
    static,
    unwidened,
    value,
    width,
)
from fusion_patterns.idioms.rms_norm import as_vector


def emit_product(
    rewriter: Rewriter,
    x: Node,
    x_scales: Node | None,
    weight: Node,
    weight_scales: Node,
    bias: Node | None,
    like: Node,
    rounded_to: torch.dtype | None = None,
) -> Node:
    """The canonical form of one layer, in the shape and dtype of `like`. `weight` is [N, K].

    Inductor drops a last cast to 16 bits if one to float32 follows. `rounded_to` restores it.
    """
    out_dtype = rounded_to or dtype(like) if dtype(like) == torch.float32 else dtype(like)
    if None in map(static, shape(weight)) or not width(x):
        raise Refusal("the weight's size is symbolic")
    if static(value(weight).stride(1)) != 1:
        raise Refusal("the weight is stored as [inputs, outputs]")
    bias = bias and reshaped(rewriter, bias, shape(weight)[:1])
    out = rewriter.emit(ir.scaled_linear, x, weight, weight_scales, bias, x_scales, dtype=out_dtype)
    out = reshaped(rewriter, out, shape(like))
    return out if out_dtype == dtype(like) else rewriter.emit(CAST, out, dtype(like))


def transposed(rewriter: Rewriter, matrix: Node) -> Node:
    return permuted(rewriter, matrix, [1, 0])


def by_row(rewriter: Rewriter, scales: Node, rows: Any) -> Node | None:
    """As [1, 1] or [rows, 1], if there is one scale in all or one for each row."""
    scales = unwidened(scales)
    if not long_axes(scales):
        return reshaped(rewriter, axes_of(scales)[0], (1, 1))
    if len(long_axes(scales)) == 1 and same_shape(long_sizes(scales), [rows]):
        return reshaped(rewriter, unwidened(axes_of(scales)[0]), (rows, 1))
    return None


def library_operands(
    rewriter: Rewriter, x: Node, matrix: Node, x_scales: Node, matrix_scales: Node
) -> tuple[Node, Node, Node, Node]:
    """From the arguments of `_scaled_mm` or CUTLASS, where matrix and scales are [K, N]."""
    # A single column of blocks can have as many scales as there are channels.
    in_blocks = len(shape(x_scales)) == 2 and width(x_scales) != 1
    in_blocks = in_blocks and shape(matrix_scales) == (width(x_scales), 1)
    rows = None if in_blocks else by_row(rewriter, matrix_scales, shape(matrix)[1])
    if rows is None and len(shape(matrix_scales)) != 2:
        raise Refusal("the weight's scales are not per tensor, channel or block")
    if len(shape(x_scales)) != 2:
        x_scales = by_row(rewriter, x_scales, shape(x)[0]) or x_scales
    return x, x_scales, transposed(rewriter, matrix), rows or transposed(rewriter, matrix_scales)


@dataclass
class Scaling:
    """`root` is a product times `factors`, plus `bias`."""

    root: Node
    factors: list[Node] = field(default_factory=list)
    bias: Node | None = None
    rounded_to: torch.dtype | None = None
    """A 16-bit dtype that the product passed through, and whose range holds the result."""


def scaling_after(product: Node, most: int) -> Scaling:
    """Follow a product through casts, up to `most` scales and a bias, while it has one user."""
    found, node = Scaling(product), product
    found.rounded_to = torch.bfloat16 if dtype(product) == torch.bfloat16 else None
    while (user := sole_user(node)) is not None:
        if is_call(user, *RESHAPES) and width(user) == width(node):
            node, found.root = user, user if found.root is node else found.root
            continue
        if not is_tensor(user) or dtype(user) not in FLOATS:
            break
        if is_call(user, *MUL) and not found.bias and same_shape(shape(user), shape(node)):
            factors = _factors(other_operand(user, node), node)
            if factors is None or len(found.factors) + len(factors) > most:
                break
            found.factors += factors
            found.rounded_to = None if found.rounded_to == torch.float16 else found.rounded_to
        elif is_plain_add(user) and found.factors and not found.bias:
            bias = as_vector(other_operand(user, node), node)
            if bias is None or dtype(bias) not in (dtype(narrowed(user)), found.rounded_to):
                break
            found.bias = bias
        elif not is_call(user, CAST) or (found.bias and dtype(node) == dtype(found.bias)):
            break
        node = user
        found.rounded_to = found.rounded_to if dtype(user) == torch.float32 else dtype(user)
        # A cast to float32 counts only if more follows: it may be the start of a norm or a gate.
        if not (is_float_cast(user) and dtype(user) == torch.float32):
            found.root = user
    return found


def _factors(factor: Any, product: Node) -> list[Node] | None:
    """The scales in `factor`: each is one value, or has one for each row or for each column."""
    if not is_tensor(factor) or factor is product or dtype(factor) not in FLOATS:
        return None
    if is_call(factor, aten.expand.default):  # The multiplication would broadcast it anyway.
        return _factors(operand(factor), product)
    if is_call(pair := unwidened(factor), *MUL) and all(map(is_tensor, pair.args)):
        first, second = (_factors(each, product) for each in pair.args)
        return first + second if first and second else None
    is_by_token = same_shape(shape(factor), (*shape(product)[:-1], 1))
    return [factor] if is_by_token or not long_axes(factor) or is_by_channel(factor) else None


def is_by_channel(factor: Node) -> bool:
    return long_axes(factor) == [len(shape(factor)) - 1]
